import json

import pytest
from fake_embeddings import WordEmbeddings
from places import SAMPLES
from typer.testing import CliRunner

from mpr.cli.rules import app
from mpr.conversations.store import Conversations, beside
from mpr.errors import InputError
from mpr.memory.store.memory import RuleMemory
from mpr.rule import Evidence, Record, StoredRule

SAMPLE = SAMPLES / "pack-v1.yaml"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPR_MEMORY", "memory")


def rules(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def listed(*args):
    return json.loads(rules("list", "--json", *args))


def test_a_rule_from_add_to_purge():
    assert "is enforced" in rules("add", "No refunds.", "--action", "refund")
    [rule] = listed()
    assert (rule["effect"], rule["source"], rule["confidence"]) == ("forbid", "user", 0.5)
    assert "forbid refund" in rules("list")
    rules("retire", rule["id"][:4], "--reason", "Policy changed.")
    assert listed() == [] and len(listed("--all")) == 1
    assert "is enforced" in rules("approve", rule["id"])
    assert "2. retired: Policy changed." in rules("show", rule["id"])
    with pytest.raises(InputError, match=r"1 rule .*--yes"):
        rules("purge")
    assert "Deleted 1 rule" in rules("purge", "--yes")
    with pytest.raises(InputError, match="no memory"):
        rules("list")


def test_packs_move_rules_between_namespaces():
    assert "only advise" in rules("import", SAMPLE)
    assert {rule["status"] for rule in listed()} == {"advisory"}
    assert "enforced 2" in rules("import", SAMPLE, "--enforce")
    assert "3 rules" in rules("export", "out.yaml")
    rules("import", "out.yaml", "--enforce", "--namespace", "b")
    assert [r["status"] for r in listed("--namespace", "b")] == [r["status"] for r in listed()]
    assert "Checked 3 rules" in rules("check")


def test_show_gives_history_and_evidence_as_text_whatever_the_embedder():
    rule = StoredRule(id="r1", text="[red]Go\x1b[2J", reason="Proposed.", episodes=("e7",))
    evidence = Evidence(episode="e8", task="t", actor="lexical", won=True, fired=4)
    RuleMemory("memory", embeddings=WordEmbeddings()).write([rule], [("r1", evidence)])
    shown = rules("show", "r1")
    assert all(part in shown for part in ("[red]Go\\x1b[2J", "Proposed.", "e7", "lexical"))
    assert "\x1b[2J" not in shown + rules("list") + rules("approve", "r1")
    assert json.loads(rules("show", "r1", "--json"))["evidence"][0]["fired"] == 4


@pytest.mark.parametrize(
    ("args", "message"),
    [
        *[([name], "no memory") for name in ("list", "check", "purge")],
        *[([name, "x"], "no memory") for name in ("show", "approve", "retire", "export")],
        (["import", "missing.yaml"], "Cannot read the pack"),
        (["add", "Text.", "--effect", "ban"], "effect is not valid"),
        (["add", "Text.", "--when", "step >"], "not valid CEL"),
        (["add", "Text.", "--action", "refund", "--when", ""], "is empty"),
    ],
)
def test_a_refusal_creates_nothing(tmp_path, args, message):
    with pytest.raises(InputError, match=message):
        rules(*args)
    assert not list(tmp_path.iterdir())


def test_the_memory_must_be_named(monkeypatch):
    monkeypatch.delenv("MPR_MEMORY")
    with pytest.raises(InputError, match="--memory"):
        rules("list")


def test_a_pack_from_alfworld_is_checked_against_it(shared, tmp_path):
    rule = "{text: Go., effect: forbid, action: fly, environment: alfworld}"
    (tmp_path / "pack.yaml").write_text(f"format: 1\nrules:\n  - {rule}\n")
    with pytest.raises(InputError, match="line 3: Unknown action `fly`"):
        rules("import", "pack.yaml", "--data", shared / "alfworld")
    assert not (tmp_path / "memory").exists()


def test_purge_deletes_the_namespaces_conversations_too(tmp_path):
    rules("add", "Be brief.", "--memory", "kept")
    recorded = Conversations(beside(tmp_path / "kept"))
    ours, theirs = recorded.claim("default", "a"), recorded.claim("other", "b")
    assert "its conversations" in rules("purge", "--yes", "--memory", "kept")
    assert not ours.exists() and theirs.exists()


def test_a_pack_is_synced_and_rolled_back(tmp_path):
    pack = tmp_path / "shop.yaml"
    pack.write_text(SAMPLE.read_text())
    rules("import", pack, "--enforce", "--by", "support")
    [first] = json.loads(rules("versions", "--json"))
    pack.write_text(SAMPLE.read_text().replace("> 100", "> 50"))
    difference = rules("import", pack, "--sync", "--dry-run")
    assert "now: forbid refund when action.args.amount > 50" in difference
    assert "still enforced (forbid refund when action.args.amount > 100)" in rules("import", pack)
    assert "Changed 2 rules" in rules("import", pack, "--sync")
    rules("rollback", first["version"][:8])
    refunds = [(rule["when"], rule["status"]) for rule in listed() if rule["action"] == "refund"]
    assert refunds == [("action.args.amount > 100", "enforced")]
    assert "support" in rules("versions")


def test_show_says_who_decided_and_what_a_rule_did_on_history():
    memory = RuleMemory("memory")
    rule = StoredRule(id="r1", text="No.", effect="forbid", action="refund")
    memory.write([rule.model_copy(update={"record": Record(failed_stopped=3, failed=9)})])
    memory.mark("r1", "c1", "call1", False, by="audit")
    rules("edit", "r1", "--text", "No refunds.")
    rules("approve", "r1", "--ask", "--by", "support")
    shown = rules("show", "r1")
    parts = ("ask refund", "(support, 20", "3 of 9 failed runs", "wrong: call1 in c1 (audit")
    assert all(part in shown for part in parts)


def test_the_list_shows_a_record_from_logs():
    record = Record(failed=9, failed_stopped=7, passed=5)
    rule = StoredRule(id="r1", text="No.", source="mined", status="advisory", record=record)
    RuleMemory("memory", embeddings=WordEmbeddings()).write([rule])
    assert "stops 7 failed" in rules("list")
