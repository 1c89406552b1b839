"""The facts of a tool call."""

import json
from contextlib import nullcontext

import pytest
from calling import answer, call, facts, said
from middleware_shop import forbid

from mpr.errors import InputError
from mpr.memory.rules import call_facts
from mpr.memory.rules.call_facts import OUT_OF_SIGHT, calls_of
from mpr.memory.rules.conditions import blocks
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.rule import Rule

SENT = call("get_order", {"order": 7}, {"order": 7, "state": "sent"})


def test_about_is_the_newest_record_that_a_tool_really_gave():
    old, new = {"order": 7, "state": "open"}, {"order": "7", "state": "sent"}
    calls = [("get", {}, old), ("list", {}, {"rows": [{"order": 8}, new]})]
    calls += [("get", {}, "Error: " + json.dumps(old)), json.dumps(old)]
    assert facts({"order": 7.0}, *calls).facts["action"]["about"]["order"] == new
    assert "order" not in facts({"order": True}, ("get", {}, {"order": 1})).facts["action"]["about"]


def test_a_record_that_was_never_read_blocks_and_says_what_to_do():
    block = blocks(forbid("action.about.order.state == 'sent'"), facts({"order": 7}))
    assert "No result so far shows a record with this `order`. Look it up first." in block.reason


def test_a_time_with_no_zone_is_in_the_zone_of_now():
    rule = forbid("now - timestamp(action.about.order.made) > duration('24h')")
    records = [{"order": 7, "made": f"2024-05-14 {hour}:00"} for hour in (14, 16)]
    assert [bool(blocks(rule, facts({"order": 7}, ("get", {}, r)))) for r in records] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("value", "sources"),
    [
        ("Nia.Lee@shop.test", ["user"]),
        ("lee@shop.test", []),
        (1200, ["user"]),
        (12, []),
        (9.5, ["user", "tool"]),
        ("2024-05-20", ["tool"]),
        ("Zoë Ng", ["tool"]),
        ("acme-1", ["system"]),
        ("ghost-9", []),
        ([1200, "zoë ng"], ["user", "tool"]),
        ([1200, "ghost-9"], []),
        (None, []),
    ],
)
def test_where_a_value_came_from(value, sources):
    earlier = [
        "I am nia.lee@shop.test. I paid $1,200.00 and 9.50 for it.",
        ("get", {}, {"at": "2024-05-20T10:00:00", "name": "Zoë Ng", "fee": 9.5}),
        ("get", {"id": "ghost-9"}, "Error: ghost-9 does not exist"),
    ]
    assert facts({"x": value}, *earlier).facts["action"]["sources"]["x"] == sources


@pytest.mark.parametrize(
    ("before", "now", "handled"),
    [
        ({"customer": 5}, {"customer": 9, "amount": 5}, False),
        ({"customer": 5}, {"order": 5}, False),
        ({"customer": 5, "unit": "USD"}, {"customer": 9, "unit": "USD"}, False),
        ({"unit": "USD", "customer": 5}, {"customer": 9, "unit": "USD"}, False),
        ({"customer": 5, "amount": 1}, {"customer": 5, "amount": 2}, True),
        ({"customer_id": "5"}, {"amount": 3, "customer": 5}, True),
        ({"who": "nia@shop.test"}, {"email": "nia@shop.test"}, True),
    ],
)
def test_an_equal_value_is_not_the_same_thing(before, now, handled):
    assert facts(now, ("verify", before, "ok")).facts["action"]["handled"] == ["verify"] * handled


def test_results_are_parsed_and_the_users_words_are_not_among_them():
    calls = [("a", {}, '{"n": 1}\n{"n": 2}'), ("b", {}, "Done."), ("c", {}, "Error"), "approved"]
    known = facts({}, *calls).facts
    assert [each["result"] for each in known["history"]] == [[{"n": 1}, {"n": 2}], "Done."]
    assert (known["done"], known["observation"], known["said"]) == (
        ["a", "b"],
        "Error",
        ["approved"],
    )
    assert facts({}, "approved").facts["observation"] == ""


def test_results_past_the_cap_are_missing_and_never_replaced_by_older_ones(monkeypatch):
    monkeypatch.setattr(call_facts, "KEPT_CHARS", 50)
    stale, long = {"order": 7, "state": "open"}, {"order": 7, "state": "sent", "pad": "x" * 60}
    now = facts({"order": 7}, ("get", {}, stale), ("get", {}, long))
    assert blocks(forbid("action.about.order.state == 'sent'"), now).unknown is not None
    assert "too long" in blocks(forbid("history.all(h, h.result != 1)"), now).reason
    assert blocks(forbid("size(done) != 2"), now) is None


