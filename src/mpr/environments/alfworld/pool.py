"""The engine's worker processes, shared by every session and thread of this process."""

import atexit
import json
import os
import selectors
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from importlib.util import find_spec
from queue import LifoQueue
from typing import Any
from weakref import WeakSet

from mpr.errors import EnvironmentFault, InputError
from mpr.text import one_line

# A step is far cheaper than the agent around it, so more workers would only add memory.
MAX_WORKERS = 3
# Loaded games, over all workers. Each takes 5 to 8 MB.
MAX_GAMES = 78
TIMEOUT_SECONDS = 120.0


def require_engine() -> None:
    if not all(find_spec(name) for name in ("alfworld", "textworld", "fast_downward")):
        raise InputError(
            "ALFWorld is not installed. Run: pip install 'meta-policy-reflexion[alfworld]' "
            "(it needs a C++ compiler)."
        )


class _Lost(Exception):
    """The worker died or hung."""


class EngineWorker:
    """One subprocess, started on first use, that answers a line of JSON with a line of JSON."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.timeout = TIMEOUT_SECONDS
        self.process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        line = json.dumps(request).encode() + b"\n"
        with self._lock:
            try:
                reply = self._exchange(line)
            except _Lost:
                try:  # A request carries its episode's history, so a new worker can answer it.
                    reply = self._exchange(line)
                except _Lost as error:
                    raise EnvironmentFault(
                        f"The ALFWorld engine {error}, twice in a row. Check it with "
                        "`mpr doctor`, and the games with `mpr data check`."
                    ) from error
        if "refused" in reply:
            raise InputError(reply["refused"])
        if "failed" in reply:
            raise EnvironmentFault(f"The ALFWorld engine failed: {reply['failed']}")
        return reply

    def stop(self) -> None:
        with self._lock:
            self._kill()

    def _exchange(self, line: bytes) -> dict[str, Any]:
        try:
            process = self.process or self._start()
            assert process.stdin and process.stdout
            self._send(process.stdin.fileno(), line)
            reply: dict[str, Any] = json.loads(self._receive(process.stdout.fileno()))
        except TimeoutError as error:
            self._kill()
            raise _Lost(f"gave no answer in {self.timeout:g} s") from error
        except (OSError, EOFError, ValueError) as error:
            raise _Lost(f"stopped ({self._kill() or error})") from error
        except BaseException:
            self._kill()  # After Ctrl-C, its late reply would answer the next request.
            raise
        return reply

    def _start(self) -> subprocess.Popen[bytes]:
        environment = os.environ | {
            "PYTHONHASHSEED": "0",
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
            "ALFWORLD_DATA": tempfile.gettempdir(),  # Importing alfworld creates this folder.
        }
        arguments = str(os.getpid()), str(self.capacity)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
            env=environment,
            start_new_session=True,  # Ctrl-C is the host's to handle.
        )
        assert self.process.stdin
        os.set_blocking(self.process.stdin.fileno(), False)
        return self.process

    def _send(self, pipe: int, data: bytes) -> None:
        while data:
            self._wait(pipe, selectors.EVENT_WRITE)
            with suppress(BlockingIOError):
                data = data[os.write(pipe, data) :]

    def _receive(self, pipe: int) -> bytes:
        data = b""
        while not data.endswith(b"\n"):
            self._wait(pipe, selectors.EVENT_READ)
            if not (chunk := os.read(pipe, 65536)):
                raise EOFError("its process ended")
            data += chunk
        return data

    def _wait(self, pipe: int, event: int) -> None:
        with selectors.PollSelector() as selector:
            selector.register(pipe, event)
            if not selector.select(self.timeout):
                raise TimeoutError

    def _kill(self) -> str:
        """Returns the last line that the worker wrote to stderr."""
        process, self.process = self.process, None
        if process is None:
            return ""
        with process, self._errors as errors:
            process.kill()
            errors.seek(0)
            last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return one_line(last, 200)


class EnginePool:
    """Sends each game back to the worker that has it loaded, and a new game to the least busy."""

    def __init__(self, size: int, games: int = MAX_GAMES) -> None:
        self.workers = [EngineWorker(games // size) for _ in range(size)]
        self.translators = [EngineWorker(0) for _ in range(size)]
        self._idle: LifoQueue[EngineWorker] = LifoQueue()
        for translator in self.translators:
            self._idle.put(translator)
        self.users: WeakSet[object] = WeakSet()
        self._homes: dict[str, EngineWorker] = {}
        self._waiting = dict.fromkeys(self.workers, 0)
        self._lock = threading.Lock()

    def translate(self, game: str) -> None:
        """A game's first load takes as long as 200 steps. Done apart, it holds up no other game."""
        if game not in self._homes:
            translator = self._idle.get()
            try:
                translator.ask({"op": "translate", "path": game})
            finally:
                self._idle.put(translator)

    def ask(self, game: str, request: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            # Inserting it again keeps the games in order of use, as each worker keeps its own.
            worker = self._homes.pop(game) if game in self._homes else self._make_room()
            self._homes[game] = worker
            self._waiting[worker] += 1
        try:
            return worker.ask(request)
        finally:
            with self._lock:
                self._waiting[worker] -= 1

    def release(self, user: object) -> None:
        self.users.discard(user)
        if not self.users:
            with self._lock:
                self._homes.clear()
            for worker in self.workers + self.translators:
                worker.stop()

    def _make_room(self) -> EngineWorker:
        homes = list(self._homes.values())
        if free := [worker for worker in self.workers if homes.count(worker) < worker.capacity]:
            return min(free, key=lambda worker: (self._waiting[worker], worker.process is None))
        stalest = min(self._homes, key=lambda game: self._waiting[self._homes[game]])
        return self._homes.pop(stalest)


_POOLS: dict[int, EnginePool] = {}


def shared_pool() -> EnginePool:
    """One pool per process id, since a forked child must not write to its parent's pipes."""
    pid = os.getpid()
    if pid not in _POOLS:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        pool = EnginePool(min(cores, MAX_WORKERS))
        if _POOLS.setdefault(pid, pool) is pool:
            atexit.register(_end_workers)
    return _POOLS[pid]


def _end_workers() -> None:
    """Takes no lock: at exit, a daemon thread may hold one for ever."""
    pool = shared_pool()
    for worker in pool.workers + pool.translators:
        if process := worker.process:
            process.kill()
            process.wait()
