"""Playing on from a recorded step with something changed. It is one job for the agent graph."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings
from pydantic import ValidationError

from mpr.config import Config, load_config
from mpr.environment import Environment, Task
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError
from mpr.memory.learning.reflection import reads_notes
from mpr.memory.recall.embedding import open_embeddings
from mpr.memory.rules.action_filter import ActionFilter
from mpr.memory.rules.game_facts import Situation
from mpr.memory.rules.power import policy_for
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.memory.store import curation
from mpr.memory.store.memory import RuleMemory
from mpr.models.budget import Budget
from mpr.models.spec import IN_PROCESS, MODEL_FREE, ModelConfig, is_model_free
from mpr.models.wrapped import Model
from mpr.nodes.commit import with_lesson
from mpr.nodes.context import Context
from mpr.nodes.state import Job
from mpr.records import Episode, Json, Step, add_usage
from mpr.rule import Rule, StoredRule
from mpr.runs.folder import Header, Run
from mpr.runs.journal import RunJournal, new_header
from mpr.runs.runner import LocalPlayer
from mpr.settings import Settings
from mpr.text import one_line

BUILT_IN = (None, "alfworld", "practice")
SAMPLING = ("temperature", "max_reply_tokens")
SWITCHED_OFF = "Switched off for this fork."


@dataclass(frozen=True)
class ForkSpec:
    """The environment and the actor that a recorded episode was played with.

    A run folder may come from someone else. What only the folder names, and could run code or
    spend a key, is listed in `unvouched`, and is used only once the user has agreed to it.
    """

    environment: EnvironmentSpec
    actor: ModelConfig
    config: Config
    unvouched: list[str]
    """What a fork would do on the folder's word alone, as the end of "This will ..."."""


def fork_spec_of(run: Run, flags: Mapping[str, Any]) -> ForkSpec:
    """`flags` are settings, such as `model` and `env`. Nothing is imported, loaded or called."""
    config, source = load_config(flags), run.header["source"]
    try:
        environment, doubts = _environment(run, config, flags)
        actor, more = _actor((source.get("models") or {}).get("actor") or {}, config, flags)
    except ValidationError as error:
        raise InputError(
            f"{run.path} describes its environment or model in a way that this release cannot "
            f"read ({error.errors()[0]['msg']}). Upgrade meta-policy-reflexion."
        ) from error
    return ForkSpec(environment, actor, config, [one_line(each, 300) for each in doubts + more])


def _environment(
    run: Run, config: Config, flags: Mapping[str, Any]
) -> tuple[EnvironmentSpec, list[str]]:
    recorded = run.header["source"].get("environment")
    if not recorded and not flags.get("env"):
        raise InputError(
            f"{run.path} does not say how to rebuild its environment, since that was a Python "
            "object or your own agent's tools. If it is replay-safe, name it: "
            "mpr fork ... --env package.module:factory."
        )
    spec = EnvironmentSpec.model_validate(recorded or {})
    if spec.env is None and str(run.header["identity"].get("label")).startswith("practice"):
        # Left open, it would mean the real games on a machine that has them.
        spec = spec.model_copy(update={"env": "practice"})
    named = {"env": config.env, "data": config.data}
    spec = spec.model_copy(update={key: named[key] for key in named if flags.get(key)})
    doubts = []
    if spec.env not in (*BUILT_IN, config.env):
        doubts.append(f"load and run the environment {spec.env} (--env)")
    # Game files hold templates that the engine evaluates.
    if spec.data not in (None, config.data) and spec.env != "practice":
        doubts.append(f"load the games in {spec.data} (--data)")
    return spec, doubts


