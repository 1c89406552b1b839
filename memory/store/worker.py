"""A daemon thread of our own, so that no thread of the host's waits for a memory."""

import atexit
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from mpr.forks import renew_after_fork

T = TypeVar("T")

_workers: "WeakSet[Worker[Any]]" = WeakSet()


class Worker(ABC, Generic[T]):
    """Its thread starts with a message, and ends when `_work` returns with none left."""

    def __init__(self, grace: float) -> None:
        """`grace` is how many seconds it may take to finish, once it is told to stop."""
        self._grace = grace
        self.after_fork()
        renew_after_fork(self)
        _workers.add(self)

    def after_fork(self) -> None:
        self._starting = threading.Lock()
        # Unlike a lock, this queue may be used by a finaliser, at any point of any thread.
        self._inbox: SimpleQueue[T | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def stop(self) -> None:
        if self._thread is not None:
            self._inbox.put(None)

    def join(self, stopped: float) -> None:
        if (thread := self._thread) is not None:
            thread.join(stopped + self._grace - time.monotonic())

    @abstractmethod
    def _work(self) -> None: ...

    def _send(self, message: T) -> None:
        with self._starting:
            self._inbox.put(message)
            if self._thread is None or not self._thread.is_alive():
                name = f"mpr-{type(self).__name__.lower()}"
                thread = threading.Thread(target=self._run, name=name, daemon=True)
                thread.start()
                self._thread = thread

    def _receive(self, seconds: float) -> tuple[list[T], bool]:
        """The messages that are there, or the first to come in time; and whether to stop."""
        found: list[T | None] = []
        with suppress(Empty):
            found.append(self._inbox.get(timeout=seconds))
            while True:
                found.append(self._inbox.get_nowait())
        return [each for each in found if each is not None], None in found

    def _run(self) -> None:
        while True:
            self._work()
            with self._starting:
                if self._inbox.empty():
                    self._thread = None
                    return


def finish(*workers: Worker[Any]) -> None:
    stopped = time.monotonic()
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.join(stopped)


atexit.register(lambda: finish(*_workers))
