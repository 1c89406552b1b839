"""Reading messages as events, without reading a long conversation anew on each of its turns."""

import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cachetools import LRUCache
from langchain_core.messages import AnyMessage

from mpr.conversations.model import Event, FailureTest, Tool, calls_in
from mpr.forks import renew_after_fork
from mpr.live.messages import events_in
from mpr.records import Json

READINGS_KEPT = 256
SHORT = 16
"""So few messages are simply read."""


class _Reading(NamedTuple):
    fields: list[Json]
    """Of each message, as they were when it was read."""
    tools: Mapping[str, Tool]
    plain: list[Event]
    fitted: list[Event]
    """With each call's arguments as its tool takes them. A turn asks for both lists and compares
    them, which is quick since they share what is equal."""


class Reader:
    """A host with no checkpointer sends the whole conversation each time. What was read before is
    reused only while its messages are unchanged, so the result is that of reading them all."""

    def __init__(self, failed: FailureTest) -> None:
        self._failed = failed
        self._readings: LRUCache[str | None, _Reading] = LRUCache(READINGS_KEPT)
        self._lock = threading.Lock()
        renew_after_fork(self)

    def __call__(
        self, messages: Sequence[AnyMessage], tools: Mapping[str, Tool] = {}
    ) -> list[Event]:
        """The events may be shared, so do not change one."""
        if len(messages) <= SHORT:
            return events_in(messages, self._failed, tools)
        key, fields = messages[0].id, list(map(vars, messages))
        with self._lock:
            old = self._readings.get(key)
        if old is None or (tools and tools != old.tools) or old.fields != fields[: len(old.fields)]:
            old = _Reading([], tools, [], [])
        rest = messages[len(old.fields) :]
        if not all(message.id for message in rest):
            return events_in(messages, self._failed, tools)
        reading = self._extended(old, rest) if rest else old
        # A later message may answer a call that is still open.
        if all(call["result"] is not None for call in calls_in(reading.plain[len(old.plain) :])):
            with self._lock:
                self._readings[key] = reading
        return list(reading.fitted if tools else reading.plain)

    def _extended(self, old: _Reading, messages: Sequence[AnyMessage]) -> _Reading:
        plain = fitted = events_in(messages, self._failed)
        if old.tools:
            both = zip(plain, events_in(messages, self._failed, old.tools), strict=True)
            fitted = [a if a == b else b for a, b in both]
        fields = [dict(vars(message)) for message in messages]
        return _Reading(old.fields + fields, old.tools, old.plain + plain, old.fitted + fitted)

    def forget(self) -> None:
        with self._lock:
            self._readings.clear()

    def after_fork(self) -> None:
        """Another thread may have been half-way through a change."""
        self._lock, self._readings = threading.Lock(), LRUCache(READINGS_KEPT)
