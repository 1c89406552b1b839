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

import psutil
import pytest
from forked import wait_for

from mpr.errors import InputError, StorageError
from mpr.memory.store import chroma as chroma_module
from mpr.memory.store import places, replica
from mpr.memory.store.memory import RuleMemory

from .test_store import NO_REFUNDS, contents, learned, memory_at, played
from .test_store_faults import exit_code, started


def test_a_decision_holds_from_the_next_call_and_a_purge_is_no_fault(shared_memory):
    live, other = shared_memory(max_stale=0), shared_memory()
    other.write([learned("a", **NO_REFUNDS.model_dump())])
    assert live.last() is None and live.current() is live.last()
    (relaxed := shared_memory()).current()
    other.approve("a")
    assert relaxed.current(within=60).rules["a"].status == "advisory"
    assert asyncio.run(live.acurrent()).rules["a"].status == "enforced"
    other.purge()
    live.note([("a", played("about a purged rule"))])
    assert not live.current().rules
    other.write([learned("a")])
    live.close()
    assert other.get("a").wins == 0 and live.get("a").wins == 0


def test_notes_are_counted_at_once_without_opening_chroma(tmp_path, monkeypatch):
    writer, live = memory_at(tmp_path), memory_at(tmp_path)
    writer.write([learned("a")])
    before = live.current()
    with monkeypatch.context() as patch:
        patch.setattr(places, "_open", None)
        writer.note([("a", played("e1"))])
        writer.write(evidence=[("a", played("e2"))])
        after = live.current()
    assert after.rules["a"].wins == memory_at(tmp_path, frozen=True).get("a").wins == 2
    assert after.rules_version == before.rules_version and not before.evidence("a")


def test_a_slow_start_is_no_outage(shared_memory, monkeypatch):
    shared_memory().add(NO_REFUNDS)
    memory, settings = shared_memory(), places._settings
    monkeypatch.setattr(replica, "READ_SECONDS", 0.2)
    monkeypatch.setattr(places, "_settings", lambda api: (time.sleep(0.6), settings(api))[1])
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda _: memory.current().executable, range(8)))


def test_closing_waits_for_a_server_that_is_slow_but_answers(remote, monkeypatch):
    memory, put = remote(), chroma_module._put_summaries
    memory.write([learned("a")])
    with monkeypatch.context() as patch:
        patch.setattr(chroma_module, "_put_summaries", lambda *a: (time.sleep(2.5), put(*a)))
        memory.note([("a", played("e1"))])
        memory.close()
    assert remote().get("a").wins == 1


def note_and_die(location):
    memory = memory_at(location)
    memory.note([("a", played("e1"))])
    opened = places._open

    def killed_after_the_commit(path, work):
        opened(path, work)
        signal.raise_signal(signal.SIGKILL)

    memory.rules()
    places._open = killed_after_the_commit
    memory.retire("a")


def test_a_killed_process_loses_no_note_and_all_agree_on_its_last_write(tmp_path):
    live = memory_at(tmp_path)
    live.write([learned("a")])
    assert exit_code(started(note_and_die, tmp_path)) == -signal.SIGKILL
    assert live.current().rules["a"].wins == 1
    assert live.current().version == memory_at(tmp_path).snapshot().version


def test_a_writer_that_died_before_it_told_anyone_hides_no_revision(remote, monkeypatch):
    live, dying, put = remote(), remote(), chroma_module._put_rows
    live.write([learned("a")])
    monkeypatch.setattr(chroma_module, "_put_rows", lambda *given: (put(*given), sys.exit()))
    with pytest.raises(SystemExit):
        dying.retire("a")
    assert live.current().rules["a"].status == "retired"


def test_half_of_a_write_to_a_server_is_no_write(remote, monkeypatch):
    live, put, rules = remote(), chroma_module._put_rows, [learned("a"), learned("b", "Other.")]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(
            chroma_module, "_put_rows", lambda to, rows: (put(to, {"a": rows["a"]}), sys.exit())
        )
        remote().write(rules)
    assert not live.current().rules
    remote().write(rules)
    assert live.rules() == rules and len(live.versions()) == 1


