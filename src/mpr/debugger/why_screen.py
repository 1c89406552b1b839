"""The box that runs the experiment on a lost episode, once the user has agreed to its cost."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, cast

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import Static

from mpr.debugger.dialog import Dialog
from mpr.debugger.episode_view import EpisodeView
from mpr.runs.fork_spec import fork_spec_of

if TYPE_CHECKING:
    from mpr.debugger.app import Debugger


class WhyScreen(Dialog[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "go", "agree")]

    def __init__(self, episode: EpisodeView) -> None:
        super().__init__()
        self.episode = episode
        self.asked: list[str] = []

    def compose(self) -> ComposeResult:
        with Vertical(id="form"):
            yield Static(Text("Why did it lose?", "bold"))
            yield Static(Text("This forks the episode without each rule that acted in it."))
            yield Static(Text("Preparing…"), id="status")

    def on_mount(self) -> None:
        self.action_go()

    def action_go(self) -> None:
        self.work(self._conduct)

    def _conduct(self, progress: Callable[[str], None]) -> bool | None:
        # Only a fork needs LangGraph, which takes seconds to import.
        from mpr.runs.replayer import Replayer
        from mpr.runs.why import Experiment

        run, status = self.episode.run, ""
        experiment = Experiment(run, self.episode.id)
        fork_spec = fork_spec_of(run, cast("Debugger", self.app).flags)
        if (deeds := experiment.deeds(fork_spec)) != self.asked:
            self.asked = deeds
            progress(f"It would {', and '.join(deeds)}. Enter agrees, and Esc cancels.")
            return None

        def forked(number: int) -> None:
            nonlocal status
            status = f"Playing fork {number} of at most {experiment.max_forks}. Esc cancels."
            progress(status)

        replayer = Replayer.of(experiment.original, fork_spec, lambda: progress(status))
        experiment.conduct(replayer, forked)
        return True
