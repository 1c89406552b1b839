"""A turn in a graph's state, kept in step with the graph's messages.

The state is plain JSON, so any process can resume any checkpoint. It outlives the messages, which a
host may trim or summarise.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, NotRequired, cast
from uuid import uuid4

from langchain.agents.middleware.types import OmitFromInput, PrivateStateAttr
from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langchain_core.messages import ToolCall as SentCall
from typing_extensions import TypedDict

from mpr.conversations.model import REPLY, Event, Said, Tool, ToolCall, calls_in
from mpr.conversations.values import dump
from mpr.guard.guard import Guard
from mpr.guard.messages import messages_of
from mpr.guard.turn import Earlier, Turn, TurnState
from mpr.integrations import legacy
from mpr.memory.rules.call_facts import KEPT_CHARS
from mpr.records import Json
from mpr.rule import digest
from mpr.verdicts import Verdict

OPEN_TURNS = 2048


class GraphTurn(TurnState):
    seen: str | None
    """The id of the last message that is among the events."""
    asked: bool
    """Whether the model has been called."""


class Thread(TypedDict):
    """The finished turns."""

    turns: list[str]
    """Each turn's events as JSON text, which a checkpointer copies without looking inside."""
    chars: int
    """The length of the results that they hold."""
    seen: str | None
    system: str
    """A digest of the latest system prompt."""
    previous: str | None
    gap: bool
    """These two are as in `Earlier`."""
    task: NotRequired[str]
    since: NotRequired[float]


class Checked(TypedDict):
    """A call as the guard saw it."""

    call: ToolCall
    place: int
    """Among the calls of the model's message. -1 for a sub-agent's call, or another request's."""
    said: str
    """That message's text."""
    batch: NotRequired[str]
    """That message's id."""
    order: NotRequired[list[int]]
    """When it was checked. A later entry with the same order is the same call, tried again."""
    read: NotRequired[str]
    """What the answering message reads as, where that is not the call's result."""


def _latest(old: str | None, new: str | None) -> str | None:
    """Sub-agents that run side by side all hand their run id back at once."""
    return new


def _gathered(old: list[Checked], new: list[Checked]) -> list[Checked]:
    """Writing none clears them."""
    return [*old, *new] if new else []


class GuardState(TypedDict, total=False):
    mpr_run_id: Annotated[str | None, OmitFromInput, _latest]
    mpr_turn: Annotated[GraphTurn | None, PrivateStateAttr]
    mpr_thread: Annotated[Thread | None, PrivateStateAttr]
    mpr_tools: Annotated[dict[str, Tool], PrivateStateAttr]
    mpr_calls: Annotated[list[Checked], PrivateStateAttr, _gathered]
    """The calls that were answered since the model last spoke."""
    mpr_exchanges: Annotated[list[Json], PrivateStateAttr]
    """Only in threads that the first release checkpointed."""


State = Mapping[str, Any]


@dataclass
class Open:
    """What this process knows of an unfinished turn, and no state may or can hold."""

    held_replies: dict[str, ToolCall] = field(default_factory=dict)
    """Streams show the state, and the user must not see these."""
    batches: dict[str, Any] = field(default_factory=dict)
    """By checkpoint: what the calls that are running side by side share."""


_open: dict[str, Open] = {}


def opened(key: str, new: Open | None = None) -> Open:
    # A turn that is abandoned never closes its entry, so the oldest make room.
    with suppress(RuntimeError):
        if len(_open) > OPEN_TURNS:
            _open.pop(next(iter(_open)), None)
    return _open.setdefault(key, new or Open())


def close(key: str) -> None:
    _open.pop(key, None)


