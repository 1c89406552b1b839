"""The rules for live requests: as new as can be had without making a request wait for long."""

import asyncio
import logging
import threading
import time
from concurrent.futures import Future, wait

from mpr.errors import InputError, StorageError
from mpr.memory.store.replica import Replica
from mpr.memory.store.snapshot import Snapshot
from mpr.memory.store.worker import Worker

MAX_STALE = 300.0
SILENCE_SECONDS = 0.6
"""How long callers wait for a server that says nothing."""
READ_SECONDS = 10.0
"""How long they wait for a read that is under way, such as the first, or for a folder's lock."""
RETRY_SECONDS = 0.5
# A refusal this quick costs so little that each caller may try again, and so sees a recovery.
_QUICK_SECONDS = 0.03
_TICK_SECONDS = 0.05

logger = logging.getLogger("mpr")


class Follower(Worker[Future[None]]):
    """Each caller gets a read that began after it asked, and callers share reads."""

    def __init__(self, replica: Replica, max_stale: float) -> None:
        super().__init__(replica.place.grace)
        self._replica = replica
        self._max_stale = max_stale
        self._fault: tuple[type[Exception], str] | None = None
        self._warned_of_outage = self._warned_of_absence = False

    def after_fork(self) -> None:
        super().after_fork()
        self._reading: tuple[int, float] | None = None
        self._fails_slowly = False

    @property
    def reachable(self) -> bool:
        return self._fault is None and self._worth_waiting()

    def get(self, within: float) -> Snapshot:
        since = time.perf_counter() - within
        if not self._replica.read_since(since) and not self._replica.confirm():
            ticket = self._ask()
            while ticket and not ticket.done() and self._worth_waiting():
                wait([ticket], _TICK_SECONDS)
        return self._serve(since)

    async def aget(self, within: float) -> Snapshot:
        """Even a folder's check is left to our thread, since an event loop must read no file."""
        since = time.perf_counter() - within
        if not self._replica.read_since(since) and (ticket := self._ask()):
            waiting = asyncio.wrap_future(ticket)
            try:
                while not ticket.done() and self._worth_waiting():
                    await asyncio.wait([waiting], timeout=_TICK_SECONDS)
            finally:
                waiting.cancel()
        return self._serve(since)

    def _ask(self) -> Future[None] | None:
        if not self._worth_waiting():
            return None
        ticket: Future[None] = Future()
        self._send(ticket)
        return ticket

    def _worth_waiting(self) -> bool:
        if self._fails_slowly or (reading := self._reading) is None:
            return not self._fails_slowly
        thread, began = reading
        answering = self._replica.place.silence(thread) < SILENCE_SECONDS
        now = time.perf_counter()
        # Catching up after an outage is part of that outage, and the last rules still serve.
        recovering = self._fault and self._replica.read_since(now - self._max_stale)
        return answering and now - began < (SILENCE_SECONDS if recovering else READ_SECONDS)

    def _serve(self, since: float) -> Snapshot:
        replica = self._replica
        if replica.read_since(since):
            self._report_health()
            return replica.snapshot
        kind, fault = self._fault or (StorageError, f"The memory {replica.name} does not answer.")
        if kind is InputError:
            raise InputError(fault)
        if not replica.read_since(time.perf_counter() - self._max_stale):
            raise StorageError(fault)
        if not self._warned_of_outage:
            self._warned_of_outage = True
            logger.warning("%s Its last rules hold for at most %g s.", fault, self._max_stale)
        return replica.snapshot

    def _report_health(self) -> None:
        if self._warned_of_outage:
            self._warned_of_outage = False
            logger.info("The memory %s can be read again.", self._replica.name)
        if not self._warned_of_absence and self._replica.never_existed:
            self._warned_of_absence = True
            logger.warning("No rule is in force. %s", self._replica.missing())

    def _work(self) -> None:
        stop = False
        while not stop:
            tickets, stop = self._receive(self._rest())
            if tickets or not stop:
                self._read()
            for ticket in tickets:
                if ticket.set_running_or_notify_cancel():
                    ticket.set_result(None)
        self._fails_slowly = False

    def _rest(self) -> float:
        """An idle process keeps reading, or an outage would find its rules too old already."""
        return RETRY_SECONDS if self._fault else min(max(self._max_stale / 4, 1), 3600)

    def _read(self) -> None:
        began = time.perf_counter()
        self._reading = threading.get_ident(), began
        try:
            self._replica.follow(patient=False)
            self._fault = None
        except Exception as error:
            # Not the error itself, whose traceback would keep a dropped memory's sockets open.
            self._fault = InputError if isinstance(error, InputError) else StorageError, str(error)
        slow = time.perf_counter() - began > _QUICK_SECONDS
        self._fails_slowly, self._reading = bool(self._fault) and slow, None
