"""Which namespace a request belongs to, and that namespace's rules."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

from langchain_core.embeddings import Embeddings

from mpr.background import start
from mpr.conversations.model import Tool
from mpr.errors import InputError, MprError, StorageError
from mpr.forks import renew_after_fork
from mpr.guard.reporting import log
from mpr.memory.rules.calls import CallRules
from mpr.memory.store.memory import MAX_STALE, RuleMemory
from mpr.rule import StoredRule, digest
from mpr.text import with_article

T = TypeVar("T")
Namespace = str | Callable[[Any], str]

MEMORIES_KEPT = 256
PROBE_SECONDS = 0.25


class Memories:
    def __init__(
        self,
        memory: RuleMemory | str | Path,
        namespace: Namespace | None = None,
        embeddings: Embeddings | None = None,
        max_stale: float | None = None,
        database: str | Path | None = None,
    ) -> None:
        if not isinstance(memory, RuleMemory | str | Path):
            raise InputError(
                "`memory` holds the rules: a folder, a URL or a RuleMemory, not "
                f"{with_article(type(memory).__name__)}. A thread's messages are kept by "
                "`checkpointer=`."
            )
        self._given = memory if isinstance(memory, RuleMemory) else None
        if self._given and (namespace is not None or embeddings is not None):
            raise InputError(
                "A RuleMemory has its own namespace and embeddings. Leave those out, or give the "
                "memory as a folder or a URL."
            )
        if self._given and max_stale is not None:
            raise InputError("A RuleMemory has its own `max_stale`. Give it that, and not this.")
        usual = self._given.namespace if self._given else "default"
        self._namespace = usual if namespace is None else namespace
        self.location = memory.location if isinstance(memory, RuleMemory) else memory
        self._new_memory = partial(
            RuleMemory,
            self.location,
            embeddings=embeddings,
            max_stale=MAX_STALE if max_stale is None else max_stale,
            database=database,
        )
        self._reported: set[str] = set()
        self.after_fork()
        renew_after_fork(self)
        # An evicted memory ends its threads and closes its sockets when its last request does.
        self.memory = lru_cache(maxsize=MEMORIES_KEPT)(self._open)
        # Opening reads nothing yet, but it refuses a bad location now and not in a request.
        self.memory(usual if callable(self._namespace) else self.named(None))

    def after_fork(self) -> None:
        self._overtaken: dict[RuleMemory, Future[Any]] = {}

    def of_request(self, context: Any) -> str:
        """A failure here does fail the turn: any fallback would be another tenant's rules."""
        if not callable(self._namespace):
            return self._namespace
        try:
            name = self._namespace(context)
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f"The `namespace` function failed on this turn's context ({error!r}). "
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

    def rules(self, namespace: str, fresh: bool, task: str | None, challenge: bool) -> CallRules:
        """As they are now if `fresh`, or else as they were last read. With `task`, without the
        rules that are private to other threads."""
        memory = self.memory(namespace)
        snapshot = memory.current(counts=False) if fresh else memory.last()
        if snapshot is None:
            raise StorageError(f"The memory {self.location} has not been read.")
        rules = (rule for rule in snapshot.executable if task is None or is_for(rule, task))
        return CallRules(rules, challenge)

    def require(self, namespace: str) -> None:
        """Raise if nothing is stored there: its name may be misspelt, and every call would run.
        A tenant that has no rules yet is no mistake."""
        memory = self.memory(namespace)
        if memory.missing == "memory" or (memory.missing and not callable(self._namespace)):
            memory.require()

    def warn_of_misfits(self, namespace: str, tools: Mapping[str, Tool]) -> None:
        """Only a warning, since agents with other tools may share the memory."""
        snapshot = self.memory(namespace).last()
        key = digest([namespace, snapshot and snapshot.rules_version, sorted(tools)])
        if snapshot is None or key in self._reported:
            return
        self._reported.add(key)
        for rule, fault in CallRules(snapshot.executable).misfits(tools):
            if rule.id not in self._reported:
                self._reported.add(rule.id)
                log.warning("The rule %s does not fit this agent's tools. %s", rule.id, fault)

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
        if "://" not in str(self.location):
            return work()
        future = start(work)
        while not wait([future], PROBE_SECONDS).done:
            if not self.answers(namespace):
                memory = self.memory(namespace)
                self._overtaken[memory] = future
                future.add_done_callback(partial(self._overtaken.pop, memory))
                return None
        return future.result()

    def _open(self, namespace: str) -> RuleMemory:
        if self._given is None:
            return self._new_memory(namespace=namespace)
        if namespace != self._given.namespace:
            raise InputError(
                f"This guard's memory is the namespace {self._given.namespace!r}. To reach "
                "others, give the memory as a folder or a URL."
            )
        return self._given


def is_for(rule: StoredRule, task: str) -> bool:
    """What was learned from one customer stays in their thread until it is borne out."""
    return rule.approved or not rule.threads or task in rule.threads


def _checked(namespace: object) -> str:
    if not isinstance(namespace, str) or not namespace.strip():
        raise InputError(f"A namespace must be a string that is not empty, not {namespace!r}.")
    return namespace
