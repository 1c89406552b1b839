"""The guard as one function, for an agent loop of your own."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from langchain_core.tools import BaseTool

from mpr.conversations.model import FailureTest, ToolCall, begins_with_error
from mpr.conversations.readers.messages import events_of
from mpr.conversations.schemas import parameters_of
from mpr.conversations.values import Uncheckable, parse, plain
from mpr.errors import InputError
from mpr.live.arguments import received, tools_of
from mpr.live.checks import held, refused, time_of
from mpr.live.options import Options
from mpr.live.reporting import report_held
from mpr.live.tenants import Tenants
from mpr.memory.rules.past import Entry
from mpr.memory.rules.scene import Scene
from mpr.memory.store.memory import RuleMemory
from mpr.records import Json


@dataclass(frozen=True)
class Refusal:
    power: Literal["forbid", "challenge", "ask"]
    """`ask`: run the call only if a person agrees."""
    text: str
    """Give this to the model as the call's result."""
    rule: str | None
    facts: Json
    """The values that the rule read."""


def check_call(
    name: str,
    args: Json | str,
    messages: Iterable[Any],
    memory: RuleMemory | str | Path,
    *,
    tools: Iterable[BaseTool | Json] = (),
    context: Mapping[str, Any] | None = None,
    now: datetime | None = None,
    challenge: bool = False,
    failed: FailureTest = begins_with_error,
) -> Refusal | None:
    """None if the call may run. It records nothing, and raises if the rules cannot be read.

    `args` is a dict, or its JSON. `messages` is the conversation so far, in OpenAI's, Anthropic's
    or LangChain's form. With `tools`, arguments are checked as those will receive them.
    """
    if isinstance(messages, str | Mapping) or not isinstance(name, str):
        raise InputError("Call it as check_call(tool_name, arguments, list_of_messages, memory).")
    tenants, tools = _tenants(memory, challenge), list(tools)
    namespace, described = tenants.named(None), tools_of(tools)
    rulebook = tenants.rules(namespace, fresh=True)[1]
    rulebook.warn_of_misfits(described)
    parameters = {each: parameters_of(described[each]["parameters"]) for each in described}
    past = [Entry(event) for event in events_of(messages, failed, parameters)]
    call = ToolCall(type="call", id="", name=name, args={}, status="unanswered", result=None)
    call["time"] = time_of(now or datetime.now())
    if context is not None:
        call["context"] = plain(context)
    own = next((each for each in tools if isinstance(each, BaseTool) and each.name == name), None)
    schema = described[name]["parameters"] if name in described else None
    try:
        call["args"] = received(own or schema, _as_object(args))
    except Uncheckable as error:
        return _refusal("forbid", refused(call, str(error)), namespace)
    hold = rulebook.guard.hold(Scene(call, lambda: past))
    return _refusal(hold.power, held(call, hold), namespace) if hold else None


def _refusal(
    power: Literal["forbid", "challenge", "ask"], call: ToolCall, namespace: str
) -> Refusal:
    report_held(call, namespace)
    rejection = call["rejection"]
    return Refusal(power, call["result"] or "", rejection["rule"], rejection["facts"])


def _as_object(args: Json | str) -> Json:
    try:
        value = parse(args or "{}") if isinstance(args, str) else args
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise Uncheckable("The arguments are not one JSON object.")
    return value


@lru_cache(maxsize=32)
def _tenants(memory: RuleMemory | str | Path, challenge: bool) -> Tenants:
    return Tenants(memory, Options(challenge=challenge))
