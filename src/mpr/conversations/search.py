"""Listing, searching and counting recorded turns. None as a namespace means all of them."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple, cast

import sqlalchemy as sa

from mpr import sql
from mpr.conversations import tables
from mpr.conversations.model import Conversation
from mpr.conversations.store import ConversationStore, thread_key
from mpr.conversations.tables import folded, own_part, turns, uses
from mpr.conversations.values import parse
from mpr.records import Decision, Json
from mpr.rule import key_of

Standing = Literal["passed", "failed", "unjudged"]
_other = turns.alias("other")
_SAME_THREAD = (_other.c.space == turns.c.space) & (_other.c.branch == turns.c.branch)


class ThreadRow(NamedTuple):
    """A line of turns. A retry or a fork starts another, and so does a summary of the messages."""

    id: str
    """Its last turn's."""
    namespace: str
    verdict: Standing
    """It failed if a turn did, and passed if all did."""
    time: str
    request: str
    turns: int
    held: int
    tools: list[str]
    rules: list[str]


class Totals(NamedTuple):
    threads: int
    turns: int
    calls: int
    passed: int
    """Threads, as are the next two."""
    failed: int
    unjudged: int
    verdicts: int
    """Turns that have one."""


class Turn(NamedTuple):
    id: str
    start: int
    """Where it begins among the thread's events."""
    facts: Json
    """Whichever are known of time, actor, recalled, held_out, stop and a `Judgement`'s fields."""
    decisions: list[Decision]
    reflection: str


def threads(
    store: ConversationStore,
    namespace: str | None,
    *,
    verdict: str = "",
    tool: str = "",
    rule: str = "",
    also: Collection[str] = (),
    since: str = "",
    until: str = "",
    held: bool = False,
    search: Sequence[str] = (),
    limit: int = 100,
    offset: int = 0,
) -> list[ThreadRow]:
    """Newest first. `since` and `until` are days, and both count. Each word or phrase of `search`
    must occur, in any case, in a message, a call or a comment, but not in the system prompt.
    The turns whose ids are in `also` count as having met `rule`."""
    tests = [~_some(_other.c.seq > turns.c.seq), _within(namespace)]
    failed, unjudged = (_some(_other.c.standing == each) for each in ("failed", "unjudged"))
    if verdict:
        by = {"failed": failed, "unjudged": ~failed & unjudged, "passed": ~failed & ~unjudged}
        tests.append(by[verdict])
    if tool:
        tests.append(_some((uses.c.turn == _other.c.seq) & (uses.c.tool == tool)))
    if rule:
        # Written into the statement, since there may be more ids than it can have parameters.
        ids = sa.bindparam("also", list(also), sa.Text, expanding=True, literal_execute=True)
        met = _other.c.rules.contains(f" {rule} ", autoescape=True)
        tests.append(_some(met | _other.c.id.in_(ids) if also else met))
    if since or until:
        day = sa.func.substr(_other.c.time, 1, 10)
        tests.append(_some(day.between(since or "0000", until or "9999")))
    if held:
        tests.append(_some(_other.c.held > 0))
    tests += [_some(_other.c.words.contains(folded(each), autoescape=True)) for each in search]
    page = sa.select(turns.c.seq).where(*tests).order_by(turns.c.seq.desc())
    return _described(store, [row.seq for row in store.rows(page.limit(limit).offset(offset))])


def find(store: ConversationStore, namespace: str | None, name: str) -> list[ThreadRow]:
    """The threads that a run id, the host's thread id or the start of a run id names: up to 3."""
    name = "".join(each if each.isprintable() else " " for each in name)
    # The range lets SQLite use its index. PostgreSQL may sort text in another order.
    starts: sa.ColumnElement[bool] = sa.func.substr(turns.c.id, 1, len(name)) == name
    if store.folder:
        starts &= turns.c.id.between(name, f"{name}~")
    for test in (turns.c.id == name, turns.c.thread == thread_key(name), starts) if name else ():
        last = sa.select(sa.func.max(_other.c.seq)).where(_SAME_THREAD).scalar_subquery()
        query = sa.select(last.label("last"), turns.c.space).where(test).distinct()
        if namespace is not None:
            query = query.where(turns.c.space + "" == key_of(namespace))
        if rows := store.rows(query.order_by(sa.desc("last")).limit(3)):
            if test is not starts:  # A thread that was retried is found by its newest line.
                rows = list({row.space: row for row in reversed(rows)}.values())
            return _described(store, [row.last for row in rows])
    return []


