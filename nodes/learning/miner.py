"""Rules that need no model."""

from collections.abc import Iterable

from mpr.memory.learning.backtest import CallTrail
from mpr.memory.mining.logs import mine_logs
from mpr.nodes.learning.context import LearningContext, LearningState
from mpr.records import Json


def miner(state: LearningState, context: LearningContext) -> LearningState:
    book = context.casebook

    def mine(trails: Iterable[CallTrail]) -> list[Json]:
        conversations = [book.conversations[trail.episode] for trail in trails]
        rules = mine_logs(conversations, state["tools"], context.options.max_false_blocks)
        return [rule.model_dump() for rule in rules]

    context.progress(f"Mining {len(book.trails):,} conversations.")
    without = mine(book.open) if book.held_tasks else []
    return {"mined": mine(book.trails.values()), "mined_without_held_out": without}
