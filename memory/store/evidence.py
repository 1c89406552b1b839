"""Evidence in SQL, with running summaries so that no reader has to add it up.

Every row belongs to a generation: one life of one namespace, which a purge ends.
"""

import json
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import sqlalchemy as sa

from mpr import sql
from mpr.forks import renew_after_fork
from mpr.memory.store.snapshot import FORMAT, Summaries, Summary, check_format, counts_of, merged
from mpr.rule import Evidence

FILE = "evidence.sqlite3"
_PAGE = 400

Entries = Sequence[tuple[str, Evidence]]
Items = Mapping[str, Sequence[tuple[str, Any]]]
"""By kind, the keys and values to merge into its summary."""


class _AnyText(sa.TypeDecorator[str]):
    """Escaped, since PostgreSQL refuses a NUL, and both refuse half of a surrogate pair."""

    impl, cache_ok = sa.Text, True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str:
        return json.dumps(value)[1:-1]

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return json.loads(f'"{value}"')


TABLES = sa.MetaData()
MEMORIES = sa.Table(
    "mpr_rule_memories",
    TABLES,
    sa.Column("generation", sa.Text, primary_key=True),
    sa.Column("format", sa.Integer, nullable=False),
    sa.Column("place", sa.Text, nullable=False),
    sa.Column("source", sa.Text, nullable=False),  # Tells this database's counts from others'.
    sa.Column("serial", sa.BigInteger, nullable=False),  # How many transactions changed it.
    sa.Column("adopted", sa.Boolean, nullable=False),
)
# Only ever added to, so that a snapshot can read it as it stood. The highest serial stands.
EVIDENCE = sa.Table(
    "mpr_rule_evidence",
    TABLES,
    sa.Column("generation", sa.Text, primary_key=True),
    sa.Column("rule", _AnyText, primary_key=True),
    sa.Column("episode", _AnyText, primary_key=True),
    sa.Column("serial", sa.BigInteger, primary_key=True),
    sa.Column("entry", sa.Text, nullable=False),
    sqlite_with_rowid=False,
)
SUMMARIES = sa.Table(
    "mpr_rule_summaries",
    TABLES,
    sa.Column("generation", sa.Text, primary_key=True),
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("key", _AnyText, primary_key=True),
    sa.Column("serial", sa.BigInteger, nullable=False),
    sa.Column("value", sa.Text, nullable=False),
    sa.Index("mpr_rule_summaries_serial", "generation", "serial"),
)
# The rules behind each version that was handed out, for a rollback.
VERSIONS = sa.Table(
    "mpr_rule_versions",
    TABLES,
    sa.Column("generation", sa.Text, nullable=False),
    sa.Column("version", sa.Text, nullable=False),
    sa.Column("rules_version", sa.Text, nullable=False),
)

_HEAD = MEMORIES.select().where(MEMORIES.c.generation == sa.bindparam("generation"))


@dataclass(frozen=True, eq=False)
class Held:
    """What a database held of one generation after one transaction."""

    source: str = ""
    serial: int = 0
    adopted: bool = False
    summaries: Summaries = field(default_factory=dict)


