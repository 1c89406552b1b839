"""A memory on a Chroma server, for machines that share one."""

import os
from typing import Any
from urllib.parse import urlsplit

import httpx
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

from mpr.errors import InputError, MprError, StorageError
from mpr.memory.store.chroma import Tables, Update, Work, client_settings
from mpr.text import one_line

TOKEN_VARIABLE = "MPR_CHROMA_TOKEN"
REQUEST_SECONDS = 30.0
RETRY_SECONDS = 30.0
# A server that has never answered is more likely mistyped than restarting.
FIRST_RETRY_SECONDS = 4.0


class Server:
    """Every piece of work can be repeated, so a passing fault is met by doing it again."""

    def __init__(self, url: str, tables: Tables) -> None:
        self._url = _checked(url)
        self._tables = tables
        self._client: Any = None

    def read(self, work: Work) -> Update:
        patience = RETRY_SECONDS if self._client else FIRST_RETRY_SECONDS
        retrying = Retrying(
            retry=retry_if_exception(_may_pass),
            stop=stop_after_delay(patience),
            wait=wait_exponential(multiplier=0.1, max=1),
            reraise=True,
        )
        try:
            return retrying(lambda: work(self._connect()))
        except MprError:
            raise
        except Exception as error:
            cause = str(error).replace(_token(), "***") if _token() else str(error)
            # Not chained: the server's own words may hold the token.
            raise StorageError(
                f"Cannot use the Chroma server {self._url}: "
                f"{one_line(cause, 200) or type(error).__name__}. "
                "Check the address and that `chroma run` is up, then repeat the command."
            ) from None

    def write(self, work: Work, size: int, rows: int) -> Update:
        return self.read(work)

    def purge(self) -> None:
        self.read(self._tables.drop)

    def _connect(self) -> Any:
        if self._client is None:
            import chromadb

            token = _token()
            headers = {"Authorization": f"Bearer {token}", "X-Chroma-Token": token} if token else {}
            # Chroma's client has no time-out and makes requests as it is built, so knock first.
            knock = f"{self._url}/api/v2/auth/identity"
            answer = httpx.get(knock, headers=headers, timeout=REQUEST_SECONDS)
            self._check_access(answer)
            if answer.status_code == 404:
                raise InputError(f"{self._url} is not a Chroma server. Check --memory.")
            answer.raise_for_status()
            parts = urlsplit(self._url)
            secure = parts.scheme == "https"
            port = parts.port or (443 if secure else 80)
            settings = client_settings("fastapi.FastAPI")
            client: Any = chromadb.HttpClient(self._url, port, secure, headers, settings)
            client._server._session.timeout = REQUEST_SECONDS
            client._server._session.event_hooks = {"response": [self._check_access]}
            self._client = client
        return self._client

    def _check_access(self, answer: httpx.Response) -> None:
        if answer.status_code in (401, 403):
            raise InputError(
                f"The Chroma server {self._url} refused access (HTTP {answer.status_code}). "
                f"Set {TOKEN_VARIABLE} to a token that it accepts."
            )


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
