"""Whether a guarded service gets slower as its history grows. Both models are scripted.

    python benchmarks/flat_cost.py [--turns 10000 1000000] [--conversations postgresql://...]

A few hundred real turns are copied in bulk until the history has its size, with a piece of
evidence for each. One in ten has failed and one in three is unrated. Each figure is a median of
wall times. With `--conversations`, name an empty database.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import sqlalchemy as sa
from langchain.agents import create_agent
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.messages import AIMessage

from mpr import Rule, RuleMiddleware, sql
from mpr.conversations.store import ConversationStore, store_for
from mpr.conversations.tables import turns, uses
from mpr.rule import Evidence

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
from scripted import ScriptedModel

REAL_TURNS, REPEATS, BATCH = 250, 9, 50_000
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
    def __init__(self, folder: Path, conversations: str | None) -> None:
        self.folder, self._numbers = folder, count()
        self._options: dict[str, Any] = {"embeddings": DeterministicFakeEmbedding(size=16)}
        self._options |= {"conversations": conversations, "evaluator": evaluate, "trusted": True}
        self.rules = self.start()
        self.agent = create_agent(ScriptedModel(reply=act), [refund], middleware=[self.rules])
        store = store_for(folder, conversations)
        assert store is not None
        self.store: ConversationStore = store
        self.evidence = 0

    def start(self) -> RuleMiddleware:
        rules = RuleMiddleware(ScriptedModel(reply=lambda _: LESSON), self.folder, **self._options)
        rules.memory().add(STATED)
        return rules

    def turn(self, amount: int, verdict: str) -> str:
        request = f"{amount} {verdict} for order {next(self._numbers)}"
        return str(self.agent.invoke({"messages": request})["mpr_run_id"])

    def grow_to(self, size: int) -> None:
        """The copies are newer than the real turns, so samples are drawn from them."""
        with sql.writing(self.store.engine) as db:
            while (have := db.execute(sa.select(sa.func.max(turns.c.seq))).scalar_one()) < size:
                last = min(have, size - have)
                for table, key in ((turns, "seq"), (uses, "turn")):
                    own = ("id", "task", "branch", "digest")
                    copy = {c.name: c + f"-{have}" if c.name in own else c for c in table.c}
                    copy[key] = table.c[key] + have
                    rows = sa.select(*copy.values()).where(table.c[key] <= last)
                    db.execute(table.insert().from_select(list(copy), rows))
            if self.store.folder is None:
                db.execute(sa.text(f"SELECT setval('mpr_turns_seq_seq', {have}); ANALYZE"))
        memory = self.rules.memory()
        stated = next(rule.id for rule in memory.rules() if rule.approved)
        passed = Evidence(episode="", task="", actor="scripted", won=True, recalled=True)
        wins = memory.current().rules[stated].wins + size - self.evidence
        for start in range(self.evidence, size, BATCH):
            ids = (f"copy-{number:08}" for number in range(start, min(size, start + BATCH)))
            memory.write([], [(stated, passed.model_copy(update={"episode": e})) for e in ids])
        self.evidence = size
        assert memory.current().rules[stated].wins == wins, "The counts are not true."

    def measure(self) -> dict[str, float]:
        memory, feedback = self.rules.memory(), self.rules.feedback
        unrated = [self.turn(900, "unrated") for _ in range(REPEATS)]
        found = {"failed feedback": timed(lambda: feedback(unrated.pop(), passed=False))}
        found["passed turn that an unapproved rule matches"] = timed(
            lambda: self.turn(600, "passed"), 3
        )
        assert [rule.status for rule in memory.rules() if not rule.approved] == ["advisory"]
        found["start-up, with `add()`"] = timed(self.start)
        found["`current()`"] = timed(memory.current, 200)
        return found


def timed(work: Callable[[], object], repeats: int = REPEATS) -> float:
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return 1000 * median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs=2, default=[10_000, 1_000_000])
    parser.add_argument("--conversations")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        service = Service(Path(folder) / "rules", options.conversations)
        for number in range(REAL_TURNS):
            verdict = "failed" if number % 10 == 0 else "unrated" if number % 3 == 0 else "passed"
            service.turn(900 if verdict == "failed" else 50, verdict)
        results = []
        for size in options.turns:
            service.grow_to(size)
            results.append(service.measure())
        service.rules.memory().close()
    print(f"| ms | {options.turns[0]:,} turns | {options.turns[1]:,} turns | ratio |")
    print("| --- | --- | --- | --- |")
    for name, small in results[0].items():
        large = results[1][name]
        print(f"| {name} | {small:.2f} | {large:.2f} | {large / small:.2f} |")


if __name__ == "__main__":
    main()
