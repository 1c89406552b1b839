"""The form that forks an episode. The fork plays in a thread, and can be cancelled."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.widgets import Button, Input, Label, SelectionList, Static

from mpr.debugger.dialog import Dialog, field
from mpr.debugger.episode_view import EpisodeView
from mpr.debugger.lines import count
from mpr.errors import MprError
from mpr.runs.fork_spec import ForkSpec, fork_spec_of
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.debugger.app import Debugger


class ForkScreen(Dialog[Path]):
    AUTO_FOCUS = "#action"

    def __init__(self, episode: EpisodeView, page: int) -> None:
        super().__init__()
        self.episode, self.step = episode, page if page < episode.end else max(episode.end - 1, 1)
        self.agreed: list[str] = []

    def compose(self) -> ComposeResult:
        episode, step = self.episode, self.step
        offered = [one_line(each) for each in episode.step(step).situation.offered or ()]
        taken = episode.entry(step).text if step < episode.end else "nothing"
        with Vertical(id="form"):
            yield Static(Text(f"Fork at step {step}, which was: {one_line(taken, 44)}", "bold"))
            hint = (
                "the actor chooses; → completes what you type" if offered else "the actor chooses"
            )
            yield field("Take action", "action", hint, offered)
            if rules := list(self._rules()):
                yield Horizontal(
                    Label("Switch off"), SelectionList(*rules, compact=True), id="rules"
                )
            yield field("Add a rule", "text", "its text")
            yield field(
                "effect", "effect", "advise, forbid or prefer", ["advise", "forbid", "prefer"]
            )
            yield field("on action", "on", "any")
            yield field("when", "when", "a CEL condition; always")
            yield field("Model", "model", one_line(episode.episode["actor"]))
            yield Static(
                Text("Tab moves on, Space ticks a rule, Enter in a field plays, Esc cancels."),
                id="status",
            )
            yield Button("Play on", variant="primary", compact=True)

    def on_input_submitted(self) -> None:
        self.on_button_pressed()

    def on_selection_list_selected_changed(self, event: SelectionList.SelectedChanged[str]) -> None:
        # A tick shows only as a colour, which not every terminal has.
        self.say(f"Switched off: {', '.join(event.selection_list.selected) or 'no rule'}.")

    def on_button_pressed(self) -> None:
        typed = {str(each.id): each.value.strip() or None for each in self.query(Input)}
        flags = cast("Debugger", self.app).flags
        try:
            fork_spec = fork_spec_of(
                self.episode.run, flags | {"model": typed["model"] or flags.get("model")}
            )
        except MprError as error:
            self.say(str(error), "bad")
            return
        if fork_spec.unvouched and fork_spec.unvouched != self.agreed:
            self.agreed = fork_spec.unvouched
            deeds = ", and ".join(fork_spec.unvouched)
            doubt = f"On the folder's word alone, this would {deeds}. Enter again agrees."
            self.say(doubt, "warn")
            return
        without = [id_ for each in self.query(SelectionList) for id_ in each.selected]
        self.work(lambda progress: self._play(fork_spec, typed, without, progress))

    def _play(
        self,
        fork_spec: ForkSpec,
        typed: dict[str, str | None],
        without: list[str],
        progress: Callable[[str], None],
    ) -> Path:
        progress("Playing…")
        # Only a fork needs LangGraph, which takes seconds to import.
        from mpr.runs.fork import Fork, typed_rules

        played = itertools.count(1)
        added = typed_rules(typed["text"], typed["effect"], typed["on"], typed["when"])
        fork = Fork(self.episode.run, self.episode.id, self.step, typed["action"], without, added)
        return fork.play_as(
            fork_spec,
            on_step=lambda: progress(f"Playing… {count(next(played), 'step')}. Esc cancels."),
        )

    def _rules(self) -> Iterator[tuple[Text, str]]:
        """The rules that this episode met, those of this step first."""
        known = self.episode.episode["rules"]
        for id_ in dict.fromkeys([*self.episode.rules_on(self.step), *known]):
            if id_ in known:
                yield Text(one_line(known[id_]["text"])), id_
