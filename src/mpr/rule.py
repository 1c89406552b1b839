"""A rule, as people and models write it and as the memory keeps it."""

import hashlib
import json
from datetime import datetime
from operator import not_
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, NonNegativeInt, field_validator

from mpr.records import Shown

Effect = Literal["advise", "forbid", "ask", "prefer"]
Source = Literal["model", "mined", "built-in", "user"]
Status = Literal["candidate", "advisory", "enforced", "retired"]

MAX_TEXT = 600
SIGNATURE = {"by", "at", "packs"}
"""Who made a revision, when and from what. They are no part of a memory's version."""


class Rule(BaseModel):
    """A lesson in words and, unless it only advises, as a condition on an action."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    text: str = Field(min_length=1, max_length=MAX_TEXT)
    effect: Effect = "advise"
    action: str | None = Field(None, max_length=600, description="None applies to every action.")
    when: str | None = Field(None, description="A CEL condition. None is always true.")
    priority: int = Field(0, description="Among `prefer` rules, the highest that matches decides.")

    @field_validator("text", "action", "when", mode="before")
    @classmethod
    def _trim(cls, value: Any) -> Any:
        return value.strip() if isinstance(value, str) else value

    @field_validator("action", mode="before")
    @classmethod
    def _joined(cls, value: Any) -> Any:
        several = isinstance(value, list | tuple) and value
        return ", ".join(value) if several and all(isinstance(v, str) for v in value) else value

    @field_validator("action", "when")
    @classmethod
    def _blank_is_none(cls, value: str | None) -> str | None:
        return value or None

    @property
    def executable(self) -> bool:
        return self.effect != "advise"

    @property
    def actions(self) -> tuple[str, ...]:
        """The names in `action`, which commas part. Empty for a rule on every action."""
        return tuple(name.strip() for name in self.action.split(",")) if self.action else ()


class Evidence(BaseModel):
    """One episode in which a rule was recalled or fired."""

    model_config = ConfigDict(frozen=True)

    episode: str
    task: str
    actor: str
    won: bool | None = Field(description="None: nobody has judged the episode.")
    late: bool = Field(False, description="From later feedback, which replaces the first entry.")
    recalled: bool = False
    fired: int = Field(0, description="Steps at which it was enforced and narrowed the choice.")
    shadow: int = Field(0, description="Steps at which it would have blocked the action taken.")
    obeyed: bool = Field(False, exclude_if=not_, description="It had a say, and the actor kept it.")

    @property
    def followed(self) -> bool:
        """Only then does the outcome say anything about following the rule."""
        return not self.shadow


class Plan(BaseModel):
    """A win without the steps that it did not need. A memory keeps the shortest for each task."""

    model_config = ConfigDict(frozen=True)

    environment: str
    task: str
    episode: str
    goal: str
    actions: tuple[str, ...]
    things: tuple[str, ...] = Field((), description="The goal's words for what it acted on.")

    @property
    def key(self) -> tuple[str, str]:
        return self.environment, self.task

    def beats(self, other: "Plan | None") -> bool:
        """Ties are broken by the episode's id, so that it does not matter who wrote first."""
        return not other or (len(self.actions), self.episode) < (len(other.actions), other.episode)


class Mark(BaseModel):
    """A person's word on one call that a rule would have blocked."""

    model_config = ConfigDict(frozen=True)

    conversation: str
    call: str
    right: bool = Field(description="Whether blocking it would have been right.")
    by: str
    at: str


class Record(BaseModel):
    """What a rule would have done on history. The counts are of conversations."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    failed_stopped: NonNegativeInt = 0
    passed_stopped: NonNegativeInt = 0
    failed: NonNegativeInt = Field(0, description="All the failed runs that it was tested on.")
    passed: NonNegativeInt = 0
    failed_tasks: NonNegativeInt = Field(0, description="Distinct tasks among `failed_stopped`.")
    passed_tasks: NonNegativeInt = 0
    unevaluated: NonNegativeInt = Field(0, description="Calls that it could not be evaluated on.")
    unjudged: NonNegativeInt = Field(0, exclude_if=not_, description="Those with no verdict.")
    unjudged_stopped: NonNegativeInt = Field(0, exclude_if=not_)
    model_judged: NonNegativeInt = Field(0, exclude_if=not_, description="Verdicts by a model.")


class ExampleCall(BaseModel):
    """A call that came before an example's."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str = Field(min_length=1)
    args: dict[str, JsonValue] = {}
    result: JsonValue = None


