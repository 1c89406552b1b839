"""One reflection on each group of failures."""

from functools import partial

from mpr.memory.learning.logs.groups import Group, with_reflection
from mpr.nodes.learning.context import LearningContext, LearningState


def reflector(state: LearningState, context: LearningContext) -> LearningState:
    def reflect(group: Group) -> Group:
        brief = partial(context.briefs.reflection, group, state["tools"] or [])
        return with_reflection(group, *context.ask("reflector", brief), context.casebook)

    context.progress(f"Reflecting on each group of failures ({len(state['groups'])}).")
    groups = context.each(reflect, state["groups"])
    due = [index for index, group in enumerate(groups) if group["tools"]]
    return {"groups": groups, "due": due, "calls": state["calls"] + len(groups)}
