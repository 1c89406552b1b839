"""SQL databases: a SQLite file that processes share, or PostgreSQL."""

import hashlib
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from tenacity import retry, retry_if_exception, stop_after_delay, wait_random

from mpr.errors import InputError, StorageError
from mpr.text import one_line

BUSY_SECONDS = 60
"""How long a write waits for another to end."""
CONNECT_SECONDS = 5
_FORK_SECONDS = 5
_SCHEMES = ("postgresql", "postgres", "postgresql+psycopg")

_engines: "weakref.WeakSet[sa.Engine]" = weakref.WeakSet()
_in_use: set[int] = set()
_idle = threading.Condition()


def is_url(location: str | Path) -> bool:
    """Also a URL that went through `Path`, which leaves one of its slashes."""
    scheme, found, _ = str(location).strip().partition(":/")
    return bool(found) and len(scheme) > 1 and scheme.replace("+", "").isalnum()


def engine_for(
    location: str | Path | None, *, read_only: bool = False, private: bool = True
) -> sa.Engine:
    """The engine of a SQLite file, a PostgreSQL URL, or for None a database in this process.

    Nothing is opened or made until it is used, which forked children may do too. Change data
    inside `writing`, and read it inside `reading`. A new file that is `private` is readable by its
    owner alone. With `read_only`, a file's folder is left as it is, and need not be writable.
    """
    if location is None:
        # The one connection is the database, so it is never closed.
        memory = partial(_open, ":memory:", isolation_level=None)
        return _sqlite(":memory:", memory, pool_size=1, max_overflow=0, poolclass=sa.QueuePool)
    if is_url(location):
        engine = _postgresql(str(location).strip())
    elif read_only:
        path = Path(location).expanduser().absolute()
        engine = _sqlite(path, partial(_connect_to_read, path), poolclass=sa.NullPool)
    else:
        path = Path(location).expanduser().absolute()
        engine = _sqlite(
            path, partial(_connect, path, 0o600 if private else 0o666), max_overflow=-1
        )
    _engines.add(engine)
    return engine


def name_of(engine: sa.Engine) -> str:
    """The file, or the URL without its secrets."""
    if engine.dialect.name == "sqlite":
        return str(engine.url.database)
    return engine.url.set(drivername="postgresql", query={}).render_as_string()


@contextmanager
def reading(engine: sa.Engine) -> Iterator[sa.Connection]:
    """A connection whose faults are StorageErrors. Each statement sees the latest commit."""
    try:
        with engine.connect() as connection:
            yield connection
    except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
        cause = one_line(str(getattr(error, "orig", error)), 200).rstrip(".")
        local = engine.dialect.name == "sqlite"
        fix = "the free space and its permissions" if local else "the URL and that the server is up"
        raise StorageError(
            f"Cannot use the database {name_of(engine)}: {cause}. Check {fix}, then try again."
        ) from error


@contextmanager
def writing(engine: sa.Engine, lock: str | None = None) -> Iterator[sa.Connection]:
    """One transaction. No two with the same `lock` overlap, in any process; in SQLite no two do."""
    with reading(engine) as connection, connection.begin():
        if engine.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        elif lock is not None:
            hashed = hashlib.sha256(lock.encode(errors="replace")).digest()
            key = sa.literal(int.from_bytes(hashed[:8], signed=True), sa.BigInteger)
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))
        yield connection


def create_tables(engine: sa.Engine, tables: sa.MetaData) -> None:
    """Make the tables that are missing. Several processes may do so at once."""
    with reading(engine) as connection:
        if set(tables.tables) <= set(sa.inspect(connection).get_table_names()):
            return
    with writing(engine, lock="mpr tables") as connection:
        tables.create_all(connection)


