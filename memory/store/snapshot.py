"""One version of a memory: its rules, with their history and counts."""

import copy
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import reduce
from operator import add
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from mpr.conversations.model import Tool
from mpr.errors import InputError
from mpr.memory.recall.embedding import Encoder, Vector, default_embeddings
from mpr.memory.recall.index import Index, Rows, best
from mpr.records import Json
from mpr.rule import SIGNATURE, Evidence, Mark, Plan, StoredRule, digest

FORMAT = 3

Scored = list[tuple[StoredRule, float]]

# Beside the cosine. A rare word that a rule shares with the request is good evidence.
_WORD_WEIGHT, _CUE_WEIGHT = 0.65, 0.45
_VIEWS_KEPT = 64
_UNHASHED = SIGNATURE | {"wins", "losses"}


class Write(NamedTuple):
    """One change to the rules. Its revisions count only once all `size` of them are stored."""

    number: int
    at: str
    id: str
    size: int
    version: str = ""


class Revision(NamedTuple):
    rule: StoredRule
    write: Write
    hash: int
    rank: tuple[int, bool, int, bool, bool, str]
    """The highest stands. A person's outranks any that the gate wrote without seeing it."""

    @classmethod
    def of(cls, rule: StoredRule, write: Write) -> "Revision":
        if rule.wins or rule.losses:
            rule = rule.model_copy(update={"wins": 0, "losses": 0})
        retired, by_user = rule.status == "retired", rule.source == "user"
        rank = rule.resets, rule.approved, rule.revision, by_user, retired, rule.model_dump_json()
        return cls(rule, write, revision_hash(rule), rank)


class Summary(NamedTuple):
    """All of one kind that one database holds: the counts, the marks, the plans or the tools."""

    stamp: str
    values: Mapping[str, Any]


Summaries = Mapping[tuple[str, str], Summary]
"""By the database's id and the kind."""


