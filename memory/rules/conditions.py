"""Holding one rule against an action, or against all that are on offer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from mpr.conversations.model import REPLY, holders
from mpr.errors import InputError
from mpr.memory.rules.call_facts import CallFacts
from mpr.memory.rules.cel import UNRECORDED, Cause, Condition, Unknown, condition
from mpr.memory.rules.game_facts import Situation
from mpr.memory.rules.vocabulary import misspelling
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
    awaits: tuple[str, ...] = ()
    """The tools that are still running, if the rule might pass the call once they have ended."""

    @property
    def rule_id(self) -> str | None:
        return self.rule.id if isinstance(self.rule, StoredRule) else None

    @property
    def cannot_tell(self) -> bool:
        """For a back-test: the record lacks a fact that the live guard may well have had."""
        if self.unknown is None or self.unknown.unseen != UNRECORDED:
            return False
        held = holders(self.candidate.call) if isinstance(self.candidate, CallFacts) else []
        return self.rule_id not in held

    @property
    def causes(self) -> list[Cause]:
        compiled = _compiled(self.rule.when) if self.rule.when else None
        return compiled.causes(self.candidate.facts) if isinstance(compiled, Condition) else []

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
            rule=self.rule_id,
            reason=self.reason,
            facts=self.facts,
        )

    def _gap(self) -> str:
        assert self.unknown is not None
        match (self.unknown.missing or "").split("."):
            case ["action", "about", name] if name in self.candidate.facts["action"]["args"]:
                return f"No result so far shows a record with this `{name}`. Look it up first."
            case ["context"]:
                return "The application gave no `context` for this call."
        return self.unknown.reason


def blocks(rule: Rule, candidate: Candidate) -> Block | None:
    """Whether a rule stops an action, whatever power it has. Enforcement, shadow counts,
    back-tests and the debugger all ask this, so a rule does live what it did on history."""
    if rule.effect not in STOPPING:
        return None
    block = _block(rule, candidate)
    if not isinstance(candidate, CallFacts) or (other := candidate.without_running) is None:
        return block
    # Each call that is still running may yet work or fail, and the rule must hold either way.
    if_they_fail = _block(rule, other)
    if block and if_they_fail:
        return block if block.unknown is None else if_they_fail
    block = block or if_they_fail
    return block and replace(block, awaits=tuple(candidate.running))


def _block(rule: Rule, candidate: Candidate) -> Block | None:
    result = outcome(rule, candidate)
    if not isinstance(result, Unknown):
        return Block(rule, candidate, None) if result else None
    # A tool call cannot be undone. In a game, only a person's rule blocks on a doubt.
    vouched = rule.effect == "ask" or (isinstance(rule, StoredRule) and rule.constraint)
    return Block(rule, candidate, result) if candidate.is_call or vouched else None


def concerns(rule: Rule, name: str) -> bool:
    """Whether a rule is for this action. One that names none is for all but the reply."""
    if rule.action is None:
        return name != REPLY
    return rule.action == name or ("," in rule.action and name in rule.actions)


def outcome(rule: Rule, candidate: Candidate) -> bool | Unknown:
    if not concerns(rule, candidate.name):
        return False
    if rule.when is None:
        return True
    if isinstance(compiled := _compiled(rule.when), Unknown):
        return compiled
    schemas = candidate.schemas if isinstance(candidate, CallFacts) else None
    if schemas and (typo := misspelling(rule.when, rule.action, candidate.name, schemas)):
        return Unknown(typo)
    return compiled.evaluate(candidate.facts)


def applies(rule: Rule, situation: Situation, action: str) -> bool | None:
    """Whether the rule matches one action. None: its condition cannot be evaluated."""
    result = outcome(rule, situation.candidate(action))
    return None if isinstance(result, Unknown) else result


def matching(rule: Rule, situation: Situation) -> list[str]:
    """The offered actions that the rule blocks or, if it is a `prefer`, that it matches."""
    if rule.action is None:
        actions = situation.offered
    elif "," in rule.action:
        actions = [text for name in rule.actions for text in situation.by_name.get(name, ())]
    else:
        actions = situation.by_name.get(rule.action)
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
