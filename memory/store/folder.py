"""A memory in a folder that several processes may share."""

import json
import shutil
import struct
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from mpr.errors import InputError, MprError, StorageError
from mpr.memory.store.chroma import FORMAT, Update, Work, check_format, client_settings, key_of
from mpr.memory.store.undo import (
    DATABASE,
    INDEX_FOLDERS,
    Undo,
    copy_store,
    may_save_index,
    remove_store,
    store_files,
)
from mpr.text import one_line

LOCK_SECONDS = 120

_MARKER = "mpr-memory.json"
_HEADER = struct.Struct("<iQQQQ")
_SPARE_BYTES = 8_000_000
# A first opening from several threads at once can raise.
_opening = threading.Lock()


class Folder:
    """A Chroma folder loses vectors if two processes hold it open, so each opening is brief and
    locked. A stamp that changes before each write tells readers when to look again.

    Each namespace has a database of its own, so that a purge can delete whole files.
    """

    def __init__(self, path: Path, namespace: str, frozen: bool) -> None:
        self._root = path.expanduser().resolve()
        self._home = self._root
        if namespace != "default":
            self._home = self._root / "namespaces" / key_of(namespace)
        self._frozen = frozen
        self._seen: bytes | None = None

    def read(self, work: Work) -> Update | None:
        """The result of `work`, or None if nothing was written since the last call."""
        with self._faults("read"):
            if self._stamp() == self._seen:
                return None
            if not self._is_memory():
                self._seen = None
                return Update()
            if self._frozen:
                return self._read_copy(work)
            with self._locked():
                self._undo().roll_back()
                update = _open(self._home, work) if (self._home / DATABASE).exists() else Update()
                self._seen = self._stamp()
                return update

    def write(self, work: Work, size: int, rows: int) -> Update:
        with self._faults("write to"):
            self._is_memory()
            self._root.mkdir(parents=True, exist_ok=True)
            with self._locked():
                self._undo().roll_back()
                if guarded := may_save_index(self._home, rows):
                    size += sum(file.stat().st_size for file in store_files(self._home))
                # Chroma's index files are not written atomically: never start without room.
                if shutil.disk_usage(self._root).free < _SPARE_BYTES + size:
                    raise OSError("the disk is full")
                if not self._is_memory():
                    _replace(self._root / _MARKER, json.dumps({"format": FORMAT}) + "\n")
                self._home.mkdir(parents=True, exist_ok=True)
                _replace(self._home / "stamp", uuid.uuid4().hex)
                with self._undo().guarding() if guarded else nullcontext():
                    update = _open(self._home, work)
                self._seen = self._stamp()
                return update

    def purge(self) -> None:
        with self._faults("purge"):
            if not self._is_memory():
                return
            with self._locked():
                (self._home / "stamp").unlink(missing_ok=True)
                remove_store(self._home)
                self._undo().discard()
                if self._home != self._root and self._home.exists():
                    shutil.rmtree(self._home)
                self._seen = None

    def _stamp(self) -> bytes:
        try:
            return (self._home / "stamp").read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return b""

    def _undo(self) -> Undo:
        return Undo(self._home, self._stamp())

    def _is_memory(self) -> bool:
        """False where a memory could be made. Anything else that is there is refused."""
        try:
            names = [file.name for file in self._root.iterdir() if not file.name.startswith(".")]
        except FileNotFoundError:
            return False
        except NotADirectoryError:
            raise InputError(
                f"{self._root} is not a folder, so it cannot be a memory. Give --memory a folder; "
                "a pack is loaded into one with `mpr rules import`."
            ) from None
        if not names:
            return False
        if _MARKER not in names:
            raise InputError(
                f"{self._root} holds other files and is not a rule memory. "
                "Give --memory a memory's folder, or a new or empty one."
            )
        try:
            found = json.loads((self._root / _MARKER).read_bytes())["format"]
        except (ValueError, KeyError, TypeError):
            found = None
        check_format(found, str(self._root))
        return True

    def _read_copy(self, work: Work) -> Update:
        """Chroma writes even when it only reads."""
        with tempfile.TemporaryDirectory(prefix="mpr-frozen-") as scratch:
            with self._held_still():
                source = self._undo().whole()
                if not (source / DATABASE).exists():
                    return Update()
                copy_store(source, Path(scratch))
            return _open(Path(scratch), work)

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


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(".draft")
    draft.write_text(text)
    draft.replace(path)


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
