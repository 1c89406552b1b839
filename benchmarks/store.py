"""What a rule memory costs a live request, with the default embedder.

python benchmarks/store.py [RULES]         in a folder
python benchmarks/store.py --writes 20000  on a server, after so many writes of evidence
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier
from pathlib import Path
from uuid import uuid4

import psutil

from mpr import RuleMemory
from mpr.memory.store.snapshot import Batch
from mpr.rule import Evidence, StoredRule

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))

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
    print(f"{name:<28} {(time.process_time() - began) / repeats * 1000:8.3f} ms of CPU")


def judge(folder: str, spooled: bool, start: Barrier, counts: "SimpleQueue[int]") -> None:
    memory = RuleMemory(folder)
    memory.current()
    start.wait()
    turns, end = 0, time.monotonic() + SECONDS
    while time.monotonic() < end:
        for _ in range(READS_A_TURN):
            memory.current() if spooled else memory.snapshot()
        memory.note(evidence()) if spooled else memory.write(evidence=evidence())
        turns += 1
        time.sleep(0.01)  # The rest of a turn.
    memory.close()
    counts.put(turns)


def filler(count: int) -> list[StoredRule]:
    texts = (f"Check field {n} of the order before step {n % 17}." for n in range(count))
    return [StoredRule(id=f"r{n}", text=text, status="advisory") for n, text in enumerate(texts)]


def long_history(count: int, writes: int) -> None:
    from chroma_server import ChromaServer

    with tempfile.TemporaryDirectory() as folder:
        server = ChromaServer(Path(folder) / "server")
        server.start()
        try:
            writer, reader = (RuleMemory(server.url, spool=folder) for _ in range(2))
            writer.write(filler(count))
            replica = writer._replica
            for done in range(0, writes, 500):  # Each is a record, as if written on its own.
                page = [Batch(evidence=evidence()) for _ in range(min(500, writes - done))]
                replica.place.write(replica._appending(page, {}, None), page, 0, patient=True)
            for read in (reader.current, reader.current, reader.snapshot):
                began, size = time.perf_counter(), psutil.Process().memory_info().rss
                read()
                more = (psutil.Process().memory_info().rss - size) / 1e6
                print(f"{read.__name__}(): {time.perf_counter() - began:.3f} s, {more:+.0f} MB")
        finally:
            server.kill()


def main(count: int) -> None:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        memory = RuleMemory(folder)
        memory.write(filler(count))
        views = ["Refund order 7.", "look_up. The order is paid."]
        report("current(), unchanged", memory.current, 1000)
        report("recall, views cached", lambda: memory.current().relevant(views, 8), 200)
        report("write(evidence=...)", lambda: memory.write(evidence=evidence()), 5)
        report("read the whole memory", lambda: RuleMemory(folder).snapshot(), 3)
        report("note(...)", lambda: memory.note(evidence()), 200)
        memory.close()
        stored = memory.get("r0").wins
        for spooled, processes in ((False, 1), (True, 1), (True, 3)):
            start, counts = spawn.Barrier(processes), spawn.SimpleQueue()
            for _ in range(processes):
                spawn.Process(target=judge, args=(folder, spooled, start, counts)).start()
            turns = sum(counts.get() for _ in range(processes))
            before, stored = stored, memory.get("r0").wins
            way = f"{'note' if spooled else 'write'}, processes: {processes}"
            print(
                f"{way:<28} {turns / SECONDS:8.1f} turns a second, {turns + before - stored} lost"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rules", type=int, nargs="?", default=1000)
    parser.add_argument("--writes", type=int)
    options = parser.parse_args()
    long_history(options.rules, options.writes) if options.writes else main(options.rules)
