"""Steps a second, beside the usual harness, with a scripted model that answers in 200 ms."""

import os
import sys
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from measuring import Figure, main, model_server, scaled, watch

from mpr.environments.alfworld import AlfWorld
from mpr.runs.folder import Run, summarize

GAMES, STOCK_GAMES, STEPS, WORKERS, DELAY = 64, 3, 50, 32, 0.2


def usual_harness(files: list[Path], url: str, scratch: Path) -> float:
    """One episode at a time on the stock engine. Its imports are not timed."""
    os.environ["ALFWORLD_DATA"] = str(scratch)
    import openai
    import textworld
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld.envs import PddlEnv

    ask = openai.OpenAI(base_url=url, api_key="none").chat.completions.create
    game = AlfredDemangler(PddlEnv(textworld.EnvInfos(won=True, admissible_commands=True)))
    started = time.perf_counter()
    for file in files:
        game.load(str(file))
        state, messages = game.reset(), []
        for _ in range(STEPS):
            messages.append({"role": "user", "content": state.feedback})
            reply = ask(model="scripted", messages=messages).choices[0].message.content
            messages.append({"role": "assistant", "content": reply})
            state = game.step(reply.removeprefix("Action: "))[0]
    return STEPS * len(files) / (time.perf_counter() - started)


def measure(options: Namespace, scratch: Path) -> list[Figure]:
    world, sizes = AlfWorld(options.data, options.split), []
    with model_server(DELAY) as server:
        command = [sys.executable, "-m", "mpr", "eval", "--no-memory", "--env=alfworld"]
        command += ["--model=scripted", f"--base-url={server.url}", f"--out={scratch}/run"]
        command += [f"--tasks={scaled(GAMES, options)}", f"--max-steps={STEPS}"]
        command += [f"--workers={WORKERS}", f"--split={options.split}"]
        seconds = watch(command + [f"--data={options.data}"] * bool(options.data), sizes.append)
        run = Run(scratch / "run")
        tasks, count = run.header["tasks"], scaled(STOCK_GAMES, options)
        files = [world.game_file(tasks[len(tasks) * n // count]["id"]) for n in range(count)]
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            usual = pool.submit(usual_harness, files, server.url, scratch).result()
    steps = summarize(run).steps
    ours, peak = steps / seconds, max(sizes) / 1e9
    return [
        Figure(f"Usual harness, {count} games", f"{usual:.2f} steps/s"),
        Figure(f"`mpr eval`, {len(tasks)} games, {steps:,} steps", f"{ours:.1f} steps/s"),
        Figure("Speed-up", f"{ours / usual:.1f} times", "at least 15", ours / usual >= 15),
        Figure("Peak memory of that `mpr eval`", f"{peak:.2f} GB", "under 2 GB", peak < 2),
    ]


if __name__ == "__main__":
    main(__doc__, measure)
