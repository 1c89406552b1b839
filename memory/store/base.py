"""Reading and writing a memory, wherever it is kept."""

import math
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from langchain_core.embeddings import Embeddings
from platformdirs import user_state_path

from mpr.errors import InputError, StorageError
from mpr.forks import renew_after_fork
from mpr.memory.recall.embedding import Encoder, Vector, default_embeddings
from mpr.memory.store.chroma import Tables
from mpr.memory.store.folder import Folder
from mpr.memory.store.follower import MAX_STALE, Follower
from mpr.memory.store.replica import Replica
from mpr.memory.store.server import Server
from mpr.memory.store.snapshot import Batch, Snapshot, now
from mpr.memory.store.spool import Folding, Spool
from mpr.memory.store.worker import finish
from mpr.rule import Evidence, Plan, StoredRule, key_of


class Store:
    """The half of `RuleMemory` that knows records and nothing of what people do with rules."""

    def __init__(
        self,
        location: str | Path | None = None,
        *,
        namespace: str = "default",
        embeddings: Embeddings | None = None,
        frozen: bool = False,
        max_stale: float = MAX_STALE,
        spool: str | Path | None = None,
    ) -> None:
        if not isinstance(max_stale, int | float) or not max_stale >= 0:
            raise InputError(f"max_stale is {max_stale!r}. Give a number of seconds, 0 or more.")
        if location is None and frozen:
            raise InputError("A frozen memory needs a location. Give its folder or URL.")
        self.location = location
        self.namespace = namespace
        self.frozen = frozen
        self._name = "in this process" if location is None else str(location)
        self._chose_embedder = embeddings is not None
        self._encoder = Encoder(default_embeddings() if embeddings is None else embeddings)
        self._empty = Snapshot(self._encoder, self._name)
        # What stands in for the stored memory, where there is none or it is frozen.
        self._held = self._empty if location is None else None
        self._writes: list[Batch] = []
        self._serving = False
        self._replica = None if location is None else self._open(location, spool)
        if replica := self._replica:
            self._follower = Follower(replica, max_stale)
            self._folding = Folding(replica.fold, replica.place.fold_delay, replica.place.grace)
            # The threads do not refer to this object, so dropping it is what ends them.
            for worker in (self._follower, self._folding):
                weakref.finalize(self, worker.stop)
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def snapshot(self) -> Snapshot:
        """The memory as it is now: the same object as last time if nothing has changed.

        It waits for a lock, or for a server to come back. Live requests use `current`.
        """
        return self._checked(self._read())

    def current(self, within: float = 0) -> Snapshot:
        """The rules as they are now, or were at most `within` seconds ago. Evidence may lag.

        While the memory cannot be read, this gives the last rules read until they are `max_stale`
        seconds old, and then raises StorageError.
        """
        return self._checked(self._held or self._live(self._follower.get(within)))

    async def acurrent(self, within: float = 0) -> Snapshot:
        """As `current`, blocking neither the event loop nor a thread of its executor."""
        return self._checked(self._held or self._live(await self._follower.aget(within)))

    def last(self) -> Snapshot | None:
        """The last snapshot read, however old, with no I/O. None before the first."""
        if self._held or not self._replica:
            return self._held
        return self._replica.snapshot if self._replica.read_since(-math.inf) else None

    @property
    def reachable(self) -> bool:
        """False while live reads fail or hang, when `write` would wait. It costs no I/O."""
        return self._replica is None or self._follower.reachable

    def require(self) -> None:
        """Refuse a memory or namespace that nothing was ever written to."""
        self._read()
        if self._replica and self._replica.generation is None:
            raise self._replica.missing()

    def write(
        self,
        revisions: Sequence[StoredRule] = (),
        evidence: Sequence[tuple[str, Evidence]] = (),
        plans: Sequence[Plan] = (),
    ) -> None:
        """Append revisions, (rule id, evidence) pairs and plans: all or none, and once."""
        self._append(Batch(revisions, evidence, plans=plans))

    def note(
        self, evidence: Sequence[tuple[str, Evidence]], spool: str | Path | None = None
    ) -> None:
        """Keep evidence without waiting for Chroma. It outlives this process once this returns.

        For a server it waits in a local folder: `spool`, or else the one that the memory was given.
        """
        self._refuse_if_frozen()
        if not evidence:
            return None
        if not (replica := self._replica):
            return self.write(evidence=evidence)
        try:
            if isinstance(replica.place, Server):
                if spool is not None:
                    replica.spool = _spool_for(replica.place, self.namespace, spool)
                replica.spool.path.parent.mkdir(parents=True, exist_ok=True)
            replica.spool.add(Batch(evidence=evidence), replica.generation)
        except OSError as error:
            gone = isinstance(replica.place, Folder) and replica.generation
            if gone and replica.place.purged(gone):
                return None
            raise StorageError(
                f"Cannot keep evidence for the memory {self._name}: {error.strerror} "
                f"({error.filename}). Check that the folder is there and may be written to."
            ) from error
        return self._folding.schedule()

    def purge(self) -> None:
        """Delete this namespace with its history and evidence. There is no way back."""
        self._refuse_if_frozen()
        with self._lock:
            if self._replica:
                self._replica.purge()
            else:
                self._held, self._writes = self._empty, []

    def close(self) -> None:
        """Store what was noted, end our threads and free the sockets. Later use opens them anew."""
        if self._replica:
            finish(self._follower, self._folding)
            self._replica.place.close()

    def similarity(self, a: str, b: str) -> float:
        """The cosine between two texts."""
        return float(self._encoder.text(a) @ self._encoder.text(b))

    def _open(self, location: str | Path, spool: str | Path | None) -> Replica:
        if isinstance(location, str) and "://" in location:
            tables = Tables(self.namespace, self._name, keep_open=True)
            server = Server(location, tables)
            notes = _spool_for(server, self.namespace, spool)
            return Replica(server, tables, self._empty, notes, self.frozen)
        if not str(location).strip():
            raise InputError("The memory's location is empty. Give a folder or a URL.")
        tables = Tables(self.namespace, self._name)
        folder = Folder(Path(location), tables, self.frozen)
        return Replica(folder, tables, self._empty, Spool(folder.home / ".spool"), self.frozen)

    def _read(self, live: bool = False) -> Snapshot:
        with self._lock:
            if self._held or not self._replica:
                return self._held or self._empty
            replica = self._replica
            return self._freeze(replica.follow(patient=True) if live else replica.refresh())

    def _live(self, snapshot: Snapshot) -> Snapshot:
        if not self._serving and not self.frozen:
            self._serving = True
            self._folding.schedule()  # A process that was killed may have left notes.
        return self._freeze(snapshot)

    def _freeze(self, snapshot: Snapshot) -> Snapshot:
        if self.frozen and self._replica:
            if self._replica.generation is None:
                raise self._replica.missing()
            self._held = snapshot
            self._follower.stop()
        return snapshot

    def _checked(self, snapshot: Snapshot) -> Snapshot:
        if self._chose_embedder:
            snapshot.check_embedder()
        return snapshot

    def _log(self) -> list[Batch]:
        self.require()
        return self._replica.log() if self._replica else list(self._writes)

    def _append(self, batch: Batch, live: bool = False) -> Snapshot:
        self._refuse_if_frozen()
        with self._lock:
            current, replica = self._read(live), self._replica
            batch = replace(current.unseen(batch), at=now())
            if not batch and (replica is None or replica.generation is not None):
                return current
            vectors = self._vectors(current, batch)
            if replica:
                replica.write(batch, vectors, live)
                return replica.snapshot
            self._writes.append(batch)
            self._held = current.extended(batch, vectors, current.embedder)
            return self._held

    def _vectors(self, current: Snapshot, batch: Batch) -> dict[str, Vector]:
        """A vector for each text of a batch. Only new texts need the embedder."""
        known = current.vectors
        texts = dict.fromkeys(text for rule in batch.revisions for text in rule.embedded)
        vectors = {text: known[text] for text in texts if text in known}
        if new := [text for text in texts if text not in known]:
            current.check_embedder()
            vectors.update(zip(new, self._encoder.texts(new), strict=True))
            current.check_embedder(vectors[new[0]])
        return vectors

    def _refuse_if_frozen(self) -> None:
        if self.frozen:
            raise InputError(f"The memory {self._name} is frozen. Open it without frozen=True.")


@dataclass(frozen=True)
class Live:
    """A store's `snapshot` and `write`, for learning inside a service. They are as patient, but
    leave evidence unread, as `current` does."""

    store: Store

    def snapshot(self) -> Snapshot:
        return self.store._checked(self.store._read(live=True))

    def write(
        self,
        revisions: Sequence[StoredRule] = (),
        evidence: Sequence[tuple[str, Evidence]] = (),
        plans: Sequence[Plan] = (),
    ) -> None:
        self.store._append(Batch(revisions, evidence, plans=plans), live=True)


def _spool_for(server: Server, namespace: str, parent: str | Path | None) -> Spool:
    home = user_state_path("mpr") if parent is None else Path(parent).expanduser().absolute()
    return Spool(home / f".spool-{key_of(f'{server.url} {namespace}')}")
