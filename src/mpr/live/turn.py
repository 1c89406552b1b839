"""What the middleware keeps in the agent's state: one turn, and the thread's tool calls."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware.types import AgentState, OmitFromInput, PrivateStateAttr
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolCall, ToolMessage
from typing_extensions import TypedDict

from mpr.memory.rules.facts import Situation
from mpr.records import Recall, Rejection, Seen, Shown
from mpr.syntax import tool_action

NOTE = "mpr"
"""The key, in a tool message's `response_metadata`, of what the check made of its call."""
MESSAGES_SHOWN = 4


class Exchange(TypedDict):
    """A tool call and its answer."""

    id: str
    batch: str
    """The model's message that made the call."""
    thought: str
    action: str
    result: Seen
    rejection: Rejection | None


class Turn(TypedDict):
    """One run of the agent, from a request to its reply."""

    namespace: str
    start: Seen
    first_message: str | None
    began: float
    before: int
    """How many of the thread's exchanges belong to earlier turns."""
    actor: str
    tools: dict[str, list[str]]
    recalls: list[tuple[int, Recall]]
    """Each with the number of this turn's exchanges that came before it."""
    rules: dict[str, Shown]


class RuleState(AgentState[Any]):
    mpr_run_id: NotRequired[Annotated[str | None, OmitFromInput]]
    mpr_turn: NotRequired[Annotated[Turn | None, PrivateStateAttr]]
    mpr_exchanges: NotRequired[Annotated[list[Exchange], PrivateStateAttr]]


State = Mapping[str, Any]


def begin(state: State, namespace: str) -> Turn:
    said = [m for m in state["messages"] if isinstance(m, HumanMessage | AIMessage) and m.text]
    request = next((m for m in reversed(said) if isinstance(m, HumanMessage)), None)
    # The newest first, since prompts cut a long start at its end.
    lines = [f"{m.type}: {m.text}" for m in reversed(said[-MESSAGES_SHOWN:])]
    past = exchanges_of(state)
    return Turn(
        namespace=namespace,
        start=Seen(
            text="\nBefore that, ".join(lines),
            task=str(request.text) if request else "",
            earlier=[each["action"] for each in past if not each["result"].get("no_effect")],
        ),
        first_message=request.id if request else None,
        began=time.time(),
        before=len(past),
        actor="",
        tools={},
        recalls=[],
        rules={},
    )


def exchanges_of(state: State) -> list[Exchange]:
    """The thread's calls. They outlive their messages, which a host may trim or summarise."""
    kept: list[Exchange] = state.get("mpr_exchanges", [])
    known = {each["id"] for each in kept}
    return kept + [each for each in _in_messages(state["messages"]) if each["id"] not in known]


def settled(state: State) -> list[Exchange]:
    """The thread's calls for later turns, which need no more than what was done."""
    return [
        {**each, "thought": "", "result": {**each["result"], "text": ""}}
        for each in exchanges_of(state)
    ]


def own_exchanges(state: State, turn: Turn) -> list[Exchange]:
    return exchanges_of(state)[turn["before"] :]


def own_messages(state: State, turn: Turn) -> list[AnyMessage]:
    messages: list[AnyMessage] = state["messages"]
    first = next((i for i, m in enumerate(messages) if m.id == turn["first_message"]), 0)
    return messages[first:]


def situation_of(turn: Turn, exchanges: Sequence[Exchange]) -> Situation:
    situation = Situation.at_start(turn["start"])
    for each in exchanges:
        if each["rejection"] is None:
            situation = situation.after(each["action"], each["result"])
    return situation


def pending_calls(messages: Sequence[AnyMessage]) -> list[ToolCall]:
    """The calls that are about to run side by side."""
    answered = set()
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
        elif isinstance(message, AIMessage):
            return [call for call in message.tool_calls if call["id"] not in answered]
    return []


def _in_messages(messages: Sequence[AnyMessage]) -> Iterator[Exchange]:
    asking = AIMessage("")
    for message in messages:
        if isinstance(message, AIMessage):
            asking = message
        if not isinstance(message, ToolMessage):
            continue
        note = message.response_metadata.get(NOTE, {})
        # An answer that other middleware wrote, or that a client sent back, has no note.
        calls = (call for call in asking.tool_calls if call["id"] == message.tool_call_id)
        action = note.get("action") or next((tool_action(c["name"], c["args"]) for c in calls), "")
        if action and not note.get("postponed"):
            yield Exchange(
                id=str(message.id),
                batch=str(asking.id),
                thought=str(asking.text),
                action=action,
                result=Seen(text=str(message.text), no_effect=message.status == "error"),
                rejection=note.get("rejection"),
            )
