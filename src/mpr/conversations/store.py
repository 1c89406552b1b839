"""Recorded turns and verdicts, in SQLite or PostgreSQL.

A turn is one row. It holds the events that it added to its thread, and names the turn before it.
"""

import hashlib
import re
import secrets
import shutil
import socket
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast
from uuid import uuid4

import sqlalchemy as sa

from mpr import sql
from mpr.conversations import legacy, tables
from mpr.conversations.model import (
    Conversation,
    Event,
    Said,
    ToolCall,
    request_of,
)
from mpr.conversations.redaction import Redactor
from mpr.conversations.tables import (
    FILE,
    FORMAT,
    Judgement,
    Row,
    as_json,
    chain_to,
    conversation_from,
    is_turn,
    mask_again,
    own_part,
    put_log_verdict,
    put_turn,
    put_verdict,
    storable,
    turns,
    uses,
)
from mpr.conversations.values import dump, parse
from mpr.errors import InputError, StorageError
from mpr.records import Json
from mpr.rule import digest, key_of
from mpr.text import one_line

SUFFIX = "-conversations"
RUN_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
STANDINGS = ("failed", "passed", "unjudged")
SAMPLE_TURNS, SAMPLE_PER_THREAD, SAMPLE_EVENTS = 200, 20, 20_000
"""The most that a sample holds, for each tool and each kind of verdict."""
ATTACHED = ".holds-conversations"
"""A purge deletes only folders that have this file, whatever the database says."""
_REWRITE_BYTES = 200_000_000
_BATCH = 500


