"""How fast the debugger opens a large run, and steps through it.

    python benchmarks/debugger.py [--episodes 5000]

The run is synthetic: one lexical episode of a practice game, recorded many times over.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

ATTEMPTS = 5


def write_run(folder: Path, episodes: int) -> Path:
    from mpr.runs.folder import EVENTS, HEADER, Run, episode_file

    path = folder / "run"
    play = ["eval", "--model", "lexical", "--env", "practice", "--tasks", "1", "--no-memory"]
    subprocess.run(
        [sys.executable, "-m", "mpr", *play, "--out", path], check=True, capture_output=True
    )
    run = Run(path)
    (row,) = run.rows.values()
    steps = episode_file(path, row["id"]).read_text()
    with (path / EVENTS).open("w") as events:
        for number in range(episodes):
            task, attempt = divmod(number, ATTEMPTS)
            copy = {**row, "id": f"e{number}", "task": f"task {task}", "attempt": attempt + 1}
            print(json.dumps(copy), file=events)
            episode_file(path, copy["id"]).write_text(steps.replace(row["id"], copy["id"]))
    (path / HEADER).write_text(json.dumps({**run.header, "tasks": []}))
    return path


async def drawn(app: Any) -> None:
    done = asyncio.Event()
    app.screen.call_after_refresh(done.set)
    await done.wait()


async def measure(path: Path, began: float) -> None:
    """In a new process, so that starting Python and importing count."""
    import_module("mpr.cli")
    from mpr.debugger.app import Debugger
    from mpr.debugger.runs import RunView

    app = Debugger(RunView(path))

    async with app.run_test(size=(120, 40)) as pilot:
        while not app.screen.rows:
            await asyncio.sleep(0.01)
        await drawn(app)
        print(f"open, from the start of the process: {time.time() - began:.2f} s")
        for name, key in (("next task", "down"), ("next step", "l"), ("next episode", "L")):
            if key == "l":
                await pilot.press("enter")
            # The pilot sleeps after each key, so the work is measured as processor time.
            times = []
            for _ in range(20):
                start = time.process_time()
                await pilot.press(key)
                await drawn(app)
                times.append(1000 * (time.process_time() - start))
            print(f"{name}: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=5000)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        asyncio.run(measure(Path(options.measure[0]), float(options.measure[1])))
    else:
        with tempfile.TemporaryDirectory() as folder:
            path = write_run(Path(folder), options.episodes)
            print(f"{options.episodes:,} episodes", flush=True)
            subprocess.run(
                [sys.executable, __file__, "--measure", path, str(time.time())], check=True
            )
