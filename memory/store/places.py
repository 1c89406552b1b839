"""Where Chroma runs: embedded, on a folder that processes share, or as a server."""

import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from multiprocessing import connection, spawn
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
from filelock import FileLock, Timeout
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_exponential

from mpr.errors import InputError, MprError, StorageError
from mpr.files import write_whole
from mpr.forks import renew_after_fork
from mpr.memory.store import legacy
from mpr.memory.store.chroma import Client, Namespace
from mpr.memory.store.snapshot import FORMAT, check_format
from mpr.rule import key_of
from mpr.text import one_line

T = TypeVar("T")
Work = Callable[[Client], T]

LOCK_SECONDS = 120
REQUEST_SECONDS = 30.0
RETRY_SECONDS = 30.0
# A server that has never answered is more likely mistyped than restarting.
FIRST_RETRY_SECONDS = 4.0
TOKEN_VARIABLE = "MPR_CHROMA_TOKEN"

_MARKER = "mpr-memory.json"
_DATABASE = "chroma.sqlite3"
_INDEXES = "????????-????-????-????-????????????"
_INDEX_HEADER = struct.Struct("<iQQQQ")
_SPARE_BYTES, _ROW_BYTES = 8_000_000, 32_000
_PURGES_KEPT = 10_000


class Folder:
    """Chroma loses vectors if two processes hold a folder open, so each opening is brief and
    locked. Each namespace has a Chroma of its own, so that a purge can delete whole files.

    Chroma saves an index as several files, in place, and if it is killed between them it never
    opens again. So a write first copies the files to `.undo`, and is done once that is gone.
    """

    def __init__(self, path: Path, name: str, frozen: bool) -> None:
        self.root = self.home = path.expanduser().resolve()
        if name != "default":
            self.home = self.root / "namespaces" / key_of(name)
        self._frozen = frozen

    @property
    def read_only(self) -> bool:
        return self._frozen or (self.root.exists() and not os.access(self.root, os.W_OK))

    def stamp(self) -> bytes | None:
        """It changes with each write. None if it cannot be read."""
        try:
            return (self.home / "stamp").read_bytes()
        except FileNotFoundError:
            return b""
        except OSError:
            return None

    def read(self, work: Work[T]) -> tuple[T | None, bytes | None]:
        """The result, unless the namespace does not exist, and the stamp that goes with it."""
        with self._faults("read"):
            if not self._marker():
                return None, None
            return _helper.do(partial(self._read_copy if self.read_only else self._read, work))

    def write(self, work: Work[T], rows: int) -> tuple[T, bytes | None]:
        with self._faults("write to"):
            return _helper.do(partial(self._write, work, rows))

    def purge(self, namespace: Namespace, generations: Sequence[str]) -> list[str]:
        with self._faults("purge"):
            return (
                _helper.do(partial(self._purge, namespace, generations)) if self._marker() else []
            )

    def purged(self, namespace: Namespace, generation: str) -> bool:
        with self._faults("read"):
            return generation in self._marker().get("purged", ())

    def holds_a_memory(self) -> bool:
        with self._faults("read"):
            return bool(self._marker())

    def patiently(self, attempt: Callable[[], T]) -> T:
        return attempt()

    def silence(self) -> float:
        return 0

    def close(self) -> None:
        """Nothing is kept open."""

    def _read(self, work: Work[T]) -> tuple[T | None, bytes | None]:
        with self._faults("read"), self._locked():
            return _open(self.home, work) if _exists(self.home) else None, self.stamp()

    def _read_copy(self, work: Work[T]) -> tuple[T | None, bytes | None]:
        """Chroma writes even when it only reads."""
        with self._faults("read"), tempfile.TemporaryDirectory(prefix="mpr-frozen-") as scratch:
            with self._held_still():
                stamp = self.stamp()
                _copy(self._undo() or self.home, copy := Path(scratch))
            return _open(copy, work) if _exists(copy) else None, stamp

    def _write(self, work: Work[T], rows: int) -> tuple[T, bytes | None]:
        with self._faults("write to"):
            if not self._marker():
                self.root.mkdir(parents=True, exist_ok=True)
            with self._locked():
                size = sum(file.stat().st_size for file in _files(self.home))
                if shutil.disk_usage(self.root).free < _SPARE_BYTES + size + _ROW_BYTES * rows:
                    raise OSError("the disk is full")
                if (marker := self._marker()).get("format") != FORMAT:
                    self._set_marker(marker | {"format": FORMAT})
                (draft := self.home / ".undo-draft").mkdir(parents=True)
                _copy(self.home, draft, durably=True)
                draft.rename(self.home / ".undo")
                result = _open(self.home, work)
                write_whole(self.home / "stamp", stamp := uuid.uuid4().hex.encode())
                self._discard_undo()
                return result, stamp

    def _purge(self, namespace: Namespace, generations: Sequence[str]) -> list[str]:
        with self._faults("purge"), self._locked():
            ended = set(generations)
            # A damaged memory must be purged all the same.
            with suppress(MprError), self._faults("read"):
                ended.update(_open(self.home, namespace.generations) if _exists(self.home) else ())
            marker = self._marker()
            purged = [*marker.get("purged", ()), *ended][-_PURGES_KEPT:]
            self._set_marker(marker | {"purged": purged})
            (self.home / "stamp").unlink(missing_ok=True)
            _remove(self.home)
            if self.home != self.root and self.home.exists():
                shutil.rmtree(self.home)
            return sorted(ended)

    def _undo(self) -> Path | None:
        """The files as they were before a write that did not finish."""
        copies = self.home / ".undo", legacy.undo_copy(self.home, self.stamp() or b"")
        return next((copy for copy in copies if copy.exists()), None)

    def _discard_undo(self) -> None:
        if copy := self._undo():
            copy.rename(self.home / f".undo-{uuid.uuid4().hex}-done")
        for copy in self.home.glob(".undo-*"):
            shutil.rmtree(copy)

    def _set_marker(self, marker: dict[str, Any]) -> None:
        write_whole(self.root / _MARKER, json.dumps(marker).encode() + b"\n", durably=True)

    def _marker(self) -> dict[str, Any]:
        """Empty where a memory could be made. Anything else that is there is refused."""
        try:
            names = {file.name for file in self.root.iterdir() if not file.name.startswith(".")}
        except FileNotFoundError:
            return {}
        except NotADirectoryError:
            raise InputError(
                f"{self.root} is not a folder, so it cannot be a memory. Give --memory a folder; "
                "a pack is loaded into one with `mpr rules import`."
            ) from None
        if not names - {"lost+found"}:
            return {}
        if _MARKER not in names:
            raise InputError(
                f"{self.root} holds other files and is not a rule memory. "
                "Give --memory a memory's folder, or a new or empty one."
            )
        try:
            marker = dict(json.loads((self.root / _MARKER).read_bytes()))
        except (ValueError, TypeError):
            marker = {}
        check_format(marker.get("format"), str(self.root))
        return marker

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """It first takes back an unfinished write. If that is killed too, the next does it."""
        try:
            with FileLock(self.root / ".lock").acquire(LOCK_SECONDS, poll_interval=0.01):
                if copy := self._undo():
                    _remove(self.home)
                    _copy(copy, self.home, durably=True)
                self._discard_undo()
                yield
        except Timeout:
            raise StorageError(
                f"Another process has held the memory {self.root} for {LOCK_SECONDS} s. "
                "Let it finish or stop it, then repeat the command."
            ) from None

    @contextmanager
    def _held_still(self) -> Iterator[None]:
        """Keep writers out without creating or touching the lock file."""
        lock = self.root / ".lock"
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
                f"Cannot {verb} the memory {self.root}: {one_line(str(error), 200)}. Check the "
                "free space and the folder's permissions, then repeat the command."
            ) from error


