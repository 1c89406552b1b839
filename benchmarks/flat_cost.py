"""Whether a guarded service gets slower as its history grows. Both models are scripted.

    python benchmarks/flat_cost.py [--turns 10000 1000000] [--postgres]

Each of two services takes 100 real turns, of which one in ten fails and three in ten are unrated.
SQL then copies their rows, with their evidence, until the history has its size. The services are
measured in turn, so that a busy machine slows both alike. At the end each rule's evidence is
recounted. It exits with 1 if a count is wrong, or a time more than doubles.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from statistics import mean, median
from typing import Any

import psutil
import sqlalchemy as sa
from langchain.agents import create_agent
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.messages import AIMessage

from mpr import Rule, RuleMiddleware, sql
from mpr.conversations.tables import turns, uses
from mpr.memory.store.evidence import EVIDENCE, FILE, MEMORIES, SUMMARIES
from mpr.rule import Evidence

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
from postgres import PostgresServer
from scripted import ScriptedModel

REAL_TURNS, ROUNDS = 100, 9
STATED = Rule(
    text="No refund over 5000.", effect="forbid", action="refund", when="action.args.amount > 5000"
)
LEARNED = STATED.model_dump() | {"text": "Ask first.", "when": "action.args.amount > 500"}
LESSON = json.dumps({"step": 1, "cause": "It paid too much.", "lesson": "Ask.", "edits": [LEARNED]})


def refund(amount: float) -> str:
    """Pay an amount back."""
    return "Refunded."


def act(messages: list[Any]) -> AIMessage:
    if messages[-1].type != "human":
        return AIMessage("Done.")
    arguments = {"amount": float(messages[-1].text.split()[0])}
    return AIMessage("", tool_calls=[{"name": "refund", "args": arguments, "id": "1"}])


def evaluate(messages: list[Any]) -> bool | None:
    return {"passed": True, "failed": False}.get(messages[0].text.split()[1])


class Service:
    def __init__(self, folder: Path, database: str | None, size: int) -> None:
        self._folder, self._numbers = folder, count()
        self._options: dict[str, Any] = {"embeddings": DeterministicFakeEmbedding(size=16)}
        self._options |= {"conversations": database, "evaluator": evaluate, "trusted": True}
        self.rules = self.start()
        self._agent = create_agent(ScriptedModel(reply=act), [refund], middleware=[self.rules])
        self._evidence = sql.engine_for(database or folder / FILE)
        for number in range(REAL_TURNS):
            verdict = "failed" if number % 10 == 0 else "unrated" if number % 3 == 0 else "passed"
            self.turn(900 if verdict == "failed" else 50, verdict)
        self._copy_turns(size)
        self._copy_evidence(size // REAL_TURNS)
        self._unrated = [self.turn(900, "unrated") for _ in range(ROUNDS + 1)]

    def start(self) -> RuleMiddleware:
        rules = RuleMiddleware(ScriptedModel(reply=lambda _: LESSON), self._folder, **self._options)
        rules.memory().add(STATED)
        return rules

    def turn(self, amount: int, verdict: str) -> str:
        request = f"{amount} {verdict} for order {next(self._numbers)}"
        return str(self._agent.invoke({"messages": request})["mpr_run_id"])

    def operations(self) -> dict[str, tuple[Callable[[], object], int]]:
        """Each with how often a round repeats it."""
        return {
            "A failed `feedback`": (
                lambda: self.rules.feedback(self._unrated.pop(), passed=False),
                1,
            ),
            "A passed turn that an unapproved rule matches": (lambda: self.turn(600, "passed"), 1),
            "Start-up, with `add()`": (lambda: self.start().memory().close(), 2),
            "`current()`": (self.rules.memory().current, 200),
        }

    def _copy_turns(self, size: int) -> None:
        """The copies are newer than the real turns, so samples are drawn from them."""
        with sql.writing(self.rules.store.engine) as db:
            if is_sqlite := db.dialect.name == "sqlite":
                db.exec_driver_sql("PRAGMA cache_size = -2000000")
            for table, key in ((turns, "seq"), (uses, "turn")):
                copies = numbers(size // REAL_TURNS)
                prefix = sa.cast(copies.c.n + 10**7, sa.Text)
                own = ("id", "task", "branch", "digest")
                copy = {c.name: prefix + c if c.name in own else c for c in table.c}
                copy[key] = table.c[key] + copies.c.n * REAL_TURNS
                rows = sa.select(*copy.values()).select_from(copies.join(table, sa.true()))
                db.execute(table.insert().from_select(list(copy), rows.order_by(copy[key])))
            assert db.scalar(sa.select(sa.func.count()).select_from(turns)) == size
            if not is_sqlite:
                db.execute(sa.text(f"SELECT setval('mpr_turns_seq_seq', {size})"))
        self.rules.store.close()

    def _copy_evidence(self, times: int) -> None:
        """Each entry then stands so many times, so each running count is multiplied alike."""
        copies, c = numbers(times), EVIDENCE.c
        episode = sa.cast(copies.c.n + 10**7, sa.Text) + c.episode
        rows = sa.select(c.generation, c.rule, episode, c.serial, c.entry)
        with sql.writing(self._evidence) as db:
            rows = rows.select_from(copies.join(EVIDENCE, sa.true()))
            db.execute(EVIDENCE.insert().from_select(list(c), rows))
            bump = MEMORIES.update().values(serial=MEMORIES.c.serial + 1)
            serial = db.scalar(bump.returning(MEMORIES.c.serial))
            for row in db.execute(SUMMARIES.select().filter_by(kind="counts")).all():
                value = json.dumps([each * times for each in json.loads(row.value)])
                update = SUMMARIES.update().filter_by(kind="counts", key=row.key)
                db.execute(update.values(value=value, serial=serial))
            if db.dialect.name != "sqlite":
                db.execute(sa.text("ANALYZE"))

    def counts(self) -> tuple[list[list[int]], list[list[int]]]:
        """Each rule's wins and losses as `current()` gives them, and from its rows of evidence."""
        rules = self.rules.memory().current().rules
        assert [rule.status for rule in rules.values() if not rule.approved] == ["advisory"]
        c, later = EVIDENCE.c, EVIDENCE.alias().c
        replaced = sa.exists().where(
            *(later[name] == c[name] for name in ("generation", "rule", "episode")),
            later.serial > c.serial,
        )
        query = (
            sa.select(c.rule, c.entry, sa.func.count()).where(~replaced).group_by("rule", "entry")
        )
        recount = {id: [0, 0] for id in rules}
        with sql.reading(self._evidence) as db:
            for id, entry, times in db.execute(query):
                if (each := Evidence.model_validate_json(entry)).followed and each.won is not None:
                    recount[id][not each.won] += times
        return [[rule.wins, rule.losses] for rule in rules.values()], list(recount.values())