class Example(BaseModel):
    """A tool call, with as much of its conversation as a rule needs to judge it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    tool: str | None = Field(None, min_length=1, description="None is the rule's own action.")
    args: dict[str, JsonValue] = {}
    history: tuple[ExampleCall, ...] = ()
    said: tuple[str, ...] = ()
    replies: tuple[str, ...] = ()
    now: datetime | None = None
    context: dict[str, JsonValue] = {}

    @field_validator("now", mode="before")
    @classmethod
    def _iso(cls, value: Any) -> Any:
        """Pydantic alone would take a number, such as a year, for seconds since 1970."""
        return value if value is None else datetime.fromisoformat(str(value))

    def __hash__(self) -> int:
        return hash((self.tool, self.said))


class Proposal(Rule):
    """A rule as a model hands it to the gate. The fields are those of `StoredRule`."""

    passage: str = ""
    blocks: tuple[Example, ...] = ()
    allows: tuple[Example, ...] = ()


class StoredRule(Rule):
    """One revision of a rule. `wins` and `losses` are summed from its evidence on reading."""

    id: str
    revision: int = 1
    source: Source = "user"
    status: Status = "candidate"
    reason: str = Field("", description="Why this revision was made.")
    episodes: tuple[str, ...] = Field((), description="The episodes behind this revision.")
    origin: tuple[str, ...] = Field((), description="The episodes that the rule came from.")
    cue: tuple[str, ...] = Field((), description="Recall's views of the step that it came from.")
    environment: str = ""
    actor: str = Field("", description="The actor that its status was measured with.")
    approved: bool = Field(False, description="A person vouched for it; the gate leaves it alone.")
    replaces: str | None = Field(None, description="The rule to retire once this one is enforced.")
    wins: int = 0
    losses: int = 0
    by: str = Field("", exclude_if=not_, description="The person who decided on this revision.")
    at: str = Field("", exclude_if=not_, description="When they did, in ISO 8601.")
    packs: tuple[str, ...] = Field((), exclude_if=not_, description="Set where they change.")
    resets: int = Field(0, exclude_if=not_, description="Approvals that rollbacks took back.")
    earned: bool = Field(False, exclude_if=not_, description="It passed its trial, in review mode.")
    passage: str = Field("", exclude_if=not_, description="The policy's words that it is from.")
    threads: tuple[str, ...] = Field(
        (), exclude_if=not_, description="The only threads that are shown it. Empty for all."
    )
    record: Record | None = Field(None, exclude_if=not_)
    blocks: tuple[Example, ...] = Field((), exclude_if=not_, description="Calls it must block.")
    allows: tuple[Example, ...] = Field((), exclude_if=not_, description="Calls it must allow.")

    @property
    def embedded(self) -> tuple[str, ...]:
        return self.text, *self.cue

    @property
    def confidence(self) -> float:
        """The posterior mean of winning when the rule is in play, from a uniform prior."""
        return (self.wins + 1) / (self.wins + self.losses + 2)

    @property
    def constraint(self) -> bool:
        """A user's enforced `forbid`. It never yields, and blocks if it cannot be evaluated."""
        stated = self.source == "user" and self.approved
        return stated and self.effect == "forbid" and self.status == "enforced"

    @property
    def from_miner(self) -> bool:
        """The miner proposes its findings and its fixed templates as one list."""
        return self.source in ("mined", "built-in")

    @property
    def active(self) -> bool:
        return self.status in ("advisory", "enforced")

    def revised(self, reason: str, **changes: Any) -> "StoredRule":
        """The next revision. What a condition has earned is dropped when it changes."""
        same = all(changes.get(n, getattr(self, n)) == getattr(self, n) for n in ("action", "when"))
        stale = SIGNATURE if same else SIGNATURE | {"record", "earned"}
        if changes.get("status", self.status) != self.status:
            stale = stale | {"earned"}
        changes = {"episodes": (), **changes, "reason": reason, "revision": self.revision + 1}
        return StoredRule.model_validate(self.model_dump(exclude=stale) | changes)


def shown(rule: StoredRule) -> Shown:
    return Shown(
        revision=rule.revision,
        text=rule.text,
        effect=rule.effect,
        action=rule.action,
        when=rule.when,
        status=rule.status,
    )


def rule_id(rule: Rule) -> str:
    """A short id from what the rule first did or said, so that writing it twice is harmless."""
    what = [rule.action, rule.when] if rule.executable else [rule.action, rule.when, rule.text]
    return "r" + digest([rule.effect, *what])[:8]


def key_of(namespace: str) -> str:
    """Any namespace as a name that Chroma and every file system accept."""
    return digest(namespace)[:24]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