def _actor(
    recorded: Json, config: Config, flags: Mapping[str, Any]
) -> tuple[ModelConfig, list[str]]:
    own, name = config.role("actor"), recorded.get("model")
    if own and flags.get("model") and own.model != name:
        return own, []
    if not name:
        raise InputError("The run's actor was a Python object. Name one to play on: --model M.")
    vouched = name in IN_PROCESS or (own is not None and own.model == name)
    # The address and the key's variable come from the user's settings, never from the folder.
    actor = load_config({**flags, "actor_model": name}).role("actor")
    assert actor is not None
    sampling = {key: recorded[key] for key in SAMPLING if key in recorded}
    given = {key: getattr(actor, key) for key in actor.model_fields_set}
    doubts = [] if vouched else [f"call the model {name}, with your key if it needs one (--model)"]
    return ModelConfig(**given | sampling), doubts


class Replayer:
    """A recorded episode's environment and actor, opened once for any number of forks."""

    def __init__(
        self,
        original: Episode,
        environment: Environment | EnvironmentSpec,
        actor: Model,
        embeddings: Embeddings | None = None,
        budget: Budget | None = None,
        on_step: Callable[[], None] | None = None,
    ) -> None:
        # `learn` stays, since it decides what a retry enforces. Nobody commits a fork's job.
        settings = Settings.from_json(original["settings"]).but(reflect=False, plans=0)
        if is_model_free(actor) or not settings.guidance:
            embeddings = DeterministicFakeEmbedding(size=2)  # Nothing is recalled: load no model.
        self._embeddings, self.on_step = embeddings, on_step
        self._context = Context.open(
            Config(), settings, environment=environment, models={"actor": actor}, budget=budget
        )
        self.actor = self._context.actor_name
        _check_environment(self._context, original)

    @classmethod
    def of(
        cls, original: Episode, spec: ForkSpec, on_step: Callable[[], None] | None = None
    ) -> "Replayer":
        budget = spec.config.budget()
        embeddings = open_embeddings(spec.config.embedder)
        return cls(original, spec.environment, spec.actor, embeddings, budget, on_step)

    def with_rules(self, rules: Iterable[StoredRule]) -> tuple[Context, RuleMemory]:
        """A context with a memory of its own. The real one is never opened."""
        memory = RuleMemory(None, embeddings=self._embeddings)
        memory.write(list(rules))
        return replace(self._context, memory=memory), memory


def _check_environment(context: Context, original: Episode) -> None:
    name, task = context.traits.name, original["task"]
    if not context.traits.replay_safe:
        raise InputError(
            f"{name} is not replay-safe, so a fork could repeat what must happen once. "
            "Set `replay_safe = True` on it if playing a task again is harmless."
        )
    fix = "Name the run's own --env and --data."
    if task not in context.task_ids:
        raise InputError(f"{context.traits.label or name} has no task `{task}`. {fix}")
    start = context.sessions.start("check", task)
    context.sessions.close("check")
    # An episode whose environment failed to open has no start.
    if original["start"]["text"] not in ("", start["text"]):
        raise InputError(f"`{task}` now starts differently from the recorded episode. {fix}")


@dataclass(frozen=True)
class Branch:
    """A fork that has been played."""

    header: Header
    episode: Episode
    rules: Sequence[StoredRule]

    def save(self, out: Path) -> Path:
        episode = self.episode
        with RunJournal(out, self.header) as journal:
            revisions = [rule.model_dump(mode="json") for rule in self.rules]
            journal.append({"type": "rules", "version": episode["memory"], "revisions": revisions})
            journal.add_episode(episode)
            stop = episode["stop"] if episode["outcome"] == "error" else ""
            journal.append({"type": "end", "stop": stop})
        return out


