"""Which rules hold a call or a reply, and what the model is then told."""

import json
from collections import namedtuple

import pytest
from calling import call, said

from mpr.conversations.results import settle
from mpr.memory.rules.call_facts import calls_of
from mpr.memory.rules.calls import CallRules, reply_call
from mpr.memory.rules.conditions import blocks, matching
from mpr.memory.rules.examples import broken_examples
from mpr.memory.rules.game_facts import Situation
from mpr.memory.rules.refusals import rejection_of
from mpr.rule import Example, StoredRule


def rule(when, action="refund", text="No.", **more):
    fields = {"effect": "forbid", "status": "enforced", "approved": True} | more
    return StoredRule(id=f"r{when}", text=text, action=action, when=when, **fields)


def tool(description="", **properties):
    return {"description": description, "parameters": {"type": "object", "properties": properties}}


ADDRESS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = {
    "cancel_invoice": tool(invoice_id={}),
    "list_invoice_lines": tool(invoice_id={}),
    "get_invoice": tool(invoice_id={}),
    "crm": tool("Looks a customer up.", customer_id={}),
    "verify": tool(customer_id={}),
    "refund": tool(
        invoice_id={}, customer_id={}, amount={}, to=ADDRESS, word={"format": "password"}
    ),
}
ARGS = {"invoice_id": "INV-1", "customer_id": 5, "amount": 300, "word": "swordfish"}
REFUND = call("refund", ARGS, status="unanswered")
RECORD = {"invoice_id": "INV-1", "paid": 60, "state": "sent", "answer": "Rex", "api_key": 4711}
INVOICE = call("get_invoice", {"invoice_id": "INV-1"}, RECORD)
LIMIT = "history.map(h, h.name == 'refund', h.args.amount).sum() + action.args.amount > 500"


def told(rules, *events, now=REFUND):
    rules = [rule(each) if isinstance(each, str) else each for each in rules]
    hold = CallRules(rules).hold(now, events, tools=TOOLS)
    return hold and rejection_of(hold, now, events, TOOLS)["reason"]


@pytest.mark.parametrize(
    ("when", "earlier", "held"),
    [
        (LIMIT, "refund", True),
        ("!('verify' in done)", "verify", True),
        ("'verify' in done", "refund", False),
        ("action.about.invoice_id.paid < 50", "refund", False),
        ("history.exists(h, h.name == 'verify' && !h.result.ok)", "verify", True),
    ],
)
@pytest.mark.parametrize("ended", ["ok", "failed"])
def test_a_running_call_may_yet_work_or_fail(when, earlier, held, ended):
    other, now = call(earlier, ARGS, status="unanswered"), REFUND | {"running": [earlier]}
    reason = told([when], INVOICE, other, now=now)
    assert (reason is not None) == held
    assert not held or f"First wait for the result of {earlier}." in reason
    record = [INVOICE, other | {"status": ended, "result": '{"ok": true}'}, now]
    block = blocks(rule(when), list(calls_of({"id": "", "events": record}))[-1])
    assert (block is not None and not block.cannot_tell) == held


def test_a_sub_agents_calls_count_and_do_not_see_the_calls_that_started_it():
    events = [call("task", {}, "Done."), call("inner", {}, "Done.", parent="task")]
    events += [call("refund", ARGS, "Paid.", parent="inner"), REFUND | {"parent": "inner"}]
    last = list(calls_of({"id": "", "events": events}))[-1]
    assert last.facts["done"] == ["refund"] and blocks(rule(LIMIT), last)


