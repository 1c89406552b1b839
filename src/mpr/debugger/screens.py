"""What every screen shares, and the small ones: a page to read, and a list to choose from."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer, Input, Static

from mpr.debugger.lines import Line, Section, line, section
from mpr.debugger.widgets import STYLES, Pane, Picker, cell
from mpr.errors import MprError
from mpr.text import printable

KEYS = {
    "Everywhere": {
        "j k": "scroll the details; space and b scroll by a page",
        "u": "unfold routine detail, or fold it again",
        "g G": "first and last row",
        "Esc": "back",
        "q": "quit",
    },
    "The run": {
        "arrows": "choose a task and one of its attempts; Enter opens it",
        "/": "search ids, tasks and stop reasons",
        "f": "filter: all, lost, won, error, rejected, trial",
        "o": "overview: scores, cost, and the gate's decisions between rounds",
        "r": "the rules; Enter on one lists where it acted",
    },
    "An episode": {
        "arrows h l": "previous and next step",
        "H L": "previous and next episode",
        "n N": "next and previous trouble: loop, no effect, rejection, unreadable reply",
        "p": "the exact prompt and the raw reply",
        "w": "why it ended: the experiment's finding, the reflection, and what was blocked",
        "x": "experiment: fork without each rule that acted, to find the one that lost it",
        "B": "the step that the experiment or the reflection blames",
        "r": "the rules, at the first one of this step",
        "c": "compare with another attempt, or a fork with its original",
        "f": "fork from this step",
    },
    "Conversations": {
        "/": "search messages, calls and results",
        "f F": "filter by verdict; by tool, rule and date",
        "r": "review the rules that await a decision",
        "!": "what could not be read",
    },
    "A conversation": {
        "n N": "next and previous match, or else call that failed, was held or would be stopped",
        "m M": "mark it failed, with a comment, or passed",
        "H L": "previous and next conversation",
    },
    "Review": {
        "Enter": "the calls that a rule would have stopped, and then a call's conversation",
        "y n": "stopping this call is right, or wrong",
        "o": "the failure that the rule came from",
        "e": "edit the rule, and see its record change",
        "a s x": "approve it, make it an ask, or retire it",
    },
    "Side by side": {"d": "the first difference", "Enter": "open the right one at this step"},
}
HELP = [section(where, (line(*pair) for pair in keys.items())) for where, keys in KEYS.items()]


class Terminal(App[MprError | None]):
    """It ends with the error that kept it from opening, if one did."""

    TITLE = "mpr debug"
    CSS_PATH = Path(__file__).with_name("assets") / "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (110, "-wide")]  # noqa: RUF012


class View(Screen[None]):
    """A heading, a body, and the keys."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "back", "back", show=False),
        Binding("j", "scroll_panes(2)", show=False),
        Binding("k", "scroll_panes(-2)", show=False),
        Binding("space", "scroll_panes(12)", show=False),
        Binding("b", "scroll_panes(-12)", show=False),
        Binding("u", "unfold", show=False),
        Binding("h", "sideways(-1)", show=False),
        Binding("l", "sideways(1)", show=False),
        Binding("question_mark", "help", "help"),
        Binding("q", "app.quit", "quit"),
    ]

    def compose(self) -> ComposeResult:
        yield Static(id="heading")
        yield from self.body()
        yield Footer(compact=True)

    def body(self) -> ComposeResult:
        raise NotImplementedError

    @property
    def picker(self) -> Picker:
        return self.query_one(Picker)

    def head(self, title: str, *more: Text) -> None:
        lines = Text("\n").join([Text(title, "bold"), *more])
        self.query_one("#heading", Static).update(lines)

    def tell(self, message: str) -> None:
        self.notify(printable(message), markup=False, timeout=4)

    def attempt(self, action: Callable[[], object]) -> None:
        """A damaged file is reported, and the rest of the run stays open."""
        try:
            action()
        except MprError as error:
            self.notify(printable(str(error)), markup=False, severity="error")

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

    def action_help(self) -> None:
        self.app.push_screen(Page("Keys", HELP))


class Searchable(View):
    """A list with a search box above it, and two lines about the chosen row below."""

    AUTO_FOCUS = "Picker"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("slash", "search", "search")]

    def __init__(self, hint: str) -> None:
        super().__init__()
        self.search = Input(placeholder=hint, compact=True)

    def body(self) -> ComposeResult:
        self.search.display = False
        yield self.search
        yield Picker(self._row)
        yield Static(id="selected")

    def on_input_submitted(self) -> None:
        self.picker.focus()

    def action_search(self) -> None:
        self.search.display = True
        self.search.focus()

    def action_back(self) -> None:
        self.search.value, self.search.display = "", False
        self.picker.focus()

    def _row(self, index: int, width: int) -> Text:
        raise NotImplementedError


class Page(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,p,o,question_mark", "back", "back", key_display="esc"),
        Binding("g", "top", "top"),
        Binding("G", "bottom", "end"),
    ]

    def __init__(self, heading: str, sections: Sequence[Section], at_end: bool = False) -> None:
        super().__init__()
        self.heading, self.at_end, self.pane = heading, at_end, Pane()
        self.pane.sections, self.pane.can_focus = sections, True

    def body(self) -> ComposeResult:
        yield self.pane

    def on_mount(self) -> None:
        self.head(self.heading)
        if self.at_end:
            self.call_after_refresh(self.action_bottom)

    def action_sideways(self, by: int) -> None:
        self.action_scroll_panes(by)

    def action_top(self) -> None:
        self.pane.scroll_home(animate=False)

    def action_bottom(self) -> None:
        self.pane.scroll_end(animate=False)


class Choice(View):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "back", "back")]

    def __init__(self, heading: str, lines: Sequence[Line], then: Callable[[int], object]) -> None:
        super().__init__()
        self.heading, self.lines, self.then = heading, lines, then

    def body(self) -> ComposeResult:
        yield Picker(self._row)

    def on_mount(self) -> None:
        self.head(self.heading)
        self.picker.fill(len(self.lines), 0)

    def on_picker_chosen(self) -> None:
        self.attempt(lambda: self.then(self.picker.index))

    def _row(self, index: int, width: int) -> Text:
        each = self.lines[index]
        return Text.assemble(cell(each.label, 12, STYLES["dim"]), (each.text, STYLES[each.tone]))
