"""The gate's decisions on all that was proposed, and the one write to the memory."""

from collections.abc import Iterable, Sequence
from typing import cast

from mpr.memory.learning.backtest import CallTrail
from mpr.memory.learning.history import Backtest, Standing
from mpr.memory.learning.ledger import Commit, Ledger
from mpr.memory.learning.logs.selection import select
from mpr.memory.learning.merit import History
from mpr.memory.learning.reports import Learned, with_standing
from mpr.nodes.learning.context import COMMIT, LearningContext, LearningState
from mpr.records import Json
from mpr.rule import Rule, StoredRule


def gate(state: LearningState, context: LearningContext) -> LearningState:
    """The decisions reach the journal before the memory, so a resumed run only writes again."""
    saved = context.committed
    if saved is None:
        ledger = _decide(state, context, list(context.casebook.trails.values()), state["mined"])
        saved = {**ledger.commit.as_json(), "report": _report(state, context, ledger)}
        if context.journal:
            context.journal.add_commit(COMMIT, saved)
    context.memory.write(Commit.from_json(saved).revisions)
    if context.journal:
        context.journal.append({"type": "end", "stop": ""})
    return {"report": cast(Learned, saved["report"])}


def _decide(
    state: LearningState, context: LearningContext, trails: list[CallTrail], mined: list[Json]
) -> Ledger:
    ledger = Ledger(context.snapshot)
    history = History(lambda: trails, context.snapshot, context.options.max_false_blocks)
    rules = [Rule.model_validate(rule) for rule in mined]
    select(ledger, history, context.casebook.vocabulary, state["groups"], rules)
    return ledger


def _held_out(state: LearningState, context: LearningContext) -> Standing | None:
    book = context.casebook
    if not book.held_tasks:
        return None
    ledger = _decide(state, context, book.open, state["mined_without_held_out"])
    held = (trail for trail in book.trails.values() if trail.task in book.held_tasks)
    tested = _test(_proposed(ledger), held, context)
    return tested.standing(*tested.rules)


def _report(state: LearningState, context: LearningContext, ledger: Ledger) -> Learned:
    book, decisions = context.casebook, ledger.commit.decisions
    tested = _test(ledger.stopping, book.trails.values(), context)
    together = tested.standing(*tested.rules)
    kept = [each for each in decisions if each["verdict"] != "rejected"]
    return Learned(
        failed=together["failed"],
        passed=together["passed"],
        left_out=dict(book.left_out),
        tools=state["tools"],
        rules=with_standing(_proposed(ledger), tested),
        advice=[each for each in kept if not ledger.rules[each["rule"] or ""].executable],
        rejected=[each for each in decisions if each["verdict"] == "rejected"],
        together=together,
        held_out_tasks=len(book.held_tasks),
        held_out=_held_out(state, context),
        usage=context.usage,
        run=str(context.journal.path) if context.journal else None,
        **context.reading,
    )


def _proposed(ledger: Ledger) -> list[StoredRule]:
    """The blocking rules that stand for a proposal, in the order in which they were admitted."""
    stopping = {rule.id: rule for rule in ledger.stopping}
    kept = (each["rule"] for each in ledger.commit.decisions if each["verdict"] != "rejected")
    return [stopping[id] for id in dict.fromkeys(kept) if id in stopping]


def _test(
    rules: Sequence[StoredRule], trails: Iterable[CallTrail], context: LearningContext
) -> Backtest:
    tested = Backtest({rule.id: rule for rule in rules}, context.snapshot.marks)
    for trail in trails:
        tested.add_trail(trail)
    return tested