def test_a_stored_condition_that_does_not_compile_blocks_only_its_own_tool():
    assert "cannot be evaluated" in blocks(forbid("a &&"), facts({})).reason
    assert blocks(forbid("a &&"), facts({}, name="other")) is None


@pytest.mark.parametrize(
    ("action", "when", "message"),
    [
        ("refnd", None, "Did you mean `refund`"),
        ("refund", "has(action.args.amout)", "Did you mean `amount`"),
        ("refund", "action.about.amout.x == 1", "Did you mean `amount`"),
        ("refund", "action.args.amount == 'big'", "string"),
        ("refund", "!('refnd' in done)", "Unknown tool `refnd`"),
        ("refund", "history.exists(h, h.args.amout > 1)", "Did you mean `amount`"),
        ("refund, cancl", None, "Unknown action `cancl`"),
        ("refund,", None, "is empty"),
        ("(Reply)", None, r"Did you mean `\(reply\)`"),
        ("(reply)", "action.args.txt == ''", "Did you mean `text`"),
        ("refund", "has(results.refnd)", "Did you mean `refund`"),
        ("refund", "about(action.args.amount + 1).x", "Write it as in about"),
        ("refund", "'model' in action.sources.amount", "model"),
    ],
)
def test_a_rule_is_checked_against_the_tools(action, when, message):
    parameters = {"type": "object", "properties": {"amount": {"type": "number"}}}
    vocabulary = Vocabulary.of_tools({"refund": {"description": "", "parameters": parameters}})
    with pytest.raises(InputError, match=message):
        check_rule(Rule(text="No.", effect="forbid", action=action, when=when), vocabulary)


ONE = {"invoice_id": 7}
INVOICE = ("get_invoice", ONE, ONE | {"n": 1})


@pytest.mark.parametrize(
    ("earlier", "n"),
    [
        ([INVOICE, ("refund", ONE, ONE | {"refund_id": "R1"})], 1),
        ([INVOICE, ("refund", ONE, ONE | {"refund_id": "R1", "n": 2})], 2),
        ([INVOICE, ("refund", ONE, ONE | {"id": "R1", "n": 2})], 1),
        ([INVOICE, ("list_invoices", {"user_id": 3}, [{"user_id": 3, **ONE, "n": 2}])], 2),
        ([INVOICE, ("get_payment", {"payment_id": 3}, {"payment_id": 3, **ONE, "n": 2})], 1),
        ([INVOICE, ("list_payments", ONE, [{"payment_id": 3, **ONE, "n": 2}])], 1),
        ([INVOICE, ("get_user", {"user_id": 7}, {"id": 7, "n": 2})], 1),
        ([("get_payment", {"payment_id": 3}, {"payment_id": 3, **ONE, "n": 2})], 2),
        ([("fetch", ONE, {"id": "7", "n": 1})], 1),
        ([("fetch", ONE, {"data": {"id": 7, "n": 1, "user": {"id": 7, "n": 2}}})], 1),
        ([("get_invoice", ONE, {"invoice": {"number": 7, "n": 1}})], 1),
        ([INVOICE, ("get_balance", ONE, {"n": 2})], 2),
        ([INVOICE, ("cancel", ONE, {"n": 2}), ("get_payment", ONE, {"id": 3, "n": 2})], 1),
        ([("getInvoice", {"id": 7}, {"id": 7, "n": 1})], 1),
        ([("get_invoice", {"id": 7}, {"invoiceId": 7, "n": 1})], 1),
        ([("list_invoices", {}, {"items": [{"id": 7, "n": 1}, {"id": 8, "n": 2}]})], 1),
        ([("get_user", {"user_id": 3}, {"id": 3, "invoices": [{"id": 7, "n": 1}]})], 1),
        ([("get_user", {"user_id": 7}, {"id": 7, "n": 1})], "absent"),
        ([("get_user", {"id": 7}, {"id": 7, "n": 1})], "absent"),
        ([("get_invoice_details", {"id": 3}, {"id": 3, "items": [{"id": 7, "n": 1}]})], "absent"),
        ([("list_invoice_lines", ONE, [{"id": 7, "n": 1}])], "absent"),
        ([("get_invoice", ONE, {"total": 1, "lines": [{"id": 7, "n": 1}]})], "absent"),
    ],
)
def test_about_gathers_what_is_known_of_one_thing(earlier, n):
    assert answer("action.about.invoice_id.n", ONE, *earlier) == n