def turns_of(store: ConversationStore, namespace: str, run_id: str) -> list[Turn]:
    """The turns of `store.get(namespace, run_id)`, oldest first."""
    found, start = [], 0
    for row in store.chain(namespace, run_id):
        body, learned = parse(row.body), parse(row.learned).values()
        facts = {k: body[k] for k in ("time", "actor", "recalled", "held_out", "stop") if k in body}
        facts = {"time": row.time, **facts, **parse(row.verdict)}
        decisions = [decision for each in learned for decision in each["decisions"]]
        reflections = [each["lesson"]["reflection"] for each in learned if each.get("lesson")]
        found.append(Turn(row.id, start, facts, decisions, "".join(reflections[-1:])))
        start += len(body["events"])
    return found


def totals(store: ConversationStore, namespace: str | None) -> Totals:
    """This reads every turn's row."""
    rank = sa.case({"failed": 2, "unjudged": 1}, value=turns.c.standing, else_=0)
    sums = (sa.func.count().label("turns"), sa.func.sum(turns.c.calls).label("calls"))
    rated = sa.func.count().filter(turns.c.standing.in_(["passed", "failed"])).label("judged")
    each = sa.select(sa.func.max(rank).label("worst"), rated, *sums).where(_within(namespace))
    lines = each.group_by(turns.c.space, turns.c.branch).subquery()
    worst = (sa.func.count().filter(lines.c.worst == rank) for rank in (0, 2, 1))
    counted, called, judged = (sa.func.sum(lines.c[name]) for name in ("turns", "calls", "judged"))
    added = (sa.func.count(), counted, called, *worst, judged)
    rows = store.rows(sa.select(*added))
    return Totals(*(int(count or 0) for count in (rows[0] if rows else [0] * len(added))))


def tool_names(store: ConversationStore, namespace: str | None) -> list[str]:
    query = sa.select(uses.c.tool).where(uses.c.tool != "", _within(namespace, uses))
    return sorted(row.tool for row in store.rows(query.distinct()))


def stream(
    store: ConversationStore, namespace: str | None, since: str = ""
) -> Iterator[Conversation]:
    """Every turn with its own events alone, by thread and then by time, in little memory. A turn
    that a verdict on its whole thread covers has no verdict."""
    if not store.namespaces():
        return
    columns = [column for column in turns.c if column.name not in ("words", "learned")]
    query = sa.select(*columns).where(_within(namespace), turns.c.time >= since)
    with sql.reading(store.engine) as db:
        ordered = query.order_by(turns.c.space, turns.c.task, turns.c.seq)
        for row in db.execution_options(yield_per=500).execute(ordered):
            turn = cast(Json, own_part(row))
            for name in ("passed", "comment", "judged_by") if row.standing == "covered" else ():
                turn.pop(name, None)
            yield cast(Conversation, turn)


def _within(namespace: str | None, table: sa.Table = turns) -> sa.ColumnElement[bool]:
    return sa.true() if namespace is None else table.c.space == key_of(namespace)


def _some(test: sa.ColumnElement[bool]) -> sa.Exists:
    """Whether it holds for some turn of the thread."""
    return sa.exists().where(_SAME_THREAD, test).correlate(turns)


def _described(store: ConversationStore, last_turns: list[int]) -> list[ThreadRow]:
    names = ("seq", "id", "time", "request", "standing", "held", "rules")
    query = sa.select(turns.c.seq.label("last"), tables.namespaces.c.name, uses.c.tool)
    query = query.add_columns(*(_other.c[name] for name in names)).select_from(turns)
    query = query.join(_other, _SAME_THREAD).join(uses, uses.c.turn == _other.c.seq)
    query = query.join(tables.namespaces, tables.namespaces.c.space == turns.c.space)
    found: dict[int, list[Any]] = {seq: [] for seq in last_turns}
    for start in range(0, len(last_turns), 5000):
        page = query.where(turns.c.seq.in_(last_turns[start : start + 5000]))
        for row in store.rows(page.order_by(_other.c.seq)):
            found[row.last].append(row)
    return [_thread_row(rows) for rows in found.values() if rows]


def _thread_row(rows: Sequence[Any]) -> ThreadRow:
    own = [row for row in rows if not row.tool]
    standings = {row.standing for row in own}
    worst: tuple[Standing, ...] = ("failed", "unjudged")
    return ThreadRow(
        id=own[-1].id,
        namespace=parse(own[-1].name),
        verdict=next((each for each in worst if each in standings), "passed"),
        time=own[-1].time,
        request=own[0].request,
        turns=len(own),
        held=sum(row.held for row in own),
        tools=list(dict.fromkeys(row.tool for row in rows if row.tool)),
        rules=sorted({rule for row in own for rule in row.rules.split()}),
    )
