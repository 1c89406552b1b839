import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from fake_embeddings import WordEmbeddings

from mpr.errors import InputError, StorageError
from mpr.memory.store import places
from mpr.memory.store.memory import RuleMemory
from mpr.rule import Evidence, Rule, StoredRule

NO_REFUNDS = Rule(text="No big refunds.", effect="forbid", action="refund", when="step > 1")


def memory_at(location=None, **options):
    return RuleMemory(location, **{"embeddings": WordEmbeddings(), **options})


def learned(id, text="Check the order first.", **fields):
    return StoredRule(**{"id": id, "text": text, "source": "model", "status": "advisory", **fields})


def played(episode, won=True):
    return Evidence(episode=episode, task="task", actor="actor", won=won)


def contents(root):
    return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in root.rglob("*") if p.is_file()}


def test_a_repeated_write_changes_nothing_and_others_see_the_same(tmp_path):
    memory, reader = memory_at(tmp_path), memory_at(tmp_path)
    assert not reader.snapshot().rules and not list(tmp_path.iterdir())
    batch = [learned("a", wins=9)], [("a", played("e1")), ("a", played("e2", won=False))]
    memory.write(*batch)
    first = reader.snapshot()
    memory_at(tmp_path).write(*batch)
    memory.write(evidence=[("a", played("e1", won=False))])
    assert reader.snapshot() is first
    assert (first.rules["a"].wins, first.rules["a"].losses) == (1, 1)
    memory.write(evidence=[("a", played("e3"))])
    assert (first.rules["a"].wins, reader.snapshot().rules["a"].wins) == (1, 2)
    assert first.version != reader.snapshot().version == memory.snapshot().version


def test_version_and_scores_depend_on_content_alone(tmp_path):
    a, b = learned("a"), learned("b", "Ask for the order number.", effect="forbid", action="x")
    on_disk, in_process = memory_at(tmp_path), memory_at()
    on_disk.write([a, b], [("b", played("e1")), ("b", played("e2"))])
    in_process.write([b], [("b", played("e2"))])
    in_process.write([a])
    in_process.write(evidence=[("b", played("e1"))])
    one, other = memory_at(tmp_path).snapshot(), in_process.snapshot()
    assert one.version == other.version and list(one.rules) == list(other.rules)
    assert one.search("the order", 2) == other.search("the order", 2)
    assert one.executable == other.executable == (one.rules["b"],)
    assert one.evidence("b") == other.evidence("b")


def test_an_unchanged_folder_is_not_opened(tmp_path, monkeypatch):
    memory = memory_at(tmp_path)
    memory.add("Be brief.")
    before = memory.snapshot()
    monkeypatch.setattr(places, "_open", None)
    assert memory.snapshot() is before


@pytest.mark.parametrize("order", [1, -1])
def test_a_person_outranks_the_gate_that_did_not_see_them(order):
    rule, memory = learned("a"), memory_at()
    promoted = rule.revised("gate", status="enforced")
    rivals = [
        promoted,
        promoted.revised("gate"),
        rule.revised("no", status="retired", approved=True),
    ]
    for revision in [rule, *rivals[::order]]:
        memory.write([revision])
    assert memory.get("a").status == "retired"
    assert [each.revision for each in memory.snapshot().history("a")] == [1, 2, 2, 3]


def test_threads_lose_nothing(tmp_path):
    memory = memory_at(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: memory.write([learned("a")], [("a", played(f"e{n}"))]), range(8)))
    assert memory_at(tmp_path).get("a").wins == 8


def test_frozen_reads_once_and_touches_nothing(tmp_path):
    writer = memory_at(tmp_path)
    writer.note([(writer.add("Be brief.").id, played("e1"))])
    writer.close()
    before = contents(tmp_path)
    frozen = memory_at(tmp_path, frozen=True)
    assert frozen.snapshot().search("brief", 1)[0][0].text == "Be brief."
    assert [len(frozen.snapshot().evidence(rule.id)) for rule in frozen.rules()] == [1]
    for change in (frozen.write, frozen.purge, lambda: frozen.add("More.")):
        with pytest.raises(InputError, match="frozen"):
            change()
    assert contents(tmp_path) == before
    writer.add("Be kind.")
    assert len(frozen.rules()) == 1


def test_frozen_needs_the_memory_and_the_namespace(tmp_path):
    with pytest.raises(InputError, match=r"no memory at .*mpr learn"):
        memory_at(tmp_path / "typo", frozen=True).snapshot()
    assert not list(tmp_path.iterdir())
    memory_at(tmp_path).write()
    assert memory_at(tmp_path, frozen=True).rules() == []
    with pytest.raises(InputError, match="namespace 'other'"):
        memory_at(tmp_path, namespace="other", frozen=True).snapshot()


