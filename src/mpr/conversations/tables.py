"""The tables of recorded conversations, format 2, and how a conversation becomes rows."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NotRequired, cast

import sqlalchemy as sa
from typing_extensions import TypedDict

from mpr import sql
from mpr.conversations.model import REPLY, Conversation, Event, Tool, calls_in, holders, searched
from mpr.conversations.redaction import Redactor, mentions
from mpr.conversations.values import dump, parse
from mpr.conversations.values import whole as encodable
from mpr.records import Json
from mpr.rule import digest, key_of

FORMAT = 2
FILE = "conversations.sqlite3"

metadata = sa.MetaData()
_Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")

settings = sa.Table(
    "mpr_turn_settings",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
)

# In every table, `space` is the key of a namespace.
namespaces = sa.Table(
    "mpr_turn_namespaces",
    metadata,
    sa.Column("space", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
)

turns = sa.Table(
    "mpr_turns",
    metadata,
    sa.Column("seq", _Serial, primary_key=True),
    sa.Column("space", sa.Text, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("time", sa.Text, nullable=False),
    sa.Column("task", sa.Text, nullable=False),
    sa.Column("thread", sa.Text, comment="A digest of the host's thread id."),
    sa.Column("previous", sa.BigInteger, comment="The turn whose events come before these."),
    sa.Column("branch", sa.Text, nullable=False, comment="Its first turn's id. A retry forks."),
    sa.Column("start", sa.Integer, nullable=False, comment="How many events come before these."),
    sa.Column("size", sa.Integer, nullable=False, comment="How many there are with these."),
    sa.Column("digest", sa.Text, nullable=False, comment="Of all those events."),
    sa.Column("tools_digest", sa.Text, nullable=False),
    sa.Column("masks", sa.Text, nullable=False, comment="Of the thread's secrets so far."),
    sa.Column("standing", sa.Text, nullable=False, comment="Or `covered` by a later verdict."),
    sa.Column("held", sa.Integer, nullable=False),
    sa.Column("calls", sa.Integer, nullable=False),
    sa.Column("rules", sa.Text, nullable=False, comment="Their ids, between spaces."),
    sa.Column("shadow", sa.Text, nullable=False, comment="Those that would have held a call."),
    sa.Column("request", sa.Text, nullable=False, comment="How the thread's first one begins."),
    sa.Column("verdict", sa.Text, nullable=False, comment="JSON: a `Judgement`, or {}."),
    sa.Column("learned", sa.Text, nullable=False, comment="JSON: what each verdict taught."),
    sa.Column("body", sa.Text, nullable=False, comment="JSON: a Conversation of the new events."),
    sa.Column("words", sa.Text, nullable=False, comment="What a search reads."),
    sa.Index("mpr_turns_id", "id", "space", unique=True),
    sa.Index("mpr_turns_time", "time"),
    sa.Index("mpr_turns_space", "space", "seq"),
    sa.Index("mpr_turns_branch", "space", "branch", "seq", "standing", "calls"),
    sa.Index("mpr_turns_digest", "digest", "seq"),
    sa.Index("mpr_turns_thread", "thread", "seq"),
    sqlite_autoincrement=True,
)

# A row for each tool that a turn called, and one named "" for every turn. With it, finding the
# newest failures that called one tool costs the same in any history.
uses = sa.Table(
    "mpr_turn_uses",
    metadata,
    sa.Column("turn", sa.ForeignKey(turns.c.seq, ondelete="CASCADE"), primary_key=True),
    sa.Column("tool", sa.Text, primary_key=True),
    sa.Column("space", sa.Text, nullable=False),
    sa.Column("standing", sa.Text, nullable=False),
    sa.Index("mpr_turn_uses_tool", "space", "tool", "standing", "turn"),
)

# The calls that were allowed, for the other requests that run on their thread at the same time.
calls = sa.Table(
    "mpr_turn_calls",
    metadata,
    sa.Column("seq", _Serial, primary_key=True),
    sa.Column("space", sa.Text, nullable=False),
    sa.Column("thread", sa.Text, nullable=False),
    sa.Column("run", sa.Text, nullable=False),
    sa.Column("call", sa.Text, nullable=False),
    sa.Column("time", sa.Text, nullable=False),
    sa.Column("ended", sa.Double, comment="When its turn was saved, in epoch seconds."),
    sa.Column("body", sa.Text, nullable=False),
    sa.Index("mpr_turn_calls_call", "space", "run", "call", unique=True),
    sa.Index("mpr_turn_calls_time", "time"),
    sa.Index("mpr_turn_calls_thread", "space", "thread"),
    sqlite_autoincrement=True,
)

log_verdicts = sa.Table(
    "mpr_log_verdicts",
    metadata,
    sa.Column("space", sa.Text, primary_key=True),
    sa.Column("conversation", sa.Text, primary_key=True, comment="As JSON."),
    sa.Column("request", sa.Text, primary_key=True, comment="A digest: logs may share ids."),
    sa.Column("at", sa.Text, primary_key=True),
    sa.Column("body", sa.Text, nullable=False),
)

# Folders that quote conversations, such as a learning run's.
attached = sa.Table(
    "mpr_turn_folders",
    metadata,
    sa.Column("space", sa.Text, primary_key=True),
    sa.Column("host", sa.Text, primary_key=True),
    sa.Column("path", sa.Text, primary_key=True),
    sa.Column("time", sa.Text, nullable=False),
)

# A turn is saved after each of its calls, and building a statement costs more than running it.
_IS = (turns.c.id == sa.bindparam("id")) & (turns.c.space == sa.bindparam("space"))
_LINKS = ("seq", "id", "task", "branch", "size", "digest", "tools_digest", "masks", "request")
LINK = sa.select(*(turns.c[name] for name in _LINKS))
LINKED, WHOLE = LINK.where(_IS), sa.select(turns).where(_IS)
SAVED = sa.select(turns.c.seq, turns.c.branch, turns.c.previous, turns.c.verdict).where(_IS)
_later = turns.alias("later")
_CONTINUED = sa.exists().where(
    _later.c.space == turns.c.space,
    _later.c.branch == turns.c.branch,
    _later.c.seq > turns.c.seq,
    _later.c.id != sa.bindparam("id"),
)
_IS_CONTINUED = sa.select(_CONTINUED).select_from(turns).where(turns.c.seq == sa.bindparam("seq"))
ENDING_IN = (
    LINK.add_columns(_CONTINUED.label("continued"))
    .where(turns.c.digest == sa.bindparam("digest"), turns.c.id != sa.bindparam("id"))
    # As an expression, so that SQLite does not prefer the index of a whole namespace.
    .where(turns.c.space + "" == sa.bindparam("space"))
    .order_by(turns.c.seq.desc())
    .limit(50)
)
_INSERT = turns.insert().returning(turns.c.seq)
_UPDATE = turns.update().where(turns.c.seq == sa.bindparam("which"))
_USES = uses.c.turn == sa.bindparam("which")
_DELETE_USES, _UPDATE_USES = uses.delete().where(_USES), uses.update().where(_USES)
END_CALLS = calls.update().where(
    calls.c.space == sa.bindparam("key"), calls.c.run == sa.bindparam("id")
)
_NAMESPACE = sa.select(namespaces).filter_by(space=sa.bindparam("space"))

Row = sa.Row[Any]


class Judgement(TypedDict):
    passed: bool
    comment: NotRequired[str]
    judged_by: NotRequired[Literal["person", "evaluator", "model"]]
    blamed: NotRequired[str]
    whole: NotRequired[bool]
    """It is about the whole thread up to this turn, and replaces the earlier turns' verdicts."""
    by: NotRequired[str]
    at: NotRequired[str]


