"""Faults, against real processes and a real Chroma server."""

import multiprocessing
import resource
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import chromadb
import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding

from mpr.errors import InputError, StorageError
from mpr.memory.store import places
from mpr.memory.store.memory import RuleMemory
from mpr.rule import Evidence, StoredRule

# Children start from one process that has already paid for the imports.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["chromadb", "mpr.memory.store.memory", "pytest"])


# Chroma's own search is approximate, and can strand rows among the many ties of word counts.
EMBEDDINGS = DeterministicFakeEmbedding(size=32)


def memory_at(location, **options):
    return RuleMemory(location, embeddings=EMBEDDINGS, **options)


def rules(name, count):
    texts = {f"{name}{n}": f"{name} a{n} b{n * 7} c{n * 13}" for n in range(count)}
    return [StoredRule(id=id, text=text, status="advisory") for id, text in texts.items()]


def won(episode):
    return Evidence(episode=episode, task="task", actor="actor", won=True)


def started(target, *args):
    process = processes.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    return process.exitcode


def write_many(location):
    memory_at(location).write(rules("other", 1100))


def test_an_idle_process_loses_nothing_that_another_wrote(tmp_path):
    idle = memory_at(tmp_path)
    idle.write(rules("first", 5))
    before = idle.snapshot()
    assert exit_code(started(write_many, tmp_path)) == 0
    idle.write(rules("last", 1100))
    snapshot = memory_at(tmp_path).snapshot()
    assert len(snapshot.rules) == 2205 and snapshot.version == idle.snapshot().version
    assert all((snapshot.vectors[text] == v).all() for text, v in before.vectors.items())
    for rule in list(snapshot.rules.values())[::20]:
        assert snapshot.search(rule.text, 1)[0][0] == rule
    with chromadb.PersistentClient(tmp_path) as client:
        [name] = [each.name for each in client.list_collections() if each.name.endswith("rules")]
        texts = client.get_collection(name, embedding_function=None)
        found = texts.query([EMBEDDINGS.embed_query("first")], n_results=2205)
    assert set(found["documents"][0]) == {rule.text for rule in snapshot.rules.values()}


def write_evidence(location, writer, barrier):
    memory = memory_at(location)
    barrier.wait()
    for n in range(5):
        memory.write(rules("shared", 1), [("shared0", won(f"{writer}-{n}"))])


def eight_writers(location):
    barrier = processes.Barrier(8)
    writers = [started(write_evidence, location, n, barrier) for n in range(8)]
    assert [exit_code(writer) for writer in writers] == [0] * 8
    snapshot = memory_at(location, frozen=True).snapshot()
    return snapshot.rules["shared0"].wins, len(snapshot.history("shared0"))


def test_eight_writers_to_a_new_folder_lose_no_evidence(tmp_path):
    assert eight_writers(tmp_path / "new") == (40, 1)


def write_for_ever(location, name, written):
    memory = memory_at(location)
    for n in range(10_000):
        batch = rules(f"{name}-{n}-", 40)
        memory.write(batch, [(rule.id, won("e")) for rule in batch])
        written.set()


def test_a_killed_writer_leaves_whole_batches_and_no_lock(tmp_path):
    for n, delay in enumerate([0.01, 0.04, 0.09]):
        written = processes.Event()
        writer = started(write_for_ever, tmp_path, n, written)
        assert written.wait(60)
        time.sleep(delay)
        writer.kill()
        writer.join()
        found = memory_at(tmp_path, frozen=True).rules()
        assert len(found) % 40 == 0 and len(found) > 40 * n
        assert all(rule.wins == 1 for rule in found)


