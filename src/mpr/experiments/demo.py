"""The demo: learn on practice games, then play unseen ones with and without what was learned."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mpr.config import Config
from mpr.environment import tasks_of
from mpr.environments.alfworld import AlfWorld
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError
from mpr.models.lexical import CHOOSERS
from mpr.runs.folder import STAGES
from mpr.runs.request import Request, resources_from
from mpr.runs.runner import training_schedule
from mpr.runs.selection import select_tasks
from mpr.runs.setup import MemorySpec, Setup, models_from, name_of
from mpr.settings import Schedule, Settings

# Sized so that a 360M model on two CPU cores is done in a few minutes.
ROOMS = "/small/"
MODEL_GAMES, MODEL_STEPS = 2, 8
LEXICAL_GAMES = 60
TEST_GAMES, TEST_STEPS = 6, 20


@dataclass(frozen=True)
class Stage:
    name: str
    title: str
    request: Request
    out: Path


def training_games() -> AlfWorld:
    """Only a third of practice games are in small rooms."""
    return AlfWorld.practice("train", 3 * LEXICAL_GAMES)


def memory_of(out: Path) -> Path:
    return out / STAGES / "memory"


def stages(config: Config, out: Path) -> Iterator[Stage]:
    """Each is set up only when the one before has been played. The last is the run at `out`."""
    if out.exists() and not (out / STAGES).is_dir() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not a demo's run. Name a new or empty folder.")
    models, seed = models_from(config), config.seed or 0
    actor = name_of(models["actor"])
    memory = MemorySpec(str(memory_of(out)), embedder=config.embedder)

    def request(setup: Setup, games: int, rounds: int | None = None) -> Request:
        resources = resources_from(config)
        kit = setup.open(resources.budget)
        tasks = select_tasks(tasks_of(kit.environment), games, seed=seed, containing=ROOMS)
        schedule = training_schedule(kit, rounds=rounds) if kit.can_learn else Schedule()
        return Request(setup, kit, tasks, schedule, resources)

    practice = EnvironmentSpec(env=f"{__name__}:training_games")
    if actor not in CHOOSERS:
        setup = Setup(practice, models, memory, Settings(max_steps=MODEL_STEPS, seed=seed))
        title = f"{actor} plays {MODEL_GAMES} games, reflects on each loss and writes rules"
        yield Stage("reflect", title, request(setup, MODEL_GAMES, 1), out / STAGES / "reflect")

    setup = Setup(practice, {"actor": "lexical"}, memory, Settings(seed=seed))
    title = "The lexical actor, which is no model, gathers experience; rules are mined and tried"
    yield Stage("mine", title, request(setup, LEXICAL_GAMES), out / STAGES / "mine")

    unseen = EnvironmentSpec(env="practice")
    settings = Settings(max_steps=TEST_STEPS, seed=seed, learn="off", trust_rules=True)
    setup = Setup(unseen, models, None, settings)
    title = f"{actor} plays {TEST_GAMES} unseen games under the environment's guard, without rules"
    yield Stage("without_rules", title, request(setup, TEST_GAMES), out / STAGES / "without-rules")

    setup = replace(setup, memory=replace(memory, frozen=True))
    title = f"{actor} plays the same games with the frozen rules, recalled and enforced"
    yield Stage("with_rules", title, request(setup, TEST_GAMES), out)
