"""A compiled graph that sets its own recursion limit."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph.state import CompiledStateGraph

Graph = CompiledStateGraph[Any, Any, Any, Any]
LIMIT = 100_000_000


class Unbounded(CompiledStateGraph[Any, Any, Any, Any]):
    """A pipe, `batch` or a tool imposes a limit of 25 supersteps, which is five actions, and
    `with_config` does not lift it. These graphs end by their own limits on steps and attempts."""

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Iterator[Any]:
        return super().stream(input, {**(config or {}), "recursion_limit": LIMIT}, **options)

    def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        return super().astream(input, {**(config or {}), "recursion_limit": LIMIT}, **options)


def unbounded(graph: Graph) -> Graph:
    graph.__class__ = Unbounded
    return graph
