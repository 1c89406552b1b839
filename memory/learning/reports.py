"""What `mpr rules test` and `mpr learn` give back. It is plain JSON."""

from collections.abc import Sequence
from typing import cast

from typing_extensions import TypedDict

from mpr.memory.learning.history import Backtest, BlockedCall, Standing
from mpr.records import Decision, Usage
from mpr.rule import Effect, Source, Status, StoredRule


class TestedRule(Standing):
    id: str
    text: str
    effect: Effect
    action: str | None
    when: str | None
    source: Source
    status: Status
    approved: bool


class Reading(TypedDict):
    """What was wrong in the logs."""

    skipped: int
    """Conversations that were too broken to read."""
    problem_count: int
    problems: list[str]
    """The first hundred."""


class Tested(Reading):
    conversations: int
    calls: int
    unjudged: int
    partial: int
    rules: list[TestedRule]
    together: Standing
    blocks: list[BlockedCall]
    examples: int
    broken_examples: list[str]


class Learned(Reading):
    failed: int
    passed: int
    left_out: dict[str, int]
    """Conversations that were `unjudged`, `partial` or `over_limit`."""
    tools: list[str] | None
    """Those that could get rules. None: the miner chose."""
    rules: list[TestedRule]
    """The blocking rules that were admitted, or that the memory had already."""
    advice: list[Decision]
    rejected: list[Decision]
    together: Standing
    """Of all the memory's blocking rules."""
    held_out_tasks: int
    held_out: Standing | None
    """On those tasks, of the rules that the gate chose without them."""
    usage: Usage
    run: str | None


class Estimate(TypedDict):
    failed: int
    passed: int
    groups: list[list[str]]
    min_calls: int
    max_calls: int
    max_input_tokens: int


def with_standing(rules: Sequence[StoredRule], tested: Backtest) -> list[TestedRule]:
    fields = TestedRule.__required_keys__ - Standing.__required_keys__
    return [
        cast(TestedRule, rule.model_dump(include=set(fields)) | tested.standing(rule.id))
        for rule in rules
    ]
