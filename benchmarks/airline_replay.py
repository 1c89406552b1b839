"""Does the live guard do on every call what a back-test says of the same history?

    python benchmarks/airline_replay.py LOG.jsonl...

Each conversation is played again, turn by turn, through `create_agent` and the middleware under
examples/packs/airline.yaml. Every other one uses a checkpointer. No model answers.
"""

import argparse
import json
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

import measuring  # noqa: F401 (It puts the tests' helpers on the path.)
from fake_embeddings import WordEmbeddings
from replaying import agrees, replay

from mpr import RuleMemory

PACK = Path(__file__).parents[1] / "examples/packs/airline.yaml"


def main(files: list[str]) -> int:
    # Each agent has only the tools that its conversation used, so most rules name one it lacks.
    logging.getLogger("mpr").setLevel(logging.ERROR)
    memory, counts = RuleMemory(embeddings=WordEmbeddings()), Counter[str]()
    memory.import_pack(PACK, enforce=True)
    for line in (line for file in files for line in Path(file).read_text().splitlines()):
        log = json.loads(line)
        counts["conversations"] += 1
        counts["logged calls"] += sum(len(m.get("tool_calls") or ()) for m in log["messages"])
        with tempfile.TemporaryDirectory() as folder:
            calls = replay(log, memory, folder, checkpointed=counts["conversations"] % 2 == 0)
        for id, live, tested in calls:
            counts.update(checked=1, refused=bool(live), disagreements=not agrees(live, tested))
            if not agrees(live, tested):
                print(log["id"], id, live, tested)
    print(", ".join(f"{count:,} {name}" for name, count in counts.items()))
    return int(counts["disagreements"] > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("logs", nargs="+")
    sys.exit(main(parser.parse_args().logs))
