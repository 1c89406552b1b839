"""What a rule memory in a folder costs, with the default embedder.

python benchmarks/store.py [RULES]
"""

import argparse
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier
from uuid import uuid4

from mpr import RuleMemory
from mpr.rule import Evidence, StoredRule

SECONDS = 6
READS_A_TURN = 8


def evidence() -> list[tuple[str, Evidence]]:
    judged = Evidence(episode=uuid4().hex, task="task", actor="actor", won=True, recalled=True)
    return [(f"r{n}", judged) for n in range(5)]


def report(name: str, job: Callable[[], object], repeats: int) -> None:
    job()
    began = time.process_time()
    for _ in range(repeats):
        job()
    print(f"{name:<28} {(time.process_time() - began) / repeats * 1000:8.2f} ms of CPU")


def judge(folder: str, start: Barrier, counts: "SimpleQueue[int]") -> None:
    memory = RuleMemory(folder)
    memory.current()
    start.wait()
    turns, end = 0, time.monotonic() + SECONDS
    while time.monotonic() < end:
        for _ in range(READS_A_TURN):
            memory.current()
        memory.note(evidence())
        turns += 1
        time.sleep(0.01)  # The rest of a turn.
    counts.put(turns)


def main(count: int) -> None:
    spawn, numbers = multiprocessing.get_context("spawn"), itertools.count()
    with tempfile.TemporaryDirectory() as folder:
        memory = RuleMemory(folder)
        texts = (f"Check field {n} of the order before step {n % 17}." for n in range(count))
        memory.write(
            [StoredRule(id=f"r{n}", text=t, status="advisory") for n, t in enumerate(texts)]
        )
        views = ["Refund order 7.", "look_up. The order is paid."]
        report("note()", lambda: memory.note(evidence()), 200)
        report("current(), unchanged", memory.current, 1000)
        report("recall(), all fit", lambda: memory.recall(views, 10**9), 20)
        report("recall(), Chroma chooses", lambda: memory.recall(views, 100), 20)
        report("write() of evidence", lambda: memory.write(evidence=evidence()), 20)
        report("add() of a new rule", lambda: memory.add(f"Be brief, {next(numbers)}."), 5)
        report("read the whole memory", lambda: RuleMemory(folder).snapshot(), 3)
        stored = memory.get("r0").wins
        for processes in (1, 3):
            start, counts = spawn.Barrier(processes), spawn.SimpleQueue()
            for _ in range(processes):
                spawn.Process(target=judge, args=(folder, start, counts)).start()
            turns = sum(counts.get() for _ in range(processes))
            before, stored = stored, memory.get("r0").wins
            name, lost = f"processes: {processes}", turns + before - stored
            print(f"{name:<28} {turns / SECONDS:8.1f} turns a second, {lost} lost")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rules", type=int, nargs="?", default=1000)
    main(parser.parse_args().rules)
