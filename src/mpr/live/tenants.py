"""Which namespace a request belongs to, and that namespace's memory."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from mpr.errors import InputError, MprError, StorageError
from mpr.forks import renew_after_fork
from mpr.live.offload import start
from mpr.live.options import Options
from mpr.live.rulebook import Rulebook
from mpr.memory.store.follower import MAX_STALE
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.snapshot import Snapshot
from mpr.rule import Evidence

T = TypeVar("T")
MEMORIES_KEPT = 256
PROBE_SECONDS = 0.25
PROMPT_SECONDS = 1.0
"""A prompt may use a server's rules of this age, which saves a request at each model call."""


class Tenants:
    def __init__(self, memory: RuleMemory | str | Path, options: Options) -> None:
        namespace, embeddings = options.namespace, options.embeddings
        self._challenge = options.challenge
        self._books: WeakKeyDictionary[RuleMemory, tuple[str, Rulebook]] = WeakKeyDictionary()
        self.after_fork()
        renew_after_fork(self)
        self._given = memory if isinstance(memory, RuleMemory) else None
        if self._given and (namespace is not None or embeddings is not None):
            raise InputError(
                "A RuleMemory has its own namespace and embeddings. Leave those out, or give the "
                "memory as a folder or a URL."
            )
        if self._given and options.max_stale is not None:
            raise InputError("A RuleMemory has its own `max_stale`. Give it that, and not this.")
        usual = self._given.namespace if self._given else "default"
        self._namespace = usual if namespace is None else namespace
        self.location = memory.location if isinstance(memory, RuleMemory) else memory
        self._remote = "://" in str(self.location)
        self._new_memory = partial(
            RuleMemory,
            self.location,
            embeddings=embeddings,
            max_stale=MAX_STALE if options.max_stale is None else options.max_stale,
            spool=options.conversations,
        )
        # An evicted memory ends its threads and closes its sockets when its last request does.
        self.memory = lru_cache(maxsize=MEMORIES_KEPT)(self._open)
        # Opening reads nothing yet, but it refuses a bad location now and not in a request.
        self.memory(usual if callable(self._namespace) else self.named(None))

    def after_fork(self) -> None:
        self._overtaken: dict[RuleMemory, Future[Any]] = {}

    def rules(self, namespace: str, fresh: bool | None) -> tuple[Snapshot, Rulebook]:
        """`fresh` is True before a tool call, False for a prompt, and None to read nothing."""
        memory = self.memory(namespace)
        within = PROMPT_SECONDS if self._remote and not fresh else 0
        snapshot = memory.last() if fresh is None else memory.current(within)
        if snapshot is None:
            raise StorageError(f"The memory {self.location} has not been read.")
        version, rulebook = self._books.get(memory, (None, None))
        if rulebook is None or version != snapshot.rules_version:
            rulebook = Rulebook(snapshot, self._challenge)
            self._books[memory] = snapshot.rules_version, rulebook
        return snapshot, rulebook

    def answers(self, namespace: str) -> bool:
        """Whether the memory can be read now. Learning waits long for one that cannot."""
        memory = self.memory(namespace)
        with suppress(MprError):
            memory.current()
        if not memory.reachable:
            return False
        # It holds the memory's lock, perhaps while it waits on a connection that stays dead.
        overtaken = self._overtaken.get(memory)
        return overtaken is None or bool(wait([overtaken], PROBE_SECONDS).done)

    def unless_down(self, namespace: str, work: Callable[[], T]) -> T | None:
        """None if the memory cannot be reached. Work that an outage overtakes goes on trying in
        its own thread, and the request does not wait for it."""
        if not self.answers(namespace):
            return None
        if not self._remote:
            return work()
        future = start(work, nested=True)
        while not wait([future], PROBE_SECONDS).done:
            if not self.answers(namespace):
                self._overtake(self.memory(namespace), future)
                return None
        return future.result()

    def note(self, namespace: str, evidence: Sequence[tuple[str, Evidence]], spool: Path) -> None:
        self.memory(namespace).note(evidence, spool)

    def of_request(self, context: Any) -> str:
        """A failure here does fail the run: any fallback would be another tenant's rules."""
        if not callable(self._namespace):
            return self._namespace
        try:
            name = self._namespace(context)
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f"The `namespace` function failed on this run's context ({error!r}). "
                "Pass the context that it reads: agent.invoke(..., context=...)."
            ) from error
        return _checked(name)

    def named(self, namespace: str | None) -> str:
        """The namespace of a call made outside any request."""
        if namespace is not None:
            return _checked(namespace)
        if callable(self._namespace):
            raise InputError("Each request chooses its namespace here. Name one with `namespace=`.")
        return _checked(self._namespace)

    def _overtake(self, memory: RuleMemory, work: Future[Any]) -> None:
        self._overtaken[memory] = work
        work.add_done_callback(lambda _: self._overtaken.pop(memory, None))

    def _open(self, namespace: str) -> RuleMemory:
        if self._given is None:
            return self._new_memory(namespace=namespace)
        if namespace != self._given.namespace:
            raise InputError(
                f"This middleware's memory is the namespace {self._given.namespace!r}. To reach "
                "others, give the memory as a folder or a URL."
            )
        return self._given


def _checked(namespace: object) -> str:
    if not isinstance(namespace, str) or not namespace.strip():
        raise InputError(f"A namespace must be a string that is not empty, not {namespace!r}.")
    return namespace
