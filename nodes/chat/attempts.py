"""The nodes at either end of an attempt: `reset` and `evaluator`."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any, cast

from langchain_core.messages import RemoveMessage
from langgraph.runtime import get_runtime
from langgraph.types import Overwrite

from mpr.errors import InputError
from mpr.live.host_facts import Wait
from mpr.live.tool_calls import ending_of
from mpr.nodes.chat.context import ChatContext
from mpr.nodes.chat.state import ChatState, Judgement, Next, Start


def reset(
    state: ChatState,
    context_for: Callable[[str | None], ChatContext],
    profile: Callable[[], str | None],
    wait: Wait,
) -> ChatState:
    """Begin an attempt. Every key is set, since a thread keeps the state of its last run."""
    if not state.get("messages"):
        raise InputError("`messages` is empty. Give the request as text, or as a list of messages.")
    fresh = ChatState(
        mpr_steps=0,
        mpr_recalled=[],
        mpr_clearances={},
        mpr_returned=False,
        mpr_verdict=None,
        mpr_reflection=None,
        mpr_next=None,
        mpr_lesson=None,
        structured_response=None,
    )
    if _is_retry(state):
        return fresh | _again(state, context_for(state["mpr_profile"]), wait)
    name = profile()
    return fresh | _first(state, context_for(name)) | {"mpr_profile": name}


def _is_retry(state: ChatState) -> bool:
    """A message that came in while the run stood still begins a new turn instead."""
    planned, setbacks = state.get("mpr_next"), state.get("mpr_setbacks")
    return bool(
        planned
        and planned["retry"]
        and setbacks
        and setbacks[-1]["message"] == state["messages"][-1].id
    )


def _first(state: ChatState, context: ChatContext) -> ChatState:
    begun = context.supervisor.begin(state, get_runtime().context)
    assert begun["mpr_turn"] is not None
    values = {key: value for key, value in state.items() if key in context.own_keys}
    start = Start(
        message=state["messages"][-1].id,
        values=deepcopy(values) if context.attempts > 1 else {},
        namespace=begun["mpr_turn"]["namespace"],
    )
    return cast(ChatState, begun) | ChatState(
        mpr_start=start, mpr_attempt=1, mpr_setbacks=[], mpr_decisions=[]
    )


def _again(state: ChatState, context: ChatContext, wait: Wait) -> ChatState:
    """Undo the failed attempt: in the world, in the thread and in the user's own keys."""
    if context.reset is not None and inspect.isawaitable(result := context.reset()):
        wait(result)
    start, messages = state["mpr_start"], state["messages"]
    kept = [message.id for message in messages].index(start["message"]) + 1
    undone: dict[str, Any] = {
        key: Overwrite(deepcopy(start["values"].get(key)))
        for key in context.own_keys
        if key in state
    }
    undone["messages"] = [RemoveMessage(message.id or "") for message in messages[kept:]]
    before = state | {"messages": messages[:kept]}
    begun = context.supervisor.begin(before, get_runtime().context, start["namespace"])
    return cast(ChatState, {**undone, **begun}) | ChatState(mpr_attempt=state["mpr_attempt"] + 1)


def evaluator(state: ChatState, context: ChatContext, wait: Wait) -> ChatState:
    """Judge the attempt, record it, and settle what follows."""
    supervisor, runtime, start = context.supervisor, get_runtime(), state["mpr_start"]
    verdict = supervisor.evaluate(state, runtime.context, wait)
    failed = verdict is not None and not verdict.passed
    # A tool may have trimmed the request away, and then there is nothing to go back to.
    retry = (
        failed
        and state["mpr_attempt"] < context.attempts
        and any(message.id == start["message"] for message in state["messages"])
    )
    ending = ending_of(runtime, verdict=verdict)
    # The host's id for the run must name the attempt that the host gets.
    ending = replace(ending, run_id=None, thread_id=None) if retry else ending
    update = cast(ChatState, supervisor.finish(state, runtime.context, ending, learn=False))
    if retry:
        del update["mpr_thread"]
    memory = supervisor.tenants.memory(start["namespace"])
    # Learning would wait for a memory that is down. Feedback can still use the record.
    learns = failed and not memory.frozen and memory.reachable
    reflects = context.reflect and (learns or retry) and update["mpr_run_id"] is not None
    update["mpr_next"] = Next(
        reflect=reflects, distil=learns, commit=failed, review=context.review, retry=retry
    )
    update["mpr_verdict"] = verdict and Judgement(passed=verdict.passed, comment=verdict.comment)
    return update
