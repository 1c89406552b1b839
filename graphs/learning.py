"""Learning from a history of conversations, none of which is played again.

START -> begin -> survey -> reflector -> distiller -> backtest -> miner -> gate -> finish -> END
survey     no model -> miner | a resumed run that had finished -> gate
reflector  only advice to give -> miner
backtest   rules to repair, and repairs and calls left -> distiller
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal
from uuid import uuid4

from langgraph.graph import START, StateGraph
from langgraph.types import Checkpointer
from pydantic import Field
from typing_extensions import TypedDict

from mpr.graphs.compiled import Graph, compiled
from mpr.nodes.learning.backtest import backtest
from mpr.nodes.learning.context import LearningContext, LearningOutput, LearningState
from mpr.nodes.learning.distiller import distiller
from mpr.nodes.learning.gate import gate
from mpr.nodes.learning.miner import miner
from mpr.nodes.learning.reflector import reflector
from mpr.nodes.learning.survey import survey

Node = Callable[[LearningState, LearningContext], LearningState]


class LearningInput(TypedDict, total=False):
    """Left out: at most 5% of passed runs are blocked, in at most 40 model calls."""

    max_false_blocks: Annotated[
        float, Field(description="The share of passed runs to stop at most.")
    ]
    max_calls: Annotated[int, Field(description="Cap on model calls.")]


class LearningGraph(Graph):
    example = '{"max_false_blocks": 0.05, "max_calls": 40}, or any part of that'


def learning_graph(
    context_for: Callable[[LearningState], LearningContext],
    *,
    context_schema: type[Any] | None = None,
    configure: Callable[[LearningInput], LearningState] = lambda _: {},
    finish: Callable[[LearningState], LearningState] = lambda _: {},
    checkpointer: Checkpointer = None,
) -> Graph:
    """`configure` and `finish` are as in the training graph."""

    def begin(state: LearningInput) -> LearningState:
        return {"run": uuid4().hex, **configure(state)}

    def bind(node: Node) -> Any:
        return lambda state: node(state, context_for(state))

    def after_survey(state: LearningState) -> Literal["reflector", "miner", "gate"]:
        if context_for(state).committed:
            return "gate"
        return "reflector" if state["groups"] else "miner"

    def while_due(state: LearningState) -> Literal["distiller", "miner"]:
        return "distiller" if state["due"] else "miner"

    builder = StateGraph(
        LearningState, context_schema, input_schema=LearningInput, output_schema=LearningOutput
    )
    builder.add_node("begin", begin, input_schema=LearningInput)
    for node in (survey, reflector, distiller, backtest, miner, gate):
        builder.add_node(node.__name__, bind(node))
    builder.add_node("finish", lambda state: finish(state))
    builder.add_edge(START, "begin")
    builder.add_edge("begin", "survey")
    builder.add_conditional_edges("survey", after_survey)
    builder.add_conditional_edges("reflector", while_due)
    builder.add_edge("distiller", "backtest")
    builder.add_conditional_edges("backtest", while_due)
    builder.add_edge("miner", "gate")
    builder.add_edge("gate", "finish")
    return compiled(builder.compile(checkpointer, name="learning"), LearningGraph, None)
