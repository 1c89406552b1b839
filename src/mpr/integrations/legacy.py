"""Reading what earlier releases left in a host's checkpoints."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from mpr.conversations.model import CallStatus, ToolCall
from mpr.records import Json
from mpr.syntax import syntax_of


def turn_in(stored: Json) -> Any:
    """A paused turn, with the fields that it may lack."""
    if "id" in stored:
        return stored
    key, recalled = stored["key"], list(stored["rules"])
    new = {"id": key, "task": key, "thread": None, "since": time.time(), "recalled": recalled}
    kept = ("key", "namespace", "actor", "events", "own", "shown", "seen", "asked")
    return new | {"reminded": [], "stop": None} | {name: stored[name] for name in kept}


def trimmed_calls(state: Mapping[str, Any]) -> Iterator[ToolCall]:
    """The first release kept a thread's calls as text, and their results until the turn ended."""
    exchanges: list[Json] = [] if state.get("mpr_thread") else state.get("mpr_exchanges") or []
    present = {message.id for message in state["messages"]} if exchanges else set()
    for each in exchanges:
        if each["batch"] in present and each["id"] in present:
            continue
        action = syntax_of({}).parse(each["action"])
        failed: CallStatus = "refused" if each["rejection"] else "failed"
        yield ToolCall(
            type="call",
            id=each["id"],
            name=action.name,
            args=dict(action.args),
            status=failed if each["result"].get("no_effect") else "ok",
            result=each["result"]["text"] or None,
        )
