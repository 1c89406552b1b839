"""What a run that was played to the step limit would have cost and won, had stuck episodes stopped.

python benchmarks/stuck_calls.py RUN
"""

import argparse

from mpr.memory.learning.reflection import cycle_length
from mpr.runs.folder import Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    stopped = calls = won = 0
    episodes = list(Run(parser.parse_args().run).episodes())
    for episode in episodes:
        steps = episode["steps"]
        end = next((n for n in range(1, len(steps)) if cycle_length(steps[:n])), len(steps))
        stopped += end < len(steps)
        won += end == len(steps) and episode["outcome"] == "won"
        calls += sum(len(each["calls"]) for step in steps[:end] for each in step["tries"])
    print(f"{stopped} of {len(episodes)} episodes stop early, {won} win, in {calls:,} calls")


if __name__ == "__main__":
    main()
