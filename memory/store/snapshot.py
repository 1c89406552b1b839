"""One version of a memory: its records folded into rules, with exact search."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import reduce
from operator import add
from sys import intern
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from mpr.errors import InputError
from mpr.memory.recall.embedding import Encoder, Vector, default_embeddings
from mpr.memory.recall.index import Index, Rows, best
from mpr.records import Json
from mpr.rule import SIGNATURE, Evidence, Mark, Plan, StoredRule, digest

Scored = list[tuple[StoredRule, float]]

# Beside the cosine. Chosen on the tuning set of benchmarks/retrieval.py.
_WORD_WEIGHT, _CUE_WEIGHT = 0.65, 0.45
_VIEWS_KEPT = 64
_UNHASHED = SIGNATURE | {"wins", "losses"}


@dataclass(frozen=True)
class Batch:
    """What one write adds."""

    revisions: Sequence[StoredRule] = ()
    evidence: Sequence[tuple[str, Evidence]] = ()
    marks: Sequence[tuple[str, Mark]] = ()
    at: str = ""
    """When it was written, if that was recorded."""
    plans: Sequence[Plan] = ()

    @classmethod
    def of(cls, batches: Sequence["Batch"]) -> "Batch":
        return cls(
            [each for batch in batches for each in batch.revisions],
            [each for batch in batches for each in batch.evidence],
            [each for batch in batches for each in batch.marks],
            plans=[each for batch in batches for each in batch.plans],
        )

    def __bool__(self) -> bool:
        return bool(self.revisions or self.evidence or self.marks or self.plans)


class _Entry(NamedTuple):
    """Evidence without its episode, at a tenth of the size: a service gains some at each turn."""

    task: str
    actor: str
    won: bool | None
    late: bool
    recalled: bool
    fired: int
    shadow: int
    obeyed: bool

    @classmethod
    def of(cls, e: Evidence) -> "_Entry":
        task, actor = intern(e.task), intern(e.actor)
        return cls(task, actor, e.won, e.late, e.recalled, e.fired, e.shadow, e.obeyed)

    def whole(self, episode: str) -> Evidence:
        return Evidence(episode=episode, **self._asdict())


class Snapshot:
    """An immutable view. Equal memories have equal versions, in whatever order they were made.

    `version` covers revisions, evidence and plans. `rules_version` covers revisions alone, so what
    is derived from the rules may be cached under it.
    """

    def __init__(self, encoder: Encoder, location: str = "") -> None:
        self.embedder = encoder.name
        self.executable: tuple[StoredRule, ...] = ()
        self.asked: frozenset[str | None] = frozenset()
        """The actions about which a rule asks a person, or once did."""
        self._encoder = encoder
        self._location = location
        self._rules: dict[str, StoredRule] = {}
        self._history: dict[str, tuple[StoredRule, ...]] = {}
        self._evidence: dict[str, dict[str, _Entry]] = {}
        self._outcomes: dict[str, Counter[bool | None]] = {}
        self._marks: dict[str, dict[tuple[str, str], Mark]] = {}
        self._plans: dict[tuple[str, str], Plan] = {}
        self._index = Index()
        self._dumps: dict[str, Json] = {}
        self._rules_sum = self._evidence_sum = 0
        self.version = self.rules_version = version_of(0)

    @classmethod
    def empty(cls) -> "Snapshot":
        return cls(Encoder(default_embeddings()))

    @property
    def rules(self) -> Mapping[str, StoredRule]:
        """Each rule as it stands, retired ones too, in the order of their ids."""
        return MappingProxyType(self._rules)

    @property
    def vectors(self) -> Mapping[str, Vector]:
        """The vector of each text and cue that a rule has had."""
        return MappingProxyType(self._index.vectors)

    @property
    def plans(self) -> list[Plan]:
        """The shortest for each task, in the order of the tasks."""
        return [plan for _, plan in sorted(self._plans.items())]

    def as_json(self, id: str) -> Json:
        """A rule as a run records it. The result is shared, so do not change it."""
        if id not in self._dumps:
            self._dumps[id] = self._rules[id].model_dump(mode="json")
        return self._dumps[id]

    def evidence(self, id: str) -> list[Evidence]:
        """In the order of the episodes' ids, which does not depend on who wrote first."""
        return [each.whole(episode) for episode, each in sorted(self._evidence.get(id, {}).items())]

    def marks(self, id: str) -> list[Mark]:
        """The latest mark on each call, in the order of the conversations' and calls' ids."""
        return [each for _, each in sorted(self._marks.get(id, {}).items())]

    def history(self, id: str) -> list[StoredRule]:
        """Every revision, oldest first."""
        history = self._history.get(id, ())
        return sorted(history, key=lambda rule: (rule.resets, rule.revision, _rank(rule)))

    def search(self, query: str, k: int) -> Scored:
        """The `k` active rules nearest to a query. Ties go to the lower id."""
        if k <= 0 or not len(self._index.active):
            return []
        return self._best(self._cosines(self._encoder.query, query), self._index.active, k)

    def relevant(self, views: Sequence[str], k: int) -> Scored:
        """The `k` active rules that best fit several views of a situation."""
        if k <= 0 or not views or not len(self._index.active):
            return []
        # A 3-norm: fitting one view well counts for more than fitting all of them vaguely.
        cubes = reduce(add, map(self._cubed_fit, views))
        return self._best(np.cbrt(cubes), self._index.active, k)

    def similar(self, text: str, k: int) -> Scored:
        """The `k` rules whose text is most like this one, whatever their status."""
        if k <= 0 or not self._rules:
            return []
        return self._best(self._cosines(self._encoder.text, text), np.arange(len(self._rules)), k)

    def check_embedder(self, vector: Vector | None = None) -> None:
        """Refuse an embedder, or a vector from it, that the stored vectors do not match."""
        theirs, ours = self.embedder, self._encoder.name
        stored = next(iter(self._index.vectors.values()), None)
        if vector is not None and stored is not None and len(vector) != len(stored):
            theirs, ours = f"{theirs} of size {len(stored)}", f"{ours} of size {len(vector)}"
        if theirs != ours:
            raise other_embedder(self._location, theirs, ours)

    def unseen(self, batch: Batch) -> Batch:
        """The part of a batch that is new here. An episode counts once for a rule."""
        known = {revision_hash(old) for id in _ids(batch) for old in self._history.get(id, ())}
        revisions: dict[int, StoredRule] = {}
        for rule in batch.revisions:
            if (hashed := revision_hash(rule)) not in known:
                revisions.setdefault(hashed, rule.model_copy(update={"wins": 0, "losses": 0}))
        evidence: dict[tuple[str, str], tuple[str, Evidence]] = {}
        for id, each in batch.evidence:
            key = (id, each.episode)
            old = evidence[key][1] if key in evidence else self._evidence.get(id, {}).get(key[1])
            if old is None or each.late > old.late:
                evidence[key] = (id, each)
        marks = [(id, mark) for id, mark in batch.marks if self._is_latest(id, mark)]
        plans = [plan for plan in batch.plans if plan.beats(self._plans.get(plan.key))]
        return Batch(list(revisions.values()), list(evidence.values()), marks, plans=plans)

    def extended(self, batch: Batch, vectors: Mapping[str, Vector], embedder: str) -> "Snapshot":
        """This snapshot with more records, or itself if it has them all."""
        batch = self.unseen(batch)
        if not batch and embedder == self.embedder:
            return self
        new = copy.copy(self)
        new.embedder, new._dumps = embedder, {}
        new._add_revisions(batch.revisions)
        new._add_evidence(batch.evidence)
        new._add_marks(batch.marks)
        if batch.plans:
            new._plans = dict(self._plans)
            new._evidence_sum += keep_shortest(new._plans, batch.plans)
        new.rules_version = version_of(new._rules_sum)
        new.version = version_of(new._rules_sum + new._evidence_sum)
        touched = _ids(batch) | {id for id, _ in batch.evidence}
        new._rules = self._rules | {id: new._fold(id) for id in touched if id in new._history}
        executable: Iterable[StoredRule] = self.executable
        if batch.revisions:
            new._rules = dict(sorted(new._rules.items()))
            new._index = Index(list(new._rules.values()), {**vectors, **self._index.vectors})
            executable = (r for r in new._index.rules if r.executable and r.status != "retired")
        new.executable = tuple(new._rules[rule.id] for rule in executable)
        return new

    def _add_revisions(self, revisions: Sequence[StoredRule]) -> None:
        self._history = dict(self._history) if revisions else self._history
        self.asked |= {rule.action for rule in revisions if rule.effect == "ask"}
        for rule in revisions:
            self._history[rule.id] = (*self._history.get(rule.id, ()), rule)
            self._rules_sum += revision_hash(rule)

    def _add_evidence(self, evidence: Sequence[tuple[str, Evidence]]) -> None:
        ids = {id for id, _ in evidence}
        self._evidence = self._evidence | {id: dict(self._evidence.get(id, {})) for id in ids}
        self._outcomes = self._outcomes | {id: Counter(self._outcomes.get(id)) for id in ids}
        for id, each in evidence:
            if entry := self._evidence[id].get(each.episode):
                old = entry.whole(each.episode)
                self._evidence_sum -= evidence_hash(id, old)
                self._outcomes[id][old.won] -= old.followed
            self._evidence[id][intern(each.episode)] = _Entry.of(each)
            self._evidence_sum += evidence_hash(id, each)
            self._outcomes[id][each.won] += each.followed

    def _add_marks(self, marks: Sequence[tuple[str, Mark]]) -> None:
        ids = {id for id, _ in marks}
        self._marks = self._marks | {id: dict(self._marks.get(id, {})) for id in ids}
        for id, mark in marks:
            if self._is_latest(id, mark):
                self._marks[id][mark.conversation, mark.call] = mark

    def _is_latest(self, id: str, mark: Mark) -> bool:
        old = self._marks.get(id, {}).get((mark.conversation, mark.call))
        return old is None or (mark.at, mark.by, mark.right) > (old.at, old.by, old.right)

    def _fold(self, id: str) -> StoredRule:
        latest = standing(self._history[id])
        if (outcomes := self._outcomes.get(id)) is None:
            return latest
        return latest.model_copy(update={"wins": outcomes[True], "losses": outcomes[False]})

    def _cubed_fit(self, view: str) -> Vector:
        index = self._index
        if (cube := index.fits.get(view)) is None:
            if len(index.fits) >= _VIEWS_KEPT:
                index.fits.clear()
            fit = self._cosines(self._encoder.query, view) + _WORD_WEIGHT * index.overlaps(view)
            if index.has_cues:
                fit += _CUE_WEIGHT * index.familiarity(self._encoder.query(view))
            fit = np.maximum(fit, 0)
            cube = index.fits[view] = fit * fit * fit
        return cube

    def _cosines(self, encode: Callable[[str], Vector], text: str) -> Vector:
        self.check_embedder()
        vector = encode(text)
        self.check_embedder(vector)
        return self._index.cosines(vector)

    def _best(self, scores: Vector, rows: Rows, k: int) -> Scored:
        ids = self._index.ids
        return [(self._rules[ids[row]], score) for row, score in best(scores, rows, k)]


