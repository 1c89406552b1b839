"""Training: each unsolved task gets one attempt of `agent` a round. Evaluation is the same graph
with a frozen memory.

START -> begin -> line_up -> play -> commit
commit   tasks left in the round -> play | learning rules -> study | otherwise the next round
study    -> review, if switched on
next     rounds and unsolved tasks left -> line_up | otherwise finish -> END
"""

from collections.abc import Callable
from typing import Any, Literal

from langgraph.graph import START, StateGraph
from langgraph.types import Checkpointer

from mpr.graphs.compiled import Graph, compiled
from mpr.nodes.training import (
    SHOWN,
    TrainingContext,
    TrainingOutput,
    TrainingState,
    begin,
    commit,
    line_up,
    play,
    review,
    study,
)

Next = Literal["line_up", "finish"]


class TrainingGraph(Graph):
    example = '{"tasks": 6, "rounds": 2, "trials": 18}, or any part of that'


def training_graph(
    context_for: Callable[[TrainingState], TrainingContext],
    *,
    input_schema: type[Any] = TrainingState,
    context_schema: type[Any] | None = None,
    configure: Callable[[Any], TrainingState] = lambda _: {},
    finish: Callable[[TrainingState], TrainingState] = lambda _: {},
    checkpointer: Checkpointer = None,
) -> Graph:
    """`configure` turns the input into state for `context_for` to read. `finish` is for a caller
    that cannot close the run after the graph returns, such as a server."""

    def start(state: Any) -> TrainingState:
        return begin(state) | configure(state)

    def bind(node: Callable[[TrainingState, TrainingContext], TrainingState]) -> Any:
        return lambda state: node(state, context_for(state))

    def next_round(state: TrainingState) -> Next:
        return "line_up" if context_for(state).goes_on(state) else "finish"

    def after_commit(state: TrainingState) -> Literal["play", "study", "line_up", "finish"]:
        context = context_for(state)
        if state["stop"]:
            return "finish"
        if state["queue"]:
            return "play"
        return "study" if context.learns_rules and context.settings.gate else next_round(state)

    def after_study(state: TrainingState) -> Literal["review", "line_up", "finish"]:
        return "review" if context_for(state).settings.review else next_round(state)

    builder = StateGraph(
        TrainingState, context_schema, input_schema=input_schema, output_schema=TrainingOutput
    )
    builder.add_node("begin", start, input_schema=input_schema)
    for node in (line_up, play, commit, study, review):
        builder.add_node(node.__name__, bind(node))
    builder.add_node("finish", lambda state: finish(state))
    builder.add_edge(START, "begin")
    builder.add_edge("begin", "line_up")
    builder.add_edge("line_up", "play")
    builder.add_edge("play", "commit")
    builder.add_conditional_edges("commit", after_commit)
    builder.add_conditional_edges("study", after_study)
    builder.add_conditional_edges("review", next_round)
    return compiled(builder.compile(checkpointer, name="training"), TrainingGraph, SHOWN)
