"""Running one tool call under the guard, as a `ToolNode`'s `wrap_tool_call`."""

import inspect
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import wraps
from typing import Any, cast

from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages
from langchain_core.messages import ToolCall as SentCall
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from mpr.background import offload
from mpr.conversations.model import ToolCall
from mpr.conversations.readers.forms import NOTE
from mpr.conversations.results import settle
from mpr.errors import InputError
from mpr.guard.arguments import as_started, copied, tools_of
from mpr.guard.guard import Guard
from mpr.guard.messages import answer_to, note_on
from mpr.guard.reporting import logged
from mpr.guard.turn import UNFINISHED, refuse
from mpr.integrations import approval
from mpr.integrations.approval import Answers, Approvals
from mpr.integrations.state import Checked, State, close, opened, pending, resume
from mpr.integrations.subagents import GaveUp, SubAgents
from mpr.records import Json
from mpr.rule import digest

ToolResult = ToolMessage | Command[Any]


class Batch:
    """The calls of one message of the model, which run side by side and share one turn."""

    def __init__(self, guard: Guard, state: State, runtime: Any) -> None:
        self.is_hand_built = not state.get("mpr_turn")
        tools = {}
        if not state.get("mpr_tools"):
            with logged("describe the tools"):
                tools = tools_of(getattr(runtime, "tools", None) or ())
        self.turn = turn = resume(guard, state, runtime, tools)
        self.message, self.sent = pending(state["messages"])
        waiting = {(self.message.id, each["id"] or "") for each in self.sent}
        events = turn.state["events"]
        # They come back one by one, as each is checked.
        events[:] = [
            e for e in events if "time" in e or (e.get("message"), e.get("id")) not in waiting
        ]
        if tools:
            guard.meet(turn.state["namespace"], tools)
        if self.is_hand_built:
            turn.state["id"] = _noted_run_id(state["messages"]) or turn.id
        self._approvals, self._began = Approvals(), time.time_ns()
        self._tries: dict[tuple[str | None, str, int], ToolCall] = {}
        self._added: dict[int, set[int]] = {}
        """By a call's place: the numbers of the events that it has brought into the turn."""
        self.ended: set[int] = set()

    def place_of(self, sent: SentCall) -> int:
        calls = self.message.tool_calls
        same = [place for place, call in enumerate(calls) if call["id"] == sent["id"]]
        return min(same, key=lambda place: calls[place]["args"] != sent["args"], default=0)

    def check(
        self,
        sent: SentCall,
        tool: BaseTool | None,
        runtime: Any,
        answers: Answers,
        *,
        place: int,
        inside: tuple[ToolCall, str] | None = None,
        prepared: ToolCall | None = None,
        will_run: bool = True,
        is_starting: bool = False,
    ) -> ToolCall:
        """The call with its fate. It may interrupt, to ask a person, whose `answers` it adds to.

        A sub-agent's call is `inside` the call at `place`, and in a message of its own. A call
        that `is_starting` can no longer be edited.
        """
        turn, key = self.turn, digest([sent["id"], sent["name"], sent["args"]])[:16]
        self._approvals.answers(key, sent["name"], answers)
        args = sent["args"] if answers.edited is None else answers.edited
        message = inside[1] if inside else self.message.id
        call = prepared or turn.prepare(
            sent["name"], args, sent["id"] or "", message, tool, runtime
        )
        if inside:
            call["parent"] = inside[0]["id"]
        if answers.declined:
            refuse(call, answers.declined, answers.declined_by)
        elif is_starting and answers.edited is not None:
            refuse(call, f"A person wants this call made with other arguments: {answers.edited}")
        batch = [] if inside else [(each["id"] or "", each["name"]) for each in self.sent]
        with self._adding(call, place):
            hold = turn.admit(call, batch=batch, approved=answers.approved, will_run=will_run)
            if hold and hold.power == "ask":
                turn.add(call, hold, approval.ask(key, call, hold.blocks, answers.unclear))
        return call

    def add(self, call: ToolCall, place: int) -> None:
        """For a call that was held in an earlier step."""
        with self._adding(call, place):
            self.turn.state["events"].append(call)

    def checked(self, call: ToolCall, place: int) -> list[Checked]:
        """For the state: the call, its earlier runs that worked, its sub-agents' calls, and other
        requests' that it met."""
        with self.turn.lock:
            events = cast(list[ToolCall], self.turn.state["events"])
            return [
                Checked(
                    call=events[number].copy(),
                    place=place if _are_one(events[number], call) else -1,
                    said=str(self.message.text),
                    batch=self.message.id or "",
                    order=[self._began, number],
                )
                for number in sorted(self._added.get(place, ()))
            ]

    @contextmanager
    def _adding(self, call: ToolCall, place: int) -> Iterator[None]:
        """A call that is tried again takes the place of the earlier try, unless that worked."""
        key = (call.get("message"), call["id"], place)
        with self.turn.lock:
            events, earlier = self.turn.state["events"], self._tries.get(key)
            again = (n for n, e in enumerate(events) if e is earlier and e.get("status") != "ok")
            number, size = next(again, None), len(events)
            if number is not None:
                del events[number]
            try:
                yield
            finally:
                is_added = bool(events) and events[-1] is call
                if number is not None and earlier is not None:
                    events.insert(number, events.pop() if is_added else earlier)
                if is_added:
                    self._tries[key] = call
                self._added.setdefault(place, set()).update(range(size, len(events)))