class Snapshot:
    """An immutable view. Equal memories have equal versions, in whatever order they were made.

    `version` covers revisions, evidence and plans. `rules_version` covers revisions alone, so what
    is derived from the rules may be cached under it.
    """

    def __init__(self, encoder: Encoder, location: str = "") -> None:
        self.embedder = encoder.name
        self.version = self.rules_version = version_of(0)
        self.executable: tuple[StoredRule, ...] = ()
        self.asked: frozenset[str | None] = frozenset()
        """The actions about which a rule asks a person, or once did."""
        self.revisions: Sequence[Revision] = ()
        """In the order in which they were written."""
        self.tools: Mapping[str, Tool] = {}
        self._encoder = encoder
        self._location = location
        self._rules: dict[str, StoredRule] = {}
        self._history: Mapping[str, list[Revision]] = {}
        self._index = Index()
        self._stamps: dict[str, list[tuple[str, str]]] = {kind: [] for kind in MERGE}
        self._counts: Mapping[str, Sequence[int]] = {}
        self._marks: Mapping[str, list[Mark]] = {}
        self._plans: list[Plan] = []
        self._evidence: Callable[[str], list[Evidence]] = lambda id: []
        self._rules_sum = self._plans_sum = 0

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
        return list(self._plans)

    def as_json(self, id: str) -> Json:
        return self._rules[id].model_dump(mode="json")

    def evidence(self, id: str) -> list[Evidence]:
        """In the order of the episodes' ids. This alone asks the database, and grows with it."""
        return self._evidence(id)

    def marks(self, id: str) -> list[Mark]:
        """The latest mark on each call, in the order of the conversations' and calls' ids."""
        return list(self._marks.get(id, ()))

    def history(self, id: str) -> list[StoredRule]:
        """Every revision, oldest first."""
        history = self._history.get(id, ())
        ordered = sorted(history, key=lambda r: (r.rule.resets, r.rule.revision, r.rank))
        return [revision.rule for revision in ordered]

    def search(self, query: str, k: int) -> Scored:
        """The `k` active rules nearest to a query. Ties go to the lower id."""
        if k <= 0 or not len(self._index.active):
            return []
        return self._best(self._index.cosines(self.query_vector(query)), self._index.active, k)

    def relevant(
        self, views: Sequence[str], k: int, among: Collection[str] | None = None
    ) -> Scored:
        """The `k` active rules that best fit several views of a situation."""
        rows = self._index.active
        if among is not None:
            rows = rows[np.flatnonzero([self._index.ids[row] in among for row in rows])]
        if k <= 0 or not views or not len(rows):
            return []
        # A 3-norm: fitting one view well counts for more than fitting all of them vaguely.
        return self._best(np.cbrt(reduce(add, map(self._cubed_fit, views))), rows, k)

    def similar(self, text: str, k: int) -> Scored:
        """The `k` rules whose text is most like this one, whatever their status."""
        if k <= 0 or not self._rules:
            return []
        scores = self._index.cosines(self._vector(self._encoder.text, text))
        return self._best(scores, np.arange(len(self._rules)), k)

    def query_vector(self, query: str) -> Vector:
        return self._vector(self._encoder.query, query)

    def check_embedder(self, vector: Vector | None = None) -> None:
        """Refuse an embedder, or a vector from it, that the stored vectors do not match."""
        theirs, ours = self.embedder, self._encoder.name
        stored = next(iter(self._index.vectors.values()), None)
        if vector is not None and stored is not None and len(vector) != len(stored):
            theirs, ours = f"{theirs} of size {len(stored)}", f"{ours} of size {len(vector)}"
        if theirs != ours:
            raise other_embedder(self._location, theirs, ours)

    def unseen(self, rules: Iterable[StoredRule]) -> list[StoredRule]:
        """The revisions that are new here, each once."""
        new: dict[int, StoredRule] = {}
        for rule in rules:
            hashed = revision_hash(rule)
            if all(old.hash != hashed for old in self._history.get(rule.id, ())):
                new.setdefault(hashed, rule)
        return list(new.values())

    def with_rules(
        self, revisions: Collection[Revision], vectors: Mapping[str, Vector], embedder: str
    ) -> "Snapshot":
        """This snapshot with these revisions in the place of its own."""
        stored = Counter(revision.write.id for revision in revisions)
        distinct: dict[int, Revision] = {}
        for revision in sorted(revisions, key=lambda each: (each.write, each.rule.id)):
            if stored[revision.write.id] >= revision.write.size:
                distinct.setdefault(revision.hash, revision)
        if version_of(sum(distinct)) == self.rules_version and embedder == self.embedder:
            return self
        new, history = copy.copy(self), defaultdict(list)
        for revision in distinct.values():
            history[revision.rule.id].append(revision)
        new.revisions, new._history, new.embedder = list(distinct.values()), dict(history), embedder
        new._rules_sum, new.rules_version = sum(distinct), version_of(sum(distinct))
        new._rules = {id: standing(history[id]).rule for id in sorted(history)}
        new._index = Index(list(new._rules.values()), vectors)
        new.asked = frozenset(r.rule.action for r in new.revisions if r.rule.effect == "ask")
        return new._counted()

    def with_summaries(
        self, summaries: Summaries, evidence: Callable[[str], list[Evidence]]
    ) -> "Snapshot":
        """This snapshot with what these databases hold, or itself if that is the same."""
        stamps: dict[str, list[tuple[str, str]]] = {kind: [] for kind in MERGE}
        for source, kind in sorted(summaries):
            stamps[kind].append((source, summaries[source, kind].stamp))
        if stamps == self._stamps:
            return self
        new = copy.copy(self)
        new._stamps, new._evidence = stamps, evidence
        for kind in (kind for kind in MERGE if stamps[kind] != self._stamps[kind]):
            items = (summaries[source, kind].values.items() for source, _ in stamps[kind])
            new._take(kind, merged(kind, (item for each in items for item in each)))
        return new._counted()

    def _take(self, kind: str, values: Mapping[str, Any]) -> None:
        if kind == "counts":
            self._counts = values
        elif kind == "tools":
            self.tools = values
        elif kind == "plans":
            self._plans = sorted(map(Plan.model_validate, values.values()), key=lambda p: p.key)
            self._plans_sum = sum(map(plan_hash, self._plans))
        else:
            self._marks = marks = defaultdict(list)
            for key in sorted(values, key=json.loads):
                marks[json.loads(key)[0]].append(Mark.model_validate(values[key]))

    def _counted(self) -> "Snapshot":
        total, self._rules = self._rules_sum + self._plans_sum, dict(self._rules)
        for id, rule in self._rules.items():
            wins, losses, hashes = self._counts.get(id, (0, 0, 0))
            total += hashes
            if (wins, losses) != (rule.wins, rule.losses):
                self._rules[id] = rule.model_copy(update={"wins": wins, "losses": losses})
        rules = self._rules.values()
        self.executable = tuple(r for r in rules if r.executable and r.status != "retired")
        self.version = version_of(total)
        return self

    def _cubed_fit(self, view: str) -> Vector:
        index = self._index
        if (cube := index.fits.get(view)) is None:
            if len(index.fits) >= _VIEWS_KEPT:
                index.fits.clear()
            vector = self.query_vector(view)
            fit = index.cosines(vector) + _WORD_WEIGHT * index.overlaps(view)
            if index.has_cues:
                fit += _CUE_WEIGHT * index.familiarity(vector)
            fit = np.maximum(fit, 0)
            cube = index.fits[view] = fit * fit * fit
        return cube

    def _vector(self, encode: Callable[[str], Vector], text: str) -> Vector:
        self.check_embedder()
        vector = encode(text)
        self.check_embedder(vector)
        return vector

    def _best(self, scores: Vector, rows: Rows, k: int) -> Scored:
        ids = self._index.ids
        return [(self._rules[ids[row]], score) for row, score in best(scores, rows, k)]


