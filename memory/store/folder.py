"""A memory in a folder that several processes may share."""

import json
import shutil
import struct
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mpr.errors import InputError, MprError, StorageError
from mpr.files import read_start, write_whole
from mpr.memory.store.chroma import Tables, client_settings
from mpr.memory.store.delegate import with_chroma
from mpr.memory.store.formats import check_format, format_for
from mpr.memory.store.place import Cursor, Update, Work
from mpr.memory.store.snapshot import Batch
from mpr.memory.store.undo import (
    DATABASE,
    INDEX_FOLDERS,
    Undo,
    copy_store,
    may_save_index,
    remove_store,
    store_files,
)
from mpr.rule import key_of
from mpr.text import one_line

LOCK_SECONDS = 120

_MARKER = "mpr-memory.json"
_HEADER = struct.Struct("<iQQQQ")
_SPARE_BYTES = 8_000_000
# Generous room on disk for one record with its indexes.
_REVISION_BYTES, _EVIDENCE_BYTES = 16_000, 1000
_PURGES_KEPT = 10_000
_ID = 32
_UNDER_WAY = b"?"
# A first opening from several threads at once can raise.
_opening = threading.Lock()


class Folder:
    """A Chroma folder loses vectors if two processes hold it open, so each opening is brief and
    locked. Each namespace has a database of its own, so that a purge can delete whole files.

    A stamp tells readers when to look again. It starts with the id of the last write that began,
    and ends with the id of the last that changed a rule. A `?` between the two says that such a
    write is under way. Format 1 writes one id, which serves as both.
    """

    local = True
    grace = 10.0
    fold_delay = 5.0
    notes_a_write = 2000

    def __init__(self, path: Path, tables: Tables, frozen: bool) -> None:
        self._root = self.home = path.expanduser().resolve()
        if tables.namespace != "default":
            self.home = self._root / "namespaces" / key_of(tables.namespace)
        self._stamp_file = self.home / "stamp"
        self._tables = tables
        self._frozen = frozen

    def unchanged(self, cursor: Cursor, rules_only: bool) -> bool:
        try:
            stamp, seen = self._stamp(), cursor.stamp
        except OSError:
            return False
        if stamp == seen or seen is None or not rules_only:
            return stamp == seen
        # A writer that was killed may have changed rules, and never said so.
        return stamp[-_ID:] == seen[-_ID:] and (_UNDER_WAY not in stamp or self._is_busy())

    def read(self, work: Work, patient: bool) -> Update:
        with self._faults("read"):
            if not self._marker():
                return Update(Cursor(stamp=b""))
            return with_chroma(partial(self._read_copy if self._frozen else self._read, work))

    def write(self, work: Work, batches: list[Batch], vectors: int, patient: bool) -> Update:
        with self._faults("write to"):
            return with_chroma(
                partial(self._write, work, Batch.of(batches), vectors + len(batches))
            )

    def purge(self, generation: str | None) -> None:
        with self._faults("purge"):
            if self._marker():
                with_chroma(partial(self._purge, generation))

    def purged(self, generation: str) -> bool:
        with self._faults("read"):
            return generation in self._marker().get("purged", ())

    def silence(self, thread: int) -> float:
        return 0

    def close(self) -> None:
        """Nothing is kept open."""

    def _read(self, work: Work) -> Update:
        with self._faults("read"), self._locked():
            self._undo().roll_back()
            return self._stamped(_open(self.home, work) if self._has_database() else Update())

    def _write(self, work: Work, batch: Batch, rows: int) -> Update:
        with self._faults("write to"):
            if not self._marker():
                self._root.mkdir(parents=True, exist_ok=True)
            with self._locked():
                self._undo().roll_back()
                guarded = may_save_index(self.home, rows)
                self._require_room(batch, guarded)
                marker, needed = self._marker(), format_for(batch.revisions)
                if marker.get("format", 0) < needed:
                    self._set_marker(marker | {"format": needed})
                self.home.mkdir(parents=True, exist_ok=True)
                old = self._stamp()
                quiet = old and _UNDER_WAY not in old and not batch.revisions and not batch.marks
                middle = b"" if quiet else _UNDER_WAY
                write_whole(self._stamp_file, uuid.uuid4().hex.encode() + middle + old[-_ID:])
                with self._undo().guarding() if guarded else nullcontext():
                    update = _open(self.home, work)
                return self._stamped(update)

    def _purge(self, generation: str | None) -> None:
        with self._faults("purge"), self._locked():
            ended = {generation}
            # A damaged memory must be purged all the same.
            with suppress(MprError), self._faults("read"):
                self._undo().roll_back()
                if self._has_database():
                    ended.add(_open(self.home, self._tables.generation).cursor.generation)
            marker = self._marker()
            purged = [*marker.get("purged", ()), *filter(None, ended)]
            self._set_marker(marker | {"purged": purged[-_PURGES_KEPT:]})
            self._stamp_file.unlink(missing_ok=True)
            remove_store(self.home)
            self._undo().discard()
            if self.home != self._root and self.home.exists():
                shutil.rmtree(self.home)

    def _require_room(self, batch: Batch, for_a_copy: bool) -> None:
        """Chroma's index files are not written atomically: never start without room."""
        size = _REVISION_BYTES * len(batch.revisions) + _EVIDENCE_BYTES * len(batch.evidence)
        if for_a_copy:
            size += sum(file.stat().st_size for file in store_files(self.home))
        if shutil.disk_usage(self._root).free < _SPARE_BYTES + size:
            raise OSError("the disk is full")

    def _has_database(self) -> bool:
        return (self.home / DATABASE).exists()

    def _stamp(self) -> bytes:
        try:
            return read_start(self._stamp_file, 4 * _ID)
        except (FileNotFoundError, NotADirectoryError):
            return b""

    def _stamped(self, update: Update) -> Update:
        """Under the lock no write is under way, so one that the stamp names is over."""
        if _UNDER_WAY in (stamp := self._stamp()):
            write_whole(self._stamp_file, stamp := stamp[:_ID])
        return replace(update, cursor=replace(update.cursor, stamp=stamp))

    def _undo(self) -> Undo:
        return Undo(self.home, self._stamp())

    def _set_marker(self, marker: dict[str, Any]) -> None:
        write_whole(self._root / _MARKER, json.dumps(marker).encode() + b"\n", durably=True)

    def _marker(self) -> dict[str, Any]:
        """Empty where a memory could be made. Anything else that is there is refused."""
        try:
            names = [file.name for file in self._root.iterdir() if not file.name.startswith(".")]
        except FileNotFoundError:
            return {}
        except NotADirectoryError:
            raise InputError(
                f"{self._root} is not a folder, so it cannot be a memory. Give --memory a folder; "
                "a pack is loaded into one with `mpr rules import`."
            ) from None
        if not names:
            return {}
        if _MARKER not in names:
            raise InputError(
                f"{self._root} holds other files and is not a rule memory. "
                "Give --memory a memory's folder, or a new or empty one."
            )
        try:
            marker = dict(json.loads((self._root / _MARKER).read_bytes()))
        except (ValueError, TypeError):
            marker = {}
        check_format(marker.get("format"), str(self._root))
        return marker

    def _read_copy(self, work: Work) -> Update:
        """Chroma writes even when it only reads."""
        with self._faults("read"), tempfile.TemporaryDirectory(prefix="mpr-frozen-") as scratch:
            with self._held_still():
                source = self._undo().whole()
                if not (source / DATABASE).exists():
                    return Update()
                copy_store(source, Path(scratch))
            return _open(Path(scratch), work)

    def _is_busy(self) -> bool:
        from filelock import FileLock, Timeout

        try:
            with FileLock(self._root / ".lock").acquire(blocking=False):
                return False
        except OSError as error:
            return isinstance(error, Timeout)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        try:
            with FileLock(self._root / ".lock").acquire(LOCK_SECONDS, poll_interval=0.01):
                yield
        except Timeout:
            raise StorageError(
                f"Another process has held the memory {self._root} for {LOCK_SECONDS} s. "
                "Let it finish or stop it, then repeat the command."
            ) from None

    @contextmanager
    def _held_still(self) -> Iterator[None]:
        """Keep writers out without creating or touching the lock file."""
        lock = self._root / ".lock"
        if sys.platform == "win32" or not lock.exists():
            yield
            return
        import fcntl

        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield

    @contextmanager
    def _faults(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (MprError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in Chroma's Rust core is not an Exception.
            raise StorageError(
                f"Cannot {verb} the memory {self._root}: {one_line(str(error), 200)}. Check the "
                "free space and the folder's permissions, then repeat the command."
            ) from error


def _open(path: Path, work: Work) -> Update:
    import chromadb

    with _opening:
        client: Any = chromadb.PersistentClient(path, client_settings("rust.RustBindingsAPI"))
    try:
        with client:
            return work(client)
    finally:
        for header in path.glob(INDEX_FOLDERS + "/header.bin"):
            _scrub(header)


def _scrub(header: Path) -> None:
    """Chroma fills an index's unused room with stray process memory, which may hold a key or
    another namespace's text. Zero it. The lengths serve only cosine indexes, and we have none.
    """
    data = header.read_bytes()
    if len(data) < _HEADER.size:
        return
    version, _, _, count, size = _HEADER.unpack_from(data)
    for name, used in (("data_level0.bin", count * size), ("length.bin", 0)):
        if version == 1 and (path := header.with_name(name)).exists():
            with path.open("r+b") as file:
                file.seek(used)
                if (spare := file.read()).strip(b"\0"):
                    file.seek(used)
                    file.write(bytes(len(spare)))
