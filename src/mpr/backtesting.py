"""`mpr.backtest`: what a memory's rules would have done on logs."""

from collections.abc import Callable
from pathlib import Path

from mpr.conversations.feedback import Feedback
from mpr.conversations.model import FailureTest, begins_with_error
from mpr.conversations.readers import Logs, Source, read_logs
from mpr.errors import InputError
from mpr.memory.learning import history
from mpr.memory.learning.ledger import Ledger
from mpr.memory.learning.reports import Reading, Tested, with_standing
from mpr.memory.rules.examples import broken_examples
from mpr.memory.store.memory import RuleMemory


def backtest(
    logs: Source | None,
    memory: RuleMemory | str | Path,
    *,
    verdicts: str | Path | None = None,
    score: str | None = None,
    redact: Callable[[str], str] | None = None,
    failed: FailureTest = begins_with_error,
) -> Tested:
    """Try every active rule that can block, approved or not, on the logs and on its own examples.

    It calls no model and writes nothing. The other arguments are those of `read_logs`.
    """
    store = memory if isinstance(memory, RuleMemory) else RuleMemory(memory, frozen=True)
    store.require()
    snapshot = store.snapshot()
    rules = Ledger(snapshot).stopping
    read = read_logs(
        () if logs is None else logs,
        verdicts=verdicts,
        score=score,
        redact=redact,
        failed=failed,
        feedback=Feedback.of(store),
    )
    tested = history.backtest(rules, () if logs is None else read, snapshot.marks)
    if logs is not None:
        require_conversations(read)
    return Tested(
        conversations=len(tested.runs),
        calls=tested.calls,
        unjudged=sum(run.passed is None for run in tested.runs.values()),
        partial=0,
        rules=with_standing(rules, tested),
        together=tested.standing(*tested.rules),
        blocks=[each for blocked in tested.blocks.values() for each in blocked],
        examples=sum(len(rule.blocks) + len(rule.allows) for rule in rules),
        broken_examples=[f"{rule.id}: {each}" for rule in rules for each in broken_examples(rule)],
        **reading_of(read),
    )


def require_conversations(logs: Logs) -> None:
    if not logs.count:
        why = str(logs.problems[0]) if logs.problems else "See docs/logs.md for their formats."
        raise InputError(f"No conversation could be read from the logs. {why}")


def reading_of(logs: Logs) -> Reading:
    problems = list(map(str, logs.problems))
    return Reading(skipped=logs.skipped, problem_count=logs.problem_count, problems=problems)
