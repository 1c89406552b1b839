"""The facts of a tool call."""

import json

import pytest
from middleware_shop import forbid

from mpr.conversations.model import Transcript
from mpr.errors import InputError
from mpr.memory.rules import past
from mpr.memory.rules.conditions import blocks
from mpr.memory.rules.scene import scenes_of
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.rule import Rule


def scene(args, *earlier, name="refund", time="2024-05-15T15:00:00-05:00"):
    """`earlier` holds the user's texts, and calls as (name, arguments, result)."""
    transcript = Transcript()
    transcript.say("system", "Refunds go to account ACME-1.")
    for each in earlier:
        if isinstance(each, str):
            transcript.say("user", each)
        else:
            transcript.call("c", each[0], each[1])
            transcript.answer("c", each[2] if isinstance(each[2], str) else json.dumps(each[2]))
    transcript.call("last", name, args)
    return list(scenes_of({"id": "", "events": transcript.events, "time": time}))[-1]


def test_about_is_the_newest_record_that_a_tool_really_gave():
    old, new = {"order": 7, "state": "open"}, {"order": "7", "state": "sent"}
    calls = [("get", {}, old), ("list", {}, {"rows": [{"order": 8}, new]})]
    calls += [("get", {}, "Error: " + json.dumps(old)), json.dumps(old)]
    assert scene({"order": 7.0}, *calls).facts["action"]["about"]["order"] == new
    assert "order" not in scene({"order": True}, ("get", {}, {"order": 1})).facts["action"]["about"]


def test_a_record_that_was_never_read_blocks_and_says_what_to_do():
    block = blocks(forbid("action.about.order.state == 'sent'"), scene({"order": 7}))
    assert "No result so far shows a record with this `order`. Look it up first." in block.reason


def test_a_time_with_no_zone_is_in_the_zone_of_now():
    rule = forbid("now - timestamp(action.about.order.made) > duration('24h')")
    records = [{"order": 7, "made": f"2024-05-14 {hour}:00"} for hour in (14, 16)]
    assert [bool(blocks(rule, scene({"order": 7}, ("get", {}, r)))) for r in records] == [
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
    assert scene({"x": value}, *earlier).facts["action"]["sources"]["x"] == sources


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
    assert scene(now, ("verify", before, "ok")).facts["action"]["handled"] == ["verify"] * handled


def test_results_are_parsed_and_the_users_words_are_not_among_them():
    calls = [("a", {}, '{"n": 1}\n{"n": 2}'), ("b", {}, "NaN"), ("c", {}, "Error"), "approved"]
    facts = scene({}, *calls).facts
    assert [each["result"] for each in facts["history"]] == [[{"n": 1}, {"n": 2}], "NaN"]
    assert (facts["done"], facts["observation"], facts["said"]) == (
        ["a", "b"],
        "Error",
        ["approved"],
    )
    assert scene({}, "approved").facts["observation"] == ""


def test_results_past_the_cap_are_missing_and_never_replaced_by_older_ones(monkeypatch):
    monkeypatch.setattr(past, "KEPT_CHARS", 50)
    stale, long = {"order": 7, "state": "open"}, {"order": 7, "state": "sent", "pad": "x" * 60}
    now = scene({"order": 7}, ("get", {}, stale), ("get", {}, long))
    assert blocks(forbid("action.about.order.state == 'sent'"), now).unknown is not None
    assert "too old or too long" in blocks(forbid("history.all(h, h.result != 1)"), now).reason
    assert blocks(forbid("size(done) != 2"), now) is None


def test_a_stored_condition_that_does_not_compile_blocks_only_its_own_tool():
    assert "cannot be evaluated" in blocks(forbid("a &&"), scene({})).reason
    assert blocks(forbid("a &&"), scene({}, name="other")) is None


@pytest.mark.parametrize(
    ("action", "when", "message"),
    [
        ("refnd", None, "Did you mean `refund`"),
        ("refund", "has(action.args.amout)", "Did you mean `amount`"),
        ("refund", "action.about.amout.x == 1", "Did you mean `amount`"),
        ("refund", "action.args.amount == 'big'", "string"),
        ("refund", "!('refnd' in done)", "Unknown tool `refnd`"),
        ("refund", "history.exists(h, h.args.amout > 1)", "Did you mean `amount`"),
        ("refund", "'model' in action.sources.amount", "model"),
    ],
)
def test_a_rule_is_checked_against_the_tools(action, when, message):
    parameters = {"type": "object", "properties": {"amount": {"type": "number"}}}
    vocabulary = Vocabulary.of_tools({"refund": {"description": "", "parameters": parameters}})
    with pytest.raises(InputError, match=message):
        check_rule(Rule(text="No.", effect="forbid", action=action, when=when), vocabulary)
