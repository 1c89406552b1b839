"""The nodes that follow a failure: `reflector`, `distiller`, `commit` and `review`."""

from mpr.live.host_facts import Wait
from mpr.nodes.chat.context import ChatContext
from mpr.nodes.chat.state import ChatState, Setback
from mpr.nodes.commit import LESSONS_KEPT
from mpr.nodes.review import ask_person

KEPT = ("admitted", "merged", "revised")


def reflector(state: ChatState, context: ChatContext, wait: Wait) -> ChatState:
    lesson = context.supervisor.reflect(*_record(state))
    return {"mpr_lesson": lesson, "mpr_reflection": lesson["reflection"] if lesson else None}


def distiller(state: ChatState, context: ChatContext, wait: Wait) -> ChatState:
    return {"mpr_lesson": context.supervisor.distil(*_record(state), state["mpr_lesson"])}


def commit(state: ChatState, context: ChatContext, wait: Wait) -> ChatState:
    """Pass the edits through the gate, and note what a retry should know."""
    lesson, verdict, last = state["mpr_lesson"], state["mpr_verdict"], state["messages"][-1]
    namespace, run_id = _record(state)
    decisions = context.supervisor.commit(namespace, run_id, lesson) if run_id else []
    setback = Setback(
        answer=str(last.text),
        reason=verdict["comment"] if verdict else "",
        reflection=state["mpr_reflection"] or "",
        rules=[each["text"] for each in decisions if each["verdict"] in KEPT],
        message=last.id,
    )
    return {
        "mpr_decisions": state["mpr_decisions"] + decisions,
        "mpr_setbacks": [*state["mpr_setbacks"], setback][-LESSONS_KEPT:],
    }


def review(state: ChatState, context: ChatContext, wait: Wait) -> ChatState:
    memory = context.supervisor.tenants.memory(state["mpr_start"]["namespace"])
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
