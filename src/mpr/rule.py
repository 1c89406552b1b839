"""A rule, as people and models write it and as the memory keeps it."""

import hashlib
import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from mpr.records import Shown

Effect = Literal["advise", "forbid", "ask", "prefer"]
Source = Literal["model", "mined", "user"]
Status = Literal["candidate", "advisory", "enforced", "retired"]

MAX_TEXT = 600


class Rule(BaseModel):
    """A lesson in words and, unless it only advises, as a condition on an action."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    text: str = Field(min_length=1, max_length=MAX_TEXT)
    effect: Effect = "advise"
    action: str | None = Field(None, max_length=100, description="None applies to every action.")
    when: str | None = Field(None, description="A CEL condition. None is always true.")
    priority: int = Field(0, description="Among `prefer` rules, the highest that matches decides.")

    @field_validator("text", "action", "when", mode="before")
    @classmethod
    def _trim(cls, value: Any) -> Any:
        return value.strip() if isinstance(value, str) else value

    @field_validator("action", "when")
    @classmethod
    def _blank_is_none(cls, value: str | None) -> str | None:
        return value or None

    @property
    def executable(self) -> bool:
        return self.effect != "advise"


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

    @property
    def followed(self) -> bool:
        """Only then does the outcome say anything about following the rule."""
        return not self.shadow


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
    def active(self) -> bool:
        return self.status in ("advisory", "enforced")

    def revised(self, reason: str, **changes: Any) -> "StoredRule":
        """The next revision."""
        changes = {"episodes": (), **changes, "reason": reason, "revision": self.revision + 1}
        return StoredRule.model_validate(self.model_dump() | changes)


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


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
