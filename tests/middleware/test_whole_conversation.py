"""What the learner reads, and what a verdict covers."""

import json
import re
import sqlite3
import zipfile
from contextlib import closing

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command
from middleware_shop import LIMIT, Shop, answers, forbid, lesson, refund
from places import SAMPLES

from mpr.conversations.episodes import read_recorded
from mpr.conversations.model import calls_in

THREAD = {"configurable": {"thread_id": "1"}}
CODE = "def f():\n    if x:\n        return " + "1 + " * 400 + "2"


def test_the_learner_reads_every_turn_the_prompt_the_tools_and_whole_arguments(tmp_path):
    host = {"checkpointer": InMemorySaver(), "system_prompt": "Policy:\n  - Be kind."}
    shop = Shop(tmp_path, host=host)
    shop.run(("note", {"text": CODE}), refund(900), say="First.", config=THREAD)
    shop.rules.feedback(shop.run(say="Bye.", config=THREAD)["mpr_run_id"], passed=False)
    for prompt in shop.studied:
        for part in (
            "Policy:\n  - Be kind.",
            "First.",
            CODE,
            "Step 2. <call>refund",
        ):
            assert part in prompt
        assert not {"door", "bell", "prefer", "leads"} & set(prompt.replace('"', " ").split())
    assert re.search(r"takes: .*amount.*1000", shop.studied[1])


def test_a_verdict_on_a_thread_outranks_those_on_its_turns(tmp_path):
    shop = Shop(tmp_path, host={"checkpointer": InMemorySaver()}, evaluator=lambda _: True)
    shop.run(refund(900), config=THREAD)
    last = shop.run(say="Bye.", config=THREAD)["mpr_run_id"]
    assert shop.rules.feedback(last, passed=False)[0]["verdict"] == "rejected"
    assert shop.rules.feedback("1", passed=False, thread=True)[0]["verdict"] == "admitted"
    [whole] = read_recorded(tmp_path / "conversations")
    assert (whole["id"], whole["passed"], whole["judged_from"]) == (last, False, 0)


def test_a_later_fuller_comment_is_learned_from_once(tmp_path):
    shop = Shop(tmp_path)
    run_id = shop.run(refund(900))["mpr_run_id"]
    for comment in ("", "Too much.", "Too much. Ask a manager.", "Too much.", ""):
        shop.rules.feedback(run_id, passed=False, comment=comment)
    assert len(shop.studied) == 6 and "Ask a manager." in shop.studied[-1]


@pytest.mark.parametrize(
    "fields",
    [
        {"effect": "forbid", "when": "amount is large"},
        {"effect": "forbid", "when": "action.about.order.stat == 'sent'"},
        {"effect": "prefer"},
    ],
)
def test_a_rule_that_cannot_be_executed_still_reaches_the_prompt(tmp_path, fields):
    shop = Shop(tmp_path, evaluator=lambda _: False, trusted=True)
    shop.teach = lambda: lesson({"text": "Refund no sent order.", "action": "refund", **fields})
    shop.run(("note", {"text": '{"order": 1, "state": "sent"}'}), refund(900))
    assert [rule.effect for rule in shop.rules.memory().rules("advisory")] == ["advise"]
    shop.run()
    assert "Refund no sent order." in shop.prompts[-1][0].text


def test_a_number_in_a_reflection_is_prose_but_a_step_must_exist(tmp_path):
    shop = Shop(tmp_path)
    for step, count in ((9, 0), (1, 1)):
        said = {"step": step, "cause": "It refunded 901 with order 2.", "edits": [dict(LIMIT)]}
        shop.teach = lambda said=said: json.dumps(said)
        run_id = shop.run(refund(900), say="I want a refund of 900.")["mpr_run_id"]
        assert len(shop.rules.feedback(run_id, passed=False)) == count


def test_back_tests_use_passes_however_old(tmp_path):
    shop = Shop(tmp_path, evaluator=lambda _: True)
    for amount in [600] * 5 + [1] * 51:
        shop.run(refund(amount, order=amount))
    [decision] = shop.rules.feedback(shop.run(refund(900))["mpr_run_id"], passed=False)
    assert decision["verdict"] == "rejected"


@pytest.fixture
def released(tmp_path):
    """Conversations and checkpoints that release 0.1 made, with scripted models."""
    zipfile.ZipFile(SAMPLES / "conversations-v1.zip").extractall(tmp_path)
    with closing(sqlite3.connect(tmp_path / "threads.sqlite3", check_same_thread=False)) as db:
        yield SqliteSaver(db)


def test_released_conversations_open_and_serve_as_history(tmp_path, released):
    found = list(read_recorded(tmp_path / "conversations"))
    assert {each["id"][-1]: each.get("passed") for each in found} == {
        "1": True,
        "2": None,
        "3": False,
    }
    shop = Shop(tmp_path, retention_days=100_000)
    second, third = (f"00000000-0000-0000-0000-00000000000{n}" for n in (2, 3))
    assert shop.rules.feedback(third, passed=False, comment="Too much.") and not shop.studied
    shop.teach = lambda: lesson(*(dict(forbid(f"action.args.amount > {n}")) for n in (30, 100)))
    decisions = shop.rules.feedback(second, passed=False)
    assert [each["verdict"] for each in decisions] == ["rejected", "admitted"]


def test_a_released_thread_keeps_the_calls_that_were_trimmed(tmp_path, released):
    once = forbid("history.exists(h, h.name == 'refund' && h.args.order == action.args.order)")
    rules = once, forbid("size(done) != 3")
    shop = Shop(tmp_path, *rules, host={"checkpointer": released})
    thread = {"configurable": {"thread_id": "trimmed"}}
    shop.run(refund(1, order=1), refund(2, order=2), config=thread)
    shop.run(refund(3, order=3), config=thread)
    assert shop.ran == [3]


def test_a_released_thread_that_was_paused_in_mid_turn_goes_on(tmp_path, released):
    host = {"checkpointer": released, "middleware": [HumanInTheLoopMiddleware({"refund": True})]}
    shop = Shop(tmp_path, forbid("observation != 'checked' || size(done) != 1"), host=host)
    resume = Command(resume={"decisions": [{"type": "approve"}]})
    result = shop.agent.invoke(resume, {"configurable": {"thread_id": "paused"}})
    assert answers(result) == ["checked", "Refunded 7.0."]
    [turn] = read_recorded(shop.rules.conversation(result["mpr_run_id"]))
    assert [call["name"] for call in calls_in(turn["events"])] == ["note", "refund"]
