"""`mpr --help`, beside importing LangGraph and Chroma."""

import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path
from statistics import median

from measuring import Figure, main, scaled

TIMES = 5
COMMANDS = (["-m", "mpr", "--help"], ["-c", "import langgraph.graph, chromadb"])


def seconds(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def measure(options: Namespace, scratch: Path) -> list[Figure]:
    pairs = [[seconds(each) for each in COMMANDS] for _ in range(scaled(TIMES, options))]
    ours, imports = map(median, zip(*pairs, strict=True))
    value = f"{ours:.2f} s, {ours / imports:.2f} of that"
    return [
        Figure("Importing LangGraph and Chroma", f"{imports:.2f} s"),
        Figure("`mpr --help`", value, "under 0.25", ours / imports < 0.25),
    ]


if __name__ == "__main__":
    main(__doc__, measure)
