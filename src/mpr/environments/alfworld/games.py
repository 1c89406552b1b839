"""Finding and reading games. Files are in the official layout, `split/task/trial/game.tw-pddl`, and
a practice game's id says all that is needed to generate it."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from mpr.config import cache_dir
from mpr.environment import Task
from mpr.errors import InputError
from mpr.text import one_line

GAME_FILE = "game.tw-pddl"
RELEASE = "json_2.1.1"
MAX_GAME_BYTES = 5_000_000
_GET_GAMES = "Name the folder that holds json_2.1.1, or fetch the games with `mpr data download`."
PREFIX = "practice/"
DEFAULT_COUNTS = {"train": 60, "test": 36}
MAX_COUNT = 10_000
SIZES = ("small", "medium", "full")
TASK_TYPES = (
    "pick_and_place_simple",
    "look_at_obj_in_light",
    "pick_clean_then_place_in_recep",
    "pick_heat_then_place_in_recep",
    "pick_cool_then_place_in_recep",
    "pick_two_obj_and_place",
)
# Raise it whenever the generator's output changes, so that cached games are made again.
_GENERATOR_VERSION = "v1"
_ID = re.compile(r"practice/(train|test)/\w+/\w+/seed(-?\d{1,20})-(\d{1,5})")


@dataclass(frozen=True)
class GameFile:
    domain: str
    grammar: str
    problem: str
    solvable: bool = True

    def as_json(self) -> dict[str, str | bool]:
        return {
            "pddl_domain": self.domain,
            "grammar": self.grammar,
            "pddl_problem": self.problem,
            "solvable": self.solvable,
        }


def corrupt(path: Path, reason: str) -> InputError:
    return InputError(
        f"The game file {path} is corrupt: {one_line(reason, 160)}. "
        "Delete it, or restore it with `mpr data download --force`."
    )


def read_game(path: Path) -> GameFile:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_GAME_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the game file {path}: {error.strerror}.") from error
    if len(raw) > MAX_GAME_BYTES:
        raise corrupt(path, f"it is over the limit of {MAX_GAME_BYTES:,} bytes")
    try:
        data = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise corrupt(path, f"it is not valid JSON ({error})") from error
    if not isinstance(data, dict):
        raise corrupt(path, "it is not a JSON object")
    if data.get("solvable") is False:
        return GameFile("", "", "", solvable=False)
    for key in ("pddl_domain", "grammar", "pddl_problem"):
        if not isinstance(data.get(key), str):
            raise corrupt(path, f"it has no `{key}` text")
    solvable = bool(data.get("solvable"))
    return GameFile(data["pddl_domain"], data["grammar"], data["pddl_problem"], solvable)


def named_folder(data: str | Path | None) -> Path | None:
    named = data or os.environ.get("ALFWORLD_DATA")
    return Path(named).expanduser().resolve() if named else None


def download_folder() -> Path:
    return cache_dir() / "alfworld"


def find_data(data: str | Path | None = None) -> Path | None:
    """The folder of splits, or the one split that was named. None: nothing named or downloaded."""
    named = named_folder(data)
    folder = named or download_folder()
    for candidate in (folder / RELEASE, folder):
        if is_split(candidate) or splits_in(candidate):
            return candidate
    if named is None:
        return None
    source = "" if data else " (from ALFWORLD_DATA)"
    problem = "holds no ALFWorld games" if os.path.isdir(named) else "is not a folder"  # noqa: PTH112
    raise InputError(f"{named}{source} {problem}. {_GET_GAMES}")


def require_data(data: str | Path | None) -> Path:
    if (folder := find_data(data)) is None:
        raise InputError(
            "No ALFWorld games were found. Fetch them with `mpr data download`, "
            "or name their folder with --data or ALFWORLD_DATA."
        )
    return folder


def root_and_splits(data: str | Path | None) -> tuple[Path, list[str]]:
    """The folder that task ids start from, and the splits that `data` covers."""
    folder = require_data(data)
    return (folder.parent, [folder.name]) if is_split(folder) else (folder, splits_in(folder))


def is_split(folder: Path) -> bool:
    try:
        return any(folder.glob(f"*/*/{GAME_FILE}"))
    except OSError:
        return False


def splits_in(folder: Path) -> list[str]:
    try:
        return sorted(child.name for child in folder.iterdir() if is_split(child))
    except OSError:
        return []


def playable_tasks(split: Path) -> list[Task]:
    """The games that ALFWorld itself plays: solvable, with no slicing and no carried container."""
    tasks = []
    for path in sorted(split.glob(f"*/*/{GAME_FILE}")):
        goal, trial = path.parts[-3:-1]
        if "movable" not in goal and "Sliced" not in goal and read_game(path).solvable:
            task = f"{split.name}/{goal}/{trial}"
            tasks.append(Task(id=task, group=goal.split("-")[0], cluster=goal))
    if not tasks:
        raise InputError(f"{split} holds no playable game. {_GET_GAMES}")
    return tasks


@dataclass(frozen=True)
class Practice:
    split: str
    seed: int
    index: int

    @property
    def task_type(self) -> str:
        return TASK_TYPES[self.index % len(TASK_TYPES)]

    @property
    def size(self) -> str:
        return SIZES[self.index // len(TASK_TYPES) % len(SIZES)]

    @property
    def id(self) -> str:
        return f"{PREFIX}{self.split}/{self.size}/{self.task_type}/seed{self.seed}-{self.index:03}"

    @property
    def path(self) -> Path:
        return (
            cache_dir()
            / f"practice-{_GENERATOR_VERSION}"
            / self.id.removeprefix(PREFIX)
            / GAME_FILE
        )


def parse_id(task: str) -> Practice:
    found = _ID.fullmatch(task)
    if found and (game := Practice(found[1], int(found[2]), int(found[3]))).id == task:
        return game
    raise InputError(
        f"There is no practice game {one_line(task, 200)!r}. "
        f"Use an id as `tasks()` lists them, such as {Practice('test', 0, 0).id}."
    )


def practice_tasks(split: str, count: int | None, seed: int) -> list[Task]:
    if split not in DEFAULT_COUNTS:
        raise InputError(
            f"Practice games have no split {one_line(split, 60)!r}. Choose one of: train, test."
        )
    count = DEFAULT_COUNTS[split] if count is None else count
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"Ask for 1 to {MAX_COUNT:,} practice games, not {count}.")
    if abs(seed) >= 10**20:
        raise InputError("The seed of practice games must have at most 20 digits.")
    games = (Practice(split, seed, index) for index in range(count))
    return [Task(id=game.id, group=game.task_type, cluster=game.id) for game in games]
