"""What a rule would have done in past conversations, or in past episodes of a game."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import log, sqrt
from typing import NamedTuple, cast

from typing_extensions import TypedDict

from mpr.conversations.episodes import conversation_of
from mpr.conversations.model import REPLY, CallStatus, Conversation
from mpr.memory.rules.action_filter import ActionFilter
from mpr.memory.rules.call_facts import CallFacts, calls_of
from mpr.memory.rules.cel import condition
from mpr.memory.rules.conditions import (
    STOPPING,
    Block,
    Candidate,
    blocks,
    concerns,
    matching,
    outcome,
)
from mpr.memory.rules.game_facts import Moment, Trail
from mpr.memory.rules.power import Policy, in_order
from mpr.records import Episode, Json
from mpr.rule import Effect, Mark, Record, Rule, Source, Status, StoredRule

# With fewer tasks than this, two different rules often agree by chance.
TASKS_TO_CALL_ALIKE = 10
_Z = 1.96

Marks = Callable[[str], Iterable[Mark]]
"""From a rule's id, as `Snapshot.marks` gives them."""


@dataclass(frozen=True)
class CallTrail:
    """The calls and replies that a conversation's verdict is about, with their facts."""

    episode: str
    task: str
    scenes: Sequence[CallFacts]
    """The calls."""
    passed: bool | None = None
    replies: Sequence[CallFacts] = ()
    model_judged: bool = False

    @classmethod
    def of(cls, conversation: Conversation) -> "CallTrail":
        checked = list(calls_of(conversation, conversation.get("judged_from", 0), replies=True))
        return cls(
            conversation["id"],
            conversation.get("task", conversation["id"]),
            [c for c in checked if c.name != REPLY and c.call["status"] != "postponed"],
            conversation.get("passed"),
            [each for each in checked if each.name == REPLY],
            conversation.get("judged_by") == "model",
        )

    @property
    def checked(self) -> list[CallFacts]:
        return [*self.scenes, *self.replies]

    def at(self, event: int) -> CallFacts:
        return next(each for each in self.checked if each.index == event)


AnyTrail = Trail | CallTrail


class BlockedCall(TypedDict):
    conversation: str
    call: str
    rule: str
    tool: str
    event: int
    """The call's place among the conversation's events."""
    status: CallStatus
    passed: bool | None
    model_judged: bool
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
    unjudged: int
    unjudged_stopped: int
    model_judged: int
    blocked_calls: int
    cannot_tell: int
    """Calls whose record lacks a fact that the guard would have had. They are no blocks."""
    caught: Share
    false_blocks: Share


class TestedRule(Standing):
    id: str
    text: str
    effect: Effect
    action: str | None
    when: str | None
    source: Source
    status: Status
    approved: bool
    passage: str


class Reading(TypedDict):
    """What was wrong in the logs."""

    skipped: int
    """Conversations that were too broken to read."""
    problem_count: int
    problems: list[str]
    """The first hundred."""


class Judged(NamedTuple):
    task: str
    passed: bool | None
    by_model: bool = False


