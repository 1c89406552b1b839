"""Reading one conversation from top to bottom."""

from collections.abc import Sequence
from typing import ClassVar

from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Static

from mpr.debugger.conversations.chat import VERDICT_TONES
from mpr.debugger.conversations.forms import VerdictForm
from mpr.debugger.conversations.listing import ConversationsView
from mpr.debugger.conversations.sources import Row
from mpr.debugger.screens import View
from mpr.debugger.widgets import STYLES, drawn
from mpr.text import one_line


class ChatScreen(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("n", "notable(1)", "next"),
        Binding("N", "notable(-1)", show=False),
        Binding("u", "unfold", "unfold"),
        Binding("m", "judge(False)", "mark failed"),
        Binding("M", "judge(True)", "passed"),
        Binding("H", "switch(-1)", show=False),
        Binding("L", "switch(1)", show=False),
        Binding("g", "top", show=False),
        Binding("G", "bottom", show=False),
        Binding("escape", "back", "back"),
    ]

    def __init__(
        self,
        view: ConversationsView,
        row: Row,
        order: Sequence[Row] = (),
        words: Sequence[str] = (),
        event: int | None = None,
    ) -> None:
        """It opens at the `event`, or else at the first of the `words`. H and L follow `order`."""
        super().__init__()
        self.view, self.order, self.words = view, order, words
        self.chat, self.unfolded = view.chat(row), False
        found = [n for n in range(len(self.chat.sections)) if self._holds_word(n)]
        self.found, self.stops = set(found), found or self.chat.notable
        self.here = next(iter(found), None) if event is None else self.chat.places.get(event)
        self.parts = [
            Static(self._drawn(n), classes="part") for n in range(len(self.chat.sections))
        ]
        for part, (title, lines) in zip(self.parts[1:], self.chat.sections[1:], strict=True):
            part.set_class(bool(title) or lines[0].label == "user", "apart")
        self.page = VerticalScroll(*self.parts, id="chat")

    def body(self) -> ComposeResult:
        yield self.page

    def on_mount(self) -> None:
        row = self.chat.row
        verdict = (row.verdict, STYLES[VERDICT_TONES[row.verdict]])
        self.head(
            self.chat.title, Text.assemble(verdict, (f" · {one_line(row.id)}", STYLES["dim"]))
        )
        self.call_after_refresh(self._go, self.here)

    def action_notable(self, direction: int) -> None:
        stops, here = sorted(self.stops, reverse=direction < 0), self.here
        ahead = [n for n in stops if here is None or (n - here) * direction > 0]
        if stops:
            self._go((ahead or stops)[0])
        else:
            self.tell("No call here failed, was held, or would be stopped by a rule.")

    def action_unfold(self) -> None:
        self.unfolded, top = not self.unfolded, self.page.scroll_y
        first = next((part for part in self.parts if part.virtual_region.bottom > top), None)
        for number, part in enumerate(self.parts):
            part.update(self._drawn(number))
        if first is not None:
            self.call_after_refresh(self.page.scroll_to_widget, first, animate=False, top=True)

    def action_judge(self, passed: bool) -> None:
        def judged(said: str | None) -> None:
            if said:
                self._replace(self.chat.row)
                self.tell(said)

        self.app.push_screen(VerdictForm(self.view, self.chat, passed), judged)

    def action_switch(self, by: int) -> None:
        places = [row.place for row in self.order]
        index = places.index(self.chat.row.place) + by if self.chat.row.place in places else -1
        if 0 <= index < len(places):
            self.attempt(lambda: self._replace(self.order[index]))
        else:
            self.tell("That was the last conversation." if by > 0 else "That was the first one.")

    def action_scroll_panes(self, rows: int) -> None:
        self.page.scroll_relative(y=rows, animate=False)

    def action_sideways(self, by: int) -> None:
        self.action_scroll_panes(by)

    def action_top(self) -> None:
        self.page.scroll_home(animate=False)

    def action_bottom(self) -> None:
        self.page.scroll_end(animate=False)

    def _replace(self, row: Row) -> None:
        row = next((each for each in self.view.rows if each.place == row.place), row)
        self.app.switch_screen(ChatScreen(self.view, row, self.order, self.words))

    def _go(self, number: int | None) -> None:
        self.here = number
        for each, part in enumerate(self.parts):
            part.set_class(each == number, "here")
        if number is not None:
            top = self.parts[number].virtual_region.y - self.page.size.height // 3
            self.page.scroll_to(y=top, animate=False)

    def _holds_word(self, number: int) -> bool:
        lines = self.chat.sections[number].lines
        text = "\n".join(each.text for each in lines if each.label != "system").lower()
        return any(word.lower() in text for word in self.words)

    def _drawn(self, number: int) -> Group:
        unfolded = self.unfolded or number in self.found
        return drawn(self.chat.sections[number : number + 1], unfolded, self.words)
