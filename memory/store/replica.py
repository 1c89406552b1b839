"""This process's copy of a memory, kept in step with Chroma and with SQL.

Each machine counts evidence in the database that it can reach. Unless that is the file in the
memory's own folder, which every reader has, it also posts that database's summaries to Chroma. A
snapshot adds up its own databases and what the others have posted.
"""

import logging
import math
import threading
import time
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from platformdirs import user_state_path

from mpr import sql
from mpr.conversations.model import Tool
from mpr.errors import InputError, MprError, StorageError
from mpr.forks import renew_after_fork
from mpr.memory.recall.embedding import Vector
from mpr.memory.store import legacy
from mpr.memory.store.chroma import Cursor, Head, Namespace, Record, Row, Update, doubting, shows
from mpr.memory.store.evidence import FILE, Database, Entries, Held, Items, database_at
from mpr.memory.store.places import Folder, Server
from mpr.memory.store.snapshot import Revision, Snapshot, Summaries, Write, merged, now, standing
from mpr.memory.store.worker import Worker, finish, in_thread
from mpr.rule import Evidence, StoredRule, key_of

SILENCE_SECONDS = 2.0
"""How long a request waits for a server that says nothing, while the last rules still serve."""
READ_SECONDS = 10.0
"""How long it waits for a read that is under way. With no rules to serve, it waits for the read's
end, unless the server says nothing for this long."""
QUERY_SECONDS = 2.0
CLOSE_SECONDS = 20.0
"""How long a process that ends goes on sharing its counts, while the server answers."""
CHECK_SECONDS = 60.0
"""How often a process that serves requests compares every record, whatever the stamps say."""
_TICK_SECONDS = 0.1
_UNSAVED_KEPT = 10_000

logger = logging.getLogger("mpr")