class ConversationStore:
    """Nothing is opened until it is used, and reading a folder that has no turns creates nothing.

    `location` is a folder or a PostgreSQL URL. `redact` gets each text, and returns what to keep.
    """

    def __init__(self, location: str | Path, redact: Callable[[str], str] | None = None) -> None:
        if not str(location).strip():
            raise InputError("`conversations` is empty. Give a folder or a PostgreSQL URL.")
        self.folder = None if sql.is_url(location) else Path(location).expanduser().resolve()
        if self.folder and self.folder.is_file():
            raise InputError(f"{self.folder} is a file. Conversations are kept in a folder.")
        self.engine = sql.engine_for(self.folder / FILE if self.folder else location)
        self.name = str(self.folder or sql.name_of(self.engine))
        """The location, without any password."""
        self._hook = redact
        self._opened: tuple[int | None, Redactor] | None = None

    @property
    def exists(self) -> bool:
        folder = self.folder
        return folder is None or (folder / FILE).exists() or bool(legacy.old_folders(folder))

    @property
    def redactor(self) -> Redactor:
        """With the database's own key, so that all who share it make the same masks."""
        return self._open()

    def _open(self) -> Redactor:
        if (opened := self._opened) is None or opened[0] != self._inode():
            if opened is not None:
                # Its connections would go on using a file that was deleted, or restored.
                self.engine.pool.dispose()
            redactor = self._prepare()
            opened = self._opened = self._inode(), redactor
        return opened[1]

    def _inode(self) -> int | None:
        try:
            return (self.folder / FILE).stat().st_ino if self.folder else None
        except OSError:
            return None

    def _prepare(self) -> Redactor:
        """Make the tables and the key, and take in what earlier releases left in the folder."""
        sql.create_tables(self.engine, tables.metadata)
        with sql.reading(self.engine) as db:
            found = _settings(db)
        if not found:
            new = {"format": str(FORMAT), "key": secrets.token_hex(32)}
            with sql.writing(self.engine) as db:
                add = sql.insert(db, tables.settings).on_conflict_do_nothing()
                db.execute(add, [{"name": name, "value": value} for name, value in new.items()])
                found = _settings(db)
        if int(found["format"]) > FORMAT:
            raise InputError(
                f"{self.name} was recorded by a later release. Upgrade meta-policy-reflexion."
            )
        masking = Redactor(key=bytes.fromhex(found["key"]))
        if self.folder:
            legacy.migrate(self.folder, self.engine, masking)
        return replace(masking, hook=self._hook)

    def rows(self, query: sa.Executable, values: Json | None = None) -> Sequence[Row]:
        if not self.exists:
            return []
        self._open()
        with sql.reading(self.engine) as db:
            return db.execute(query, values).all()

    @contextmanager
    def _writing(self, *lock: str) -> Iterator[sa.Connection]:
        self._open()
        with sql.writing(self.engine, " ".join(lock) or None) as db:
            yield db

    def close(self) -> None:
        self.engine.pool.dispose()

    # Recording

    def new_id(self, namespace: str, wanted: str | None = None) -> str:
        """The host's run id, unless that is taken or unfit to be typed in a command."""
        if wanted and RUN_ID.fullmatch(wanted) and not self.has(namespace, wanted):
            return wanted
        return str(uuid4())

    def save(
        self,
        namespace: str,
        conversation: Conversation,
        previous: str | None = None,
        *,
        whole: bool = True,
        gap: bool = False,
        ended: bool = True,
    ) -> str:
        """Mask a conversation, and store what its last turn added, in place of any earlier save.

        The turn before it is found by its events. Unless `whole`, they are only those since the
        turn `previous`. `gap` says that a turn between the two was not recorded.
        """
        space, run_id, events = key_of(namespace), conversation["id"], conversation["events"]
        thread = thread_key(conversation["thread"]) if "thread" in conversation else None
        named = self._row(tables.LINKED, space, previous) if previous else None
        if whole:
            digests = self._digests(events, thread or "")
            fits = named is not None and named.digest != digests[0] and named.digest in digests
            before = named if fits else self._turn_before(space, conversation, digests)
        else:
            before, digests = named, self._digests(events, named.digest if named else "")
        known = digests.index(before.digest) if before and whole else 0
        body = conversation | {"events": events[known:]}
        body["judged_from"] = max(0, conversation.get("judged_from", 0) - known)
        if continued := named or before:
            body["task"] = continued.task
        if gap or (previous and not named and not whole):
            body["partial"] = True
        elif previous and not continued:
            body = _without_earlier_turns(body)
        masks = set(before.masks.split() if before else ())
        redactor = self.redactor.knowing(conversation, masks)
        body = redactor.applied(body)
        if before and (prompts := _system_prompts(events[:known])):
            prompt = redactor.event(prompts[-1])
            stored = _system_prompts(self.get(namespace, before.id)["events"])
            if all(each["text"] != cast(Said, prompt)["text"] for each in stored):
                body["events"] = [prompt, *body["events"]]
                body["judged_from"] += 1
        columns = {
            "size": (before.size if before else 0) + len(body["events"]),
            "digest": digests[-1],
            "masks": " ".join(sorted(masks | redactor.masks)),
            "request": before.request if before else request_of(body),
            "thread": thread,
        }
        with self._writing(space, run_id) as db:
            put_turn(db, namespace, body, before, columns)
            if ended:
                db.execute(tables.END_CALLS, {"key": space, "id": run_id, "ended": time.time()})
            # A password is often typed first, and known for one only when a tool is given it.
            if has_new_secrets := bool(redactor.masks - masks):
                mask_again(db, space, run_id, replace(redactor, hook=None))
        if has_new_secrets:
            self._empty_journal(seconds=0.05)
        return run_id

    def task_of(self, namespace: str, events: list[Event]) -> str | None:
        """For a host that names no thread: the `task` of the turn that these events continue."""
        asked = Conversation(id="", events=events, judged_from=len(events))
        before = self._turn_before(key_of(namespace), asked, self._digests(events, ""))
        return before.task if before else None

    def _turn_before(
        self, space: str, conversation: Conversation, digests: list[str]
    ) -> Row | None:
        """The recorded turn that ends where the agent last acted before this one began."""
        earlier = conversation["events"][: conversation.get("judged_from", 0)]
        acted = (n for n, e in enumerate(earlier, 1) if e["type"] == "call" or e["by"] == "agent")
        if not (end := max(acted, default=0)):
            return None
        values = {"space": space, "digest": digests[end], "id": conversation["id"]}
        found = self.rows(tables.ENDING_IN, values)
        rows = (row for row in found if row.task == conversation.get("task", row.task))
        # Many customers begin alike. With no thread to go by, each turn is continued only once.
        free = (row for row in rows if "thread" in conversation or not row.continued)
        return next(free, None)

    def _row(self, query: sa.Select[Any], space: str, run_id: str) -> Row | None:
        return next(iter(self.rows(query, {"space": space, "id": storable(run_id)})), None)

    def _digests(self, events: Sequence[Event], start: str) -> list[str]:
        """Of the first 0, 1, 2... events, but for what a host that sends them again would lack.
        System prompts are left out, since it may send those elsewhere, changed or not at all."""
        found, key = [start], self.redactor.key or b""
        for event in events:
            if event.get("by") == "system":
                found.append(found[-1])
                continue
            said = event["type"] == "said"
            names = ("by", "text") if said else ("name", "args", "status", "result")
            data = dump([found[-1], *(cast(Json, event)[name] for name in names)])
            found.append(hashlib.blake2b(data, key=key, digest_size=12).hexdigest())
        return found

    @contextmanager
    def calls(self, namespace: str, thread: str, since: float) -> Iterator["ThreadCalls"]:
        """Exclusive for the thread, in all processes. In SQLite it holds up every other write, so
        nothing slow belongs inside."""
        space, thread = key_of(namespace), thread_key(thread)
        with self._writing("calls", space, thread) as db:
            yield ThreadCalls(db, self.redactor, space, thread, since)

    # Reading

    def has(self, namespace: str, run_id: str) -> bool:
        return self._row(tables.SAVED, key_of(namespace), run_id) is not None

    def get(self, namespace: str, run_id: str) -> Conversation:
        """All of the thread up to the end of one turn, with that turn's verdict."""
        return conversation_from(self.chain(namespace, run_id))

    def own_part(self, namespace: str, run_id: str) -> Conversation:
        """One turn without those before it, which is quick in a thread of any length."""
        return own_part(
            self._row(tables.WHOLE, key_of(namespace), run_id) or self._refuse(namespace, run_id)
        )

    def verdict(self, namespace: str, run_id: str) -> Judgement | None:
        row = self._row(tables.SAVED, key_of(namespace), run_id) or self._refuse(namespace, run_id)
        return parse(row.verdict) or None

    def chain(self, namespace: str, run_id: str) -> Sequence[Row]:
        """The rows of a turn and of those before it, oldest first."""
        return self.rows(chain_to(is_turn(key_of(namespace), run_id))) or self._refuse(
            namespace, run_id
        )

    def _refuse(self, namespace: str, run_id: str) -> NoReturn:
        raise InputError(
            f"{self.name} has no turn `{one_line(run_id, 80)}` in the namespace {namespace!r}. "
            "Give a result's `mpr_run_id` and its namespace, within the retention period."
        )

    def latest_of(self, namespace: str, thread_id: str) -> str | None:
        """The last turn of one of the host's threads."""
        query = sa.select(turns.c.id).filter_by(thread=thread_key(thread_id))
        query = query.where(turns.c.space + "" == key_of(namespace))
        return next(
            (row.id for row in self.rows(query.order_by(turns.c.seq.desc()).limit(1))), None
        )

    def namespaces(self) -> list[str]:
        return sorted(parse(row.name) for row in self.rows(sa.select(tables.namespaces)))

    def conversations(self, namespace: str | None = None) -> Iterator[Conversation]:
        """Each turn as `get` gives it, oldest first, but for those that a verdict on their whole
        thread covers. None is all namespaces."""
        query = sa.select(turns.c.seq).where(turns.c.standing != "covered")
        if namespace is not None:
            query = query.filter_by(space=key_of(namespace))
        last = 0
        while page := self.rows(query.where(turns.c.seq > last).order_by("seq").limit(_BATCH)):
            last = page[-1].seq
            yield from self._conversations([row.seq for row in page])

    def sample(self, namespace: str, tools: Collection[str] = ()) -> list[Conversation]:
        """The newest failed, passed and unrated turns: of all, and of those that called each of
        these tools. Its cost does not depend on how many turns there are."""
        chosen: set[int] = set()
        for tool in {"", *map(storable, tools)}:
            for standing in STANDINGS:
                newest = sa.select(uses.c.turn).filter_by(
                    space=key_of(namespace), tool=tool, standing=standing
                )
                newest = newest.order_by(uses.c.turn.desc()).limit(2 * SAMPLE_TURNS)
                query = tables.LINK.where(turns.c.seq.in_(newest))
                chosen.update(_spread(self.rows(query.order_by(turns.c.seq.desc()))))
        return list(self._conversations(sorted(chosen)))

    def latest_judged(self, namespace: str, after: str = "") -> Sequence[Row]:
        """The `id`, `task`, `standing` and `shadow` of the newest failed and passed turns, from
        the turn `after` on if there is one. No conversation is read."""
        space = key_of(namespace)
        first = sa.func.coalesce(
            sa.select(turns.c.seq).where(is_turn(space, after)).scalar_subquery(), 0
        )
        newest = sa.select(uses.c.turn).filter_by(space=space, tool="").where(uses.c.turn >= first)
        kinds = (newest.filter_by(standing=each) for each in ("failed", "passed"))
        latest = (each.order_by(uses.c.turn.desc()).limit(SAMPLE_TURNS) for each in kinds)
        # With OR in place of the union, PostgreSQL would read every turn.
        chosen = sa.union_all(*(each.subquery().select() for each in latest))
        columns = (turns.c.id, turns.c.task, turns.c.standing, turns.c.shadow)
        return self.rows(sa.select(*columns).where(turns.c.seq.in_(chosen)))

    def _conversations(self, wanted: list[int]) -> Iterator[Conversation]:
        """Turns of one thread share their earlier events, which are read once."""
        rows = {row.seq: row for row in self.rows(chain_to(turns.c.seq.in_(wanted)))}
        bodies = {seq: parse(row.body) for seq, row in rows.items()}
        for seq in filter(rows.__contains__, wanted):
            chain = [rows[seq]]
            while chain[-1].previous in rows:
                chain.append(rows[chain[-1].previous])
            yield conversation_from(chain[::-1], [bodies[row.seq] for row in chain[::-1]])

    # Verdicts

    def judge(self, namespace: str, run_id: str, verdict: Judgement) -> None:
        """Its comment is masked already. A person's verdict is not replaced by its opposite."""
        with self._turn(namespace, run_id) as (db, row):
            before = parse(row.verdict)
            if before.get("judged_by") == "person" and before["passed"] != verdict["passed"]:
                raise InputError(
                    f"The turn {run_id} already has the opposite feedback. To undo what it "
                    "taught, use `mpr rules retire`."
                )
            put_verdict(db, row, verdict)

    def learned(self, namespace: str, run_id: str) -> dict[str, Json]:
        """What each verdict on the turn has taught, oldest first, by a key of that verdict."""
        rows = self.rows(sa.select(turns.c.learned).where(is_turn(key_of(namespace), run_id)))
        return dict(parse(rows[0].learned)) if rows else {}

    def add_learned(self, namespace: str, run_id: str, key: str, learned: Json) -> Json:
        """The first to add a key wins, and its entry is returned. This fails after a purge."""
        with self._turn(namespace, run_id) as (db, row):
            known: dict[str, Json] = parse(row.learned)
            known.setdefault(key, learned)
            db.execute(turns.update().filter_by(seq=row.seq).values(learned=as_json(known)))
        return known[key]

    @contextmanager
    def _turn(self, namespace: str, run_id: str) -> Iterator[tuple[sa.Connection, Row]]:
        with self._writing(key_of(namespace), run_id) as db:
            row = db.execute(sa.select(turns).where(is_turn(key_of(namespace), run_id))).first()
            if row is None:
                raise InputError(f"The turn {one_line(run_id, 80)} has expired, or was purged.")
            yield db, row

    def log_verdicts(self, namespace: str) -> "LogVerdicts":
        return LogVerdicts(self, key_of(namespace))

    # Deleting

    def attach(self, namespace: str, folder: Path) -> None:
        """Have `purge` and `expire` delete a whole folder that quotes the namespace's turns. It
        expires with the oldest of them."""
        (folder / ATTACHED).touch()
        where = {"host": socket.gethostname(), "path": str(folder.resolve())}
        oldest = sa.select(turns.c.time).filter_by(space=key_of(namespace)).order_by(turns.c.seq)
        with self._writing() as db:
            where |= {
                "space": key_of(namespace),
                "time": db.scalar(oldest.limit(1)) or tables.now(),
            }
            db.execute(sql.insert(db, tables.attached).on_conflict_do_nothing(), where)

    def attached(self, namespace: str) -> list[str]:
        """The attached folders, as HOST:PATH if they are on another machine."""
        rows = self.rows(sa.select(tables.attached).filter_by(space=key_of(namespace)))
        return [r.path if r.host == socket.gethostname() else f"{r.host}:{r.path}" for r in rows]

    def holds(self, namespace: str) -> bool:
        """Whether `purge` has anything to delete."""
        kinds = (turns, tables.calls, tables.log_verdicts, tables.attached)
        queries = (sa.select(t.c.space).filter_by(space=key_of(namespace)) for t in kinds)
        return any(self.rows(query.limit(1)) for query in queries)

    def expire(self, days: int) -> None:
        """Delete what every namespace recorded more than this many whole days (UTC) ago."""
        first = (datetime.now(UTC) - timedelta(days=min(days, 100_000))).date().isoformat()
        if not self.exists:
            return
        deleted = self._delete(lambda table: table.c.time < first, ())
        is_small = self.folder is not None and (self.folder / FILE).stat().st_size < _REWRITE_BYTES
        self._erase(rewrite=deleted > 0 and is_small)
        for day in self.folder.glob(f"{legacy.DAMAGED}/*/????-??-??") if self.folder else ():
            if day.name < first:
                _delete_folder(day)

    def purge(self, namespace: str) -> list[str]:
        """Returns the attached folders that are left, because they are on other machines."""
        space = key_of(namespace)
        if not self.exists:
            return []
        self._delete(lambda table: table.c.space == space, (tables.log_verdicts, tables.namespaces))
        self._erase(rewrite=True)
        if self.folder and (self.folder / legacy.DAMAGED / space).exists():
            _delete_folder(self.folder / legacy.DAMAGED / space)
        return self.attached(namespace)

    def _delete(
        self, chosen: Callable[[sa.Table], sa.ColumnElement[bool]], more: Sequence[sa.Table]
    ) -> int:
        total = 0
        for row in self.rows(sa.select(tables.attached).where(chosen(tables.attached))):
            if (Path(row.path) / ATTACHED).exists():
                _delete_folder(Path(row.path))
            elif row.host != socket.gethostname():
                continue
            with self._writing() as db:
                db.execute(tables.attached.delete().filter_by(**row._asdict()))
        for table in (turns, tables.calls):
            # In batches, so that turns can be recorded meanwhile.
            batch = sa.select(table.c.seq).where(chosen(table)).limit(_BATCH)
            deleted = _BATCH
            while deleted == _BATCH:
                with self._writing() as db:
                    deleted = db.execute(table.delete().where(table.c.seq.in_(batch))).rowcount
                total += deleted
        with self._writing() as db:
            for table in more:
                db.execute(table.delete().where(chosen(table)))
        return total

    def _erase(self, rewrite: bool) -> None:
        """SQLite overwrites a deleted row, but not always the copy that it left in another page
        when it last moved the row. Only rewriting the file does, which holds up all writers."""
        if rewrite and self.folder:
            with sql.reading(self.engine) as db:
                db.exec_driver_sql("VACUUM")
        if not self._empty_journal(seconds=5):
            raise StorageError(
                f"A reader of {self.name} keeps deleted words in its journal. Try again."
            )

    def _empty_journal(self, seconds: float) -> bool:
        """SQLite's write-ahead log keeps the earlier versions of pages."""
        if self.folder is None:
            return True
        with sql.reading(self.engine) as db:
            # All writers wait while this waits for readers.
            db.exec_driver_sql(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")
            try:
                return not db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]
            finally:
                db.exec_driver_sql(f"PRAGMA busy_timeout = {sql.BUSY_SECONDS * 1000}")


