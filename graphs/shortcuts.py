"""Sparing a router LangGraph's copy of the whole state, which costs as much as a small node."""

from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph._branch import BranchSpec

from mpr.graphs.learning_edges import Builder


class Routable(dict[str, Any]):
    """A node's update, with all that its router will read. It may only append to `messages`."""

    def __init__(self, update: Any, state: Any) -> None:
        super().__init__(update)
        self.state = {**state, **update}
        if "messages" in update:
            self.state["messages"] = [*state["messages"], *update["messages"]]


class _Shortcut(BranchSpec):
    """Any other update, such as a person's at a stop, is routed on the real state."""

    def _route(self, input: Any, config: RunnableConfig, *, reader: Any, writer: Any) -> Any:
        return super()._route(input, config, reader=_reader(input, reader), writer=writer)

    async def _aroute(self, input: Any, config: RunnableConfig, *, reader: Any, writer: Any) -> Any:
        return await super()._aroute(input, config, reader=_reader(input, reader), writer=writer)


def take_shortcuts(builder: Builder) -> None:
    for branches in builder.branches.values():
        branches.update({name: _Shortcut(*branch) for name, branch in branches.items()})


def _reader(update: Any, usual: Any) -> Any:
    return (lambda config: update.state) if isinstance(update, Routable) else usual
