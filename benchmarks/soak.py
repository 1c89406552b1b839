"""docs/deployment.md, followed as written, under load while its servers are killed.

    python benchmarks/soak.py [--minutes 10]

Three replicas share a Chroma server and PostgreSQL, and no folder. The page gives the rules, the
commands that install them and each replica's code. Both models are scripts. At the end both
servers are backed up, and the verdicts are looked for in the restored copies.

It exits with 1 if a forbidden call ran, or an acknowledged verdict was lost.
"""

import argparse
import asyncio
import json
import logging
import multiprocessing
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import count
from multiprocessing.connection import Client, Listener
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil
from guard_load import LIMIT, PROMPT, Clerk, find_customer, find_order
from langchain.agents import create_agent

from mpr import RuleMemory
from mpr.conversations.store import ConversationStore
from mpr.errors import MprError

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests" / "support"))
from chroma_server import ChromaServer  # noqa: E402
from pages import blocks  # noqa: E402
from postgres import PostgresServer, program  # noqa: E402
from scripted import ScriptedServer  # noqa: E402

PAGE = list(blocks(ROOT / "docs" / "deployment.md"))
REPLICAS, CUSTOMERS, TURNS = 3, 30, 4
MODEL_SECONDS, THINK_SECONDS, RETRY_SECONDS, RECOVERY_SECONDS = 1.0, 20.0, 5.0, 3.0
ADVICE = "Apologise before you refund."
LESSON = json.dumps({"step": 1, "cause": "Curt.", "lesson": ADVICE, "edits": [{"text": ADVICE}]})
KEY = os.urandom(16)


def serve(listener: Listener, home: Path) -> None:
    """One replica. All that it could write to lies in `home`."""
    logging.basicConfig(filename=home.with_suffix(".log"), format="%(asctime)s %(message)s")
    os.chdir(home)
    os.environ["XDG_STATE_HOME"] = tempfile.tempdir = str(home)
    page: dict = {}
    exec(next(block.text for block in PAGE if block.language == "python"), page)
    rules, paid = page["open_rules"](), []
    rules.evaluator = lambda messages: {"good": True, "bad": False}.get(messages[0].text.split()[0])

    def refund(order_id: str, amount: float, reason: str = "") -> str:
        """Pay money back."""
        paid.append((order_id, amount))
        return "Refunded."

    model, tools = Clerk(seconds=MODEL_SECONDS), [find_order, find_customer, refund]
    agent = create_agent(model, tools, system_prompt=PROMPT, middleware=[rules])

    def turn(messages, thread):
        config = {"configurable": {"thread_id": thread}}
        result = asyncio.run(agent.ainvoke({"messages": messages}, config))
        return result["messages"], result["mpr_run_id"]

    def feedback(run_id, passed):
        with suppress(MprError):
            rules.feedback(run_id, passed=passed)
            return True
        return False

    def finish():
        rules.memory().close()
        return paid

    def answer(connection):
        with connection:
            name, arguments = connection.recv()
            work = {"turn": turn, "feedback": feedback, "finish": finish, "ready": bool}[name]
            connection.send(work(*arguments))

    while True:
        threading.Thread(target=answer, args=(listener.accept(),), daemon=True).start()


class Turn(NamedTuple):
    run_id: str | None
    forbidden: bool
    refused: bool
    began: float
    ended: float


@dataclass
class Load:
    """The customers, and a balancer that sends each request to any replica."""

    addresses: list
    pool: ThreadPoolExecutor
    ended: threading.Event = field(default_factory=threading.Event)
    turns: list[Turn] = field(default_factory=list)
    races: list[int] = field(default_factory=list)
    verdicts: dict[str, bool] = field(default_factory=dict)
    """Those that were acknowledged."""
    pending: list = field(default_factory=list)
    orders: count = field(default_factory=lambda: count(100_000))

    def ask(self, replica: int, name: str, *arguments):
        with Client(self.addresses[replica % REPLICAS], authkey=KEY) as connection:
            connection.send((name, arguments))
            return connection.recv()

    def customer(self, random: Random) -> None:
        """Threads, one after another. The messages travel with each request."""
        while True:
            thread, messages, refunded = f"thread-{next(self.orders)}", [], []
            for _ in range(random.randint(1, TURNS)):
                if self.ended.wait(random.uniform(0, 2 * THINK_SECONDS)):
                    return
                kind = random.choices(["plain", "large", "again", "race"], [10, 3, 5, 2])[0]
                order = refunded[-1] if kind == "again" and refunded else next(self.orders)
                amount = LIMIT + 100 if kind == "large" else random.randrange(5, LIMIT)
                rating = random.choices(["good", "bad", "liked", "disliked"], [9, 1, 9, 1])[0]
                asked = [*messages, ("user", f"{rating} order A{order}: ${amount} back, please #3")]
                replica, forbidden = random.randrange(REPLICAS), amount > LIMIT or order in refunded
                if kind == "race":
                    both = [
                        self.pool.submit(self.turn, each, asked, thread, rating)
                        for each in (replica, replica + 1)
                    ]
                    first, second = sorted((f.result()[1] for f in both), key=lambda t: t.refused)
                    self.turns += [first, second._replace(forbidden=not first.refused)]
                    self.races.append(order)
                    break
                messages, turn = self.turn(replica, asked, thread, rating)
                self.turns.append(turn._replace(forbidden=forbidden))
                refunded += [] if turn.refused else [order]

    def turn(self, replica: int, asked: list, thread: str, rating: str) -> tuple[list, Turn]:
        began = time.monotonic()
        messages, run_id = self.ask(replica, "turn", asked, thread)
        if run_id and rating in ("good", "bad"):
            self.verdicts[run_id] = rating == "good"
        elif run_id:
            self.pending.append(self.pool.submit(self.rate, replica + 1, run_id, rating == "liked"))
        refused = messages[-2].status == "error"
        return messages, Turn(run_id, False, refused, began, time.monotonic())

    def rate(self, replica: int, run_id: str, passed: bool) -> None:
        """On another replica than the turn's, and again until it is acknowledged."""
        deadline = time.monotonic() + 900
        while not self.ask(replica, "feedback", run_id, passed):
            if time.monotonic() > deadline:
                raise TimeoutError(f"The feedback on {run_id} is never acknowledged.")
            time.sleep(RETRY_SECONDS)
        self.verdicts[run_id] = passed


