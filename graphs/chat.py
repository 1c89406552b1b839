"""The chat agent: one turn of a conversation, with retries where they are harmless. It is flat.

START -> reset -> actor -> guard -> tools -> actor
actor      an answer -> evaluator
guard      every call held back -> actor
evaluator  failed -> reflector -> distiller -> commit | otherwise END
commit     -> review, if switched on | attempts left -> reset | otherwise END
"""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self, get_type_hints

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from mpr.background import offload
from mpr.graphs.compiled import LIMIT, Graph, compiled
from mpr.graphs.learning_edges import add_learning_edges
from mpr.integrations.state import pending
from mpr.memory.store.memory import RuleMemory
from mpr.nodes.chat.actor import aactor, actor
from mpr.nodes.chat.attempts import commit, distiller, evaluator, reflector, reset, review
from mpr.nodes.chat.guard import atools, guard, tools, unchecked
from mpr.nodes.chat.state import ChatContext, ChatState, ToolInput, schemas_with
from mpr.records import Decision

IMPOSED_LIMIT = 25
NODES = (
    "reset",
    "actor",
    "guard",
    "tools",
    "evaluator",
    "reflector",
    "distiller",
    "commit",
    "review",
)
_METHODS = ("feedback", "afeedback", "memory", "misfits", "conversation", "expire", "purge")

ContextFor = Callable[[str | None], ChatContext]
"""From the name of a profile, which only Studio has."""


class ChatGraph(Graph):
    """Its methods below are those of its `Guard`."""

    example = '{"messages": "a request"}, or a list of messages there'
    chat_context: ChatContext
    feedback: Callable[..., list[Decision]]
    afeedback: Callable[..., Awaitable[list[Decision]]]
    memory: Callable[..., RuleMemory]
    misfits: Callable[..., dict[str, str]]
    conversation: Callable[..., Path | str]
    expire: Callable[[], None]
    purge: Callable[..., None]

    def attach(self, context: ChatContext) -> Self:
        self.chat_context = context
        for name in _METHODS:
            setattr(self, name, getattr(context.guard, name))
        return self

    def check(self, given: Mapping[str, Any], unknown: list[str]) -> None:
        if "messages" not in given:
            raise self.refusal("The input has no `messages`")

    def limit(self, asked: int | None) -> int:
        return LIMIT if asked in (None, IMPOSED_LIMIT) else asked or 0

    def as_tool(self, args_schema: Any = None, **options: Any) -> BaseTool:
        """LangChain's message types make a schema of several pages, which fails on a plain dict."""
        if args_schema is None and not options.get("arg_types"):
            hints = get_type_hints(self.builder.input_schema)
            options["arg_types"] = hints | {"messages": str | list[Any]}
        return super().as_tool(args_schema, **options)

    def copy(self, update: dict[str, Any] | None = None) -> Self:
        twin = super().copy(update)
        return twin.attach(self.chat_context) if hasattr(self, "chat_context") else twin


def chat_graph(
    context_for: ContextFor,
    *,
    state_schema: type[Any] | None = None,
    context_schema: type[Any] | None = None,
    structured: bool = False,
    profile: Callable[[], str | None] = lambda: None,
    **options: Any,
) -> ChatGraph:
    """`profile` is asked once, as a turn begins. `options` are those of `StateGraph.compile`."""
    schemas = schemas_with(state_schema, structured)
    builder: StateGraph[Any, Any, Any, Any] = StateGraph(
        schemas.state, context_schema, input_schema=schemas.input, output_schema=schemas.output
    )
    builder.add_node("reset", _Node(lambda _: context_for, partial(reset, profile=profile)))
    builder.add_node("actor", _Node(context_for, actor, aactor))
    builder.add_node("tools", _Node(context_for, tools, atools))
    for node in (guard, evaluator, reflector, distiller, commit, review):
        builder.add_node(node.__name__, _Node(context_for, node))
    builder.add_edge(START, "reset")
    builder.add_edge("reset", "actor")
    builder.add_conditional_edges("actor", after_actor, ["guard", "evaluator", "actor"])
    builder.add_conditional_edges("guard", after_guard, ["tools", "actor", "guard", "evaluator"])
    builder.add_edge("tools", "actor")
    builder.add_conditional_edges("evaluator", after_evaluator, ["reflector", "commit", END])
    add_learning_edges(
        builder,
        distils=lambda state: state["mpr_next"]["distil"],
        reviews=lambda state: state["mpr_next"]["review"] and bool(state["mpr_decisions"]),
        retries=lambda state: state["mpr_next"]["retry"],
    )
    return compiled(builder.compile(**options), ChatGraph, schemas.shown)


def after_actor(state: ChatState) -> str:
    if pending(state["messages"])[1]:
        return "guard"
    answered = isinstance(state["messages"][-1], AIMessage) or state.get("mpr_returned")
    return "evaluator" if answered else "actor"


def after_guard(state: ChatState) -> str | list[Send]:
    """A person may have edited the calls at a stop, so this reads them again."""
    calls = pending(state["messages"])[1]
    if not calls or unchecked(state):
        return after_actor(state)
    return [Send("tools", ToolInput(call=call, mpr_profile=state["mpr_profile"])) for call in calls]


def after_evaluator(state: ChatState) -> str:
    planned = state["mpr_next"]
    if planned is None or not planned["commit"]:
        return END
    return "reflector" if planned["reflect"] else "commit"


class _Node(Runnable[Any, Any]):
    """In an async run, a node with no async twin works in a thread, and its coroutines on the
    caller's loop."""

    def __init__(
        self,
        context_for: Callable[[str | None], Any],
        node: Callable[[Any, Any], Any],
        twin: Callable[[Any, Any], Awaitable[Any]] | None = None,
    ) -> None:
        self._context_for, self._node, self._twin = context_for, node, twin

    def invoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        return self._node(input, self._context_for(input.get("mpr_profile")))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **_: Any) -> Any:
        if self._twin is None:
            return await offload(self.invoke, input)
        # Opening a profile reads files, which a server's loop must not do.
        return await self._twin(input, await offload(self._context_for, input.get("mpr_profile")))