class ThreadCalls:
    """The calls on one thread, of turns that had not ended by some time."""

    def __init__(
        self, db: sa.Connection, redactor: Redactor, space: str, thread: str, since: float
    ) -> None:
        self._db, self._redactor, self._since = db, redactor, since
        self._where = {"space": space, "thread": thread}

    @cached_property
    def others(self) -> list[tuple[str, ToolCall]]:
        """Each with its run id, in the order in which they were first put."""
        calls = tables.calls
        query = sa.select(calls).filter_by(**self._where).order_by(calls.c.seq)
        query = query.where(calls.c.ended.is_(None) | (calls.c.ended > self._since))
        return [(row.run, parse(row.body)) for row in self._db.execute(query)]

    def put(self, run_id: str, call: ToolCall, context: Conversation | None = None) -> None:
        """Add a call, or replace it. The tools and events of `context` say what is secret."""
        around = context or Conversation(id=run_id, events=[])
        kept = self._redactor.knowing(around | {"events": [*around["events"], call]}).call(call)
        # A live rule would compare these with values that are not masked.
        if changed := [
            name for name in call["args"] if kept["args"].get(name) != call["args"][name]
        ]:
            kept["cut_args"] = sorted({*kept.get("cut_args", ()), *changed})
        if kept["result"] != call["result"]:
            kept["cut"] = True
        key = {"run": run_id, "call": digest([call.get("message"), call["id"]])[:24]}
        state = {"body": as_json(kept), "ended": None}
        add = sql.insert(self._db, tables.calls).values(
            **self._where, **key, **state, time=tables.now()
        )
        self._db.execute(add.on_conflict_do_update(index_elements=["space", *key], set_=state))

    def forget(self, run_id: str) -> None:
        """Drop a turn's calls, which have been undone."""
        self._db.execute(tables.calls.delete().filter_by(**self._where, run=run_id))


