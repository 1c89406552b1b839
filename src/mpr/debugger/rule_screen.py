"""The rules of a run, and the places where each one acted."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.worker import get_current_worker

from mpr.debugger.lines import count
from mpr.debugger.rule_view import STATUS_TONES, Use, use_line
from mpr.debugger.run_view import RunView
from mpr.debugger.screens import Choice, View
from mpr.debugger.widgets import STYLES, Pane, Picker, cell
from mpr.text import one_line


class RuleScreen(View):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "back", "back")]

    def __init__(self, view: RunView, first: Sequence[str], visit: Callable[[str, int], None]):
        """The rules in `first` head the list. `visit(episode, step)` opens a step."""
        super().__init__()
        self.view, self.visit = view, visit
        self.rules = [
            view.rules[id_] for id_ in dict.fromkeys([*first, *view.rules]) if id_ in view.rules
        ]
        self.uses: dict[str, list[Use]] | None = None

    def body(self) -> ComposeResult:
        with Container(classes="split"):
            yield Picker(self._row)
            yield Pane()

    def on_mount(self) -> None:
        hint = Text("Enter lists the steps at which a rule was recalled, fired or overridden")
        hint.stylize(STYLES["dim"])
        self.head(f"{self.view.name} · {count(len(self.rules), 'rule')}", hint)
        self.picker.fill(len(self.rules), 0)
        self.run_worker(lambda: self.attempt(self._read_uses), thread=True)

    def on_picker_moved(self) -> None:
        self.query_one(Pane).show(self.rules[self.picker.index].sections(self._uses()))

    def on_picker_chosen(self) -> None:
        if uses := self._uses():
            lines = [use_line(use, self.view.run) for use in uses]
            heading = one_line(self.rules[self.picker.index].rule.text)
            choice = Choice(heading, lines, lambda n: self.visit(uses[n].episode, uses[n].steps[0]))
            self.app.push_screen(choice)

    def _uses(self) -> list[Use] | None:
        id_ = self.rules[self.picker.index].rule.id
        return None if self.uses is None else self.uses.get(id_, [])

    def _read_uses(self) -> None:
        worker = get_current_worker()
        self.uses = self.view.uses(lambda: worker.is_cancelled)
        self.post_message(Picker.Moved())

    def _row(self, index: int, width: int) -> Text:
        rule = self.rules[index].rule
        status = cell(rule.status, 10, STYLES[STATUS_TONES[rule.status]])
        return Text.assemble(status, one_line(rule.text))