def insert(engine: sa.Engine | sa.Connection, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return sqlite.insert(table) if engine.dialect.name == "sqlite" else postgresql.insert(table)


def _postgresql(location: str) -> sa.Engine:
    """No message shows the URL, which may hold a password."""
    try:
        url = sa.make_url(location)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if url is None or url.drivername not in _SCHEMES:
        raise InputError(
            f"A database cannot be at this {location.partition(':')[0]}: URL. Give a folder, or "
            "text of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE."
        )
    # Without these, a server that has gone silent holds a caller for a quarter of an hour.
    limits = {"connect_timeout": str(CONNECT_SECONDS), "tcp_user_timeout": "30000"}
    url = url.set(drivername="postgresql+psycopg", query={**limits, **url.query})
    try:
        return sa.create_engine(url, pool_pre_ping=True, hide_parameters=True)
    except ImportError:
        raise InputError(
            "PostgreSQL needs an extra: pip install 'meta-policy-reflexion[postgres]'."
        ) from None


class _Connection(sqlite3.Connection):
    """It closes when its engine is dropped. A plain one does too, but Python 3.13 warns of it."""

    def __del__(self) -> None:
        with suppress(sqlite3.ProgrammingError):  # It was never opened.
            self.close()


_open = partial(sqlite3.connect, factory=_Connection, check_same_thread=False)


def _sqlite(path: str | Path, connect: Callable[[], sqlite3.Connection], **pool: Any) -> sa.Engine:
    url = sa.URL.create("sqlite", database=str(path))
    engine = sa.create_engine(url, creator=connect, hide_parameters=True, **pool)
    sa.event.listen(engine, "checkout", _taken)
    sa.event.listen(engine, "checkin", _returned)
    return engine


def _is_locked(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


# The change to WAL does not wait for a lock, as other statements do.
@retry(
    retry=retry_if_exception(_is_locked),
    stop=stop_after_delay(BUSY_SECONDS),
    wait=wait_random(0.005, 0.05),
    reraise=True,
)
def _connect(path: Path, mode: int) -> sqlite3.Connection:
    try:
        # Closing any descriptor of a file drops this process's locks on it, so only a new file is
        # opened here, by one thread at a time. SQLite gives its other files this one's mode.
        with _idle:
            if not path.exists():
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, mode))
    except OSError as error:
        raise sqlite3.OperationalError(error.strerror) from error
    connection = _open(path, timeout=BUSY_SECONDS, isolation_level=None)
    try:
        connection.execute("PRAGMA journal_mode = WAL")
        # A commit then outlasts `kill -9`. A power cut may lose the last few, but damages nothing.
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("PRAGMA foreign_keys = ON")
    except BaseException:
        connection.close()
        raise
    return connection


def _connect_to_read(path: Path) -> sqlite3.Connection:
    """Even a reader needs the two files that go with a WAL, and only a writer removes them."""
    if path.with_name(f"{path.name}-wal").exists():
        mode = "mode=ro"
    elif os.access(path.parent, os.W_OK) and os.access(path, os.W_OK):
        mode = "mode=rw"
    else:
        mode = "immutable=1"
    uri = f"{path.as_uri()}?{mode}"
    return _open(uri, timeout=BUSY_SECONDS, uri=True)


def _taken(_: Any, record: Any, __: Any) -> None:
    with _idle:
        _in_use.add(id(record))


def _returned(_: Any, record: Any) -> None:
    with _idle:
        _in_use.discard(id(record))
        _idle.notify_all()


def _before_fork() -> None:
    """A child that inherits an open SQLite file believes that it holds its parent's locks, and can
    then lose commits. So each file is closed first, and opened again on its next use."""
    _idle.acquire()
    _idle.wait_for(lambda: not _in_use, _FORK_SECONDS)
    for engine in list(_engines):
        if engine.dialect.name == "sqlite":
            engine.pool.dispose()


def _in_child() -> None:
    global _idle
    _idle = threading.Condition()
    _in_use.clear()
    for engine in list(_engines):
        engine.dispose(close=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _idle.release(), after_in_child=_in_child
    )
