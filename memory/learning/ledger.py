"""A batch of changes to the memory, each with its reason."""

from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any, NotRequired, cast

from typing_extensions import TypedDict

from mpr.memory.rules.conditions import STOPPING
from mpr.memory.store.snapshot import Snapshot
from mpr.records import Decision, Json, Ruling
from mpr.rule import Evidence, Plan, StoredRule


class SavedCommit(TypedDict):
    """A `Commit` as a run's journal holds it."""

    revisions: list[Json]
    evidence: list[tuple[str, Json]]
    decisions: list[Decision]
    replay_steps: NotRequired[int]
    kept_plans: NotRequired[list[Json]]


@dataclass
class Commit:
    """What one episode or one study changes. It is written to the memory as a whole."""

    revisions: list[StoredRule] = field(default_factory=list)
    evidence: list[tuple[str, Evidence]] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    replay_steps: int = 0
    plans: list[Plan] = field(default_factory=list)

    def as_json(self) -> SavedCommit:
        saved: SavedCommit = {
            "revisions": [rule.model_dump(mode="json") for rule in self.revisions],
            "evidence": [(id_, each.model_dump(mode="json")) for id_, each in self.evidence],
            "decisions": self.decisions,
        }
        if self.replay_steps:
            saved["replay_steps"] = self.replay_steps
        if self.plans:
            saved["kept_plans"] = [plan.model_dump(mode="json") for plan in self.plans]
        return saved

    @classmethod
    def from_json(cls, event: Json) -> "Commit":
        """From a journal's event, which holds a `SavedCommit` and whatever its writer added."""
        data = cast(SavedCommit, event)
        return cls(
            [StoredRule.model_validate(rule) for rule in data["revisions"]],
            [(id_, Evidence.model_validate(each)) for id_, each in data["evidence"]],
            data["decisions"],
            data.get("replay_steps", 0),
            [Plan.model_validate(plan) for plan in data.get("kept_plans", ())],
        )


class Ledger:
    """A snapshot with the changes made so far laid over it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.commit = Commit()
        self._changed: dict[str, StoredRule] = {}
        self.rules = ChainMap(self._changed, snapshot.rules)  # type: ignore[arg-type]

    @property
    def executable(self) -> list[StoredRule]:
        """The forbid and prefer rules that are not retired."""
        ids = dict.fromkeys([*(rule.id for rule in self.snapshot.executable), *self._changed])
        rules = (self.rules[id_] for id_ in ids)
        return [rule for rule in rules if rule.executable and rule.status != "retired"]

    @property
    def stopping(self) -> list[StoredRule]:
        """The active rules that can keep a call from running, approved or not."""
        return [rule for rule in self.executable if rule.active and rule.effect in STOPPING]

    def evidence(self, rule_id: str) -> list[Evidence]:
        stored = self.snapshot.evidence(rule_id) if rule_id in self.snapshot.rules else []
        return stored + [each for id_, each in self.commit.evidence if id_ == rule_id]

    def add(self, rule: StoredRule, verdict: Ruling) -> StoredRule:
        self._changed[rule.id] = rule
        self.commit.revisions.append(rule)
        self.note(rule.id, rule.text, verdict, rule.reason)
        return rule

    def revise(self, rule: StoredRule, verdict: Ruling, reason: str, **changes: Any) -> StoredRule:
        return self.add(self.rules[rule.id].revised(reason, **changes), verdict)

    def note(self, rule_id: str | None, text: str, verdict: Ruling, reason: str) -> None:
        self.commit.decisions.append(
            Decision(rule=rule_id, text=text, verdict=verdict, reason=reason)
        )
