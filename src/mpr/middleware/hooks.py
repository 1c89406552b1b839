"""`RuleMiddleware`: the hooks of `create_agent`. Each async one does its work in a thread."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from uuid import UUID

from langchain.agents.middleware.types import (
    AgentMiddleware,
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.runtime import Runtime
from langgraph.types import Command

from mpr.conversations.redaction import Redactor
from mpr.conversations.store import Conversations, beside
from mpr.errors import InputError
from mpr.live import checks, guidance, turn
from mpr.live.arguments import received, roles_of
from mpr.live.episodes import Verdict, episode_of
from mpr.live.evaluation import Evaluator, aevaluate, detached, evaluate
from mpr.live.learner import Learner, logged
from mpr.live.tenants import Namespace, Tenants
from mpr.live.turn import RuleState, State, Turn
from mpr.memory.store.memory import RuleMemory
from mpr.models.chat import open_chat
from mpr.models.spec import ModelConfig
from mpr.records import Decision, Json
from mpr.syntax import tool_action

GIVING_UP = "I could not complete this request, because the actions that I tried are not allowed."
EXPIRY_SECONDS = 3600

Request = ModelRequest[Any]
Response = ModelResponse[Any]
ToolResult = ToolMessage | Command[Any]


class RuleMiddleware(AgentMiddleware[RuleState, Any, Any]):
    """Recalls rules into the prompt, checks each tool call, and learns from failures.

    `model` writes the rules; None learns none. `evaluator` judges each turn from its messages.
    `namespace` is a name, or a function of the run's context. Put this last among your middleware.
    """

    state_schema = RuleState

    def __init__(
        self,
        model: str | ModelConfig | BaseChatModel | None,
        memory: RuleMemory | str | Path,
        *,
        evaluator: Evaluator | None = None,
        namespace: Namespace | None = None,
        embeddings: Embeddings | None = None,
        max_refusals: int = 3,
        conversations: str | Path | None = None,
        redact: Callable[[str], str] | None = None,
        retention_days: int = 30,
    ) -> None:
        for name, value in (("max_refusals", max_refusals), ("retention_days", retention_days)):
            if not isinstance(value, int) or value < 0:
                raise InputError(f"`{name}` must be a whole number, 0 or more, not {value!r}.")
        self._tenants = Tenants(memory, namespace, embeddings)
        folder = conversations or beside(self._tenants.location)
        if folder is None:
            raise InputError("This memory is not a folder. Name one with `conversations=`.")
        self._conversations = Conversations(Path(folder).expanduser().resolve())
        self._chat = None if model is None else open_chat(model)
        self._evaluator = evaluator
        self._redactor = Redactor(redact)
        self._max_refusals = max_refusals
        self._retention_days = retention_days
        self._next_expiry = 0.0

    def feedback(
        self, run_id: str | UUID, *, passed: bool, comment: str = "", namespace: str | None = None
    ) -> list[Decision]:
        """Judge a recorded turn, and learn from it if it failed. A repeat is harmless."""
        if not isinstance(passed, bool):
            raise InputError(f"`passed` must be True or False, not {passed!r}.")
        learner = self._learner(self._tenants.named(namespace))
        path = self.conversation(run_id, namespace)
        with detached():
            return learner.feedback(path, (passed, self._redactor.text(comment)))

    async def afeedback(
        self, run_id: str | UUID, *, passed: bool, comment: str = "", namespace: str | None = None
    ) -> list[Decision]:
        return await asyncio.to_thread(
            self.feedback, run_id, passed=passed, comment=comment, namespace=namespace
        )

    def memory(self, namespace: str | None = None) -> RuleMemory:
        """The rules, to list, add, approve or retire."""
        return self._tenants.memory(self._tenants.named(namespace))

    def conversation(self, run_id: str | UUID, namespace: str | None = None) -> Path:
        """A turn's run folder, for `mpr show`, `mpr debug` and `mpr report`."""
        self._expire_if_due()
        return self._conversations.find(self._tenants.named(namespace), str(run_id))

    def expire(self) -> None:
        """Delete the conversations, of every namespace, that are past the retention period."""
        self._conversations.expire(self._retention_days)

    def purge(self, namespace: str | None = None) -> None:
        """Delete a namespace's conversations, rules and evidence. There is no way back."""
        memory = self.memory(namespace)
        self._conversations.purge(memory.namespace)
        memory.purge()

    def before_agent(self, state: RuleState, runtime: Runtime[Any]) -> Json:
        # The namespace is kept in the state, since a resumed run loses its context.
        return {
            "mpr_turn": turn.begin(state, self._tenants.of_request(runtime.context)),
            "mpr_exchanges": turn.exchanges_of(state),
            "mpr_run_id": None,
        }

    async def abefore_agent(self, state: RuleState, runtime: Runtime[Any]) -> Json:
        return await asyncio.to_thread(self.before_agent, state, runtime)

    def wrap_model_call(
        self, request: Request, handler: Callable[[Request], Response]
    ) -> ExtendedModelResponse[Any]:
        guided, update = self._guide(request)
        response = handler(guided) if guided else ModelResponse([AIMessage(GIVING_UP)])
        return ExtendedModelResponse(response, Command(update=update))

    async def awrap_model_call(
        self, request: Request, handler: Callable[[Request], Awaitable[Response]]
    ) -> ExtendedModelResponse[Any]:
        guided, update = await asyncio.to_thread(self._guide, request)
        response = await handler(guided) if guided else ModelResponse([AIMessage(GIVING_UP)])
        return ExtendedModelResponse(response, Command(update=update))

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]
    ) -> ToolResult:
        action, refusal = self._check(request)
        if refusal:
            return refusal
        result = handler(request)
        checks.note_action(result, request.tool_call, action)
        return result

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        action, refusal = await asyncio.to_thread(self._check, request)
        if refusal:
            return refusal
        result = await handler(request)
        checks.note_action(result, request.tool_call, action)
        return result

    def after_agent(self, state: RuleState, runtime: Runtime[Any]) -> Json:
        messages = turn.own_messages(state, self._turn(state, runtime.context))
        return self._finish(state, runtime, evaluate(self._evaluator, messages))

    async def aafter_agent(self, state: RuleState, runtime: Runtime[Any]) -> Json:
        messages = turn.own_messages(state, self._turn(state, runtime.context))
        verdict = await aevaluate(self._evaluator, messages)
        return await asyncio.to_thread(self._finish, state, runtime, verdict)

    def _turn(self, state: State, context: Any) -> Turn:
        # A thread that was paused before this middleware was added has none.
        return state.get("mpr_turn") or turn.begin(state, self._tenants.of_request(context))

    def _guide(self, request: Request) -> tuple[Request | None, Json]:
        """The request with rules, or None after too many refusals; and the state's update."""
        now = self._turn(request.state, request.runtime.context).copy()
        exchanges = turn.exchanges_of(request.state)
        own = exchanges[now["before"] :]
        if len({each["batch"] for each in own if each["rejection"]}) > self._max_refusals:
            return None, {"mpr_exchanges": exchanges}
        with logged("recall rules"):
            now["actor"] = _name_of(request.model)
            now["tools"] = now["tools"] | roles_of(request.tools)
            snapshot = self._tenants.memory(now["namespace"]).snapshot()
            now = guidance.recalled(now, own, snapshot, self._redactor)
        guided = request.override(system_message=guidance.with_rules(request.system_message, now))
        return guided, {"mpr_turn": now, "mpr_exchanges": exchanges}

    def _check(self, request: ToolCallRequest) -> tuple[str, ToolMessage | None]:
        call, state = request.tool_call, request.state
        now = self._turn(state, request.runtime.context)
        action = tool_action(call["name"], received(request.tool, call["args"]))
        with logged("read the rules, so a tool call is refused"):
            rules = checks.forbids(self._tenants.memory(now["namespace"]).snapshot(), enforced=True)
            situation = turn.situation_of(now, turn.own_exchanges(state, now))
            batch = turn.pending_calls(state["messages"])
            return action, checks.verdict_on(call, action, batch, rules, situation)
        return action, checks.refusal(call, action, checks.unchecked(checks.UNREADABLE))

    def _finish(self, state: State, runtime: Runtime[Any], verdict: Verdict | None) -> Json:
        now, run_id = self._turn(state, runtime.context), None
        self._expire_if_due()
        with logged("record the run"), detached():
            learner = self._learner(now["namespace"])
            snapshot = learner.memory.snapshot()
            host_id = runtime.execution_info.run_id if runtime.execution_info else None
            path = self._conversations.claim(now["namespace"], str(host_id or ""))
            reply = "".join(m.text for m in state["messages"][-1:] if isinstance(m, AIMessage))
            episode = episode_of(path.name, now, turn.own_exchanges(state, now), reply, snapshot)
            verdict = verdict and (verdict[0], self._redactor.text(verdict[1]))
            learner.record(path, self._redactor.episode(episode), verdict)
            run_id = path.name
        return {"mpr_run_id": run_id, "mpr_turn": None, "mpr_exchanges": turn.settled(state)}

    def _learner(self, namespace: str) -> Learner:
        return Learner(self._chat, self._tenants.memory(namespace), self._conversations)

    def _expire_if_due(self) -> None:
        if time.monotonic() >= self._next_expiry:
            self._next_expiry = time.monotonic() + EXPIRY_SECONDS
            with logged("delete expired conversations"):
                self.expire()


def _name_of(model: BaseChatModel) -> str:
    names = (getattr(model, field, None) for field in ("model_name", "model", "model_id"))
    return next((name for name in names if name and isinstance(name, str)), type(model).__name__)
