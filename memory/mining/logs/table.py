"""Which clause would block which logged call, for each tool."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from mpr.conversations.model import Conversation
from mpr.errors import InputError
from mpr.memory.mining.logs.clauses import PRICES, Clause, clauses_for
from mpr.memory.mining.logs.evidence import Flags, Indexes, Numbers
from mpr.memory.mining.logs.survey import MIN_CALLS, Call, calls_of, only_reads, turned_down
from mpr.memory.rules.conditions import blocks
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.rule import MAX_TEXT, Rule

SURVEYED = 300
"""Clauses are drawn from this many of a tool's conversations, and then tried on all."""


@dataclass(frozen=True)
class Table:
    tool: str
    clauses: list[Clause]
    prices: Numbers
    hits: Flags
    """Clause by call. `a && b` blocks just where both do, even if one cannot be evaluated."""
    acted: Flags
    """The calls that the tool did not turn down. Only they can be to blame."""
    runs: Indexes
    """The conversations that call the tool, in order."""
    starts: Indexes
    """Where the calls of each of them begin."""

    def blocked(self, hits: Flags) -> Flags:
        """From calls to runs, along the last axis."""
        return np.logical_or.reduceat(hits, self.starts, axis=-1)


def rule_of(tool: str, clauses: Sequence[Clause]) -> Rule:
    when = " && ".join(dict.fromkeys(test for clause in clauses for test in clause.tests))
    says = " and ".join(clause.says for clause in clauses)
    text = f"Do not call `{tool}` when {says}. {clauses[0].advice}"
    return Rule(text=text[:MAX_TEXT], effect="forbid", action=tool, when=when)


def tables_of(conversations: Sequence[Conversation], tools: Collection[str] | None) -> list[Table]:
    clauses = _clauses(conversations, tools)
    rules = {tool: [rule_of(tool, [clause]) for clause in clauses[tool]] for tool in clauses}
    rows: dict[str, bytearray] = defaultdict(bytearray)
    runs: dict[str, list[int]] = defaultdict(list)
    acted: dict[str, list[bool]] = defaultdict(list)
    for run, conversation in enumerate(conversations):
        for scene in calls_of(conversation):
            if rules.get(scene.name):
                rows[scene.name].extend(blocks(r, scene) is not None for r in rules[scene.name])
                runs[scene.name].append(run)
                acted[scene.name].append(not turned_down(scene))
    return [_table(t, clauses[t], rows[t], acted[t], runs[t]) for t in sorted(runs)]


def _clauses(
    conversations: Sequence[Conversation], tools: Collection[str] | None
) -> dict[str, list[Clause]]:
    sample: dict[str, list[Call]] = defaultdict(list)
    seen: Counter[str] = Counter()
    for each in random.Random(0).sample(conversations, len(conversations)):
        scenes = [s for s in calls_of(each) if tools is None or s.name in tools]
        scenes = [scene for scene in scenes if not turned_down(scene)]
        seen.update({scene.name for scene in scenes})
        for scene in scenes:
            if seen[scene.name] <= SURVEYED and len(scene.name) <= 100:
                sample[scene.name].append(Call(scene, each.get("task", each["id"])))
    schemas = {name: tool for c in conversations for name, tool in c.get("tools", {}).items()}
    vocabulary = Vocabulary.of_tools(schemas)
    return {
        tool: _valid(tool, clauses_for(tool, calls), vocabulary)
        for tool, calls in sample.items()
        if seen[tool] >= MIN_CALLS and (tools is not None or not only_reads(calls))
    }


def _valid(tool: str, clauses: Iterable[Clause], vocabulary: Vocabulary) -> list[Clause]:
    """Agents also send arguments and values that their tools do not have."""
    valid = []
    for clause in clauses:
        try:
            check_rule(rule_of(tool, [clause]), vocabulary)
        except InputError:
            continue
        valid.append(clause)
    return valid


def _table(
    tool: str, clauses: list[Clause], rows: bytearray, acted: list[bool], runs: list[int]
) -> Table:
    hits = np.frombuffer(rows, dtype=np.bool_).reshape(len(runs), len(clauses)).T
    # Of clauses that block the same calls, the plainest stands for all.
    distinct: dict[bytes, int] = {}
    for index in sorted(range(len(clauses)), key=lambda i: PRICES[clauses[i].kind]):
        if hits[index].any() and not hits[index].all():
            distinct.setdefault(hits[index].tobytes(), index)
    kept = [clauses[index] for index in distinct.values()]
    # The more clauses of a kind are tried, the better the best of them looks by chance.
    tried = Counter(clause.kind for clause in kept)
    prices = np.array([PRICES[clause.kind] + math.log(tried[clause.kind]) for clause in kept])
    return Table(
        tool,
        kept,
        prices,
        hits[list(distinct.values())],
        np.array(acted),
        *np.unique(runs, return_index=True),
    )