class Database:
    """A SQLite file, a PostgreSQL URL, or None for this process. The first write creates it.

    It holds no customer's words, and whoever may read a memory's rules may read their counts.
    """

    def __init__(self, location: str | Path | None, read_only: bool = False) -> None:
        self.remote = location is not None and sql.is_url(location)
        self._file = None if location is None or self.remote else Path(location)
        self._engine = sql.engine_for(location, read_only=read_only, private=False)
        self._inode: tuple[int, int] | None = None
        self._has_tables = False
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        self._creating = threading.Lock()

    def read(self, generation: str, before: Held) -> Held:
        """It fetches only what has changed since `before`."""
        with self._reading() as db:
            if (
                db is None
                or (head := db.execute(_HEAD, {"generation": generation}).first()) is None
            ):
                return Held() if before.source else before
            check_format(head.format, sql.name_of(self._engine))
            if head.source != before.source or head.serial < before.serial:
                before = Held()
            if head.serial == before.serial:
                return before
            newer = SUMMARIES.c.generation == generation, SUMMARIES.c.serial > before.serial
            rows = db.execute(SUMMARIES.select().where(*newer).order_by("serial")).all()
        changed = defaultdict(list)
        for row in rows:
            changed[head.source, row.kind].append(row)
        summaries = dict(before.summaries)
        for name, new in changed.items():
            old = summaries[name].values if name in summaries else {}
            values = {**old, **{row.key: json.loads(row.value) for row in new}}
            summaries[name] = Summary(str(new[-1].serial), values)
        # A transaction may have ended between the two statements.
        serial = max([head.serial, *(row.serial for row in rows)])
        return Held(head.source, serial, head.adopted, summaries)

    def evidence(self, generation: str, rule: str, serial: int) -> dict[str, Evidence]:
        """By episode, as it stood after the transaction `serial`."""
        c = EVIDENCE.c
        query = sa.select(c.entry).where(c.generation == generation, c.rule == rule)
        query = query.where(c.serial <= serial).order_by(c.episode, c.serial)
        with self._reading() as db:
            entries = () if db is None else map(_parsed, db.scalars(query).all())
            return {each.episode: each for each in entries}

    def add(self, generation: str, place: str, evidence: Entries, items: Items) -> None:
        """An episode counts once for a rule. Only a `late` entry replaces the one that stands."""
        with self._writing(generation, place) as (db, serial):
            stored = _standing(db, generation, evidence)
            new: dict[tuple[str, str], Evidence] = {}
            for id, each in evidence:
                key = id, each.episode
                if (old := new.get(key, stored.get(key))) is None or (each.late and each != old):
                    new[key] = each
            counts = [(id, counts_of(id, each)) for (id, _), each in new.items()]
            counts += [(key[0], counts_of(key[0], stored[key], -1)) for key in new if key in stored]
            _insert(db, generation, serial, [(id, each) for (id, _), each in new.items()])
            if not _summarise(db, generation, serial, {**items, "counts": counts}):
                db.rollback()

    def adopt(
        self, generation: str, place: str, evidence: Entries, versions: Mapping[str, str]
    ) -> None:
        """Take in, once, an old format's evidence, whose counts Chroma holds already."""
        with self._writing(generation, place) as (db, serial):
            if db.execute(_HEAD, {"generation": generation}).one().adopted:
                return
            ours = _standing(db, generation, evidence)
            twice = [(id, counts_of(id, e, -1)) for id, e in evidence if (id, e.episode) in ours]
            _insert(db, generation, 0, evidence)
            _summarise(db, generation, serial, {"counts": twice})
            _insert_versions(db, generation, versions)
            this = MEMORIES.c.generation == generation
            db.execute(MEMORIES.update().where(this).values(adopted=True))

    def add_version(self, generation: str, version: str, rules_version: str) -> None:
        self._create()
        with sql.writing(self._engine) as db:
            _insert_versions(db, generation, {version: rules_version})

    def versions(self, generation: str, start: str) -> dict[str, str]:
        """Each version that starts so, with its `rules_version`."""
        c = VERSIONS.c
        wanted = c.generation == generation, sa.func.substr(c.version, 1, len(start)) == start
        with self._reading() as db:
            rows = () if db is None else db.execute(VERSIONS.select().where(*wanted))
            return {row.version: row.rules_version for row in rows}

    def generations(self, place: str) -> list[str]:
        query = sa.select(MEMORIES.c.generation).where(MEMORIES.c.place == place)
        with self._reading() as db:
            return [] if db is None else list(db.scalars(query))

    def delete(self, generation: str) -> None:
        if self._exists():
            with sql.writing(self._engine, lock=f"mpr evidence {generation}") as db:
                for table in TABLES.tables.values():
                    db.execute(table.delete().where(table.c.generation == generation))
            if self._file:
                with sql.reading(self._engine) as db:
                    db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        if self._file or self.remote:
            self._engine.pool.dispose()

    def _exists(self) -> bool:
        if self._file:
            try:
                inode = (found := self._file.stat()).st_dev, found.st_ino
            except OSError:
                inode = None
            # Open connections would go on using a file that was deleted, or replaced by a copy.
            if inode != self._inode:
                self._engine.pool.dispose()
                self._inode, self._has_tables = inode, False
            if inode is None:
                return False
        if not self._has_tables and (self._file or self.remote):
            with sql.reading(self._engine) as db:
                self._has_tables = sa.inspect(db).has_table(MEMORIES.name)
        return self._has_tables

    def _create(self) -> None:
        with self._creating:
            if not self._exists():
                sql.create_tables(self._engine, TABLES)
                self._has_tables = True

    @contextmanager
    def _reading(self) -> Iterator[sa.Connection | None]:
        if not self._exists():
            yield None
            return
        with sql.reading(self._engine) as db:
            yield db

    @contextmanager
    def _writing(self, generation: str, place: str) -> Iterator[tuple[sa.Connection, int]]:
        if not self._exists():
            self._create()
        row = {"generation": generation, "format": FORMAT, "place": place, "serial": 1}
        with sql.writing(self._engine, lock=f"mpr evidence {generation}") as db:
            if (head := db.execute(_HEAD, {"generation": generation}).first()) is None:
                db.execute(MEMORIES.insert(), row | {"source": uuid.uuid4().hex, "adopted": False})
            else:
                check_format(head.format, sql.name_of(self._engine))
                this = MEMORIES.c.generation == generation
                db.execute(MEMORIES.update().where(this), {"serial": head.serial + 1})
            yield db, head.serial + 1 if head else 1


