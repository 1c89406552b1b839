"""Trying the drafts on the runs that the model may see, to find those that need a repair."""

from mpr.nodes.learning.context import LearningContext, LearningState


def backtest(state: LearningState, context: LearningContext) -> LearningState:
    groups, options = state["groups"], context.options
    due = [
        index
        for index in state["due"]
        if groups[index]["asked"] <= options.repairs
        and context.briefs.needs_repair(groups[index], state["tools"] or [])
    ]
    return {"due": due[: max(0, options.max_calls - state["calls"])]}
