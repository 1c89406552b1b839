"""A namespace as Chroma's collections.

`rules` has a record for each rule: its text, its embedding, and its fields as metadata. Each
revision is one more key of that metadata. Chroma merges keys, so of two writers at once neither
loses a revision.

`shared` has `head`, which says that the namespace exists and tells readers whether to look
further, and the summaries of those databases that not every reader can reach.
"""

import base64
import json
import logging
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mpr.errors import StorageError
from mpr.memory.recall.embedding import Vector
from mpr.memory.store import legacy
from mpr.memory.store.snapshot import (
    FORMAT,
    Revision,
    Summaries,
    Summary,
    Write,
    check_format,
    other_embedder,
    standing,
)
from mpr.rule import StoredRule, digest, key_of

if TYPE_CHECKING:
    from chromadb.api import ClientAPI
    from chromadb.api.models.Collection import Collection

_PAGE = 1000
_MAX_FILTER = 20_000
_UNDER_WAY = "writing"
# Vectors are of unit length, so this is the cosine. Each opening of a folder replays the rows that
# its index has not saved, so save often.
_RULES_INDEX: Any = {"hnsw": {"space": "ip", "sync_threshold": 100, "ef_search": 400}}
_UNSEARCHED: Any = {"hnsw": {"max_neighbors": 4, "ef_construction": 4}}

logger = logging.getLogger("mpr")


class Head(NamedTuple):
    generation: str
    """One life of the namespace, which a purge ends."""
    embedder: str
    rules: str = ""
    shared: str = ""
    """Like `rules`, a stamp that changes when that collection does."""
    was_old: bool = False


class Record(NamedTuple):
    revisions: Sequence[Revision]
    vectors: Mapping[str, Vector]
    etag: str = ""
    shows: str = ""
    """The hash of the revision whose text and fields the record has."""


@dataclass(frozen=True)
class Cursor:
    """What a reader has."""

    head: Head | None = None
    etags: Sequence[str] = ()
    stamps: Mapping[tuple[str, str], str] = field(default_factory=dict)


@dataclass(frozen=True)
class Update:
    """What a reader lacks. In the mappings, None stands for what it has, and for all of them."""

    head: Head | None = None
    records: Mapping[str, Record | None] | None = None
    summaries: Mapping[tuple[str, str], Summary | None] | None = None
    unmigrated: bool = False


class Client:
    """Chroma's client, with the collections that it has found."""

    def __init__(self, api: "ClientAPI") -> None:
        self.api = api
        self.found: dict[str, Collection] = {}

    def find(self, name: str) -> "Collection | None":
        from chromadb.errors import NotFoundError

        if (found := self.found.get(name)) is None:
            try:
                found = self.found[name] = self.api.get_collection(name, embedding_function=None)
            except NotFoundError:
                return None
        return found

    def create(self, name: str, index: Any = _UNSEARCHED) -> "Collection":
        return self.api.get_or_create_collection(name, configuration=index, embedding_function=None)

    def delete(self, name: str) -> None:
        if self.find(name) is not None:
            self.api.delete_collection(name)
            self.found.pop(name, None)