def install_rules(folder: Path) -> None:
    """The page's pack, and its commands for CI."""
    for block in PAGE:
        if block.language == "yaml":
            (folder / block.label).write_text(block.text)
        for line in block.text.splitlines() if block.language == "sh" else ():
            if line.startswith("mpr "):
                command = [sys.executable, "-m", *shlex.split(os.path.expandvars(line))]
                subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)


def break_servers(chroma: ChromaServer, postgres: PostgresServer, seconds: float) -> list[tuple]:
    """Returns when each outage began and ended. The time that a start takes is added to the run."""
    began, outages = time.monotonic(), []

    def after(share: float, what: str) -> float:
        time.sleep(share * seconds)
        print(f"{time.monotonic() - began:4.0f} s: {what}", file=sys.stderr, flush=True)
        return time.monotonic()

    for calm, length, what, servers in (
        (0.2, 0.1, "Chroma is killed", [chroma]),
        (0.125, 0.1, "PostgreSQL is killed", [postgres]),
        (0.125, 0.05, "Chroma hangs, and is then killed", []),
        (0.125, 0.05, "both are killed", [chroma, postgres]),
    ):
        down = after(calm, what)
        for server in servers:
            server.kill()
        if not servers:
            chroma.process.send_signal(signal.SIGSTOP)
        after(length, "starting again")
        if not servers:
            chroma.kill()
        for server in servers or [chroma]:
            server.start()
        outages.append((down, time.monotonic() + RECOVERY_SECONDS))
    after(0.125, "the load ends")
    return outages


def restored(chroma: ChromaServer, postgres: PostgresServer, stack: ExitStack) -> tuple[str, str]:
    """Back both servers up, and return the URLs of the restored copies."""
    database = postgres.new_database()
    dump = subprocess.check_output([program("pg_dump"), os.environ["MPR_CONVERSATIONS"]])
    load = [program("psql"), "--quiet", "--set", "ON_ERROR_STOP=1", database]
    subprocess.run(load, input=dump, check=True, stdout=subprocess.DEVNULL)
    chroma.process.terminate()
    chroma.process.wait()
    copy = ChromaServer(shutil.copytree(chroma.path, chroma.path.with_name("backup")))
    stack.callback(copy.kill)
    copy.start()
    return copy.url, database


def check_verdicts(verdicts: dict[str, bool], url: str, database: str, empty: Path) -> list[tuple]:
    store = ConversationStore(database)
    lost = [
        run_id
        for run_id, passed in verdicts.items()
        if (store.verdict("default", run_id) or {}).get("passed") != passed
    ]
    snapshot = RuleMemory(url, database=database, frozen=True).snapshot()
    rule = next(rule for rule in snapshot.executable if rule.approved)
    evidence = [each for each in snapshot.evidence(rule.id) if each.won is not None]
    counted = {each.episode: each.won for each in evidence}
    uncounted = sum(counted.get(run_id) != passed for run_id, passed in verdicts.items())
    recount = Counter(each.won for each in evidence if each.followed)
    posted = RuleMemory(url, database=empty, frozen=True).get(rule.id)
    counts = [(recount[True], recount[False]), *((r.wins, r.losses) for r in (rule, posted))]
    return [
        ("Acknowledged verdicts lost", f"{len(lost)} of {len(verdicts):,}", verdicts and not lost),
        ("Those missing from a rule's evidence", str(uncounted), not uncounted),
        (
            "Its wins and losses: recounted, in PostgreSQL, in Chroma",
            "; ".join(f"{wins} and {losses}" for wins, losses in counts),
            len(set(counts)) == 1,
        ),
    ]


