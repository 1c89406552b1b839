"""Filling a prompt with as many cases as fit, and asking a model many such prompts."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple, TypeVar

from mpr.errors import ContextOverflow, ModelError
from mpr.memory.learning.calls.transcripts import cut
from mpr.models.chat import Chat, Prompts, ask
from mpr.records import Call, Json, Message, Role, Usage, add_usage
from mpr.rule import digest

ROOMS = (80_000, 24_000, 9_000, 4_000)
"""A prompt's characters. The later ones are for a model whose context the first overflows."""

T = TypeVar("T")
R = TypeVar("R")
Case = tuple[str, str]
"""A conversation's id, and the text about it."""
Progress = Callable[[str, int, int], None]
"""Is told what is being done, how many of its parts are finished, and how many there are."""

render = Prompts(__file__)


class Prompt(NamedTuple):
    messages: list[Message]
    shown: list[str]
    """The conversations in it, in order."""


def fill(name: str, cases: Iterable[Case], room: int, policy: str, **values: Any) -> Prompt:
    """From the templates `NAME` and `NAME_input`, with the first cases that fit."""
    # A long policy is given whole, in room of its own, unless the context has overflowed.
    values["policy"] = cut(policy, len(policy) if room == ROOMS[0] else room // 3)
    system = render(name, **values)
    left = max(room - len(system) - len(render(f"{name}_input", cases=[], **values)), room // 2)
    shown: list[Case] = []
    for case in cases:
        if (left := left - len(case[1])) < 0 and shown:
            break
        shown.append(case)
    user = render(f"{name}_input", cases=[text for _, text in shown], **values)
    messages = [Message(role="system", content=system), Message(role="user", content=user)]
    return Prompt(messages, [id for id, _ in shown])


def within_context(attempt: Callable[[int], T]) -> T:
    """Give the prompt less and less room, until it fits."""
    for room in ROOMS:
        try:
            return attempt(room)
        except ContextOverflow:
            continue
    raise ModelError("The model's context is too short to learn in. Make it longer.", final=True)


class Asker:
    """Asks side by side, and never asks one prompt twice.

    `earlier` are the calls that `keep` was given before a run was resumed.
    """

    def __init__(
        self,
        chats: Mapping[Role, Chat],
        workers: int = 8,
        progress: Progress = lambda what, done, total: None,
        earlier: Iterable[Json] = (),
        keep: Callable[[Json], None] = lambda call: None,
    ) -> None:
        self.chats, self.workers, self.progress, self._keep = chats, workers, progress, keep
        self._calls = {call["key"]: call for call in earlier}
        self._lock = threading.Lock()

    @property
    def usage(self) -> Usage:
        return add_usage(*(call["usage"] for call in self._calls.values()))

    def each(
        self,
        what: str,
        role: Role,
        items: Sequence[T],
        prompt_for: Callable[[T, int], Prompt],
        read: Callable[[T, str, list[str]], R],
    ) -> list[R]:
        """What `read` makes of each item, its reply and the conversations that were shown.

        If one call fails, the others finish first, so that their replies are kept. Only the waiting
        is shared: `prompt_for` and `read` run one at a time.
        """
        finished: list[T] = []

        def attempt(item: T, room: int) -> R:
            with self._lock:
                messages, shown = prompt_for(item, room)
            key = digest([role, messages])
            call: Call | None = None
            if key not in self._calls:
                call = ask(self.chats[role], role, messages, [])
            with self._lock:
                if call is not None:
                    self._calls[key] = {"type": "call", "key": key, **call}
                    self._keep(self._calls[key])
                finished.append(item)
                self.progress(what, len(finished), len(items))
                return read(item, self._calls[key]["reply"], shown)

        if not items:
            return []
        self.progress(what, 0, len(items))
        with ThreadPool(min(self.workers, len(items))) as pool:
            return pool.map(lambda item: within_context(lambda room: attempt(item, room)), items, 1)
