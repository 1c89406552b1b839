"""Chroma's embedded engine hangs in a process that was forked after its parent had used it.

Such a process hands its work on folders to a fresh interpreter, which ends when it does.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import connection, spawn
from typing import Any, TypeVar

from mpr.forks import renew_after_fork

T = TypeVar("T")


class _Delegate:
    def __init__(self) -> None:
        self._needed = False
        self._lock = threading.Lock()
        self._pipe: Any = None
        renew_after_fork(self)

    def after_fork(self) -> None:
        self._needed = "chromadb_rust_bindings" in sys.modules
        self._lock, self._pipe = threading.Lock(), None

    def __call__(self, job: Callable[[], T]) -> T:
        """Do a job where Chroma works. The job, its result and its errors must pickle."""
        if not self._needed:
            return job()
        result: T
        with self._lock:
            # Kept only after a whole exchange, so that no call gets another's answer.
            pipe, self._pipe = self._pipe, None
            # With no job under way, there is something to read only if the other end has died.
            if pipe is None or pipe.poll():
                pipe = self._start()
            pipe.send(job)
            result, error = pipe.recv()
            self._pipe = pipe
        if error is not None:
            raise error
        return result

    def _start(self) -> Any:
        ours, theirs = connection.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [spawn.get_executable(), "-P", "-c", f"import {__name__} as m; m.serve()"],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,
            )
        return ours


with_chroma = _Delegate()


def serve() -> None:
    pipe = connection.Connection(os.dup(0))
    with suppress(EOFError, ConnectionError):
        while True:
            job = pipe.recv()
            try:
                answer: tuple[object, Exception | None] = job(), None
            except Exception as error:
                answer = None, error
            pipe.send(answer)