_open: "WeakValueDictionary[tuple[str | Path, bool], Database]" = WeakValueDictionary()


def database_at(location: str | Path, read_only: bool) -> Database:
    """A service's many namespaces share one pool of connections."""
    key = location, read_only
    return _open.get(key) or _open.setdefault(key, Database(location, read_only))


def _parsed(entry: str) -> Evidence:
    return Evidence.model_validate(json.loads(entry))


def _pages(keys: Iterable[str]) -> Iterator[list[str]]:
    listed = list(keys)
    return (listed[start : start + _PAGE] for start in range(0, len(listed), _PAGE))


def _standing(db: sa.Connection, generation: str, of: Entries) -> dict[tuple[str, str], Evidence]:
    c, found = EVIDENCE.c, {}
    for start in range(0, len(of), _PAGE):
        page = of[start : start + _PAGE]
        rules, episodes = {id for id, _ in page}, {each.episode for _, each in page}
        wanted = c.generation == generation, c.rule.in_(rules), c.episode.in_(episodes)
        for row in sorted(db.execute(EVIDENCE.select().where(*wanted)), key=lambda r: r.serial):
            found[row.rule, row.episode] = _parsed(row.entry)
    return found


def _insert(db: sa.Connection, generation: str, serial: int, evidence: Entries) -> None:
    rows = [
        {"generation": generation, "rule": id, "episode": each.episode, "serial": serial}
        | {"entry": json.dumps(each.model_dump(exclude_defaults=True))}
        for id, each in evidence
    ]
    if rows:
        db.execute(EVIDENCE.insert(), rows)


def _insert_versions(db: sa.Connection, generation: str, versions: Mapping[str, str]) -> None:
    rows = [
        {"generation": generation, "version": version, "rules_version": rules_version}
        for version, rules_version in versions.items()
    ]
    if rows:
        db.execute(VERSIONS.insert(), rows)


def _summarise(db: sa.Connection, generation: str, serial: int, items: Items) -> bool:
    """Whether anything changed."""
    c, rows = SUMMARIES.c, []
    for kind, new in items.items():
        old: dict[str, Any] = {}
        for page in _pages({key for key, _ in new}):
            wanted = c.generation == generation, c.kind == kind, c.key.in_(page)
            found = db.execute(sa.select(c.key, c.value).where(*wanted))
            old |= {key: json.loads(value) for key, value in found}
        rows += [
            {"generation": generation, "kind": kind, "key": key, "serial": serial}
            | {"value": json.dumps(value)}
            for key, value in merged(kind, [*old.items(), *new]).items()
            if value != old.get(key)
        ]
    if rows:
        insert = sql.insert(db, SUMMARIES)
        changes = {"serial": insert.excluded.serial, "value": insert.excluded.value}
        keys = list(SUMMARIES.primary_key)
        db.execute(insert.on_conflict_do_update(index_elements=keys, set_=changes), rows)
    return bool(rows)
