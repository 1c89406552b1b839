"""The nodes around an attempt: `reset` and `evaluator`, and those that follow a failure."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any, cast
from uuid import uuid4

from langchain_core.messages import RemoveMessage
from langgraph.runtime import get_runtime
from langgraph.types import Overwrite

from mpr.background import run_coroutine
from mpr.errors import InputError
from mpr.integrations.state import begin, finish, judge, resume
from mpr.nodes.chat.state import ChatContext, ChatState, ChatVerdict, FailedAttempt, Next, Start
from mpr.nodes.commit import LESSONS_KEPT
from mpr.nodes.review import ask_person

KEPT = ("admitted", "merged", "revised")


def reset(
    state: ChatState,
    context_for: Callable[[str | None], ChatContext],
    profile: Callable[[], str | None],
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
        return fresh | _again(state, context_for(state["mpr_profile"]))
    name = profile()
    return fresh | _first(state, context_for(name)) | {"mpr_profile": name}


def _is_retry(state: ChatState) -> bool:
    """A message that came in while the run stood still begins a new turn instead."""
    planned, failed = state.get("mpr_next"), state.get("mpr_setbacks")
    return bool(
        planned
        and planned["retry"]
        and failed
        and failed[-1]["message"] == state["messages"][-1].id
    )


def _first(state: ChatState, context: ChatContext) -> ChatState:
    begun = begin(context.guard, state, get_runtime())
    turn = begun["mpr_turn"]
    assert turn is not None
    values = {key: value for key, value in state.items() if key in context.own_keys}
    start = Start(
        message=state["messages"][-1].id,
        values=deepcopy(values) if context.attempts > 1 else {},
        namespace=turn["namespace"],
        turn={"id": turn["id"], "task": turn["task"], "since": turn["since"]},
    )
    return cast(ChatState, begun) | ChatState(
        mpr_start=start, mpr_attempt=1, mpr_setbacks=[], mpr_decisions=[]
    )


def _again(state: ChatState, context: ChatContext) -> ChatState:
    """Undo the failed attempt: in the world, in the thread and in the user's own keys."""
    if context.reset is not None and inspect.isawaitable(result := context.reset()):
        run_coroutine(result)
    start, messages = state["mpr_start"], state["messages"]
    kept = [message.id for message in messages].index(start["message"]) + 1
    undone: dict[str, Any] = {
        key: Overwrite(deepcopy(start["values"].get(key)))
        for key in context.own_keys
        if key in state
    }
    undone["messages"] = [RemoveMessage(message.id or "") for message in messages[kept:]]
    before = state | {"messages": messages[:kept]}
    like = {"id": str(uuid4()), **start.get("turn", {}), "namespace": start["namespace"]}
    begun = begin(context.guard, before, get_runtime(), like)
    return cast(ChatState, {**undone, **begun}) | ChatState(mpr_attempt=state["mpr_attempt"] + 1)


def evaluator(state: ChatState, context: ChatContext) -> ChatState:
    """Judge the attempt, record it, and settle what follows."""
    guard, start = context.guard, state["mpr_start"]
    turn = resume(guard, state, get_runtime())
    verdict = judge(turn, state)
    failed = verdict is not None and not verdict.passed
    # A tool may have trimmed the request away, and then there is nothing to go back to.
    retry = (
        failed
        and state["mpr_attempt"] < context.attempts
        and any(message.id == start["message"] for message in state["messages"])
    )
    if retry:
        turn.undo()
        # The host's ids for the run and the thread must name the attempt that the host gets.
        turn.state["id"], turn.state["thread"] = str(uuid4()), None
    update = cast(ChatState, finish(turn, state, verdict))
    if retry:
        del update["mpr_thread"]
    if (run_id := update["mpr_run_id"]) and not failed:
        guard.count(start["namespace"], run_id)
    learns = failed and guard.can_learn(start["namespace"])
    reflects = context.reflect and (learns or retry) and run_id is not None
    update["mpr_next"] = Next(
        reflect=reflects, distil=learns, commit=failed, review=context.review, retry=retry
    )
    update["mpr_verdict"] = verdict and ChatVerdict(passed=verdict.passed, comment=verdict.comment)
    return update


def reflector(state: ChatState, context: ChatContext) -> ChatState:
    lesson = context.guard.reflect(*_record(state))
    return {"mpr_lesson": lesson, "mpr_reflection": lesson["reflection"] if lesson else None}


def distiller(state: ChatState, context: ChatContext) -> ChatState:
    return {"mpr_lesson": context.guard.distil(*_record(state), state["mpr_lesson"])}


def commit(state: ChatState, context: ChatContext) -> ChatState:
    """Pass the edits through the gate, and note what a retry should know."""
    lesson, verdict, last = state["mpr_lesson"], state["mpr_verdict"], state["messages"][-1]
    namespace, run_id = _record(state)
    decisions = context.guard.commit(namespace, run_id, lesson) if run_id else []
    attempt = FailedAttempt(
        answer=str(last.text),
        reason=verdict["comment"] if verdict else "",
        reflection=state["mpr_reflection"] or "",
        rules=[each["text"] for each in decisions if each["verdict"] in KEPT],
        message=last.id,
    )
    return {
        "mpr_decisions": state["mpr_decisions"] + decisions,
        "mpr_setbacks": [*state["mpr_setbacks"], attempt][-LESSONS_KEPT:],
    }


def review(state: ChatState, context: ChatContext) -> ChatState:
    memory = context.guard.memory(state["mpr_start"]["namespace"])
    answered = ask_person(memory, state["mpr_decisions"])
    retired = {each["text"] for each in answered if each["verdict"] == "retired"}
    return {
        "mpr_decisions": state["mpr_decisions"] + answered,
        "mpr_setbacks": [
            each | {"rules": [text for text in each["rules"] if text not in retired]}
            for each in state["mpr_setbacks"]
        ],
    }


def _record(state: ChatState) -> tuple[str, str]:
    return state["mpr_start"]["namespace"], state["mpr_run_id"] or ""
