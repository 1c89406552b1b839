"""Scoring every rule against a text, by meaning, by shared words and by where it was learned."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from mpr.memory.recall.embedding import Vector
from mpr.rule import StoredRule

Rows = NDArray[np.intp]

ANYTHING = "object"
"""Stands in a query for the name of a particular thing."""

_FEW = 64
"""Python sorts so many scores sooner than NumPy has picked the best."""
_FILLER = f"a an and at from go in is it of on or some the to with you your {ANYTHING}"


@dataclass
class Index:
    """The rules in id order. Snapshots share it while only their evidence differs."""

    rules: Sequence[StoredRule] = ()
    vectors: Mapping[str, Vector] = field(default_factory=dict)
    fits: dict[str, Vector] = field(default_factory=dict)
    """Each rule's score, cubed, for the latest views: a turn asks about the same ones again."""

    @cached_property
    def active(self) -> Rows:
        return np.flatnonzero([rule.active for rule in self.rules])

    @cached_property
    def ids(self) -> list[str]:
        return [rule.id for rule in self.rules]

    @cached_property
    def has_cues(self) -> bool:
        return any(rule.cue for rule in self.rules)

    def cosines(self, vector: Vector) -> Vector:
        # Row by row, unlike `@`: equal texts score exactly alike, and no BLAS thread spins.
        scores: Vector = np.vecdot(self._matrix, vector)
        return scores

    def familiarity(self, vector: Vector) -> Vector:
        """Near 1 for a rule that was learned in a situation like this one, else near 0."""
        rows, views, matrix = self._cues
        scores = np.zeros(len(self.rules), dtype=np.float32)
        if len(rows):
            np.maximum.at(scores, rows, np.vecdot(matrix, vector)[views])
        return np.square(np.square(scores))

    def overlaps(self, text: str) -> Vector:
        """The rarity of the words that each rule shares with a text, damped for long rules."""
        scores = np.zeros(len(self.rules), dtype=np.float32)
        for stem in sorted(_stems_of(text) - _stems(_FILLER)):
            if (rows := self._postings.get(stem)) is not None:
                # 1 for a word that only one rule has, whatever the size of the memory.
                scores[rows] += 1 - math.log(len(rows)) / math.log(len(self.active) + 1)
        return scores * self._damping

    @cached_property
    def _matrix(self) -> Vector:
        return np.stack([self.vectors[rule.text] for rule in self.rules])

    @cached_property
    def _cues(self) -> tuple[Rows, Rows, Vector]:
        """For each view of each cue, its rule's row and its row in a matrix of distinct views."""
        pairs = [(row, view) for row, rule in enumerate(self.rules) for view in rule.cue]
        place = {view: n for n, view in enumerate(dict.fromkeys(view for _, view in pairs))}
        rows = np.array([row for row, _ in pairs], dtype=np.intp)
        views = np.array([place[view] for _, view in pairs], dtype=np.intp)
        return rows, views, np.array([self.vectors[view] for view in place], dtype=np.float32)

    @cached_property
    def _postings(self) -> dict[str, Rows]:
        rows = defaultdict(list)
        for row in self.active.tolist():
            for stem in _stems(self.rules[row].text):
                rows[stem].append(row)
        return {stem: np.array(each) for stem, each in rows.items()}

    @cached_property
    def _damping(self) -> Vector:
        sizes = [len(_stems(rule.text)) or 1 for rule in self.rules]
        damping: Vector = np.array(sizes, dtype=np.float32) ** np.float32(-0.25)
        return damping


def best(scores: Vector, rows: Rows, k: int) -> list[tuple[int, float]]:
    """The `k` highest among `rows`, which ascend. Ties go to the earlier row."""
    if len(rows) < len(scores):
        scores = scores[rows]
    if len(rows) > max(k, _FEW):
        ordered = scores.copy()
        ordered.partition(-k)
        keep = (scores >= ordered[-k]).nonzero()[0]
        rows, scores = rows[keep], scores[keep]
    pairs = zip(rows.tolist(), scores.tolist(), strict=True)
    return sorted(pairs, key=itemgetter(1), reverse=True)[:k]


def _stems_of(text: str) -> frozenset[str]:
    return frozenset(map(_stem, re.findall(r"[^\W\d_]+", text.lower())))


# For rules, which each new index reads again. A service's queries would only fill it.
_stems = lru_cache(maxsize=16_384)(_stems_of)


@lru_cache(maxsize=16_384)
def _stem(word: str) -> str:
    return re.sub(r"(ing|ed|es|e|s)$", "", word) if len(word) > 3 else word
