"""`create_agent`: LangChain's arguments and ours, checked and made into the chat graph."""

import inspect
import os
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from langchain.agents.structured_output import (
    AutoStrategy,
    OutputToolBinding,
    ProviderStrategy,
    ToolStrategy,
)
from langchain_core.messages import SystemMessage
from langchain_core.tools import BaseTool, ToolException
from langchain_core.tools import tool as make_tool
from langgraph.cache.base import BaseCache
from langgraph.prebuilt import ToolCallTransformer
from langgraph.store.base import BaseStore
from langgraph.types import Checkpointer

from mpr.config import suggest
from mpr.errors import InputError
from mpr.graphs.chat import NODES, ChatGraph, chat_graph
from mpr.guard.guard import Evaluator, Guard, check_counts, check_switches
from mpr.memory.store.memory import RuleMemory
from mpr.models.chat import bind_model
from mpr.models.spec import is_model_free
from mpr.models.wrapped import Model, model_name
from mpr.nodes.chat.guard import guarded_tools
from mpr.nodes.chat.state import ChatContext, own_keys
from mpr.records import Json
from mpr.text import with_article

AnyTool = BaseTool | Callable[..., Any] | Json
Memory = RuleMemory | str | Path | None


def create_agent(
    model: Model,
    tools: Sequence[AnyTool] | None = None,
    *,
    memory: Memory = None,
    system_prompt: str | SystemMessage | None = None,
    evaluator: Evaluator | None = None,
    reset: Callable[[], object] | None = None,
    rule_model: Model | None = None,
    attempts: int = 3,
    max_steps: int = 250,
    reflect: bool = True,
    review: bool = False,
    response_format: Any = None,
    state_schema: type[Any] | None = None,
    context_schema: type[Any] | None = None,
    checkpointer: Checkpointer = None,
    store: BaseStore | None = None,
    interrupt_before: Sequence[str] | None = None,
    interrupt_after: Sequence[str] | None = None,
    debug: bool = False,
    name: str | None = None,
    cache: BaseCache[Any] | None = None,
    transformers: Sequence[Any] | None = None,
    middleware: Sequence[object] = (),
    **options: Any,
) -> ChatGraph:
    """A tool-calling agent that follows the rules in `memory`, and learns more from its failures.

    `evaluator` judges each turn from its messages. A failed turn is tried again only if there are
    no tools, or if `reset` undoes what they did. `options` are those of `RuleMiddleware`, such as
    `namespace`, `facts`, `redact` and `challenge`.
    """
    if middleware:
        raise InputError(
            "`middleware` is not supported here. To use other middleware, keep LangChain's "
            "create_agent, and add mpr.RuleMiddleware to its list."
        )
    learner = model if rule_model is None else rule_model
    tools = () if tools is None else tools
    check_counts(1, attempts=attempts, max_steps=max_steps)
    check_switches(reflect=reflect, review=review)
    _check_reset(reset)
    if not isinstance(system_prompt, str | SystemMessage | None):
        raise InputError("`system_prompt` must be text or a SystemMessage.")
    if model is None or is_model_free(model):
        raise InputError("This agent needs a chat model. Name one, such as openai:gpt-4.1-mini.")
    answers = list(_answer_tools(response_format))
    local = _local_tools(tools, [tool for tool, _ in answers])
    # A dict is a provider's own tool, which runs on its servers and out of the guard's sight.
    bound = [*local, *(each for each in tools if isinstance(each, dict))]
    guard = _guard(learner, memory, evaluator=evaluator, **options)
    context = ChatContext(
        model=bind_model(model, bound, **({"tool_choice": "any"} if answers else {})),
        model_name=model_name(model),
        system=SystemMessage(system_prompt) if isinstance(system_prompt, str) else system_prompt,
        tools=guarded_tools(local, guard),
        parsers={tool.name: binding.parse for tool, binding in answers},
        guard=guard,
        reset=reset,
        attempts=attempts if reset is not None or not tools else 1,
        max_steps=max_steps,
        reflect=reflect,
        review=review,
        name=name,
        own_keys=tuple(own_keys(state_schema).keys() - {"messages"}),
    )
    graph = chat_graph(
        lambda _: context,
        state_schema=state_schema,
        context_schema=context_schema,
        structured=response_format is not None,
        checkpointer=checkpointer,
        store=store,
        interrupt_before=_nodes("interrupt_before", interrupt_before),
        interrupt_after=_nodes("interrupt_after", interrupt_after),
        debug=debug,
        name=name or "chat",
        cache=cache,
        transformers=[ToolCallTransformer, *(transformers or ())],
    )
    return graph.attach(context)


