"""What each release stored opens whole."""

import json
import os
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor

import chromadb
import pytest
from places import SAMPLES

from mpr.memory.store import chroma as chroma_module
from mpr.memory.store import legacy

from .test_store import contents, memory_at, played
from .test_store_faults import exit_code, started

VERSIONS = {1: "4de19c502da75eb6", 2: "e067af40de03e75f"}


def unpacked(number, folder):
    with zipfile.ZipFile(SAMPLES / f"memory-v{number}.zip") as sample:
        sample.extractall(folder)
    return folder


def whole(memory):
    snapshot = memory.snapshot()
    parts = snapshot.history, snapshot.evidence, snapshot.marks
    rules = {id: (rule, *(part(id) for part in parts)) for id, rule in snapshot.rules.items()}
    vectors = {text: vector.tobytes() for text, vector in snapshot.vectors.items()}
    return snapshot.version, rules, vectors, snapshot.plans, memory.versions()


@pytest.fixture
def old_memory(request, tmp_path):
    """Opens a sample of an old format, in a folder or copied to a server."""
    place, number = request.param
    folder = unpacked(number, tmp_path / "m")
    if place == "folder":
        return lambda **options: memory_at(folder, **options)
    remote = request.getfixturevalue("remote")
    names = map(legacy.collection_names, ("default", remote().namespace))
    with chromadb.PersistentClient(folder) as old, chromadb.HttpClient(remote().location) as new:
        for source, target in zip(*names, strict=True):
            table = old.get_collection(source, embedding_function=None)
            rows = table.get(include=["embeddings", "metadatas"])
            index = {"hnsw": {"space": "ip"}}
            copy = new.create_collection(
                target, configuration=index, metadata=table.metadata, embedding_function=None
            )
            copy.add(rows["ids"], rows["embeddings"], rows["metadatas"])
            for note in folder.glob(".spool/*.json") if source.endswith("log") else ():
                copy.add([note.name], [[0.5]], [{"batch": note.read_text()}])
    return remote


def samples(*numbers):
    given = [(place, number) for place in ("folder", "server") for number in numbers]
    return pytest.mark.parametrize("old_memory", given, indirect=True, ids=str)


@samples(1, 2)
def test_a_migration_changes_nothing_and_counts_no_episode_twice(old_memory):
    before = whole(old_memory(frozen=True))
    assert before[0] in VERSIONS.values()
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: whole(old_memory()), range(3))) == [before] * 3
    assert whole(old_memory(frozen=True)) == before
    memory = old_memory()
    [id] = [rule.id for rule in memory.rules() if rule.wins]
    [won] = [each for each in memory.snapshot().evidence(id) if each.won]
    memory.write(evidence=[(id, won)])
    assert memory.snapshot().version == before[0]
    memory.retire(id)
    assert [change.after.status for change in memory.rollback(before[0])] == ["enforced"]
    memory.note([(id, won.model_copy(update={"won": False, "late": True}))])
    memory.close()
    rule = old_memory().get(id)
    assert (rule.wins, rule.losses) == (0, before[1][id][0].losses + 1)
    memory.purge()
    assert not old_memory().rules()


@samples(2)
def test_a_verdict_that_comes_before_the_old_evidence_is_read_counts_once(old_memory):
    [rule] = old_memory().rules("enforced")
    [won] = old_memory(frozen=True).snapshot().evidence(rule.id)
    memory = old_memory()
    memory.note([(rule.id, won.model_copy(update={"won": False, "late": True}))])
    memory.close()
    assert [(each.wins, each.losses) for each in old_memory().rules("enforced")] == [(0, 1)]


def migrate_and_die(location, options, step):
    done = getattr(chroma_module, step)
    setattr(chroma_module, step, lambda *a: (done(*a), signal.raise_signal(signal.SIGKILL)))
    memory_at(location, **options).snapshot()


