"""The gate that every proposal passes: well-formed, new, back-tested. Trials come after it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from mpr.errors import InputError
from mpr.memory.learning.backtest import Precedent, alike, blocked_win, fires_in
from mpr.memory.learning.ledger import Ledger
from mpr.memory.learning.merit import History, summary
from mpr.memory.learning.particulars import numbered_kinds, too_particular
from mpr.memory.rules.conditions import STOPPING
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.memory.rules.words import words_of
from mpr.records import Edit, Json
from mpr.rule import Rule, Source, Status, StoredRule, digest, rule_id

CLOSE = 0.6
"""Cosine similarity from which two texts may be the same advice."""

_NEGATION = re.compile(
    r"\b(not|no|never|avoid\w*|without|stop|refrain|cannot|skip)\b|n['\u2019]t\b"
)


@dataclass(frozen=True)
class Gate:
    """Judges proposals from one source against the episodes at hand, and notes each decision."""

    ledger: Ledger
    vocabulary: Vocabulary
    source: Source
    environment: str
    actor: str
    seen_in: Sequence[Precedent]
    """The episodes that the proposals came from."""
    wins: Sequence[Precedent] = ()
    """Shortened plans, or whole wins where replay is unsafe."""
    strict: bool = True
    """False admits whatever is written, as the paper does."""
    cue: tuple[str, ...] = ()
    history: History | None = None
    """Conversations, whose verdicts are noisy. They are weighed, where one of `wins` would veto."""
    tried: int | None = None
    """How many rules a proposal is the pick of. None trusts its source; see `History.objection`."""

    def apply(self, edit: Edit) -> None:
        target = self.ledger.rules.get(edit["id"] or "")
        rule = Rule.model_validate(edit["rule"]) if edit["rule"] else None
        if rule is not None and (edit["op"] == "add" or target is None):
            self.admit(rule, same_as=target)
        elif target is None or target.status == "retired":
            self.ledger.note(edit["id"], "", "rejected", "There is no such rule to change.")
        elif target.approved:
            reason = "A person approved this rule, so only a person changes it."
            self.ledger.note(target.id, target.text, "rejected", reason)
        elif rule is not None:
            self._revise(target, rule)
        elif target.status == "enforced":
            reason = "The distiller would retire it, but only evidence retires an enforced rule."
            self.ledger.note(target.id, target.text, "rejected", reason)
        else:
            reason = "The distiller withdrew it."
            self.ledger.revise(target, "retired", reason, status="retired", episodes=self._episodes)

    def admit(
        self, rule: Rule, same_as: StoredRule | None = None, replaces: str | None = None
    ) -> StoredRule | None:
        """The stored rule that now stands for the proposal, or None if it was rejected."""
        if problem := self._problem(rule, replaces):
            self.ledger.note(None, rule.text, "rejected", problem)
            return None
        if twin := self._twin(rule, same_as):
            origin = tuple(dict.fromkeys([*twin.origin, *self._episodes]))
            reason = "It was proposed again from another episode."
            if origin == twin.origin or twin.approved:
                self.ledger.note(twin.id, rule.text, "merged", "The memory has this rule already.")
                return twin
            changes: Json = {"origin": origin[:20], "episodes": self._episodes}
            if history := self._history_for(twin):
                records = filter(None, [history.record(twin), twin.record])
                changes["record"] = max(records, key=lambda each: each.failed + each.passed)
            return self.ledger.revise(twin, "merged", reason, **changes)
        status, reason = self._standing(rule)
        fields = dict(rule) | self._provenance(rule, status) | {"replaces": replaces}
        old = self.ledger.rules.get(id_ := rule_id(rule))
        if old is not None and old.status == "retired":
            return self._revive(old, fields)
        if old is not None:
            id_ = "r" + digest([id_, rule.priority, rule.text])[:8]
        if id_ in self.ledger.rules:
            self.ledger.note(id_, rule.text, "rejected", "This very proposal was judged before.")
            return None
        stored = StoredRule(id=id_, reason=reason, origin=self._episodes, **fields)
        return self.ledger.add(stored, "admitted")

    @property
    def _episodes(self) -> tuple[str, ...]:
        return tuple(trail.episode for trail in self.seen_in[:20])

    @cached_property
    def _kinds(self) -> set[str]:
        return numbered_kinds(self.seen_in)

    def _provenance(self, rule: Rule, status: Status) -> Json:
        history = self._history_for(rule)
        return {
            "record": history and history.record(rule),
            "status": status,
            "source": self.source,
            "environment": self.environment,
            "actor": self.actor,
            "cue": self.cue,
            "episodes": self._episodes,
        }

    def _history_for(self, rule: Rule) -> History | None:
        return self.history if self.strict and rule.effect in STOPPING else None

    def _problem(self, rule: Rule, replaces: str | None) -> str | None:
        try:
            check_rule(rule, self.vocabulary)
        except InputError as error:
            return f"Not well-formed: {error}"
        if self.strict and self.source == "model" and (why := too_particular(rule, self._kinds)):
            return why
        if history := self._history_for(rule):
            twin = self._twin(rule, None)
            others = [old for old in self.ledger.stopping if old.id != replaces and old is not twin]
            return history.objection(rule, others, self.tried)
        blocked = blocked_win(rule, self.wins) if self.strict else None
        return blocked[1] if blocked else None

    def _standing(self, rule: Rule) -> tuple[Status, str]:
        if not self.strict:
            return "advisory", "Admitted without trial, since the gate is off."
        if not rule.executable:
            return "advisory", "New advice from a grounded reflection."
        if history := self._history_for(rule):
            return "advisory", f"On history, {summary(history.record(rule))}. It awaits approval."
        if not fires_in(rule, [*self.seen_in, *self.wins]):
            if self.vocabulary.tools is not None:
                # A conversation cannot be played again, so the lesson would wait for ever.
                return "advisory", "It stops no call of its conversation, so it is only advice."
            return (
                "candidate",
                "It applies nowhere in its episode, so it waits for one where it does.",
            )
        reason = f"Well-formed, new, and blocks none of {len(self.wins)} known wins."
        rivals = [r.id for r in self.ledger.executable if cancels(r, rule) or cancels(rule, r)]
        return "advisory", reason + (f" It conflicts with {', '.join(rivals)}." if rivals else "")

    def _twin(self, rule: Rule, same_as: StoredRule | None) -> StoredRule | None:
        if rule.executable:
            return next((old for old in self.ledger.executable if self._alike(rule, old)), None)
        near = {old.id: score for old, score in self.ledger.snapshot.similar(rule.text, 10)}
        fresh = [old.id for old in self.ledger.commit.revisions]
        for old in (self.ledger.rules[id_] for id_ in [*near, *fresh]):
            if old.status == "retired":
                continue
            if words_of(old.text) == words_of(rule.text):
                return old
            # Opposites embed alike, and a weak distiller calls anything the same.
            called_same = same_as is not None and same_as.id == old.id
            if called_same and near.get(old.id, 0) >= CLOSE and not opposed(old.text, rule.text):
                return old
        return None

    def _alike(self, rule: Rule, old: Rule) -> bool:
        if (history := self._history_for(rule)) and rule.action == old.action:
            stopped = sorted(history.stopped([rule, old]))
            return alike(rule, old, [history.trails[id_] for id_ in stopped])
        return alike(rule, old, [*self.seen_in, *self.wins])

    def _revise(self, old: StoredRule, rule: Rule) -> None:
        if old.status == "enforced":
            # What earned its place keeps it until the new version has earned it too.
            self.admit(rule, replaces=old.id)
        elif problem := self._problem(rule, old.id):
            self.ledger.note(old.id, rule.text, "rejected", problem)
        else:
            status, reason = self._standing(rule)
            changes = dict(rule) | self._provenance(rule, status)
            self.ledger.revise(old, "revised", f"Revised by the distiller. {reason}", **changes)

    def _revive(self, old: StoredRule, fields: Json) -> StoredRule | None:
        """One second chance for a model's rule: it may have failed for want of its companions."""
        retirements = sum(each.status == "retired" for each in self.ledger.snapshot.history(old.id))
        if old.approved or (self.source == "model" and (retirements > 1 or not old.executable)):
            self.ledger.note(old.id, old.text, "rejected", f"It was retired: {old.reason}")
            return None
        return self.ledger.revise(old, "admitted", "Proposed again after it was retired.", **fields)


def cancels(forbid: Rule, prefer: Rule) -> bool:
    """Whether, by their words alone, one rule forbids all that the other prefers."""
    return (
        (forbid.effect, prefer.effect) == ("forbid", "prefer")
        and forbid.action in (None, prefer.action)
        and forbid.when in (None, prefer.when)
    )


def opposed(a: str, b: str) -> bool:
    """Whether one text may negate the other: they differ in how many negations they hold."""
    return len(_NEGATION.findall(a.lower())) % 2 != len(_NEGATION.findall(b.lower())) % 2
