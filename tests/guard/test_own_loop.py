"""`Guard` and `check_call`, in a loop that is no framework's."""

import json

import pytest
from fake_embeddings import WordEmbeddings
from langchain_core.messages import AIMessage
from middleware_shop import LIMIT, forbid, lesson
from scripted import ScriptedModel

import mpr
from mpr.conversations.holds import REMINDER
from mpr.conversations.model import calls_in
from mpr.debugger.impact import Impact
from mpr.errors import InputError
from mpr.guard.guard import GIVING_UP

TOTAL = forbid("history.map(h, h.name == 'refund', h.args.amount).sum() + action.args.amount > 500")
VERIFIED = forbid("!('verify' in done)")


def refund(order: int, amount: float = 1000):
    """Pay back."""


@pytest.fixture
def guard_with(tmp_path):
    def made(*rules, **options):
        memory = mpr.RuleMemory(embeddings=WordEmbeddings())
        for rule in rules:
            memory.add(rule)
        model = ScriptedModel(reply=lambda _: lesson(LIMIT.model_dump()))
        return mpr.Guard(model, memory, conversations=tmp_path, **options)

    return made


def paying(guard, amount, **options):
    with guard.turn("Refund me.", tools=[refund], **options) as turn:
        prompt = turn.prompt("Be brief.")
        if not (refusal := turn.check("refund", {"order": 1, "amount": amount})):
            turn.done("Paid.")
    return turn.id, prompt, refusal


def test_from_a_failure_through_feedback_to_a_block(guard_with):
    guard = guard_with()
    run_id, prompt, refusal = paying(guard, 900)
    assert (prompt, refusal) == ("Be brief.", None)
    [decision] = guard.feedback(run_id, passed=False, comment="Too much.", trusted=True)
    assert LIMIT.text in paying(guard, 900)[1]
    guard.memory().approve(decision["rule"])
    assert paying(guard, "900")[2].rule == decision["rule"] and paying(guard, 5)[2] is None


def test_a_call_that_two_rules_hold_counts_for_both(guard_with):
    guard = guard_with(TOTAL, VERIFIED)
    run_id, _, _ = paying(guard, 900)
    guard.feedback(run_id, passed=True)
    rules, impact = guard.memory().rules(), Impact({}, {})
    impact.add_thread([guard.store.get("default", run_id)])
    assert {each["id"]: each["held"] for each in impact.json()["rules"]} == {r.id: 1 for r in rules}
    assert [each.fired for r in rules for each in guard.memory().snapshot().evidence(r.id)] == [
        1,
        1,
    ]


def test_one_customers_lesson_is_shown_and_challenges_in_their_thread_alone(guard_with):
    guard = guard_with(challenge=True)
    guard.feedback(paying(guard, 900, thread="a")[0], passed=False)
    _, prompt, refusal = paying(guard, 900, thread="a")
    assert LIMIT.text in prompt and refusal.power == "challenge"
    assert paying(guard, 900, thread="b")[1:] == ("Be brief.", None)


def test_a_share_of_threads_goes_without_advice_but_never_without_enforced_rules(guard_with):
    guard = guard_with(LIMIT, "Be kind.", holdout=0.3)
    turns = [paying(guard, 900, thread=str(n % 50)) for n in range(100)]
    held_out = [guard.store.get("default", id).get("held_out", False) for id, *_ in turns]
    assert held_out == ["Be kind." not in prompt for _, prompt, _ in turns]
    assert held_out[:50] == held_out[50:] and 5 < sum(held_out[:50]) < 25
    assert all(refusal and LIMIT.text in prompt for _, prompt, refusal in turns)


def test_enforced_rules_can_be_left_out_of_the_prompt(guard_with):
    _, prompt, refusal = paying(guard_with(LIMIT, "Be kind.", recall_enforced=False), 900)
    assert "Be kind." in prompt and LIMIT.text not in prompt and refusal


def test_calls_that_are_still_running_count_towards_a_limit_and_unlock_nothing(guard_with):
    with guard_with(TOTAL, forbid("!('verify' in done)", "close")).turn("Go.") as turn:
        assert turn.check("refund", {"amount": 400}, "a") is None
        assert turn.check("refund", {"amount": 400}, "b")
        assert turn.check("verify", {}, "c") is None and turn.check("close", {})
        with pytest.raises(InputError, match="allowed: a, c"):
            turn.done("Whose?")
        turn.done({"error": "declined"}, "a")
        turn.done("Fine.", "c")
        assert turn.check("refund", {"amount": 400}) is None and turn.check("close", {}) is None


def test_the_agent_is_reminded_once_of_a_call_that_may_now_run(guard_with):
    with guard_with(VERIFIED).turn("Go.") as turn:
        turn.check("refund", {"order": 7, "password": "hunter2-Tr0ub"})
        told = [turn.check(name, {}) or turn.done("Fine.") for name in ("look", "verify", "look")]
    assert [REMINDER in text for text in told] == [False, True, False]
    assert "refund" in told[1] and "7" in told[1] and "hunter2" not in told[1]
    assert told[1].endswith("order 7 and the other arguments as before.")


def told_after(turn, name, result, **args):
    assert turn.check(name, args) is None
    return turn.done(result).partition(REMINDER)[2].strip()