@pytest.mark.parametrize("order", [1, -1])
def test_a_charge_that_names_a_card_is_no_part_of_the_cards_record(order):
    card, args = {"id": "card_71", "amount": 90}, {"card_id": "card_71"}
    user = ("get_user", {"user_id": 3}, {"user_id": 3, "wallet": {"card_71": card}})
    bought = ("get_order", {"order_id": 5}, {"order_id": 5, "charges": [args | {"amount": 10}]})
    assert answer("action.about.card_id", args, *[user, bought][::order]) == card


def test_an_argument_named_id_is_about_the_kind_that_its_tool_names():
    user, order = {"id": 7, "admin": True}, {"id": 7, "admin": False, "total": 5}
    earlier = ("get_user", {"id": 7}, user), ("get_order", {"id": 7}, order)
    assert answer("action.about.id", {"id": 7}, *earlier, name="delete_user") == user
    assert answer("action.about.id", {"id": 7}, *earlier, name="cancel_order") == order


@pytest.mark.parametrize(
    ("owner", "user", "source", "role"),
    [
        (5, {"owner_id": 5}, "about(action.about.device.owner_id)", "admin"),
        (5, {"id": 5}, "about(action.about.device.owner_id, 'user_id')", "admin"),
        ("U5", {"user_id": "U5"}, "about(action.about.device.owner_id)", "admin"),
        (5, {"id": 5}, "about(action.about.device.owner_id)", "absent"),
        ("jo", {"user_id": "jo", "owner_id": "al"}, "about(action.about.device.owner_id)", "admin"),
        (5, {"id": 5}, "results.get_user", "admin"),
    ],
)
def test_a_record_is_reached_through_another(owner, user, source, role):
    person = ("get_user", {"user_id": owner}, user | {"role": "admin"})
    device = ("get_device", {"device": 5}, {"device": 5, "owner_id": owner})
    assert answer(f"{source}.role", {"device": 5}, person, device) == role


@pytest.mark.parametrize(
    "lost",
    [{"result": None}, {"cut": True}, {"result": "x" * 1_000_001}],
    ids=["none", "cut", "long"],
)
@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("has(action.about.order) && action.about.order.state == 'sent'", None),
        ("'order' in action.about", None),
        ("size(action.about) == 0", None),
        ("size(action.sources.order) == 0", False),
        ("action.sources.order == []", False),
        ("size(action.sources.to) == 0", None),
        ("'tool' in action.sources.to", None),
        ("history.exists(h, has(h.result.secret))", None),
        ("history.exists(h, 'result' in h && h.name == 'read')", None),
        ("history.exists(h, h.result.state == 'sent')", True),
        ("size(history.filter(h, has(h.result.state))) > 0", True),
        ("size(history.filter(h, has(h.result.state))) > 1", None),
        ("has(results.read)", None),
        ("has(results.other)", False),
        ("observation.contains('secret')", None),
        ("size(done)", 2),
    ],
)
def test_a_result_that_was_not_seen_is_not_absent(lost, source, value):
    assert answer(source, {"order": 7, "to": "pat"}, SENT, call("read", {}, "text") | lost) == value


def test_a_newer_record_is_known_as_far_as_it_goes():
    earlier = SENT, call("read", {}), ("refund", {"order": 7}, {"order": 7, "paid": 5})
    assert answer("action.about.order.paid", {"order": 7}, *earlier) == 5
    assert answer("has(action.about.order.state)", {"order": 7}, *earlier) is None
    assert answer("action.about.order.state", {"order": 7}, *earlier, SENT) == "sent"


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("said.exists(s, s.lowerAscii().contains('yes'))", True),
        ("said.exists(s, s.matches('(?i)^yes$'))", None),
        ("said.exists(s, s.contains('no'))", None),
        ("'Yes' in said", None),
        ("'no' in words", None),
        ("size(said)", 1),
        ("history.map(h, h.args.amount).sum() > 5", None),
        ("history.exists(h, has(h.args.amount))", None),
        ("history.exists(h, has(h.args.note))", False),
        ("history.exists(h, h.args.order == 7)", True),
        ("action.repeats > 0", None),
        ("'refund' in action.handled", None),
    ],
)
def test_nor_is_a_message_or_an_argument_that_was_cut(source, value):
    args = {"order": 7, "amount": 5}
    earlier = said("Yes", cut=True), call("refund", args, "Done.", cut_args=["amount"])
    assert answer(source, args, *earlier) == value


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("'get_order' in done", True),
        ("'verify' in done", None),
        ("size(done) >= 1 && step != 0", True),
        ("size(done) < 3", None),
        ("size(done) + 1 > 0", None),
        ("history.all(h, h.name == 'get_order')", None),
        ("history[0].name", None),
        ("action.about.order.state", "sent"),
        ("has(action.about.order.flag)", None),
        ("task == ''", None),
    ],
)
def test_nor_are_turns_that_have_expired(source, value):
    assert answer(source, {"order": 7}, SENT, partial=True) == value