def begin(guard: Guard, state: State, runtime: Any, like: Json | None = None) -> GuardState:
    """A turn that an error or a pause left unfinished becomes the past of this one. A retry is
    `like` its first attempt."""
    thread, unfinished = state.get("mpr_thread"), state.get("mpr_turn")
    tools, messages = state.get("mpr_tools") or {}, state["messages"]
    # The namespace is kept in the state, since a resumed run loses its context.
    namespace = like["namespace"] if like else guard.memories.of_request(runtime.context)
    if unfinished and "events" in unfinished:
        left = _caught_up(guard, state, legacy.turn_in(unfinished), tools)
        events, shown, earlier = left["events"], left["shown"], len(unfinished["events"])
        before: Mapping[str, Any] = left
    else:
        events = [*legacy.trimmed_calls(state), *_news(guard, state, [], thread and thread["seen"])]
        shown, earlier, before = {}, 0, like or thread or {}
    run_id = None if like else _run_id(guard, runtime)
    turn = guard.begin(events, namespace, _thread_id(runtime), run_id, before.get("task"))
    turn |= {"own": max(earlier, turn["own"]), "shown": shown}
    turn["since"] = before.get("since", turn["since"])
    if like:
        turn["id"] = like["id"]
    seen = messages[-1].id if messages else None
    return {"mpr_turn": {**turn, "seen": seen, "asked": False}, "mpr_calls": [], "mpr_run_id": None}


def resume(guard: Guard, state: State, runtime: Any, tools: Mapping[str, Tool] = {}) -> Turn:
    """The state's turn, with all that has happened since it was written."""
    tools = {**(state.get("mpr_tools") or {}), **tools}
    stored = state.get("mpr_turn")
    if stored and "events" in stored:
        now = legacy.turn_in(stored)
    else:
        now = _unseen_beginning(guard, state, runtime, stored)
    now = _caught_up(guard, state, now, tools)
    if now["thread"] is None and "id" not in (stored or {}):
        now["thread"] = _thread_id(runtime)
    held = _open[now["key"]].held_replies if now["key"] in _open else {}
    now["events"] = [held.get(event.get("message", ""), event).copy() for event in now["events"]]
    thread = state.get("mpr_thread")
    earlier = thread and Earlier(lambda: _events_in(thread), thread["previous"], thread["gap"])
    return Turn(guard, now, tools, context=getattr(runtime, "context", None), earlier=earlier)


def stored(turn: Turn) -> GraphTurn:
    """The turn as the state may hold it."""
    now = cast(GraphTurn, turn.state)
    for call in calls_in(now["events"]):
        if call["name"] == REPLY and "cut_args" not in call:
            opened(now["key"]).held_replies[call["id"]] = call
    return now | {"events": [_without_reply(event) for event in now["events"]]}


def judge(turn: Turn, state: State) -> Verdict | None:
    """The evaluator reads from the request on. If that was summarised away, it is made again."""

    def messages() -> list[AnyMessage]:
        events = turn.own_events
        first = next((event["message"] for event in events if "message" in event), None)
        start = _find(state["messages"], first)
        return list(messages_of(events)) if start is None else state["messages"][start:]

    return turn.guard.evaluate(messages)


def finish(turn: Turn, state: State, verdict: Verdict | None) -> GuardState:
    """Record the turn, and add it to its thread."""
    run_id, now = turn.save(verdict=verdict), cast(GraphTurn, turn.state)
    close(now["key"])
    old: Mapping[str, Any] = state.get("mpr_thread") or {}
    events = [_for_rules(_without_reply(event)) for event in now["events"]]
    system = [e["text"] for e in now["events"] if e["type"] == "said" and e["by"] == "system"]
    thread = Thread(
        turns=[*old.get("turns", ()), dump(events).decode()],
        chars=old.get("chars", 0) + _chars(now["events"]),
        seen=now["seen"],
        system=digest(system[-1]) if system else old.get("system", ""),
        previous=run_id or old.get("previous"),
        gap=run_id is None,
        task=now["task"],
        since=now["since"],
    )
    if thread["chars"] > KEPT_CHARS * 1.25:
        thread = _compacted(thread)
    update = GuardState(mpr_run_id=run_id, mpr_turn=None, mpr_thread=thread, mpr_calls=[])
    return update | {"mpr_exchanges": []} if state.get("mpr_exchanges") else update


