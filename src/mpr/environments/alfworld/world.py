"""ALFWorld as an `Environment`: its commands, what a player can tell from the text, and episodes.

Commands are told apart by their shape and never by their words, so renamed games read alike.
No hidden fact of the engine gets here.
"""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from mpr.config import cache_dir
from mpr.environment import Observation, Task
from mpr.environments.alfworld import games
from mpr.environments.alfworld.games import GameFile
from mpr.environments.alfworld.pool import require_engine, shared_pool
from mpr.errors import EnvironmentFault, InputError
from mpr.files import write_whole
from mpr.syntax import Action, kind_of, syntax_of
from mpr.text import one_line

STATE_FACTS = {
    "holding": "The kind of object in hand, such as 'pen', or '' with empty hands.",
    "holding_id": "The very object in hand, such as 'pen 1', or ''.",
    "at": "The kind of place last gone to, such as 'shelf', or '' at the start.",
    "at_id": "The very place last gone to, such as 'shelf 2', or ''.",
    "treated": "Names of the '... with ...' actions done so far to the object in hand (a list).",
}
_THING = re.compile(r"[\w-]+ \d+\b")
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


Kind = Literal["go", "take", "put", "treat", "use", "other"]

PUT_FORMS = (
    "move {object} to {place}",
    "put {object} in/on {place}",
    "put {object} in {place}",
    "put {object} on {place}",
)
_TEMPLATE = re.compile(r'\baction\s+([\w-]+)\s*\{\s*template\s*::\s*"([^"]*)"')
_SLOT = re.compile(r"\[?\{(\w+)[^{}]*\}\]?")
_EMPTY = re.compile(r'"list_empty"\s*:\s*\[\s*\{\s*"rhs"\s*:\s*"([^"]*)"')


@dataclass(frozen=True)
class Commands:
    forms: dict[str, list[str]]
    kinds: dict[str, Kind]
    empty: str
    """What the game says in place of an empty list."""


@dataclass(frozen=True)
class _Command:
    template: str
    slots: list[str]
    types: list[str]
    effect: str

    @property
    def relates(self) -> bool:
        """Its effect makes or breaks a relation between its two arguments."""
        return len(self.slots) == 2 and f" ?{self.slots[0]} ?{self.slots[1]})" in self.effect


def read_commands(game: GameFile) -> Commands:
    """Raises ValueError for a game that is not ALFWorld's kind."""
    forms, kinds = _read(game.domain, tuple(_TEMPLATE.findall(game.grammar)))
    empty = _EMPTY.search(game.grammar)
    return Commands(forms, kinds, empty[1] if empty else "nothing")


@lru_cache(maxsize=8)
def _read(
    domain: str, templates: tuple[tuple[str, str], ...]
) -> tuple[dict[str, list[str]], dict[str, Kind]]:
    bodies = _action_bodies(domain)
    commands = [
        _command(template, bodies[name.lower()])
        for name, template in templates
        if name.lower() in bodies and template.strip()
    ]
    place = next((command.types[1] for command in commands if command.relates), None)
    if place is None:
        raise ValueError("its grammar and domain have no command that moves an object")
    forms: dict[str, list[str]] = {}
    kinds: dict[str, Kind] = {}
    for command in commands:
        kind, form = _kind(command, place), _form(command, place)
        name = "put" if kind == "put" else form.split()[0]
        known = forms.setdefault(name, [])
        either = re.sub(r"\{\w+\}", "{thing}", form)
        if len(command.slots) == 1 and known and re.sub(r"\{\w+\}", "{thing}", known[0]) == either:
            known[0], kinds[name] = either, "other"  # One wording serves objects and places.
        else:
            known.append(form)
            kinds.setdefault(name, kind)
    if "put" in forms:
        forms["put"] = list(dict.fromkeys([*forms["put"], *PUT_FORMS]))
    return forms, kinds


def _action_bodies(domain: str) -> dict[str, str]:
    text = " ".join(re.sub(r";.*", "", domain).lower().split())
    text = text.replace("( ", "(").replace(" )", ")")
    return dict(re.findall(r"\(:action (\S+) (.*?)(?=\(:action |$)", text))


def _command(template: str, body: str) -> _Command:
    slots = [slot.lower() for slot in _SLOT.findall(template)]
    types = dict(re.findall(r"\?(\w+) - ([\w-]+)", body.partition(":precondition")[0]))
    effect = body.partition(":effect")[2]
    return _Command(template, slots, [types.get(slot, "") for slot in slots], effect)


def _kind(command: _Command, place: str) -> Kind:
    if command.relates:
        removes = rf"\(not \(\S+ \?{command.slots[0]} \?{command.slots[1]}\)"
        return "take" if re.search(removes, command.effect) else "put"
    if len(command.slots) == 2:
        return "treat"
    if command.types == [place]:
        moves = re.search(r"\(not \(\S+ \?\w+ \?\w+\)", command.effect)
        return "go" if moves else "other"
    return "use" if command.slots else "other"


def _form(command: _Command, place: str) -> str:
    things = iter(("object", "tool"))
    roles = iter("place" if kind == place else next(things, "thing") for kind in command.types)
    return _SLOT.sub(lambda _: f"{{{next(roles)}}}", command.template)


class Tracker:
    def __init__(self, commands: Commands, opening: str) -> None:
        self._commands = commands
        self._places = set(_THING.findall(opening))
        self._holding = self._at = ""
        self._done: dict[str, list[str]] = {}
        self._contents: dict[str, list[str]] = {}

    def state(self) -> dict[str, Any]:
        done = self._done.get(self._holding, [])
        return {
            "holding": kind_of(self._holding),
            "holding_id": self._holding,
            "at": kind_of(self._at),
            "at_id": self._at,
            "treated": [name for name in done if self._commands.kinds[name] == "treat"],
        }

    def follow(self, action: Action, text: str) -> tuple[bool, dict[str, list[str]]]:
        """Note an action that took effect. Returns whether it was progress, and its sightings."""
        kind = self._commands.kinds.get(action.name, "other")
        thing = action.args.get("object", "")
        place = action.args.get("place") or action.args.get("thing", "")
        contents = None
        if kind == "take":
            self._holding = thing
            if place in self._contents:
                contents = [other for other in self._contents[place] if other != thing]
        elif kind == "put":
            self._holding = ""
            contents = list(dict.fromkeys([*self._contents.get(place, []), thing]))
        elif kind == "go":
            self._at = place
        if not thing and place in self._places:
            contents = self._listed(place, text)
        if contents is not None:
            self._contents[place] = contents
        progress = bool(thing) and action.name not in self._done.setdefault(thing, [])
        if progress:
            self._done[thing].append(action.name)
        return progress, {} if contents is None else {place: list(contents)}

    def _listed(self, place: str, text: str) -> list[str] | None:
        """What follows the last mention of a place. None where no list does, as when it is shut."""
        rest = re.split(rf"\b{re.escape(place)}\b", text)[-1]
        things = _THING.findall(rest)
        return things if things or self._commands.empty in rest else None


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
        if task.startswith(games.PREFIX):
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
        self._tasks = games.practice_tasks(split, count, seed)
        self.label = f"practice {split}"

    def game_file(self, task: str) -> Path:
        return _practice_file(task)


def _practice_file(task: str) -> Path:
    path = games.parse_id(task).path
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
