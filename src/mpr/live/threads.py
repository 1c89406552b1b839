"""A thread's finished turns: kept small in the state, and ready for rules in this process."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from cachetools import LRUCache

from mpr.conversations.model import RAN, Event, Tool, ToolCall
from mpr.conversations.values import dump
from mpr.forks import renew_after_fork
from mpr.live.state import State, Thread, Turn
from mpr.memory.rules.past import KEPT_CHARS, Entry, Past, kept
from mpr.memory.rules.scene import Scene
from mpr.rule import digest

THREADS_KEPT, SCENES_KEPT, ENDINGS_KEPT = 128, 256, 20_000
# What only the record of a turn needs.
_RECORDED = ("context", "rejection")
_CHECKED = ("id", "name", "args", "time", "context")


class _Opening(NamedTuple):
    """The events that came in with a turn's input, before its request."""

    events: list[Event]
    entries: Past
    prints: list[tuple[int, str]]
    texts: list[str]
    chars: int
    """These two are as in a `Thread`."""


_NO_OPENING = _Opening([], Past(), [], [], 0)


class Threads:
    """The caches only save work, so any process can take up any thread."""

    def __init__(self) -> None:
        self.after_fork()
        renew_after_fork(self)

    def after_fork(self) -> None:
        """The caches go too, since another thread may have been half-way through a change."""
        self._lock = threading.Lock()
        self._entries: LRUCache[str, Past] = LRUCache(THREADS_KEPT)
        self._endings: LRUCache[tuple[str, str], str] = LRUCache(ENDINGS_KEPT)
        self._openings: LRUCache[tuple[str, object], _Opening] = LRUCache(THREADS_KEPT)
        self._scenes: LRUCache[tuple[str, str | None], Scene] = LRUCache(SCENES_KEPT)
        self._broken: LRUCache[str, Path] = LRUCache(1024)
        self._tools: tuple[Mapping[str, Tool], str] = {}, digest({})

    def entries(self, thread: Thread | None, turn: Turn) -> Past:
        """The whole conversation, which ends with the turn's events."""
        opening = self._opening(turn).entries
        own = map(Entry, turn["events"][len(opening) :])
        return Past([*opening, *own], self._past(thread)) if thread else Past(own, opening)

    def scene(self, state: State, turn: Turn, call: ToolCall, alone: bool) -> Scene:
        """For a call that is about to run. If no other runs beside it, these are its facts for
        good, so what its check works out is kept for the end of the turn."""
        # A scene waits for the garbage collector, so it must not hold the state's messages.
        scene = Scene(call, partial(self.entries, state.get("mpr_thread"), turn))
        if alone:
            with self._lock:
                self._scenes[turn["key"], call.get("message")] = scene
        return scene

    def scenes(self, state: State, turn: Turn) -> dict[int, Scene]:
        """By an event's number, for each of the turn's own calls that ran."""
        whole = cache(partial(self.entries, state.get("mpr_thread"), turn))
        events, found = turn["events"], {}

        def before(number: int) -> Callable[[], Sequence[Entry]]:
            return lambda: whole()[: number - len(events)]

        for number, call in enumerate(events[turn["own"] :], turn["own"]):
            if call["type"] == "call":
                with self._lock:
                    scene = self._scenes.pop((turn["key"], call.get("message")), None)
                if scene is None or any(scene.call.get(k) != call.get(k) for k in _CHECKED):
                    scene = Scene(call, before(number))
                if call["status"] in RAN:
                    found[number] = scene
        return found

    def _opening(self, turn: Turn) -> _Opening:
        """With no checkpointer that is all the earlier turns, most of which the last turn had."""
        events = turn["events"][: turn["own"]]
        if events and events[-1].get("by") == "system":
            events.pop()  # The next turn has the system prompt in another place.
        if not events:
            return _NO_OPENING
        key = turn["namespace"], events[0].get("message")
        with self._lock:
            old = self._openings.get(key, _NO_OPENING)
        old = old if old.events == events[: len(old.events)] else _NO_OPENING
        if not (new := events[len(old.events) :]):
            return old
        prints = _fingerprints(old.prints[-1][1] if old.prints else "", new, len(old.events))
        opening = _Opening(
            events,
            Past(map(Entry, new), old.entries),
            [*old.prints, *prints],
            [*old.texts, dump(_for_rules(new)).decode()],
            old.chars + _chars(new),
        )
        with self._lock:
            self._openings[key] = opening
        return opening

    def _past(self, thread: Thread) -> Past:
        with self._lock:
            if (entries := self._entries.get(thread["key"])) is None:
                events = (event for text in thread["turns"] for event in json.loads(text))
                entries = self._entries[thread["key"]] = Past(map(Entry, events))
            return entries

    def already_recorded(self, state: State, turn: Turn) -> tuple[str | None, int]:
        """The run that this turn follows, and how many of its events that run's record covers.

        A host with no checkpointer sends the whole conversation each time. We know it by its
        content, or else every turn would record all those before it once more.
        """
        if thread := state.get("mpr_thread"):
            return thread["previous"], 0
        prints = self._opening(turn).prints
        with self._lock:
            for count, fingerprint in reversed(prints):
                if run_id := self._endings.get((turn["namespace"], fingerprint)):
                    return run_id, count
        return None, 0

    def after(self, state: State, turn: Turn, run_id: str | None) -> Thread:
        """The thread with one more turn. `run_id` is None if that could not be recorded."""
        old: Any = state.get("mpr_thread") or {}
        opening = _NO_OPENING if old else self._opening(turn)
        events = _for_rules(turn["events"][len(opening.events) :])
        system = [e["text"] for e in turn["events"] if e["type"] == "said" and e["by"] == "system"]
        fingerprint = opening.prints[-1][1] if opening.prints else old.get("fingerprint", "")
        for _, fingerprint in _fingerprints(fingerprint, events):  # noqa: B007, B020
            pass
        thread = Thread(
            key=uuid4().hex,
            turns=[*old.get("turns", ()), *opening.texts, dump(events).decode()],
            chars=old.get("chars", opening.chars) + _chars(events),
            seen=turn["seen"],
            system=digest(system[-1]) if system else old.get("system", ""),
            tools=self.digest_of(state.get("mpr_tools", {})) if run_id else old.get("tools", ""),
            previous=run_id or old.get("previous"),
            gap=run_id is None,
            fingerprint=fingerprint,
        )
        with self._lock:
            known = self._entries.pop(old["key"], None) if old else None
            if run_id:
                self._endings[turn["namespace"], fingerprint] = run_id
            if thread["chars"] > KEPT_CHARS * 1.25:
                return _compacted(thread)
            if known is not None:
                self._entries[thread["key"]] = Past(map(Entry, events), known)
        return thread

    def digest_of(self, tools: Mapping[str, Tool]) -> str:
        """Most turns have the tools of the turn before."""
        known, found = self._tools
        if tools != known:
            self._tools = tools, (found := digest(tools))
        return found

    def broke_off(self, turn: Turn, record: Path) -> None:
        with self._lock:
            self._broken[turn["key"]] = record

    def broken(self, turn: Turn) -> Path | None:
        """The record of this turn, if it had seemed to end before."""
        with self._lock:
            return self._broken.get(turn["key"])

    def forget(self) -> None:
        with self._lock:
            self._entries.clear()
            self._endings.clear()
            self._openings.clear()
            self._scenes.clear()


