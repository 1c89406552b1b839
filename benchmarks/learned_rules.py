"""How a memory's rules do on parts of a log set, beside what would be had for nothing.

    python benchmarks/learned_rules.py SET KEY MEMORY --part later test

SET is a folder with train.jsonl and PART.jsonl. KEY has a line for each run: its `id`, `part`,
`passed`, `wrong_calls` and `refused_calls`. A harmful run has a wrong call, and it is caught
if a rule blocks such a call. A false block is one on a passed run's call that was not refused.

The trivial rules ban one tool, cap the calls or ban repeats. The best is chosen on `train`, where
it may have as many false blocks as the memory's rules have. The shuffles give the verdicts of
`train` to other runs, mine again, and put the mined rules and the memory's model-written ones
before the gate. They do not ask a model again. A rule that quotes a policy needs no catch, so
it survives a shuffle unless it then has false blocks.
"""

import argparse
import json
import random
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mpr.conversations.model import Conversation
from mpr.conversations.readers import read_logs
from mpr.memory.learning.backtest import BlockedCall, backtest, share
from mpr.memory.learning.calls.corpus import Corpus
from mpr.memory.learning.gate import Gate, History, admit_best_first
from mpr.memory.learning.ledger import Ledger
from mpr.memory.mining.logs import mine_logs
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.snapshot import Snapshot
from mpr.nodes.learning.context import Options
from mpr.rule import Proposal, Rule, StoredRule

CAPS = (*range(1, 21), 25, 30, 40)


class Part:
    def __init__(self, folder: Path, key: Path, name: str) -> None:
        self.conversations = list(read_logs(folder / f"{name}.jsonl"))
        self.tasks = {each["id"]: each.get("task", each["id"]) for each in self.conversations}
        rows = map(json.loads, key.read_text(encoding="utf-8").splitlines())
        self.key = [row for row in rows if row["part"] == name]

    def score(self, blocks: Iterable[BlockedCall]) -> dict[str, Any]:
        blocked: dict[str, set[str]] = {id: set() for id in self.tasks}
        for block in blocks:
            blocked[block["conversation"]].add(block["call"])
        harmful = {
            r["id"]: blocked[r["id"]] & {*r["wrong_calls"]} for r in self.key if r["wrong_calls"]
        }
        passed = {
            r["id"]: blocked[r["id"]] - {*r["refused_calls"]} for r in self.key if r["passed"]
        }
        return {"caught": self._share(harmful), "false_blocks": self._share(passed)}

    def scores(self, rules: Mapping[str, Rule]) -> dict[str, dict[str, Any]]:
        tested = backtest(rules, self.conversations)
        return {name: self.score(blocks) for name, blocks in tested.blocks.items()}

    def together(self, rules: Iterable[StoredRule]) -> dict[str, Any]:
        tested = backtest(rules, self.conversations)
        return self.score(block for blocks in tested.blocks.values() for block in blocks)

    def _share(self, runs: Mapping[str, set[str]]) -> dict[str, Any]:
        counts = {"runs": sum(map(bool, runs.values())), "of": len(runs)}
        return {**counts, **share((self.tasks[id], bool(calls)) for id, calls in runs.items())}


def trivial_rules(tools: list[str]) -> dict[str, Rule]:
    forms: dict[str, tuple[str | None, str | None]] = {f"ban {t}": (t, None) for t in tools}
    forms |= {f"cap the calls at {cap}": (None, f"step >= {cap}") for cap in CAPS}
    forms |= {
        f"ban repeats of {t or 'any tool'}": (t, "action.repeats > 0") for t in [None, *tools]
    }
    forms["block nothing"] = (None, "false")
    return {n: Rule(text=n, effect="forbid", action=a, when=w) for n, (a, w) in forms.items()}


def kept_when_shuffled(
    conversations: list[Conversation], written: list[StoredRule], options: Options, seed: int
) -> list[StoredRule]:
    verdicts = [each["passed"] for each in conversations]
    random.Random(seed).shuffle(verdicts)
    book = Corpus(c | {"passed": v} for c, v in zip(conversations, verdicts, strict=True))
    tools = options.tools and [name for name in book.tools if options.tools.search(name)]
    mined = mine_logs(list(book.conversations.values()), tools, options.max_false_blocks)
    drafts = [Proposal(**rule.model_dump(include=set(Proposal.model_fields))) for rule in written]
    ledger = Ledger(Snapshot.empty())
    history = History(lambda: book.open, ledger.snapshot, options.max_false_blocks)
    tried = None if history.bears_out(drafts, ()) else len(drafts)
    gate = Gate(ledger, book.vocabulary, "model", "logs", "", (), history=history, tried=tried)
    admit_best_first(gate, drafts, mined)
    return ledger.stopping


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    for name in ("set", "key", "memory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--part", nargs="+", default=["train"])
    parser.add_argument("--shuffles", type=int, default=5)
    parser.add_argument("--tools", help="As it was given to `mpr learn`.")
    parser.add_argument("--max-false-blocks", type=float, help="As it was given to `mpr learn`.")
    given = parser.parse_args()
    options = Options.of(tools=given.tools, max_false_blocks=given.max_false_blocks)
    rules = Ledger(RuleMemory(given.memory, frozen=True).snapshot()).stopping
    train = Part(given.set, given.key, "train")

    trivial = trivial_rules(list(Corpus(train.conversations).tools))
    allowed, scores = train.together(rules)["false_blocks"]["runs"], train.scores(trivial)
    fit = (name for name in scores if scores[name]["false_blocks"]["runs"] <= allowed)
    best = max(fit, key=lambda name: scores[name]["caught"]["runs"])
    written = [rule for rule in rules if rule.source != "mined"]
    shuffled = [
        kept_when_shuffled(train.conversations, written, options, seed)
        for seed in range(given.shuffles)
    ]
    for name in given.part:
        part = train if name == "train" else Part(given.set, given.key, name)
        result = {
            "part": name,
            "memory": {"rules": len(rules), **part.together(rules)},
            "best_trivial": {"rule": best, **part.scores({best: trivial[best]})[best]},
            "shuffled": [{"rules": len(kept), **part.together(kept)} for kept in shuffled],
        }
        print(json.dumps(result))


if __name__ == "__main__":
    main()