@dataclass(frozen=True)
class Fork:
    """Where to branch off, and what to change. The steps before `step` are kept."""

    run: Run
    episode: str
    step: int = 1
    action: str | None = None
    without: Sequence[str] = ()
    """Ids of rules to switch off, or their first characters."""
    add: Sequence[Rule] = ()
    seed: int | None = None

    def play_as(
        self,
        fork_spec: ForkSpec,
        out: Path | None = None,
        on_step: Callable[[], None] | None = None,
    ) -> Path:
        return self._record(lambda original: Replayer.of(original, fork_spec, on_step), out)

    def play(
        self,
        environment: Environment | EnvironmentSpec,
        actor: Model,
        out: Path | None = None,
        embeddings: Embeddings | None = None,
        budget: Budget | None = None,
        on_step: Callable[[], None] | None = None,
    ) -> Path:
        """Write the fork as a new run, and say where."""
        means = (environment, actor, embeddings, budget, on_step)
        return self._record(lambda original: Replayer(original, *means), out)

    def branch(self, replayer: Replayer) -> Branch:
        """Play the fork, and write nothing."""
        original = self.run.episode(self.episode)
        past, rules = self._past(original), self.run.rules(before=self.episode)
        context, memory = replayer.with_rules(rules.values())
        in_play = [*(r for r in rules.values() if r.active), *(context.settings.only or ())]
        off = [_find(start, in_play) for start in self.without]
        changed, settings = self._change_rules(context, memory, original, off)
        if self.seed is not None:
            settings = settings.but(seed=self.seed)

        job = Job(task=original["task"], attempt=original["attempt"], steps=past)
        job["settings"], job["lessons"] = settings.as_json(), self._lessons(original)
        job["plans"] = original.get("plans", [])
        if self.action is not None:
            job["action"] = _checked_action(self.action, context, settings, original, past)
        header = self._header(context, original, settings, changed)
        job["id"] = f"{header['id']}-fork"
        episode = LocalPlayer(context, on_step=replayer.on_step).play(job)
        episode["rules"] = original["rules"] | episode["rules"]
        return Branch(header, episode, [*rules.values(), *changed])

    def _record(self, open_: Callable[[Episode], Replayer], out: Path | None) -> Path:
        original = self.run.episode(self.episode)
        self._past(original)  # A wrong step is refused before a model is loaded.
        out = self._folder(out)
        return self.branch(open_(original)).save(out)

    def _past(self, original: Episode) -> list[Step]:
        last = last_step(original)
        if not 1 <= self.step <= last:
            raise InputError(f"Episode {self.episode} can be forked at a --step from 1 to {last}.")
        past = deepcopy(original["steps"][: self.step - 1])
        for call in (call for step in past for each in step["tries"] for call in each["calls"]):
            call["usage"], call["cached"] = add_usage(), True  # The original paid for these.
        return past

    def _folder(self, out: Path | None) -> Path:
        home = self.run.path.resolve()
        if out is None:
            names = (home.with_name(f"{home.name}-fork-{number}") for number in count(1))
            out = next(path for path in names if not path.exists())
        taken = out.exists() and (not out.is_dir() or any(out.iterdir()))
        if taken or out.resolve().is_relative_to(home):
            raise InputError(f"A fork cannot go in {out}. Name a new folder outside the run.")
        require_writable(out, "Name another folder with --out.")
        return out

    def _change_rules(
        self, context: Context, memory: RuleMemory, original: Episode, off: Sequence[StoredRule]
    ) -> tuple[list[StoredRule], Settings]:
        """Apply the changes, with settings under which every other rule keeps its power."""
        settings, retry, ids = context.settings, original["attempt"] > 1, {rule.id for rule in off}
        enforced = policy_for(
            context.snapshot().executable, settings, original["actor"], retry
        ).enforced
        changed = [rule.revised(SWITCHED_OFF, status="retired", approved=True) for rule in off]
        memory.write(changed)
        for rule in self.add:
            check_rule(rule, Vocabulary.of(original["start"], context.traits.state_facts))
            if rule.executable and not settings.guard:
                raise InputError("This episode had no guard to enforce a rule. Add it as advice.")
            changed.append(curation.added(context.snapshot().rules, rule, enforce=True))
            memory.write(changed[-1:])
            ids.add(changed[-1].id)
        wanted = [rule for rule in enforced if rule.id not in ids]
        wanted += [rule for rule in changed if rule.active and rule.effect == "prefer"]
        given = policy_for(
            context.snapshot().executable, settings, context.actor_name, retry
        ).enforced
        if {rule.id for rule in given} != {rule.id for rule in wanted}:
            settings = settings.but(only=wanted)
        return changed, settings

    def _lessons(self, original: Episode) -> list[str]:
        if original["actor"] in MODEL_FREE or not reads_notes(original["settings"]):
            return []
        before = takewhile(lambda row: row["id"] != original["id"], self.run.rows.values())
        own = (r for r in before if r["kind"] == "attempt" and r["task"] == original["task"])
        # A folder may hold several runs of the graph on one task. The latest is this episode's.
        ids = {row["attempt"]: row["id"] for row in own if row["attempt"] < original["attempt"]}
        return reduce(with_lesson, (self.run.episode(ids[each]) for each in sorted(ids)), [])

    def _header(
        self,
        context: Context,
        original: Episode,
        settings: Settings,
        changed: list[StoredRule],
    ) -> Header:
        changes = [] if self.action is None else [f"the action `{self.action}`"]
        changes += [f"{'with' if r.active else 'without'} {r.id} ({r.text})" for r in changed]
        changes += (
            [f"the actor {context.actor_name}"] if context.actor_name != original["actor"] else []
        )
        parent = {"id": self.run.header["id"], "episode": self.episode, "step": self.step}
        identity = {
            "environment": context.traits.name,
            "label": context.traits.label or context.traits.name,
            "actor": context.actor_name,
            "settings": settings.as_json(),
            "parent": parent | {"changes": changes},
        }
        tasks = [
            Task(**each) for each in self.run.header["tasks"] if each["id"] == original["task"]
        ]
        header = new_header("fork", identity, tasks, context.source, context.snapshot().version)
        header["parent"] = {"run": str(self.run.path.resolve()), **parent, "changes": changes}
        return header