def _open(path: Path, work: Work[T]) -> T:
    import chromadb

    # A first opening from several threads at once can raise.
    with _helper.opening:
        api: Any = chromadb.PersistentClient(path, _settings("rust.RustBindingsAPI").model_copy())
    try:
        with api:
            return work(Client(api))
    finally:
        for header in path.glob(_INDEXES + "/header.bin"):
            _scrub(header)


def _scrub(header: Path) -> None:
    """Chroma fills an index's unused room with stray process memory, which may hold a key or
    another namespace's text. Zero it. The lengths serve only cosine indexes, and we have none.
    """
    data = header.read_bytes()
    if len(data) < _INDEX_HEADER.size:
        return
    version, _, _, count, size = _INDEX_HEADER.unpack_from(data)
    for name, used in (("data_level0.bin", count * size), ("length.bin", 0)):
        if version == 1 and (path := header.with_name(name)).exists():
            with path.open("r+b") as file:
                file.seek(used)
                if (spare := file.read()).strip(b"\0"):
                    file.seek(used)
                    file.write(bytes(len(spare)))


def _exists(home: Path) -> bool:
    return (home / _DATABASE).exists()


def _files(home: Path) -> list[Path]:
    return [*sorted(home.glob(_DATABASE + "*")), *home.glob(_INDEXES + "/*")]


