"""Between advice and a block: challenges, and rules that ask a person."""

import asyncio
import logging

import pytest
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from middleware_shop import LIMIT, Shop, answers, forbid, refund

from mpr.conversations.holds import CHALLENGED

THREAD = {"configurable": {"thread_id": "1"}}
ASK = LIMIT.model_copy(update={"effect": "ask"})


def advised(folder, **options):
    shop = Shop(folder, host={"checkpointer": InMemorySaver()}, **options)
    shop.rules.memory().add(LIMIT, enforce=False)
    return shop


def paused(folder, *rules):
    shop = Shop(folder, ASK, *rules, host={"checkpointer": InMemorySaver()})
    [question] = shop.run(refund(5), refund(900), config=THREAD)["__interrupt__"]
    assert question.value["action_requests"] == [
        {"name": "refund", "args": {"order": 1, "amount": 900}, "description": ASK.text}
    ]
    return shop


def edit(amount):
    return {"type": "edit", "edited_action": {"name": "refund", "args": refund(amount)[1]}}


def test_a_challenge_holds_each_call_once_and_is_no_refusal(tmp_path):
    shop = advised(tmp_path, challenge=True, max_refusals=2)
    result = shop.run(refund(900), refund("900"), refund(900), refund(5), config=THREAD)
    held = answers(result)[0]
    assert held.startswith(f"{CHALLENGED} {LIMIT.text}")
    assert answers(result) == [held, "Refunded 900.0.", held, "Refunded 5.0."]
    shop.run(refund(900), say="Yes, do.", config=THREAD)
    assert shop.ran == [900, 5, 900]


def test_a_model_that_keeps_changing_its_call_is_not_challenged_for_ever(tmp_path):
    shop = advised(tmp_path, challenge=True, max_refusals=1)
    shop.run(refund(901), refund(902), refund(903), config=THREAD)
    assert shop.ran == [903]


def test_the_middleware_does_not_challenge_unless_asked_to(tmp_path):
    shop = advised(tmp_path)
    shop.run(refund(900), config=THREAD)
    assert shop.ran == [900]


@pytest.mark.parametrize(
    ("answer", "ran"),
    [
        ("approve", [900]),
        ({"decisions": [{"type": "approve"}]}, [900]),
        ("reject", []),
        ({"type": "reject", "message": "Too much."}, []),
        (edit(700), [700]),
        (edit("5000"), []),
    ],
)
def test_a_person_decides_and_their_edit_is_checked(tmp_path, answer, ran):
    shop = paused(tmp_path, forbid("action.args.amount > 1000"))
    result = asyncio.run(shop.agent.ainvoke(Command(resume=answer), THREAD))
    assert shop.ran == [5, *ran] and result["mpr_run_id"]
    assert answers(result)[1].startswith("Not executed.") != bool(ran)


def test_an_answer_that_is_not_understood_is_asked_for_again(tmp_path):
    shop = paused(tmp_path)
    for unclear in ("no way", 1, {"type": "edit", "edited_action": {"name": "note", "args": {}}}):
        [question] = shop.agent.invoke(Command(resume=unclear), THREAD)["__interrupt__"]
        assert "not understood" in question.value["problem"]
    shop.agent.invoke(Command(resume=True), THREAD)
    assert shop.ran == [5, 900]


def test_a_no_holds_even_if_the_rule_has_gone_meanwhile(tmp_path):
    shop = paused(tmp_path)
    shop.rules.memory().retire(shop.rules.memory().rules()[0].id)
    assert "declined" in answers(shop.agent.invoke(Command(resume="reject"), THREAD))[1]
    assert shop.ran == [5]


def test_with_no_checkpointer_the_call_is_refused_and_unapproved_nobody_is_asked(tmp_path):
    shop = Shop(tmp_path, ASK)
    assert "no checkpointer" in answers(shop.run(refund(900)))[0]
    shop.rules.memory().add(ASK, enforce=False)
    shop.run(refund(800))
    assert shop.ran == [800]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_operators_see_refusals_challenges_and_new_rules(tmp_path, caplog, mode):
    class Trace(BaseCallbackHandler):
        def on_custom_event(self, name, data, **_):
            events.append((name, data))

    events, shop = [], advised(tmp_path, challenge=True, evaluator=lambda _: False)
    shop.rules.memory().add(forbid("action.args.order == 13"))
    with caplog.at_level(logging.INFO, "mpr"):
        config = THREAD | {"callbacks": [Trace()]}
        shop.run(refund(1, order=13), refund(777), mode=mode, config=config)
    assert [name for name, _ in events] == ["mpr.refusal", "mpr.challenge", "mpr.rule"]
    assert [record.mpr for record in caplog.records] == [data for _, data in events]
    assert events[0][1]["tool"] == "refund" and "777." not in caplog.text


def receipting(ran):
    def pay(amount: int) -> str:
        """Pay, and ask about a receipt."""
        ran.append((amount, interrupt("A receipt too?")))
        return "Paid."

    return pay


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize(
    ("amount", "given", "retired", "ran"),
    [
        (20, [False], False, [(20, False)]),
        (900, [True, False], False, [(900, False)]),
        (900, ["what?", True, "reject"], True, [(900, "reject")]),
        (900, [edit(7) | {"edited_action": {"args": {"amount": 7}}}, "x"], True, [(7, "x")]),
    ],
)
def test_each_answer_reaches_whoever_asked(tmp_path, amount, given, retired, ran, by_id):
    got, rule = [], ASK.model_copy(update={"action": "pay"})
    shop = Shop(tmp_path, rule, tools=[receipting(got)], host={"checkpointer": InMemorySaver()})
    result = shop.run(("pay", {"amount": amount}), config=THREAD)
    for number, answer in enumerate(given, 2):
        if retired and number == len(given):
            shop.rules.memory().retire(shop.rules.memory().rules()[0].id)
        [question] = result["__interrupt__"]
        result = shop.agent.invoke(
            Command(resume={question.id: answer} if by_id else answer), THREAD
        )
    assert got == ran and result["mpr_run_id"]


def test_a_yes_to_a_tools_question_approves_no_call(tmp_path):
    got = []
    shop = Shop(tmp_path, tools=[receipting(got)], host={"checkpointer": InMemorySaver()})
    shop.run(("pay", {"amount": 900}), config=THREAD)
    shop.rules.memory().add(ASK.model_copy(update={"action": "pay"}))
    assert "approval" in answers(shop.agent.invoke(Command(resume=True), THREAD))[0] and not got


def test_a_person_is_asked_once_about_a_call_that_is_tried_again(tmp_path):
    tries = []

    def pay(amount: int) -> str:
        """Fail at first."""
        tries.append(amount)
        return "Paid." if tries[1:] else 1 / 0

    host = {"checkpointer": InMemorySaver(), "middleware": [ToolRetryMiddleware(initial_delay=0)]}
    shop = Shop(tmp_path, ASK.model_copy(update={"action": "pay"}), tools=[pay], host=host)
    shop.run(("pay", {"amount": 900}), config=THREAD)
    assert answers(shop.agent.invoke(Command(resume="approve"), THREAD)) == ["Paid."]
