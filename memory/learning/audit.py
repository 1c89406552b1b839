"""Faults of a set of rules: those that can never fire, and those that work against each other."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

from mpr.errors import InputError
from mpr.memory.learning.backtest import matches_at
from mpr.memory.learning.gate import cancels, opposed
from mpr.memory.rules.cel import condition
from mpr.memory.rules.game_facts import Trail
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.memory.store.snapshot import Snapshot
from mpr.records import Episode
from mpr.rule import StoredRule

CONTRADICTORY = 0.85
"""Cosine similarity from which two texts, one of them negated, are likely to be opposites."""
MAX_TEXTS_COMPARED = 1000


@dataclass(frozen=True)
class Finding:
    rule_ids: tuple[str, ...]
    kind: Literal["invalid", "never fires", "conflict"]
    detail: str


def audit(
    snapshot: Snapshot, vocabulary: Vocabulary | None, episodes: Iterable[Episode] = ()
) -> list[Finding]:
    """Recorded episodes show more than the rules' own words can."""
    findings, sound = [], []
    for rule in snapshot.executable:
        try:
            check_rule(rule, vocabulary)
            sound.append(rule)
        except InputError as error:
            findings.append(Finding((rule.id,), "invalid", str(error)))
    trails = (Trail.of(episode) for episode in episodes if episode["kind"] == "attempt")
    findings += [*_as_written(sound), *_as_played(sound, trails), *_contradictions(snapshot)]
    unique = {(finding.rule_ids, finding.kind): finding for finding in reversed(findings)}
    return list(reversed(unique.values()))


def _as_written(rules: Sequence[StoredRule]) -> Iterator[Finding]:
    for rule in rules:
        if rule.status == "candidate":
            yield Finding((rule.id,), "never fires", "It has not applied in any episode so far.")
        if rule.when and condition(rule.when).never_true:
            yield Finding((rule.id,), "never fires", "Its condition is false whatever happens.")
        for other in rules:
            if cancels(rule, other):
                yield _conflict(rule, other)


def _as_played(rules: Sequence[StoredRule], trails: Iterable[Trail]) -> Iterator[Finding]:
    fired: set[str] = set()
    blockers: dict[str, set[str]] = {}
    count = 0
    for trail in trails:
        count += 1
        for moment in trail.moments:
            matches = {rule.id: matches_at(rule, moment) for rule in rules}
            fired.update(id_ for id_, actions in matches.items() if actions)
            forbids = [rule.id for rule in rules if rule.effect == "forbid"]
            for rule in rules:
                for action in matches[rule.id] if rule.effect == "prefer" else ():
                    here = {id_ for id_ in forbids if action in matches[id_]}
                    blockers[rule.id] = blockers.get(rule.id, here) & here
    by_id = {rule.id: rule for rule in rules}
    for rule in rules if count else ():
        if rule.id not in fired:
            yield Finding((rule.id,), "never fires", f"It matched nothing in {count} episodes.")
        yield from (_conflict(by_id[id_], rule) for id_ in sorted(blockers.get(rule.id, ())))


def _conflict(forbid: StoredRule, prefer: StoredRule) -> Finding:
    detail = f"{forbid.id} forbids all that {prefer.id} prefers. Retire one of them."
    return Finding((forbid.id, prefer.id), "conflict", detail)


def _contradictions(snapshot: Snapshot) -> Iterator[Finding]:
    advice = [rule for rule in snapshot.rules.values() if rule.active and not rule.executable]
    for a, b in combinations(advice[:MAX_TEXTS_COMPARED], 2):
        close = snapshot.vectors[a.text] @ snapshot.vectors[b.text] >= CONTRADICTORY
        if close and opposed(a.text, b.text):
            yield Finding((a.id, b.id), "conflict", "One may be the other's negation. Read both.")
