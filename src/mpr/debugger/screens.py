"""What every screen of the app has, and the plainest screen: a page of text."""

from collections.abc import Callable
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.screen import Screen
from textual.widgets import Footer, Static

from mpr.debugger.runs import RunView
from mpr.debugger.views import (
    Progress,
    Section,
    Source,
    line,
    section,
)
from mpr.debugger.widgets import STYLES, Pane, Picker, Say, T, counting, work
from mpr.errors import MprError
from mpr.text import printable

RUN_ACTIONS = {"prompt", "why", "experiment", "blamed", "compare", "fork"}
CONVERSATION_ACTIONS = {"narrow", "problems", "judge", "mark", "edit", "decide", "origin"}


def keys(*rows: tuple[str, str, str, str]) -> list[BindingType]:
    """Each row is a key, its action, its word in the footer, and its line in the help."""
    return [Binding(key, do, word, show=bool(word), tooltip=text) for key, do, word, text in rows]


class View(Screen[None]):
    """A heading, a body, and the keys."""

    BINDINGS: ClassVar[list[BindingType]] = keys(
        ("j", "scroll_panes(2)", "", "scroll the details down, and k up"),
        ("k", "scroll_panes(-2)", "", ""),
        ("space", "scroll_panes(12)", "", "scroll them a page down, and b up"),
        ("b", "scroll_panes(-12)", "", ""),
        ("u", "unfold", "", "unfold long texts and routine detail, or fold them again"),
        ("h", "sideways(-1)", "", "with l, as the arrows; g and G go to the first and last row"),
        ("l", "sideways(1)", "", ""),
        ("escape", "back", "back", "back"),
        ("question_mark", "app.help", "help", ""),
        ("q", "app.quit", "quit", "quit"),
    )

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source, self.picker, self.pane = source, Picker(self.row), Pane()

    def compose(self) -> ComposeResult:
        yield Static(id="heading")
        yield from self.body()
        yield Footer(compact=True)

    def body(self) -> ComposeResult:
        yield Container(self.picker, self.pane, classes="split")

    def row(self, index: int, width: int) -> Text:
        raise NotImplementedError

    def head(self, title: str, more: str | Text = "") -> None:
        second = Text(more, STYLES["dim"]) if isinstance(more, str) else more
        self.query_one("#heading", Static).update(Text.assemble((title, "bold"), "\n", second))

    def tell(self, message: object) -> None:
        severe = isinstance(message, Exception)
        text = printable(str(message))
        self.notify(text, markup=False, severity="error" if severe else "information")

    def attempt(self, action: Callable[[], object]) -> None:
        """A damaged file is reported, and the rest of the source stays open."""
        try:
            action()
        except MprError as error:
            self.tell(error)

    def read(self, job: Callable[[Progress], T], then: Callable[[T], object], title: str) -> None:
        """Slow reading, whose progress or failure this screen shows."""

        def failed(error: Exception) -> None:
            self.head(title)
            self.pane.show([section("", [line("", error, "warn")])])

        def counted(say: Say) -> T:
            return job(counting(lambda number: say(f"Reading… {number:,}")))

        self.head(title, "Reading…")
        work(self, counted, then, lambda message: self.head(title, message), failed)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        in_run = isinstance(self.source, RunView)
        return action not in (CONVERSATION_ACTIONS if in_run else RUN_ACTIONS)

    def action_back(self) -> None:
        self.app.pop_screen()

    def action_sideways(self, by: int) -> None:
        self.picker.action_move(by)

    def action_scroll_panes(self, rows: int) -> None:
        for pane in self.query(Pane):
            pane.scroll_relative(y=rows, animate=False)

    def action_unfold(self) -> None:
        for pane in self.query(Pane):
            pane.unfolded = not pane.unfolded
            pane.redraw()


class Page(View):
    BINDINGS: ClassVar[list[BindingType]] = keys(
        ("p,o,question_mark", "back", "", ""),
        ("g", "top", "top", ""),
        ("G", "bottom", "end", ""),
    )

    def __init__(
        self,
        source: Source,
        heading: str,
        sections: Callable[[Progress], list[Section]],
        at_end: bool = False,
    ) -> None:
        super().__init__(source)
        self.heading, self.sections, self.at_end = heading, sections, at_end
        self.pane.can_focus = True

    def body(self) -> ComposeResult:
        yield self.pane

    def on_mount(self) -> None:
        self.read(self.sections, self._show, self.heading)

    def action_sideways(self, by: int) -> None:
        self.action_scroll_panes(by)

    def action_top(self) -> None:
        self.pane.scroll_home(animate=False)

    def action_bottom(self) -> None:
        self.pane.scroll_end(animate=False)

    def _show(self, sections: list[Section]) -> None:
        self.head(self.heading)
        self.pane.show(sections)
        if self.at_end:
            self.call_after_refresh(self.action_bottom)
