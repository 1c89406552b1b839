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
    events: list[Event]


class Reader:
    """A host with no checkpointer sends the whole conversation each time. What was read before is
    reused only while its messages are unchanged, so the result is that of reading them all."""

    def __init__(self, failed: FailureTest) -> None:
        self._failed = failed
        self._readings: LRUCache[tuple[str | None, bool], _Reading] = LRUCache(READINGS_KEPT)
        self._lock = threading.Lock()
        renew_after_fork(self)

    def __call__(
        self, messages: Sequence[AnyMessage], tools: Mapping[str, Tool] = {}
    ) -> list[Event]:
        """The events may be shared, so do not change one."""
        if len(messages) <= SHORT:
            return events_in(messages, self._failed, tools)
        key, fields = (messages[0].id, bool(tools)), list(map(vars, messages))
        with self._lock:
            old = self._readings.get(key)
        if old is None or old.tools != tools or old.fields != fields[: len(old.fields)]:
            old = _Reading([], tools, [])
        rest = messages[len(old.fields) :]
        if not all(message.id for message in rest):
            return events_in(messages, self._failed, tools)
        new = events_in(rest, self._failed, tools)
        # A later message may answer a call that is still open.
        if all(call["result"] is not None for call in calls_in(new)):
            copies = [dict(vars(message)) for message in rest]
            with self._lock:
                self._readings[key] = _Reading(old.fields + copies, tools, old.events + new)
        return old.events + new

    def forget(self) -> None:
        with self._lock:
            self._readings.clear()

    def after_fork(self) -> None:
        """Another thread may have been half-way through a change."""
        self._lock, self._readings = threading.Lock(), LRUCache(READINGS_KEPT)