def counts_of(id: str, evidence: Evidence, times: int = 1) -> list[int]:
    """What one entry adds to its rule's wins, its losses, and the sum behind the version."""
    won = evidence.won if evidence.followed else None
    hashed = int(digest([id, evidence.model_dump(exclude_defaults=True)]), 16)
    return [times if won is True else 0, times if won is False else 0, times * hashed]


def mark_item(id: str, mark: Mark) -> tuple[str, Json]:
    return json.dumps([id, mark.conversation, mark.call]), mark.model_dump(mode="json")


def plan_item(plan: Plan) -> tuple[str, Json]:
    return json.dumps(plan.key), plan.model_dump(mode="json")


def _widened(old: Any, new: Any) -> Any:
    """A JSON schema that fits both: two agents, or two releases, may differ on one tool."""
    if old == new:
        return new
    if not isinstance(old, dict) or not isinstance(new, dict):
        return {}
    both = {key: value for key, value in new.items() if old.get(key) == value}
    if "items" in old and "items" in new:
        both["items"] = _widened(old["items"], new["items"])
    for key in ("properties", "$defs"):
        if isinstance(a := old.get(key), dict) and isinstance(b := new.get(key), dict):
            both[key] = a | b | {name: _widened(a[name], b[name]) for name in a if name in b}
    if old.get("additionalProperties") or new.get("additionalProperties"):
        both.setdefault("additionalProperties", True)
    return both


def _both_tools(old: Json, new: Json) -> Json:
    schemas = (key for key in ("parameters", "returns") if key in old and key in new)
    return old | new | {key: _widened(old[key], new[key]) for key in schemas}


MERGE: dict[str, Callable[[Any, Any], Any]] = {
    "counts": lambda a, b: list(map(add, a, b)),
    "marks": lambda a, b: max(a, b, key=lambda mark: (mark["at"], mark["by"], mark["right"])),
    "plans": lambda a, b: b if Plan.model_validate(b).beats(Plan.model_validate(a)) else a,
    "tools": _both_tools,
}
"""How two values under one key become one, within a database and across several."""


def merged(kind: str, items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in items:
        values[key] = MERGE[kind](values[key], value) if key in values else value
    return values


def standing(history: Iterable[Revision]) -> Revision:
    return max(history, key=lambda revision: revision.rank)


def version_of(hashes: int) -> str:
    """A version names a sum of hashes, which ignores order."""
    return digest(hashes)[:16]


def revision_hash(rule: StoredRule) -> int:
    """Defaults are left out, so a new field changes nothing."""
    return int(digest(rule.model_dump(mode="json", exclude=_UNHASHED, exclude_defaults=True)), 16)


def plan_hash(plan: Plan) -> int:
    return int(digest(plan.model_dump()), 16)


def now(timespec: str = "microseconds") -> str:
    return datetime.now(UTC).isoformat(timespec=timespec)


def check_format(found: object, location: str) -> None:
    if not isinstance(found, int):
        raise InputError(f"The memory {location} has no format version. Restore it from a copy.")
    if found > FORMAT:
        raise InputError(
            f"The memory {location} has format {found}, and this release reads up to {FORMAT}. "
            "Upgrade meta-policy-reflexion."
        )


def other_embedder(location: str, theirs: str, ours: str) -> InputError:
    return InputError(
        f"The memory {location} was made with the embedder {theirs}, not {ours}. Name that one "
        "under [embedder] in mpr.toml (embeddings= in Python), or move the rules to a new memory "
        "with `mpr rules export` and `mpr rules import`."
    )
