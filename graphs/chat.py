"""The chat agent: one turn of a conversation, with retries where they are harmless. It is flat.

START -> reset -> actor -> guard -> tools -> actor
actor      an answer -> evaluator
guard      every call held back -> actor | another call to ask a person about -> guard
evaluator  failed -> reflector -> distiller -> commit | otherwise END
commit     -> review, if switched on | attempts left -> reset | otherwise END
"""

from collections.abc import Callable, Mapping
from typing import Any, Self, get_type_hints

from langchain_core.messages import AIMessage
from langchain_core.tools import BaseTool
from langgraph._internal._runnable import RunnableCallable
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from mpr.background import run_coroutine
from mpr.graphs.compiled import LIMIT, Graph, compiled
from mpr.graphs.learning_edges import add_learning_edges, route
from mpr.graphs.shortcuts import Routable, take_shortcuts
from mpr.live.controls import Controls
from mpr.live.host_facts import Wait
from mpr.live.messages import pending
from mpr.live.offload import offload, on_this_loop
from mpr.nodes.chat.actor import aactor, actor
from mpr.nodes.chat.attempts import evaluator, reset
from mpr.nodes.chat.context import ChatContext
from mpr.nodes.chat.guard import guard, unchecked
from mpr.nodes.chat.learning import commit, distiller, reflector, review
from mpr.nodes.chat.state import ChatState, Errand, schemas_with
from mpr.nodes.chat.tools import atools, tools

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

ContextFor = Callable[[str | None], ChatContext]
"""From the name of a profile, which only Studio has."""


class ChatGraph(Graph, Controls):
    example = '{"messages": "a request"}, or a list of messages there'
    chat_context: ChatContext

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
        if hasattr(self, "supervisor"):
            twin.chat_context, twin.supervisor = self.chat_context, self.supervisor
        return twin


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

    def begin(state: ChatState, _: object, wait: Wait) -> ChatState:
        return reset(state, context_for, profile, wait)

    schemas = schemas_with(state_schema, structured)
    builder: StateGraph[Any, Any, Any, Any] = StateGraph(
        schemas.state, context_schema, input_schema=schemas.input, output_schema=schemas.output
    )
    builder.add_node("reset", _bind(begin, lambda _: None))
    builder.add_node("actor", _bind_both(actor, aactor, context_for, routable=True))
    builder.add_node("tools", _bind_both(tools, atools, context_for))
    for node in (guard, evaluator, reflector, distiller, commit, review):
        builder.add_node(node.__name__, _bind(node, context_for, node in (guard, evaluator)))
    builder.add_edge(START, "reset")
    builder.add_edge("reset", "actor")
    route(builder, "actor", after_actor, "guard", "evaluator", "actor")
    route(builder, "guard", after_guard, "tools", "actor", "guard", "evaluator")
    builder.add_edge("tools", "actor")
    route(builder, "evaluator", after_evaluator, "reflector", "commit", END)
    add_learning_edges(
        builder,
        distils=lambda state: state["mpr_next"]["distil"],
        reviews=lambda state: state["mpr_next"]["review"] and bool(state["mpr_decisions"]),
        retries=lambda state: state["mpr_next"]["retry"],
    )
    take_shortcuts(builder)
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
    return [Send("tools", Errand(call=call, mpr_profile=state["mpr_profile"])) for call in calls]


def after_evaluator(state: ChatState) -> str:
    planned = state["mpr_next"]
    if planned is None or not planned["commit"]:
        return END
    return "reflector" if planned["reflect"] else "commit"


def _bind(
    node: Callable[..., ChatState],
    context_for: Callable[[str | None], object],
    routable: bool = False,
) -> Any:
    """In an async run the node works in a thread, and its coroutines on the caller's loop."""

    def run(state: ChatState, wait: Wait = run_coroutine) -> Any:
        update = node(state, context_for(state.get("mpr_profile")), wait)
        return Routable(update, state) if routable else update

    async def arun(state: ChatState) -> Any:
        return await offload(run, state, on_this_loop())

    return RunnableCallable(run, arun, trace=False)


def _bind_both(
    node: Callable[..., Any],
    anode: Callable[..., Any],
    context_for: ContextFor,
    routable: bool = False,
) -> Any:
    def run(state: ChatState) -> Any:
        update = node(state, context_for(state.get("mpr_profile")))
        return Routable(update, state) if routable else update

    async def arun(state: ChatState) -> Any:
        # Opening a profile reads files, which a server's loop must not do.
        name = state.get("mpr_profile")
        update = await anode(state, await offload(context_for, name) if name else context_for(None))
        return Routable(update, state) if routable else update

    return RunnableCallable(run, arun, trace=False)
