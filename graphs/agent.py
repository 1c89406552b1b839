"""The agent: one task, with retries. It is one flat graph, so Studio can stop before any node.

START -> reset -> recall -> actor -> guard -> step -> evaluator
guard      rejected -> actor
evaluator  continue -> recall | lost -> reflector -> distiller -> commit | won -> commit
           won after a loss -> distiller | memory frozen, or an error -> END
commit     -> review, if switched on | lost with attempts left -> reset | otherwise END
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from langgraph.graph import START, StateGraph
from langgraph.types import Checkpointer

from mpr.errors import EpisodeError
from mpr.graphs.compiled import Graph, compiled
from mpr.graphs.learning_edges import add_learning_edges
from mpr.nodes.actor import actor
from mpr.nodes.commit import commit
from mpr.nodes.context import Context
from mpr.nodes.distiller import distiller, loss_to_compare
from mpr.nodes.environment import failed, reset, step
from mpr.nodes.evaluator import evaluator, learns
from mpr.nodes.guard import guard
from mpr.nodes.recall import recall
from mpr.nodes.reflector import reflector
from mpr.nodes.review import review
from mpr.nodes.state import AgentInput, AgentState, JobOutput, Update, settings_of

Node = Callable[[AgentState, Context], Update]


class AgentGraph(Graph):
    example = '{"task": ID}, or {} for the first task. For messages, use mpr.create_agent'

    def check(self, given: Mapping[str, Any], unknown: list[str]) -> None:
        if unknown and "task" not in given:
            raise self.refusal("The input has no `task`")
        if "task" in given and not (isinstance(given["task"], str) and given["task"]):
            raise self.refusal("`task` is empty, or is not text")


def agent_graph(
    context_for: Callable[[AgentState], Context],
    *,
    input_schema: type[Any] = AgentInput,
    output_schema: type[Any] = JobOutput,
    context_schema: type[Any] | None = None,
    configure: Callable[[], Update] = AgentState,
    checkpointer: Checkpointer = None,
    shown: Sequence[str] | None = None,
) -> Graph:
    """`configure` gives state for `context_for` to read. It is called once, as a run begins, since
    a resumed or forked run has the state but no longer Studio's form."""

    def begin(state: AgentState) -> Update:
        chosen = Update() if state.get("retry") else configure()
        state = state | chosen
        return {**chosen, **reset(state, context_for(state))}

    def after_evaluator(
        state: AgentState,
    ) -> Literal["recall", "reflector", "distiller", "commit", "__end__"]:
        if state["outcome"] is None:
            return "recall"
        context = context_for(state)
        if not learns(state, context, state["outcome"]):
            return "__end__"
        if loss_to_compare(state, context):
            return "distiller"
        reflects = state["outcome"] == "lost" and settings_of(state).reflect and context.reflector
        return "reflector" if reflects else "commit"

    builder = StateGraph(
        AgentState, context_schema, input_schema=input_schema, output_schema=output_schema
    )
    builder.add_node("reset", begin)
    for node in (recall, actor, guard, step, evaluator, reflector, distiller, commit, review):
        builder.add_node(node.__name__, _bind(node, context_for))
    builder.add_edge(START, "reset")
    builder.add_edge("reset", "recall")
    builder.add_edge("recall", "actor")
    builder.add_edge("actor", "guard")
    builder.add_conditional_edges("guard", after_guard)
    builder.add_edge("step", "evaluator")
    builder.add_conditional_edges("evaluator", after_evaluator)
    add_learning_edges(
        builder,
        distils=lambda state: settings_of(state).learn == "rules",
        reviews=lambda state: settings_of(state).review and bool(state["decisions"]),
        retries=lambda state: state["retry"],
    )
    return compiled(builder.compile(checkpointer, name="agent"), AgentGraph, shown)


def after_guard(state: AgentState) -> Literal["actor", "step"]:
    rejected = state["verdict"] is not None and not state["verdict"]["allowed"]
    return "actor" if rejected and state["outcome"] is None else "step"


def _bind(node: Node, context_for: Callable[[AgentState], Context]) -> Any:
    """Give a node its context. Nodes that play or learn pass on an episode that has ended."""
    playing, learning = node in (recall, actor, guard, step), node in (reflector, distiller)

    def run(state: AgentState) -> Update:
        outcome = state.get("outcome")
        if (playing and outcome) or (learning and outcome == "error"):
            return {}
        try:
            return node(state, context_for(state))
        except EpisodeError as error:
            if not (playing or learning):
                raise
            update = failed(error)
            if learning and (episode := state["episode"]):
                update["episode"] = episode | {
                    "outcome": "error",
                    "stop": str(error),
                    "fatal": error.final,
                }
            return update

    return run
