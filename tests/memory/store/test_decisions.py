"""What people do with rules: edits, marks, packs as code and rollbacks."""

import getpass
import json

import pytest

from mpr.conversations.store import store_for
from mpr.errors import InputError
from mpr.memory.store import memory as memory_module
from mpr.rule import Record, Rule, StoredRule

from .test_store import NO_REFUNDS, learned, memory_at, played

REFUND = {"text": "No big refunds.", "effect": "forbid", "action": "refund", "when": "step > 1"}
CANCEL = {"text": "Never cancel.", "effect": "forbid", "action": "cancel"}
BRIEF = {"text": "Be brief."}


@pytest.fixture
def pack(tmp_path):
    def write(*rules, file="shop.yaml", **top):
        (tmp_path / file).write_text(json.dumps({"format": 1, **top, "rules": rules}))
        return tmp_path / file

    return write


def active(memory):
    return {(r.text, r.when, r.status) for r in memory.rules() if r.status != "retired"}


def test_a_decision_is_signed_and_the_signature_is_no_part_of_the_version():
    one, other = memory_at(), memory_at()
    rule = one.add(NO_REFUNDS)
    assert rule.by == getpass.getuser() and rule.at
    assert other.add(NO_REFUNDS, by="support").by == "support"
    assert one.snapshot().version == other.snapshot().version
    assert one.approve(rule.id, by="late") == rule
    assert one.retire(rule.id, by="audit").by == "audit"
    assert not rule.revised("By the gate.").by
    with pytest.raises(InputError, match="--by"):
        one.approve(rule.id, by=" ")


def test_an_edit_keeps_the_id_and_the_power_and_drops_a_stale_record():
    memory, record = memory_at(), Record(failed_stopped=2, failed=3)
    memory.write([learned("a", **REFUND, status="enforced", record=record)])
    assert memory.edit("a", text="Refund little.").record == record
    rule = memory.edit("a", when="step > 2")
    assert (rule.status, rule.approved, rule.revision, rule.record) == ("enforced", False, 3, None)
    assert memory.edit("a", when="step > 2") == rule
    for fields in ({"when": "stpe > 2"}, {"when": "", "action": ""}, {"effect": "ban"}):
        with pytest.raises(InputError):
            memory.edit("a", **fields)
    assert memory.edit("a", effect="advise").status == "advisory"


def test_an_edit_is_tested_on_the_recorded_turns_and_keeps_the_examples_that_hold(tmp_path):
    memory, store = memory_at(tmp_path / "m"), store_for(tmp_path / "m")
    for amount in (5, 700, 2000):
        call = {"type": "call", "id": "1", "name": "refund", "args": {"amount": amount}}
        events = [call | {"status": "ok", "result": "Paid."}]
        store.save("default", {"id": f"t{amount}", "events": events, "passed": amount < 500})
    examples = [{"args": {"amount": amount}} for amount in (5, 700, 2000)]
    limit = REFUND | {"when": "action.args.amount > 500"}
    memory.write([learned("a", **limit, allows=examples[:1], blocks=examples[1:])])
    rule = memory.edit("a", when="action.args.amount > 1000")
    assert (rule.record.failed_stopped, rule.record.failed, rule.record.passed) == (1, 2, 1)
    assert [each.args["amount"] for each in (*rule.allows, *rule.blocks)] == [5, 2000]
    memory.export_pack(tmp_path / "rules.yaml")
    assert len(memory_at().import_pack(tmp_path / "rules.yaml").added) == 1


def test_only_a_rule_that_stops_calls_can_be_made_to_ask():
    memory = memory_at()
    memory.write([learned("a", **REFUND), learned("b", **REFUND | {"effect": "prefer"})])
    rule = memory.approve("a", effect="ask")
    assert (rule.effect, rule.status, rule.approved) == ("ask", "enforced", True)
    with pytest.raises(InputError, match="names no calls to stop"):
        memory.approve("b", effect="ask")


def test_the_latest_mark_counts_even_from_a_slow_clock(tmp_path, monkeypatch):
    memory = memory_at(tmp_path)
    id = memory.add(NO_REFUNDS).id
    memory.mark(id, "c1", "call1", True)
    monkeypatch.setattr(memory_module, "now", lambda: "2001-01-01T00:00:00.000000+00:00")
    memory.mark(id[:4], "c1", "call1", False, by="audit")
    [mark] = memory_at(tmp_path).snapshot().marks(id)
    assert (mark.right, mark.by) == (False, "audit")
    with pytest.raises(InputError, match="True or False"):
        memory.mark(id, "c1", "call1", "no")


