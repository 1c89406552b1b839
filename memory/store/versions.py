"""The versions that a memory's rules have gone through, and the way back to one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mpr.errors import InputError
from mpr.memory.store.changes import Change
from mpr.memory.store.curation import packs_of
from mpr.memory.store.snapshot import (
    Batch,
    Snapshot,
    evidence_hash,
    keep_shortest,
    revision_hash,
    standing,
    version_of,
)
from mpr.rule import SIGNATURE, Evidence, Plan, StoredRule
from mpr.text import one_line

MIN_DIGITS = 4

_NOT_CONTENT = SIGNATURE | {"revision", "reason", "episodes", "wins", "losses", "resets"}


@dataclass(frozen=True)
class Version:
    """A write that changed rules. `by` is empty if no person signed it; `at`, if it is undated."""

    version: str
    by: str
    at: str
    revisions: list[StoredRule]


def versions(log: Sequence[Batch]) -> list[Version]:
    """Oldest first."""
    return [step for step, _ in _replay(log) if step.revisions]


def rolled_back(now: Snapshot, log: Sequence[Batch], version: str) -> list[Change]:
    """The revisions that make each rule what it was. One that came later is retired."""
    version, past = _find(log, version.strip().lower())
    history = defaultdict(list)
    for rule in past:
        history[rule.id].append(rule)
    reason, changes = f"Rolled back to {version}.", []
    for id, rule in now.rules.items():
        if id not in history:
            if rule.status != "retired":
                changes.append(Change(rule, rule.revised(reason, status="retired", approved=True)))
            continue
        old = standing(history[id])
        if _content(old) != _content(rule):
            resets = rule.resets + (rule.approved and not old.approved)
            fields = _content(old) | {"packs": packs_of(history[id]), "resets": resets}
            changes.append(Change(rule, rule.revised(reason, **fields)))
    return changes


def _content(rule: StoredRule) -> dict[str, object]:
    return {name: value for name, value in rule if name not in _NOT_CONTENT}


def _find(log: Sequence[Batch], start: str) -> tuple[str, list[StoredRule]]:
    """The version that starts so, and every revision up to it."""
    if len(start) < MIN_DIGITS:
        raise InputError(f"Give at least {MIN_DIGITS} characters of one of `mpr rules versions`.")
    revisions: list[StoredRule] = []
    found: dict[int, str] = {}
    for step, rules_version in _replay(log):
        revisions += step.revisions
        for name in (step.version, rules_version):
            if name.startswith(start):
                found.setdefault(len(revisions), name)
    shown = repr(one_line(start, 40))
    if not found:
        raise InputError(f"This memory never had the version {shown}. See `mpr rules versions`.")
    if len(found) > 1:
        raise InputError(f"{len(found)} versions start with {shown}. Give more of the version.")
    [(count, name)] = found.items()
    return name, revisions[:count]


def _replay(log: Sequence[Batch]) -> Iterator[tuple[Version, str]]:
    """Each state that a reader may have seen, with its `rules_version`."""
    known: set[int] = set()
    evidence: dict[tuple[str, str], Evidence] = {}
    plans: dict[tuple[str, str], Plan] = {}
    rules_sum = evidence_sum = 0
    yield Version(version_of(0), "", "", []), version_of(0)
    for batch in log:
        new = {key: rule for rule in batch.revisions if (key := revision_hash(rule)) not in known}
        known.update(new)
        rules_sum += sum(new)
        rules_version = version_of(rules_sum)
        evidence_sum += keep_shortest(plans, batch.plans)
        for id, each in batch.evidence:
            old = evidence.get((id, each.episode))
            if old is None or each.late > old.late:
                evidence[id, each.episode] = each
                evidence_sum += evidence_hash(id, each) - (evidence_hash(id, old) if old else 0)
            # Notes are stored many to a record, and were seen one by one.
            if not batch.revisions:
                yield Version(version_of(rules_sum + evidence_sum), "", "", []), rules_version
        by = next((rule.by for rule in new.values() if rule.by), "")
        step = Version(version_of(rules_sum + evidence_sum), by, batch.at, list(new.values()))
        yield step, rules_version