def _copy(source: Path, target: Path, durably: bool = False) -> None:
    for file in _files(source):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
        if durably:
            with copy.open("r+b") as written:
                os.fsync(written.fileno())


def _remove(home: Path) -> None:
    for file in sorted(home.glob(_DATABASE + "*")):
        file.unlink()
    for index in home.glob(_INDEXES):
        shutil.rmtree(index)


class _Helper:
    """Chroma's embedded engine hangs in a process that was forked after its parent had used it.
    Such a process hands its work on folders to a fresh interpreter, which ends when it does."""

    def __init__(self) -> None:
        self.after_fork()
        self._needed = False
        renew_after_fork(self)

    def after_fork(self) -> None:
        self._needed = "chromadb_rust_bindings" in sys.modules
        self.opening, self._lock = threading.Lock(), threading.Lock()
        self._pipe: Any = None

    def do(self, job: Callable[[], T]) -> T:
        """The job, its result and its errors must pickle."""
        if not self._needed:
            return job()
        result: T
        with self._lock:
            # Kept only after a whole exchange, so that no call gets another's answer.
            pipe, self._pipe = self._pipe, None
            # With no job under way, there is something to read only if the other end has died.
            if pipe is None or pipe.poll():
                pipe = self._start()
            pipe.send(job)
            result, error = pipe.recv()
            self._pipe = pipe
        if error is not None:
            raise error
        return result

    def _start(self) -> Any:
        ours, theirs = connection.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [spawn.get_executable(), "-P", "-c", f"import {__name__} as m; m.serve()"],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,
            )
        return ours


_helper = _Helper()


def serve() -> None:
    """The helper process."""
    pipe = connection.Connection(os.dup(0))
    with suppress(EOFError, ConnectionError):
        while True:
            job = pipe.recv()
            try:
                answer: tuple[object, Exception | None] = job(), None
            except Exception as error:
                answer = None, error
            pipe.send(answer)


class _PassingError(StorageError):
    """A fault that may be over soon, such as a restart."""


