"""Conversations and the rules that await a decision, as one read-only HTML file."""

from collections.abc import Sequence
from pathlib import Path

from mpr.debugger.conversations.case import Case
from mpr.debugger.conversations.listing import ConversationsView
from mpr.debugger.conversations.sources import Row
from mpr.debugger.lines import line, section
from mpr.debugger.report import Lines, write_page
from mpr.errors import InputError, MprError
from mpr.records import Json
from mpr.text import one_line

MAX_CONVERSATIONS = 2000


def write_report(view: ConversationsView, rows: Sequence[Row], out: Path) -> Path:
    return write_page("conversations", lambda: _data(view, rows), out)


def left_out(rows: Sequence[Row]) -> str:
    if len(rows) <= MAX_CONVERSATIONS:
        return ""
    return f"It holds the first {MAX_CONVERSATIONS:,} of {len(rows):,}. Filters choose others."


def _data(view: ConversationsView, rows: Sequence[Row]) -> Json:
    lines, no_rules = Lines(), "No rule awaits a decision."
    try:
        cases = view.review.waiting()
    except MprError as error:
        cases, no_rules = [], str(error)
    return {
        "name": view.name,
        "headline": view.headline(),
        "note": left_out(rows),
        "no_rules": no_rules,
        "conversations": [_conversation(view, row, lines) for row in rows[:MAX_CONVERSATIONS]],
        "rules": [_rule(case, lines) for case in cases],
        "lines": list(lines),
    }


def _conversation(view: ConversationsView, row: Row, lines: Lines) -> Json:
    try:
        chat = view.chat(row)
        sections, places = chat.sections, chat.places
    except InputError as error:
        sections, places = [section("Unreadable", [line("", error, "bad")])], {}
    named = {each.rule for part in sections for each in part.lines if each.rule}
    return {
        "id": row.id,
        "turns": list(row.turns),
        "verdict": row.verdict,
        "request": one_line(row.request, 120) or "(no request)",
        "tools": sorted(set(row.tools)),
        "rules": sorted(named.union(row.rules)),
        "days": sorted(row.days),
        "sections": lines.pack(sections),
        "places": places,
    }


def _rule(case: Case, lines: Lines) -> Json:
    calls = [(lines.number(case.call_entry(c)), c["conversation"], c["event"]) for c in case.calls]
    parts = {"entry": lines.number(case.entry()), "sections": lines.pack(case.summary())}
    return {"id": case.rule.id, "calls": calls, **parts}