def run_guarded(call: "GuardedCall", run: Callable[[ToolCallRequest], ToolResult]) -> ToolResult:
    try:
        request = call.admit(call.request)
        with call.watching():
            result: Any = run(request)
    except BaseException as error:
        result = error
    call.record(result)
    return call.outcome()


async def arun_guarded(
    call: "GuardedCall", run: Callable[[ToolCallRequest], Awaitable[ToolResult]]
) -> ToolResult:
    try:
        request = await offload(call.admit, call.request)
        with call.watching():
            result: Any = await run(request)
    except BaseException as error:
        result = error
    await offload(call.record, result)
    return call.outcome()


class _Held(GraphBubbleUp):
    """Carries a refusal out through other middleware, which lets this kind pass."""


@dataclass
class _Watched(ToolCallRequest):
    """Middleware that comes after ours may change the call, as a reviewer's edit does. A change
    that is made without `override` is found when the tool starts."""

    admit: Callable[[ToolCallRequest], ToolCallRequest]

    def override(self, **overrides: Any) -> ToolCallRequest:
        changed = super().override(**overrides)
        is_same = (changed.tool_call, changed.tool) == (self.tool_call, self.tool)
        return changed if is_same else self.admit(changed)


class GuardedCall:
    """`cleared` is what the chat graph's `guard` node made of the call, and `is_fresh` that the run
    has not stood still since. With `hides`, other middleware may yet rewrite the result."""

    def __init__(
        self,
        guard: Guard,
        request: ToolCallRequest,
        *,
        hides: bool = False,
        cleared: Mapping[str, Any] | None = None,
        is_fresh: bool = False,
    ) -> None:
        self.request = request
        self._guard, self._hides, self._cleared, self._is_fresh = guard, hides, cleared, is_fresh
        self._call: ToolCall | None = None
        self._is_held = False
        self._admitted: Json = {}
        """The arguments that were last checked, as they were sent."""
        self._outcome: list[Any] = []
        """How the tool's run ended, once it has."""
        self._returned: list[Any] = []
        self._result: Any = None
        self._checked: list[Checked] = []

    @property
    def call(self) -> ToolCall:
        assert self._call is not None
        return self._call

    def admit(self, request: ToolCallRequest) -> ToolCallRequest:
        """The request to run. If the call may not, this raises."""
        self._batch = batch = self._join()
        self._place = place = batch.place_of(self.request.tool_call)
        cleared, sent = self._cleared or {}, request.tool_call
        answers = Answers(list(cleared.get("approved", ())), cleared.get("edited"))
        if cleared and cleared["call"]["status"] != "unanswered":
            self._call = cleared["call"].copy()
            batch.add(self._call, place)
            raise _Held
        prepared = cleared["call"].copy() if cleared and self._is_fresh else None
        self._check(sent, request.tool, request.runtime, answers, prepared=prepared)
        values = {each.name: getattr(request, each.name) for each in fields(ToolCallRequest)}
        values["tool"] = request.tool and _noting_values(request.tool, self._returned)
        if answers.edited is not None:
            values["tool_call"] = {**sent, "args": answers.edited}
        return _Watched(**values, admit=self.admit)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Any LangChain tool that runs in here is checked as a call of this turn."""
        with SubAgents(self._batch.turn, self).watching(self.request.runtime.config):
            yield

    def starts(self, tool: BaseTool, inputs: Json) -> None:
        """Later middleware may have changed the call, or run it before. Then it is checked anew."""
        call, args = self.call, as_started(tool, self._admitted, inputs)
        if args != self._admitted or self._outcome or self._is_held:
            sent = SentCall(id=call["id"], name=call["name"], args=args)
            self._check(sent, tool, self.request.runtime, Answers(), is_starting=True)

    def ends(self, outcome: Any) -> None:
        self._outcome = [] if isinstance(outcome, GraphBubbleUp) else [outcome]

    def check_inner(self, sent: SentCall, tool: BaseTool, message: str) -> ToolCall:
        inside, place = (self.call, message), self._place
        return self._batch.check(
            sent, tool, None, Answers(), place=place, inside=inside, is_starting=True
        )

    def record(self, result: Any) -> None:
        """`result` is what the tool's runner returned or raised."""
        call, self._result = self._call, result
        handoff = isinstance(result, ParentCommand) or (
            isinstance(result, Command) and result.graph == Command.PARENT
        )
        if call is None:
            return
        if isinstance(result, GraphBubbleUp) and not (handoff or isinstance(result, _Held)):
            self._withdraw()
            return
        batch, turn = self._batch, self._batch.turn
        if isinstance(result, GaveUp):
            result = self._result = answer_to({**call, "status": "failed", "result": str(result)})
        answer = _answer_in(result.args[0] if isinstance(result, ParentCommand) else result, call)
        # Later middleware may have caught a refusal or the tool's error, and answered in its place.
        caught = [e for e in self._outcome if isinstance(e, Exception)]
        if isinstance(result, _Held) or (self._is_held and not isinstance(result, BaseException)):
            self._result = answer = answer_to(call)
        elif isinstance(result, Exception) and not handoff:
            turn.finish_call(call, result)
        elif caught and answer and answer.status != "error":
            turn.finish_call(call, caught[0])
        elif handoff or not isinstance(result, BaseException):
            is_value = self._returned and answer and answer.status != "error"
            turn.finish_call(call, self._returned[-1] if is_value else answer or "")
        # After a cancellation nobody knows what the tool did, so the call stays `unanswered`.
        self._checked = batch.checked(call, self._place)
        if answer is not None:
            self._note(call, answer)
        if handoff or isinstance(self._result, BaseException):
            raised = f"a tool raised {type(result).__name__}"
            turn.state["shown"] = {n: t for n, t in turn.state["shown"].items() if t is not None}
            turn.save("handed off" if handoff else raised)
        elif batch.is_hand_built or call["status"] in ("ok", "failed"):
            # No hook runs if the recursion limit or a closed stream ends the turn after this.
            with turn.lock:
                if self._hides and not batch.is_hand_built:
                    numbers = (n for n, e in enumerate(turn.state["events"]) if e is call)
                    turn.state["shown"] |= dict.fromkeys(map(str, numbers))
                turn.save(None if batch.is_hand_built else UNFINISHED, ended=False)

    def outcome(self) -> ToolResult:
        if self._checked and not self._batch.is_hand_built:
            # Written beside the node's own result, which other middleware may rewrite or trim.
            send = self.request.runtime.config["configurable"]["__pregel_send"]
            send([("mpr_calls", self._checked)])
        elif self._checked:
            self._batch.ended.add(self._place)
            if len(self._batch.ended) == len(self._batch.sent):
                close(self._key)
        if isinstance(self._result, BaseException):
            raise self._result
        return cast(ToolResult, self._result)

    def _join(self) -> Batch:
        state, runtime = _state_of(self.request), self.request.runtime
        info = getattr(runtime, "execution_info", None)
        step = getattr(info, "checkpoint_id", None) or str(id(self.request.state))
        self._key = (state.get("mpr_turn") or {}).get("key", step)
        batches = opened(self._key).batches
        if (batch := batches.get(step)) is None:
            batch = batches.setdefault(step, Batch(self._guard, state, runtime))
        return cast(Batch, batch)

    def _check(
        self, sent: SentCall, tool: BaseTool | None, runtime: Any, answers: Answers, **how: Any
    ) -> None:
        """In place of the call that was admitted before, unless that has run."""
        if self._outcome:
            self._batch.turn.finish_call(self.call, [*self._outcome, *self._returned][-1])
        self._outcome.clear()
        self._returned.clear()
        self._withdraw()
        self._call = self._batch.check(sent, tool, runtime, answers, place=self._place, **how)
        self._is_held = self._call["status"] != "unanswered"
        if self._is_held:
            raise _Held
        self._admitted = copied(sent["args"] if answers.edited is None else answers.edited)

    def _withdraw(self) -> None:
        """The call that was admitted has not run: it was edited, or waits at an interrupt."""
        call, self._call = self._call, None
        if call is not None and call["status"] == "unanswered":
            call["status"] = "postponed"
            self._batch.turn.publish(call)

    def _note(self, call: ToolCall, answer: ToolMessage) -> None:
        inner = [each["call"] for each in self._checked if "parent" in each["call"]]
        # A message answers one call, so earlier runs are noted as calls inside it.
        for number, run in enumerate([e["call"] for e in self._checked if e["place"] >= 0][:-1]):
            inner.append({**run, "id": f"{call['id']}-{number}", "parent": call["id"]})
        answer.response_metadata[NOTE] = note = note_on(call, inner)
        if self._batch.is_hand_built:
            note["run_id"] = self._batch.turn.id
        if self._returned:
            settle(read := call.copy(), answer)
            for each in self._checked:
                if each["place"] >= 0 and read["result"] != call["result"]:
                    each["read"] = read["result"] or ""


