"""Which tools may get rules, and which failures are studied together."""

from collections.abc import Sequence

from mpr.memory.learning.logs.briefs import ROOMS
from mpr.memory.learning.logs.groups import new_group, read_tools
from mpr.memory.learning.reports import Estimate
from mpr.nodes.learning.context import LearningContext, LearningState
from mpr.text import estimate_tokens


def survey(state: LearningState, context: LearningContext) -> LearningState:
    tools, calls, book = context.named_tools, 0, context.casebook
    if not context.chats or context.committed or all(trail.passed for trail in book.open):
        return {"tools": tools, "groups": [], "due": [], "calls": 0}
    if tools is None and len(book.tools) > 1:
        context.progress("Asking which tools write.")
        reply, _ = context.ask("reflector", context.briefs.survey)
        tools, calls = read_tools(reply, book.tools), 1
    tools = book.tools if tools is None else tools
    groups = [new_group(each) for each in _affordable(context, tools, calls)]
    return {"tools": tools, "groups": groups, "due": [], "calls": calls}


def estimate(context: LearningContext, with_model: bool) -> Estimate:
    """Until a model has said which tools write, any may, so the upper bound is generous."""
    book, options, named = context.casebook, context.options, context.named_tools
    failed = sum(not trail.passed for trail in book.trails.values())
    asks = int(with_model and failed > 0 and named is None and len(book.tools) > 1)
    groups = _affordable(context, named or book.tools, asks) if with_model else []
    drafted = sum(map(bool, groups))
    least = asks + len(groups) + drafted
    most = min(options.max_calls, least + options.repairs * drafted)
    return Estimate(
        failed=failed,
        passed=len(book.trails) - failed,
        groups=groups,
        min_calls=2 if asks else least,
        max_calls=most,
        max_input_tokens=most * (ROOMS[0] // 3 + estimate_tokens(context.policy)),
    )


def _affordable(context: LearningContext, tools: Sequence[str], spent: int) -> list[list[str]]:
    """A group needs a reflection and a draft, and is worth more with a repair."""
    each = 2 + bool(context.options.repairs)
    return context.casebook.groups(tools)[: max(1, (context.options.max_calls - spent) // each)]