def test_nor_a_tool_whose_name_is_lost_or_messages_out_of_sight():
    assert answer("'verify' in done", {}, call("(unknown)", {}, "ok", cut_args=["*"])) is None
    assert answer("size(said) > 2", {}, said("", cut=True, message=OUT_OF_SIGHT)) is None


def test_a_back_test_cannot_tell_only_where_the_record_lacks_the_fact():
    rule = forbid("action.about.order.state == 'sent'")
    assert blocks(rule, facts({"order": 7}, SENT | {"cut": True})).cannot_tell
    assert blocks(forbid("context.vip"), facts({})).cannot_tell
    assert not blocks(forbid("context.vip"), facts({}, time="2024-05-15T15:00")).cannot_tell
    assert not blocks(rule, facts({"order": 7})).cannot_tell
    assert not blocks(rule, facts({"order": 7}, ("get", {}, "x" * 1_000_001))).cannot_tell


def test_a_reply_is_a_message_with_no_calls_beside_it():
    held = call("(reply)", {"text": "Paid."}, "Not executed.", status="refused")
    events = [said("Hi"), said("Let me look.", "agent"), SENT, held, said("Sent.", "agent")]
    events += [said("Bye.", "agent", message="a"), SENT | {"message": "b"}]
    found = list(calls_of({"id": "", "events": events}, replies=True))
    assert [each.index for each in found if each.name == "(reply)"] == [3, 4, 5]
    assert (found[-1].facts["done"], found[2].facts["replies"]) == (["get_order"], ["Let me look."])


def test_the_record_that_holds_a_link_is_not_the_linked_one():
    device = ("get_device", {"serial": "X"}, {"serial": "X", "owner": "jo", "status": "lost"})
    person = ("get_staff", {"login": "jo"}, {"staff": {"login": "jo", "status": "active"}})
    link, args = "about(action.about.serial.owner)", {"serial": "X"}
    assert answer(f"has({link})", args, device) is False
    assert answer(f"has({link}) ? {link}.status : ''", args, person, device) == "active"


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("action.args.pin == action.about.order.pin", True),
        ("action.sources.pin", ["user", "tool"]),
        ("said.exists(s, s.contains(action.args.pin) && s.matches('(?i)my pin'))", True),
        ("action.args.pin == '1234'", None),
        ("action.args.pin in ['1234']", None),
        ("size(action.args.pin) > 4", None),
        ("action.args.pin > 4", None),
        ("said.exists(s, s.lowerAscii().matches('secret|[0-9]'))", None),
    ],
)
def test_a_masked_value_can_only_be_compared_with_another(source, value):
    args = {"order": 7, "pin": "[secret_abcdefgh2345]"}
    assert answer(source, args, f"My PIN is {args['pin']}.", ("get", {}, args)) == value


@pytest.mark.parametrize(
    ("action", "when", "refused"),
    [
        ("get_usre", None, True),
        ("getUser", None, True),
        ("get_user", "has(action.args.colour)", True),
        ("paint", "!('get_usr' in done)", True),
        (None, "has(action.args.nmae)", True),
        ("set_user, get_user2", "has(action.args.colour) && 'mix' in done", False),
        (None, "has(action.args.colour) && has(results.mix)", False),
    ],
)
def test_where_there_may_be_other_tools_only_a_slip_is_refused(action, when, refused):
    tools = {"get_user": {"description": "", "parameters": {"properties": {"name": {}}}}}
    rule = Rule(text="No.", effect="forbid", action=action, when=when)
    with pytest.raises(InputError, match="Unknown") if refused else nullcontext():
        check_rule(rule, Vocabulary.of_tools(tools, complete=False))