def _compacted(thread: Thread) -> Thread:
    """Without the results that rules no longer see."""
    turns = [[Entry(event) for event in json.loads(text)] for text in thread["turns"]]
    entries = [entry for turn in turns for entry in turn]
    visible = kept(entries)
    for entry in entries:
        if entry.event["type"] == "call" and entry not in visible:
            entry.event["result"] = None
    texts = [dump([entry.event for entry in turn]).decode() for turn in turns]
    return thread | {"turns": texts, "chars": _chars([entry.event for entry in entries])}


def _for_rules(events: Sequence[Event]) -> list[Any]:
    return [{k: v for k, v in event.items() if k not in _RECORDED} for event in events]


def _chars(events: Sequence[Event]) -> int:
    return sum(len(event["result"] or "") for event in events if event["type"] == "call")


def _fingerprints(
    before: str, events: Sequence[Event], start: int = 0
) -> Iterator[tuple[int, str]]:
    """For each start of the events: its length, and a hash of it that ignores system prompts."""
    for count, event in enumerate(events, start + 1):
        if event["type"] == "said" and event["by"] == "system":
            continue
        what = event["text"] if event["type"] == "said" else f"{event['id']} {event['result']}"
        data = f"{before} {event.get('by') or event.get('name')} {what}".encode(errors="replace")
        before = hashlib.blake2b(data, digest_size=12).hexdigest()
        yield count, before
