"""The demo: learn on practice games, then play unseen ones with and without what was learned."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mpr.config import Config
from mpr.environment import tasks_of
from mpr.environments.alfworld import AlfWorld
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError
from mpr.models.spec import MODEL_FREE
from mpr.nodes.context import Context
from mpr.runs.flags import budget_from
from mpr.runs.folder import STAGES
from mpr.runs.runner import Runner, training_schedule
from mpr.runs.selection import select_tasks
from mpr.settings import Schedule, Settings
from mpr.spec import AgentSpec, MemorySpec, models_from, name_of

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
    models, seed = models_from(config), config.seed or 0
    actor = name_of(models["actor"])
    memory = MemorySpec(str(memory_of(out)), embedder=config.embedder)

    def runner(spec: AgentSpec, games: int, rounds: int | None = None) -> Runner:
        context = Context.open(spec, budget_from(config))
        tasks = select_tasks(tasks_of(context.environment), games, seed=seed, containing=ROOMS)
        schedule = training_schedule(context, rounds=rounds) if context.can_learn else Schedule()
        return Runner(context, tasks, schedule, config.workers or 1, config.ray)

    practice = EnvironmentSpec(env=f"{__name__}:training_games")
    if actor not in MODEL_FREE:
        spec = AgentSpec(practice, models, memory, Settings(max_steps=MODEL_STEPS, seed=seed))
        title = f"{actor} plays {MODEL_GAMES} games, reflects on each loss and writes rules"
        yield Stage("reflect", title, runner(spec, MODEL_GAMES, 1), out / STAGES / "reflect")

    spec = AgentSpec(practice, {"actor": "lexical"}, memory, Settings(seed=seed))
    title = "The lexical actor, which is no model, gathers experience; rules are mined and tried"
    yield Stage("mine", title, runner(spec, LEXICAL_GAMES), out / STAGES / "mine")

    unseen = EnvironmentSpec(env="practice")
    settings = Settings(max_steps=TEST_STEPS, seed=seed, learn="off", trust_rules=True)
    spec = AgentSpec(unseen, models, None, settings)
    title = f"{actor} plays {TEST_GAMES} unseen games under the environment's guard, without rules"
    yield Stage("without_rules", title, runner(spec, TEST_GAMES), out / STAGES / "without-rules")

    spec = replace(spec, memory=replace(memory, frozen=True))
    title = f"{actor} plays the same games with the frozen rules, recalled and enforced"
    yield Stage("with_rules", title, runner(spec, TEST_GAMES), out)