@pytest.mark.parametrize(
    ("barred", "last"),
    [(False, "Next call refund with order 7."), (True, "Here barred is true. Do not just try")],
)
def test_each_result_leads_a_held_call_one_step_on(guard_with, barred, last):
    rule = forbid("about(action.about.order.buyer).barred")
    with guard_with(rule).turn("Go.") as turn:
        assert rule.text not in turn.check("refund", {"order": 7}).text
        assert not told_after(turn, "get_time", "Noon.")
        assert "look up" in told_after(turn, "get_order", {"order": 7, "buyer": "B12"}, order=7)
        assert not told_after(turn, "get_time", "Noon.")
        told = told_after(turn, "get_buyer", {"buyer": "B12", "barred": barred}, buyer="B12")
    assert last in told and (rule.text in told) == barred


def test_each_held_call_of_one_message_gets_its_reminder(guard_with):
    with guard_with(forbid("action.about.order.sent")).turn("Go.") as turn:
        turn.say(None)
        assert turn.check("refund", {"order": 7}) and turn.check("refund", {"order": 8})
        for order in (7, 8):
            turn.say(None)
            told = told_after(turn, "get_order", {"order": order, "sent": False}, order=order)
            assert told == f"Next call refund with order {order}."
            assert not told_after(turn, "refund", "Paid.", order=order)


def test_a_person_agrees_to_a_call_but_not_to_a_forbidden_one(guard_with):
    guard = guard_with(
        LIMIT.model_copy(update={"effect": "ask"}), forbid("action.args.order == 13")
    )
    with guard.turn("Go.") as turn:
        assert turn.check("refund", {"order": 1, "amount": 900}).power == "ask"
        assert turn.check("refund", {"order": 1, "amount": 900}, approved=True) is None
        turn.done("Paid.")
        assert turn.check("refund", {"order": 13, "amount": 900}, approved=True).power == "forbid"
    events = guard.store.get("default", turn.id)["events"]
    assert [call["status"] for call in calls_in(events)] == ["ok", "refused"]


@pytest.mark.parametrize(
    ("options", "reply"),
    [
        ({}, "have not been undone: refund."),
        ({"give_up": "Ask a person."}, "Ask a person."),
        ({"give_up": lambda ran: f"Paid {ran[0]['args']['amount']}."}, "Paid 5."),
    ],
)
def test_giving_up_is_true_to_what_ran(guard_with, options, reply):
    with guard_with(LIMIT, max_refusals=1, **options).turn("Go.") as turn:
        turn.check("refund", {"amount": 5})
        turn.done("Paid.")
        told = [turn.check("refund", {"amount": 900}) and turn.given_up for _ in range(2)]
    assert told[0] is None and told[1].endswith(reply) and told[1] != GIVING_UP


def test_a_turn_is_recorded_though_the_loop_raises(guard_with):
    guard = guard_with()
    with pytest.raises(KeyError), guard.turn("Go.") as turn:
        turn.check("refund", {"amount": 5})
        raise KeyError
    recorded = guard.store.get("default", turn.id)
    assert recorded["stop"] == "KeyError was raised" and len(calls_in(recorded["events"])) == 1


def test_a_guard_that_cannot_learn_needs_its_memory_but_a_tenant_needs_no_rules(tmp_path):
    embeddings = WordEmbeddings()
    mpr.RuleMemory(tmp_path / "rules", embeddings=embeddings).add(LIMIT)
    for folder, namespace in (("rulse", None), ("rulse", str), ("rules", "defualt")):
        for _ in range(2):
            with pytest.raises(InputError):
                mpr.Guard(None, tmp_path / folder, namespace=namespace).turn("Go.", tools=[refund])
    with pytest.raises(InputError):
        mpr.check_call("refund", {}, [], tmp_path / "rules", namespace="defualt")
    tenants = mpr.Guard(None, tmp_path / "rules", namespace=str, embeddings=embeddings)
    assert (
        paying(tenants, 900, context="new")[2] is None
        and paying(tenants, 900, context="default")[2]
    )
    assert not (tmp_path / "rulse").exists()


@pytest.mark.parametrize(
    ("amounts", "allowed"),
    [([400, 300], [400]), ([900, 300, 200, 100], [300, 200]), ([200, 200, 200], [200, 200])],
)
def test_check_call_counts_the_earlier_calls_of_one_message(guard_with, amounts, allowed):
    memory = guard_with(TOTAL).memory()
    calls = [
        {"name": "refund", "args": {"amount": n}, "id": f"c{i}"} for i, n in enumerate(amounts)
    ]
    messages = [("user", "Go."), AIMessage("", tool_calls=calls)]

    def passing(with_id):
        return [
            call["args"]["amount"]
            for call in calls
            if not mpr.check_call(
                "refund", json.dumps(call["args"]), messages, memory, id=with_id and call["id"]
            )
        ]

    assert passing(True) == allowed and sum(passing(None)) <= 500


def test_check_call_fills_in_a_plain_functions_defaults(guard_with):
    memory = guard_with(forbid("has(action.args.amount) && action.args.amount > 500")).memory()
    assert mpr.check_call("refund", {"order": 1}, [], memory, tools=[refund])
