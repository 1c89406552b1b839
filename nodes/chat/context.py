"""The live objects that the chat graph's nodes work with. None of them is in the state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from langchain_core.messages import SystemMessage
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode

from mpr.live.supervisor import Supervisor
from mpr.models.wrapped import ChatModel
from mpr.records import Json


@dataclass(frozen=True)
class ChatContext:
    model: ChatModel
    """With the tools bound."""
    model_name: str
    system: SystemMessage | None
    tools: ToolNode
    parsers: Mapping[str, Callable[[Json], object]]
    """By the name of each tool that stands for the `response_format`."""
    supervisor: Supervisor
    reset: Callable[[], object] | None
    attempts: int
    """1 unless an attempt is harmless to repeat."""
    max_steps: int
    reflect: bool
    review: bool
    name: str | None
    own_keys: tuple[str, ...]
    """Those of the user's state that a retry puts back."""

    def tool(self, name: str) -> BaseTool | None:
        return self.tools.tools_by_name.get(name)
