"""A namespace as two Chroma collections.

`log` has one record for each write, so a write of any size is atomic, and adding evidence never
loads the vector index. `texts` has the vector of each rule text. It is written first: a vector
that no log record mentions is never read. On a server, `purged` names each log that was purged.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from mpr.errors import StorageError
from mpr.memory.recall.embedding import Vector
from mpr.memory.store.formats import check_format, decode, encode, format_for
from mpr.memory.store.place import Cursor, Update, Work
from mpr.memory.store.snapshot import Batch, other_embedder
from mpr.rule import digest, key_of
from mpr.text import printable

if TYPE_CHECKING:
    from chromadb.api import ClientAPI
    from chromadb.api.models.Collection import Collection

_PAGE = 1000
# It ends a record's id. A service writes these all day, and reads on without fetching one.
_EVIDENCE_ONLY = "-evidence"
# Each opening replays the rows that its index has not saved, so save often.
SAVE_EVERY = 100
# Nobody searches `log`.
_LOG_INDEX: Any = {"hnsw": {"sync_threshold": SAVE_EVERY, "max_neighbors": 4, "ef_construction": 4}}
# Vectors are of unit length, so this is the cosine, and they come back bit for bit.
_TEXT_INDEX: Any = {"hnsw": {"space": "ip", "sync_threshold": SAVE_EVERY}}


def client_settings(api: str) -> Any:
    """Spelled out, since Chroma would otherwise take them from a host's variables and .env."""
    return _settings(api).model_copy()  # A client changes the one that it is given.


@cache
def _settings(api: str) -> Any:
    """Making one takes longer than a small write."""
    from chromadb.config import Settings

    return Settings(
        chroma_api_impl=f"chromadb.api.{api}",
        anonymized_telemetry=False,
        chroma_server_host=None,
        chroma_server_http_port=None,
        chroma_client_auth_provider=None,
    )


