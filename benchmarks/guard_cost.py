"""What the guard adds to a turn, for `RuleMiddleware` and `mpr.create_agent`.

    python benchmarks/guard_cost.py [--released CHECKOUT] [--scale 0.2] [--only turns]

Each agent runs in a process of its own, so all that it does in the background is charged to it.
A row that misses its target is named on stderr. docs/performance.md describes the method.
"""

import argparse
import gc
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from statistics import median

import chromadb  # noqa: F401  Imported once, before the workers are forked.
import guard_load as load
import httpx
from langgraph.checkpoint.memory import InMemorySaver

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))

KINDS = ["middleware"] if load.IS_FIRST_RELEASE else ["middleware", "create_agent"]
FORK = multiprocessing.get_context("fork")
WARM_UP, BLOCK, WINDOW = 5, 10, 10
IDLE_SECONDS = 1.2
"""Longer than a reading of the rules is reused for the prompt."""


class Worker:
    """One agent. Its methods run in its own process."""

    def __init__(self, kind, memory, judged=False, thread=None, seed=0, **options):
        self.saver = InMemorySaver() if thread == "checkpointer" else None
        if judged:
            options["evaluator"] = lambda messages: "dealt with" in messages[-1].text
        self.agent, self.rules = load.build(kind, memory, self.saver, **options)
        self.random, self.resends, self.messages = Random(seed), thread == "resent", []
        self.config = {"configurable": {"thread_id": "warm-up"}}
        self.turns(WARM_UP)
        self.config, self.messages = {"configurable": {"thread_id": "measured"}}, []
        gc.collect()  # The first after a fork copies the whole heap, which no turn should pay for.
        self.began = time.process_time()

    def turns(self, count, calls=3, **options):
        """Their CPU seconds."""
        began = time.process_time()
        for _ in range(count):
            messages = [*self.messages, ("user", load.request(self.random, calls))]
            result = self.agent.invoke({"messages": messages}, self.config, **options)
            answers = [each for each in result["messages"][-2 * calls - 1 :] if each.type == "tool"]
            assert [each.status for each in answers] == ["success"] * calls, answers
            assert self.rules is None or result["mpr_run_id"]
            self.messages = result["messages"] if self.resends else []
        return time.process_time() - began

    def lengthen(self, count):
        """Turns that only make the thread longer."""
        self.turns(count, calls=1, **({"durability": "exit"} if self.saver else {}))

    def total(self):
        """All CPU seconds since the warm-up, once the evidence is in Chroma."""
        if self.rules is not None and not load.IS_FIRST_RELEASE:
            self.rules.memory().close()
        return time.process_time() - self.began

    def turns_for(self, seconds):
        began, count = time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            self.turns(1)
            count += 1
        self.total()
        return count / (time.perf_counter() - began)

    def requests(self, count, calls):
        """For each turn. The process is idle before each, so that none reuses a reading."""
        sent, send = [], httpx.Client.send
        httpx.Client.send = lambda *args, **options: sent.append(1) or send(*args, **options)
        for _ in range(count):
            time.sleep(IDLE_SECONDS)
            self.turns(1, calls)
        httpx.Client.send = send
        return len(sent) / count


class Remote:
    def __init__(self, *args, **options):
        self.pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=self._serve, args=(theirs, args, options), daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self, *order):
        self.pipe.send(order)
        return self.pipe.recv()

    def _serve(self, pipe, args, options):
        worker = Worker(*args, **options)
        pipe.send("ready")
        for name, *values in iter(pipe.recv, None):
            pipe.send(getattr(worker, name)(*values))


@contextmanager
def started(workers):
    with ExitStack() as stack:
        for worker in workers.values():
            stack.callback(worker.process.kill)
        for worker in workers.values():
            worker.pipe.recv()
        yield workers


def at_once(workers, *order):
    for worker in workers:
        worker.pipe.send(order)
    return [worker.pipe.recv() for worker in workers]


def filled(memory, rules=20):
    """In a child, since a process that has opened Chroma is no longer a plain one to fork."""
    process = FORK.Process(target=load.fill, args=(memory, rules))
    process.start()
    process.join()
    return memory


def turns(scratch, scale):
    cases = {"20 rules": (20, False), "1,000 rules": (1000, False), "an evaluator": (20, True)}
    workers = {"bare": Remote("bare", None)}
    memories = {rules: filled(scratch / str(rules), rules) for rules in (20, 1000)}
    for case, (rules, judged) in cases.items():
        for kind in KINDS:
            own = shutil.copytree(memories[rules], scratch / f"{case} {kind}")
            workers[case, kind] = Remote(kind, own, judged)
    rounds = max(1, round((3 if load.IS_FIRST_RELEASE else 15) * scale))
    with started(workers):
        for _ in range(rounds):
            for worker in workers.values():
                worker("turns", BLOCK)
        ms = {key: worker("total") * 1000 / rounds / BLOCK for key, worker in workers.items()}
    bare = ms.pop("bare")
    for (case, kind), each in ms.items():
        most = 3.5 if cases[case][1] else 2.5
        row = f"A turn with 3 calls and {case}, against the bare agent"
        yield row, kind, each / bare, f"times ({each:.1f} and {bare:.1f} ms)", most


