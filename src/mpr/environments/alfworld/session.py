"""One episode. Its whole state is the list of effective actions, so any worker can continue it."""

from pathlib import Path
from typing import Any

from mpr.environment import Observation
from mpr.environments.alfworld.commands import Commands
from mpr.environments.alfworld.pool import shared_pool
from mpr.environments.alfworld.tracker import Tracker
from mpr.errors import EnvironmentFault
from mpr.syntax import syntax_of


class GameSession:
    def __init__(self, path: Path, version: str, commands: Commands) -> None:
        self._game = {"path": str(path), "version": version}
        self._commands = commands
        self._syntax = syntax_of(commands.forms)
        self._history: list[str] = []
        self._tracker: Tracker | None = None

    def reset(self) -> Observation:
        self._history = []
        shared_pool().translate(self._game["path"])
        turn = self._ask(None)
        self._tracker = Tracker(self._commands, turn["text"])
        last_line = turn["text"].rstrip().rpartition("\n")[2]
        return Observation(
            text=turn["text"],
            actions=turn["actions"],
            won=turn["won"],
            done=turn["won"],
            state=self._tracker.state(),
            task=last_line.partition(": ")[2] or last_line,
            syntax=self._commands.forms,
        )

    def step(self, action: str) -> Observation:
        if self._tracker is None:
            raise EnvironmentFault("Call reset() before the first step().")
        parsed = self._syntax.parse(action)
        command = parsed.text if parsed.name == "put" and parsed.known else action.strip()
        turn = self._ask(command)
        progress, sightings = False, dict[str, list[str]]()
        if turn["effective"]:
            self._history.append(command)
            progress, sightings = self._tracker.follow(parsed, turn["text"])
        return Observation(
            text=turn["text"],
            actions=turn["actions"],
            won=turn["won"],
            done=turn["won"],
            no_effect=not turn["effective"],
            progress=progress,
            state=self._tracker.state(),
            sightings=sightings,
        )

    def _ask(self, command: str | None) -> dict[str, Any]:
        request = {"op": "play", **self._game, "history": self._history, "command": command}
        return shared_pool().ask(self._game["path"], request)
