"""Conversations and their review as plain text and as JSON, for `mpr show`."""

from collections.abc import Iterator, Sequence

from mpr.debugger.conversations.case import Case
from mpr.debugger.conversations.chat import ChatView, when
from mpr.debugger.conversations.listing import ConversationsView
from mpr.debugger.conversations.sources import Row
from mpr.debugger.lines import count
from mpr.debugger.plain import columns, sections_text
from mpr.records import Json
from mpr.text import one_line


def list_text(
    view: ConversationsView, rows: Sequence[Row], case: Case | None, unfolded: bool
) -> Iterator[str]:
    if case:
        yield from [*sections_text(case.sections(), unfolded), ""]
    listed = f" · {len(rows):,} listed" if len(rows) < len(view.rows) else ""
    yield f"{view.name} · {view.headline()}{listed}\n"
    cells = [(r.id, r.verdict, when(r.time), len(r.turns), one_line(r.request, 200)) for r in rows]
    table: list[tuple[object, ...]] = [
        ("conversation", "verdict", "time", "turns", "request"),
        *cells,
    ]
    if all(len(row.turns) == 1 for row in rows):
        table = [(*row[:3], row[4]) for row in table]
    yield from columns(table) if rows else ["No conversation to list."]


def list_json(view: ConversationsView, rows: Sequence[Row], case: Case | None) -> Json:
    listed = [
        {"id": r.id, "verdict": r.verdict, "time": r.time, "request": r.request}
        | {"turns": list(r.turns), "tools": sorted(set(r.tools)), "rules": sorted(r.rules)}
        for r in rows
    ]
    found = {"conversations": len(view.rows), "rows": listed, "problems": view.problems()}
    return found | {"rule": _case_json(case)} if case else found


def chat_json(chat: ChatView) -> Json:
    kept = ("time", "actor", "passed", "comment", "whole", "by", "at")
    turns = [
        {"id": turn.id, "start": turn.start, "decisions": list(turn.decisions)}
        | {name: turn.facts.get(name) for name in kept}
        for turn in chat.turns
    ]
    return {**chat.conversation, "verdict": chat.row.verdict, "turns": turns}


def review_text(cases: Sequence[Case], unfolded: bool) -> Iterator[str]:
    yield f"{count(len(cases), 'rule')} to decide on. `mpr debug` is where to do it."
    for case in cases:
        yield ""
        yield from sections_text(case.sections(), unfolded)


def review_json(cases: Sequence[Case]) -> Json:
    return {"rules": list(map(_case_json, cases))}


def _case_json(case: Case) -> Json:
    record = case.record and case.record.model_dump()
    return case.rule.model_dump(mode="json") | {"record": record, "blocked_calls": case.calls}