@pytest.mark.parametrize(
    ("action", "when", "held"),
    [
        ("refund", "has(action.args.amuont) && action.args.amuont > 500", True),
        ("refund", "action.args.amount > 500 && action.args.colour == 'red'", True),
        ("refund", "'amuont' in action.args", True),
        ("refund", "has(action.about.invoice)", True),
        ("refund", "has(action.args.to) && has(action.args.to.ctiy)", True),
        ("refund", "history.exists(h, has(h.args.amuont))", True),
        ("refund, verify", "has(action.args.colour)", True),
        (None, "has(action.args.amuont)", True),
        # These may be for another agent's tools.
        ("refund, paint", "has(action.args.colour)", False),
        (None, "has(action.args.colour)", False),
        ("refund", "'paint' in done || history.exists(h, has(h.args.colour))", False),
    ],
)
def test_a_misspelt_argument_blocks(action, when, held):
    reason = told([rule(when, action)])
    assert "The rule has a mistake" in reason if held else reason is None


def test_a_rule_may_name_several_tools_or_actions():
    both = rule(None, "refund, open", blocks=[Example()], allows=[Example(tool="verify")])
    held = [bool(CallRules([both]).hold(call(name, {}), [])) for name in ("refund", "open", "ref")]
    assert held == [True, True, False] and not list(broken_examples(both))
    game = Situation.at_start({"text": "A room.", "actions": ["open door", "go north"]})
    assert matching(both, game) == ["open door"]


def test_a_reply_is_held_only_by_rules_on_the_reply():
    tell = rule("'refund' in done && !('verify' in done)", "(reply)", "Verify after a refund.")
    claim = rule("action.args.text.contains('refunded') && !('refund' in done)", "(reply)")
    paid = [call("refund", ARGS, "Paid.")]
    assert not CallRules([rule("true", None)]).hold(reply_call("Hi."), [])
    assert not CallRules([rule("true", None)]).may_hold_reply()
    assert [CallRules([tell]).may_hold_reply(each) for each in (None, [], paid)] == [
        True,
        False,
        True,
    ]
    assert [CallRules([claim]).may_hold_reply(each) for each in ([], paid)] == [True, False]
    assert told([tell], *paid, now=reply_call("Bye.")) == "Verify after a refund. Call verify now."
    # The way out of a false claim is not to make it true.
    assert "call refund" not in told([claim], now=reply_call("It is refunded."))


def test_a_reply_is_challenged_once_for_each_message_of_the_user():
    rules = CallRules([rule(None, "(reply)", status="advisory", approved=False)], challenge=True)
    first = reply_call("Done.") | {"status": "challenged"}
    assert rules.hold(reply_call("Done."), []).power == "challenge"
    assert rules.hold(reply_call("It is done."), [first]) is None
    assert rules.hold(reply_call("Done."), [first, said("Thanks.")])


@pytest.mark.parametrize(
    ("when", "words"),
    [
        (
            "action.args.amount > action.about.invoice_id.paid",
            "amount (300) is more than paid (60)",
        ),
        (LIMIT, "the total (600) is more than 500"),
        ("cel.bind(i, action.about.invoice_id, i.state != 'open')", 'Here state is "sent".'),
        ("action.about.customer_id.vip", "First call crm with customer_id 5."),
        ("size(history.filter(h, h.name == 'verify')) == 0", "call verify with customer_id 5"),
        ("history.all(h, h.name != 'verify')", "call verify with customer_id 5"),
        (
            "cel.bind(c, about(action.about.invoice_id.paid, 'customer_id'), c.vip)",
            "crm with customer_id 60",
        ),
        ("[1, 2].exists(n, about(n, 'customer_id').vip)", "call crm for each `customer_id`"),
        ("!has(results.verify)", "call verify with customer_id 5"),
        ("action.about.invoice_id.due > 0", "No result so far shows the `due` of this"),
        ("size(action.sources.word) == 0", "`word` is in no message and no result"),
        ("'get_invoice' in done", "No. Do not just try again."),
        ("!('verify' in done && 'crm' in done)", "verify with customer_id 5, and call crm with"),
        ("!('verify' in done || 'cancel_invoice' in done)", "No call to verify or cancel_invoice"),
    ],
)
def test_a_refusal_gives_the_values_and_the_next_step(when, words):
    assert words in told([when], INVOICE, call("refund", {"amount": 300}, "Paid."))


