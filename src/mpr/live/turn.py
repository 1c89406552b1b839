"""Keeping a turn's events in step with its messages."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast
from uuid import uuid4

from langchain_core.messages import AnyMessage

from mpr.conversations.model import CallStatus, Event, Said, Tool, ToolCall, calls_in
from mpr.live.messages import messages_of, role_of
from mpr.live.reader import SHORT, Reader
from mpr.live.state import Checked, State, Turn
from mpr.records import Json
from mpr.syntax import syntax_of


def begin(state: State, namespace: str, read: Reader) -> Turn:
    """A turn that an error or a pause left unfinished becomes the past of this one."""
    thread, unfinished = state.get("mpr_thread"), state.get("mpr_turn")
    turn = Turn(
        key=uuid4().hex,
        namespace=namespace,
        began=time.time(),
        actor="",
        events=[],
        own=0,
        seen=thread["seen"] if thread else None,
        asked=False,
        shown={},
        recalls=[],
        rules={},
    )
    if unfinished and "events" in unfinished:
        turn = caught_up(state, unfinished, read)
        turn |= {"key": uuid4().hex, "namespace": namespace, "began": time.time()}
        turn |= {"asked": False, "recalls": [], "rules": {}}
        events, earlier = turn["events"], len(unfinished["events"])
    else:
        events, earlier = [*_trimmed_by_first_release(state)], 0
        events += read(_unread(state, turn))
        turn["seen"] = state["messages"][-1].id if state["messages"] else None
    asking = (i for i in reversed(range(len(events))) if events[i].get("by") == "user")
    return turn | {"events": events, "own": max(earlier, next(asking, len(events)))}


def resumed(state: State, read: Reader) -> Turn | None:
    """The turn in the state, if there is one, in today's form."""
    turn: Any = state.get("mpr_turn")
    if not turn or "events" in turn:
        return cast(Turn | None, turn or None)
    recalls = [(0, recall) for _, recall in turn["recalls"]]
    kept: Any = {name: turn[name] for name in ("began", "actor", "rules")} | {"recalls": recalls}
    return cast(Turn, before_calls(state, turn["namespace"], read) | kept)


def before_calls(state: State, namespace: str, read: Reader) -> Turn:
    """For an agent whose turn we did not see begin: as it stood when the model last spoke."""
    messages = state["messages"]
    last = next((i for i in reversed(range(len(messages))) if messages[i].type == "ai"), None)
    return begin({**state, "messages": messages[:last]}, namespace, read) | {"asked": True}


def caught_up(state: State, turn: Turn, read: Reader, tools: Mapping[str, Tool] = {}) -> Turn:
    """The turn with all that has happened since it was last looked at."""
    messages: list[AnyMessage] = state["messages"]
    unread = _unread(state, turn)
    new = read(unread, tools)
    events = turn["events"] if turn["asked"] else _reread(turn["events"], messages, read, tools)
    checked: list[Checked] = state.get("mpr_calls") or []
    shown = dict(turn["shown"])
    ours = next((m.id for m in unread if role_of(m) == "ai"), None) if turn["asked"] else None
    present = {event.get("message") for event in new}
    trimmed = [each for each in checked if each["call"].get("message") not in present]
    events = [*events, *_from_checks(trimmed)]
    places: dict[str | None, int] = {}
    for event in new:
        if event["type"] == "call":
            place = places[event.get("message")] = places.get(event.get("message"), -1) + 1
            if own := _check_of(event, place, checked):
                # A notice in front of a result hides nothing. Any other change may.
                if event["result"] is not None and not event["result"].endswith(
                    own["result"] or ""
                ):
                    shown[str(len(events))] = event["result"]
                event = own
            elif ours is not None and event.get("message") == ours:
                # It never reached the guard, so a person or other middleware wrote its answer.
                event = {**event, "status": "unanswered"}
        events.append(event)
    seen = messages[-1].id if messages else turn["seen"]
    return turn | {"events": events, "shown": shown, "seen": seen}