def put_turn(
    db: sa.Connection, namespace: str, body: Conversation, before: Row | None, columns: Json
) -> None:
    """`body` is masked, and has only the new events. `columns` are those that it cannot give."""
    space, run_id, kept = key_of(namespace), body["id"], cast(Json, body.copy())
    verdict = {name: kept.pop(name) for name in Judgement.__annotations__ if name in kept}
    task = kept.pop("task", before.task if before else run_id)
    kept.pop("thread", None)
    tools_digest = hashlib.sha256(dump(kept.get("tools", {}))).hexdigest()[:16]
    if before and before.tools_digest == tools_digest:
        kept.pop("tools", None)
    own = body["events"][body.get("judged_from", 0) :]
    old = db.execute(SAVED, {"space": space, "id": run_id}).first()
    if old and (earlier := parse(old.verdict)).get("judged_by") == "person":
        verdict = earlier
    standing = _standing(verdict.get("passed"))
    forks = not before or db.execute(_IS_CONTINUED, {"seq": before.seq, "id": run_id}).scalar()
    row = {
        "space": space,
        "id": run_id,
        "time": now(),
        "task": task,
        "previous": before.seq if before else None,
        "branch": before.branch if before and not forks else run_id,
        "start": before.size if before else 0,
        "tools_digest": tools_digest,
        "standing": standing,
        "held": sum(call["status"] in ("refused", "challenged") for call in calls_in(own)),
        "calls": sum(call["name"] != REPLY for call in calls_in(own)),
        "rules": f" {' '.join(sorted({*body.get('recalled', ()), *rules_in(own)}))} ",
        "shadow": f" {' '.join({id_ for event in own for id_ in event.get('shadow', ())})} ",
        "verdict": as_json(verdict if "passed" in verdict else {}),
        "body": as_json(kept),
        "words": _words(body["events"], verdict),
        **columns,
        "request": storable(columns["request"][:300]),
    }
    if old is None:
        seq = db.execute(_INSERT, {"learned": "{}", **row}).scalar_one()
        if not db.execute(_NAMESPACE, {"space": space}).first():
            add = sql.insert(db, namespaces).on_conflict_do_nothing()
            db.execute(add, {"space": space, "name": as_json(namespace)})
    else:
        seq = old.seq
        db.execute(_UPDATE, {"which": seq, **row})
    _put_uses(db, space, seq, own, standing)


