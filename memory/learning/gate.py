"""The gate that every proposal passes: well-formed, new, back-tested. Trials come after it.

In a game, one known win vetoes a rule that blocks it. The verdicts of conversations are noisy, so
there a `History` weighs the evidence. docs/learning.md gives the reasoning.
"""

import random
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import exp, floor, lgamma, sqrt

from mpr.errors import InputError
from mpr.memory.learning.backtest import (
    AnyTrail,
    Backtest,
    CallTrail,
    Judged,
    alike,
    blocked_win,
    fires_in,
    record_of,
)
from mpr.memory.learning.ledger import Ledger
from mpr.memory.learning.particulars import Particulars, numbered_kinds, too_particular
from mpr.memory.rules.cel import condition
from mpr.memory.rules.conditions import STOPPING, concerns
from mpr.memory.rules.power import SURE, chance_above
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.memory.store.legacy import packs_of
from mpr.memory.store.snapshot import Snapshot
from mpr.records import Edit, Json
from mpr.rule import Proposal, Record, Rule, Source, Status, StoredRule, digest, rule_id
from mpr.text import words_of

CLOSE = 0.6
"""Cosine similarity from which two texts may be the same advice."""
MAX_FALSE_BLOCKS = 0.05
MARGIN = 2
"""Catches must weigh this many times as much as false blocks."""
LUCKY_RULES = 0.25
"""Of all the rules tried, fewer than this many may be expected to do as well by chance."""
LUCKY_BATCH = 0.02
FEW = 5
"""With fewer conversations than this, no test can tell much."""
MINED_FROM = 200
"""The miner charges a rule for its own search. The gate still takes it for one of this many."""
CHARS_A_TASK = 150
"""A long condition can be fitted to one case, so it must catch a further task for each of these."""
_SHUFFLES = 1000
_LOOK_UP = re.compile(r"! ?(has\((action\.about\.\w+)\))")
_NEGATION = re.compile(
    r"\b(not|no|never|avoid\w*|without|stop|refrain|cannot|skip)\b|n['\u2019]t\b"
)


