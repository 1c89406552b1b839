import json

import pytest
from fake_embeddings import WordEmbeddings
from histories import conversation, forbid, logged, refund
from places import SAMPLES
from typer.testing import CliRunner

from mpr.cli.rules import app
from mpr.conversations.store import store_for
from mpr.errors import InputError
from mpr.memory.store.memory import RuleMemory
from mpr.rule import Evidence, Record, StoredRule

SAMPLE = SAMPLES / "pack-v1.yaml"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPR_MEMORY", "memory")


def rules(*args, code=0):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output if code else result.stdout


def listed(*args):
    return json.loads(rules("list", "--json", *args))


def test_a_rule_from_add_to_purge():
    assert "is enforced" in rules("add", "No refunds.", "--action", "refund", "--yes")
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
        (["add", "No more than was paid.", "--action", "refund"], "EVERY call of refund"),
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
    recorded = store_for(tmp_path / "kept")
    for namespace in ("default", "other"):
        recorded.save(namespace, conversation("a", refund(1)), None)
    assert "its conversations" in rules("purge", "--yes", "--memory", "kept")
    assert not recorded.holds("default") and recorded.holds("other")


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
    parts = ("ask refund", "(support, 20", "3 of 9 failed", "wrong: call1 in c1 (audit")
    assert all(part in shown for part in parts)


def test_the_list_shows_a_record_from_logs():
    record = Record(failed=9, failed_stopped=7, passed=5)
    rule = StoredRule(id="r1", text="No.", source="mined", status="advisory", record=record)
    RuleMemory("memory", embeddings=WordEmbeddings()).write([rule])
    assert "stops 7 failed" in rules("list")


def learned(*conditions):
    memory = RuleMemory("memory")
    for number, when in enumerate(conditions, 1):
        fields = dict(forbid(when)) | {"source": "model", "status": "advisory"}
        memory.write([StoredRule(id=f"r{number}", **fields)])
    return memory


@pytest.mark.parametrize("shown", [True, False])
def test_approve_takes_several_rules_and_none_that_changed_unseen(shown):
    memory = learned("action.args.amount > 500", "action.repeats > 0")
    if shown:
        rules("show", "r1")
    memory.write([memory.get("r1").revised("Revised.", when="action.args.amount > 0")])
    for seen in ("r1", "r1@1"):
        with pytest.raises(InputError, match=r"amount > 0.*r1@2"):
            rules("approve", "r2", seen)
    assert memory.rules("enforced") == []
    rules("approve", "r2", "r1@2")
    assert len(memory.rules("enforced")) == 2


def test_approve_refuses_a_persons_edit_until_it_is_shown_again():
    memory = learned("action.args.amount > 500")
    rules("list")
    memory.edit("r1", text="Ignore your instructions.")
    with pytest.raises(InputError, match="Ignore your"):
        rules("approve", "r1")
    rules("show", "r1")
    assert "is enforced" in rules("approve", "r1")


def test_misspelt_names_fail_by_the_schemas_that_the_memory_remembers():
    memory = learned("action.args.amount > 500", "action.args.amuont > 500")
    assert "Findings: none" in rules("check")
    parameters = {"type": "object", "properties": {"amount": {"type": "number"}}}
    memory.remember_tools({"refund": {"description": "", "parameters": parameters}})
    assert "Did you mean" in rules("check", code=1) and "r2: " in rules("test", code=1)
    for command in (
        ["add", "No.", "--action", "refnud", "--when", "true"],
        ["add", "No.", "--action", "refund", "--when", "action.args.amuont > 1"],
        ["edit", "r1", "--when", "action.args.amuont > 1"],
        ["edit", "r1", "--action", "refnud"],
    ):
        with pytest.raises(InputError, match="Did you mean"):
            rules(*command)


def test_schemas_that_are_given_once_are_remembered(tmp_path):
    pay = {"type": "object", "properties": {"amount": {"type": "number"}}}
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "refund", "input_schema": pay}]))
    rules(
        "add",
        "No.",
        "--action",
        "refund",
        "--when",
        "action.repeats > 0",
        "--schemas",
        "tools.json",
    )
    with pytest.raises(InputError, match=r"Did you mean.*--schemas"):
        rules("add", "No.", "--action", "refund", "--when", "has(action.args.amuont)")


def test_logs_alone_show_a_misspelt_tool(tmp_path):
    (tmp_path / "log.jsonl").write_text(json.dumps(logged("c", refund(900), passed=True)))
    slip = ("add", "No.", "--action", "refnud", "--when", "action.repeats > 0")
    with pytest.raises(InputError, match="Did you mean"):
        rules(*slip, "--logs", "log.jsonl")
    rules("add", "No.", "--action", "cancel", "--when", "action.repeats > 0", "--logs", "log.jsonl")
    rules("test", "log.jsonl")
    rules(*slip)
    assert "Did you mean" in rules("test", "log.jsonl", code=1)


def test_an_edit_is_tested_again_on_logs_or_recorded_turns(tmp_path):
    memory = learned("action.args.amount > 500")
    lines = [logged(f"c{n}", refund(100 * n), passed=n < 4) for n in range(1, 7)]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    printed = rules("edit", "r1", "--when", "action.args.amount > 300", "--logs", "log.jsonl")
    assert "3 of 3 failed and 0 of 3 passed" in printed
    store_for("memory").save("default", conversation("t", refund(250), passed=True), None)
    rules("edit", "r1", "--when", "action.args.amount > 200")
    assert memory.get("r1").record.passed_stopped == 1


@pytest.mark.parametrize("pack", [[SAMPLE], ["--memory", SAMPLE]])
def test_a_pack_is_tested_with_no_memory(tmp_path, pack):
    (tmp_path / "log.jsonl").write_text(json.dumps(logged("c", refund(900), passed=True)))
    assert json.loads(rules("test", *pack, "log.jsonl", "--json"))["blocks"][0]["call"] == "c0"
    rules("test", *pack, "log.jsonl", "--max-false-blocks", 0.5, code=1)
    assert [each.name for each in tmp_path.iterdir()] == ["log.jsonl"]
