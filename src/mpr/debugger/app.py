"""`mpr debug`: the terminal app."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from mpr.debugger.episode_screen import CompareScreen
from mpr.debugger.episode_view import EpisodeView
from mpr.debugger.run_screen import RunScreen
from mpr.debugger.run_view import RunView
from mpr.debugger.screens import Terminal


class Debugger(Terminal):
    def __init__(
        self, view: RunView, episode: EpisodeView | None = None, flags: Mapping[str, Any] = {}
    ) -> None:
        """`flags` are the user's settings for forks, such as `model`."""
        super().__init__()
        self.view, self.episode, self.flags = view, episode, dict(flags)

    async def on_mount(self) -> None:
        first = RunScreen(self.view)
        await self.push_screen(first)
        self.set_timer(0.5, self._warm_up)
        rows = self.view.run.rows
        if self.episode:
            first.open(self.episode.id)
        elif rows and (original := self.view.original()):
            self.push_screen(
                CompareScreen(original, (self.view, self.view.episode(next(iter(rows)))))
            )

    def _warm_up(self) -> None:
        """Once the run is on the screen, so that the first step with a condition does not lag."""
        self.run_worker(lambda: import_module("mpr.memory.rules.conditions"), thread=True)
