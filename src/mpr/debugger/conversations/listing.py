"""The conversations under one path, filtered and searched. Each is read only when it is opened."""

import json
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from datetime import date
from pathlib import Path
from typing import Any

from mpr.debugger.conversations import judging
from mpr.debugger.conversations.case import Case
from mpr.debugger.conversations.chat import ChatView
from mpr.debugger.conversations.review import Review
from mpr.debugger.conversations.sources import (
    LogSource,
    RecordedSource,
    Row,
    Source,
    judged,
    searchable,
)
from mpr.debugger.lines import count
from mpr.errors import InputError
from mpr.text import one_line

VERDICTS = ("all", "failed", "passed", "unjudged")
SAME_AS = {"lost": "failed", "won": "passed"}


@dataclass(frozen=True)
class Filter:
    only: str = "all"
    search: str = ""
    tool: str = ""
    rule: str = ""
    since: str = ""
    until: str = ""

    def __post_init__(self) -> None:
        if SAME_AS.get(self.only, self.only) not in VERDICTS:
            raise InputError(f"Unknown filter `{self.only}`. Use one of: {', '.join(VERDICTS)}.")
        for day in filter(None, (self.since, self.until)):
            if not _is_day(day):
                raise InputError(f"`{one_line(day, 40)}` is not a date. Write it as 2025-01-31.")

    def __str__(self) -> str:
        given = ((each.name, getattr(self, each.name)) for each in fields(self)[1:])
        return one_line(", ".join([self.only, *(f"{k} {v}" for k, v in given if v)]))


