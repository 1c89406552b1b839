"""Time the stock ALFWorld engine and this project's, side by side, on the same random play.

Our times include the pipe to the worker and building the observation. Neither side's include
starting its process. The run fails if any turn differs.
"""

import argparse
import os
import sys
import tempfile
import time
from random import Random
from statistics import mean

from stock_engine import play_stock

from mpr.cli.output import print_table, say
from mpr.environments.alfworld import AlfWorld
from mpr.errors import InputError


def play(world: AlfWorld, task: str, steps: int, rng: Random) -> dict:
    started = time.perf_counter()
    session = world.open(task)
    seen = [session.reset()]
    ready = time.perf_counter()
    commands = []
    for _ in range(steps):
        commands.append(rng.choice(seen[-1].actions))
        seen.append(session.step(commands[-1]))
    return {
        "reset": ready - started,
        "steps": time.perf_counter() - ready,
        "commands": commands,
        "turns": [[each.text, each.actions, each.won] for each in seen],
    }


def compare(world: AlfWorld, games: int, steps: int) -> bool:
    rng = Random(0)
    every = [task.id for task in world.tasks()]
    if not 1 <= games < min(len(every), 61) or steps < 1:
        raise InputError(f"Use 1 to {min(len(every) - 1, 60)} games, and at least 1 step.")
    warm_up, *tasks = rng.sample(every, games + 1)
    files = [world.game_file(task) for task in tasks]

    def each_game() -> list[dict]:
        world.open(warm_up).reset()
        return [play(world, task, steps, rng) for task in tasks]

    first, again = each_game(), each_game()
    world.close()
    from_disk = each_game()
    world.close()
    stock = play_stock([(file, run["commands"]) for file, run in zip(files, first, strict=True)])

    def ms(runs: list[dict], *keys: str) -> float:
        return 1000 * mean(sum(run[key] for key in keys) for run in runs)

    step, load = ms(stock, "steps") / steps, ms(stock, "load", "reset")
    rows = [
        ("step, first episode of a game", step, ms(first, "steps") / steps),
        ("step, second episode", step, ms(again, "steps") / steps),
        ("reset of a loaded game", ms(stock, "reset"), ms(again, "reset")),
        ("load and reset, first time", load, ms(first, "reset")),
        ("load and reset, translation on disk", load, ms(from_disk, "reset")),
    ]
    print_table(
        f"{world.label}: {games} games, {steps} random steps each",
        ["mean of", "stock (ms)", "ours (ms)", "times faster"],
        [(name, f"{old:.1f}", f"{new:.2f}", f"{old / new:.1f}") for name, old, new in rows],
    )
    equal = sum(ours["turns"] == theirs["turns"] for ours, theirs in zip(first, stock, strict=True))
    say(f"Equal text, admissible commands and won in {equal} of {games} games.")
    return equal == games


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="Default: practice games, which generating translates.")
    parser.add_argument("--split", default="valid_train")
    parser.add_argument("--games", type=int, default=6)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        os.environ["MPR_CACHE_DIR"] = empty
        try:
            data = options.data
            world = AlfWorld(data, options.split) if data else AlfWorld.practice("train")
            return 0 if compare(world, options.games, options.steps) else 1
        except InputError as error:
            print(error, file=sys.stderr)
            return 2


if __name__ == "__main__":
    sys.exit(main())
