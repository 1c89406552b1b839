"""Playing on from a recorded step with something changed. It is one job for the agent graph."""

import os
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from itertools import count, takewhile
from pathlib import Path

from langchain_core.embeddings import Embeddings

from mpr.environment import Environment, Task
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError
from mpr.memory.learning.reflection import reads_notes
from mpr.memory.rules.facts import Situation
from mpr.memory.rules.guard import Guard
from mpr.memory.rules.power import policy_for
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.memory.store import curation
from mpr.memory.store.memory import RuleMemory
from mpr.models.budget import Budget
from mpr.models.spec import MODEL_FREE
from mpr.nodes.commit import with_lesson
from mpr.nodes.context import Context
from mpr.nodes.state import Job
from mpr.records import Episode, Step, add_usage
from mpr.rule import Rule, StoredRule
from mpr.runs.folder import Header, Run
from mpr.runs.fork_spec import ForkSpec
from mpr.runs.journal import RunJournal, new_header
from mpr.runs.players import LocalPlayer
from mpr.runs.replayer import Replayer
from mpr.settings import Settings
from mpr.spec import Model
from mpr.text import one_line

SWITCHED_OFF = "Switched off for this fork."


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
            stop = episode["stop"] * (episode["outcome"] == "error")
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
