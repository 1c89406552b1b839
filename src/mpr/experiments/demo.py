"""The demo: learn on practice games, then play unseen ones with and without what was learned."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpr.config import Config
from mpr.environment import tasks_of
from mpr.environments.alfworld import AlfWorld
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError
from mpr.models.spec import MODEL_FREE
from mpr.nodes.context import Context
from mpr.runs.folder import STAGES
from mpr.runs.runner import Runner, select_tasks, training_schedule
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
    runner: Runner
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
    seed, actor = config.seed or 0, getattr(config.role("actor"), "model", "")
    config = config.but(
        memory=str(memory_of(out)), namespace=None, conversations=None, reply_cache=None
    )

    def runner(
        config: Config, settings: Settings, games: int, rounds: int | None = None, **given: Any
    ) -> Runner:
        environment = EnvironmentSpec(env=config.env)
        context = Context.open(config, settings, environment=environment, **given)
        tasks = select_tasks(tasks_of(context.environment), games, seed=seed, containing=ROOMS)
        schedule = training_schedule(context, rounds=rounds) if context.can_learn else Schedule()
        return Runner(context, tasks, schedule, config.workers or 1, config.ray)

    practice = config.but(env=f"{__name__}:training_games")
    if actor not in MODEL_FREE:
        title = f"{actor} plays {MODEL_GAMES} games, reflects on each loss and writes rules"
        ready = runner(practice, Settings(max_steps=MODEL_STEPS, seed=seed), MODEL_GAMES, 1)
        yield Stage("reflect", title, ready, out / STAGES / "reflect")

    title = "The lexical actor, which is no model, gathers experience; rules are mined and tried"
    ready = runner(practice, Settings(seed=seed), LEXICAL_GAMES, models={"actor": "lexical"})
    yield Stage("mine", title, ready, out / STAGES / "mine")

    unseen = config.but(env="practice")
    settings = Settings(max_steps=TEST_STEPS, seed=seed, learn="off", trust_rules=True)
    title = f"{actor} plays {TEST_GAMES} unseen games under the environment's guard, without rules"
    ready = runner(unseen.but(memory=None), settings, TEST_GAMES)
    yield Stage("without_rules", title, ready, out / STAGES / "without-rules")

    title = f"{actor} plays the same games with the frozen rules, recalled and enforced"
    yield Stage("with_rules", title, runner(unseen, settings, TEST_GAMES), out)