def pending(messages: Sequence[AnyMessage]) -> tuple[AIMessage, list[SentCall]]:
    """The model's last message, and those of its calls that are about to run side by side."""
    answered = set()
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
        elif isinstance(message, AIMessage):
            return message, [call for call in message.tool_calls if call["id"] not in answered]
    return AIMessage(""), []


def _thread_id(runtime: Any) -> str | None:
    thread = getattr(getattr(runtime, "execution_info", None), "thread_id", None)
    return None if thread is None else str(thread)


def _run_id(guard: Guard, runtime: Any) -> str | None:
    """Agents that run side by side in one graph share its run id, so only the first gets it."""
    run, claim = getattr(getattr(runtime, "execution_info", None), "run_id", None), Open()
    return str(run) if run and opened(f"{guard.store.name} {run}", claim) is claim else None


def _unseen_beginning(guard: Guard, state: State, runtime: Any, old: Json | None) -> GraphTurn:
    """The turn as it stood when the model last spoke. A hand-built graph tells us of nothing but
    its calls, and a thread may have been paused before the guard was added."""
    messages = state["messages"]
    last = next((i for i in reversed(range(len(messages))) if messages[i].type == "ai"), None)
    like = {"id": str(uuid4()), "namespace": old["namespace"]} if old else None
    now = begin(guard, {**state, "messages": messages[:last], "mpr_turn": None}, runtime, like)
    assert now["mpr_turn"] is not None
    return now["mpr_turn"] | {"asked": True}


def _caught_up(guard: Guard, state: State, turn: GraphTurn, tools: Mapping[str, Tool]) -> GraphTurn:
    messages: list[AnyMessage] = state["messages"]
    events = (
        turn["events"] if turn["asked"] else _read_again(guard, turn["events"], messages, tools)
    )
    events, shown = list(events), dict(turn["shown"])
    batches: dict[str, list[Checked]] = {}
    for each in _latest_checks(state.get("mpr_calls") or ()):
        batches.setdefault(each.get("batch", each["call"].get("message", "")), []).append(each)
    checked = [each["call"] for batch in batches.values() for each in batch]
    news = _news(guard, state, [*events, *checked], turn["seen"], tools)
    present = {event.get("message") for event in news}
    for id in [id for id in batches if id not in present]:
        # Its message was trimmed before we could read it.
        if said := batches[id][0]["said"]:
            events.append(Said(type="said", by="agent", text=said, message=id))
        events += [each["call"] for each in batches[id]]
    is_ours = turn["asked"]
    for message, group in groupby(news, key=lambda event: event.get("message")):
        members = list(group)
        calls = calls_in(members)
        events += [event for event in members if event["type"] == "said"]
        if is_ours and (calls or members[0].get("by") == "agent"):
            is_ours = False
        elif message not in batches:
            events += calls
            continue
        for call, seen in _merged(calls, batches.get(message or "", [])):
            if seen is not None:
                shown[str(len(events))] = seen
            events.append(call)
    last = messages[-1].id if messages else turn["seen"]
    return turn | {"events": events, "shown": shown, "seen": last}


def _merged(calls: list[ToolCall], batch: list[Checked]) -> Iterator[tuple[ToolCall, str | None]]:
    """One message's calls as the guard saw them, each with the result that the model was shown, if
    other middleware changed that. Their order is the message's, unless others came in between."""
    places = {each["place"] for each in batch}
    # It never reached the guard, so a person or other middleware wrote any answer that it has.
    unchecked = [
        Checked(call={**call, "status": "unanswered"}, place=place, said="")
        for place, call in enumerate(calls)
        if place not in places
    ]
    entries = [*batch, *unchecked]
    for each in entries if -1 in places else sorted(entries, key=lambda each: each["place"]):
        call, place = each["call"], each["place"]
        seen = calls[place]["result"] if 0 <= place < len(calls) else None
        # A notice in front of a result hides nothing. Any other change may.
        is_whole = seen is None or seen.endswith(each.get("read", call["result"]) or "")
        yield call, None if is_whole else seen