def other_embedder(location: str, theirs: str, ours: str) -> InputError:
    return InputError(
        f"The memory {location} was made with the embedder {theirs}, not {ours}. Name that one "
        "under [embedder] in mpr.toml (embeddings= in Python), or move the rules to a new memory "
        "with `mpr rules export` and `mpr rules import`."
    )


def now(timespec: str = "microseconds") -> str:
    return datetime.now(UTC).isoformat(timespec=timespec)


def standing(history: Sequence[StoredRule]) -> StoredRule:
    return max(history, key=_rank) if len(history) > 1 else history[0]


def version_of(hashes: int) -> str:
    """A version names a sum of hashes, which ignores order."""
    return digest(hashes)[:16]


def revision_hash(rule: StoredRule) -> int:
    """Defaults are left out, so a new field changes nothing."""
    return int(digest(rule.model_dump(mode="json", exclude=_UNHASHED, exclude_defaults=True)), 16)


def evidence_hash(id: str, evidence: Evidence) -> int:
    return int(digest([id, evidence.model_dump(exclude_defaults=True)]), 16)


def keep_shortest(kept: dict[tuple[str, str], Plan], plans: Iterable[Plan]) -> int:
    """Put in `kept` the plans that beat its own. Returns the change in a version's sum."""
    change = 0
    for plan in plans:
        if plan.beats(old := kept.get(plan.key)):
            kept[plan.key] = plan
            change += _plan_hash(plan) - (_plan_hash(old) if old else 0)
    return change


def _plan_hash(plan: Plan) -> int:
    return int(digest(plan.model_dump()), 16)


def _ids(batch: Batch) -> set[str]:
    return {rule.id for rule in batch.revisions}


def _rank(rule: StoredRule) -> tuple[int, bool, int, bool, bool, str]:
    """Which revision stands. A person's outranks any that the gate wrote without seeing it."""
    retired, by_user = rule.status == "retired", rule.source == "user"
    return rule.resets, rule.approved, rule.revision, by_user, retired, rule.model_dump_json()