def test_a_live_read_does_not_wait_for_a_write(tmp_path, monkeypatch):
    memory, opened = memory_at(tmp_path), places._open
    memory.write([learned("a")])
    began, go_on = threading.Event(), threading.Event()

    def slow(path, work):
        began.set()
        assert go_on.wait(30)
        return opened(path, work)

    monkeypatch.setattr(places, "_open", slow)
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


def test_a_missing_namespace_is_told_from_a_missing_memory(tmp_path, remote):
    memory = memory_at(tmp_path, namespace="new")
    for make, missing in [(None, "memory"), (memory_at(tmp_path), "namespace"), (memory, None)]:
        make and make.write()
        memory.current()
        assert memory.missing == missing
    remote().write()
    assert not (other := remote(namespace="unused")).rules() and other.missing == "namespace"


def test_a_server_with_no_new_rule_costs_one_request(remote, monkeypatch):
    requests, mine = [], places._Watch.request
    monkeypatch.setattr(places._Watch, "request", lambda *a: (requests.append(a[0]), mine(*a)))
    memory = remote()
    memory.write([learned("a")])
    watch = requests[0]
    requests.clear()
    assert memory.current() is memory.current(within=60) and requests.count(watch) == 1


def test_a_hanging_server_is_waited_for_once_and_no_note_is_lost(remote, chroma, monkeypatch):
    memory, strict = remote(), remote(max_stale=0)
    memory.write([learned("a")])
    before, _ = memory.current(), strict.current()
    chroma.process.send_signal(signal.SIGSTOP)
    try:
        began = time.monotonic()
        assert all(memory.current() is before for _ in range(8))
        assert asyncio.run(memory.acurrent()) is before and not memory.reachable
        memory.note([("a", played("e1"))])
        memory.remember_tools({"refund": {"description": "", "parameters": {}}})
        assert [rule.wins for rule in memory.recall(["order"], 100)] == [1]
        assert time.monotonic() - began < 5 * replica.SILENCE_SECONDS
        monkeypatch.setattr(replica, "READ_SECONDS", 0.5)
        with pytest.raises(StorageError, match="does not answer"):
            strict.current()
    finally:
        chroma.process.send_signal(signal.SIGCONT)
    wait_for(lambda: strict.get("a").wins == 1 and strict.tools() and memory.reachable, 30)


def test_a_request_to_a_server_times_out(remote, chroma, monkeypatch):
    """It rests on private names of Chroma's client."""
    monkeypatch.setattr(places, "REQUEST_SECONDS", 1)
    memory = remote()
    memory.write()
    monkeypatch.setattr(places, "RETRY_SECONDS", 0)
    chroma.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(StorageError, match="timed out"):
            memory.snapshot()
    finally:
        chroma.process.send_signal(signal.SIGCONT)


def test_a_server_that_lost_its_data_is_unreadable(remote, chroma):
    import chromadb

    memory = remote(max_stale=0)
    memory.write([learned("a")])
    client = chromadb.HttpClient("127.0.0.1", chroma.port)
    client.delete_collection(f"mpr.{memory.namespace}.shared")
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

memories = [RuleMemory(location, namespace="forked", database=sys.argv[1])
             for location in sys.argv[2:]]
ids = [memory.add("Be brief.").id for memory in memories]
assert all(memory.current().rules for memory in memories)
if not os.fork():
    for id, memory in zip(ids, memories):
        memory.add("Be kind.")
        assert memory.current().search("kindness", 1)[0][0].text == "Be kind."
        memory.note([(id, Evidence(episode="e", task="t", actor="a", won=True))])
    sys.exit()
assert os.wait()[1] == 0
assert all(len(m.current().rules) == 2 and m.get(id).wins == 1 for id, m in zip(ids, memories))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_reads_writes_embeds_and_shares_its_counts_at_exit(chroma, tmp_path):
    command = [sys.executable, "-c", FORKING, tmp_path, tmp_path / "m", chroma.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert not done.returncode and not done.stderr, done.stderr
    elsewhere = RuleMemory(chroma.url, namespace="forked", frozen=True)
    assert sum(rule.wins for rule in elsewhere.rules()) == 1
