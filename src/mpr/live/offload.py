"""Running our sync work from a host's event loop, on no thread of the host's."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
# Started only as needed. A turn that waits for the learning model holds one for seconds.
MAX_THREADS = 256


async def offload(work: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(start(work, *args))


def start(work: Callable[..., T], *args: Any, nested: bool = False) -> Future[T]:
    """`nested` is for work that offloaded work waits for, which a full pool would never begin."""
    context = copy_context()
    return _pool(os.getpid(), nested).submit(lambda: context.run(work, *args))


def on_this_loop() -> Callable[[Awaitable[T]], T]:
    """A function with which offloaded work waits for a coroutine on the host's loop, where the
    host's clients live."""
    loop = asyncio.get_running_loop()

    async def awaited(awaitable: Awaitable[T]) -> T:
        return await awaitable

    return lambda awaitable: asyncio.run_coroutine_threadsafe(awaited(awaitable), loop).result()


@cache
def _pool(process: int, nested: bool) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="mpr")
