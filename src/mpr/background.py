"""Crossing between sync code and event loops.

`asyncio.run` closes its loop each time, which breaks any client that a tool or an evaluator keeps
between calls. So a coroutine runs on its host's loop, or on one that lives as long as the process.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
MAX_THREADS = 256
"""Started only as needed. A turn that waits for the learning model holds one for seconds."""

host_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("host_loop", default=None)
"""The loop that is waiting for this thread's work."""
# A coroutine that calls sync code which comes back here is blocking its own loop. So each level
# of such nesting has a loop of its own.
_depth = ContextVar("depth", default=0)
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_lock = threading.Lock()


async def offload(work: Callable[..., T], *args: Any) -> T:
    """Run sync work on no thread of the host's. Coroutines that it runs go to the host's loop."""
    context = copy_context()
    context.run(host_loop.set, asyncio.get_running_loop())
    return await asyncio.wrap_future(_pool(os.getpid(), False).submit(context.run, work, *args))


def start(work: Callable[[], T]) -> Future[T]:
    """In a second pool: offloaded work waits for this, which a full pool would never begin."""
    return _pool(os.getpid(), True).submit(copy_context().run, work)


def run_coroutine(awaitable: Awaitable[T]) -> T:
    """Wait for its result. It sees the caller's context variables."""
    depth = _depth.get()

    async def awaited() -> T:
        _depth.set(depth + 1)
        host_loop.set(None)
        return await awaitable

    future = asyncio.run_coroutine_threadsafe(awaited(), host_loop.get() or _loop(depth))
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, it must not go on unseen.


@cache
def _pool(process: int, nested: bool) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="mpr")


def _loop(depth: int) -> asyncio.AbstractEventLoop:
    with _lock:
        if depth not in _loops:
            _loops[depth] = loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=(loop,), name="mpr-loop", daemon=True).start()
        return _loops[depth]


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio lets these two stop the loop. The coroutine's caller gets them all the same.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def _forget() -> None:
    """A forked child has none of its parent's threads."""
    global _lock
    _lock = threading.Lock()
    _loops.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