class ConversationsView:
    def __init__(self, name: str, source: Source, review: Review, home: Path | None) -> None:
        """`home` is the folder of the memory's recorded turns."""
        self._home = home
        self.name, self.source, self.review = one_line(name), source, review
        self.rows: list[Row] = []
        self.loaded = False
        self._texts: dict[Any, bytes] | None = None
        self._reading = threading.Lock()

    def load(self, texts: bool = False) -> "ConversationsView":
        for _ in self.loading(texts):
            pass
        return self

    def loading(self, texts: bool = False) -> Iterator[None]:
        """Fills `rows`, and yields after each. With `texts`, a search needs no second pass,
        and finds what has been read so far."""
        self.rows = []
        self._texts = {} if texts else None
        for row in self.source.rows(self._texts):
            self.rows.append(row)
            yield
        self.loaded = True

    def texts(self, stop: Callable[[], bool] = lambda: False) -> dict[Any, bytes]:
        with self._reading:
            if self._texts is None:
                read: dict[Any, bytes] = {}
                for _ in self.source.rows(read):
                    if stop():
                        return {}
                self._texts = read
            return self._texts

    def problems(self) -> list[str]:
        found, memory = self.source.problems(), self.review.location
        if (
            memory
            and self._home
            and not (self._home.exists() or Path(memory).expanduser().exists())
        ):
            return [f"There is no memory at {memory} yet.", *found]
        return found

    def headline(self) -> str:
        verdicts = Counter[str](row.verdict for row in self.rows)
        parts = [f"{verdicts[each]:,} {each}" for each in VERDICTS[1:] if verdicts[each]]
        return " · ".join([count(len(self.rows), "conversation"), *parts])

    @property
    def report_file(self) -> Path:
        """Beside the log, or beside the folder of recorded turns."""
        path = self.source.path.resolve() if isinstance(self.source, LogSource) else self._home
        assert path is not None
        return path.with_name(f"{path.stem if path.is_file() else path.name}.html")

    @property
    def tools(self) -> list[str]:
        return sorted({name for row in self.rows for name in row.tools})

    def listed(self, chosen: Filter) -> list[Row]:
        rows, only = list(self.rows), SAME_AS.get(chosen.only, chosen.only)
        if only != "all":
            rows = [row for row in rows if row.verdict == only]
        if chosen.tool:
            if chosen.tool not in (tools := self.tools) and self.loaded:
                called = one_line(", ".join(tools), 400) or "none"
                raise InputError(f"No conversation calls `{chosen.tool}`. Called: {called}.")
            rows = [row for row in rows if chosen.tool in row.tools]
        if chosen.since or chosen.until:
            first, last = chosen.since, chosen.until or "9999"
            rows = [row for row in rows if any(first <= day <= last for day in row.days)]
        if chosen.rule:
            id_, case = self._rule_id(chosen.rule), self.case(chosen.rule)
            stopped = {call["conversation"] for call in case.calls} if case else set()
            rows = [r for r in rows if id_ in r.rules or not stopped.isdisjoint(r.turns)]
        for word in chosen.search.split():
            texts, forms, named = self.texts(), _forms(word), word.lower()
            rows = [
                row
                for row in rows
                if any(form in texts.get(row.place, b"") for form in forms)
                or any(each.lower().startswith(named) for each in row.turns if len(word) > 3)
            ]
        return rows

    def find(self, name: str) -> Row:
        """By its id or that of one of its turns, or by a start of one that no other has."""
        found = [row for row in self.rows if name in row.turns][:1]
        found = found or [r for r in self.rows if name and any(t.startswith(name) for t in r.turns)]
        if len(found) != 1:
            many = f"{len(found):,} conversations match" if found else "No conversation matches"
            raise InputError(f"{many} `{one_line(name, 80)}`. `mpr show` lists their ids.")
        return found[0]

    def chat(self, row: Row) -> ChatView:
        return ChatView(row, self.source.thread(row), self.review.rules_for(row))

    def teacher(self, chat: ChatView) -> str | None:
        """The model that a failure of this conversation would be sent to."""
        model = judging.teacher(self.review.config) if chat.row.namespace else None
        return model.model if model else None

    def judge(self, chat: ChatView, passed: bool, comment: str, turn: int | None) -> str:
        """Record a verdict on one turn or, with None, on all. It says what came of that."""
        source, review, row, changed = self.source, self.review, chat.row, 0
        if isinstance(source, LogSource):
            judging.judge_logged(source.feedback, chat.conversation, passed, comment, review.by)
            marked = row._replace(verdict=judged(passed))
            self.rows = [marked if each.place == row.place else each for each in self.rows]
        elif isinstance(source, RecordedSource):
            id_, whole = chat.turns[(turn or 0) - 1].id, turn is None and len(chat.turns) > 1
            where = (self._home, source.namespace_of(row.place[0]) or review.namespace, id_)
            changed = len(
                judging.judge_turn(review.config, *where, passed, comment, whole, review.by)
            )
            source.reread()
            self.load()
        review.forget()
        return (
            f"Marked as {judged(passed)}."
            + f" It led to {count(changed, 'decision')} on rules." * bool(changed)
        )

    def case(self, start: str) -> Case | None:
        """None for a rule that only the recorded turns still know."""
        id_ = self._rule_id(start)
        return self.review.case(id_) if id_ in self.review.rules else None

    def _rule_id(self, start: str) -> str:
        known = {id_ for row in self.rows for id_ in row.rules} | self.review.rules.keys()
        found = [start] if start in known else [id_ for id_ in known if id_.startswith(start)]
        if len(found) != 1:
            fix = "`mpr rules list` has the ids." if self.review.location else "Add --memory."
            raise InputError(f"No single rule is named `{one_line(start, 40)}`. {fix}")
        return found[0]


def _forms(word: str) -> set[bytes]:
    """A word's usual cases, each also as a tool's JSON would escape it."""
    cases = {word, word.lower(), word.upper(), word.capitalize()}
    return {searchable(form) for each in cases for form in (each, json.dumps(each)[1:-1])}


def _is_day(text: str) -> bool:
    try:
        return date.fromisoformat(text).isoformat() == text
    except ValueError:
        return False