def test_a_refusal_names_all_that_is_missing_at_once():
    rules = [rule("!('verify' in done)", text="Verify first")]
    rules += [rule("action.about.invoice_id.paid < 9 || action.about.customer_id.barred")]
    assert told(rules) == (
        "Verify first. No result so far shows a record with this `invoice_id`. "
        "No result so far shows a record with this `customer_id`. "
        'First call verify with customer_id 5, and call get_invoice with invoice_id "INV-1", and '
        "call crm with customer_id 5."
    )


def test_a_rule_that_may_not_apply_asks_only_for_the_look_up():
    when = "action.args.amount > 9 && action.about.invoice_id.paid > 9 && !('verify' in done)"
    assert told([when]) == (
        "No result so far shows a record with this `invoice_id`. "
        'First call get_invoice with invoice_id "INV-1".'
    )
    assert told([when], INVOICE).endswith("more than 9. First call verify with customer_id 5.")


def test_a_refusal_gives_the_true_reason_for_a_result_that_was_not_seen():
    reason = told(["has(action.about.invoice_id)"], INVOICE | {"result": "x" * 1_000_001})
    assert "`get_invoice` is too long" in reason and "No result" not in reason


@pytest.mark.parametrize(
    "when",
    [
        "action.args.amount > context.limit",
        "action.args.amount > context.limit + 0",
        "cel.bind(n, context.limit * 1, action.args.amount > n)",
        "action.args.word != action.about.invoice_id.answer",
        "action.args.customer_id != action.about.invoice_id.answer",
        "action.about.invoice_id.api_key > 0",
        "action.about.invoice_id.api_key + 0 > 0",
    ],
)
def test_a_refusal_shows_no_secret_and_no_context(when):
    reason = told([when], INVOICE, now=REFUND | {"context": {"limit": 123}})
    assert not any(secret in reason for secret in ("123", "swordfish", "Rex", "4711"))


def test_a_refusal_does_not_quote_a_result_that_the_model_was_not_shown():
    hold = CallRules([rule("action.about.invoice_id.paid < 99")]).hold(REFUND, [INVOICE])
    assert "60" in rejection_of(hold, REFUND, [INVOICE], TOOLS)["reason"]
    assert "60" not in rejection_of(hold, REFUND, [INVOICE | {"cut": True}], TOOLS)["reason"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_linked_record_is_found_whatever_the_order_of_its_keys(order):
    fields = dict([("parcel_number", "P7"), ("state", "lost"), ("weight", 3)][::order])
    invoice = call("get_invoice", {"invoice_id": "INV-1"}, RECORD | {"parcel_number": "P7"})
    search = call("search", {"day": 1}, {"parcels": [fields]})
    when = "about(action.about.invoice_id.parcel_number).state == '{}'"
    assert told([when.format("found")], invoice, search) is None
    assert told([when.format("lost")], invoice, search)


@pytest.mark.parametrize(
    ("newer", "is_read"),
    [
        (json.dumps(json.dumps(RECORD)), True),
        (f"```json\n{json.dumps(RECORD)}\n```", True),
        (namedtuple("Invoice", RECORD)(**RECORD), True),
        ({"INV-1": {"state": "sent"}}, True),
        ("Invoice INV-1 has been sent.", False),
    ],
)
def test_a_newer_look_up_in_another_form_leaves_no_older_record_in_force(newer, is_read):
    older, again = call("get_invoice", INVOICE["args"], RECORD | {"state": "open"}), INVOICE.copy()
    settle(again, newer)
    rules = ["has(action.about.invoice_id) && action.about.invoice_id.state == 'sent'"]
    assert told(rules, older) is None
    assert ("cannot be evaluated" not in told(rules, older, again)) == is_read
    assert told(rules, older, again, older.copy()) is None