class Backtest:
    """Grows by a conversation at a time, of which it keeps the verdict and the blocked calls.

    A conversation is stopped if a rule blocks a call of it that worked. Blocking one that failed or
    was held anyway changes nothing, so it is listed and not counted.
    """

    def __init__(self, rules: Mapping[str, Rule], marks: Marks | None = None) -> None:
        self.rules = {id: rule for id, rule in rules.items() if rule.effect in STOPPING}
        self.runs: dict[str, Judged] = {}
        self.calls = 0
        self.tried: Counter[str] = Counter()
        """How many calls each tool had."""
        self.blocks: dict[str, list[BlockedCall]] = {id: [] for id in self.rules}
        self.cannot_tell: dict[str, list[BlockedCall]] = {id: [] for id in self.rules}
        self._marks = {
            (id, mark.conversation, mark.call): mark.right
            for id in self.rules
            for mark in (marks(id) if marks else ())
        }
        self._by_tool: dict[str, list[tuple[str, Rule]]] = {}

    def add(self, conversation: Conversation) -> None:
        self.add_trail(CallTrail.of(conversation))

    def add_trail(self, trail: CallTrail) -> None:
        self.runs[trail.episode] = Judged(trail.task, trail.passed, trail.model_judged)
        self.calls += len(trail.scenes)
        for call in trail.checked:
            self.tried[call.name] += 1
            if call.name not in self._by_tool:
                rules = self.rules.items()
                self._by_tool[call.name] = [(id, r) for id, r in rules if concerns(r, call.name)]
            for id, rule in self._by_tool[call.name]:
                if block := blocks(rule, call):
                    found = self.cannot_tell if block.cannot_tell else self.blocks
                    found[id].append(self._blocked(id, trail, call, block))

    def mark(self, id: str, mark: Mark) -> None:
        """Count a mark that was made after the test."""
        for each in self.blocks[id]:
            if (each["conversation"], each["call"]) == (mark.conversation, mark.call):
                each["mark"] = mark.right
                each["counts"] = _counts(each["status"], each["passed"], mark.right)

    def stopped(self, *ids: str) -> set[str]:
        """The runs in which any of these rules has a block that counts."""
        return {each["conversation"] for id in ids for each in self.blocks[id] if each["counts"]}

    def stopped_unjudged(self, *ids: str) -> set[str]:
        blocked = (each for id in ids for each in self.blocks[id] if each["mark"] is None)
        return {b["conversation"] for b in blocked if (b["passed"], b["status"]) == (None, "ok")}

    def record(self, *ids: str) -> Record:
        """Of one rule, or of several together."""
        doubts = (each for id in ids for each in self.blocks[id] if each["unevaluated"])
        stopped = self.stopped(*ids) | self.stopped_unjudged(*ids)
        return record_of(self.runs, stopped, _count_calls(doubts))

    def standing(self, *ids: str) -> Standing:
        stopped = self.stopped(*ids)
        more = {
            "blocked_calls": _count_calls(each for id in ids for each in self.blocks[id]),
            "cannot_tell": _count_calls(each for id in ids for each in self.cannot_tell[id]),
            "caught": self._share(stopped, passed=False),
            "false_blocks": self._share(stopped, passed=True),
        }
        return cast(Standing, dict(self.record(*ids)) | more)

    def with_standing(self, rules: Iterable[StoredRule]) -> list[TestedRule]:
        fields = TestedRule.__required_keys__ - Standing.__required_keys__
        return [
            cast(TestedRule, {n: v for n, v in rule if n in fields} | self.standing(rule.id))
            for rule in rules
        ]

    def _share(self, stopped: Collection[str], passed: bool) -> Share:
        return share((r.task, id in stopped) for id, r in self.runs.items() if r.passed is passed)

    def _blocked(self, id: str, trail: CallTrail, call: CallFacts, block: Block) -> BlockedCall:
        mark = self._marks.get((id, trail.episode, call.call["id"]))
        return BlockedCall(
            conversation=trail.episode,
            call=call.call["id"],
            rule=id,
            tool=call.name,
            event=call.index,
            status=call.call["status"],
            passed=trail.passed,
            model_judged=trail.model_judged,
            mark=mark,
            counts=_counts(call.call["status"], trail.passed, mark),
            unevaluated=None if block.unknown is None else block.unknown.reason,
            facts=block.facts,
        )


def worst_first(blocked: Iterable[BlockedCall]) -> list[BlockedCall]:
    """False blocks first, since they are what a person has to judge, and those that count."""
    return sorted(blocked, key=lambda b: (not b["counts"], not b["passed"], b["status"] != "ok"))


def _count_calls(blocked: Iterable[BlockedCall]) -> int:
    return len({(each["conversation"], each["event"]) for each in blocked})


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
        unjudged=verdicts[None],
        unjudged_stopped=sum(run.passed is None for run in hit),
        model_judged=sum(run.by_model for run in runs.values()),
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