def test_a_sync_revises_adds_and_retires_only_the_packs_rules(pack):
    memory = memory_at()
    own = memory.add("Be kind.")
    memory.import_pack(pack(REFUND, CANCEL), enforce=True)
    [refund] = [rule for rule in memory.rules() if rule.action == "refund"]
    edited = REFUND | {"text": "Refund little.", "when": "step > 2"}
    new = pack(edited, CANCEL | {"text": "Never ship.", "action": "ship"}, {"text": "Be kind."})
    before = memory.snapshot()
    assert len(memory.sync_pack(new, dry_run=True)) == 3 and memory.snapshot() is before
    assert len(memory.sync_pack(new)) == 3 and memory.sync_pack(new) == []
    assert memory.get(refund.id).when == "step > 2" and memory.get(refund.id).constraint
    assert active(memory) == {
        ("Refund little.", "step > 2", "enforced"),
        ("Never ship.", None, "enforced"),
        ("Be kind.", None, "advisory"),
    }
    memory.sync_pack(pack(CANCEL))
    assert active(memory) == {("Never cancel.", None, "enforced"), (own.text, None, "advisory")}


def test_a_sync_enforces_no_more_than_a_person_did(pack):
    memory = memory_at()
    [change] = memory.sync_pack(pack(REFUND))
    assert change.after.status == "advisory"
    memory.approve(change.after.id)
    memory.sync_pack(pack(REFUND | {"when": "step > 2"}, CANCEL))
    assert [rule.when for rule in memory.rules("enforced")] == ["step > 2"]


def test_a_rule_stays_while_any_pack_has_it(pack):
    memory = memory_at()
    memory.import_pack(pack(CANCEL, name="a"), enforce=True)
    memory.import_pack(pack(CANCEL, name="b"), enforce=True)
    memory.sync_pack(pack(name="a"))
    assert len(memory.rules("enforced")) == 1
    memory.sync_pack(pack(name="b", file="renamed.yaml"))
    assert not active(memory)


def test_rules_that_format_1_imported_are_the_packs_too(pack):
    memory = memory_at()
    reason = "Imported from shop.yaml."
    memory.write([StoredRule(id="a", **REFUND, status="enforced", approved=True, reason=reason)])
    new = pack(REFUND | {"when": "step > 2"})
    assert [rule.id for rule in memory.import_pack(new).outdated] == ["a"]
    memory.sync_pack(new)
    assert active(memory) == {("No big refunds.", "step > 2", "enforced")}


@pytest.mark.parametrize("stored", [False, True])
def test_a_rollback_returns_to_any_version_that_was_seen(tmp_path, stored):
    memory = memory_at(tmp_path if stored else None)
    memory.write([learned("a", **REFUND, status="enforced")])
    memory.note([("a", played("e1"))])
    seen = memory.snapshot().version
    memory.note([("a", played("e2"))])
    memory.approve("a", by="support")
    extra = memory.add("Be brief.")
    latest = memory.snapshot().rules_version
    assert len(memory.rollback(seen[:6], by="audit")) == 2 and memory.rollback(seen) == []
    rule = memory.get("a")
    assert (rule.status, rule.approved, rule.revision, rule.wins) == ("enforced", False, 3, 2)
    assert memory.get(extra.id).status == "retired"
    assert [each.by for each in memory.versions()] == ["", "support", getpass.getuser(), "audit"]
    assert memory.versions()[-1].version == memory.snapshot().version
    memory.write([rule.revised("By the gate.", status="advisory")])
    assert memory.get("a").status == "advisory"
    memory.rollback(latest)
    assert memory.get("a").approved and memory.get(extra.id).active
    for version, message in [("", "at least 4"), ("zzzz", "never had")]:
        with pytest.raises(InputError, match=message):
            memory.rollback(version)


@pytest.mark.parametrize(
    "decide",
    [
        lambda memory, id: memory.retire(id, "No longer."),
        lambda memory, id: memory.edit(id, when="step > 9"),
        lambda memory, id: memory.edit(id, text="Refund little."),
        lambda memory, id: memory.edit(id, effect="advise"),
        lambda memory, id: memory.approve(id, effect="ask"),
        lambda memory, id: memory.rollback(memory_at().snapshot().version),
    ],
)
@pytest.mark.parametrize("way", ["add", "import"])
def test_a_restart_undoes_no_decision(decide, way, pack):
    memory = memory_at()

    def start():
        memory.add(NO_REFUNDS) if way == "add" else memory.import_pack(pack(REFUND), enforce=True)

    start()
    decide(memory, memory.rules()[0].id)
    decided = memory.snapshot()
    start()
    assert memory.snapshot() is decided
    revived = memory.add(NO_REFUNDS, revive=True)
    assert (revived.text, revived.when, revived.constraint) == ("No big refunds.", "step > 1", True)