def typed_rules(
    text: str | None, effect: str | None, action: str | None, when: str | None
) -> list[Rule]:
    """The rule that a person typed, if they typed one."""
    if not text and (effect or action or when):
        raise InputError("A new rule needs its text too: --add TEXT.")
    if (action or when) and effect in (None, "advise"):
        raise InputError("A rule with an action or a condition needs an effect: forbid or prefer.")
    fields = {"text": text, "effect": effect or "advise", "action": action, "when": when}
    return [curation.make_rule(**fields)] if text else []


def last_step(episode: Episode) -> int:
    """The last step that can be played again. One that broke off counts."""
    broke_off = episode["outcome"] == "error" or episode["stop"] == "no action"
    return max(1, len(episode["steps"]) + broke_off)


def _find(start: str, rules: Sequence[StoredRule]) -> StoredRule:
    found = {rule.id: rule for rule in reversed(rules) if rule.id.startswith(start)}
    if not start or len(found) != 1:
        raise InputError(
            f"No single rule named `{one_line(start, 40)}` was active in that episode. "
            "`mpr show RUN --rules` lists the ids."
        )
    return next(iter(found.values()))


def require_writable(folder: Path, fix: str) -> None:
    """Said at once, and not after a model has been paid."""
    if not os.access(next(filter(Path.exists, folder.resolve().parents)), os.W_OK):
        raise InputError(f"Cannot write to {folder}. {fix}")


def _checked_action(
    action: str, context: Context, settings: Settings, original: Episode, past: Sequence[Step]
) -> str:
    """Refuse what the guard would reject, or the actor would quietly choose in the user's place."""
    situation = Situation.at_start(original["start"])
    for step in past:
        situation = situation.after(step["action"], step["result"])
    if not action.strip():
        raise InputError("The action is empty. Name one, or leave it out to let the actor choose.")
    action = situation.syntax.parse(action).text
    policy = policy_for(
        context.snapshot().executable, settings, context.actor_name, original["attempt"] > 1
    )
    rejection = ActionFilter(policy, situation).check(action) if settings.guard else None
    if rejection and (rule := rejection["rule"]):
        raise InputError(
            f"Rule {rule} blocks `{action}`: {rejection['reason']} "
            f"Switch it off too: --without {rule}."
        )
    if rejection:
        offered = one_line("; ".join(situation.offered or ()), 1000)
        raise InputError(f"`{action}` is not on offer at that step. These are: {offered}")
    return action
