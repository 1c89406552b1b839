"""Plays on the unmodified engine, in a process of its own, to compare output and speed with."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpr.errors import EnvironmentFault


def play_stock(
    episodes: Sequence[tuple[Path, Sequence[str]]], hash_seed: int = 1
) -> list[dict[str, Any]]:
    """For each game file and its commands: `turns` as [text, actions, won], and times in seconds.

    The default hash seed differs from the workers', so a comparison covers that too.
    """
    result = subprocess.run(
        [sys.executable, "-P", __file__],
        input=json.dumps([[str(path), list(commands)] for path, commands in episodes]),
        env=os.environ | {"PYTHONHASHSEED": str(hash_seed), "ALFWORLD_DATA": tempfile.gettempdir()},
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        raise EnvironmentFault(f"The stock engine failed: {result.stderr[-500:]}")
    played: list[dict[str, Any]] = json.loads(result.stdout.splitlines()[-1])
    return played


def _main() -> None:
    import textworld
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld.envs import PddlEnv

    game = AlfredDemangler(PddlEnv(textworld.EnvInfos(won=True, admissible_commands=True)))
    played = []
    for path, commands in json.load(sys.stdin):
        started = time.perf_counter()
        game.load(path)
        loaded = time.perf_counter()
        states = [game.reset()]
        ready = time.perf_counter()
        states += [game.step(command)[0] for command in commands]
        played.append(
            {
                "load": loaded - started,
                "reset": ready - loaded,
                "steps": time.perf_counter() - ready,
                "turns": [[s.feedback, s["admissible_commands"], s["won"]] for s in states],
            }
        )
    print(json.dumps(played))


if __name__ == "__main__":
    _main()
