"""Worker processes: shared between threads, replaced when lost, gone when their host is."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import psutil
import pytest

from mpr.environments.alfworld import AlfWorld, pool
from mpr.errors import EnvironmentFault


@pytest.fixture(scope="module")
def world():
    """One worker that keeps only two games, so that games are dropped and loaded again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "_POOLS", {os.getpid(): pool.EnginePool(1, games=2)})
        practice = AlfWorld.practice("test", 3)
        yield practice
        practice.close()
        shared = pool.shared_pool()
        assert not any(each.process for each in shared.workers + shared.translators)


def episode(world, index, steps, halfway=lambda: None):
    rng, session = Random(index), world.open(world.tasks()[index % 3].id)
    seen = [session.reset()]
    for step in range(steps):
        if step == steps // 2:
            halfway()
        seen.append(session.step(rng.choice(seen[-1].actions)))
    return seen


def test_many_threads_see_what_one_sees(world):
    indexes = [index for index in range(48) if index % 3]
    alone = [episode(world, index, 12) for index in indexes]
    with ThreadPoolExecutor(32) as threads:
        assert list(threads.map(lambda index: episode(world, index, 12), indexes)) == alone


def test_an_episode_outlives_its_game_being_dropped(world):
    def load_the_others():
        for index in (1, 2):
            episode(world, index, 1)

    assert episode(world, 0, 20, load_the_others) == episode(world, 0, 20)


def test_an_episode_outlives_the_engine_forgetting_its_states(world):
    def fill_the_engine():
        for index in range(3, 153, 3):
            episode(world, index, 50)

    assert episode(world, 0, 20, fill_the_engine) == episode(world, 0, 20)


def test_a_dead_worker_is_replaced_and_ctrl_c_is_ignored(world):
    expected = episode(world, 0, 20)
    worker = pool.shared_pool().workers[0]
    first = worker.process
    assert episode(world, 0, 20, lambda: first.send_signal(signal.SIGINT)) == expected
    assert worker.process is first
    assert episode(world, 0, 20, first.kill) == expected
    assert worker.process is not first


def test_a_game_being_translated_holds_up_no_other(world):
    expected = [episode(world, index, 5) for index in (0, 1, 2)]  # Game 0 is dropped again.
    translator = pool.shared_pool().translators[0].process
    translator.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(episode, world, 0, 5)
        try:
            assert episode(world, 2, 5) == expected[2]
            assert not waiting.done()
        finally:
            translator.kill()
        assert waiting.result() == expected[0]


def test_a_worker_that_hangs_twice_is_a_fault(world, monkeypatch):
    session = world.open(world.tasks()[0].id)
    session.reset()
    worker = pool.shared_pool().workers[0]
    hung = worker.process
    hung.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(worker, "timeout", 0.05)  # Too short for its replacement to start.
    with pytest.raises(EnvironmentFault, match="no answer"):
        session.step("look")
    assert hung.poll() is not None


def test_the_host_never_imports_the_engine_and_its_death_ends_the_workers(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import sys\n"
        "from mpr.environments.alfworld import AlfWorld\n"
        "world = AlfWorld.practice('test')\n"
        "world.open(world.tasks()[0].id).reset()\n"
        "print({'alfworld', 'textworld', 'fast_downward'} & set(sys.modules), flush=True)\n"
        "input()\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], text=True, **pipes) as host:
        assert host.stdout.readline() == "set()\n"
        workers = psutil.Process(host.pid).children()
        host.kill()
    deadline = time.monotonic() + 10
    while any(map(alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert workers and not any(map(alive, workers))


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