def trail_of(episode: Episode) -> AnyTrail:
    conversation = conversation_of(episode)
    return Trail.of(episode) if conversation is None else CallTrail.of(conversation)


def matches_at(rule: Rule, moment: Moment) -> list[str]:
    """The actions that the rule matches: among those on offer, or else the one that was taken."""
    if moment.situation.offered is not None:
        return matching(rule, moment.situation)
    candidate = moment.situation.candidate(moment.action)
    return [moment.action] if blocks(rule, candidate) or outcome(rule, candidate) is True else []


def fires_in(rule: Rule, trails: Iterable[AnyTrail]) -> bool:
    return any(True for _ in behaviour(rule, trails))


def blocked_win(rule: Rule, wins: Iterable[AnyTrail]) -> tuple[str, str] | None:
    """For a `forbid` that blocks a step of a known win: that episode, and the reason in words."""
    for win in wins if rule.effect == "forbid" else ():
        for label, candidate in _effective(win):
            if _stops(rule, candidate):
                reason = f"Back-test: it blocks `{label}`, which the win {win.episode} needed."
                return win.episode, reason
    return None


def _stops(rule: Rule, candidate: Candidate) -> bool:
    block = blocks(rule, candidate)
    return block is not None and not block.cannot_tell


def _effective(trail: AnyTrail) -> Iterator[tuple[str, Candidate]]:
    # Reasons outlive conversations, so a call is named without its arguments.
    if isinstance(trail, CallTrail):
        return ((scene.name, scene) for scene in trail.checked if scene.call["status"] == "ok")
    moments = (moment for moment in trail.moments if not moment.result.get("no_effect"))
    return ((moment.action, moment.situation.candidate(moment.action)) for moment in moments)


def disagreement(rules: Iterable[StoredRule], wins: Iterable[Trail]) -> dict[str, float]:
    """For each `prefer`: how much likelier, in nats, the wins' steps are without it, to an actor
    that picks at random under the rules."""
    ordered, gains = in_order(rules), defaultdict[str, float](float)
    for moment in (moment for trail in wins for moment in trail.moments):
        guard = ActionFilter(Policy(enforced=ordered), moment.situation)
        # Only the one that decided a step can change it.
        if rule := guard.preferred:
            others = Policy(enforced=[other for other in ordered if other is not rule])
            without = _likelihood(ActionFilter(others, moment.situation), moment.action)
            gains[rule.id] += without - _likelihood(guard, moment.action)
    return gains


def _likelihood(guard: ActionFilter, action: str) -> float:
    allowed, parse = guard.allowed or [action], guard.situation.syntax.parse
    # A plan hides the search that found it, so the same action elsewhere is partly right.
    similar = sum(parse(other).name == parse(action).name for other in allowed)
    return log(((action in allowed) + 0.1 * similar) / len(allowed) + 0.002)


def behaviour(rule: Rule, trails: Iterable[AnyTrail]) -> Iterator[tuple[str, str, int, list[str]]]:
    for trail in trails:
        if isinstance(trail, CallTrail):
            found = ([each.name] if _stops(rule, each) else [] for each in trail.checked)
        else:
            found = (matches_at(rule, moment) for moment in trail.moments)
        for index, matches in enumerate(found):
            if matches:
                yield trail.task, trail.episode, index, matches


def alike(a: Rule, b: Rule, trails: Sequence[AnyTrail]) -> bool:
    """Whether two executable rules do the same wherever they have been seen."""
    if (a.effect, a.action) != (b.effect, b.action):
        return False
    if a.effect == "prefer" and a.priority != b.priority:
        return False
    if a.when == b.when:
        return True
    seen = list(behaviour(a, trails))
    if not seen or seen != list(behaviour(b, trails)):
        return False
    return _terms(a) == _terms(b) or len({task for task, *_ in seen}) >= TASKS_TO_CALL_ALIKE


def _terms(rule: Rule) -> object:
    return rule.when and (condition(rule.when).paths, condition(rule.when).constants)
