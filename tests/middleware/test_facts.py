"""What rules see of a live conversation."""

import json
from datetime import UTC, datetime

import pytest
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    SummarizationMiddleware,
    ToolRetryMiddleware,
    before_model,
)
from langchain_core.messages import RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from middleware_shop import LIMIT, Shop, answers, forbid, refund
from scripted import ScriptedModel

from mpr.integrations import state
from mpr.memory.rules import call_facts

THREAD = {"configurable": {"thread_id": "1"}}
SENT = forbid("action.about.order.state == 'sent'")


def record(order, state, pad=0):
    return "note", {"text": json.dumps({"order": order, "state": state, "pad": "x" * pad})}


def saved(*middleware):
    return {"checkpointer": InMemorySaver(), "middleware": middleware}


@before_model
def keep_one_message(state, runtime):
    return {"messages": [RemoveMessage(id=m.id) for m in state["messages"][:-1]]}


def summarise():
    model = ScriptedModel(reply=lambda _: "The user said yes.")
    return SummarizationMiddleware(model, trigger=("messages", 3), keep=("messages", 1))


@pytest.mark.parametrize("shorten", [keep_one_message, summarise()])
def test_results_and_messages_outlive_trimming_and_summarising(tmp_path, shorten):
    judged = []
    rules = SENT, forbid("said != ['First.', 'Second.']")
    shop = Shop(tmp_path, *rules, host=saved(shorten), evaluator=judged.append)
    shop.run([record(1, "sent"), record(2, "open")], record(3, "open"), say="First.", config=THREAD)
    shop.run(refund(10, order=1), refund(20, order=2), say="Second.", config=THREAD)
    assert shop.ran[3:] == [20]
    request, refusal, result = [message.text for message in judged[1]][::2]
    assert (request, result) == ("Second.", "Refunded 20.0.") and SENT.text in refusal


def test_the_state_lets_go_of_results_past_the_cap(tmp_path, monkeypatch):
    for module in (call_facts, state):
        monkeypatch.setattr(module, "KEPT_CHARS", 1000)
    shop = Shop(tmp_path, SENT, host=saved())
    for order in range(6):
        shop.run(record(order, "open", pad=400), config=THREAD)
    assert shop.agent.get_state(THREAD).values["mpr_thread"]["chars"] <= 1250
    result = shop.run(refund(1, order=0), refund(2, order=5), config=THREAD)
    assert shop.ran[6:] == [2] and "no longer" in answers(result)[-2]


@pytest.mark.parametrize(
    ("options", "text", "done"),
    [
        ({}, "Error: no such order", False),
        ({}, "No Error", True),
        ({"failed": lambda tool, text: tool == "note" and "denied" in text}, "denied", False),
        ({"failed": lambda tool, text: False}, "Error rate: 0", True),
        ({"failed": lambda tool, text: json.loads(text)["bad"]}, "not JSON", False),
    ],
)
def test_a_failed_call_is_never_done(tmp_path, options, text, done):
    shop = Shop(tmp_path, forbid("!('note' in done)"), **options)
    shop.run(("note", {"text": text}), refund(1))
    assert (1 in shop.ran) == done


def test_a_call_that_raised_and_was_tried_again_counts_once(tmp_path):
    tries = []

    def flaky() -> str:
        """Fail at first."""
        tries.append(1)
        return "ok" if tries[1:] else 1 / 0

    retry = ToolRetryMiddleware(initial_delay=0, jitter=False)
    shop = Shop(
        tmp_path, forbid("done != ['flaky'] || step != 1"), tools=[flaky], host=saved(retry)
    )
    shop.run(("flaky", {}), refund(1), config=THREAD)
    assert shop.ran == [1] and len(list(shop.rules.store.conversations())) == 1


@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_a_persons_answer_is_no_tools_result(tmp_path, mode):
    pause = HumanInTheLoopMiddleware({"note": True}, interrupt_mode=mode)
    shop = Shop(tmp_path, forbid("!observation.contains('approved')"), host=saved(pause))
    shop.run(("note", {"text": "?"}), refund(900), say="It was approved.", config=THREAD)
    typed = {"type": "respond", "message": "approved"}
    shop.agent.invoke(
        Command(resume={"decisions": [typed]} if mode == "batched" else typed), THREAD
    )
    assert shop.ran == []


async def role_later(context, call):
    return {"role": context["role"], "tool": call["name"]}


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("facts", [role_later, lambda c: {"role": c["role"], "tool": "refund"}])
def test_the_hosts_facts_and_the_time_are_seen_and_recorded(tmp_path, mode, facts):
    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)
    rule = forbid("context.role != 'manager' || now.getHours() != 12")
    shop = Shop(tmp_path, rule, facts=facts, clock=lambda: noon)
    shop.run(refund(1), mode=mode, context={"role": "guest"})
    assert "gave no `context`" in answers(shop.run(refund(2), mode=mode))[0]
    run_id = shop.run(refund(3), mode=mode, context={"role": "manager"})["mpr_run_id"]
    events = shop.rules.store.get("default", run_id)["events"]
    assert shop.ran == [3] and events[2]["time"] == noon.isoformat()
    assert events[2]["context"] == {"role": "manager", "tool": "refund"}


def test_a_misspelt_tool_or_argument_is_reported_once(tmp_path, caplog):
    shop = Shop(tmp_path, LIMIT, forbid(None, "refnd"), forbid("has(action.args.amout)"))
    shop.run(refund(1), refund(2))
    assert caplog.text.count("does not fit this agent's tools") == 2
    assert "Did you mean `refund`" in caplog.text and "Did you mean `amount`" in caplog.text
    pay = {"name": "refund", "parameters": {"type": "object", "properties": {"amout": {}}}}
    assert len(shop.rules.misfits([pay])) == 2


@pytest.mark.parametrize("value", ["\ud800", "9" * 5000, 10**400, float("nan"), "deep"], ids=type)
def test_no_argument_crashes_the_host(tmp_path, value):
    for _ in range(150 if value == "deep" else 0):
        value = [value]
    rule = forbid("size(action.sources.text) > 9 || action.text == ''", "note")
    shop = Shop(tmp_path, rule, evaluator=lambda _: False)
    result = shop.run(("note", {"text": value}), refund(1))
    assert result["mpr_run_id"] and shop.ran[-1] == 1