class Namespace:
    """Reads and writes through an open client. Each call can safely be repeated."""

    def __init__(self, name: str, location: str) -> None:
        self._location = location
        plain = re.fullmatch(r"[A-Za-z0-9_-]{1,100}", name)
        prefix = f"mpr.{name}." if plain else f"mpr-{key_of(name)}-"
        self._rules, self._shared = prefix + "rules", prefix + "shared"
        self._purged = f"mpr-{key_of(name)}-purged"
        self._old_log, self._old_texts = legacy.collection_names(name)

    def read(self, client: Client, cursor: Cursor) -> Update:
        """One request, if nothing has changed."""
        if (head := self._head(client)) is None:
            return self._read_old(client)
        if (seen := cursor.head) is None or seen.generation != head.generation:
            cursor, seen = Cursor(), None
        # A writer that was killed may have changed rules, and never said so.
        same_rules = seen and head.rules == seen.rules != _UNDER_WAY
        same_shared = seen and head.shared == seen.shared
        return Update(
            head,
            None if same_rules else self._records(client, cursor.etags),
            None if same_shared else self._summaries(client, cursor.stamps),
        )

    def write(
        self,
        client: Client,
        cursor: Cursor,
        embedder: str,
        rows: Mapping[str, "Row"],
        summaries: Summaries,
    ) -> Update:
        """Only a writer that has seen no namespace creates one, so that a lost memory is never
        covered up by a new one."""
        head = self._head(client) or self._migrate(client)
        if head is None and cursor.head is None:
            head = self._create(client, Head(str(uuid.uuid4()), embedder))
        if head is None or (cursor.head and cursor.head.generation != head.generation):
            raise StorageError(f"The memory {self._location} was removed meanwhile. Try again.")
        if head.embedder != embedder:
            raise other_embedder(self._location, head.embedder, embedder)
        shared = self._require(client, self._shared)
        if rows:
            shared.update(["head"], metadatas=[{"rules": _UNDER_WAY}])
            _put_rows(self._require(client, self._rules), rows)
            shared.update(["head"], metadatas=[{"rules": _stamp()}])
        if summaries:
            _put_summaries(shared, summaries)
        return self.read(client, cursor)

    def nearest(self, client: Client, vectors: Vector, among: list[str], count: int) -> set[str]:
        rules = self._require(client, self._rules)
        found = rules.query(vectors, ids=among, n_results=count, include=[])
        return {id for ids in found["ids"] for id in ids}

    def old_log(self, client: Client) -> legacy.Log:
        log = client.find(self._old_log)
        return legacy.Log() if log is None else legacy.read_log(log, self._location)

    def generations(self, client: Client) -> list[str]:
        head, log = self._head(client), client.find(self._old_log)
        return [head.generation] if head else [] if log is None else [str(log.id)]

    def drop(self, client: Client, generations: Sequence[str]) -> list[str]:
        """The record of the purge comes first, or a reader could take the memory for lost."""
        if ended := sorted({*generations, *self.generations(client)}):
            client.create(self._purged).add(ended, embeddings=_points(ended))
        for name in (self._old_log, self._old_texts, self._rules, self._shared):
            client.delete(name)
        return ended

    def was_dropped(self, client: Client, generation: str) -> bool:
        purged = client.find(self._purged)
        return purged is not None and bool(purged.get([generation], include=[])["ids"])

    def _head(self, client: Client) -> Head | None:
        shared = client.find(self._shared)
        found: Any = [] if shared is None else shared.get(["head"])["metadatas"]
        if not found:
            return None
        check_format(found[0].get("format"), self._location)
        return Head(**{name: found[0][name] for name in Head._fields})

    def _create(self, client: Client, head: Head, old: Update | None = None) -> Head | None:
        """The head comes last, so nobody reads half a migration. Of two heads, the first stays."""
        rules, shared = client.create(self._rules, _RULES_INDEX), client.create(self._shared)
        if old is not None:
            records = (old.records or {}).items()
            _put_rows(
                rules, {id: Row.of(r.revisions, r.revisions, r.vectors) for id, r in records if r}
            )
            _put_summaries(shared, {k: s for k, s in (old.summaries or {}).items() if s}, False)
        row = {"format": FORMAT, **head._asdict(), "rules": _stamp(), "shared": _stamp()}
        shared.add(["head"], embeddings=_points(["head"]), metadatas=[row])
        return self._head(client)

    def _migrate(self, client: Client) -> Head | None:
        if (log := client.find(self._old_log)) is None:
            return None
        legacy.close_log(log)
        old = self._read_old(client)
        head = old.head and self._create(client, old.head, old if old.unmigrated else None)
        client.delete(self._old_texts)
        return head

    def _read_old(self, client: Client) -> Update:
        if (found := client.find(self._old_log)) is None:
            return Update()
        log, history = self.old_log(client), defaultdict(list)
        try:
            vectors = legacy.read_vectors(client.find(self._old_texts), log, self._location)
        except StorageError:
            if self._head(client) is None:
                raise
            return self.read(client, Cursor())  # Another process has migrated it meanwhile.
        for revision in log.revisions:
            history[revision.rule.id].append(revision)
        records = {
            id: Record(own, {text: vectors[text] for each in own for text in each.rule.embedded})
            for id, own in history.items()
        }
        head = Head(str(found.id), str(found.metadata["embedder"]), was_old=True)
        return Update(head, records, log.summaries(), unmigrated=True)

    def _records(self, client: Client, etags: Sequence[str]) -> dict[str, Record | None]:
        rules = self._require(client, self._rules)
        records: dict[str, Record | None] = dict.fromkeys(rules.get(include=[])["ids"])
        where: Any = {"etag": {"$nin": list(etags[:_MAX_FILTER])}} if etags else None
        for page in _pages(rules.get(where=where, include=[])["ids"]):
            found: Any = rules.get(page, include=["metadatas"])
            for id, row in zip(found["ids"], found["metadatas"], strict=True):
                records[id] = self._parsed(id, row or {})
        return records

    def _parsed(self, id: str, row: Mapping[str, Any]) -> Record:
        if "etag" not in row:
            logger.warning("mpr did not write the record %r in %s: it is no rule.", id, self._rules)
            return Record((), {})
        try:
            dumps = (json.loads(value) for key, value in row.items() if key.startswith("history:"))
            revisions = [
                Revision.of(StoredRule.model_validate(dump["rule"]), Write(**dump["write"]))
                for dump in dumps
            ]
            vectors = {
                text: np.frombuffer(base64.b64decode(row[_vector_key(text)]), dtype="<f4")
                for each in revisions
                for text in each.rule.embedded
            }
            return Record(revisions, vectors, row["etag"], row["shows"])
        except (ValueError, KeyError, TypeError):
            raise legacy.damaged(self._location, f"the rule {id!r} cannot be read") from None

    def _summaries(
        self, client: Client, stamps: Mapping[tuple[str, str], str]
    ) -> dict[tuple[str, str], Summary | None]:
        shared = self._require(client, self._shared)
        listed: Any = shared.get(include=["documents"])
        stored = dict(zip(listed["ids"], listed["documents"], strict=True))
        stored.pop("head", None)
        summaries: dict[tuple[str, str], Summary | None] = dict.fromkeys(map(_name, stored))
        for page in _pages([id for id, stamp in stored.items() if stamps.get(_name(id)) != stamp]):
            found: Any = shared.get(page)
            for id, stamp, row in zip(
                found["ids"], found["documents"], found["metadatas"], strict=True
            ):
                summaries[_name(id)] = Summary(stamp, json.loads(row["values"]))
        return summaries

    def _require(self, client: Client, name: str) -> "Collection":
        if (found := client.find(name)) is None:
            raise legacy.damaged(self._location, f"the collection {name} has vanished")
        return found