def put_verdict(db: sa.Connection, row: Row, verdict: Judgement) -> None:
    body, standing = parse(row.body), _standing(verdict["passed"])
    judged = body["events"][body.get("judged_from", 0) :]
    if verdict.get("whole"):
        chain = db.execute(chain_to(turns.c.seq == row.seq)).all()
        judged = conversation_from(chain)["events"]
        for update in (_UPDATE, _UPDATE_USES) if chain[:-1] else ():
            db.execute(update, [{"which": each.seq, "standing": "covered"} for each in chain[:-1]])
    standing = "covered" if row.standing == "covered" else standing
    changes = {"verdict": as_json(verdict), "words": _words(body["events"], verdict)}
    db.execute(_UPDATE, {"which": row.seq, "standing": standing, **changes})
    _put_uses(db, row.space, row.seq, judged, standing)


def put_log_verdict(
    db: sa.Connection, space: str, id_: str, request: str, given: Json, at: str
) -> None:
    row = {"space": space, "conversation": as_json(id_), "request": request, "at": at}
    add = sql.insert(db, log_verdicts).on_conflict_do_nothing()
    db.execute(add, row | {"body": as_json(given)})


def conversation_from(chain: Sequence[Row], bodies: Sequence[Json] = ()) -> Conversation:
    """From the rows of consecutive turns. It is `partial` if any before the last is missing."""
    bodies = bodies or [parse(row.body) for row in chain]
    last, verdict = chain[-1], parse(chain[-1].verdict)
    events = [event for body in bodies for event in body["events"]]
    own = len(events) - len(bodies[-1]["events"]) + bodies[-1].get("judged_from", 0)
    found = {"time": last.time, **bodies[-1], "task": last.task, "events": events}
    found["judged_from"] = 0 if verdict.get("whole") else own
    found["tools"] = next((body["tools"] for body in reversed(bodies) if "tools" in body), {})
    found["partial"] = len(events) != last.size or any(body.get("partial") for body in bodies)
    found |= {name: verdict[name] for name in Conversation.__annotations__ if name in verdict}
    return cast(Conversation, found)