def numbers(end: int) -> sa.CTE:
    """From 1 to `end - 1`, in the column `n`."""
    first = sa.select(sa.literal(1).label("n")).cte("copies", recursive=True, nesting=True)
    return first.union_all(sa.select(first.c.n + 1).where(first.c.n < end - 1))


def cpu_seconds() -> float:
    """Of this process and its children, among them PostgreSQL."""
    total = time.process_time()
    for each in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def timed(work: Callable[[], object], repeats: int, cpu: Callable[[], float]) -> list[float]:
    """Milliseconds of CPU, and on the clock."""
    used, began = cpu(), time.perf_counter()
    for _ in range(repeats):
        work()
    seconds = time.perf_counter() - began
    return [1000 * (cpu() - used) / repeats, 1000 * seconds / repeats]


def compare(services: list[Service], cpu: Callable[[], float]) -> bool:
    """The first round is a warm-up. Gives the mean of the CPU times, and the clock's median."""
    met = True
    for name in services[0].operations():
        rounds = [
            [timed(*each.operations()[name], cpu) for each in services] for _ in range(ROUNDS + 1)
        ]
        cells = []
        for kind, middle in enumerate((mean, median)):
            small, large = (middle(each[size][kind] for each in rounds[1:]) for size in (0, 1))
            cells += [f"{small:.2f}", f"{large:.2f}", f"{large / small:.2f}"]
            met &= large <= 2 * small
        print(f"| {name} | {' | '.join(cells)} |")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, nargs=2, default=[10_000, 1_000_000])
    parser.add_argument("--postgres", action="store_true", help="Start a server, and use that.")
    options = parser.parse_args()
    if any(size < 2 * REAL_TURNS or size % REAL_TURNS for size in options.turns):
        parser.error(f"Give --turns in multiples of {REAL_TURNS}, from {2 * REAL_TURNS}.")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if server := options.postgres and PostgresServer():
            stack.callback(server.remove)
            server.start()
        services = []
        for number, size in enumerate(options.turns):
            database = server.new_database() if server else None
            services.append(Service(Path(folder, str(number)), database, size))
            stack.callback(services[-1].rules.memory().close)
            print(f"{size:,} turns are recorded.", file=sys.stderr)
        small, large = (f"{size:,}" for size in options.turns)
        print(f"| ms | CPU, {small} | {large} | ratio | clock, {small} | {large} | ratio |")
        print("| --- " * 7 + "|")
        met = compare(services, cpu_seconds if server else time.process_time)
        for size, service in zip(options.turns, services, strict=True):
            running, recount = service.counts()
            print(f"Wins and losses at {size:,} turns: {running}. Recounted: {recount}.")
            met &= running == recount
    sys.exit(not met)


if __name__ == "__main__":
    main()
