"""Daemon threads of our own, so that no thread of the host's waits long for a memory."""

import atexit
import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar
from weakref import WeakSet

from mpr.errors import InputError, StorageError
from mpr.forks import renew_after_fork

T = TypeVar("T")

RETRY_SECONDS = 0.5
# A refusal this quick costs so little that each caller may try again, and so sees a recovery.
_QUICK_SECONDS = 0.03

_workers: "WeakSet[Worker]" = WeakSet()


class Worker:
    """Does a job when asked, and from then on every `rest` seconds, or sooner if it failed.

    It waits `delay` seconds after it is asked, so that one round serves many. Once it is told to
    stop, it has `grace` seconds for what it was asked, unless it is `stuck`.
    """

    def __init__(
        self,
        name: str,
        job: Callable[[], None],
        rest: float,
        grace: float = 0,
        stuck: Callable[[], bool] = lambda: False,
        delay: float = 0,
    ) -> None:
        self.fault: tuple[type[Exception], str] | None = None
        self.done_at = -math.inf
        """When the last round that succeeded began."""
        self._name, self._job, self._stuck = name, job, stuck
        self._rest, self._grace, self._delay = rest, grace, delay
        self.after_fork()
        renew_after_fork(self)
        _workers.add(self)

    def after_fork(self) -> None:
        self.began: float | None = None
        """When the round that is under way began."""
        self.fails_slowly = self._poked = False
        self._starting = threading.Lock()
        # Unlike a lock, this queue may be used by a finaliser, at any point of any thread.
        self._inbox: SimpleQueue[Future[None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def ask(self) -> Future[None]:
        """The future is done after a round that began after this call."""
        ticket: Future[None] = Future()
        with self._starting:
            self._inbox.put(ticket)
            if self._thread is None:
                thread = threading.Thread(target=self._run, name=f"mpr-{self._name}", daemon=True)
                thread.start()
                self._thread = thread
        return ticket

    def poke(self) -> None:
        """Ask, unless a round is due anyway or this is that round."""
        if not self._poked and threading.current_thread() is not self._thread:
            self._poked = True
            self.ask()

    def stop(self) -> None:
        if self._thread is not None:
            self._inbox.put(None)

    def join(self, stopped: float) -> None:
        while (thread := self._thread) is not None and time.monotonic() < stopped + self._grace:
            thread.join(0.1)
            if not thread.is_alive() or self._stuck():
                return

    def _run(self) -> None:
        while True:
            tickets, stop = self._receive(RETRY_SECONDS if self.fault else self._rest)
            due = time.monotonic() + self._delay
            while not stop and (left := due - time.monotonic()) > 0:
                more, stop = self._receive(left)
                tickets += more
            if tickets or not stop or (self.fault and self._delay):
                self._round()
            for ticket in tickets:
                ticket.set_result(None)
            with self._starting:
                if stop and self._inbox.empty():
                    self._thread, self.fails_slowly = None, False
                    return

    def _round(self) -> None:
        self.began = began = time.monotonic()
        self._poked = False
        try:
            self._job()
            self.fault, self.done_at = None, began
        except Exception as error:
            # Not the error itself, whose traceback would keep a dropped memory's sockets open.
            self.fault = InputError if isinstance(error, InputError) else StorageError, str(error)
        slow = time.monotonic() - began > _QUICK_SECONDS
        self.fails_slowly, self.began = bool(self.fault) and slow, None

    def _receive(self, seconds: float) -> tuple[list[Future[None]], bool]:
        """The tickets that are there, or the first to come in time; and whether to stop."""
        found: list[Future[None] | None] = []
        with suppress(Empty):
            found.append(self._inbox.get(timeout=seconds))
            while True:
                found.append(self._inbox.get_nowait())
        return [each for each in found if each is not None], None in found


def finish(workers: Iterable[Worker]) -> None:
    workers, stopped = list(workers), time.monotonic()
    for worker in workers:
        worker.stop()
    for worker in workers:
        worker.join(stopped)


def in_thread(job: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, name="mpr-memory", daemon=True).start()
    return future


atexit.register(finish, _workers)
