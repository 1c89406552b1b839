"""Playing on from a recorded step with something changed. It is one job for the agent graph."""

import os
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings

from mpr.environment import Environment, Task
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError
from mpr.memory.recall.embedding import open_embeddings
from mpr.memory.rules.conditions import check_rule
from mpr.memory.rules.facts import Situation, Vocabulary
from mpr.memory.rules.guard import Guard
from mpr.memory.rules.power import policy_for
from mpr.memory.store import curation
from mpr.memory.store.memory import RuleMemory
from mpr.models.budget import Budget
from mpr.models.lexical import CHOOSERS
from mpr.nodes.commit import with_lesson
from mpr.nodes.context import Context
from mpr.nodes.state import Job
from mpr.records import Episode, Step, add_usage
from mpr.rule import Rule, StoredRule
from mpr.runs.folder import Header, Run
from mpr.runs.fork_spec import ForkSpec
from mpr.runs.journal import RunJournal, new_header
from mpr.runs.players import LocalPlayer
from mpr.settings import Settings
from mpr.spec import AgentSpec, Model, name_of
from mpr.text import one_line

SWITCHED_OFF = "Switched off for this fork."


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

    def play_as(
        self,
        fork_spec: ForkSpec,
        out: Path | None = None,
        on_step: Callable[[], None] | None = None,
    ) -> Path:
        config = fork_spec.config
        budget, embeddings = (
            Budget(config.max_tokens, config.max_cost),
            open_embeddings(config.embedder),
        )
        return self.play(fork_spec.environment, fork_spec.actor, out, embeddings, budget, on_step)

    def play(
        self,
        environment: Environment | EnvironmentSpec,
        actor: Model,
        out: Path | None = None,
        embeddings: Embeddings | None = None,
        budget: Budget | None = None,
        on_step: Callable[[], None] | None = None,
    ) -> Path:
        """Write the fork as a new run, and say where. The real memory is never opened."""
        original = self.run.episode(self.episode)
        past, out = self._past(original), self._folder(out)
        # `learn` stays, since it decides what a retry enforces. Nobody commits a fork's job.
        settings = Settings().but(**original["settings"]).but(reflect=False)
        rules = self.run.rules(before=self.episode)
        in_play = [*(rule for rule in rules.values() if rule.active), *(settings.only or ())]
        off = [_find(start, in_play) for start in self.without]
        if name_of(actor) in CHOOSERS or not settings.guidance:
            embeddings = DeterministicFakeEmbedding(size=2)  # Nothing is recalled: load no model.
        memory = RuleMemory(None, embeddings=embeddings)
        memory.write(list(rules.values()))
        spec = AgentSpec(environment, {"actor": actor}, memory, settings)
        context = Context.open(spec, budget)
        _check_environment(context, original)
        changed, settings = self._change_rules(context, memory, original, off)

        job = Job(task=original["task"], attempt=original["attempt"], steps=past)
        job["settings"], job["lessons"] = settings.as_json(), self._lessons(original)
        if self.action is not None:
            job["action"] = _checked_action(self.action, context, settings, original, past)
        header = self._header(context, original, settings, changed)
        job["id"] = f"{header['id']}-fork"
        episode = LocalPlayer(context, on_step=on_step).play(job)
        episode["rules"] = original["rules"] | episode["rules"]
        with RunJournal(out, header) as journal:
            revisions = [rule.model_dump(mode="json") for rule in (*rules.values(), *changed)]
            journal.append({"type": "rules", "version": episode["memory"], "revisions": revisions})
            journal.add_episode(episode)
            journal.append(
                {"type": "end", "stop": episode["stop"] * (episode["outcome"] == "error")}
            )
        return out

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
        # Said now, and not after the model has been paid.
        if not os.access(next(filter(Path.exists, out.resolve().parents)), os.W_OK):
            raise InputError(f"Cannot write to {out}. Name another folder with --out.")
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
        lessons: list[str] = []
        if original["settings"].get("learn") == "lessons":
            for row in self.run.rows.values():
                if row["task"] == original["task"] and row["attempt"] < original["attempt"]:
                    lessons = with_lesson(lessons, self.run.episode(row["id"]))
        return lessons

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
        header = new_header(
            "fork", identity, tasks, context.spec.source(), context.snapshot().version
        )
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
    rejection = Guard(policy, situation).check(action) if settings.guard else None
    if rejection and (rule := rejection["rule"]):
        raise InputError(
            f"Rule {rule} blocks `{action}`: {rejection['reason']} "
            f"Switch it off too: --without {rule}."
        )
    if rejection:
        offered = one_line("; ".join(situation.offered or ()), 1000)
        raise InputError(f"`{action}` is not on offer at that step. These are: {offered}")
    return action
