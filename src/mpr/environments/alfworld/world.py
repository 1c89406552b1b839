"""ALFWorld as an `Environment`."""

import json
from functools import lru_cache
from pathlib import Path

from mpr.cache import cache_dir
from mpr.environment import Task
from mpr.environments.alfworld import games, practice
from mpr.environments.alfworld.commands import Commands, read_commands
from mpr.environments.alfworld.pool import require_engine, shared_pool
from mpr.environments.alfworld.session import GameSession
from mpr.environments.alfworld.tracker import STATE_FACTS
from mpr.errors import InputError
from mpr.files import write_whole
from mpr.text import one_line

INSTRUCTIONS = (
    "You are in a room of a house, in a text game, with a task to complete. "
    "Each turn you give one command and the game says what happened. "
    "Name objects and places as the game does, with their numbers. "
    'A command that is not possible gets "Nothing happens."'
)
EXAMPLES = (
    "Thought: I want to see what is on that shelf.\nAction: go to shelf 2\n\n"
    "Thought: I will check what I am carrying.\nAction: inventory"
)


class AlfWorld:
    """One split of ALFWorld's text games.

    `data` defaults to ALFWORLD_DATA, then to the folder of `mpr data download`. It may be the
    folder above json_2.1.1, that folder, or one split's folder, which then overrides `split`.
    """

    name = "alfworld"
    replay_safe = True
    fallback = "look"
    instructions = INSTRUCTIONS
    examples = EXAMPLES
    state_facts = STATE_FACTS

    def __init__(self, data: str | Path | None = None, split: str = "valid_unseen") -> None:
        require_engine()
        folder = games.require_data(data)
        if games.is_split(folder):
            folder, split = folder.parent, folder.name
        elif split not in (present := games.splits_in(folder)):
            raise InputError(
                f"{folder} has no split {one_line(split, 60)!r}. "
                f"Choose one of: {', '.join(present)}."
            )
        self.label = split
        self._root = folder
        self._tasks: list[Task] | None = None

    @staticmethod
    def practice(split: str, count: int | None = None, seed: int = 0) -> "AlfWorld":
        """Generated games that need no download. `split` is "train" or "test"."""
        return _PracticeWorld(split, count, seed)

    def tasks(self) -> list[Task]:
        if self._tasks is None:
            self._tasks = games.playable_tasks(self._root / self.label)
        return list(self._tasks)

    def open(self, task: str) -> GameSession:
        shared_pool().users.add(self)
        path = self.game_file(task)
        version = _version(path)
        return GameSession(path, version, _commands(path, version))

    def game_file(self, task: str) -> Path:
        """The task's file. A practice game is generated first, unless it is in the cache."""
        if task.startswith(practice.PREFIX):
            return _practice_file(task)
        parts = task.split("/")
        path = self._root.joinpath(*parts, games.GAME_FILE)
        if len(parts) != 3 or ".." in parts or len(task) > 250 or not path.is_file():
            raise InputError(
                f"{self._root} has no game {one_line(task, 200)!r}. "
                "A task id is `split/task/trial`, as `tasks()` lists them."
            )
        return path

    def close(self) -> None:
        """Stops the workers, unless another `AlfWorld` uses them. They start again on demand."""
        shared_pool().release(self)


class _PracticeWorld(AlfWorld):
    def __init__(self, split: str, count: int | None, seed: int) -> None:
        require_engine()
        self._tasks = practice.practice_tasks(split, count, seed)
        self.label = f"practice {split}"

    def game_file(self, task: str) -> Path:
        return _practice_file(task)


def _practice_file(task: str) -> Path:
    path = practice.parse_id(task).path
    try:
        _commands(path, _version(path))
    except (OSError, InputError):  # Missing or damaged. Racing processes write the same bytes.
        game = shared_pool().ask(str(path), {"op": "practice", "task": task})
        try:
            write_whole(path, json.dumps(game).encode(), parents=True)
        except OSError as error:
            raise InputError(
                f"Cannot save a practice game in {cache_dir()}: {error.strerror}. "
                "Set MPR_CACHE_DIR to a folder that you can write to."
            ) from error
    return path


def _version(path: Path) -> str:
    status = path.stat()
    return f"{status.st_mtime_ns}-{status.st_size}"


@lru_cache(maxsize=512)
def _commands(path: Path, version: str) -> Commands:
    """`version` is part of the cache's key, so that a changed file is read again."""
    try:
        return read_commands(games.read_game(path))
    except InputError:
        raise
    except ValueError as error:
        raise games.corrupt(path, str(error)) from error
