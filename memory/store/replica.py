"""This process's copy of a memory, and how it is kept in step with the stored one."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

from mpr.errors import InputError, StorageError
from mpr.forks import renew_after_fork
from mpr.memory.recall.embedding import Vector
from mpr.memory.store.chroma import Tables
from mpr.memory.store.place import Cursor, Place, Update, Work
from mpr.memory.store.snapshot import Batch, Snapshot
from mpr.memory.store.spool import Note, Spool


@dataclass(frozen=True)
class _State:
    snapshot: Snapshot
    cursor: Cursor = field(default_factory=Cursor)
    texts: frozenset[str] = frozenset()
    """Those whose vectors the snapshot has."""
    noted: frozenset[Path] = frozenset()
    """The files of the spool that the snapshot has."""
    restarts: int = 0
    """How often the copy was replaced whole. A read that began before then no longer fits."""


class Replica:
    """No lock is held while the place is read or written, so nobody queues behind a request."""

    def __init__(
        self, place: Place, tables: Tables, empty: Snapshot, spool: Spool, frozen: bool
    ) -> None:
        self.place = place
        self.name = tables.location
        self.spool = spool
        self._tables = tables
        self._empty = empty
        self._frozen = frozen
        self._state = _State(empty)
        self._read_at: float | None = None
        self._existed = False
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        self._merging = threading.Lock()

    @property
    def snapshot(self) -> Snapshot:
        return self._state.snapshot

    @property
    def generation(self) -> str | None:
        return self._state.cursor.generation

    @property
    def never_existed(self) -> bool:
        return not self._existed

    def read_since(self, moment: float) -> bool:
        """Whether the rules are known to be those of that moment, or of a later one."""
        return self._read_at is not None and self._read_at >= moment

    def confirm(self) -> bool:
        """Whether the place can tell, at next to no cost, that no rule has changed."""
        began = time.perf_counter()
        if unchanged := self.place.unchanged(self._state.cursor, rules_only=True):
            self._read_at = began
        return unchanged

    def follow(self, patient: bool) -> Snapshot:
        """Every change to a rule. Evidence stays unread, so a service does not grow with it."""
        if not self.confirm():
            self._pull(patient, live=True)
        return self.snapshot

    def refresh(self) -> Snapshot:
        """Everything that was acknowledged, notes too."""
        # The spool first: a note leaves it only once it is in Chroma.
        files = self.spool.files()
        notes = self._notes(files, self._state.noted)
        began, cursor = time.perf_counter(), self._state.cursor
        if cursor.counted == cursor.records and self.place.unchanged(cursor, rules_only=False):
            self._read_at = began
        else:
            self._pull(patient=True, live=False)
        if notes:
            with self._merging:
                state = self._state
                batch = _joined([n for n in notes if n.generation in (None, self.generation)])
                snapshot = state.snapshot.extended(batch, {}, state.snapshot.embedder)
                self._state = replace(state, snapshot=snapshot, noted=frozenset(files))
        return self.snapshot

    def write(self, batch: Batch, vectors: Mapping[str, Vector], live: bool = False) -> None:
        """Notes go in first, so that each version that a reader has seen is a start of the log.
        A `live` write leaves an outage's backlog to `fold`."""
        notes = self._due(self.spool.files()[: self.place.notes_a_write if live else None])
        batches = [_joined(notes), batch]

        def append(read: Work) -> Update:
            work = self._appending(batches, vectors, read)
            return self.place.write(work, batches, len(vectors), patient=True)

        if not self._merge(append, live):
            self._pull(patient=True, live=live)
        _remove(notes)

    def fold(self) -> None:
        """Move the spool into Chroma. Nothing is read back: live requests need no evidence."""
        files = iter(self.spool.files())
        while page := list(islice(files, self.place.notes_a_write)):
            # A write makes a folder, so first see that this one is still there.
            if self.generation is None or self.place.local:
                self.follow(patient=False)
            notes = self._due(page)
            if batch := _joined(notes):
                work = self._appending([batch], {}, None)
                try:
                    self.place.write(work, [batch], 0, patient=False)
                except StorageError:
                    # After a purge, the next try then drops these.
                    self._pull(patient=False, live=True)
                    raise
            _remove(notes)

    def log(self) -> list[Batch]:
        """Every write, oldest first, and then each note."""
        notes = self._notes(self.spool.files())
        work = partial(self._tables.read, cursor=Cursor(), known=None)
        update = self.place.read(work, patient=True)
        ours = (None, update.cursor.generation)
        return update.batches + [note.batch for note in notes if note.generation in ours]

    def purge(self) -> None:
        self.place.purge(self.generation)
        self.spool.clear()
        with self._merging:
            self._state = _State(self._empty, restarts=self._state.restarts + 1)

    def missing(self) -> InputError:
        namespace = self._tables.namespace
        what = "" if namespace == "default" else f" with the namespace {namespace!r}"
        return InputError(
            f"There is no memory at {self.name}{what}. Check --memory and --namespace, or make "
            "one with `mpr train`, `mpr rules add` or `mpr rules import`."
        )

    def _appending(
        self, batches: list[Batch], vectors: Mapping[str, Vector], then: Work | None
    ) -> Work:
        return partial(
            self._tables.append,
            batches=batches,
            vectors=vectors,
            embedder=self.snapshot.embedder,
            generation=self.generation,
            then=then,
        )

    def _pull(self, patient: bool, live: bool) -> None:
        while not self._merge(partial(self.place.read, patient=patient), live):
            pass

    def _merge(self, fetch: Callable[[Work], Update], live: bool) -> bool:
        """False if another thread started the copy afresh meanwhile."""
        began, before = time.perf_counter(), self._state
        live = live and not self._frozen  # A frozen memory is read once, so that read takes all.
        read = partial(self._tables.read, cursor=before.cursor, known=before.texts, live=live)
        update = fetch(read)
        self._refuse_loss(before, update)
        with self._merging:
            state = self._state
            if state.restarts != before.restarts:
                return False
            if update.whole and (update.cursor.generation or state.cursor.generation):
                state = _State(self._empty, restarts=state.restarts + 1)
            embedder = update.embedder or state.snapshot.embedder
            snapshot = state.snapshot.extended(Batch.of(update.batches), update.vectors, embedder)
            self._state = replace(
                state,
                snapshot=snapshot,
                cursor=update.cursor.joined(state.cursor),
                texts=state.texts.union(update.vectors) if update.vectors else state.texts,
            )
            self._read_at = max(began, self._read_at or began)
            self._existed |= update.cursor.generation is not None
        return True

    def _refuse_loss(self, before: _State, update: Update) -> None:
        """Taking a lost memory for an empty one would turn every constraint off."""
        old = before.cursor.generation
        if old is None or not update.whole or any(batch.revisions for batch in update.batches):
            return
        gone = update.cursor.generation is None or before.snapshot.rules
        if gone and not self.place.purged(old):
            raise StorageError(
                f"The memory {self.name} has vanished or come back empty, and was not purged. "
                "Restore it, or restart this process to go on without its rules."
            )

    def _notes(self, files: Sequence[Path], skip: frozenset[Path] = frozenset()) -> list[Note]:
        try:
            return list(self.spool.notes(files, skip))
        except OSError as error:
            raise StorageError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def _due(self, files: Sequence[Path]) -> list[Note]:
        """The notes to store now. Those about purged rules are deleted; a lost memory's wait."""
        notes = self._notes(files)
        others = {note.generation for note in notes} - {self.generation}
        purged = {each for each in others if each and self.place.purged(each)}
        _remove([note for note in notes if note.generation in purged])
        return [note for note in notes if self.generation and note.generation not in purged]


def _joined(notes: Sequence[Note]) -> Batch:
    return Batch.of([note.batch for note in notes])


def _remove(notes: Sequence[Note]) -> None:
    for note in notes:
        note.path.unlink(missing_ok=True)