class Given(NamedTuple):
    passed: bool
    comment: str
    by: str
    at: str


class LogVerdicts:
    """People's verdicts on the conversations of logs, so that no log is ever changed. A
    conversation is known by its id and its first request, since two logs may share ids."""

    def __init__(self, store: ConversationStore, space: str) -> None:
        self._store, self._space = store, space
        query = sa.select(tables.log_verdicts).filter_by(space=space).order_by("at")
        self._given: dict[str, dict[str, Given]] = {}
        for row in store.rows(query):
            given = Given(**parse(row.body))
            self._given.setdefault(parse(row.conversation), {})[row.request] = given

    def on(self, id: str, request: str) -> Given | None:
        return self._given[id].get(_request_key(request)) if id in self._given else None

    def add(self, conversation: Conversation, given: Given) -> None:
        """The latest verdict on a conversation counts, and the earlier ones are kept."""
        redactor = self._store.redactor.knowing(conversation | {"comment": given.comment})
        given = given._replace(comment=redactor.text(given.comment))
        id_, request = conversation["id"], _request_key(request_of(conversation))
        with sql.writing(self._store.engine) as db:
            put_log_verdict(db, self._space, id_, request, given._asdict(), tables.now())
        self._given.setdefault(id_, {})[request] = given


# Finding a store


