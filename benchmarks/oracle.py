"""Plays random conversations through the middleware, the chat graph, `Guard`, `check_call` and a
back-test, and counts those in which one of them decides otherwise than an oracle does.

The models and tools are scripted. Progress is kept in --log, so a stopped run goes on from there.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from agreement import Desk

CHUNK = 1000


@cache
def desk_in(folder: str) -> Desk:
    """One for each worker, since it builds agents for each set of rules that it meets."""
    return Desk(tempfile.mkdtemp(dir=folder))


def play(folder: str, seeds: range) -> list[str]:
    return [line for seed in seeds for line in desk_in(folder).disagreements(seed)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--log", type=Path, default=Path("runs/agreement.log"))
    options = parser.parse_args()
    options.log.parent.mkdir(parents=True, exist_ok=True)
    options.log.touch()
    lines = options.log.read_text().splitlines()
    done = max((int(line.split()[1]) for line in lines if line.startswith("played")), default=0)
    starts = range(done, options.conversations, CHUNK)
    chunks = [range(start, min(start + CHUNK, options.conversations)) for start in starts]
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(options.workers) as pool:
        for seeds, found in zip(chunks, pool.map(partial(play, folder), chunks), strict=True):
            with options.log.open("a") as log:
                print(*found, f"played {seeds.stop}", sep="\n", file=log)
    wrong = [line for line in options.log.read_text().splitlines() if line.startswith("seed")]
    print(*wrong, f"{options.conversations:,} conversations, {len(wrong)} disagreements", sep="\n")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