class Row(NamedTuple):
    """What one write puts into a rule's record."""

    document: str
    embedding: Vector
    metadata: dict[str, Any]

    @classmethod
    def of(
        cls, new: Sequence[Revision], history: Sequence[Revision], vectors: Mapping[str, Vector]
    ) -> "Row":
        rule = (shown := standing(history)).rule
        metadata: dict[str, Any] = {"action": rule.action or "", "when": rule.when or ""}
        metadata |= rule.model_dump(include={"effect", "status", "source", "approved", "revision"})
        metadata |= {"etag": _stamp(), "shows": shows(shown)}
        for number, each in enumerate(new):
            dump = each.rule.model_dump(mode="json", exclude_defaults=True)
            value = json.dumps({"write": each.write._asdict(), "rule": dump})
            metadata[f"history:{each.write.id}:{number}"] = value
            # Earlier texts and cues need vectors too. Kept here, they do not rest on the index.
            for text in each.rule.embedded:
                data = vectors[text].astype("<f4").tobytes()
                metadata[_vector_key(text)] = base64.b64encode(data).decode()
        return cls(rule.text, vectors[rule.text], metadata)


def shows(revision: Revision) -> str:
    return f"{revision.hash:x}"[:16]


def doubting(cursor: Cursor) -> Cursor:
    """A cursor with which a read compares every record, whatever the stamps say."""
    return replace(cursor, head=cursor.head and cursor.head._replace(rules="", shared=""))


def _put_rows(rules: "Collection", rows: Mapping[str, Row]) -> None:
    for ids in _pages(list(rows)):
        documents, embeddings, metadatas = zip(*(rows[id] for id in ids), strict=True)
        rules.upsert(ids, np.stack(embeddings), list(metadatas), list(documents))


def _put_summaries(shared: "Collection", summaries: Summaries, announce: bool = True) -> None:
    """The stamp is the document, so that the stamps can be listed without the values."""
    ids = ["/".join(name) for name in summaries]
    stamps = [each.stamp for each in summaries.values()]
    rows: Any = [{"values": json.dumps(each.values)} for each in summaries.values()]
    if announce:
        ids, stamps, rows = [*ids, "head"], [*stamps, ""], [*rows, {"shared": _stamp()}]
    shared.upsert(ids, _points(ids), rows, stamps)


def _name(id: str) -> tuple[str, str]:
    source, _, kind = id.partition("/")
    return source, kind


def _vector_key(text: str) -> str:
    return f"vector:{digest(text)[:16]}"


def _stamp() -> str:
    return uuid.uuid4().hex[:12]


def _pages(ids: list[str]) -> Iterator[list[str]]:
    return (ids[start : start + _PAGE] for start in range(0, len(ids), _PAGE))


def _points(ids: Sequence[str]) -> Vector:
    """Chroma wants a vector for each row, and equal ones would degrade its index."""
    return np.array([[int(digest(id)[:6], 16) / 16**6] for id in ids], dtype=np.float32)
