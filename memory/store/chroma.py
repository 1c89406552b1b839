"""A namespace as two Chroma collections.

`log` has one record for each write, so a write of any size is atomic, and adding evidence never
loads the vector index. `texts` has the vector of each rule text. It is written first: a vector
that no log record mentions is never read.
"""

import json
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from mpr.errors import InputError, StorageError
from mpr.memory.recall.embedding import Vector
from mpr.memory.store.snapshot import Batch, other_embedder
from mpr.rule import Evidence, StoredRule, digest
from mpr.text import printable

if TYPE_CHECKING:
    from chromadb.api import ClientAPI
    from chromadb.api.models.Collection import Collection

FORMAT = 1
_PAGE = 1000
# Each opening replays the rows that its index has not saved, so save often.
SAVE_EVERY = 100
# Nobody searches `log`.
_LOG_INDEX: Any = {"hnsw": {"sync_threshold": SAVE_EVERY, "max_neighbors": 4, "ef_construction": 4}}
# Vectors are of unit length, so this is the cosine, and they come back bit for bit.
_TEXT_INDEX: Any = {"hnsw": {"space": "ip", "sync_threshold": SAVE_EVERY}}


@dataclass(frozen=True)
class Cursor:
    """How far a reader is. A purge ends a generation; None means that no namespace is there."""

    generation: str | None = None
    records: int = 0


@dataclass(frozen=True)
class Update:
    """What follows a cursor, or everything if the generation has changed."""

    cursor: Cursor = Cursor()
    embedder: str = ""
    batch: Batch = field(default_factory=Batch)
    vectors: Mapping[str, Vector] = field(default_factory=dict)


Work = Callable[["ClientAPI"], Update]


def client_settings(api: str) -> Any:
    """Spelled out, since Chroma would otherwise take them from a host's variables and .env."""
    from chromadb.config import Settings

    return Settings(
        chroma_api_impl=f"chromadb.api.{api}",
        anonymized_telemetry=False,
        chroma_server_host=None,
        chroma_server_http_port=None,
        chroma_client_auth_provider=None,
    )


def key_of(namespace: str) -> str:
    """Any namespace as a name that Chroma and every file system accept."""
    return digest(namespace)[:24]


def check_format(found: object, location: str) -> None:
    if not isinstance(found, int):
        raise InputError(f"The memory {location} has no format version. Restore it from a copy.")
    if found > FORMAT:
        raise InputError(
            f"The memory {location} has format {found}, and this release reads up to {FORMAT}. "
            "Upgrade meta-policy-reflexion."
        )


class Tables:
    """Reads and writes one namespace through an open client. Each call can safely be repeated."""

    def __init__(self, namespace: str, location: str) -> None:
        self._location = location
        self._log = f"mpr-{key_of(namespace)}-log"
        self._texts = f"mpr-{key_of(namespace)}-texts"

    def read(self, client: "ClientAPI", cursor: Cursor, known: Container[str]) -> Update:
        """The records after `cursor`, with the vectors of their texts unless `known`."""
        if (log := _find(client, self._log)) is None:
            return Update()
        embedder = self._embedder(log)
        if str(log.id) != cursor.generation:
            cursor, known = Cursor(str(log.id)), ()
        records = list(_records(log, cursor.records))
        batch = self._decode(records)
        texts = sorted({t for rule in batch.revisions for t in rule.embedded if t not in known})
        cursor = Cursor(cursor.generation, cursor.records + len(records))
        return Update(cursor, embedder, batch, self._vectors(client, texts) if texts else {})

    def append(
        self, client: "ClientAPI", batch: Batch, vectors: Mapping[str, Vector], embedder: str
    ) -> None:
        """Add a batch with the vectors of its texts, and create the namespace if need be."""
        header = {"format": FORMAT, "embedder": embedder}
        log = client.get_or_create_collection(
            self._log, configuration=_LOG_INDEX, metadata=header, embedding_function=None
        )
        if (recorded := self._embedder(log)) != embedder:
            raise other_embedder(self._location, recorded, embedder)
        if vectors:
            self._add_vectors(client, vectors)
        if batch:
            record = _encode(batch)
            id = digest(record)
            # Chroma wants a vector, and equal ones would degrade its index.
            point = np.array([[int(id[:6], 16) / 16**6]], dtype=np.float32)
            log.add([id], embeddings=point, metadatas=[{"batch": record}])

    def drop(self, client: "ClientAPI") -> Update:
        for name in (self._log, self._texts):
            if _find(client, name) is not None:
                client.delete_collection(name)
        return Update()

    def _embedder(self, log: "Collection") -> str:
        header = log.metadata or {}
        check_format(header.get("format"), self._location)
        return str(header["embedder"])

    def _add_vectors(self, client: "ClientAPI", vectors: Mapping[str, Vector]) -> None:
        table = client.get_or_create_collection(
            self._texts, configuration=_TEXT_INDEX, embedding_function=None
        )
        for page in _pages(list(vectors)):
            ids = {digest(text): text for text in page}
            stored = set(table.get(list(ids), include=[])["ids"])
            if new := {id: text for id, text in ids.items() if id not in stored}:
                table.add(
                    list(new),
                    embeddings=np.stack([vectors[text] for text in new.values()]),
                    documents=[printable(text) for text in new.values()],
                )

    def _vectors(self, client: "ClientAPI", texts: Sequence[str]) -> dict[str, Vector]:
        table = _find(client, self._texts)
        vectors: dict[str, Vector] = {}
        for page in _pages(texts) if table is not None else ():
            ids = {digest(text): text for text in page}
            found: Any = table and table.get(list(ids), include=["embeddings"])
            matrix = np.asarray(found["embeddings"], dtype=np.float32)
            vectors.update(zip((ids[id] for id in found["ids"]), matrix, strict=True))
        if len(vectors) < len(texts):
            raise self._damaged("some rules have no vector")
        return vectors

    def _decode(self, records: Sequence[str]) -> Batch:
        try:
            parts = [json.loads(record) for record in records]
            return Batch(
                [StoredRule.model_validate(rule) for part in parts for rule in part["revisions"]],
                [(id, Evidence.model_validate(e)) for part in parts for id, e in part["evidence"]],
            )
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged("a record cannot be read") from error

    def _damaged(self, how: str) -> StorageError:
        return StorageError(f"The memory {self._location} is damaged: {how}. Restore a copy.")


def _find(client: "ClientAPI", name: str) -> "Collection | None":
    from chromadb.errors import NotFoundError

    try:
        return client.get_collection(name, embedding_function=None)
    except NotFoundError:
        return None


def _records(log: "Collection", start: int) -> Iterator[str]:
    """Chroma returns rows in the order in which they were added."""
    while True:
        rows = log.get(offset=start, limit=_PAGE, include=["metadatas"])["metadatas"] or []
        yield from (str((row or {}).get("batch")) for row in rows)
        if len(rows) < _PAGE:
            return
        start += _PAGE


def _pages(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    return (texts[start : start + _PAGE] for start in range(0, len(texts), _PAGE))


def _encode(batch: Batch) -> str:
    revisions = [rule.model_dump(exclude={"wins", "losses"}) for rule in batch.revisions]
    evidence = [[id, each.model_dump()] for id, each in batch.evidence]
    return json.dumps({"revisions": revisions, "evidence": evidence}, separators=(",", ":"))