def requests(scratch, scale):
    from chroma_server import ChromaServer

    server, count = ChromaServer(scratch / "server"), max(1, round(3 * scale))
    server.start()
    try:
        url = filled(server.url)
        workers = {kind: Remote(kind, url, conversations=scratch / kind) for kind in KINDS}
        with started(workers):
            plain, busy = (at_once(workers.values(), "requests", count, n) for n in (0, 3))
    finally:
        server.kill()
    for kind, few, many in zip(KINDS, plain, busy, strict=True):
        yield "Requests to a Chroma server for a turn", kind, few, "", 1
        yield "Requests to a Chroma server for a call", kind, (many - few) / 3, "", 1


def judged(scratch, scale):
    for kind in KINDS:
        memory = filled(scratch / kind)
        with started({n: Remote(kind, memory, judged=True, seed=n) for n in range(3)}) as workers:
            for name, group in (("one process", [workers[0]]), ("three", workers.values())):
                rate = sum(at_once(group, "turns_for", 6 * scale))
                yield f"Judged turns a second, {name} on one folder", kind, rate, "", None


def timed_turns(memory, thread, late):
    """For turn 20 and for the late one: each agent's CPU seconds in the turns around it."""
    workers = {kind: Remote(kind, memory, thread=thread) for kind in ["bare", *KINDS]}
    windows, done = [], 0
    with started(workers):
        for turn in (20, late):
            at_once(workers.values(), "lengthen", turn - WINDOW // 2 - done)
            done = turn + WINDOW // 2
            windows.append([{k: w("turns", 1) for k, w in workers.items()} for _ in range(WINDOW)])
    return windows


def threads(scratch, scale):
    """A share is a small difference of two large times, so several threads are pooled."""
    memory, late = filled(scratch / "rules"), max(40, round(200 * scale))
    repeats = 1 if load.IS_FIRST_RELEASE else max(1, round(5 * scale))
    for thread, how in (("checkpointer", "a checkpointer"), ("resent", "the messages sent again")):
        runs = [timed_turns(memory, thread, late) for _ in range(repeats)]
        first, last = ([row for run in runs for row in run[window]] for window in (0, 1))
        bare = 1000 * median(row["bare"] for row in last)
        for kind in KINDS:
            early, later = (1000 * median(r[kind] - r["bare"] for r in w) for w in (first, last))
            detail = f"times ({later:.1f} and {early:.1f} ms; bare, {bare:.0f} ms)"
            row = f"Our share at turn {late} against turn 20, with {how}"
            yield row, kind, later / early, detail, 1.5


MEASURES = {measure.__name__: measure for measure in (turns, requests, judged, threads)}


def released(checkout, name, scale):
    command = [sys.executable, __file__, "--only", name, "--scale", str(scale), "--json"]
    env = os.environ | {"PYTHONPATH": str(checkout / "src")}
    output = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout
    return [(row, "released", *rest) for row, _, *rest in json.loads(output)]


def print_rows(figures):
    rows, alone = {}, None
    for row, kind, value, detail, most in figures:
        rows.setdefault((row, most), {})[kind] = value, detail
    for (row, most), cells in rows.items():
        ours = {kind: cells[kind][0] for kind in KINDS}
        if most is not None:
            target, met = f"at most {most}", max(ours.values()) <= most
        elif alone is None:
            target, alone = "5 times release 0.1's", ours
            met = min(ours.values()) >= 5 * cells["released"][0] if "released" in cells else None
        else:
            target, met = "more than one process", all(ours[k] > alone[k] for k in KINDS)
        if met is False:
            print(f"Missed: {row}. The target is {target}.", file=sys.stderr)
        columns = (cells.get(kind) for kind in ("released", *KINDS))
        texts = [f"{cell[0]:.2f} {cell[1]}".strip() if cell else "" for cell in columns]
        print("|", " | ".join([row, *texts]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--released", type=Path, help="A checkout of release 0.1, to compare with.")
    parser.add_argument("--scale", type=float, default=1, help="Multiplies every length.")
    parser.add_argument("--only", choices=MEASURES, action="append")
    parser.add_argument("--json", action="store_true", help="Print the figures as JSON.")
    options = parser.parse_args()
    if options.released and not (options.released / "src" / "mpr").is_dir():
        parser.error(f"{options.released} has no src/mpr. Name the top folder of a checkout.")
    if not options.json:
        print("| measure | release 0.1 | `RuleMiddleware` | `mpr.create_agent` |")
        print("| --- " * 4 + "|", flush=True)
    for name in options.only or MEASURES:
        with tempfile.TemporaryDirectory() as scratch:
            figures = list(MEASURES[name](Path(scratch), options.scale))
        if options.released:
            figures += released(options.released, name, options.scale)
        print(json.dumps(figures)) if options.json else print_rows(figures)


if __name__ == "__main__":
    main()
