"""One version of a memory: its records folded into rules, with exact search."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from mpr.errors import InputError
from mpr.memory.recall.embedding import Encoder, Vector, default_embeddings
from mpr.memory.recall.index import Index, Rows, best
from mpr.rule import Evidence, StoredRule, digest

Scored = list[tuple[StoredRule, float]]

# Beside the cosine. Chosen on the tuning set of benchmarks/retrieval.py.
_WORD_WEIGHT, _CUE_WEIGHT = 0.65, 0.45


@dataclass(frozen=True)
class Batch:
    """What one write adds."""

    revisions: Sequence[StoredRule] = ()
    evidence: Sequence[tuple[str, Evidence]] = ()

    def __bool__(self) -> bool:
        return bool(self.revisions or self.evidence)


class Snapshot:
    """An immutable view. Equal memories have equal versions, in whatever order they were made."""

    def __init__(self, encoder: Encoder, location: str = "") -> None:
        self.embedder = encoder.name
        self.executable: tuple[StoredRule, ...] = ()
        self._encoder = encoder
        self._location = location
        self._rules: dict[str, StoredRule] = {}
        self._history: dict[str, tuple[StoredRule, ...]] = {}
        self._evidence: dict[str, dict[str, Evidence]] = {}
        self._index = Index()
        self._sum = 0

    @classmethod
    def empty(cls) -> "Snapshot":
        return cls(Encoder(default_embeddings()))

    @property
    def version(self) -> str:
        return digest(self._sum)[:16]

    @property
    def rules(self) -> Mapping[str, StoredRule]:
        """Each rule as it stands, retired ones too, in the order of their ids."""
        return MappingProxyType(self._rules)

    @property
    def vectors(self) -> Mapping[str, Vector]:
        """The vector of each text and cue that a rule has had."""
        return MappingProxyType(self._index.vectors)

    def evidence(self, id: str) -> list[Evidence]:
        """In the order of the episodes' ids, which does not depend on who wrote first."""
        return [each for _, each in sorted(self._evidence.get(id, {}).items())]

    def history(self, id: str) -> list[StoredRule]:
        """Every revision, oldest first."""
        return sorted(self._history.get(id, ()), key=lambda rule: (rule.revision, _rank(rule)))

    def search(self, query: str, k: int) -> Scored:
        """The `k` active rules nearest to a query. Ties go to the lower id."""
        if k <= 0 or not len(self._index.active):
            return []
        return self._best(self._cosines(self._encoder.query, query), self._index.active, k)

    def relevant(self, views: Sequence[str], k: int) -> Scored:
        """The `k` active rules that best fit several views of a situation."""
        if k <= 0 or not views or not len(self._index.active):
            return []
        fits = [
            self._cosines(self._encoder.query, view)
            + _WORD_WEIGHT * self._index.overlaps(view)
            + _CUE_WEIGHT * self._index.familiarity(self._encoder.query(view))
            for view in views
        ]
        # A 3-norm: fitting one view well counts for more than fitting all of them vaguely.
        fit = np.maximum(fits, 0)
        return self._best(np.cbrt((fit * fit * fit).sum(axis=0)), self._index.active, k)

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
        revisions = dict.fromkeys(
            rule.model_copy(update={"wins": 0, "losses": 0}) for rule in batch.revisions
        )
        evidence: dict[tuple[str, str], tuple[str, Evidence]] = {}
        for id, each in batch.evidence:
            key = (id, each.episode)
            old = evidence[key][1] if key in evidence else self._evidence.get(id, {}).get(key[1])
            if old is None or each.late > old.late:
                evidence[key] = (id, each)
        new = [rule for rule in revisions if rule not in self._history.get(rule.id, ())]
        return Batch(new, list(evidence.values()))

    def extended(self, batch: Batch, vectors: Mapping[str, Vector], embedder: str) -> "Snapshot":
        """This snapshot with more records, or itself if it has them all."""
        batch = self.unseen(batch)
        if not batch and embedder == self.embedder:
            return self
        new = copy.copy(self)
        new.embedder = embedder
        new._add_revisions(batch.revisions)
        new._add_evidence(batch.evidence)
        touched = {rule.id for rule in batch.revisions} | {id for id, _ in batch.evidence}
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
        for rule in revisions:
            self._history[rule.id] = (*self._history.get(rule.id, ()), rule)
            # A sum of hashes ignores order. Defaults are left out, so a new field changes nothing.
            self._sum += int(digest(rule.model_dump(exclude_defaults=True)), 16)

    def _add_evidence(self, evidence: Sequence[tuple[str, Evidence]]) -> None:
        copies = {id: dict(self._evidence.get(id, {})) for id in {id for id, _ in evidence}}
        for id, each in evidence:
            if old := copies[id].get(each.episode):
                self._sum -= int(digest([id, old.model_dump(exclude_defaults=True)]), 16)
            copies[id][each.episode] = each
            self._sum += int(digest([id, each.model_dump(exclude_defaults=True)]), 16)
        self._evidence = self._evidence | copies

    def _fold(self, id: str) -> StoredRule:
        history = self._history[id]
        latest = max(history, key=_rank) if len(history) > 1 else history[0]
        if not (evidence := self._evidence.get(id)):
            return latest
        outcomes = [each.won for each in evidence.values() if each.followed]
        counts = {"wins": outcomes.count(True), "losses": outcomes.count(False)}
        return latest.model_copy(update=counts)

    def _cosines(self, encode: Callable[[str], Vector], text: str) -> Vector:
        self.check_embedder()
        vector = encode(text)
        self.check_embedder(vector)
        return self._index.cosines(vector)

    def _best(self, scores: Vector, rows: Rows, k: int) -> Scored:
        ids = ((self._index.rules[row].id, score) for row, score in best(scores, rows, k))
        return [(self._rules[id], score) for id, score in ids]


def other_embedder(location: str, theirs: str, ours: str) -> InputError:
    return InputError(
        f"The memory {location} was made with the embedder {theirs}, not {ours}. Name that one "
        "under [embedder] in mpr.toml (embeddings= in Python), or move the rules to a new memory "
        "with `mpr rules export` and `mpr rules import`."
    )


def _rank(rule: StoredRule) -> tuple[bool, int, bool, bool, str]:
    """Which revision stands. A person's outranks any that the gate wrote without seeing it."""
    retired, by_user = rule.status == "retired", rule.source == "user"
    return rule.approved, rule.revision, by_user, retired, rule.model_dump_json()