def _guard(model: Model, memory: Memory, **given: Any) -> Guard:
    known = [*inspect.signature(Guard).parameters]
    if unknown := [name for name in given if name not in known]:
        hint = suggest(unknown[0], [*inspect.signature(create_agent).parameters, *known])
        raise InputError(f"create_agent has no argument `{unknown[0]}`. {hint}")
    options = {"challenge": True, **given}
    if memory is None:
        if options.get("namespace") is not None or options.get("embeddings") is not None:
            raise InputError("`namespace` and `embeddings` belong to a memory. Pass `memory=` too.")
        memory = RuleMemory()
        memory.frozen = True
    if options.get("conversations") or not isinstance(memory, RuleMemory) or memory.location:
        return Guard(model, memory, **options)
    # The learner reads a turn from its record, which need last no longer than these rules do.
    folder = tempfile.mkdtemp(prefix="mpr-conversations-")
    options = {**options, "conversations": folder}
    guard = Guard(model, memory, **options)
    guard.retention_days = min(guard.retention_days, 1)
    weakref.finalize(guard, _remove, folder, os.getpid())
    return guard


def _local_tools(tools: Sequence[AnyTool], answers: list[BaseTool]) -> list[BaseTool]:
    if not isinstance(tools, list | tuple):
        raise InputError(f"`tools` must be a list, not {with_article(type(tools).__name__)}.")
    if wrong := [
        each for each in tools if not (callable(each) or isinstance(each, BaseTool | dict))
    ]:
        found = with_article(type(wrong[0]).__name__)
        raise InputError(f"Each tool must be a function or a LangChain tool, and one is {found}.")
    own = [each for each in tools if not isinstance(each, dict)]
    made = [each if isinstance(each, BaseTool) else make_tool(each) for each in own] + answers
    if twice := [name for name, count in Counter(t.name for t in made).items() if count > 1]:
        raise InputError(f"Two tools are named `{twice[0]}`. Rename one.")
    return made


def _answer_tools(response_format: Any) -> Iterator[tuple[BaseTool, OutputToolBinding[Any]]]:
    """A `response_format`, as tools. They pass the guard, so a rule can be about the answer."""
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
        yield _answer_tool(binding, strategy), binding


def _answer_tool(binding: OutputToolBinding[Any], strategy: ToolStrategy[Any]) -> BaseTool:
    def answer(**fields: Any) -> str:
        try:
            parsed = binding.parse(fields)
        except ValueError as error:
            raise ToolException(f"Error: {error}\nCorrect that, and answer again.") from error
        return strategy.tool_message_content or f"The answer is {parsed}"

    settings = {"func": answer, "return_direct": True, "handle_tool_error": strategy.handle_errors}
    return binding.tool.model_copy(update=settings)


def _check_reset(reset: Any) -> None:
    try:
        if reset is not None:
            inspect.signature(reset).bind()
    except ValueError:
        pass  # Some built-in methods, such as a dict's `clear`, have no signature.
    except TypeError:
        raise InputError(
            "`reset` must be a function with no required argument, which undoes what the tools did."
        ) from None


def _nodes(what: str, names: Sequence[str] | None) -> Sequence[str] | None:
    """LangChain calls the actor `model`."""
    if names is None or names == "*":
        return names
    nodes = ["actor" if name == "model" else name for name in names]
    if not set(nodes) <= set(NODES):
        raise InputError(f"`{what}` must be a list of these nodes: {', '.join(NODES)}.")
    return nodes


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker that exits must leave it to the others.
        shutil.rmtree(folder, ignore_errors=True)