class History:
    """Conversations, with or without a verdict, and each rule's back-test on them.

    They are loaded when first needed. A `growing` history is a live agent's. It starts small, so
    it always spares one false block.
    """

    def __init__(
        self,
        load: Callable[[], Sequence[CallTrail]],
        snapshot: Snapshot,
        max_false_blocks: float | None = None,
        growing: bool = False,
    ) -> None:
        self._load, self._snapshot, self._growing = load, snapshot, growing
        self._stated = max_false_blocks is not None
        self.max_false_blocks = MAX_FALSE_BLOCKS if max_false_blocks is None else max_false_blocks
        self._tests: dict[tuple[str | None, str | None], Backtest] = {}

    @cached_property
    def trails(self) -> dict[str, CallTrail]:
        return {trail.episode: trail for trail in self._load()}

    @cached_property
    def runs(self) -> dict[str, Judged]:
        return {id: Judged(t.task, t.passed, t.model_judged) for id, t in self.trails.items()}

    def test(self, rule: Rule) -> Backtest:
        """Its one rule has the id ""."""
        if (key := (rule.action, rule.when)) not in self._tests:
            # Marks belong to the stored rule, whose id outlasts an edit of its condition.
            twins = (old for old in self._snapshot.executable if (old.action, old.when) == key)
            id = next((old.id for old in twins), rule_id(rule))
            stopping = {"": rule.model_copy(update={"effect": "forbid"})}
            tested = self._tests[key] = Backtest(stopping, lambda _: self._snapshot.marks(id))
            for trail in self.trails.values():
                tested.add_trail(trail)
        return self._tests[key]

    def stopped(self, rules: Iterable[Rule]) -> set[str]:
        return {run for rule in rules for run in self.test(rule).stopped("")}

    def record(self, rule: Rule) -> Record:
        return self.test(rule).record("")

    def gain(self, rule: Rule, others: Iterable[Rule]) -> Record:
        """The rule's record on the conversations that the others let through."""
        taken = self.stopped(others)
        left = {id: run for id, run in self.runs.items() if id not in taken}
        return record_of(left, self.stopped([rule]) - taken)

    def objection(
        self, rule: Rule, others: Sequence[Rule], tried: int | None, mined: bool = False
    ) -> str | None:
        """Why the rule may not join the others, if it may not. It was the pick of `tried` rules;
        None means that its source is trusted, so that chance need not be ruled out."""
        if found := self.memorised(rule):
            # Reasons are stored and logged, so this one leaves the value out.
            return f"It memorises an id or a name, in `{found[0]}`, so it would not carry over."
        if _only_asks_for_a_look_up(rule, others):
            return "Another rule reads that record, and so already blocks until it is looked up."
        own, gain = self.record(rule), self.gain(rule, others)
        if not outweighs(own):
            return f"Back-test: {summary(own)}, so its catches do not outweigh its false blocks."
        if (
            own.passed_stopped
            and own.passed_stopped * own.failed >= own.failed_stopped * own.passed
        ):
            return f"Back-test: {summary(own)}, so it is no likelier to stop a failed one."
        using = Counter(trail.passed for trail in self.trails.values() if _uses(trail, rule))
        if own.passed_stopped > max(1, using[True] / 2):
            return f"Back-test: {summary(own)}, and only {using[True]} passed ones use its tool."
        # Most conversations that nobody rated went well, unless many verdicts say otherwise.
        most = max(min(FEW - 1, own.unjudged / 2), using[None] / 2, 1)
        if own.unjudged_stopped > most and own.failed_tasks < FEW:
            return f"Back-test: {summary(own)}, which is most of those that use its tool."
        if not mined and (needed := self._tasks_needed(rule)) > own.failed_tasks > 0:
            return (
                f"Back-test: {summary(own)}, but a condition of {len(rule.when or '')} characters "
                f"must stop failures of {needed} different tasks. Shorten it."
            )
        if not outweighs(gain):
            return f"Back-test: beyond the other rules, {summary(gain)}, which is not worth it."
        if tried is not None and own.failed_stopped and not gain.failed_stopped:
            return "Other rules stop all the failures that it does."
        if tried is not None and chance(gain) * tried > LUCKY_RULES:
            beyond = "" if gain.failed_stopped == own.failed_stopped else "beyond the other rules, "
            return f"Back-test: {beyond}{summary(gain)}, which could be chance."
        return self._over_limit([*others, rule], mined) if gain.passed_stopped else None

    def memorised(self, rule: Rule) -> tuple[str, str] | None:
        return None if _literals_are_quoted(rule) else self._particulars.memorised(rule)

    def _tasks_needed(self, rule: Rule) -> int:
        if self._growing or (isinstance(rule, Proposal) and rule.passage):
            return 0
        failing = {run.task for run in self.runs.values() if run.passed is False}
        return min(1 + len(rule.when or "") // CHARS_A_TASK, len(failing))

    def _over_limit(self, rules: Sequence[Rule], mined: bool) -> str | None:
        unjudged = {id for rule in rules for id in self.test(rule).stopped_unjudged("")}
        total = record_of(self.runs, self.stopped(rules) | unjudged)
        false, caught = total.passed_stopped, total.failed_stopped
        # The unjudged are taken to pass as often as the judged, among the stopped and among all.
        stopped = floor(false + total.unjudged_stopped * false / (false + caught))
        passed = floor(total.passed + total.unjudged * total.passed / (total.passed + total.failed))
        # A wrong verdict makes a catch look like a false block, and the miner cannot tell which.
        base = passed + caught if mined and not self._stated else passed
        if stopped <= max(floor(self.max_false_blocks * base + 1e-9), self._growing):
            return None
        return (
            f"Back-test: with it the rules would stop {'about ' if total.unjudged else ''}"
            f"{stopped} of {passed} passed conversations, which is over the limit of "
            f"{100 * self.max_false_blocks:g}%."
        )

    def refutation(self, rule: StoredRule) -> str | None:
        return refutation(rule, self.record(rule), self.max_false_blocks)

    def bears_out(self, rules: Sequence[Rule], seen: Collection[str]) -> bool:
        """Whether the rules' blocks, taken together, go with failure in the conversations that
        their author has not `seen`. Each may stop too few to tell it from chance on its own."""
        judged = {id: run for id, run in self.runs.items() if run.passed is not None}
        runs = {id: run for id, run in judged.items() if id not in seen}
        if _fewest(runs.values()) < 2 * FEW:
            runs = judged
        if _fewest(runs.values()) < FEW:
            return True
        weights = dict.fromkeys(runs, 0.0)
        for rule in rules:
            stopped = self.stopped([rule]) & runs.keys()
            for id in stopped:
                weights[id] += 1 / sqrt(len(stopped))
        hit = {id: weight for id, weight in weights.items() if weight}
        found = sum(weight for id, weight in hit.items() if not runs[id].passed)
        failed, draw = [not run.passed for run in runs.values()], random.Random(0).sample
        luck = (
            sum(w for w, fails in zip(hit.values(), draw(failed, len(hit)), strict=True) if fails)
            for _ in range(_SHUFFLES)
        )
        return sum(each >= found - 1e-9 for each in luck) <= LUCKY_BATCH * _SHUFFLES

    @cached_property
    def _particulars(self) -> Particulars:
        return Particulars(self.trails.values())


@dataclass(frozen=True)
class Gate:
    """Judges proposals from one source against the episodes at hand, and notes each decision."""

    ledger: Ledger
    vocabulary: Vocabulary
    source: Source
    environment: str
    actor: str
    seen_in: Sequence[AnyTrail]
    """The episodes that the proposals came from."""
    wins: Sequence[AnyTrail] = ()
    """Shortened plans, or whole wins where replay is unsafe."""
    strict: bool = True
    """False admits whatever is written, as the paper does."""
    cue: tuple[str, ...] = ()
    history: History | None = None
    """Conversations, whose verdicts are noisy. They are weighed, where one of `wins` would veto."""
    tried: int | None = None
    """How many rules a proposal is the pick of. None trusts its source; see `History.objection`."""
    threads: tuple[str, ...] = ()
    """The only threads that are to be shown what it admits. Empty for all."""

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
        elif self._is_a_persons(target):
            reason = "A person stated or imported this rule, so only a person changes it."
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
            reason = "It was proposed again from another failure."
            is_full = self.history is not None and len(twin.origin) >= 20
            if origin == twin.origin or is_full or self._is_a_persons(twin):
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

    def _is_a_persons(self, rule: StoredRule) -> bool:
        """A game's training may still change what was only imported."""
        return rule.approved or (
            self.history is not None and from_a_person(rule, self.ledger.snapshot)
        )

    def _provenance(self, rule: Rule, status: Status) -> Json:
        history = self._history_for(rule)
        return {
            "record": history.record(rule) if history and history.runs else None,
            "threads": self.threads,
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
            if self.source == "user":
                return None  # A person's own rule is tested, and they judge the result.
            twin = self._twin(rule, None)
            others = [old for old in self.ledger.stopping if old.id != replaces and old is not twin]
            return history.objection(rule, others, self.tried, self.source == "mined")
        blocked = blocked_win(rule, self.wins) if self.strict else None
        return blocked[1] if blocked else None

    def _standing(self, rule: Rule) -> tuple[Status, str]:
        if not self.strict:
            return "advisory", "Admitted without trial, since the gate is off."
        quotes_policy = isinstance(rule, Proposal) and rule.passage != ""
        if not rule.executable and (self.source == "user" or quotes_policy):
            return "advisory", "Advice, since no condition could be written for it."
        if not rule.executable:
            return "advisory", "New advice from a grounded reflection."
        if history := self._history_for(rule):
            if not history.runs:
                return "advisory", "There were no conversations to test it on. It awaits approval."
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
        spent = self.source == "model" and (retirements > 1 or not old.executable)
        if spent or self._is_a_persons(old):
            self.ledger.note(old.id, old.text, "rejected", f"It was retired: {old.reason}")
            return None
        return self.ledger.revise(old, "admitted", "Proposed again after it was retired.", **fields)


def admit_best_first(
    gate: Gate, written: Sequence[Proposal], mined: Sequence[Rule], max_rules: int | None = None
) -> None:
    """Put all that was proposed from a history before the gate, which has that history.

    A model's rules go first, since a rule with a reason is likelier to hold than a pattern. A
    policy is evidence, so a rule that quotes one needs no catch, and is not tested for chance.
    """
    history, ledger = gate.history, gate.ledger
    assert history is not None
    before = len(ledger.stopping)

    def admit(gate: Gate, rule: Rule) -> None:
        if max_rules is not None and len(ledger.stopping) - before >= max_rules:
            ledger.note(None, rule.text, "rejected", f"{max_rules} better rules were kept.")
            return
        stopped = [history.trails[id] for id in sorted(history.stopped([rule]))]
        replace(gate, seen_in=[trail for trail in stopped if not trail.passed]).admit(rule)

    def promise(rule: Rule) -> tuple[bool, float, int]:
        gain = history.gain(rule, ledger.stopping)
        worth = (weight(gain.failed_stopped, gain.failed_tasks) + 0.1) / (gain.passed_stopped + 0.5)
        return not _LOOK_UP.fullmatch(rule.when or ""), worth, -len(rule.when or "")

    waiting = list(written)
    while waiting:
        waiting.remove(best := max(waiting, key=promise))
        known = any((old.action, old.when) == (best.action, best.when) for old in ledger.stopping)
        if best.passage:
            admit(replace(gate, tried=None), best)
        elif known or history.gain(best, ledger.stopping).failed_stopped:
            admit(gate, best)
        else:
            reason = "It quotes no policy, and stops no failure that other rules let through."
            ledger.note(None, best.text, "rejected", reason)
    for rule in mined:
        admit(replace(gate, source="mined", tried=MINED_FROM), rule)


def from_a_person(rule: StoredRule, snapshot: Snapshot) -> bool:
    """Whether a person stated, imported or approved it. Learning never changes such a rule."""
    imported = rule.id in snapshot.rules and packs_of(snapshot.history(rule.id))
    return rule.approved or rule.source == "user" or bool(imported)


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


def refutation(
    rule: StoredRule, record: Record, max_false_blocks: float = MAX_FALSE_BLOCKS
) -> str | None:
    """Why a rule that was admitted must go, given its `record` now. Conversations expire, and the
    logs that it came from may not be here, so what it was once seen to catch still counts."""
    then = dict(rule.record or Record())
    both = Record(**{name: max(count, then[name]) for name, count in record})
    false, spared = both.passed_stopped, both.passed - both.passed_stopped
    if not outweighs(both):
        return f"Back-test: {summary(both)}, so its catches do not outweigh its false blocks."
    if false > 1 and chance_above(max_false_blocks, false, spared) >= SURE:
        limit = f"{100 * max_false_blocks:g}%"
        return f"Back-test: {summary(both)}, which is well over the limit of {limit}."
    return None


def weight(runs: int, tasks: int) -> float:
    """Runs of one task are much alike, so four of them weigh as much as two of different tasks."""
    return sqrt(runs * tasks)


def outweighs(record: Record) -> bool:
    caught, false = record.failed_stopped, record.passed_stopped
    if weight(caught, record.failed_tasks) >= MARGIN * weight(false, record.passed_tasks):
        return True
    # Where failures are rare, even a good rule stops more passed runs than failed ones.
    far_likelier = caught * record.passed >= 10 * false * record.failed
    return far_likelier and record.failed_tasks >= FEW


def chance(record: Record) -> float:
    """How often as many runs, picked at random, would hold as many failures: Fisher's test."""
    picked = record.failed_stopped + record.passed_stopped
    ways = _log_choose(record.failed + record.passed, picked)
    return sum(
        exp(_log_choose(record.failed, k) + _log_choose(record.passed, picked - k) - ways)
        for k in range(record.failed_stopped, min(picked, record.failed) + 1)
    )


def summary(record: Record) -> str:
    if record.unjudged and not record.failed + record.passed:
        return f"it stops {record.unjudged_stopped} of {record.unjudged} unjudged conversations"
    words = (
        f"it stops {record.failed_stopped} of {record.failed} failed and "
        f"{record.passed_stopped} of {record.passed} passed conversations"
    )
    if record.model_judged:
        words += f" ({record.model_judged} model-judged)"
    if record.unjudged:
        words += f", and {record.unjudged_stopped} of {record.unjudged} with no verdict"
    return words


def _literals_are_quoted(rule: Rule) -> bool:
    """Whether its policy names all that it compares with, so that it took none from the logs."""
    if not (isinstance(rule, Proposal) and rule.passage and rule.when):
        return False
    literals = (str(literal) for _, literal in condition(rule.when).literals_compared)
    return set(words_of(" ".join(literals))) <= set(words_of(rule.passage))


def _only_asks_for_a_look_up(rule: Rule, others: Sequence[Rule]) -> bool:
    if not (found := _LOOK_UP.fullmatch(rule.when or "")):
        return False
    # With `&&`, the record is not needed once another part is false.
    strict = [r for r in others if r.when and found[2] in r.when and "&&" not in r.when]
    readers = [each for each in strict if found[1] not in (each.when or "")]
    return bool(rule.actions) and all(any(concerns(r, n) for r in readers) for n in rule.actions)


def _log_choose(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


def _uses(trail: CallTrail, rule: Rule) -> bool:
    return any(concerns(rule, c.name) and c.call["status"] == "ok" for c in trail.checked)


def _fewest(runs: Iterable[Judged]) -> int:
    verdicts = Counter(run.passed for run in runs)
    return min(verdicts[True], verdicts[False])