def _latest_checks(checked: Sequence[Checked]) -> list[Checked]:
    """Other middleware may have tried a call again, and several calls may tell of another's."""
    latest = {tuple(each.get("order", [0, each["place"]])): each for each in checked}
    found: dict[object, Checked] = {}
    for order, each in sorted(latest.items()):
        call = each["call"]
        same = (call.get("message"), call["id"])
        if same in found and each["place"] >= 0 and found[same]["place"] >= 0:
            found[order] = each
        elif (
            same not in found or each["place"] > found[same]["place"] or call["result"] is not None
        ):
            found[same] = each
    return list(found.values())


def _news(
    guard: Guard, state: State, known: list[Event], seen: str | None, tools: Mapping[str, Tool] = {}
) -> list[Event]:
    """The events of the messages that have not been read yet."""
    messages: list[AnyMessage] = state["messages"]
    thread = state.get("mpr_thread")
    if (row := _find(messages, seen)) is not None:
        messages = messages[row + 1 :]
    elif known or thread:
        known = [*(_events_in(thread) if thread else ()), *known]
        checks = {each["call"].get("message") for each in state.get("mpr_calls") or ()}
        read = {event.get("message") for event in known} - checks - {None}
        messages = [message for message in messages if message.id not in read]
    ids = {call["id"] for call in calls_in(known)}

    def is_known(event: Event) -> bool:
        """A result whose call was read earlier, or a sub-agent's call that a note repeats."""
        apart = "message" not in event or "parent" in event
        return event["type"] == "call" and apart and event["id"] in ids

    return [event for event in guard.read(messages, tools) if not is_known(event)]


def _read_again(
    guard: Guard, events: list[Event], messages: Sequence[AnyMessage], tools: Mapping[str, Tool]
) -> list[Event]:
    """The input is read before other middleware can trim it, and again after it could redact it.
    A call that the guard checked itself has a time, and stays as it is."""

    def key(event: Event) -> tuple[object, ...]:
        return event["type"], event.get("message") or id(event), event.get("id")

    def newer(old: Event) -> Event:
        new = again.get(key(old), old)
        lost = "unanswered" in (new.get("status"), old.get("status"))
        return old if lost or "time" in old else new

    first = next((event["message"] for event in events if "message" in event), None)
    again = {key(event): event for event in guard.read(messages[_find(messages, first) :], tools)}
    return list(map(newer, events))


def _find(messages: Sequence[AnyMessage], id: str | None) -> int | None:
    rows = reversed(range(len(messages))) if id is not None else ()
    return next((row for row in rows if messages[row].id == id), None)


def _events_in(thread: Thread) -> list[Event]:
    return [event for text in thread["turns"] for event in json.loads(text)]


def _without_reply(event: Event) -> Event:
    if event["type"] == "said" or event["name"] != REPLY or "rejection" not in event:
        return event
    rejection = event["rejection"] | {"reason": "", "facts": {}}
    return event | {"args": {}, "cut_args": ["text"], "result": None, "rejection": rejection}


def _for_rules(event: Event) -> Json:
    """Without what only its record needs."""
    return {name: value for name, value in event.items() if name not in ("context", "rejection")}


def _chars(events: Sequence[Event]) -> int:
    return sum(len(event["result"] or "") for event in events if event["type"] == "call")


def _compacted(thread: Thread) -> Thread:
    """Without the results that rules no longer see."""
    turns: list[list[Event]] = [json.loads(text) for text in thread["turns"]]
    events, room = [event for turn in turns for event in turn], KEPT_CHARS
    for call in reversed(calls_in(events)):
        size = len(call["result"] or "")
        room -= size if size <= KEPT_CHARS else 0
        if room < 0 or size > KEPT_CHARS:
            call["result"] = None
    return thread | {"turns": [dump(turn).decode() for turn in turns], "chars": _chars(events)}
