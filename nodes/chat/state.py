"""The chat graph's state and context. Our keys begin with `mpr_`, since a user's own may stand
beside them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, NotRequired, cast, get_args, get_type_hints

from langchain.agents.middleware.types import OmitFromInput, OmitFromSchema, PrivateStateAttr
from langchain_core.messages import AnyMessage, SystemMessage, ToolCall
from langchain_core.tools import BaseTool
from langgraph.channels import UntrackedValue
from langgraph.graph.message import add_messages
from langgraph.prebuilt import ToolNode
from pydantic import Field
from typing_extensions import TypedDict, is_typeddict

from mpr.errors import InputError
from mpr.guard.guard import Guard
from mpr.integrations.state import Checked, GuardState
from mpr.models.wrapped import ChatModel
from mpr.records import Decision, Json, Lesson

_MESSAGES = "The request, as text or as a list of messages."
_KEYS = json.JSONEncoder(sort_keys=True, default=str)


@dataclass(frozen=True)
class ChatContext:
    """The live objects that the nodes work with. None of them is in the state."""

    model: ChatModel
    """With the tools bound."""
    model_name: str
    system: SystemMessage | None
    tools: ToolNode
    parsers: Mapping[str, Callable[[Json], object]]
    """By the name of each tool that stands for the `response_format`."""
    guard: Guard
    reset: Callable[[], object] | None
    attempts: int
    """1 unless an attempt is harmless to repeat."""
    max_steps: int
    reflect: bool
    review: bool
    name: str | None
    own_keys: tuple[str, ...]
    """Those of the user's state that a retry puts back."""

    def tool(self, name: str) -> BaseTool | None:
        return self.tools.tools_by_name.get(name)


class Clearance(Checked):
    """What the `guard` node made of a call."""

    approved: NotRequired[list[str]]
    """The rules that asked, and that a person answered with yes."""
    edited: NotRequired[Json | None]
    """The arguments to send instead, from that person."""


class ToolInput(TypedDict):
    """The input of `tools`, which runs once for each call."""

    call: ToolCall
    mpr_profile: str | None


class ChatVerdict(TypedDict):
    passed: bool
    comment: str


class Next(TypedDict):
    """What follows from the verdict."""

    reflect: bool
    distil: bool
    commit: bool
    review: bool
    retry: bool


class Start(TypedDict):
    """Where each attempt of this turn begins."""

    message: str | None
    """The id of the last message that came before it."""
    values: Json
    """The user's own keys, if the turn may be tried again."""
    namespace: str
    turn: NotRequired[Json]
    """What its attempts share: the id that the host gets, and their thread."""


class FailedAttempt(TypedDict):
    """A failed attempt, as the next one is told of it."""

    answer: str
    reason: str
    reflection: str
    rules: list[str]
    message: str | None
    """The id of its last message."""


class ChatState(GuardState, total=False):
    messages: Annotated[list[AnyMessage], add_messages]
    structured_response: Annotated[Any, OmitFromInput]

    # What a person reads.
    mpr_attempt: Annotated[int, PrivateStateAttr]
    mpr_recalled: Annotated[list[str], PrivateStateAttr]
    mpr_verdict: Annotated[ChatVerdict | None, PrivateStateAttr]
    mpr_reflection: Annotated[str | None, PrivateStateAttr]
    mpr_decisions: Annotated[list[Decision], PrivateStateAttr]

    # The step in hand.
    mpr_steps: Annotated[int, PrivateStateAttr]
    mpr_clearances: Annotated[dict[str, Clearance], PrivateStateAttr]
    """What the guard made of each waiting call, by its `key_of`."""
    mpr_fresh: Annotated[list[str], PrivateStateAttr, UntrackedValue]
    """The calls that were checked since the run last stood still. No checkpoint holds it."""
    mpr_returned: Annotated[bool, PrivateStateAttr]
    """A tool's result is the answer."""

    # The turn so far.
    mpr_profile: Annotated[str | None, PrivateStateAttr]
    mpr_start: Annotated[Start, PrivateStateAttr]
    mpr_next: Annotated[Next | None, PrivateStateAttr]
    mpr_lesson: Annotated[Lesson | None, PrivateStateAttr]
    mpr_setbacks: Annotated[list[FailedAttempt], PrivateStateAttr]


READABLE = ("mpr_attempt", "mpr_recalled", "mpr_verdict", "mpr_reflection", "mpr_decisions")


def key_of(call: ToolCall) -> str:
    """It changes with any edit of the call, and with nothing that a checkpointer does."""
    return _KEYS.encode([call["id"], call["name"], call["args"]])


class Schemas(NamedTuple):
    state: type[Any]
    input: type[Any]
    output: type[Any]
    shown: list[str]


def schemas_with(own: type[Any] | None, structured: bool) -> Schemas:
    """With the keys of a user's `state_schema`."""
    keys = get_type_hints(ChatState, include_extras=True) | own_keys(own)
    if not structured:
        del keys["structured_response"]
    inputs = {name: hint for name, hint in keys.items() if not _omitted(hint, "input")}
    outputs = {name: hint for name, hint in keys.items() if not _omitted(hint, "output")}
    inputs["messages"] = Annotated[list[AnyMessage | Json] | str, Field(description=_MESSAGES)]
    return Schemas(
        _typed("ChatState", keys),
        _typed("ChatInput", inputs),
        _typed("ChatOutput", outputs),
        [*dict.fromkeys([*outputs, *own_keys(own), *READABLE])],
    )


def own_keys(schema: type[Any] | None) -> dict[str, Any]:
    if schema is None:
        return {}
    if not is_typeddict(schema):
        raise InputError("`state_schema` must be a TypedDict, such as a subclass of AgentState.")
    hints = get_type_hints(schema, include_extras=True)
    if taken := [name for name in hints if name.startswith("mpr_") and name != "mpr_run_id"]:
        raise InputError(f"State keys that begin with mpr_ are taken. Rename `{taken[0]}`.")
    ours = ("jump_to", "structured_response", "mpr_run_id")
    return {name: hint for name, hint in hints.items() if name not in ours}


def _omitted(hint: Any, side: str) -> bool:
    if isinstance(hint, OmitFromSchema):
        return bool(getattr(hint, side))
    return any(_omitted(part, side) for part in get_args(hint))


def _typed(name: str, keys: dict[str, Any]) -> type[Any]:
    return cast(type[Any], cast(Any, TypedDict)(name, keys, total=False))