def test_a_restart_keeps_an_approval_and_takes_what_the_program_has_changed(caplog):
    memory = memory_at()
    id = memory.add(NO_REFUNDS, enforce=False).id
    memory.approve(id, by="support")
    assert memory.add(NO_REFUNDS, enforce=False).status == "enforced"
    assert "as support left it" in caplog.text
    reworded = NO_REFUNDS.model_copy(update={"text": "Refund little."})
    for _ in range(2):
        rule = memory.add(reworded, enforce=False)
        assert (rule.text, rule.status, rule.revision) == ("Refund little.", "enforced", 3)


def test_a_rule_that_a_pack_dropped_may_move_into_code(pack):
    memory = memory_at()
    memory.import_pack(pack(REFUND), enforce=True)
    memory.sync_pack(pack())
    assert memory.add(NO_REFUNDS).constraint


def test_an_approval_is_of_the_revision_that_was_read():
    memory, rule = memory_at(), learned("a", **REFUND)
    memory.write([rule, rule.revised("By the gate.", when="step > 0")])
    with pytest.raises(InputError, match="revision 2, not 1"):
        memory.approve("a", revision=1)
    assert memory.approve("a", revision=2).status == "enforced"


@pytest.mark.parametrize("way", ["approve", "edit", "add", "import", "sync"])
def test_one_threads_lesson_is_shared_only_by_a_person(way, pack, tmp_path):
    memory = memory_at()
    memory.write([learned("a", **REFUND, threads=("t1",))])
    assert memory.export_pack(tmp_path / "out.yaml") == 0
    {
        "approve": lambda: memory.approve("a"),
        "edit": lambda: memory.edit("a", text="Refund little."),
        "add": lambda: memory.add(NO_REFUNDS),
        "import": lambda: memory.import_pack(pack(REFUND)),
        "sync": lambda: memory.sync_pack(pack(REFUND)),
    }[way]()
    assert not memory.get("a").threads and memory.export_pack(tmp_path / "out.yaml") == 1


def tool(**arguments):
    properties = {name: {"type": kind} for name, kind in arguments.items()}
    return {"description": "", "parameters": {"type": "object", "properties": properties}}


def forbid(action, argument="amount"):
    when = f"action.args.{argument} > 5"
    return {"text": f"No {action}.", "effect": "forbid", "action": action, "when": when}


def test_a_slip_in_a_name_that_the_memory_has_met_is_refused(shared_memory, pack):
    agent = shared_memory()
    agent.remember_tools({"refund": tool(amount="number") | {"example": "private"}}, create=True)
    agent.close()
    memory = shared_memory()
    assert memory.tools() == {"refund": tool(amount="number")}
    id = memory.add(Rule(**forbid("refund"))).id
    for slip in (forbid("refnud"), forbid("refund", "amuont")):
        with pytest.raises(InputError, match="remember_tools"):
            memory.add(Rule(**slip))
        with pytest.raises(InputError, match=r"refund|amount"):
            memory.edit(id, action=slip["action"], when=slip["when"])
        for load in (memory.import_pack, memory.sync_pack):
            with pytest.raises(InputError, match="line 1"):
                load(pack(slip))
    assert memory.add(Rule(**forbid("transfer", "sum"))).constraint and len(memory.rules()) == 2


def test_agents_that_differ_on_a_tool_may_both_have_rules(tmp_path):
    memory_at(tmp_path).write()
    for schema in (tool(amount="number", order="string"), tool(cents="integer", order="integer")):
        agent = memory_at(tmp_path)
        agent.current()
        agent.remember_tools({"refund": schema})
    for argument in ("amount", "cents", "order"):
        assert memory_at(tmp_path).add(Rule(**forbid("refund", argument))).constraint


def test_meeting_tools_makes_no_memory_unless_asked(tmp_path):
    memory = memory_at(tmp_path / "typo")
    memory.remember_tools({"refund": tool(amount="number")})
    assert list(memory.tools()) == ["refund"]
    memory.close()
    assert not list(tmp_path.iterdir())
