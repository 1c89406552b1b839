"""Rules for each group that is due: a first draft, or a repair from their back-test."""

from functools import partial

from mpr.memory.learning.logs.groups import Group, with_draft
from mpr.nodes.learning.context import LearningContext, LearningState


def distiller(state: LearningState, context: LearningContext) -> LearningState:
    groups, due, writing = list(state["groups"]), state["due"], state["tools"] or []

    def distil(group: Group) -> Group:
        brief = context.briefs.repair if group["drafts"] else context.briefs.draft
        reply, shown = context.ask("distiller", partial(brief, group, writing))
        seen = group["seen"] if group["drafts"] else sorted({*group["seen"], *shown})
        return with_draft({**group, "seen": seen}, reply, writing, context.casebook)

    tools = ", ".join(name for index in due for name in groups[index]["tools"])
    context.progress(f"{'Repairing' if groups[due[0]]['asked'] else 'Writing'} rules for {tools}.")
    for index, group in zip(due, context.each(distil, [groups[i] for i in due]), strict=True):
        groups[index] = group
    return {"groups": groups, "calls": state["calls"] + len(due)}
