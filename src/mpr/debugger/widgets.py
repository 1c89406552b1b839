"""The parts of the app's screens. They get Rich `Text` only, so nothing is read as markup."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

from rich.console import Group
from rich.table import Table
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.geometry import Region, Size
from textual.message import Message
from textual.screen import Screen
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widgets import Static
from textual.worker import get_current_worker

from mpr.debugger.views import Progress, Section, visible
from mpr.errors import MprError

T = TypeVar("T")
Say = Callable[[str], None]
STYLES = {
    "": "",
    "dim": "#9aa3b2",
    "good": "#7fd88f",
    "bad": "#ff8787",
    "warn": "#f5c065",
    "strong": "bold",
    "code": "#8fd3e8",
}
HEADING = "bold #82aaff"
CURSOR = "on #2d3f63"
FOUND = "#14171f on #f5c065"
LABEL = 11


def cell(text: str, width: int, style: str = "") -> Text:
    """Exactly `width` columns."""
    fitted = Text(text, style)
    fitted.truncate(max(width, 1), overflow="ellipsis", pad=True)
    return fitted


class Picker(ScrollView, can_focus=True):
    """A list that draws only its visible rows, so that its length costs nothing."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)", show=False),
        Binding("down", "move(1)", show=False),
        Binding("pageup", "move(-15)", show=False),
        Binding("pagedown", "move(15)", show=False),
        Binding("home,g", "move(-1000000000)", show=False),
        Binding("end,G", "move(1000000000)", show=False),
        Binding("enter", "choose", show=False),
        # Left and right belong to the screen, and the rows never scroll sideways.
        Binding("left", "screen.sideways(-1)", show=False),
        Binding("right", "screen.sideways(1)", show=False),
    ]

    class Moved(Message):
        pass

    class Chosen(Message):
        pass

    def __init__(self, draw: Callable[[int, int], Text]) -> None:
        """`draw(index, width)` gives a row."""
        super().__init__()
        self.draw = draw
        self.length = self.index = 0

    def fill(self, length: int, index: int) -> None:
        self.length, self.virtual_size = length, Size(0, length)
        self.go(index)
        self.call_after_refresh(self._reveal)

    def go(self, index: int) -> None:
        self.index = max(0, min(index, self.length - 1))
        self._reveal()
        self.refresh()
        self.post_message(self.Moved())

    def action_move(self, rows: int) -> None:
        self.go(self.index + rows)

    def action_choose(self) -> None:
        if self.length:
            self.post_message(self.Chosen())

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None:
            self.go(self.scroll_offset.y + offset.y)
            if event.chain > 1:
                self.action_choose()

    def on_resize(self) -> None:
        self.call_after_refresh(self._reveal)

    def render_line(self, y: int) -> Strip:
        index, width = self.scroll_offset.y + y, self.scrollable_content_region.width
        if index >= self.length:
            return Strip.blank(width, self.rich_style)
        here = index == self.index
        row = Text.assemble("▌" if here else " ", self.draw(index, width - 1), end="")
        row.truncate(width, overflow="ellipsis", pad=True)
        row.stylize_before(CURSOR if here else "none")
        return Strip(row.render(self.app.console)).apply_style(self.rich_style)

    def _reveal(self) -> None:
        around = Region(0, max(self.index - 1, 0), 1, 3)
        self.scroll_to_region(around, animate=False, immediate=True, x_axis=False)


class Pane(VerticalScroll, can_focus=False):
    """Sections, with each line's text wrapped beside its label."""

    BORDER_TITLE = "j k scroll"
    sections: Sequence[Section] = ()
    terms: Sequence[str] = ()
    unfolded = False

    def compose(self) -> ComposeResult:
        yield Static()

    def show(self, sections: Sequence[Section]) -> None:
        self.sections = sections
        self.redraw()
        self.scroll_home(animate=False, immediate=True)

    def redraw(self) -> None:
        self.query_one(Static).update(drawn(self.sections, self.unfolded, self.terms))


def drawn(sections: Sequence[Section], unfolded: bool = False, terms: Sequence[str] = ()) -> Group:
    """The `terms` of a search are highlighted, and a section that holds one is unfolded."""
    parts: list[Text | Table] = []
    width = max([LABEL, *(len(each.label) for _, lines in sections for each in lines)])
    for part in sections:
        table = Table.grid(padding=(0, 1))
        table.add_column(width=min(width, 16), justify="right", style=STYLES["dim"])
        table.add_column(overflow="fold")
        for each in visible(part.lines, unfolded or holds(part, terms)):
            text = Text(each.text, STYLES[each.tone])
            if each.label == "folded":
                text.append(" (u unfolds)")
            if terms:
                text.highlight_words(terms, FOUND, case_sensitive=False)
            table.add_row(Text(each.label), text)
        parts += [Text(part.title, HEADING), table] if part.title else [table]
    return Group(*parts)


def holds(part: Section, terms: Sequence[str]) -> bool:
    texts = (" ".join(each.text.lower().split()) for each in part.lines if each.label != "system")
    return bool(terms) and any(term in text for text in texts for term in terms)


class Cancelled(Exception):
    """Its screen was closed, or newer work replaced it."""


def work(
    screen: Screen[Any],
    job: Callable[[Say], T],
    then: Callable[[T], object],
    say: Say,
    fail: Callable[[Exception], object],
) -> None:
    """Runs `job` in a thread. If that is cancelled, it stops when it next says how far it is."""
    app = screen.app

    def later(call: Callable[[Any], object], value: object) -> None:
        if get_current_worker().is_cancelled:
            raise Cancelled
        app.call_from_thread(call, value)

    def run() -> None:
        with suppress(Cancelled):
            try:
                result = job(lambda message: later(say, message))
            except (MprError, OSError) as error:
                later(fail, error)
            else:
                later(then, result)

    screen.run_worker(run, thread=True, exclusive=True)


def counting(say: Callable[[int], object]) -> Progress:
    """Passes a count on a few times a second, since each one redraws the screen."""
    last = time.monotonic()

    def progress(number: int) -> None:
        nonlocal last
        if time.monotonic() - last > 0.25:
            say(number)
            last = time.monotonic()

    return progress
