"""The first screen: tasks by attempts."""

from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.widgets import Static

from mpr.debugger.episode_screen import EpisodeScreen, open_rules
from mpr.debugger.lines import MARKS, OUTCOME_TONES, count, ending
from mpr.debugger.run_view import FILTERS, RunView
from mpr.debugger.screens import Page, Searchable
from mpr.debugger.widgets import STYLES, cell
from mpr.errors import InputError
from mpr.runs.folder import Row
from mpr.text import one_line

MAX_MARKS = 12
POLL_SECONDS = 1.0


class RunScreen(Searchable):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("f", "filter", "filter"),
        Binding("o", "overview", "overview"),
        Binding("r", "rules", "rules"),
    ]

    def __init__(self, view: RunView) -> None:
        super().__init__("Search ids, tasks and stop reasons")
        self.view, self.only = view, "all"
        self.tasks: list[list[Row]] = []
        self.column = self.marks = 0

    def on_mount(self) -> None:
        self._list()
        self._poller = self.set_interval(POLL_SECONDS, self.poll)

    @property
    def selected(self) -> Row | None:
        rows = self.tasks[self.picker.index] if self.tasks else []
        return rows[min(self.column, len(rows) - 1)] if rows else None

    def poll(self) -> None:
        try:
            if self.view.refresh():
                self._list()
        except InputError as error:
            self._poller.stop()
            self.tell(str(error))

    def select(self, episode: str) -> None:
        for index, rows in enumerate(self.tasks):
            for column, row in enumerate(rows):
                if row["id"] == episode:
                    self.column = column
                    self.picker.go(index)

    def on_picker_moved(self) -> None:
        text = Text("No episode to list. f changes the filter, and Esc clears the search.")
        if row := self.selected:
            facts = f"{count(row['steps'], 'step')} · {count(row['rejections'], 'rejection')}"
            text = Text.assemble(
                (f"{row['kind']} {row['attempt']} · ", "bold"),
                (ending(row["outcome"], row["stop"]), STYLES[OUTCOME_TONES[row["outcome"]]]),
                f" · {facts} · {one_line(row['id'])}\n",
                (one_line(row["task"]), STYLES["dim"]),
            )
        self.query_one("#selected", Static).update(text)

    def on_picker_chosen(self) -> None:
        if row := self.selected:
            self.attempt(lambda: self.open(row["id"]))

    def open(self, episode: str) -> None:
        order = [row["id"] for rows in self.tasks for row in rows]
        screen = EpisodeScreen(self.view, self.view.episode(episode), order=order)
        screen.on_switch = self.select
        self.select(episode)
        self.app.push_screen(screen)

    def on_input_changed(self) -> None:
        self._list()

    def action_sideways(self, by: int) -> None:
        last = len(self.tasks[self.picker.index]) - 1 if self.tasks else 0
        self.column = max(0, min(min(self.column, last) + by, last))
        self.picker.go(self.picker.index)

    def action_filter(self) -> None:
        names = list(FILTERS)
        self.only = names[(names.index(self.only) + 1) % len(names)]
        self._list()

    def action_overview(self) -> None:
        self.app.push_screen(Page(self.view.name, [*self.view.overview(), *self.view.rounds()]))

    def action_rules(self) -> None:
        open_rules(self, self.view)

    def _list(self) -> None:
        """List again, and stay on the same task if it is still there."""
        task = self.selected and self.selected["task"]
        self.tasks = self.view.tasks(self.only, self.search.value)
        self.marks = min(max(map(len, self.tasks), default=0), MAX_MARKS)
        index = next((n for n, rows in enumerate(self.tasks) if rows[0]["task"] == task), 0)
        self.picker.fill(len(self.tasks), index)
        listed = (
            f"{count(sum(map(len, self.tasks)), 'episode')} of {count(len(self.tasks), 'task')}"
        )
        state = "" if self.view.summary.complete else " · not finished, watching"
        status = Text(f"{self.only}: {listed} · Enter opens one{state}", STYLES["dim"])
        self.head(f"{self.view.name} · {self.view.headline()}", status)

    def _row(self, index: int, width: int) -> Text:
        rows, here = self.tasks[index], index == self.picker.index
        column = min(self.column, len(rows) - 1) if here else len(rows) - 1
        first = max(0, column - MAX_MARKS + 1)
        marks = Text()
        for place, row in enumerate(rows[first : first + MAX_MARKS], first):
            style = STYLES[OUTCOME_TONES[row["outcome"]]]
            marks.append(MARKS[row["outcome"]], style + " reverse" * (here and place == column))
            marks.append(" ")
        marks.truncate(2 * self.marks, pad=True)
        row, room = rows[column], width - 2 * self.marks - 19
        goal = min(room, 60) if room > 90 else room
        return Text.assemble(
            cell(one_line(row["goal"]), goal),
            " ",
            marks,
            " ",
            cell(ending(row["outcome"], row["stop"]), 17, STYLES[OUTCOME_TONES[row["outcome"]]]),
            (f" {one_line(row['task'])}" if goal < room else "", STYLES["dim"]),
        )
