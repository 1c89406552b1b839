"""Our own cost of a step (graph, prompt, recall with its embedding, guard, log), and log size."""

import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import NamedTuple

from measuring import Figure, filler_rules, main, scaled
from stock_engine import play_stock

from mpr import Observation, RuleMemory
from mpr.environment import Task
from mpr.environments.alfworld import AlfWorld
from mpr.memory.rules.cel import condition
from mpr.models.chat import Reply
from mpr.nodes.context import Context
from mpr.records import add_usage
from mpr.runs.folder import Run
from mpr.runs.runner import Runner, select_tasks
from mpr.settings import Settings

GAMES, STOCK_GAMES, STEPS, RULES = 6, 2, 50, 1000


class Rig:
    """Both the environment, whose time it counts apart, and a model that answers at once."""

    name, local, replay_safe, fallback = "scripted", False, True, "look"
    calls_tools = False

    def __init__(self, world: AlfWorld) -> None:
        self.world, self.random, self.seconds = world, Random(0), 0.0
        self.instructions, self.examples = world.instructions, world.examples

    def tasks(self) -> list[Task]:
        return self.world.tasks()

    def open(self, task: str) -> "Rig":
        self.task = task
        return self

    def reset(self) -> Observation:
        def start() -> Observation:
            self.session = self.world.open(self.task)
            return self.session.reset()

        return self._timed(start)

    def step(self, action: str) -> Observation:
        return self._timed(lambda: self.session.step(action))

    def ask(self, messages: list, **options: object) -> Reply:
        return Reply(f"Action: {self.random.choice(self.offered)}", add_usage(), 0, False, False)

    def _timed(self, call: Callable[[], Observation]) -> Observation:
        started = time.perf_counter()
        seen = call()
        self.offered = seen.actions
        self.seconds += time.perf_counter() - started
        return seen


class Cost(NamedTuple):
    """Of one step."""

    ms: float
    cpu_ms: float
    log_bytes: float


def play(world: AlfWorld, tasks: list[Task], memory: Path, out: Path, **changes: object) -> Cost:
    rig = Rig(world)
    settings = Settings(learn="off", max_steps=STEPS, stop_when_stuck=False).but(**changes)
    context = Context(rig, rig, memory=RuleMemory(memory, frozen=True), settings=settings)
    context.snapshot().relevant(["Load the embedder, and build the index."], 1)
    condition.cache_clear()
    started, cpu = time.perf_counter(), time.process_time()
    steps = Runner(context, tasks).play(out).steps
    seconds, cpu = time.perf_counter() - started - rig.seconds, time.process_time() - cpu
    size = sum(file.stat().st_size for file in (out / "episodes").iterdir())
    return Cost(1000 * seconds / steps, 1000 * cpu / steps, size / steps)


def stock_step_ms(world: AlfWorld, run: Path, games: int) -> float:
    episodes = list(Run(run).episodes())[:games]
    actions = [(world.game_file(e["task"]), [s["action"] for s in e["steps"]]) for e in episodes]
    seconds = sum(played["steps"] for played in play_stock(actions))
    return 1000 * seconds / sum(len(each) for _, each in actions)


def measure(options: Namespace, scratch: Path) -> list[Figure]:
    world, memory = AlfWorld(options.data, options.split), scratch / "memory"
    tasks = select_tasks(world.tasks(), scaled(GAMES, options), seed=0)
    few, many = scaled(RULES, options), scaled(10 * RULES, options)
    RuleMemory(memory).write(filler_rules(few))
    small = play(world, tasks, memory, scratch / "small")
    short, long = (
        play(world, tasks[:1], memory, scratch / str(n), max_steps=n, enforce="none")
        for n in (50, 200)
    )
    RuleMemory(memory).write(filler_rules(many))
    large = play(world, tasks, memory, scratch / "large")
    world.close()
    stock = stock_step_ms(world, scratch / "small", scaled(STOCK_GAMES, options))

    def share(cost: Cost, rules: int, limit: float) -> Figure:
        value = f"{cost.ms:.1f} ms ({cost.cpu_ms:.1f} of CPU), {cost.ms / stock:.2f} of stock"
        met = cost.ms / stock <= limit
        return Figure(f"Our step, {rules:,} rules", value, f"at most {limit}", met)

    sizes = f"{short.log_bytes:,.0f} and {long.log_bytes:,.0f} bytes"
    linear = long.log_bytes <= 1.25 * short.log_bytes
    return [
        Figure("Stock engine step", f"{stock:.0f} ms"),
        share(small, few, 0.2),
        share(large, many, 0.4),
        Figure("Log for each step, at 50 and 200 steps", sizes, "at most 25% more", linear),
    ]


if __name__ == "__main__":
    main(__doc__, measure)