def own_part(row: Row) -> Conversation:
    body = parse(row.body)
    turn = conversation_from([row], [body])
    turn["events"] = turn["events"][body.get("judged_from", 0) :]
    del turn["judged_from"], turn["partial"]
    return turn


def tools_of(db: sa.Connection, row: Row) -> dict[str, Tool]:
    return conversation_from(db.execute(chain_to(turns.c.seq == row.seq)).all())["tools"]


def feedback_key(passed: bool, comment: str, whole: bool) -> str:
    """Feedback with this key is learned from once."""
    return digest([[passed, comment], whole])[:16]


def rules_in(events: Sequence[Event]) -> Iterator[str]:
    """The rules that held these calls and replies, or would have."""
    for event in events:
        yield from event.get("shadow", ())
        if event["type"] == "call":
            yield from holders(event)


def folded(text: str) -> str:
    """As a search compares it."""
    return " ".join(storable(text).casefold().split())


def is_turn(space: str, run_id: str) -> sa.ColumnElement[bool]:
    return (turns.c.id == storable(run_id)) & (turns.c.space == space)


def chain_to(last: sa.ColumnElement[bool]) -> sa.Select[Any]:
    links = sa.select(turns.c.seq, turns.c.previous).where(last).cte("links", recursive=True)
    earlier = sa.select(turns.c.seq, turns.c.previous).join(links, turns.c.seq == links.c.previous)
    wanted = sa.select(links.union(earlier).c.seq)
    columns = [column for column in turns.c if column is not turns.c.words]
    return sa.select(*columns).where(turns.c.seq.in_(wanted)).order_by(turns.c.start, turns.c.seq)


def _standing(passed: bool | None) -> str:
    return "unjudged" if passed is None else "passed" if passed else "failed"


def _put_uses(db: sa.Connection, space: str, seq: int, events: list[Event], standing: str) -> None:
    names = {"", *(storable(call["name"])[:200] for call in calls_in(events))}
    db.execute(_DELETE_USES, {"which": seq})
    rows = [{"turn": seq, "tool": name, "space": space, "standing": standing} for name in names]
    db.execute(uses.insert(), rows)


def mask_again(db: sa.Connection, space: str, run_id: str, redactor: Redactor) -> None:
    for row in db.execute(chain_to(is_turn(space, run_id))).all():
        body, verdict = parse(row.body), parse(row.verdict)
        if not mentions([body, verdict, row.request], redactor.secrets):
            continue
        body["events"] = [redactor.event(event) for event in body["events"]]
        if "comment" in verdict:
            verdict["comment"] = redactor.text(verdict["comment"])
        words = _words(body["events"], verdict)
        changes = {"body": as_json(body), "verdict": as_json(verdict), "words": words}
        changes["request"] = redactor.text(row.request)
        changes["learned"] = as_json(redactor.value(parse(row.learned)))
        db.execute(turns.update().filter_by(seq=row.seq).values(changes))


def _words(events: Sequence[Event], verdict: Mapping[str, Any]) -> str:
    def unescaped(text: str) -> str:
        return re.sub(r"(?:\\u[0-9a-fA-F]{4})+", lambda found: json.loads(f'"{found[0]}"'), text)

    texts = [*map(searched, events), verdict.get("comment", "")]
    return "\n".join(folded(unescaped(text)) for text in texts)


def as_json(value: Any) -> str:
    return dump(value).decode()


def storable(text: str) -> str:
    """PostgreSQL's text cannot hold a NUL, and neither database half a surrogate pair."""
    return encodable(text).replace("\0", " ")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
