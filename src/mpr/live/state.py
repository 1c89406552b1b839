"""What a guarded agent keeps in its state. It is plain JSON, so any checkpoint can be resumed."""

from collections.abc import Mapping
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware.types import OmitFromInput, PrivateStateAttr
from typing_extensions import TypedDict

from mpr.conversations.model import Event, Tool, ToolCall
from mpr.records import Json, Recall, Shown


class Turn(TypedDict):
    """One run of the agent, from a request to its reply."""

    key: str
    namespace: str
    began: float
    actor: str
    events: list[Event]
    """All that the thread does not hold yet."""
    own: int
    """Where this turn's request is among them. Any before it came in with the input."""
    seen: str | None
    """The id of the last message that is among the events."""
    asked: bool
    """Whether the model has been called."""
    shown: dict[str, str]
    """By an event's number: a result as the model saw it, where other middleware rewrote it."""
    recalls: list[tuple[int, Recall]]
    """Each with the number of events that came before it."""
    rules: dict[str, Shown]


class Thread(TypedDict):
    """The finished turns. They outlive their messages, which a host may trim or summarise."""

    key: str
    """New with each turn."""
    turns: list[str]
    """Each turn's events as JSON text, which a checkpointer copies without looking inside."""
    chars: int
    """The length of the results that they hold."""
    seen: str | None
    system: str
    tools: str
    """Digests of the latest system prompt and tools, which are recorded only when they change."""
    previous: str | None
    """The run id of the last turn that was recorded."""
    gap: bool
    """A turn since then could not be recorded."""
    fingerprint: str


class Checked(TypedDict):
    """A call as the guard saw it. Its status stays `unanswered` if it may run, until it has."""

    call: ToolCall
    place: int
    """Among the calls of its message."""
    said: str
    """That message's text."""
    edited: NotRequired[Json]
    """The arguments to send instead, from a reviewer."""
    approved: NotRequired[list[str]]
    """The rules that asked, and that a person answered with yes."""


def _latest(old: str | None, new: str | None) -> str | None:
    """Sub-agents that run side by side all hand their run id back at once."""
    return new


def _gathered(old: list[Checked], new: list[Checked]) -> list[Checked]:
    """Writing none clears them."""
    return [*old, *new] if new else []


class GuardState(TypedDict, total=False):
    mpr_run_id: Annotated[str | None, OmitFromInput, _latest]
    mpr_turn: Annotated[Turn | None, PrivateStateAttr]
    mpr_thread: Annotated[Thread | None, PrivateStateAttr]
    mpr_tools: Annotated[dict[str, Tool], PrivateStateAttr]
    mpr_calls: Annotated[list[Checked], PrivateStateAttr, _gathered]
    """The calls that were answered since the model last spoke."""
    mpr_exchanges: Annotated[list[Json], PrivateStateAttr]
    """Only in threads that release 0.1 checkpointed."""


State = Mapping[str, Any]