def die_while_an_index_is_saved(location):
    """The files as at that moment: a new index, half of its metadata, and the old database."""
    [metadata] = location.glob("*/index_metadata.pickle")
    before = {file: file.read_bytes() for file in (metadata, location / "chroma.sqlite3")}
    opened = places._open

    def torn(path, work):
        opened(path, work)
        for file, data in before.items():
            file.write_bytes(data[: len(data) // 2] if file == metadata else data)
        signal.raise_signal(signal.SIGKILL)

    memory = memory_at(location)
    memory.rules()
    places._open = torn
    memory.write(rules("lost", 40))


@pytest.fixture
def torn_memory(tmp_path):
    for name, count in (("saved", 120), ("unsaved", 80)):
        memory_at(tmp_path).write(rules(name, count))
    assert exit_code(started(die_while_an_index_is_saved, tmp_path)) == -signal.SIGKILL
    return tmp_path


def test_a_kill_while_an_index_is_saved_loses_only_that_write(torn_memory):
    assert len(memory_at(torn_memory, frozen=True).rules()) == 200
    memory_at(torn_memory).write(rules("later", 40))
    assert len(memory_at(torn_memory).rules()) == 240
    assert not list(torn_memory.glob(".undo*"))


def test_a_purge_takes_a_killed_writers_copy_too(torn_memory):
    memory_at(torn_memory).purge()
    assert {file.name for file in torn_memory.iterdir()} <= {"mpr-memory.json", ".lock"}


def write_with_no_room(location):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    size = (location / "chroma.sqlite3").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    with pytest.raises(StorageError, match="free space"):
        memory_at(location).write(rules("big", 300), [("first0", won("e"))])


def test_a_write_that_runs_out_of_room_leaves_nothing(tmp_path):
    memory = memory_at(tmp_path)
    memory.write(rules("first", 1))
    assert exit_code(started(write_with_no_room, tmp_path)) == 0
    assert memory_at(tmp_path).snapshot().version == memory.snapshot().version
    assert memory.rules() == rules("first", 1)
    memory.write(rules("big", 300))
    assert len(memory_at(tmp_path).rules()) == 301


def test_a_nearly_full_disk_is_not_written_to(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(StorageError, match="disk is full"):
        memory_at(tmp_path).add("Be brief.")
    assert [file.name for file in tmp_path.iterdir()] == [".lock"]


def test_a_server_is_shared_purged_and_survives_a_restart(own_chroma, monkeypatch):
    chroma = own_chroma
    with pytest.raises(InputError, match="no memory"):
        memory_at(chroma.url, frozen=True).snapshot()
    assert eight_writers(chroma.url) == (40, 1)
    memory, reader = memory_at(chroma.url), memory_at(chroma.url + "/")
    assert reader.snapshot() is reader.snapshot()
    assert memory.rules() and not memory_at(chroma.url, namespace="other").rules()

    chroma.kill()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(memory.write, rules("later", 3), [("shared0", won("later"))])
        chroma.start()
        waiting.result()
    assert (len(reader.rules()), reader.get("shared0").wins) == (4, 41)
    assert reader.snapshot().search("later a1", 2) == memory.snapshot().search("later a1", 2)

    memory.purge()
    memory.add("A fresh start.")
    assert [rule.text for rule in reader.rules()] == ["A fresh start."]

    chroma.kill()
    monkeypatch.setattr(places, "RETRY_SECONDS", 0.2)
    with pytest.raises(StorageError, match="Cannot use the Chroma server"):
        memory.add("Too late.")


@pytest.mark.parametrize(
    ("status", "message"), [(401, "Set MPR_CHROMA_TOKEN"), (404, "not a Chroma"), (200, "Cannot")]
)
def test_the_token_is_sent_and_never_shown(monkeypatch, status, message):
    received = []

    class Echo(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(self.headers["Authorization"])
            self.send_response(status if len(received) == 1 else 500)
            self.end_headers()
            self.wfile.write(received[-1].encode())

        def log_message(self, *args):
            pass

    monkeypatch.setenv("MPR_CHROMA_TOKEN", "hunter2")
    monkeypatch.setattr(places, "FIRST_RETRY_SECONDS", 0)
    with HTTPServer(("127.0.0.1", 0), Echo) as echo:
        threading.Thread(target=echo.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises((InputError, StorageError), match=message) as caught:
            memory_at(f"http://127.0.0.1:{echo.server_port}").snapshot()
        echo.shutdown()
    assert set(received) == {"Bearer hunter2"} and "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url", ["http://me:hunter2@localhost", "http://localhost:hunter2", "a3://b", Path("http://h:1")]
)
def test_a_bad_url_is_refused_unseen(url):
    with pytest.raises(InputError, match="URL") as caught:
        RuleMemory(url)
    assert "hunter2" not in str(caught.value)
