"""The first screen for conversations. A long list is shown while the rest of it is being read."""

import time
from dataclasses import replace
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.widgets import Static
from textual.worker import get_current_worker

from mpr.debugger.conversations.chat import VERDICT_MARKS, VERDICT_TONES, when
from mpr.debugger.conversations.chat_screen import ChatScreen
from mpr.debugger.conversations.forms import FilterForm
from mpr.debugger.conversations.listing import VERDICTS, ConversationsView, Filter
from mpr.debugger.conversations.review_screen import ReviewScreen
from mpr.debugger.conversations.sources import LogSource, Row
from mpr.debugger.lines import count, line, section
from mpr.debugger.screens import Page, Searchable
from mpr.debugger.widgets import STYLES
from mpr.errors import MprError
from mpr.text import one_line

FIRST_ROWS, REDRAW_SECONDS = 100, 0.5


class ListScreen(Searchable):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("f", "verdict", "verdict"),
        Binding("F", "filter", "tool, rule, date"),
        Binding("r", "review", "review rules"),
        Binding("exclamation_mark", "problems", show=False),
    ]

    def __init__(self, view: ConversationsView) -> None:
        super().__init__("Search messages, calls and results")
        self.view, self.chosen = view, Filter()
        self.rows: list[Row] = []

    def on_mount(self) -> None:
        self.head(self.view.name, Text("Reading…", STYLES["dim"]))
        self.run_worker(self._load, thread=True)

    def on_screen_resume(self) -> None:
        if self.view.loaded:  # A verdict may have been given meanwhile.
            self._choose(self.chosen)

    def on_picker_moved(self) -> None:
        text = Text("No conversation to list. Esc clears the search and the filters.")
        if self.rows:
            row = self.rows[self.picker.index]
            turns = count(len(row.turns), "turn") if len(row.turns) > 1 else ""
            facts = " · ".join(filter(None, [when(row.time), turns, one_line(row.id)]))
            text = Text.assemble(
                (row.verdict, STYLES[VERDICT_TONES[row.verdict]]),
                f" · {facts}\n",
                (one_line(", ".join(dict.fromkeys(row.tools))) or "no tool call", STYLES["dim"]),
            )
        self.query_one("#selected", Static).update(
            text if self.view.rows or self.view.loaded else ""
        )

    def on_picker_chosen(self) -> None:
        self.attempt(lambda: self.open(self.rows[self.picker.index]))

    def open(self, row: Row) -> None:
        self.app.push_screen(ChatScreen(self.view, row, self.rows, self.chosen.search.split()))

    def on_input_changed(self) -> None:
        self._choose(replace(self.chosen, search=self.search.value))

    def action_back(self) -> None:
        super().action_back()
        self._choose(Filter())

    def action_verdict(self) -> None:
        only = VERDICTS[(VERDICTS.index(self.chosen.only) + 1) % len(VERDICTS)]
        self._choose(replace(self.chosen, only=only))

    def action_filter(self) -> None:
        form = FilterForm(self.view, self.chosen)
        self.app.push_screen(form, lambda chosen: self._choose(chosen or self.chosen))

    def action_review(self) -> None:
        self.app.push_screen(ReviewScreen(self.view))

    def action_problems(self) -> None:
        lines = [line("", each, "warn") for each in self.view.problems()]
        self.app.push_screen(Page(self.view.name, [section(count(len(lines), "problem"), lines)]))

    def _load(self) -> None:
        worker, view, shown = get_current_worker(), self.view, time.monotonic()
        try:
            # Listing a log parses all of it anyway. Recorded turns are listed from an index.
            for _ in () if view.loaded else view.loading(isinstance(view.source, LogSource)):
                if worker.is_cancelled:
                    return
                if len(view.rows) == FIRST_ROWS or time.monotonic() - shown > REDRAW_SECONDS:
                    self.app.call_from_thread(self._choose, self.chosen)
                    shown = time.monotonic()
            self.app.call_from_thread(self._choose, self.chosen)
            # So that the first search, and the first conversation, do not wait for these.
            view.texts(lambda: worker.is_cancelled)
            _ = worker.is_cancelled or view.review.rules
        except MprError as error:
            self.app.call_from_thread(self.app.exit, error)

    def _choose(self, chosen: Filter) -> None:
        """A search or a rule may have to read every conversation, so those list in a thread."""
        self.chosen = chosen

        listed = self.view.listed

        def slowly() -> None:
            worker = get_current_worker()
            if chosen.search:
                self.view.texts(lambda: worker.is_cancelled)
            if not worker.is_cancelled and chosen == self.chosen:
                rows = listed(chosen)
                if not worker.is_cancelled:
                    self.app.call_from_thread(self._show, chosen, rows)

        if chosen.search or chosen.rule:
            self._head("searching…")
            self.run_worker(lambda: self.attempt(slowly), thread=True, group="list", exclusive=True)
        else:
            self.attempt(lambda: self._show(chosen, listed(chosen)))

    def _show(self, chosen: Filter, rows: list[Row]) -> None:
        if chosen != self.chosen:
            return
        here = self.rows[self.picker.index].place if self.rows else None
        self.rows = rows
        self.picker.fill(len(rows), next((n for n, r in enumerate(rows) if r.place == here), 0))
        self._head(f"{len(rows):,} listed" + ("" if self.view.loaded else " so far"))

    def _head(self, state: str) -> None:
        status = Text(f"{self.chosen}: {state}", STYLES["dim"])
        if problems := self.view.problems():
            status.append(f" · ! shows {count(len(problems), 'problem')}", STYLES["warn"])
        self.head(f"{self.view.name} · {self.view.headline()}", status)

    def _row(self, index: int, width: int) -> Text:
        row = self.rows[index]
        time_ = when(row.time) if width > 100 else when(row.time)[5:10]
        return Text.assemble(
            (f"{VERDICT_MARKS[row.verdict]} ", STYLES[VERDICT_TONES[row.verdict]]),
            (f"{time_} " if time_ else "", STYLES["dim"]),
            (f"({len(row.turns)} turns) " if row.turns[1:] else "", STYLES["dim"]),
            one_line(row.request) or "(no request)",
        )