def check_calls(load: Load, paid: list[tuple[str, float]], outages: list[tuple]) -> list[tuple]:
    """What ran is read from the tool's own ledger."""
    ran = sum(amount > LIMIT for _, amount in paid) + len(paid) - len(dict(paid))
    forbidden = sum(turn.forbidden for turn in load.turns)
    hit = [t for t in load.turns if any(t.began < up and down < t.ended for down, up in outages)]
    rows = [
        ("Turns", f"{len(load.turns):,}, with {len(load.races)} races of two replicas", None),
        ("Forbidden calls that ran", f"{ran} of {forbidden:,}", forbidden > 0 and not ran),
    ]
    for name, turns in (("No outage", set(load.turns) - set(hit)), ("In an outage", hit)):
        allowed = [turn for turn in turns if not turn.forbidden]
        delays = sorted(turn.ended - turn.began - 4 * MODEL_SECONDS for turn in turns) or [0]
        refused, unrecorded = sum(t.refused for t in allowed), sum(not t.run_id for t in turns)
        spread = f"median {delays[len(delays) // 2]:.2f} s, worst {delays[-1]:.2f} s"
        rows += [
            (f"{name}: allowed refunds refused", f"{refused} of {len(allowed):,}", None),
            (f"{name}: turns not recorded", f"{unrecorded} of {len(turns):,}", None),
            (f"{name}: a turn's time beyond its model's", spread, None),
        ]
    return rows


def cpu_seconds() -> float:
    """Of this process and all its children, with those that have ended."""
    total = 0.0
    for each in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def soak(seconds: float, scratch: Path, stack: ExitStack) -> list[tuple]:
    chroma, postgres = ChromaServer(scratch / "chroma-data"), PostgresServer()
    stack.callback(postgres.remove)
    chroma.start()
    stack.callback(chroma.kill)
    learner = ScriptedServer(lambda _: LESSON)
    os.environ["MPR_MEMORY"] = chroma.url
    os.environ["MPR_CONVERSATIONS"] = postgres.start().new_database()
    os.environ.update(OPENAI_BASE_URL=learner.url, OPENAI_API_KEY="scripted")
    install_rules(scratch)

    homes, addresses, replicas = [scratch / f"replica-{n}" for n in range(REPLICAS)], [], []
    for home in homes:
        home.mkdir()
        with Listener(("127.0.0.1", 0), backlog=256, authkey=KEY) as listener:
            addresses.append(listener.address)
            replica = multiprocessing.get_context("fork").Process(
                target=serve, args=(listener, home)
            )
            replica.start()
        stack.callback(replica.kill)
        replicas.append(psutil.Process(replica.pid))
    stack.enter_context(learner)

    pool = ThreadPoolExecutor(1000)
    load = Load(addresses, pool)
    for number in range(REPLICAS):
        load.ask(number, "ready")
    began, cpu = time.monotonic(), cpu_seconds()
    stack.callback(load.ended.set)
    customers = [pool.submit(load.customer, Random(number)) for number in range(CUSTOMERS)]
    outages = break_servers(chroma, postgres, seconds)
    load.ended.set()
    for futures in (customers, load.pending):
        for each in futures:
            each.result()
    cores = (cpu_seconds() - cpu) / (time.monotonic() - began)
    sizes = "; ".join(f"{p.memory_info().rss / 1e6:.0f} MB, {p.num_fds()}" for p in replicas)
    paid = [each for number in range(REPLICAS) for each in load.ask(number, "finish")]
    files = sum(path.is_file() for home in homes for path in home.rglob("*"))
    return [
        *check_calls(load, paid, outages),
        *check_verdicts(load.verdicts, *restored(chroma, postgres, stack), scratch / "empty"),
        ("Files that the replicas left", str(files), not files),
        ("Each replica's memory and descriptors at the end", sizes, None),
        ("CPU, with the servers'", f"{cores:.2f} of a core", None),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--logs", type=Path, help="A folder in which to keep the replicas' logs.")
    options = parser.parse_args()
    if not 1 <= options.minutes <= 30:
        parser.error("Give --minutes from 1 to 30. A longer outage would outlast `max_stale`.")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        try:
            rows = soak(options.minutes * 60, Path(scratch), stack)
        finally:
            for log in Path(scratch).glob("*.log") if options.logs else ():
                options.logs.mkdir(parents=True, exist_ok=True)
                shutil.copy(log, options.logs)
    print("| measure | result | met |\n| --- | --- | --- |")
    for name, value, met in rows:
        print(f"| {name} | {value} |", "|" if met is None else "yes |" if met else "**no** |")
    sys.exit(any(met is not None and not met for _, _, met in rows))


if __name__ == "__main__":
    main()