class Located(NamedTuple):
    store: ConversationStore
    namespace: str | None = None
    run_id: str | None = None


def beside(memory: str | Path | None) -> Path | None:
    """The usual place. It is outside the memory, so that sharing rules shares no conversation."""
    if memory is None or sql.is_url(memory):
        return None
    return Path(f"{Path(memory).expanduser().resolve()}{SUFFIX}")


def store_for(
    memory: str | Path | None,
    conversations: str | Path | None = None,
    redact: Callable[[str], str] | None = None,
) -> ConversationStore | None:
    """The store that `conversations` names, or else the one beside a memory's folder."""
    location = beside(memory) if conversations is None else conversations
    return None if location is None else ConversationStore(location, redact)


def address_of(store: ConversationStore, namespace: str, run_id: str) -> Path | str:
    """What names one turn to the commands. No file has this path."""
    store.verdict(namespace, run_id)  # It refuses an unknown turn.
    key = key_of(namespace)
    return store.folder / key / run_id if store.folder else f"{store.name}#{key}/{run_id}"


def locate(place: str | Path, conversations: str | Path | None = None) -> Located | None:
    """What a command's argument names: a URL, a folder of turns, a memory that has one beside
    it, or an `address_of` a turn. None for anything else, such as a log. An address has no
    password, so `conversations`, the setting, is used if it names the same database."""
    inner: Sequence[str]
    if sql.is_url(place):
        url, _, turn = str(place).rpartition("#")
        if not re.fullmatch(rf"[0-9a-f]{{24}}/{RUN_ID.pattern}", turn):
            url, turn = str(place), ""
        store, inner = ConversationStore(url), turn.split("/") if turn else ()
        if conversations and (configured := ConversationStore(conversations)).name == url:
            store = configured
    else:
        path = Path(place).expanduser().resolve()
        path = path.parent if path.name == FILE else path
        # Below the folder come a namespace's key, perhaps a day (in format 1), and a run id.
        keyed = [
            each for each in (path, *path.parents[:2]) if re.fullmatch("[0-9a-f]{24}", each.name)
        ]
        roots = [path, Path(f"{path}{SUFFIX}"), *(each.parent for each in keyed)]
        stores = (ConversationStore(root) for root in roots if root.is_dir())
        if (found := next((each for each in stores if each.exists), None)) is None:
            return None
        store, root = found, Path(found.name)
        inner = path.relative_to(root).parts if root in path.parents else ()
    if not inner:
        return Located(store)
    namespace = next((name for name in store.namespaces() if key_of(name) == inner[0]), None)
    if namespace is None:
        raise InputError(f"{store.name} no longer has that namespace. It may have been purged.")
    names_turn = len(inner) > 1 and not re.fullmatch(r"\d{4}-\d\d-\d\d", inner[-1])
    return Located(store, namespace, inner[-1] if names_turn else None)


