"""A `response_format`, as tools with which the model gives its answer."""

from collections.abc import Iterator
from typing import Any

from langchain.agents.structured_output import (
    AutoStrategy,
    OutputToolBinding,
    ProviderStrategy,
    ToolStrategy,
)
from langchain_core.tools import BaseTool, ToolException

from mpr.errors import InputError


def answer_tools(response_format: Any) -> Iterator[tuple[BaseTool, OutputToolBinding[Any]]]:
    """They pass the guard like any others, so a rule can be about the answer."""
    if response_format is None:
        return
    if isinstance(response_format, ProviderStrategy):
        raise InputError(
            "A ProviderStrategy is not supported. Pass its schema as `response_format`."
        )
    if isinstance(response_format, AutoStrategy):
        response_format = response_format.schema
    given = isinstance(response_format, ToolStrategy)
    strategy = response_format if given else ToolStrategy(response_format)
    if strategy.handle_errors is not True and not isinstance(strategy.handle_errors, str):
        raise InputError("A ToolStrategy's `handle_errors` must be True or a message here.")
    for spec in strategy.schema_specs:
        binding = OutputToolBinding.from_schema_spec(spec)
        yield _tool(binding, strategy), binding


def _tool(binding: OutputToolBinding[Any], strategy: ToolStrategy[Any]) -> BaseTool:
    def answer(**fields: Any) -> str:
        try:
            parsed = binding.parse(fields)
        except ValueError as error:
            raise ToolException(f"Error: {error}\nCorrect that, and answer again.") from error
        return strategy.tool_message_content or f"The answer is {parsed}"

    settings = {"func": answer, "return_direct": True, "handle_tool_error": strategy.handle_errors}
    return binding.tool.model_copy(update=settings)