def _are_one(one: ToolCall, other: ToolCall) -> bool:
    return (one.get("message"), one["id"]) == (other.get("message"), other["id"])


def _noting_values(tool: BaseTool, returned: list[Any]) -> BaseTool:
    """LangChain hands on only Python's text for a value that is not JSON. This copy of the tool
    keeps the value."""

    def noted(value: Any) -> Any:
        is_message = isinstance(value, str | list | BaseMessage | Command) and not _are_rows(value)
        returned[:] = [] if is_message else [value]
        return value

    func, coroutine = getattr(tool, "func", None), getattr(tool, "coroutine", None)
    update: dict[str, Any] = {}
    if inspect.isroutine(func):
        update["func"] = wraps(func)(lambda *args, **kwargs: noted(func(*args, **kwargs)))
    if inspect.isroutine(coroutine):

        @wraps(coroutine)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return noted(await coroutine(*args, **kwargs))

        update["coroutine"] = awaited
    return tool.model_copy(update=update) if update and tool.response_format == "content" else tool


def _are_rows(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(v, BaseMessage | Command) for v in value)


def _answer_in(result: Any, call: ToolCall) -> ToolMessage | None:
    """The message that answers a call, in whatever its tool returned."""
    if isinstance(result, Command):
        update = result.update
        return _answer_in(update.get("messages") if isinstance(update, dict) else update, call)
    if isinstance(result, list):
        return next(filter(None, (_answer_in(each, call) for each in result)), None)
    return result if isinstance(result, ToolMessage) and result.tool_call_id == call["id"] else None


def _noted_run_id(messages: Sequence[BaseMessage]) -> str | None:
    """Under which an earlier call of this turn was recorded."""
    for message in reversed(messages):
        note = message.response_metadata.get(NOTE)
        if isinstance(note, dict) and "run_id" in note:
            return str(note["run_id"])
        if message.type == "human":
            break
    return None


def _state_of(request: ToolCallRequest) -> State:
    """A hand-built graph's state may be a list of messages, or an object."""
    state: State = request.state
    if not isinstance(state, Mapping):
        state = {"messages": state if isinstance(state, list) else getattr(state, "messages", None)}
    if not isinstance(state.get("messages"), list):
        raise InputError(
            "The rules cannot see the conversation, so no tool may run. Keep the graph's "
            "messages under the state key `messages`."
        )
    if state.get("mpr_turn"):
        return state
    # A reducer other than `add_messages` leaves tuples and dicts as they are, and gives no ids.
    messages = [
        message if message.id else message.model_copy(update={"id": f"message-{number}"})
        for number, message in enumerate(convert_to_messages(state["messages"]))
    ]
    return {**state, "messages": messages}
