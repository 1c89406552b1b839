import asyncio
import multiprocessing
import sys
from contextvars import ContextVar

import pytest

from mpr.background import run_coroutine


async def running_loop():
    return asyncio.get_running_loop()


def test_every_call_gets_the_same_open_loop_and_the_callers_context():
    user = ContextVar("user")
    user.set("ada")

    async def read():
        return user.get()

    assert run_coroutine(running_loop()) is run_coroutine(running_loop())
    assert run_coroutine(read()) == "ada"


def test_a_coroutine_may_call_sync_code_that_runs_another():
    async def outer():
        return run_coroutine(asyncio.sleep(0, "inner"))

    assert run_coroutine(outer()) == "inner"


def test_an_exit_reaches_the_caller_and_the_loop_lives_on():
    async def leave():
        sys.exit(3)

    with pytest.raises(SystemExit):
        run_coroutine(leave())
    assert run_coroutine(asyncio.sleep(0, 1)) == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_its_own_loop():
    run_coroutine(running_loop())
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: run_coroutine(running_loop()), daemon=True)
    child.start()
    child.join(20)
    assert child.exitcode == 0
