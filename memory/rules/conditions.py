"""Holding one rule against an action, or against all that are on offer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from mpr.errors import InputError
from mpr.memory.rules.cel import Condition, Unknown, condition
from mpr.memory.rules.facts import Situation
from mpr.records import Rejection
from mpr.rule import Rule, StoredRule
from mpr.text import one_line

STOPPING = ("forbid", "ask")
"""The effects that keep an action from running."""


class Candidate(Protocol):
    """An action, with the facts that hold as it is about to run."""

    @property
    def name(self) -> str: ...

    @property
    def facts(self) -> Mapping[str, Any]: ...

    @property
    def is_call(self) -> bool: ...


@dataclass(frozen=True)
class Block:
    rule: Rule
    candidate: Candidate
    unknown: Unknown | None
    """Why the condition could not be evaluated, if that is why the rule blocks."""

    @property
    def facts(self) -> dict[str, Any]:
        """The values that the condition read, by name."""
        compiled = _compiled(self.rule.when) if self.rule.when else None
        return compiled.values(self.candidate.facts) if isinstance(compiled, Condition) else {}

    @property
    def reason(self) -> str:
        if self.unknown is None:
            return self.rule.text
        return f"{self.rule.text} (Its condition cannot be evaluated, so it blocks. {self._gap()})"

    def rejection(self) -> Rejection:
        stored = self.rule if isinstance(self.rule, StoredRule) else None
        return Rejection(
            layer="constraint" if stored and stored.constraint else "rule",
            rule=stored.id if stored else None,
            reason=self.reason,
            facts=self.facts,
        )

    def _gap(self) -> str:
        assert self.unknown is not None
        match (self.unknown.missing or "").split("."):
            case ["action", "about", name] if name in self.candidate.facts["action"]["args"]:
                return f"No result so far shows a record with this `{name}`. Look it up first."
            case ["history[]", "result"] | ["observation"]:
                return "A result that it reads is too old or too long to have been kept."
            case ["context"]:
                return "The application gave no `context` for this call."
        return self.unknown.reason


def blocks(rule: Rule, candidate: Candidate) -> Block | None:
    """Whether a rule stops an action, whatever power it has. Enforcement, shadow counts,
    back-tests and the debugger all ask this, so a rule does live what it did on history."""
    if rule.effect not in STOPPING:
        return None
    result = outcome(rule, candidate)
    if not isinstance(result, Unknown):
        return Block(rule, candidate, None) if result else None
    # A tool call cannot be undone. In a game, only a person's rule blocks on a doubt.
    vouched = rule.effect == "ask" or (isinstance(rule, StoredRule) and rule.constraint)
    return Block(rule, candidate, result) if candidate.is_call or vouched else None


def outcome(rule: Rule, candidate: Candidate) -> bool | Unknown:
    if rule.action is not None and rule.action != candidate.name:
        return False
    if rule.when is None:
        return True
    compiled = _compiled(rule.when)
    return compiled if isinstance(compiled, Unknown) else compiled.evaluate(candidate.facts)


def applies(rule: Rule, situation: Situation, action: str) -> bool | None:
    """Whether the rule matches one action. None: its condition cannot be evaluated."""
    result = outcome(rule, situation.candidate(action))
    return None if isinstance(result, Unknown) else result


def matching(rule: Rule, situation: Situation) -> list[str]:
    """The offered actions that the rule blocks or, if it is a `prefer`, that it matches."""
    actions = situation.offered if rule.action is None else situation.by_name.get(rule.action)
    if not actions:
        return []
    key = (rule.effect, rule.action, rule.when, isinstance(rule, StoredRule) and rule.constraint)
    if key not in situation.matches:
        if rule.effect in STOPPING:
            found = [a for a in actions if blocks(rule, situation.candidate(a))]
        else:
            found = [a for a in actions if outcome(rule, situation.candidate(a)) is True]
        situation.matches[key] = found
    return situation.matches[key]


def reads(rule: Rule) -> list[tuple[str, ...]]:
    """The paths of the facts that a rule reads."""
    compiled = _compiled(rule.when) if rule.when else None
    return list(compiled.paths) if isinstance(compiled, Condition) else []


def _compiled(source: str) -> Condition | Unknown:
    """A stored condition that no longer compiles must not take the other rules down with it."""
    try:
        return condition(source)
    except InputError as error:
        return Unknown(one_line(str(error), 200), None)
