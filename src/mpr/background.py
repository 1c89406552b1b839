"""Running coroutines from sync code.

`asyncio.run` closes its loop each time, which breaks any client that a tool or an evaluator keeps
between calls. The loop here lives as long as the process.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# A coroutine that calls sync code which comes back here is blocking its own loop. So each level
# of such nesting has a loop of its own.
_depth = ContextVar("depth", default=0)
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_lock = threading.Lock()


def run_coroutine(awaitable: Awaitable[T]) -> T:
    """Wait for its result. It sees the caller's context variables."""
    depth = _depth.get()

    async def awaited() -> T:
        _depth.set(depth + 1)
        return await awaitable

    future = asyncio.run_coroutine_threadsafe(awaited(), _loop(depth))
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, it must not go on unseen.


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
