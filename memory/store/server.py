"""A memory on a Chroma server, for machines that share one."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

from mpr.errors import InputError, MprError, StorageError
from mpr.forks import renew_after_fork
from mpr.memory.store.chroma import Tables, client_settings
from mpr.memory.store.place import Cursor, Update, Work
from mpr.memory.store.snapshot import Batch
from mpr.text import one_line

T = TypeVar("T")

TOKEN_VARIABLE = "MPR_CHROMA_TOKEN"
REQUEST_SECONDS = 30.0
RETRY_SECONDS = 30.0
# A server that has never answered is more likely mistyped than restarting.
FIRST_RETRY_SECONDS = 4.0


class Server:
    """Every piece of work can be repeated, so a passing fault is met by doing it again."""

    local = False
    grace = 2.0
    # Other machines see evidence only once it is folded.
    fold_delay = 1.0
    # After an outage, a backlog written whole would swell each process that shares the spool.
    notes_a_write = 25

    def __init__(self, url: str, tables: Tables) -> None:
        self.url = _checked(url)
        self._tables = tables
        self._disconnect: Callable[[], object] = lambda: None
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        """The parent's sockets are left to the parent."""
        self._client: Any = None
        self._connecting = threading.Lock()
        self._watch = _Watch(self.url)
        self._tables.forget()

    def unchanged(self, cursor: Cursor, rules_only: bool) -> bool:
        return False

    def read(self, work: Work, patient: bool) -> Update:
        return self._do(work, patient)

    def write(self, work: Work, batches: list[Batch], vectors: int, patient: bool) -> Update:
        return self._do(work, patient)

    def purge(self, generation: str | None) -> None:
        self._do(partial(self._tables.drop, generation=generation), patient=True)

    def purged(self, generation: str) -> bool:
        return self._do(partial(self._tables.was_dropped, generation=generation), patient=False)

    def silence(self, thread: int) -> float:
        asked = self._watch.asked.get(thread)
        return 0 if asked is None else time.monotonic() - asked

    def close(self) -> None:
        self._client = None
        self._tables.forget()
        self._disconnect()

    def _do(self, work: Callable[[Any], T], patient: bool) -> T:
        patience = RETRY_SECONDS if self._client else FIRST_RETRY_SECONDS
        retrying = Retrying(
            retry=retry_if_exception(_may_pass),
            stop=stop_after_delay(patience if patient else 0),
            wait=wait_exponential(multiplier=0.1, max=1),
            reraise=True,
        )
        try:
            return retrying(lambda: self._attempt(work))
        except MprError:
            raise
        except Exception as error:
            cause = str(error).replace(_token(), "***") if _token() else str(error)
            # Not chained: the server's own words may hold the token.
            raise StorageError(
                f"Cannot use the Chroma server {self.url}: "
                f"{one_line(cause, 200) or type(error).__name__}. "
                "Check the address and that `chroma run` is up, then repeat the command."
            ) from None

    def _attempt(self, work: Callable[[Any], T]) -> T:
        try:
            return work(self._client or self._connect())
        except Exception:
            self._tables.forget()
            raise
        finally:
            self._watch.asked.pop(threading.get_ident(), None)

    def _connect(self) -> Any:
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
                import chromadb

                parts = urlsplit(self.url)
                secure = parts.scheme == "https"
                port = parts.port or (443 if secure else 80)
                settings = client_settings("fastapi.FastAPI")
                client: Any = chromadb.HttpClient(self.url, port, secure, headers, settings)
                client._server._session.timeout = REQUEST_SECONDS
                client._server._session.event_hooks = hooks
                client._admin_client._server._session.close()
                disconnect = weakref.finalize(self, _free, client)
                disconnect.atexit = False  # The last fold needs the client.
                self._client, self._disconnect = client, disconnect
            return self._client


class _Watch:
    """Sees each request. Chroma's client holds it, so it must not hold the `Server`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.asked: dict[int, float] = {}

    def request(self, request: httpx.Request) -> None:
        self.asked[threading.get_ident()] = time.monotonic()

    def response(self, answer: httpx.Response) -> None:
        # A reply whose body hangs is no reply.
        answer.read()
        self.asked.pop(threading.get_ident(), None)
        if answer.status_code in (401, 403):
            raise InputError(
                f"The Chroma server {self._url} refused access (HTTP {answer.status_code}). "
                f"Set {TOKEN_VARIABLE} to a token that it accepts."
            )


def _free(client: Any) -> None:
    """Chroma's own `close` leaves the sockets open, and one entry in its table of clients."""
    system, table = client._system, client._identifier_to_system
    client._server._session.close()
    client.close()
    for key in [key for key, each in list(table.items()) if each is system]:
        del table[key]


def _may_pass(error: BaseException) -> bool:
    from chromadb.errors import InvalidArgumentError

    return isinstance(error, Exception) and not isinstance(error, MprError | InvalidArgumentError)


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
        raise InputError("The memory's URL is not valid. Write it as http://HOST:PORT.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(
            f"The memory's URL must hold no password or query. Put the token in {TOKEN_VARIABLE}."
        )
    return parts.geturl().rstrip("/")