class Server:
    """Every piece of work can be repeated, so a passing fault is met by doing it again."""

    read_only = False

    def __init__(self, url: str) -> None:
        self.url = _checked(url)
        self._disconnect: Callable[[], object] = lambda: None
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        """The parent's sockets are left to the parent."""
        self._client: Client | None = None
        self._connecting = threading.Lock()
        self._watch = _Watch(self.url)

    def stamp(self) -> None:
        """Only a request can tell whether anything has changed."""

    def read(self, work: Work[T]) -> tuple[T, None]:
        return self._do(work), None

    def write(self, work: Work[T], rows: int) -> tuple[T, None]:
        return self._do(work), None

    def purge(self, namespace: Namespace, generations: Sequence[str]) -> list[str]:
        return self._do(partial(namespace.drop, generations=generations))

    def purged(self, namespace: Namespace, generation: str) -> bool:
        return self._do(partial(namespace.was_dropped, generation=generation))

    def holds_a_memory(self) -> bool:
        found = self._do(lambda client: client.api.list_collections())
        return any(each.name.startswith(("mpr.", "mpr-")) for each in found)

    def patiently(self, attempt: Callable[[], T]) -> T:
        return Retrying(
            retry=retry_if_exception_type(_PassingError),
            stop=stop_after_delay(RETRY_SECONDS if self._client else FIRST_RETRY_SECONDS),
            wait=wait_exponential(multiplier=0.1, max=1),
            reraise=True,
        )(attempt)

    def silence(self) -> float:
        """For how many seconds the server has answered nothing, though it was asked."""
        asked = list(self._watch.asked.values())
        return time.monotonic() - max(min(asked), self._watch.answered) if asked else 0

    def close(self) -> None:
        self._client = None
        self._disconnect()

    def _do(self, work: Work[T]) -> T:
        from chromadb.errors import InvalidArgumentError, NotFoundError

        try:
            client = self._client or self._connect()
            with suppress(NotFoundError):
                return work(client)
            client.found.clear()  # A collection has been deleted, and perhaps made anew.
            return work(client)
        except MprError:
            raise
        except Exception as error:
            cause = str(error).replace(_token(), "***") if _token() else str(error)
            kind = StorageError if isinstance(error, InvalidArgumentError) else _PassingError
            # Not chained: the server's own words may hold the token.
            raise kind(
                f"Cannot use the Chroma server {self.url}: "
                f"{one_line(cause, 200) or type(error).__name__}. "
                "Check the address and that `chroma run` is up, then repeat the command."
            ) from None
        finally:
            self._watch.asked.pop(threading.get_ident(), None)

    def _connect(self) -> Client:
        import chromadb

        token = _token()
        headers = {"Authorization": f"Bearer {token}", "X-Chroma-Token": token} if token else {}
        hooks: Any = {"request": [self._watch.request], "response": [self._watch.response]}
        # Chroma's client has no time-out and makes requests as it is built, so knock first.
        with httpx.Client(headers=headers, timeout=REQUEST_SECONDS, event_hooks=hooks) as door:
            answer = door.get(f"{self.url}/api/v2/auth/identity")
        if answer.status_code == 404:
            raise InputError(f"{self.url} is not a Chroma server. Check --memory.")
        answer.raise_for_status()
        with self._connecting:
            if self._client is None:
                parts = urlsplit(self.url)
                secure = parts.scheme == "https"
                port = parts.port or (443 if secure else 80)
                settings = _settings("fastapi.FastAPI").model_copy()
                api: Any = chromadb.HttpClient(self.url, port, secure, headers, settings)
                # Chroma has no public way to set a time-out, or to close its sockets.
                api._server._session.timeout = REQUEST_SECONDS
                api._server._session.event_hooks = hooks
                disconnect = weakref.finalize(self, _free, api)
                disconnect.atexit = False  # The last counts are still to be shared.
                self._client, self._disconnect = Client(api), disconnect
            return self._client


class _Watch:
    """Sees each request. Chroma's client holds it, so it must not hold the `Server`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.asked: dict[int, float] = {}
        self.answered = 0.0

    def request(self, request: httpx.Request) -> None:
        self.asked[threading.get_ident()] = time.monotonic()

    def response(self, answer: httpx.Response) -> None:
        answer.read()  # A reply whose body hangs is no reply.
        self.asked.pop(threading.get_ident(), None)
        self.answered = time.monotonic()
        if answer.status_code in (401, 403):
            raise InputError(
                f"The Chroma server {self._url} refused access (HTTP {answer.status_code}). "
                f"Set {TOKEN_VARIABLE} to a token that it accepts."
            )


def _free(api: Any) -> None:
    """Chroma's own `close` leaves the sockets open, and one entry in its table of clients."""
    system, table = api._system, api._identifier_to_system
    api._server._session.close()
    api._admin_client._server._session.close()
    api.close()
    for key in [key for key, each in list(table.items()) if each is system]:
        del table[key]


@cache
def _settings(api: str) -> Any:
    """Spelled out, since Chroma would otherwise take them from a host's variables and .env.

    Making them takes as long as a write. A client changes the ones that it is given, so copy them.
    """
    from chromadb.config import Settings

    return Settings(
        chroma_api_impl=f"chromadb.api.{api}",
        anonymized_telemetry=False,
        chroma_server_host=None,
        chroma_server_http_port=None,
        chroma_client_auth_provider=None,
    )


def _token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"{TOKEN_VARIABLE} holds characters that no token has. Set it again.")
    return token


def _checked(url: str) -> str:
    """The messages leave the URL out, since it may hold a secret."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError(
            "The memory's URL is not valid. Give a Chroma server's, as the text http://HOST:PORT."
        )
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(
            f"The memory's URL must hold no password or query. Put the token in {TOKEN_VARIABLE}."
        )
    return parts.geturl().rstrip("/")
