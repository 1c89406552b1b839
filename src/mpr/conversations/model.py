"""A conversation: messages, and tool calls with their results. It is plain JSON, and it knows no
framework. Live turns, the chat graph and imported logs all produce it."""

from collections.abc import Callable
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from mpr.records import Json, Rejection

REPLY = "(reply)"
"""The action of a rule on the agent's answer. A held answer is a call with this name and `text`."""
UNKNOWN_TOOL = "(unknown)"
"""The name of a call of which only the result is left."""

Speaker = Literal["system", "user", "agent"]
CallStatus = Literal["ok", "failed", "refused", "challenged", "postponed", "unanswered"]
"""Only `ok` and `failed` calls reached their tool. `unanswered`: no tool's result is known."""
RAN = ("ok", "failed")

FailureTest = Callable[[str, str], bool]
"""From a tool's name and its result's text: whether the call failed."""


class Said(TypedDict):
    type: Literal["said"]
    by: Speaker
    text: str
    message: NotRequired[str]
    """The id of the message that held it."""
    cut: NotRequired[bool]
    """Some of it could not be read, or was not kept."""
    shadow: NotRequired[list[str]]
    """For a reply: the rules that only advise, and would have held it."""


class ToolCall(TypedDict):
    type: Literal["call"]
    id: str
    name: str
    args: Json
    """As the tool receives them, where that is known."""
    status: CallStatus
    result: str | None
    """What the tool returned: its text, or JSON for any other value. None: it is not known."""
    cut: NotRequired[bool]
    """Some of `result` could not be read, or was not kept, so rules cannot rely on it."""
    cut_args: NotRequired[list[str]]
    """The same, for these arguments. `*` stands for all of them."""
    message: NotRequired[str]
    """The id of the message that made the call. Calls that share one were made side by side."""
    time: NotRequired[str]
    """When it was checked, in ISO 8601."""
    context: NotRequired[Json]
    """The host's own facts, as they were then."""
    rejection: NotRequired[Rejection]
    """Why it was refused or challenged."""
    shadow: NotRequired[list[str]]
    """The rules that only advise, and would have held it."""
    running: NotRequired[list[str]]
    """The earlier calls that had not ended when it was checked. Each may yet work or fail."""
    parent: NotRequired[str]
    """The call whose tool started the sub-agent that made this one."""


Event = Said | ToolCall


class Tool(TypedDict):
    description: str
    parameters: Json
    """A JSON schema of the arguments, as rules see them."""
    returns: NotRequired[Json]
    """A JSON schema of its result."""
    example: NotRequired[Any]
    """A result that it might give."""


class Conversation(TypedDict):
    id: str
    events: list[Event]
    task: NotRequired[str]
    """Tries at one task share it. Left out, the conversation is a task of its own."""
    tools: NotRequired[dict[str, Tool]]
    time: NotRequired[str]
    """In ISO 8601: `now` for the calls that have no time of their own."""
    actor: NotRequired[str]
    passed: NotRequired[bool]
    """Left out until someone has judged it."""
    comment: NotRequired[str]
    judged_from: NotRequired[int]
    """The verdict is about the events from this one on. Those before it are earlier turns."""
    partial: NotRequired[bool]
    """Some earlier turns have expired, so a rule would not see here what it saw at the time."""
    judged_by: NotRequired[Literal["person", "evaluator", "model"]]
    """Left out for a verdict that came with a log."""
    blamed: NotRequired[str]
    """The id of the call that the verdict blames."""
    thread: NotRequired[str]
    """The host's id for the thread. Only a digest of it is stored."""
    recalled: NotRequired[list[str]]
    """The rules that were in the prompt."""
    held_out: NotRequired[bool]
    """It went without advice and challenges, for comparison."""
    stop: NotRequired[str]
    """Why it broke off, if it did."""


def holders(call: ToolCall) -> list[str]:
    """The rules that held a call or a reply. A log may not name them."""
    if (rejection := call.get("rejection")) is None:
        return []
    return rejection.get("rules") or ([rejection["rule"]] if rejection["rule"] else [])


def calls_in(events: list[Event]) -> list[ToolCall]:
    return [event for event in events if event["type"] == "call"]


def request_of(conversation: Conversation) -> str:
    """The user's first message."""
    said = (e["text"] for e in conversation["events"] if e["type"] == "said" and e["by"] == "user")
    return next(said, "")


def searched(event: Event) -> str:
    """What a search reads of it. A system message is in every conversation, and would match all."""
    if event["type"] == "said":
        return "" if event["by"] == "system" else event["text"]
    return f"{event['name']} {event['args']} {event['result'] or ''}"
