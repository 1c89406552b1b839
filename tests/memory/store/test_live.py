"""Live requests: what they cost, and what a fault costs them."""

import asyncio
import gc
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from uuid import uuid4

import psutil
import pytest
from chroma_server import ChromaServer
from forked import wait_for

from mpr.errors import InputError, StorageError
from mpr.memory.store import chroma as tables
from mpr.memory.store import folder, follower, server
from mpr.memory.store.base import Live
from mpr.memory.store.memory import RuleMemory

from .test_store import NO_REFUNDS, contents, learned, memory_at, played
from .test_store_faults import exit_code, started


@pytest.fixture(scope="module")
def chroma(tmp_path_factory):
    running = ChromaServer(tmp_path_factory.mktemp("server"))
    running.start()
    yield running
    running.kill()


@pytest.fixture
def remote(chroma):
    name = uuid4().hex
    return lambda **options: memory_at(chroma.url, namespace=name, **options)


@pytest.fixture(params=["folder", "server"])
def shared_memory(request, tmp_path):
    """Opens one memory again and again, as several processes would."""
    if request.param == "server":
        return request.getfixturevalue("remote")
    return lambda **options: memory_at(tmp_path / "m", **options)


def test_a_decision_holds_from_the_next_call_and_a_purge_is_no_fault(shared_memory, tmp_path):
    live, other = shared_memory(max_stale=0), shared_memory()
    other.write([learned("a", **NO_REFUNDS.model_dump())])
    assert live.last() is None and live.current() is live.last()
    other.approve("a")
    assert live.current(within=60).rules["a"].status == "advisory"
    assert asyncio.run(live.acurrent()).rules["a"].status == "enforced"
    other.purge()
    live.note([("a", played("about a purged rule"))], tmp_path)
    assert not live.current().rules
    other.write([learned("a")])
    live.close()
    assert other.get("a").wins == 0 and not list(tmp_path.rglob(".spool*/*"))


def test_notes_are_seen_at_once_and_cost_live_readers_nothing(tmp_path, monkeypatch):
    writer, live = memory_at(tmp_path), memory_at(tmp_path)
    writer.write([learned("a")])
    before = live.current()
    writer.note([("a", played("e1"))])
    assert writer.get("a").wins == memory_at(tmp_path, frozen=True).get("a").wins == 1
    writer.close()
    assert not list(tmp_path.glob(".spool/*"))
    with monkeypatch.context() as patch:
        patch.setattr(folder, "_open", None)
        assert live.current() is before
    after = live.snapshot()
    assert after.rules["a"].wins == 1 and after.rules_version == before.rules_version


def test_live_readers_and_writers_hold_no_evidence_until_it_is_asked_for(shared_memory):
    live, other = shared_memory(), shared_memory()
    other.write([learned("a")], [("a", played("with its rule"))])
    other.write(evidence=[("a", played("e1"))])
    before = live.current()
    other.write(evidence=[("a", played("e2"))])
    Live(live).write(evidence=[("a", played("e3"))])
    assert live.current() is Live(live).snapshot() is before
    other.approve("a")
    other.write(evidence=[("a", played("e4"))])
    assert live.current().rules["a"].approved and len(live.current().evidence("a")) == 1
    assert live.get("a").wins == 5 and live.snapshot().version == other.snapshot().version
    assert shared_memory(frozen=True).current().rules["a"].wins == 5


def test_any_mix_of_live_and_full_reads_ends_with_the_whole_memory(remote, monkeypatch):
    monkeypatch.setattr(tables, "_PAGE", 3)
    random, reader, writer = Random(0), remote(), remote()
    for number in range(60):
        rules = [learned(f"r{number}")] if not number or random.random() < 0.2 else []
        Live(random.choice([reader, writer])).write(rules, [("r0", played(f"e{number}"))])
        if random.random() < 0.3:
            assert reader.current().rules_version == remote().snapshot().rules_version
        if random.random() < 0.2:
            assert reader.get("r0").wins == number + 1
    assert reader.snapshot().version == remote().snapshot().version


def note_and_die(location):
    memory = memory_at(location)
    memory.note([("a", played("e1"))])
    opened = folder._open

    def killed_after_the_commit(path, work):
        opened(path, work)
        signal.raise_signal(signal.SIGKILL)

    memory.rules()
    folder._open = killed_after_the_commit
    memory.retire("a")


def test_a_killed_process_loses_no_note_and_hides_no_revision(tmp_path):
    live = memory_at(tmp_path)
    live.write([learned("a")])
    assert exit_code(started(note_and_die, tmp_path)) == -signal.SIGKILL
    assert live.current().rules["a"].status == "retired" and live.get("a").wins == 1


def test_a_live_read_does_not_wait_for_a_write(tmp_path, monkeypatch):
    memory, opened = memory_at(tmp_path), folder._open
    memory.write([learned("a")])
    began, go_on = threading.Event(), threading.Event()

    def slow(path, work):
        began.set()
        assert go_on.wait(5)
        return opened(path, work)

    monkeypatch.setattr(folder, "_open", slow)
    with ThreadPoolExecutor(1) as pool:
        retiring = pool.submit(memory.retire, "a")
        assert began.wait(30) and memory.current().rules["a"].active
        go_on.set()
        assert retiring.result() == memory.current().rules["a"]


