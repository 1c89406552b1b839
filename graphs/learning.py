"""Learning from a policy, a sentence or a history of conversations, none of which is played again.

START -> begin -> survey -> policy -> judge -> reflector -> backtest -> miner -> gate -> finish
survey     no model -> miner | a resumed run that had finished -> gate
backtest   failures that the rules miss, or rules to repair -> distiller -> backtest
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal
from uuid import uuid4

from langgraph.graph import START, StateGraph
from langgraph.types import Checkpointer
from pydantic import Field
from typing_extensions import TypedDict

from mpr.graphs.compiled import Graph, compiled
from mpr.nodes.learning import steps
from mpr.nodes.learning.context import LearningContext, LearningOutput, LearningState

Node = Callable[[LearningState, LearningContext], LearningState]


class LearningInput(TypedDict, total=False):
    """All may be left out. Then it learns from the logs, and their system prompt is the policy."""

    policy: Annotated[str, Field(description="The text of the agent's policy.")]
    sentence: Annotated[str, Field(description="One rule of your own, in words.")]
    schemas: Annotated[list[dict[str, Any]], Field(description="The tools' JSON schemas.")]
    max_false_blocks: Annotated[
        float, Field(description="The share of passed conversations to stop at most.")
    ]
    max_calls: Annotated[int, Field(description="Cap on model calls.")]


class LearningGraph(Graph):
    example = '{}, {"policy": "...", "schemas": [...]} or {"sentence": "..."}'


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

    def after_survey(state: LearningState) -> Literal["policy", "miner", "gate"]:
        if context_for(state).committed:
            return "gate"
        return "policy" if context_for(state).chats else "miner"

    def while_due(state: LearningState) -> Literal["distiller", "miner"]:
        return "distiller" if state["due"] else "miner"

    builder = StateGraph(
        LearningState, context_schema, input_schema=LearningInput, output_schema=LearningOutput
    )
    builder.add_node("begin", begin, input_schema=LearningInput)
    reading = (steps.policy, steps.judge, steps.reflector, steps.backtest)
    for node in (steps.survey, *reading, steps.distiller, steps.miner, steps.gate):
        builder.add_node(node.__name__, bind(node))
    builder.add_node("finish", lambda state: finish(state))
    builder.add_edge(START, "begin")
    builder.add_edge("begin", "survey")
    builder.add_conditional_edges("survey", after_survey)
    builder.add_edge("policy", "judge")
    builder.add_edge("judge", "reflector")
    builder.add_edge("reflector", "backtest")
    builder.add_edge("distiller", "backtest")
    builder.add_conditional_edges("backtest", while_due)
    builder.add_edge("miner", "gate")
    builder.add_edge("gate", "finish")
    return compiled(builder.compile(checkpointer, name="learning"), LearningGraph, None)
