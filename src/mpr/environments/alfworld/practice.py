"""The ids of practice games. An id says all that is needed to generate its game."""

import re
from dataclasses import dataclass
from pathlib import Path

from mpr.cache import cache_dir
from mpr.environment import Task
from mpr.environments.alfworld.games import GAME_FILE
from mpr.errors import InputError
from mpr.text import one_line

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