def test_a_vanished_folder_is_unreadable_until_it_is_back(tmp_path, caplog):
    home, away = tmp_path / "m", tmp_path / "away"
    strict, lenient = memory_at(home, max_stale=0), memory_at(home)
    strict.add(NO_REFUNDS)
    before = lenient.current()
    home.rename(away)
    assert lenient.current() is lenient.current() is before
    assert len([each for each in caplog.messages if "vanished" in each]) == 1
    for use in (strict.current, strict.rules, lambda: strict.add("New.")):
        with pytest.raises(StorageError, match="vanished"):
            use()
    assert not home.exists()
    memory_at(home).write()
    with pytest.raises(StorageError, match="come back empty"):
        strict.snapshot()
    shutil.rmtree(home)
    away.rename(home)
    assert strict.current().executable
    for memory in (strict, lenient):
        memory.close()


def test_a_restored_copy_is_read_afresh(tmp_path):
    memory = memory_at(tmp_path / "m")
    memory.write([learned("a")])
    shutil.copytree(tmp_path / "m", tmp_path / "copy")
    memory.write([learned("b")])
    shutil.rmtree(tmp_path / "m")
    (tmp_path / "copy").rename(tmp_path / "m")
    assert list(memory.current().rules) == ["a"]


def test_a_memory_that_never_existed_gets_one_warning(tmp_path, caplog):
    memory = memory_at(tmp_path / "typo")
    assert not memory.current().rules and not memory.current().rules and not contents(tmp_path)
    [warning] = [each for each in caplog.records if "typo" in each.message]
    assert (warning.name, warning.levelno) == ("mpr", logging.WARNING)
    with pytest.raises(InputError, match="max_stale"):
        RuleMemory(tmp_path, max_stale=-1)


def test_a_server_with_no_new_rule_costs_one_request(remote, monkeypatch):
    requests, mine = [], server._Watch.request
    monkeypatch.setattr(server._Watch, "request", lambda *a: (requests.append(a[0]), mine(*a)))
    memory = remote()
    memory.write([learned("a")])
    watch = requests[0]
    remote().write(evidence=[("a", played("e1"))])
    requests.clear()
    assert memory.current() is memory.current(within=60) and requests.count(watch) == 1


def test_a_hanging_server_is_waited_for_once_and_no_note_is_lost(remote, chroma, tmp_path):
    memory, strict = remote(), remote(max_stale=0)
    memory.write([learned("a")])
    before, _ = memory.current(), strict.current()
    chroma.process.send_signal(signal.SIGSTOP)
    try:
        began = time.monotonic()
        assert all(memory.current() is before for _ in range(8))
        assert asyncio.run(memory.acurrent()) is before and not memory.reachable
        memory.note([("a", played("e1"))], tmp_path)
        assert time.monotonic() - began < 5 * follower.SILENCE_SECONDS
        with pytest.raises(StorageError, match="does not answer"):
            strict.current()
    finally:
        chroma.process.send_signal(signal.SIGCONT)
    wait_for(lambda: strict.get("a").wins == 1 and memory.reachable, 30)


def test_notes_left_by_another_process_are_folded(remote, tmp_path, monkeypatch):
    dead = remote()
    dead.write([learned("a")])
    monkeypatch.setattr(dead._folding, "schedule", lambda: None)
    dead.note([("a", played("e1"))], tmp_path)
    heir = remote(spool=tmp_path)
    heir.current()
    heir.close()
    assert remote().get("a").wins == 1


def test_a_backlog_of_notes_is_stored_in_small_writes(remote, tmp_path, monkeypatch):
    memory = remote(spool=tmp_path)
    memory.write([learned("a")])
    monkeypatch.setattr(memory._folding, "schedule", lambda: None)
    for number in range(60):
        memory.note([("a", played(f"e{number}"))])
    Live(memory).write([learned("b")])
    memory._replica.fold()
    assert [len(batch.evidence) for batch in remote()._log() if batch.evidence] == [25, 25, 10]


def test_a_server_that_lost_its_data_is_unreadable(remote, chroma):
    import chromadb

    memory = remote(max_stale=0)
    memory.write([learned("a")])
    client = chromadb.HttpClient("127.0.0.1", chroma.port)
    client.delete_collection(f"mpr-{folder.key_of(memory.namespace)}-log")
    with pytest.raises(StorageError, match="vanished"):
        memory.current()
    memory.close()


def test_closing_or_dropping_a_memory_frees_its_sockets(remote, chroma):
    def sockets():
        gc.collect()
        connections = psutil.Process().net_connections()
        return {each.laddr for each in connections if each.raddr[1:] == (chroma.port,)}

    before, memory = sockets(), remote()
    memory.current()
    assert sockets() - before
    memory.close()
    assert not sockets() - before
    memory.current()
    assert sockets() - before
    del memory
    wait_for(lambda: not sockets() - before, 30)


FORKING = """
import os, sys
from mpr import RuleMemory
from mpr.rule import Evidence

memories = [RuleMemory(location, namespace="forked") for location in sys.argv[2:]]
ids = [memory.add("Be brief.").id for memory in memories]
assert all(memory.current().rules for memory in memories)
if not os.fork():
    for id, memory in zip(ids, memories):
        memory.add("Be kind.")
        assert memory.current().search("kindness", 1)[0][0].text == "Be kind."
        memory.note([(id, Evidence(episode="e", task="t", actor="a", won=True))], sys.argv[1])
    sys.exit()
assert os.wait()[1] == 0
assert all(len(m.current().rules) == 2 and m.get(id).wins == 1 for id, m in zip(ids, memories))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_reads_writes_embeds_and_folds_at_exit(chroma, tmp_path):
    command = [sys.executable, "-c", FORKING, tmp_path, tmp_path / "m", chroma.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert not done.returncode and not done.stderr, done.stderr
    assert not list(tmp_path.rglob(".spool*/*"))