def thread_key(thread_id: object) -> str:
    """A thread's id may name a customer."""
    return digest(str(thread_id))[:16]


def _system_prompts(events: Sequence[Event]) -> list[Said]:
    return [each for each in events if each["type"] == "said" and each["by"] == "system"]


def _without_earlier_turns(body: Conversation) -> Conversation:
    """They have expired or were purged, and a later turn must not bring their words back."""
    own, events = body["judged_from"], body["events"]
    system = _system_prompts(events[:own])
    if len(system) == own:
        return body
    kept: list[Event] = [*system[-1:], *events[own:]]
    return body | {"events": kept, "judged_from": len(system[-1:]), "partial": True}


def _spread(rows: Sequence[Row]) -> Iterator[int]:
    """The first of these turns that fit a sample. One long thread must not fill it."""
    taken, room = Counter[str](), SAMPLE_EVENTS
    for row in rows:
        if taken[row.task] < SAMPLE_PER_THREAD and taken.total() < SAMPLE_TURNS and room > 0:
            taken[row.task] += 1
            room -= row.size
            yield row.seq


def _settings(db: sa.Connection) -> dict[str, str]:
    return {row.name: row.value for row in db.execute(sa.select(tables.settings))}


def _request_key(request: str) -> str:
    return digest(request[:200])[:16]


def _delete_folder(folder: Path) -> None:
    """The mark goes last, so that a deletion that fails or is killed can be repeated."""
    try:
        for each in sorted(folder.iterdir(), key=lambda each: each.name == ATTACHED):
            if each.is_dir() and not each.is_symlink():
                shutil.rmtree(each)
            else:
                each.unlink()
        folder.rmdir()
    except OSError as error:
        raise StorageError(f"Cannot delete {folder}: {error.strerror}. Delete it.") from error
