import pytest
from histories import conversation, forbid, refund

from mpr.memory.learning.backtest import backtest, share
from mpr.rule import Mark, Record, Rule

RULES = {"big": forbid("action.args.amount > 500"), "words": Rule(text="Be kind.")}


def test_only_a_judged_call_that_worked_counts():
    earlier = conversation("earlier", refund(900), refund(1), passed=True) | {"judged_from": 3}
    history = [
        conversation("f1", refund(900), refund(800), passed=False, task="a"),
        conversation("f2", refund(900), passed=False, task="a"),
        conversation("f3", refund(5), passed=False),
        conversation("p1", refund(600), passed=True),
        conversation("p2", refund(600, result="Error: no funds"), passed=True),
        conversation("open", refund(700)),
        earlier,
    ]
    tested = backtest(RULES, iter(history))
    assert (list(tested.rules), len(tested.runs)) == (["big"], 7)
    counts = {"failed": 3, "passed": 3, "failed_tasks": 1, "passed_tasks": 1}
    counts |= {"unjudged": 1, "unjudged_stopped": 1}
    assert tested.record("big") == Record(failed_stopped=2, passed_stopped=1, **counts)
    standing = tested.standing("big")
    assert (standing["unjudged_stopped"], standing["blocked_calls"]) == (1, 6)
    first = tested.blocks["big"][0]
    assert (first["call"], first["event"], first["facts"]) == ("c0", 2, {"action.args.amount": 900})


def test_a_mark_outranks_the_verdict_and_a_doubt_blocks():
    rules = {"r": forbid("action.about.order.paid == false")}
    history = [conversation(id, refund(1), passed=id < "c") for id in "abcd"]
    marks = [Mark(conversation=id, call="c0", right=id == "a", by="me", at="") for id in "ac"]
    tested = backtest(rules, history, lambda id: marks)
    assert tested.stopped("r") == {"b", "d"} and tested.record("r").unevaluated == 4
    assert "action.about.order" in tested.blocks["r"][0]["unevaluated"]


def test_where_the_record_lacks_a_fact_it_cannot_tell():
    rules = {"late": forbid("now.getHours() > 17"), "first": forbid("!('look' in done)")}
    whole = conversation("whole", refund(1), passed=True)
    tested = backtest(rules, [whole, whole | {"id": "expired", "partial": True}])
    assert tested.blocks["late"] == [] and tested.standing("late")["cannot_tell"] == 2
    assert tested.stopped("first") == {"whole"} and tested.standing("first")["cannot_tell"] == 1


def test_a_rule_may_name_several_tools_or_the_reply():
    rules = {"both": forbid("true", "refund, look"), "reply": forbid("'refund' in done", "(reply)")}
    talk = conversation("c", ("look", {}), refund(1), ("other", {}), passed=False, reply="Bye.")
    tested = backtest(rules, [talk])
    assert [each["tool"] for each in tested.blocks["both"]] == ["look", "refund"]
    assert ([each["call"] for each in tested.blocks["reply"]], tested.calls) == (["(reply)"], 3)


def test_runs_of_one_task_widen_the_interval():
    apart = share((str(n), n < 20) for n in range(100))
    together = share((str(n // 10), n < 20) for n in range(100))
    assert (apart["low"], apart["high"]) == pytest.approx((0.133, 0.289), abs=0.002)
    assert together["value"] == 0.2 and together["low"] < 0.06 and together["high"] > 0.5
    assert share((str(n // 10), False) for n in range(100))["high"] == pytest.approx(0.2775)