class Tables:
    """Reads and writes one namespace through an open client. Each call can safely be repeated."""

    def __init__(self, namespace: str, location: str, keep_open: bool = False) -> None:
        """`keep_open` is for a client that lasts: it saves a request in each read and write."""
        self.namespace = namespace
        self.location = location
        self._keep_open = keep_open
        self._kept: Collection | None = None
        self._log, self._texts, self._purged = (
            f"mpr-{key_of(namespace)}-{part}" for part in ("log", "texts", "purged")
        )

    def forget(self) -> None:
        self._kept = None

    def read(
        self, client: "ClientAPI", cursor: Cursor, known: Container[str] | None, live: bool = False
    ) -> Update:
        """The records that `cursor` lacks, with the vectors of texts not `known`. None wants none.
        A `live` read skips the records that hold only evidence."""
        from chromadb.errors import NotFoundError

        if (log := self._kept) is not None and str(log.id) == cursor.generation:
            with suppress(NotFoundError):
                return self._read(client, log, cursor, known, live)
        log = self._find_log(client)
        return Update() if log is None else self._read(client, log, cursor, known, live)

    def append(
        self,
        client: "ClientAPI",
        batches: Sequence[Batch],
        vectors: Mapping[str, Vector],
        embedder: str,
        generation: str | None,
        then: Work | None,
    ) -> Update:
        """Add batches with the vectors of their texts. Only a writer that has seen no namespace
        creates one, so that a lost memory is never covered up by a new one."""
        header = {"format": format_for(Batch.of(batches).revisions), "embedder": embedder}
        log = self._kept if header["format"] == 1 and not vectors else None
        if generation is None:
            log = client.get_or_create_collection(
                self._log, configuration=_LOG_INDEX, metadata=header, embedding_function=None
            )
        elif (log := log or self._find_log(client)) is None or str(log.id) != generation:
            raise StorageError(f"The memory {self.location} was removed meanwhile. Try again.")
        if (recorded := self._embedder(log)) != embedder:
            raise other_embedder(self.location, recorded, embedder)
        # Before the records, so that an older release asks for an upgrade and sees no damage.
        if header["format"] != 1 and log.metadata != header:
            log.modify(metadata=header)
        if vectors:
            self._add_vectors(client, vectors)
        if records := {_id_of(b, text): (text, b.at) for b in batches if b and (text := encode(b))}:
            rows: Any = [{"batch": text, "at": at} for text, at in records.values()]
            log.add(list(records), embeddings=_points(records), metadatas=rows)
        return then(client) if then else Update()

    def generation(self, client: "ClientAPI") -> Update:
        log = _find(client, self._log)
        return Update(Cursor(None if log is None else str(log.id)))

    def drop(self, client: "ClientAPI", generation: str | None) -> Update:
        """The record of the purge comes first, or a reader could take the memory for lost."""
        stored = self.generation(client).cursor.generation
        if ended := [each for each in {generation, stored} if each]:
            table = client.get_or_create_collection(
                self._purged, configuration=_LOG_INDEX, embedding_function=None
            )
            table.add(ended, embeddings=_points(map(digest, ended)))
        for name in (self._log, self._texts):
            if _find(client, name) is not None:
                client.delete_collection(name)
        return Update()

    def was_dropped(self, client: "ClientAPI", generation: str) -> bool:
        table = _find(client, self._purged)
        return table is not None and bool(table.get([generation], include=[])["ids"])

    def _find_log(self, client: "ClientAPI") -> "Collection | None":
        log = _find(client, self._log)
        self._kept = log if self._keep_open else None
        return log

    def _read(
        self,
        client: "ClientAPI",
        log: "Collection",
        cursor: Cursor,
        known: Container[str] | None,
        live: bool,
    ) -> Update:
        embedder = self._embedder(log)
        # One request tells whether there is more, and whether an older copy was restored.
        ids = _ids(log, max(cursor.records - 1, 0))
        whole = str(log.id) != cursor.generation
        if whole or (cursor.records and next(ids, None) != cursor.last):
            whole, cursor, known = True, Cursor(str(log.id)), None if known is None else ()
            ids = _ids(log, 0)
        skipped = () if live else islice(_ids(log, cursor.counted), cursor.records - cursor.counted)
        wanted = [id for id in skipped if id.endswith(_EVIDENCE_ONLY)]
        records, last = cursor.records, cursor.last
        behind = live and cursor.counted < cursor.records
        for last in ids:
            records += 1
            if live and last.endswith(_EVIDENCE_ONLY):
                behind = True
            else:
                wanted.append(last)
        batches = list(self._batches(log, wanted))
        used = {text for batch in batches for rule in batch.revisions for text in rule.embedded}
        texts = [] if known is None else sorted(text for text in used if text not in known)
        cursor = Cursor(cursor.generation, records, last, cursor.counted if behind else records)
        return Update(
            cursor, whole, embedder, batches, self._vectors(client, texts) if texts else {}
        )

    def _batches(self, log: "Collection", ids: Sequence[str]) -> Iterator[Batch]:
        for page in _pages(ids):
            found: Any = log.get(list(page), include=["metadatas"])
            rows = dict(zip(found["ids"], found["metadatas"], strict=True))
            for row in (rows.get(id) or {} for id in page):
                batch = decode(str(row.get("batch")), self.location, row.get("at", ""))
                if batch is None:
                    raise self._damaged("a record cannot be read")
                yield batch

    def _embedder(self, log: "Collection") -> str:
        header = log.metadata or {}
        check_format(header.get("format"), self.location)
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

    def _damaged(self, how: str) -> StorageError:
        return StorageError(f"The memory {self.location} is damaged: {how}. Restore a copy.")


def _find(client: "ClientAPI", name: str) -> "Collection | None":
    from chromadb.errors import NotFoundError

    try:
        return client.get_collection(name, embedding_function=None)
    except NotFoundError:
        return None


def _id_of(batch: Batch, text: str) -> str:
    return digest(text) + ("" if replace(batch, evidence=()) else _EVIDENCE_ONLY)


def _ids(log: "Collection", start: int) -> Iterator[str]:
    """Chroma returns rows in the order in which they were added."""
    while True:
        yield from (page := log.get(offset=start, limit=_PAGE, include=[])["ids"])
        if len(page) < _PAGE:
            return
        start += _PAGE


def _pages(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    return (texts[start : start + _PAGE] for start in range(0, len(texts), _PAGE))


def _points(digests: Iterable[str]) -> Vector:
    """Chroma wants a vector for each row, and equal ones would degrade its index."""
    return np.array([[int(each[:6], 16) / 16**6] for each in digests], dtype=np.float32)
