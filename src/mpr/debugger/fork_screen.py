"""The form that forks an episode. The fork plays in a thread, and can be cancelled."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, cast

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.suggester import SuggestFromList
from textual.widget import Widget
from textual.widgets import Button, Input, Label, SelectionList, Static
from textual.worker import get_current_worker

from mpr.debugger.episode_view import EpisodeView
from mpr.debugger.lines import count
from mpr.debugger.widgets import STYLES
from mpr.errors import MprError
from mpr.runs.fork_spec import ForkSpec, fork_spec_of
from mpr.text import one_line, printable

if TYPE_CHECKING:
    from mpr.debugger.app import Debugger


class Cancelled(Exception):
    """The form was closed, so the fork stops after its current step."""


class ForkScreen(ModalScreen[Path | None]):
    AUTO_FOCUS = "#action"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "cancel")]

    def __init__(self, episode: EpisodeView, page: int) -> None:
        super().__init__()
        self.episode, self.step = episode, page if page < episode.end else max(episode.end - 1, 1)
        self.agreed: list[str] = []
        self.playing = False

    def compose(self) -> ComposeResult:
        episode, step = self.episode, self.step
        offered = [one_line(each) for each in episode.step(step).situation.offered or ()]
        taken = episode.entry(step).text if step < episode.end else "nothing"
        with Vertical(id="form"):
            yield Static(Text(f"Fork at step {step}, which was: {one_line(taken, 44)}", "bold"))
            hint = (
                "the actor chooses; → completes what you type" if offered else "the actor chooses"
            )
            yield _field("Take action", "action", hint, offered)
            if rules := list(self._rules()):
                yield Horizontal(
                    Label("Switch off"), SelectionList(*rules, compact=True), id="rules"
                )
            yield _field("Add a rule", "text", "its text")
            yield _field(
                "effect", "effect", "advise, forbid or prefer", ["advise", "forbid", "prefer"]
            )
            yield _field("on action", "on", "any")
            yield _field("when", "when", "a CEL condition; always")
            yield _field("Model", "model", one_line(episode.episode["actor"]))
            yield Static(
                Text("Tab moves on, Space ticks a rule, Enter in a field plays, Esc cancels."),
                id="status",
            )
            yield Button("Play on", variant="primary", compact=True)

    def on_input_submitted(self) -> None:
        self.on_button_pressed()

    def on_selection_list_selected_changed(self, event: SelectionList.SelectedChanged[str]) -> None:
        # A tick shows only as a colour, which not every terminal has.
        self._say(f"Switched off: {', '.join(event.selection_list.selected) or 'no rule'}.")

    def on_button_pressed(self) -> None:
        if self.playing:
            return
        typed = {str(each.id): each.value.strip() or None for each in self.query(Input)}
        flags = cast("Debugger", self.app).flags
        try:
            fork_spec = fork_spec_of(
                self.episode.run, flags | {"model": typed["model"] or flags.get("model")}
            )
        except MprError as error:
            self._say(str(error), "bad")
            return
        if fork_spec.unvouched and fork_spec.unvouched != self.agreed:
            self.agreed = fork_spec.unvouched
            deeds = ", and ".join(fork_spec.unvouched)
            doubt = f"On the folder's word alone, this would {deeds}. Enter again agrees."
            self._say(doubt, "warn")
            return
        without = [id_ for each in self.query(SelectionList) for id_ in each.selected]
        self.playing = True
        self._say("Playing…")
        self.run_worker(lambda: self._play(fork_spec, typed, without), thread=True)

    def _play(self, fork_spec: ForkSpec, typed: dict[str, str | None], without: list[str]) -> None:
        # Only a fork needs LangGraph, which takes seconds to import.
        from mpr.runs.fork import Fork, typed_rules

        worker, app, played = get_current_worker(), self.app, 0

        def stepped() -> None:
            nonlocal played
            if worker.is_cancelled:
                raise Cancelled
            played += 1
            app.call_from_thread(self._say, f"Playing… {count(played, 'step')}. Esc cancels.")

        try:
            added = typed_rules(typed["text"], typed["effect"], typed["on"], typed["when"])
            fork = Fork(
                self.episode.run, self.episode.id, self.step, typed["action"], without, added
            )
            path = fork.play_as(fork_spec, on_step=stepped)
        except Cancelled:
            return
        except MprError as error:
            self.playing = False
            app.call_from_thread(self._say, str(error), "bad")
        else:
            app.call_from_thread(self._done, path)

    def _done(self, path: Path) -> None:
        if self.is_current:
            self.dismiss(path)

    def _say(self, message: str, tone: str = "") -> None:
        for status in self.query("#status").results(Static):
            status.update(Text(printable(message), STYLES[tone]))

    def _rules(self) -> Iterator[tuple[Text, str]]:
        """The rules that this episode met, those of this step first."""
        known = self.episode.episode["rules"]
        for id_ in dict.fromkeys([*self.episode.rules_on(self.step), *known]):
            if id_ in known:
                yield Text(one_line(known[id_]["text"])), id_


def _field(label: str, id_: str, hint: str, options: list[str] | None = None) -> Widget:
    suggester = SuggestFromList(options, case_sensitive=False) if options else None
    return Horizontal(
        Label(label), Input(placeholder=hint, id=id_, suggester=suggester, compact=True)
    )
