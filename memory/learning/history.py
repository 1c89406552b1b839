"""What rules would have done on a history of conversations. It is read once, as a stream."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from math import sqrt
from typing import NamedTuple, cast

from typing_extensions import TypedDict

from mpr.conversations.model import CallStatus, Conversation
from mpr.memory.learning.backtest import CallTrail
from mpr.memory.rules.conditions import STOPPING, Block, blocks
from mpr.memory.rules.scene import Scene
from mpr.records import Json
from mpr.rule import Mark, Record, Rule, StoredRule

Marks = Callable[[str], Iterable[Mark]]
"""From a rule's id, as `Snapshot.marks` gives them."""
_Z = 1.96


class BlockedCall(TypedDict):
    conversation: str
    call: str
    rule: str
    tool: str
    event: int
    """The call's place among the conversation's events."""
    status: CallStatus
    passed: bool | None
    mark: bool | None
    """Whether a person found the block right, if one has said."""
    counts: bool
    """It is a catch in a failed run, or a false block in a passed one."""
    unevaluated: str | None
    """Why the condition could not be evaluated, if that is why it blocks."""
    facts: Json


class Share(TypedDict):
    """A share of runs, with a 95% interval that treats the runs of one task as related."""

    value: float
    low: float
    high: float


class Standing(TypedDict):
    """A `Record`'s fields, and more, for one rule or for several together."""

    failed_stopped: int
    passed_stopped: int
    failed: int
    passed: int
    failed_tasks: int
    passed_tasks: int
    unevaluated: int
    unjudged_stopped: int
    blocked_calls: int
    caught: Share
    false_blocks: Share


class Judged(NamedTuple):
    task: str
    passed: bool | None


class Backtest:
    """Grows by a conversation at a time, of which it keeps the verdict and the blocked calls.

    A run is stopped if a rule blocks a call of it that worked. Blocking one that failed or was held
    anyway changes nothing, so it is listed and not counted.
    """

    def __init__(self, rules: Mapping[str, Rule], marks: Marks | None = None) -> None:
        self.rules = {id: rule for id, rule in rules.items() if rule.effect in STOPPING}
        self.runs: dict[str, Judged] = {}
        self.calls = 0
        self.partial = 0
        """Conversations left out, since a rule would not see in them what it saw at the time."""
        self.tried: Counter[str] = Counter()
        """How many calls each tool had."""
        self.blocks: dict[str, list[BlockedCall]] = {id: [] for id in self.rules}
        self._marks = {
            (id, mark.conversation, mark.call): mark.right
            for id in self.rules
            for mark in (marks(id) if marks else ())
        }
        self._by_tool: dict[str | None, list[tuple[str, Rule]]] = defaultdict(list)
        for id, rule in self.rules.items():
            self._by_tool[rule.action].append((id, rule))

    def add(self, conversation: Conversation) -> None:
        if conversation.get("partial"):
            self.partial += 1
        else:
            self.add_trail(CallTrail.of(conversation))

    def add_trail(self, trail: CallTrail) -> None:
        self.runs[trail.episode] = Judged(trail.task, trail.passed)
        self.calls += len(trail.scenes)
        for scene in trail.scenes:
            self.tried[scene.name] += 1
            for id, rule in (*self._by_tool.get(scene.name, ()), *self._by_tool.get(None, ())):
                if block := blocks(rule, scene):
                    self.blocks[id].append(self._blocked(id, trail, scene, block))

    def mark(self, id: str, mark: Mark) -> None:
        """Count a mark that was made after the test."""
        for each in self.blocks[id]:
            if (each["conversation"], each["call"]) == (mark.conversation, mark.call):
                each["mark"] = mark.right
                each["counts"] = _counts(each["status"], each["passed"], mark.right)

    def stopped(self, *ids: str) -> set[str]:
        """The runs in which any of these rules has a block that counts."""
        return {each["conversation"] for id in ids for each in self.blocks[id] if each["counts"]}

    def record(self, *ids: str) -> Record:
        """Of one rule, or of several together."""
        doubts = (each for id in ids for each in self.blocks[id] if each["unevaluated"])
        calls = {(each["conversation"], each["event"]) for each in doubts}
        return record_of(self.runs, self.stopped(*ids), len(calls))

    def standing(self, *ids: str) -> Standing:
        blocked = [each for id in ids for each in self.blocks[id]]
        unjudged = {
            b["conversation"] for b in blocked if (b["passed"], b["status"]) == (None, "ok")
        }
        stopped = self.stopped(*ids)
        more = {
            "unjudged_stopped": len(unjudged),
            "blocked_calls": len({(each["conversation"], each["event"]) for each in blocked}),
            "caught": self._share(stopped, passed=False),
            "false_blocks": self._share(stopped, passed=True),
        }
        return cast(Standing, self.record(*ids).model_dump() | more)

    def _share(self, stopped: Collection[str], passed: bool) -> Share:
        return share((r.task, id in stopped) for id, r in self.runs.items() if r.passed is passed)

    def _blocked(self, id: str, trail: CallTrail, scene: Scene, block: Block) -> BlockedCall:
        mark = self._marks.get((id, trail.episode, scene.call["id"]))
        return BlockedCall(
            conversation=trail.episode,
            call=scene.call["id"],
            rule=id,
            tool=scene.name,
            event=len(scene.past),
            status=scene.call["status"],
            passed=trail.passed,
            mark=mark,
            counts=_counts(scene.call["status"], trail.passed, mark),
            unevaluated=None if block.unknown is None else block.unknown.reason,
            facts=block.facts,
        )