class Replica:
    def __init__(
        self,
        location: str | Path | None,
        namespace: str,
        database: str | Path | None,
        empty: Snapshot,
        frozen: bool,
        max_stale: float,
    ) -> None:
        self.snapshot = self._empty = empty
        self.name = "in this process" if location is None else str(location)
        self.read_at = -math.inf
        """The rules are known to be those of this moment, or of a later one."""
        self._namespace_name, self._frozen, self._max_stale = namespace, frozen, max_stale
        self._namespace = Namespace(namespace, self.name)
        self._place = _place_at(location, namespace, frozen)
        self._open_databases(database)
        # What Chroma holds.
        self._head: Head | None = None
        self._stamp: bytes | None = None
        self._records: dict[str, Record] = {}
        self._posted: Summaries = {}
        # What SQL holds.
        self._held: dict[Database, Held] = {}
        self._met: dict[str, Tool] = {}
        self._tools_stored: tuple[str | None, Mapping[str, Tool]] = None, {}
        self._version_stored = ""
        self._existed = self._create_for_tools = self._spool_read = False
        self._place_is_used = False
        self._checked_at = time.monotonic()
        self._warned: set[str] = set()
        delay = 5 if isinstance(self._place, Folder) else 1
        rest, ending = min(max(max_stale / 4, 1), CHECK_SECONDS), (CLOSE_SECONDS, self._is_silent)
        # An idle process keeps reading, or an outage would find its rules too old already.
        self._follower = Worker("follower", self._follow, rest, *ending)
        self._counter = Worker("counter", self._read_databases, CHECK_SECONDS)
        self._poster = Worker("poster", self._post_soon, CHECK_SECONDS, *ending, delay)
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        self._exchanging, self._counting = threading.RLock(), threading.RLock()
        self._merging = threading.RLock()
        self._slow_query: Future[object] | None = None
        self._unsaved: deque[tuple[str, Entries]] = deque(maxlen=_UNSAVED_KEPT)

    def _open_databases(self, database: str | Path | None) -> None:
        """`_own` is written to. For a memory that may not be written to, it is a scratch one."""
        place, shared = self._place, database is not None and sql.is_url(database)
        read_only = self._frozen or (place is not None and place.read_only)
        folder = user_state_path("mpr") if database is None or shared else Path(database)
        folder, found = folder.expanduser().absolute(), list[str | Path]()
        if isinstance(place, Folder):
            self._spool = legacy.spool_of(place.home, None, self._namespace_name)
            self._key = key_of(f"{place.home}")
            found.append(place.root / FILE)
        elif place is not None:
            self._spool = legacy.spool_of(folder, place.url, self._namespace_name)
            self._key = key_of(f"{place.url} {self._namespace_name}")
            found += [] if shared else [folder / FILE]
        else:
            self._key = ""
        if database is not None and shared and place is not None:
            found.append(database)
        self._databases = [database_at(each, read_only) for each in found]
        if read_only or place is None:
            self._databases.append(Database(None))
        self._own, self._read_only = self._databases[-1], read_only
        self._posts = not read_only and (isinstance(place, Server) or self._own.remote)

    @property
    def generation(self) -> str | None:
        return head.generation if (head := self._head) else None

    @property
    def reachable(self) -> bool:
        workers = self._follower, self._counter
        failing = any(each.fault for each in workers) or self._database_is_down
        return not failing and self._worth_waiting(True)

    @property
    def missing(self) -> Literal["namespace", "memory"] | None:
        if self._place is None or self._head is not None or self.read_at == -math.inf:
            return None
        return "namespace" if self._place_is_used or self._existed else "memory"

    def not_found(self) -> InputError:
        return InputError(
            f"{self._absence}. Check --memory and --namespace (memory= and namespace= in Python), "
            "or make one with `mpr learn`, `mpr rules add` or `mpr rules import`."
        )

    @property
    def _absence(self) -> str:
        name = self._namespace_name
        what = "" if name == "default" else f" with the namespace {name!r}"
        return f"There is no memory at {self.name}{what}"

    # Reading for those who can wait.

    def refresh(self, counts_needed: bool = True) -> Snapshot:
        """Everything that was acknowledged. A decision can be made while SQL is down."""
        if self._place and not self._confirm():
            self._place.patiently(self._pull)
        if counts_needed:
            self._read_databases()
        else:
            self._count_quickly(-math.inf)
        return self.snapshot

    def remember_version(self, snapshot: Snapshot) -> None:
        """So that a rollback knows the rules behind a version that someone has seen."""
        generation, version = self.generation, snapshot.version
        if generation and version not in (snapshot.rules_version, self._version_stored):
            with suppress(StorageError):
                self._own.add_version(generation, version, snapshot.rules_version)
                self._version_stored = version

    def versions(self, start: str) -> dict[str, str]:
        self._adopt()
        found = (each.versions(self.generation or "", start) for each in self._databases)
        return {version: rules for each in found for version, rules in each.items()}

    # Reading for requests.

    def current(self, within: float, counts: bool = True) -> Snapshot:
        since = time.monotonic() - within
        if self.read_at < since and not self._confirm() and self._worth_waiting(self._serves):
            ticket = self._follower.ask()
            while not wait([ticket], _TICK_SECONDS).done and self._worth_waiting(self._serves):
                pass
        if self.read_at < since:
            silent = StorageError, f"The memory {self.name} does not answer."
            kind, fault = self._follower.fault or silent
            if kind is InputError or not self._serves:
                raise kind(fault)
            self._warn("rules", f"{fault} Its last rules hold for at most {self._max_stale:g} s.")
        elif "rules" in self._warned:
            self._warned.discard("rules")
            logger.info("The memory %s can be read again.", self.name)
        if self._place and not self._existed:
            self._warn("absent", f"No rule is in force. {self._absence} yet.")
        if counts:
            self._count_quickly(since if within else -math.inf)
        return self.snapshot

    def nearest(self, vectors: Sequence[Vector], among: list[str], count: int) -> set[str] | None:
        """The ids that Chroma finds for any of the vectors. None if it cannot be asked now."""
        overdue = self._slow_query is not None and not self._slow_query.done()
        if self._place is None or self._read_only or overdue or not self.reachable:
            return None
        work = partial(self._namespace.nearest, vectors=np.stack(vectors), among=among, count=count)
        query = in_thread(partial(self._place.read, work))
        try:
            return query.result(QUERY_SECONDS)[0]
        except (TimeoutError, MprError):
            self._slow_query = query  # type: ignore[assignment]
            return None

    @property
    def _serves(self) -> bool:
        return time.monotonic() - self.read_at <= self._max_stale

    @property
    def _database_patience(self) -> float:
        return SILENCE_SECONDS if self._held else READ_SECONDS

    @property
    def _database_is_down(self) -> bool:
        running = 0 if (began := self._counter.began) is None else time.monotonic() - began
        return self._counter.fails_slowly or running >= self._database_patience

    def _is_silent(self) -> bool:
        return self._place is not None and self._place.silence() >= SILENCE_SECONDS

    def _worth_waiting(self, serves: bool) -> bool:
        follower = self._follower
        if follower.fails_slowly or (began := follower.began) is None or self._place is None:
            return not follower.fails_slowly
        if not serves:
            return self._place.silence() < READ_SECONDS
        # Catching up after an outage is part of that outage.
        limit = SILENCE_SECONDS if follower.fault else READ_SECONDS
        return not self._is_silent() and time.monotonic() - began < limit

    def _count_quickly(self, since: float) -> None:
        """The rules hold without their counts, so a database that is down only leaves them old."""
        counter, fault = self._counter, None
        if not any(each.remote for each in self._databases):
            try:
                self._read_databases()
            except StorageError as error:
                fault = str(error)
        elif since == -math.inf or counter.done_at < since:
            if not self._database_is_down:
                wait([counter.ask()], self._database_patience)
            fault = counter.fault[1] if counter.fault else None
        if fault:
            self._warn("counts", f"{fault} Until then the rules' counts stay as they were.")
        else:
            self._warned.discard("counts")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", message)

    # Writing.

    def create(self) -> str:
        if self._head is None:
            self._put({}, {})
        assert self._head
        return self._head.generation

    def add_revisions(self, rules: Sequence[StoredRule], vectors: Mapping[str, Vector]) -> None:
        before, vectors = self.snapshot, {**self.snapshot.vectors, **vectors}
        number = before.revisions[-1].write.number + 1 if before.revisions else 1
        write = Write(number, now(), uuid.uuid4().hex[:12], len(rules))
        new = [Revision.of(rule, write) for rule in rules]
        after = before.with_rules([*before.revisions, *new], vectors, before.embedder)
        new = [each._replace(write=write._replace(version=after.version)) for each in new]
        if self._place is None:
            self.create()
            with self._merging:
                revisions = [*before.revisions, *new]
                self.snapshot = self.snapshot.with_rules(revisions, vectors, before.embedder)
            return
        history, added = _by_rule(after.revisions), _by_rule(new)
        self._put({id: Row.of(added[id], history[id], vectors) for id in added}, {})
        # Of two writers at once, the later may have left its own revision on show.
        for _ in range(3):
            if behind := self._behind():
                self._put(behind, {})

    def add(self, evidence: Entries, items: Items) -> None:
        """Store in SQL, and let the other machines know before returning."""
        generation = self.create()
        self._adopt()
        self._own.add(generation, self._key, evidence, items)
        self._read_databases()
        if self._place:
            self._place.patiently(self._post)

    def note(self, evidence: Entries) -> None:
        """Store in SQL, and let the other machines know soon. What a remote database does not
        take raises, and is tried again for as long as this process lives."""
        try:
            self._note(evidence)
        except StorageError:
            if self._own.remote and (generation := self.generation):
                self._unsaved.append((generation, evidence))
                self._poster.poke()
            raise

    def _note(self, evidence: Entries) -> None:
        if self._database_is_down:
            silent = f"The database of the memory {self.name} does not answer."
            raise StorageError(fault[1] if (fault := self._counter.fault) else silent)
        if generation := self.generation or self._find_generation():
            if isinstance(self._place, Folder) and not self._place.root.exists():
                raise self._vanished()
            self._own.add(generation, self._key, evidence, {})
            if self._posts or (self._head and self._head.was_old):
                self._poster.poke()

    def remember_tools(self, tools: Mapping[str, Tool], create: bool) -> None:
        with self._merging:
            met = merged("tools", [*self._met.items(), *tools.items()])
            if any(_schemas(met[name]) != _schemas(self._met.get(name)) for name in tools):
                self._met = met
        self._create_for_tools |= create
        if self._tools_due():
            if self._head and not self._own.remote:
                with suppress(MprError):
                    self._store_tools()
            if self._place and (self._posts or self._tools_due()):
                # The poster may first run as the program ends, when this import would fail.
                import chromadb  # noqa: F401

                self._poster.poke()

    def tools(self) -> dict[str, Tool]:
        return merged("tools", [*self.snapshot.tools.items(), *self._met.items()])

    def purge(self) -> None:
        ended = [each for each in [self.generation] if each]
        if self._place:
            ended = self._place.patiently(partial(self._place.purge, self._namespace, ended))
            legacy.clear_spool(self._spool)
        with self._exchanging:
            self._existed = True
            self._apply(Update(), None, time.monotonic())
        for database in self._databases:
            for generation in {*ended, *database.generations(self._key)}:
                database.delete(generation)

    def stop(self) -> None:
        for worker in (self._follower, self._counter, self._poster):
            worker.stop()

    def close(self) -> None:
        finish([self._follower, self._counter, self._poster])
        for each in (self._place, *self._databases):
            if each is not None:
                each.close()

    # Chroma.

    def _confirm(self) -> bool:
        """Whether it is certain, without asking Chroma, that nothing there has changed."""
        began, place = time.monotonic(), self._place
        settled = place is None or (self._frozen and self._head is not None)
        if settled or (place and self._stamp is not None and place.stamp() == self._stamp):
            self.read_at = began
            return True
        return False

    def _follow(self) -> None:
        if self._confirm():
            return
        thorough = time.monotonic() - self._checked_at > CHECK_SECONDS
        self._pull(thorough)
        if thorough:
            self._checked_at = time.monotonic()

    def _cursor(self) -> Cursor:
        etags = [record.etag for record in self._records.values() if record.etag]
        return Cursor(self._head, etags, {name: s.stamp for name, s in self._posted.items()})

    def _pull(self, thorough: bool = False) -> None:
        assert self._place
        with self._exchanging:
            began, cursor = time.monotonic(), self._cursor()
            work = partial(self._namespace.read, cursor=doubting(cursor) if thorough else cursor)
            update, stamp = self._place.read(work)
            update = update or Update()
            if self._frozen and update.head is None:
                raise self.not_found()
            self._refuse_loss(update)
            if update.head is None and not self._place_is_used:
                self._place_is_used = self._place.holds_a_memory()
            self._apply(update, stamp, began)
            if update.unmigrated and not self._read_only:
                try:
                    self._write({}, {})
                except StorageError as error:
                    self._warn("migration", f"{error} It is read in its old format for now.")

    def _put(self, rows: Mapping[str, Row], summaries: Summaries) -> None:
        if self._place:
            self._place.patiently(partial(self._write, rows, summaries))
        elif self._head is None:
            self._head = Head(uuid.uuid4().hex, self.snapshot.embedder)

    def _write(self, rows: Mapping[str, Row], summaries: Summaries) -> None:
        assert self._place
        with self._exchanging:
            began, embedder = time.monotonic(), self.snapshot.embedder
            what = {"cursor": self._cursor(), "rows": rows, "summaries": summaries}
            work = partial(self._namespace.write, embedder=embedder, **what)  # type: ignore[arg-type]
            update, stamp = self._place.write(work, len(rows))
            self._apply(update, stamp, began)

    def _behind(self) -> dict[str, Row]:
        with self._merging:
            history, vectors = _by_rule(self.snapshot.revisions), self.snapshot.vectors
            ids = [id for id in history if self._records[id].shows != shows(standing(history[id]))]
        return {id: Row.of((), history[id], vectors) for id in ids}

    def _apply(self, update: Update, stamp: bytes | None, began: float) -> None:
        with self._merging:
            snapshot, head = self.snapshot, update.head
            if head is None or head.generation != self.generation:
                snapshot, self._records, self._posted, self._held = self._empty, {}, {}, {}
            if head and update.records is not None:
                found = {id: new or self._records.get(id) for id, new in update.records.items()}
                self._records = {id: record for id, record in found.items() if record}
                records = self._records.values()
                revisions = [each for record in records for each in record.revisions]
                vectors = {text: v for record in records for text, v in record.vectors.items()}
                snapshot = snapshot.with_rules(revisions, vectors, head.embedder)
            if update.summaries is not None:
                self._posted = {k: new or self._posted[k] for k, new in update.summaries.items()}
            self._head, self._existed = head, self._existed or head is not None
            self.snapshot = self._summed(snapshot)
            self._stamp, self.read_at = stamp, max(began, self.read_at)

    def _refuse_loss(self, update: Update) -> None:
        """Taking a lost memory for an empty one would turn every constraint off."""
        assert self._place
        if (old := self.generation) is None or (update.head and update.head.generation == old):
            return
        if self._place.purged(self._namespace, old):
            with suppress(StorageError):
                self._own.delete(old)
        elif update.head is None or (self._records and not update.records):
            raise self._vanished()

    def _vanished(self) -> StorageError:
        return StorageError(
            f"The memory {self.name} has vanished or come back empty, and was not purged. "
            "Restore it, or restart this process to go on without its rules."
        )

    def _find_generation(self) -> str | None:
        """In an outage, a new process may still be told how an earlier turn went."""
        try:
            self.current(0)
        except StorageError:
            if len(known := self._own.generations(self._key)) != 1:
                raise
            return known[0]
        return self.generation

    # SQL.

    def _read_databases(self) -> None:
        if (generation := self.generation) is None:
            return
        with self._counting:
            if self._frozen and self._held:
                return
            if not self._spool_read and self._head and self._head.was_old:
                self._take_spool(generation)
            self._reread(generation, self._databases)
        if self._posts and (self._unposted() or self._tools_due()):
            self._poster.poke()

    def _reread(self, generation: str, databases: Sequence[Database]) -> None:
        before = self._held
        held = before | {db: db.read(generation, before.get(db, Held())) for db in databases}
        with self._merging:
            if generation == self.generation and held != before:
                self._held = held
                self.snapshot = self._summed(self.snapshot)

    def _summed(self, snapshot: Snapshot) -> Snapshot:
        """A database of our own is read at first hand, and not by what it has posted."""
        ours = {held.source for held in self._held.values()}
        summaries = {name: each for name, each in self._posted.items() if name[0] not in ours}
        for held in self._held.values():
            # Under another name, so that a snapshot made from the post alone is not kept.
            summaries |= {(f"{id} here", kind): each for (id, kind), each in held.summaries.items()}
        evidence = partial(self._evidence, self.generation or "", self._held)
        return snapshot.with_summaries(summaries, evidence)

    def _evidence(self, generation: str, held: Mapping[Database, Held], id: str) -> list[Evidence]:
        self._adopt()
        found: dict[str, Evidence] = {}
        for database in self._databases:
            for episode, each in database.evidence(
                generation, id, held.get(database, Held()).serial
            ).items():
                if episode not in found or each.late >= found[episode].late:
                    found[episode] = each
        return [found[episode] for episode in sorted(found)]

    def _unposted(self) -> Summaries:
        summaries, posted = self._held.get(self._own, Held()).summaries, self._posted
        stamps = {name: posted[name].stamp for name in summaries if name in posted}
        return {name: each for name, each in summaries.items() if stamps.get(name) != each.stamp}

    def _post(self) -> None:
        """Twice, since our post may have replaced a newer one from another process."""
        for _ in range(2 if self._posts else 0):
            if summaries := self._unposted():
                self._write({}, summaries)
                self._read_databases()

    def _post_soon(self) -> None:
        try:
            self._follow()
            if self._create_for_tools and not self._existed:
                self._write({}, {})
            self._adopt()
            self._store_unsaved()
            self._store_tools()
            self._read_databases()
            self._post()
        except MprError as error:
            self._warn("post", f"Other machines do not see this one's counts for now. {error}")
            raise
        self._warned.discard("post")

    def _store_unsaved(self) -> None:
        while self._unsaved:
            generation, evidence = self._unsaved[0]
            if generation == self.generation:
                self._own.add(generation, self._key, evidence, {})
            self._unsaved.popleft()

    def _tools_due(self) -> bool:
        possible = self._head is not None or (self._create_for_tools and not self._existed)
        stored = self._tools_stored == (self.generation, self._met)
        return possible and bool(self._met) and not stored and not self._read_only

    def _store_tools(self) -> None:
        if (generation := self.generation) and self._tools_due():
            met = self._met
            self._own.add(generation, self._key, (), {"tools": list(met.items())})
            self._tools_stored = generation, met

    # Formats 1 and 2.

    def _adopt(self, always: bool = False) -> None:
        """Copy the old log's evidence into our database, so that no episode counts twice."""
        head, place = self._head, self._place
        if not (head and head.was_old and place):
            return
        asked = [self._own] if always or not self._read_only else self._databases
        if any(self._held.get(database, Held()).adopted for database in asked):
            return
        log = place.patiently(partial(place.read, self._namespace.old_log))[0] or legacy.Log()
        evidence = [(id, each) for (id, _), each in log.evidence.items()]
        self._own.adopt(head.generation, self._key, evidence, log.versions)
        with self._counting:
            self._reread(head.generation, [self._own] if self._held else self._databases)

    def _take_spool(self, generation: str) -> None:
        if notes := legacy.read_spool(self._spool, generation):
            self._own.add(generation, self._key, [e for each in notes.values() for e in each], {})
            self._adopt(always=True)
            self._reread(generation, self._databases)
            for file in () if self._read_only else notes:
                file.unlink(missing_ok=True)
        self._spool_read = True


def _place_at(location: str | Path | None, namespace: str, frozen: bool) -> Folder | Server | None:
    if location is None:
        return None
    if sql.is_url(location):
        return Server(str(location).strip())
    if not str(location).strip():
        raise InputError("The memory's location is empty. Give a folder or a URL.")
    return Folder(Path(location), namespace, frozen)


def _by_rule(revisions: Sequence[Revision]) -> dict[str, list[Revision]]:
    found: dict[str, list[Revision]] = {}
    for revision in revisions:
        found.setdefault(revision.rule.id, []).append(revision)
    return found


def _schemas(tool: Tool | None) -> object:
    return tool and {key: value for key, value in tool.items() if key != "description"}