def test_what_is_not_a_memory_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for location, message in [(tmp_path, "other files"), (tmp_path / "notes.txt", "not a folder")]:
        for use in (RuleMemory.write, RuleMemory.snapshot, RuleMemory.purge):
            with pytest.raises(InputError, match=message):
                use(memory_at(location))
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
    (tmp_path / "mpr-memory.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(InputError, match=r"format 4.*Upgrade"):
        memory_at(tmp_path).snapshot()


def test_a_damaged_database_is_never_an_empty_memory(tmp_path):
    memory_at(tmp_path).add("Be brief.")
    (tmp_path / "chroma.sqlite3").write_bytes(b"rubbish" * 1000)
    with pytest.raises(StorageError, match="Cannot read"):
        memory_at(tmp_path, frozen=True).snapshot()


def test_another_embedder_is_refused_only_where_it_is_needed(tmp_path):
    id = memory_at(tmp_path / "m").add(NO_REFUNDS).id
    other = WordEmbeddings(64)
    memory = memory_at(tmp_path / "m", embeddings=other)
    default = RuleMemory(tmp_path / "m").snapshot()
    for use in (memory.snapshot, lambda: memory.add("New."), lambda: default.search("x", 1)):
        with pytest.raises(InputError, match=r"made with the embedder WordEmbeddings \(256"):
            use()
    assert memory.retire(id).status == "retired"
    assert memory.approve(id).status == "enforced"
    assert memory.export_pack(tmp_path / "pack.yaml") == 1
    assert other.calls == 0


@pytest.mark.parametrize("name", ["default", "../Ünï code/\0" + "x" * 600])
def test_namespaces_are_apart_and_a_purge_leaves_no_text(tmp_path, name):
    memory, watcher = memory_at(tmp_path, namespace=name), memory_at(tmp_path, namespace=name)
    memory.mark(memory.add("The password is swordfish.").id, "swordfish", "c1", True)
    memory_at(tmp_path, namespace="").add("Keep this.")

    def on_disk():
        return any(b"swordfish" in data for data, _ in contents(tmp_path).values())

    assert on_disk() and len(watcher.rules()) == 1
    memory.purge()
    assert not on_disk() and memory.rules() == []
    memory.add("A fresh start.")
    assert [rule.text for rule in watcher.rules()] == ["A fresh start."]
    assert [rule.text for rule in memory_at(tmp_path, namespace="").rules()] == ["Keep this."]


def test_no_stray_process_memory_reaches_the_folder(tmp_path):
    memory_at(tmp_path).add("Be brief.")
    empty_indexes = [*tmp_path.glob("*/data_level0.bin"), *tmp_path.glob("*/length.bin")]
    assert len(empty_indexes) == 4
    assert not any(any(file.read_bytes()) for file in empty_indexes)


def test_duplicates_merge_and_become_the_users():
    memory = memory_at()
    assert memory.add("Be  brief.") == memory.add(" be BRIEF. ")
    assert memory.add("Do not be brief.").revision == 1
    memory.write([learned("a", **NO_REFUNDS.model_dump(), status="retired")])
    mine = memory.add(NO_REFUNDS.model_copy(update={"when": "step>1"}))
    assert (mine.id, mine.constraint, mine.approved) == ("a", True, True)
    assert memory.add(NO_REFUNDS, enforce=False).status == "advisory"
    assert len(memory.rules()) == 3


def test_adding_never_overwrites_a_rule_that_was_revised_into_another():
    memory = memory_at()
    first = memory.add(NO_REFUNDS)
    memory.write([first.revised("narrowed", when="step > 5")])
    assert memory.add(NO_REFUNDS).id != first.id
    assert memory.get(first.id).when == "step > 5"


@pytest.mark.parametrize("rule", ["", "x" * 601, Rule(text="x", effect="forbid", when="stpe > 1")])
def test_a_bad_rule_creates_nothing(tmp_path, rule):
    with pytest.raises(InputError):
        memory_at(tmp_path / "m").add(rule)
    assert not list(tmp_path.iterdir())


def test_ids_may_be_shortened():
    memory = memory_at()
    memory.write([learned("r12"), learned("r13")])
    memory.write([learned("r2x")])
    assert memory.get("r2").id == "r2x"
    for id, message in [("r1", "2 ids start"), ("z", "No rule"), ("", "No rule")]:
        with pytest.raises(InputError, match=message):
            memory.get(id)
