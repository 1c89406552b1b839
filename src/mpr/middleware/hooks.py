"""`RuleMiddleware`: the hooks of `create_agent`. Each async one does its work in a thread."""

import inspect
from collections.abc import Awaitable, Callable
from datetime import datetime
from pathlib import Path
from typing import Any

from langchain.agents.middleware.types import (
    AgentMiddleware,
    AgentState,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)
from langchain_core.embeddings import Embeddings
from langchain_core.messages import AIMessage
from langgraph.errors import GraphBubbleUp
from langgraph.runtime import Runtime
from langgraph.types import Command

from mpr.background import run_coroutine
from mpr.conversations.model import FailureTest, begins_with_error
from mpr.live.controls import Controls
from mpr.live.evaluation import Evaluator
from mpr.live.host_facts import Facts, Wait
from mpr.live.offload import offload, on_this_loop
from mpr.live.options import Namespace, Options
from mpr.live.state import GuardState
from mpr.live.supervisor import GIVING_UP, Guidance, Supervisor
from mpr.live.tool_calls import ToolResult, arun_guarded, ending_of, run_guarded
from mpr.memory.store.memory import RuleMemory
from mpr.models.wrapped import Model, model_name
from mpr.records import Json

Request = ModelRequest[Any]
Response = ModelResponse[Any]


class RuleState(AgentState[Any], GuardState):
    pass


class RuleMiddleware(AgentMiddleware[RuleState, Any, Any], Controls):
    """Recalls rules into the prompt, checks each tool call, and learns from failures.

    `model` writes the rules; None learns none. `evaluator` judges each turn from its messages.
    `namespace` is a name, or a function of the run's context. Put this last among your middleware.
    """

    state_schema = RuleState

    def __init__(
        self,
        model: Model | None,
        memory: RuleMemory | str | Path,
        *,
        evaluator: Evaluator | None = None,
        namespace: Namespace | None = None,
        embeddings: Embeddings | None = None,
        max_refusals: int = 3,
        conversations: str | Path | None = None,
        redact: Callable[[str], str] | None = None,
        retention_days: int = 30,
        challenge: bool = False,
        facts: Facts | None = None,
        failed: FailureTest = begins_with_error,
        clock: Callable[[], datetime] = datetime.now,
        max_stale: float | None = None,
        reflector_prompt: str | None = None,
        distiller_prompt: str | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in Options.__annotations__}
        self.supervisor = Supervisor(model, memory, Options(**given))

    def before_agent(self, state: RuleState, runtime: Runtime[Any]) -> Json:
        return dict(self.supervisor.begin(state, runtime.context))

    async def abefore_agent(self, state: RuleState, runtime: Runtime[Any]) -> Json:
        return await offload(self.before_agent, state, runtime)

    def wrap_model_call(
        self, request: Request, handler: Callable[[Request], Response]
    ) -> ExtendedModelResponse[Any]:
        guidance = self._guide(request)
        try:
            guided = request.override(system_message=guidance.system)
            response = _given_up() if guidance.gives_up else handler(guided)
        except Exception as error:
            self._broke_off(request, guidance, error)
            raise
        return ExtendedModelResponse(response, Command(update=guidance.update))

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> ExtendedModelResponse[Any]:
        guidance = await offload(self._guide, request)
        try:
            guided = request.override(system_message=guidance.system)
            response = _given_up() if guidance.gives_up else await handler(guided)
        except Exception as error:
            await offload(self._broke_off, request, guidance, error)
            raise
        return ExtendedModelResponse(response, Command(update=guidance.update))

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]
    ) -> ToolResult:
        """It also serves a hand-built graph: `ToolNode(tools, wrap_tool_call=...)`."""
        return run_guarded(self.supervisor, request, handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        return await arun_guarded(self.supervisor, request, handler)

    def after_agent(self, state: RuleState, runtime: Runtime[Any]) -> Json:
        return self._finish(state, runtime, run_coroutine)

    async def aafter_agent(self, state: RuleState, runtime: Runtime[Any]) -> Json:
        return await offload(self._finish, state, runtime, on_this_loop())

    def _guide(self, request: Request) -> Guidance:
        context, actor = request.runtime.context, model_name(request.model)
        system = request.system_message
        return self.supervisor.guide(request.state, context, system, request.tools, actor)

    def _finish(self, state: RuleState, runtime: Runtime[Any], wait: Wait) -> Json:
        verdict = self.supervisor.evaluate(state, runtime.context, wait)
        ending = ending_of(runtime, verdict=verdict)
        return dict(self.supervisor.finish(state, runtime.context, ending))

    def _broke_off(self, request: Request, guidance: Guidance, error: Exception) -> None:
        if not isinstance(error, GraphBubbleUp):
            ending = ending_of(request.runtime, stop=f"the model raised {type(error).__name__}")
            state = {**request.state, **guidance.update}
            self.supervisor.broke_off(state, request.runtime.context, ending)


# LangChain's tracing reads a wrapper's signature at each call, unless it has been noted already.
for _name in ("wrap_model_call", "awrap_model_call", "wrap_tool_call", "awrap_tool_call"):
    _hook = getattr(RuleMiddleware, _name)
    _hook.__signature__ = inspect.signature(_hook)


def _given_up() -> Response:
    return ModelResponse([AIMessage(GIVING_UP)])