def as_shown(turn: Turn) -> list[Event]:
    """The events with each result as the model saw it: what was hidden from it stays hidden."""
    events = list(turn["events"])
    for number, result in turn["shown"].items():
        if (event := events[int(number)])["type"] == "call":
            events[int(number)] = {**event, "result": result}
    return events


def own_calls(turn: Turn) -> list[ToolCall]:
    return calls_in(turn["events"][turn["own"] :])


def rounds_with(status: str, turn: Turn) -> int:
    """How many of the model's messages in this turn had a call that met this fate."""
    return len({call.get("message") for call in own_calls(turn) if call["status"] == status})


def own_messages(state: State, turn: Turn) -> list[AnyMessage]:
    """From the request on. If that was summarised away, the messages are made again."""
    messages: list[AnyMessage] = state["messages"]
    events = as_shown(turn)[turn["own"] :]
    first = next((event["message"] for event in events if "message" in event), None)
    start = _find(messages, first)
    return list(messages_of(events)) if start is None else messages[start:]


def _find(messages: Sequence[AnyMessage], id: str | None) -> int | None:
    rows = reversed(range(len(messages))) if id is not None else ()
    return next((row for row in rows if messages[row].id == id), None)


def _unread(state: State, turn: Turn) -> list[AnyMessage]:
    messages: list[AnyMessage] = state["messages"]
    if not (turn["events"] or state.get("mpr_thread") or turn["seen"]):
        return messages
    if (row := _find(messages, turn["seen"])) is not None:
        return messages[row + 1 :]
    thread = state.get("mpr_thread")
    earlier = [event for text in thread["turns"] for event in json.loads(text)] if thread else []
    known = {event.get("message") for event in (*earlier, *turn["events"])} - {None}
    return [message for message in messages if message.id not in known]


def _reread(
    events: list[Event],
    messages: Sequence[AnyMessage],
    read: Reader,
    tools: Mapping[str, Tool],
) -> list[Event]:
    """The input is read before other middleware can trim it, and again after it could redact it.
    A call that the guard checked itself has a time, and stays as it is."""
    recent = messages[-2 * len(events) - 8 :]
    if len(events) <= SHORT:  # More are a whole conversation, with next to nothing to leave out.
        ids = {event.get("message") for event in events}
        recent = [m for m in recent if m.id in ids or role_of(m) == "tool"]
    if (fresh := read(recent, tools)) == events:
        return events
    again = {_key(event): event for event in fresh}

    def newer(old: Event) -> Event:
        new = again.get(_key(old), old)
        lost = "unanswered" in (new.get("status"), old.get("status"))
        return old if lost or "time" in old else new

    return list(map(newer, events))


def _key(event: Event) -> tuple[object, ...]:
    return event["type"], event.get("message") or id(event), event.get("id")


def _check_of(call: ToolCall, place: int, checked: Sequence[Checked]) -> ToolCall | None:
    """The latest, since other middleware may have tried the call again."""
    where = (call.get("message"), call["id"])
    found = [c for c in reversed(checked) if (c["call"].get("message"), c["call"]["id"]) == where]
    return min(found, key=lambda each: each["place"] != place)["call"] if found else None


def _from_checks(checked: Sequence[Checked]) -> Iterator[Event]:
    """The events of a message that was trimmed before we could read it."""
    latest = {(c["call"].get("message", ""), c["place"], c["call"]["id"]): c for c in checked}
    for number, ((message, *_), each) in enumerate(sorted(latest.items(), key=lambda p: p[0][1])):
        if not number and each["said"]:
            yield Said(type="said", by="agent", text=each["said"], message=message)
        yield each["call"]


def _trimmed_by_first_release(state: State) -> Iterator[ToolCall]:
    """Release 0.1 kept a thread's calls as text, and their results only until the turn ended."""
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