@samples(2)
def test_a_migration_that_is_killed_loses_nothing(old_memory):
    frozen = old_memory(frozen=True)
    before, options = whole(frozen), {"namespace": frozen.namespace, "database": frozen.database}
    for step in ("_put_rows", "_put_summaries"):
        child = started(migrate_and_die, frozen.location, options, step)
        assert exit_code(child) == -signal.SIGKILL
        assert whole(old_memory(frozen=True)) == before
    assert whole(old_memory()) == before


@pytest.mark.parametrize("how", ["frozen", "read-only"])
def test_an_old_folder_that_may_not_change_opens_as_it_is(tmp_path, monkeypatch, how):
    before = contents(unpacked(1, tmp_path))
    if how == "read-only":
        monkeypatch.setattr(os, "access", lambda *_, **__: False)
    snapshot = memory_at(tmp_path, frozen=how == "frozen").snapshot()
    rule = snapshot.search("refund more", 1)[0][0]
    assert (snapshot.version, rule.constraint, rule.wins) == (VERSIONS[1], True, 1)
    assert snapshot.evidence(rule.id) and contents(tmp_path) == before


def test_each_namespace_of_an_old_folder_migrates_and_older_releases_are_told(tmp_path):
    assert len(memory_at(unpacked(1, tmp_path), namespace="other").rules()) == 1
    assert json.loads((tmp_path / "mpr-memory.json").read_text())["format"] == 3
    assert len(memory_at(tmp_path).rules()) == 3
    with chromadb.PersistentClient(tmp_path) as client:
        log = client.get_collection(legacy.collection_names("default")[0])
        assert log.metadata["format"] == 3
        assert json.loads(log.get()["metadatas"][-1]["batch"]) == {"format": 3}
        assert client.get_collection("mpr.default.rules").count() == 3


def test_evidence_that_was_left_in_a_spool_is_counted_once(tmp_path):
    frozen = memory_at(unpacked(1, tmp_path), frozen=True)
    [rule] = [each for each in frozen.rules() if each.wins]
    entries = [*frozen.snapshot().evidence(rule.id), played("spooled")]
    note = {"revisions": [], "evidence": [[rule.id, each.model_dump()] for each in entries]}
    (tmp_path / ".spool").mkdir(exist_ok=True)
    (tmp_path / ".spool" / "1-a_.json").write_text(json.dumps(note))
    for frozen in (True, False, True):
        memory = memory_at(tmp_path, frozen=frozen)
        assert memory.get(rule.id).wins == 2
        assert len(memory.snapshot().evidence(rule.id)) == len(entries)
    assert not list(tmp_path.glob(".spool/*"))


def test_the_format_2_sample_has_all_its_fields(tmp_path):
    snapshot = memory_at(unpacked(2, tmp_path)).snapshot()
    [rule] = snapshot.executable
    assert (rule.effect, rule.by, rule.wins, rule.record.failed_stopped) == ("ask", "sample", 1, 3)
    assert (len(rule.blocks), len(rule.allows), len(snapshot.marks(rule.id))) == (1, 2, 1)


def test_the_format_3_sample_opens_whole_and_takes_writes(tmp_path):
    snapshot = memory_at(unpacked(3, tmp_path), frozen=True).snapshot()
    several, reply = sorted(snapshot.executable, key=lambda rule: -len(rule.actions))
    assert snapshot.version == "39b5558e6705bb9f" and list(snapshot.tools) == ["refund"]
    assert (several.actions, reply.action) == (("refund", "cancel"), "(reply)") and several.passage
    assert [rule.threads for rule in snapshot.rules.values() if rule.threads] == [("t1",)]
    assert (len(snapshot.evidence(several.id)), len(snapshot.marks(several.id))) == (2, 1)
    memory = memory_at(tmp_path)
    memory.note([(several.id, played("later"))])
    assert (memory.retire(several.id).wins, memory.get(several.id).losses) == (2, 1)
