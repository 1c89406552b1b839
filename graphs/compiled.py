"""What our graphs add to LangGraph's: checked input, their own limits, and a tidy state."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any, ClassVar, TypeVar, cast

from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command
from pydantic import BaseModel

from mpr.errors import InputError
from mpr.text import one_line, with_article

LIMIT = 100_000_000


class Graph(CompiledStateGraph[Any, Any, Any, Any]):
    example: ClassVar[str]
    """The input that this graph takes."""

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> Iterator[Any]:
        return super().stream(input, self._prepare(input, config), **options)

    def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        return super().astream(input, self._prepare(input, config), **options)

    def check(self, given: Mapping[str, Any], unknown: list[str]) -> None:
        """Refuse a wrong input. `unknown` are the keys of a host's state that are not for us."""

    def limit(self, asked: int | None) -> int:
        """A pipe, `batch` or a tool imposes a limit of 25 supersteps, which is five actions, and
        `with_config` does not lift it. These graphs end by their limits on steps and attempts."""
        return LIMIT

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{problem}. This graph takes {self.example}.")

    def _prepare(self, given: Any, config: RunnableConfig | None) -> RunnableConfig:
        """LangGraph drops unknown keys before any node can see them, so they are checked here."""
        hosted = "langgraph_node" in ensure_config(config).get("metadata", {})
        if given is not None and not isinstance(given, Command):
            if isinstance(given, BaseModel) or is_dataclass(given):
                given = vars(given)
            if not isinstance(given, dict):
                raise self.refusal(f"The input is {with_article(type(given).__name__)}")
            known = self.builder.schemas[self.builder.input_schema]
            unknown = [key for key in given if key not in known]
            # A caller may hand the last result back as the next input.
            if not hosted and (
                wrong := [key for key in unknown if key not in self.output_channels]
            ):
                raise self.refusal(f"Unknown input `{one_line(str(wrong[0]), 60)}`")
            self.check(given, unknown)
        asked = None if hosted else {**(self.config or {}), **(config or {})}.get("recursion_limit")
        return {**(config or {}), "recursion_limit": self.limit(cast(int | None, asked))}


G = TypeVar("G", bound=Graph)


def compiled(
    graph: CompiledStateGraph[Any, Any, Any, Any], kind: type[G], shown: Sequence[str] | None
) -> G:
    """`shown` are the keys that streams and `get_state` give. None is all of them."""
    graph.__class__ = kind
    if shown is not None:
        graph.stream_channels = list(shown)
    return cast(G, graph)
