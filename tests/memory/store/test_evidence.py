"""Counts are true wherever the evidence is kept, and rules are records that Chroma can read."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import chromadb
import postgres as postgres_support
import psutil
import pytest
import sqlalchemy as sa
from fake_embeddings import WordEmbeddings
from forked import wait_for

from mpr.errors import InputError, StorageError
from mpr.rule import Evidence, Plan

from .test_store import NO_REFUNDS, learned, memory_at, played

postgres = postgres_support.postgres


def records(memory):
    location = str(memory.location)
    remote = location.startswith("http")
    with chromadb.HttpClient(location) if remote else chromadb.PersistentClient(location) as client:
        rules = client.get_collection(f"mpr.{memory.namespace}.rules", embedding_function=None)
        found = rules.query([WordEmbeddings().embed_query("big refunds")], n_results=9)
    fields = ("action", "when", "effect", "status")
    rows = zip(found["ids"][0], found["documents"][0], found["metadatas"][0], strict=True)
    return [(id, text, *(row[name] for name in fields)) for id, text, row in rows]


def test_a_rule_is_one_record_that_chromas_own_client_finds(shared_memory):
    memory = shared_memory()
    advice, rule = memory.add("Be brief."), memory.add(NO_REFUNDS)
    memory.edit(rule.id, text="Refuse big refunds.", when="step > 2")
    memory.retire(advice.id)
    assert records(memory) == [
        (rule.id, "Refuse big refunds.", "refund", "step > 2", "forbid", "enforced"),
        (advice.id, "Be brief.", "", "", "advise", "retired"),
    ]


def test_the_record_shows_a_persons_decision_though_the_gate_wrote_later(remote, monkeypatch):
    gate, person, rule = remote(), remote(), learned("a", **NO_REFUNDS.model_dump())
    gate.write([rule])
    person.retire("a")
    monkeypatch.setattr(gate, "_read", gate.last)
    gate.write([rule.revised("By the gate.", status="enforced")])
    assert len(person.snapshot().history("a")) == 3
    assert records(person)[0][-1] == gate.get("a").status == "retired"


def test_recall_shows_all_that_fit_and_else_asks_chroma(shared_memory, monkeypatch):
    queries, query = [], chromadb.Collection.query
    monkeypatch.setattr(
        chromadb.Collection, "query", lambda *a, **k: (queries.append(k), query(*a, **k))[1]
    )
    memory, random = shared_memory(), Random(0)
    words = [" ".join(f"w{random.randrange(999)}" for _ in range(4)) for _ in range(150)]
    filler = [learned(f"r{n:03}", text) for n, text in enumerate(words)]
    wanted = [learned("s", "Refund to the card."), learned("a", "A refund needs an order.")]
    hidden = [learned("x", "Refund my order.", threads=("t",)), learned("y", status="retired")]
    memory.write([*wanted, *filler, *hidden])

    def recalled(tokens):
        found = memory.recall(["Refund my order to my card."], tokens, lambda r: not r.threads)
        return [rule.id for rule in found]

    assert recalled(10_000) == ["a", *(rule.id for rule in filler), "s"] and not queries
    assert recalled(20) == ["a", "s"] and len(queries) == 1
    assert recalled(0) == []
    monkeypatch.setattr(chromadb.Collection, "query", None)
    assert recalled(20) == ["a", "s"]


@pytest.fixture(params=["process", "folder", "postgres"])
def one_database(request, tmp_path):
    """Two views of a memory that count in the same place."""
    if request.param == "process":
        return [memory_at()] * 2
    url = request.getfixturevalue("postgres") if request.param == "postgres" else None
    return [memory_at(tmp_path / "m", database=url) for _ in range(2)]


def test_running_counts_equal_a_recount_and_a_snapshot_stays_as_it_was(one_database):
    random, standing, seen = Random(0), {}, []
    one_database[0].write([learned("a"), learned("b")])
    for _ in range(80):
        id, won = random.choice("ab"), random.choice([True, False, None])
        episode = random.choice(["nul \0", "é", *"0123456789"])
        more = {"late": random.random() < 0.4, "shadow": int(random.random() < 0.2)}
        each = Evidence(episode=episode, task="t", actor="a", won=won, **more)
        random.choice(one_database).note([(id, each)])
        if each.late or (id, episode) not in standing:
            standing[id, episode] = each
        seen.append((random.choice(one_database).current(), dict(standing)))
    for snapshot, expected in seen[::4]:
        for id, rule in snapshot.rules.items():
            own = [each for (of, _), each in sorted(expected.items()) if of == id]
            outcomes = [each.won for each in own if each.followed]
            assert (rule.wins, rule.losses) == (outcomes.count(True), outcomes.count(False))
            assert snapshot.evidence(id) == own
    afresh = memory_at()
    afresh.write([learned("a"), learned("b")], [(id, e) for (id, _), e in standing.items()])
    assert afresh.snapshot().version == one_database[1].snapshot().version


def test_no_request_does_more_work_as_evidence_grows(tmp_path):
    """SQLite counts the steps of its programs, which a busy machine does not change."""
    steps = [0]

    def step():
        steps[0] += 1

    def counted(connection, *_):
        connection.connection.driver_connection.set_progress_handler(step, 1)

    def cost(episode):
        steps[0], memory = 0, memory_at(tmp_path)
        sa.event.listen(sa.Engine, "before_cursor_execute", counted)
        memory.note([(memory.add(NO_REFUNDS).id, played(episode))])
        [rule] = memory.current().executable
        sa.event.remove(sa.Engine, "before_cursor_execute", counted)
        return steps[0], rule.wins

    memory = memory_at(tmp_path)
    id = memory.add(NO_REFUNDS).id
    memory.note([(id, played("first"))])
    few, _ = cost("second")
    memory.note([(id, played(f"e{n}")) for n in range(5000)])
    many, wins = cost("last")
    assert wins == 5003 and 0 < many < 1.2 * few


def test_machines_that_share_only_a_server_share_counts_marks_and_plans(remote):
    one, other = remote(), remote()
    plan = Plan(environment="e", task="t", episode="e1", goal="Win.", actions=("a", "b"))
    one.write([learned("a")], [("a", played("e1"))], [plan])
    other.write(plans=[shorter := plan.model_copy(update={"actions": ("a",)})])
    other.note([("a", played("e2", won=False))])
    mark = other.mark("a", "c1", "call", False)
    other.note([("a", played("e3"))])
    wait_for(lambda: one.current().rules["a"].wins == 2, 30)
    for snapshot in (one.current(), remote(frozen=True).snapshot()):
        assert snapshot.version == other.snapshot().version and snapshot.rules["a"].losses == 1
        assert snapshot.marks("a") == [mark] and snapshot.plans == [shorter]


def test_the_next_process_shares_what_a_killed_one_noted(remote, tmp_path, monkeypatch):
    dead = remote(database=tmp_path)
    dead.write([learned("a")])
    monkeypatch.setattr(dead._replica._poster, "poke", lambda: None)
    dead.note([("a", played("e1"))])
    assert remote().get("a").wins == 0
    heir = remote(spool=tmp_path, database=None)
    heir.current()
    heir.close()
    assert remote().get("a").wins == 1


def test_postgresql_holds_the_evidence_and_others_still_see_its_counts(shared_memory, postgres):
    plain = shared_memory()
    plain.write([learned("a")], [("a", played("before the move"))])
    replicas = [shared_memory(database=postgres) for _ in range(3)]

    def serve(memory):
        for n in range(10):
            memory.note([("a", played(f"e{n}"))])
        memory.close()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, replicas))
    assert plain.get("a").wins == replicas[0].get("a").wins == 11
    assert played("e9") in shared_memory(database=postgres, frozen=True).snapshot().evidence("a")
    replicas[0].purge()
    with sa.create_engine(postgres.replace(":", "+psycopg:", 1)).connect() as db:
        assert not db.scalar(sa.text("SELECT count(*) FROM mpr_rule_evidence"))


def test_rules_hold_and_change_while_postgresql_hangs(remote, postgres):
    memory, server = remote(database=postgres), postgres_support.shared_server().process
    memory.write([learned("a")], [("a", played("e1"))])
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
    for each in processes:
        each.send_signal(signal.SIGSTOP)
    try:
        began = time.monotonic()
        memory.retire("a")
        rules = {(memory.current().rules["a"].status, memory.get("a").wins) for _ in range(5)}
        assert rules == {("retired", 1)} and time.monotonic() - began < 5
        with pytest.raises(StorageError, match="does not answer"):
            memory.note([("a", played("e2"))])
    finally:
        for each in processes:
            each.send_signal(signal.SIGCONT)
    wait_for(lambda: memory.current().rules["a"].wins == 2, 30)


def test_rules_hold_without_a_database_that_is_damaged(tmp_path, caplog):
    memory = memory_at(tmp_path)
    memory.write([learned("a")], [("a", played("e1"))])
    memory.close()
    (tmp_path / "evidence.sqlite3").unlink()
    (tmp_path / "evidence.sqlite3").write_bytes(b"rubbish" * 1000)
    assert list(memory_at(tmp_path).current().rules) == ["a"] and "counts stay" in caplog.text
    with pytest.raises(StorageError, match="Cannot use the database"):
        memory_at(tmp_path).snapshot()


def test_a_url_that_is_no_database_is_refused(tmp_path):
    with pytest.raises(InputError, match="postgresql://"):
        memory_at(tmp_path, database="s3://bucket/turns")
