"""`RuleMiddleware`: the guard in the hooks of LangChain's `create_agent`."""

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware.types import (
    AgentMiddleware,
    AgentState,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)
from langchain_core.messages import AIMessage
from langgraph.runtime import Runtime
from langgraph.types import Command

from mpr.background import offload
from mpr.errors import InputError
from mpr.guard.guard import Guard
from mpr.guard.turn import Turn, rules_block
from mpr.integrations.model_calls import ModelStep, with_rules
from mpr.integrations.state import GuardState, begin, finish, judge, resume
from mpr.integrations.subagents import watcher
from mpr.integrations.tool_calls import GuardedCall, ToolResult, arun_guarded, run_guarded
from mpr.models.wrapped import model_name
from mpr.records import Json

Request = ModelRequest[Any]
Response = ModelResponse[Any]


class RuleState(AgentState[Any], GuardState):
    pass


class RuleMiddleware(Guard, AgentMiddleware[RuleState, Any, Any]):
    """A `Guard` for an agent that you already have. Put it last among your middleware."""

    state_schema = RuleState

    def before_agent(self, state: RuleState, runtime: Runtime[Any]) -> Json:
        if parent := self._parent(runtime):
            return {"mpr_run_id": parent.id}
        return dict(begin(self, state, runtime))

    async def abefore_agent(self, state: RuleState, runtime: Runtime[Any]) -> Json:
        return await offload(self.before_agent, state, runtime)

    def wrap_model_call(
        self, request: Request, handler: Callable[[Request], Response]
    ) -> Response | ExtendedModelResponse[Any]:
        if parent := self._parent(request.runtime):
            return handler(_with_rules_of(parent, request))
        step, response = self._step(request), None
        try:
            while step.reply is None:
                with step.streaming():
                    response = handler(_guided(request, step))
                step.take(_reply_in(response))
        except BaseException as error:
            step.broke_off(error)
            raise
        return _extended(response, step)

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> Response | ExtendedModelResponse[Any]:
        if parent := self._parent(request.runtime):
            return await handler(await offload(_with_rules_of, parent, request))
        step, response = await offload(self._step, request), None
        try:
            while step.reply is None:
                with step.streaming():
                    response = await handler(_guided(request, step))
                await offload(step.take, _reply_in(response))
        except BaseException as error:
            await offload(step.broke_off, error)
            raise
        return _extended(response, step)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]
    ) -> ToolResult:
        """It also serves a hand-built graph: `ToolNode(tools, wrap_tool_call=...)`."""
        if self._parent(request.runtime):
            return handler(request)
        return run_guarded(GuardedCall(self, request, hides=True), handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        if self._parent(request.runtime):
            return await handler(request)
        return await arun_guarded(GuardedCall(self, request, hides=True), handler)

    def after_agent(self, state: RuleState, runtime: Runtime[Any]) -> Json:
        if self._parent(runtime):
            return {}
        turn = resume(self, state, runtime)
        verdict = judge(turn, state)
        update = finish(turn, state, verdict)
        if run_id := update["mpr_run_id"]:
            self.learn(turn.state["namespace"], run_id, verdict)
        return dict(update)

    async def aafter_agent(self, state: RuleState, runtime: Runtime[Any]) -> Json:
        return await offload(self.after_agent, state, runtime)

    def _step(self, request: Request) -> ModelStep:
        prompt = request.system_message, request.messages, request.tools
        return ModelStep(self, request.state, request.runtime, *prompt, model_name(request.model))

    def _parent(self, runtime: Any) -> Turn | None:
        """In a sub-agent, the turn that started it, which already checks and records its calls."""
        watching = watcher.get()
        if watching is None or watching.turn.guard is not self:
            return None
        try:
            namespace = self.memories.of_request(runtime.context)
        except InputError:
            return watching.turn
        return watching.turn if namespace == watching.turn.state["namespace"] else None


def _with_rules_of(turn: Turn, request: Request) -> Request:
    system = with_rules(request.system_message, rules_block(turn.recall()))
    return request.override(system_message=system)


def _guided(request: Request, step: ModelStep) -> Request:
    return request.override(system_message=step.system, messages=step.messages)


def _reply_in(response: Response) -> AIMessage:
    replies = (each for each in reversed(response.result) if isinstance(each, AIMessage))
    return next(replies, AIMessage(""))


def _extended(response: Response | None, step: ModelStep) -> ExtendedModelResponse[Any]:
    assert step.reply is not None
    if response is None or not any(step.reply is each for each in response.result):
        response = ModelResponse([step.reply])
    return ExtendedModelResponse(response, Command(update=step.update()))
