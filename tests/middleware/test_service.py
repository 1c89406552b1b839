"""The middleware inside a service: outages, forks, many tenants and conversations sent again."""

import gc
import json
import multiprocessing
import signal
import threading
import time

import psutil
import pytest
from chroma_server import ChromaServer
from forked import wait_for
from middleware_shop import LIMIT, Shop, answers, forbid, refund

from mpr.guard import memories
from mpr.guard.turn import UNREADABLE


@pytest.fixture(scope="module")
def chroma(tmp_path_factory):
    running = ChromaServer(tmp_path_factory.mktemp("server"))
    running.start()
    yield running
    running.kill()


def test_a_failure_in_an_outage_keeps_its_verdict_and_teaches_later(chroma, tmp_path, caplog):
    options = {"conversations": tmp_path, "evaluator": lambda messages: False}
    shop = Shop(tmp_path, forbid("action.args.amount > 800"), memory=chroma.url, **options)
    chroma.process.send_signal(signal.SIGSTOP)
    try:
        began = time.monotonic()
        run_id = shop.run(refund(900), refund(600))["mpr_run_id"]
        assert time.monotonic() - began < 15  # Waiting for the server would take 30 s.
    finally:
        chroma.process.send_signal(signal.SIGCONT)
    assert shop.ran == [600] and not shop.studied
    assert f"nothing is learned from the turn {run_id}" in caplog.text
    memory = shop.rules.memory()
    assert [rule.losses for rule in memory.rules()] == [1]
    shop.rules.feedback(run_id, passed=False)
    assert LIMIT.text in [rule.text for rule in memory.rules()]
    memory.close()


def test_a_service_has_true_counts_of_its_turns(chroma, tmp_path):
    verdicts = iter([True, False, True, False])
    options = {"conversations": tmp_path, "evaluator": lambda messages: next(verdicts)}
    shop = Shop(tmp_path, LIMIT, memory=chroma.url, namespace="lean", **options)
    for _ in range(4):
        shop.run(refund(5))
    memory = shop.rules.memory()
    assert [(rule.wins, rule.losses) for rule in memory.current().rules.values()] == [(2, 2)]
    memory.close()


def test_evicted_tenants_keep_no_socket(chroma, tmp_path, monkeypatch):
    def sockets():
        gc.collect()
        return sum(c.raddr[1:] == (chroma.port,) for c in psutil.Process().net_connections())

    monkeypatch.setattr(memories, "MEMORIES_KEPT", 1)
    before = sockets()
    shop = Shop(tmp_path, memory=chroma.url, conversations=tmp_path, namespace=str)
    for tenant in "abcdef":
        shop.run(refund(5), context=tenant)
    assert shop.ran == [5] * 6
    # The one that is kept has a socket for each thread that used it at once.
    wait_for(lambda: sockets() <= before + 3, 30)


def test_a_vanished_memory_refuses_calls(tmp_path):
    shop = Shop(tmp_path, LIMIT, memory=tmp_path / "rules", max_stale=0)
    shop.run(refund(5))
    (tmp_path / "rules").rename(tmp_path / "away")
    assert UNREADABLE in answers(shop.run(refund(6)))[0] and shop.ran == [5]


def test_a_worker_forked_after_a_turn_finishes_its_turn(tmp_path):
    shop = Shop(tmp_path, LIMIT)

    def turn():
        assert shop.run(refund(900))["mpr_run_id"] and not shop.ran

    turn()
    child = multiprocessing.get_context("fork").Process(target=turn)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_conversation_sent_again_is_recorded_once_and_judged_as_it_now_stands(tmp_path):
    shop = Shop(tmp_path, forbid("history.exists(h, h.args.order == action.args.order)"))
    messages, ids = [], []
    for order in range(8):
        result = shop.run(refund(order + 1, order), say=[*messages, ("user", f"Order {order}.")])
        messages, ids = result["messages"], [*ids, result["mpr_run_id"]]
        rows = shop.rules.store.chain("default", ids[-1])
        assert [row.id for row in rows] == ids and len(json.loads(rows[-1].body)["events"]) <= 4
    shop.run(refund(50, order=2), say=[*messages, ("user", "Again.")])
    assert 50 not in shop.ran
    shop.run(refund(50, order=2), say=[*messages[:8], *messages[12:], ("user", "Again.")])
    assert 50 in shop.ran


def test_a_write_that_an_outage_overtakes_is_not_waited_for(chroma, tmp_path):
    shop = Shop(tmp_path, memory=chroma.url, conversations=tmp_path)

    def write():
        chroma.process.send_signal(signal.SIGSTOP)
        return shop.rules.memory().snapshot()

    tenants, stuck = shop.rules.memories, threading.Event()
    try:
        assert tenants.unless_down("default", lambda: (write(), stuck.wait(60))) is None
    finally:
        chroma.process.send_signal(signal.SIGCONT)
    shop.rules.memory().snapshot()
    while not shop.rules.memory().reachable:
        time.sleep(0.02)
    assert tenants.unless_down("default", lambda: "behind a write that is still stuck") is None
    stuck.set()
    assert any(tenants.unless_down("default", lambda: "written") for _ in range(20))
