"""Resident memory of all processes, after 134 episodes and after 1,340, with 32 in flight."""

import sys
from argparse import Namespace
from pathlib import Path

from measuring import Figure, filler_rules, main, model_server, scaled, watch

from mpr import RuleMemory
from mpr.environments.alfworld import AlfWorld

GAMES, REPEATS, STEPS, WORKERS, RULES = 134, 10, 3, 32, 1000


class Repeated(AlfWorld):
    """Each game once, and then each nine times more."""

    def episodes(self, games: int) -> list[str]:
        once = [task.id for task in self.tasks()[:games]]
        return once + [f"{task}#{number}" for task in once for number in range(1, REPEATS)]

    def open(self, task: str):
        return super().open(task.partition("#")[0])


def play(data: str, split: str, games: str, url: str, scratch: str) -> None:
    from mpr.config import Config
    from mpr.environment import Task
    from mpr.nodes.context import Context
    from mpr.runs.runner import Runner
    from mpr.settings import Settings

    world = Repeated(data or None, split)
    config = Config(model="scripted", base_url=url, memory=f"{scratch}/memory")
    context = Context.open(config, Settings(learn="off", max_steps=STEPS), environment=world)
    tasks = [Task(id=id_) for id_ in world.episodes(int(games))]
    out = Path(scratch, "run")
    summary = Runner(context, tasks, workers=WORKERS).play(out)
    sys.exit(summary.stop or None)


def measure(options: Namespace, scratch: Path) -> list[Figure]:
    RuleMemory(scratch / "memory").write(filler_rules(scaled(RULES, options)))
    games = min(scaled(GAMES, options), len(AlfWorld(options.data, options.split).tasks()))
    samples = []

    def sample(size: int) -> None:
        samples.append((sum(1 for _ in scratch.glob("run/episodes/*.jsonl")), size / 1e9))

    with model_server(0.2) as server:
        arguments = [options.data or "", options.split, str(games), server.url, str(scratch)]
        watch([sys.executable, __file__, "play", *arguments], sample)
    first = max(size for episodes, size in samples if episodes <= games)
    last = max(size for _, size in samples)
    value, met = f"{last:.2f} GB ({last / first - 1:+.0%})", last < min(2, 1.1 * first)
    return [
        Figure(f"Peak memory, {games} episodes", f"{first:.2f} GB"),
        Figure(f"Peak memory, {games * REPEATS:,} episodes", value, "within 10%, under 2 GB", met),
    ]


if __name__ == "__main__":
    if sys.argv[1:2] == ["play"]:
        play(*sys.argv[2:])
    main(__doc__, measure)