def _counts(status: CallStatus, passed: bool | None, mark: bool | None) -> bool:
    # A person's word outranks the verdict, which is about the whole run and may be wrong.
    return status == "ok" and passed is not None and mark != passed


def backtest(
    rules: Mapping[str, Rule] | Iterable[StoredRule],
    conversations: Iterable[Conversation],
    marks: Marks | None = None,
) -> Backtest:
    """Rules that cannot block are left out. It calls no model and writes nothing."""
    tested = Backtest(rules if isinstance(rules, Mapping) else {r.id: r for r in rules}, marks)
    for conversation in conversations:
        tested.add(conversation)
    return tested


def record_of(runs: Mapping[str, Judged], stopped: Iterable[str], unevaluated: int = 0) -> Record:
    hit, verdicts = [runs[id] for id in stopped], Counter(run.passed for run in runs.values())
    return Record(
        failed_stopped=sum(run.passed is False for run in hit),
        passed_stopped=sum(run.passed is True for run in hit),
        failed=verdicts[False],
        passed=verdicts[True],
        failed_tasks=len({run.task for run in hit if run.passed is False}),
        passed_tasks=len({run.task for run in hit if run.passed is True}),
        unevaluated=unevaluated,
    )


def share(runs: Iterable[tuple[str, bool]]) -> Share:
    """From each run's task and whether it counts. The interval is Wilson's, for as many independent
    runs as would vary this much between tasks. A bootstrap for each rule would take minutes."""
    sizes, hits = Counter[str](), Counter[str]()
    for task, hit in runs:
        sizes[task] += 1
        hits[task] += hit
    if not (total := sizes.total()):
        return Share(value=0.0, low=0.0, high=1.0)
    value = hits.total() / total
    spread = sum((hits[task] - value * size) ** 2 for task, size in sizes.items())
    seen = max(1.0, spread / (total * value * (1 - value))) if 0 < value < 1 else 0.0
    # Few tasks cannot show how alike a task's runs are, so start from their being all the same.
    same = sum(size**2 for size in sizes.values()) / total
    telling = min(len(+hits), len(sizes - hits))
    n = total * (telling + 1) / (telling * seen + same)
    centre = (value + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * sqrt(value * (1 - value) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    low, high = max(0.0, centre - half), min(1.0, centre + half)
    return Share(value=round(value, 4), low=round(low, 4), high=round(high, 4))
