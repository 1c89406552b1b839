"""Three processes with 50 conversations each, through a restart and an outage of their server.

    python benchmarks/soak.py [--minutes 10]

It exits with 1 if a forbidden call ran, a verdict was lost, or memory or descriptors grew.
docs/performance.md describes the method.
"""

import argparse
import asyncio
import gc
import logging
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from random import Random
from typing import NamedTuple
from uuid import uuid4

import guard_load as load
import psutil
from guard_cost import FORK, filled
from langgraph.checkpoint.memory import InMemorySaver

from mpr import RuleMemory
from mpr.conversations.folders import Conversations
from mpr.live.tenants import Tenants

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))

KINDS = ["middleware", "create_agent", "middleware"]
CONVERSATIONS, TURNS = 50, 5
MODEL_SECONDS, THINK_SECONDS = 1.0, 40.0
SETTLE_SECONDS, RECOVERY_SECONDS = 90, 2
MORE_MEMORY, MORE_DESCRIPTORS = 0.1, 10


class Turn(NamedTuple):
    run_id: str | None
    passed: bool
    forbidden: bool
    refused: bool
    began: float
    ended: float
    waited: float
    """The seconds that it spent reading the memory, and writing a failure to it."""

    @property
    def delay(self) -> float:
        """Its seconds, less those of the model."""
        return self.ended - self.began - 4 * MODEL_SECONDS


WAITS: ContextVar[list[float] | None] = ContextVar("waits", default=None)


def timed(method):
    """Adds its seconds to the turn in hand, unless its caller does."""

    def wrapper(*args, **options):
        waits, token, began = WAITS.get(), WAITS.set(None), time.monotonic()
        try:
            return method(*args, **options)
        finally:
            WAITS.reset(token)
            if waits is not None:
                waits.append(time.monotonic() - began)

    return wrapper


def evaluator(messages) -> bool:
    """A script: one request in five fails."""
    return "leaks" not in messages[0].text


async def converse(agent, saver, random: Random, end: float, turns: list[Turn]) -> None:
    """One customer after another, each with a thread that the host deletes when they leave."""
    pause = random.uniform(0, THINK_SECONDS)
    while True:
        thread = uuid4().hex
        for _ in range(random.randint(1, TURNS)):
            if time.monotonic() + pause >= end:
                return
            await asyncio.sleep(pause)
            forbidden = random.random() < 0.2
            text = load.request(random, amount=load.LIMIT + 100 if forbidden else None)
            began, waits = time.monotonic(), []
            WAITS.set(waits)
            result = await agent.ainvoke(
                {"messages": text}, {"configurable": {"thread_id": thread}}
            )
            times = began, time.monotonic(), sum(waits)
            own = result["messages"][-8:]
            refused = own[-2].status == "error"
            turns.append(Turn(result["mpr_run_id"], evaluator(own), forbidden, refused, *times))
            pause = random.uniform(0.5, 1.5) * THINK_SECONDS
        saver.delete_thread(thread)


def serve(pipe, number: int, url: str, folder: Path) -> None:
    logging.basicConfig(filename=folder.parent / f"{number}.log")
    for name in ("rules", "answers", "unless_down"):
        setattr(Tenants, name, timed(getattr(Tenants, name)))
    saver, turns = InMemorySaver(), []
    options = {"evaluator": evaluator, "conversations": folder}
    agent, rules = load.build(KINDS[number], url, saver, MODEL_SECONDS, **options)
    agent.invoke({"messages": load.request(Random())}, {"configurable": {"thread_id": "warm-up"}})
    gc.collect()  # The first after a fork copies the whole heap, and stalls every turn meanwhile.
    pipe.send("ready")
    end = pipe.recv()

    async def everyone():
        randoms = [Random(f"{number} {each}") for each in range(CONVERSATIONS)]
        await asyncio.gather(*(converse(agent, saver, each, end, turns) for each in randoms))
        await asyncio.sleep(end - time.monotonic())

    asyncio.run(everyone())
    pipe.send("served")
    pipe.recv()
    rules.memory().close()
    pipe.send((turns, len(load.refunded)))


def answer(pipe):
    if not pipe.poll(SETTLE_SECONDS):
        sys.exit(f"A worker has not answered for {SETTLE_SECONDS} s.")
    return pipe.recv()


def tell(pipes, message) -> None:
    for pipe in pipes:
        pipe.send(message)


def sizes(workers) -> list[tuple[float, int]]:
    processes = [psutil.Process(worker.pid) for worker in workers]
    return [(each.memory_info().rss / 1e6, each.num_fds()) for each in processes]


def cpu_seconds() -> float:
    """Of this process and all its children, with those that have ended."""
    me = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in [me, *me.children(recursive=True)])


def lost_verdicts(turns: list[Turn], url: str, folder: Path) -> int:
    """A verdict must be in the turn's record, and on the server as evidence."""
    listings = Conversations(folder).recorded("default").listings
    # A worker leaves what it could not store in 2 s to the next process that uses its spool.
    waiting = len(list(folder.glob(".spool-*/*.json")))
    print(f"The workers left {waiting} notes in their spool.", file=sys.stderr)
    successor = RuleMemory(url, spool=folder)
    successor.current()
    deadline = time.monotonic() + SETTLE_SECONDS
    while any(folder.glob(".spool-*/*.json")) and time.monotonic() < deadline:
        time.sleep(0.2)
    successor.close()
    # With a spool of its own, this reader sees only what has reached the server.
    snapshot = RuleMemory(url, spool=folder.parent / "reader").snapshot()
    stored = {each.episode: each.won for id in snapshot.rules for each in snapshot.evidence(id)}
    lost = 0
    for turn in turns:
        recorded, counted = listings.get(turn.run_id, {}).get("passed"), stored.get(turn.run_id)
        if {recorded, counted} != {turn.passed}:
            print(f"Lost: {turn}, recorded {recorded}, counted {counted}", file=sys.stderr)
            lost += 1
    for log in folder.parent.glob("*.log") if lost else ():
        print(log.read_text()[-3000:], file=sys.stderr)
    return lost


def spread(seconds) -> str:
    if not (found := sorted(seconds)):
        return "no turn"
    return f"median {found[len(found) // 2]:.2f} s, worst {found[-1]:.2f} s, of {len(found):,}"


def soak(seconds: float, scratch: Path, stack: ExitStack) -> list[tuple[str, str, bool | None]]:
    from chroma_server import ChromaServer

    server, folder = ChromaServer(scratch / "server"), scratch / "conversations"
    server.start()
    stack.callback(server.kill)
    url, workers, pipes = filled(server.url), [], []
    for number in range(len(KINDS)):
        ours, theirs = FORK.Pipe()
        workers.append(FORK.Process(target=serve, args=(theirs, number, url, folder), daemon=True))
        workers[-1].start()
        stack.callback(workers[-1].kill)
        theirs.close()
        pipes.append(ours)
    list(map(answer, pipes))
    began, cpu = time.monotonic(), cpu_seconds()
    tell(pipes, began + seconds)

    def at(share: float, what: str) -> float:
        time.sleep(max(0, began + share * seconds - time.monotonic()))
        print(f"{time.monotonic() - began:4.0f} s: {what}", file=sys.stderr, flush=True)
        return time.monotonic()

    at(0.2, "the first sample")
    before = sizes(workers)
    down = at(0.25, "the server is killed and started again")
    server.kill()
    server.start()
    outages = [(down, time.monotonic() + RECOVERY_SECONDS)]
    down = at(0.5, "the server hangs")
    os.kill(server.process.pid, signal.SIGSTOP)
    at(0.6, "the server is down")
    server.kill()
    at(0.7, "the server is back")
    server.start()
    outages.append((down, time.monotonic() + RECOVERY_SECONDS))
    at(1, "the last sample")
    list(map(answer, pipes))
    after, cores = sizes(workers), (cpu_seconds() - cpu) / (time.monotonic() - began)
    tell(pipes, "finish")
    results = list(map(answer, pipes))

    turns, ran = [turn for own, _ in results for turn in own], sum(count for _, count in results)
    forbidden, lost = sum(turn.forbidden for turn in turns), lost_verdicts(turns, url, folder)
    wrongly = sum(turn.refused and not turn.forbidden for turn in turns)
    hit = [t for t in turns if any(t.began < up and down < t.ended for down, up in outages)]
    spared = list(set(turns) - set(hit))
    memory, descriptors = zip(*map(zip, before, after), strict=True)
    return [
        ("Forbidden calls that ran", f"{ran} of {forbidden:,}", forbidden > 0 and not ran),
        ("Allowed refunds that were refused", f"{wrongly} of {len(turns) - forbidden:,}", None),
        ("Verdicts lost", f"{lost} of {len(turns):,}", not lost),
        (
            f"Resident MB of each process, which may grow by {MORE_MEMORY:.0%}",
            "; ".join(f"{old:.0f} to {new:.0f}" for old, new in memory),
            all(new <= old * (1 + MORE_MEMORY) for old, new in memory),
        ),
        (
            f"Open descriptors of each, which may grow by {MORE_DESCRIPTORS}",
            "; ".join(f"{old} to {new}" for old, new in descriptors),
            all(new <= old + MORE_DESCRIPTORS for old, new in descriptors),
        ),
        (
            "A turn's wait for the memory, with no outage",
            spread(t.waited for t in spared),
            None,
        ),
        ("The same, for turns that met an outage", spread(t.waited for t in hit), None),
        ("A turn's whole time beyond its model's", spread(t.delay for t in turns), None),
        ("CPU, with the server's", f"{cores:.2f} of a core", None),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    minutes = parser.parse_args().minutes
    if not 0.5 <= minutes <= 20:
        parser.error("Give --minutes from 0.5 to 20. A longer outage would outlast `max_stale`.")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        rows = soak(minutes * 60, Path(scratch), stack)
    print("| measure | result | met |\n| --- | --- | --- |")
    for name, value, met in rows:
        print(f"| {name} | {value} |", {True: "yes |", False: "**no** |", None: "|"}[met])
    sys.exit(any(met is False for _, _, met in rows))


if __name__ == "__main__":
    main()
