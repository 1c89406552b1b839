import json
import re
import subprocess
import sys

import pytest
from debugged import HOSTILE, awaiting, cli, files_in, logged, served
from middleware_shop import LIMIT, forbid
from piloted import review
from places import ROOT

from mpr import Rule, RuleMemory
from mpr.debugger.sources import open_conversations
from mpr.debugger.views import fact_lines
from mpr.errors import InputError

UNINSURED = "action.about.reservation_id.insurance == 'no'"
NARROWER = f"{UNINSURED} && action.about.reservation_id.cabin != 'business'"


def test_the_whole_job_from_a_real_log_to_a_stopped_agent(shared, tmp_path):
    log, memory = shared / "logs/airline/train.jsonl", tmp_path / "memory"
    text = "An uninsured booking cannot be cancelled."
    id_ = awaiting(
        memory, Rule(text=text, effect="forbid", action="cancel_reservation", when=UNINSURED)
    )
    command = [sys.executable, ROOT / "tests/support/airline_desk.py", memory]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def cancel(cabin):
        print(cabin, file=agent.stdin, flush=True)
        return json.loads(agent.stdout.readline())

    async def script(user):
        assert "322 conversations · 154 failed" in await user.press()
        await user.press("f", "F")
        user.paste("cancel_reservation")
        assert "failed, tool cancel_reservation" in await user.press("enter")
        await user.press("slash")
        user.paste("family emergency")
        await user.press("enter")
        assert "family emergency" in await user.press("enter")

        listed = await user.press("escape", "r")
        assert "1 rule to decide on" in listed and text in listed
        before = user.app.screen.rule.record
        assert "▌disputed" in await user.press("enter")
        assert "marked right (by ana" in await user.press("y")
        marked = user.app.screen.rule.record
        assert marked.passed_stopped == before.passed_stopped - 1
        assert f"would stop {id_}" in await user.press("enter")

        await user.press("escape", "e")
        user.paste(NARROWER)
        assert f"(was {marked.passed_stopped})" in await user.press("enter")
        await user.press("enter")
        assert user.app.screen.rule.record.passed_stopped < marked.passed_stopped
        assert cancel("economy") == "Cancelled."
        assert "will refuse the calls" in await user.press("a")
        assert "approved ·" in await user.press("enter")
        assert "0 rules to decide on" in await user.press("escape")

    with subprocess.Popen(command, **pipes) as agent:
        review(log, script, size=(80, 24), memory=str(memory))
        assert cancel("economy").startswith(f"Not executed. {text}")
        assert cancel("business") == "Cancelled."
    rule = RuleMemory(memory).get(id_)
    assert (rule.when, rule.status, rule.by, bool(rule.at)) == (NARROWER, "enforced", "ana", True)


def test_looking_changes_nothing_and_text_stays_text(tmp_path):
    log, memory = logged(tmp_path, request=HOSTILE)
    awaiting(memory, forbid("action.args.order == 2").model_copy(update={"text": HOSTILE}))
    before = files_in(tmp_path)

    async def script(user):
        steps = [[], ["enter"], ["m"], ["escape", "escape", "r"], ["down", "e"], ["escape", "x"]]
        for keys in [*steps, ["escape", "up", "enter"]]:
            shown = await user.press(*keys)
            assert "<img src=x" in shown and "\x1b" not in shown and "\x07" not in shown
        assert "[bold red]x[/]" in shown

    review(log, script, memory=str(memory))
    assert files_in(tmp_path) == before


def test_a_conversation_is_marked_failed_in_the_app(tmp_path):
    log, memory = logged(tmp_path)

    async def script(user):
        await user.press()
        await user.press("down", "enter", "m")
        user.paste("It was not owed.")
        assert "failed (by ana" in await user.press("enter")
        assert "2 failed" in await user.press("escape")
        assert "2 of 2 that failed" in await user.press("r")

    review(log, script, memory=str(memory))


def test_the_most_useful_rule_comes_first_with_its_failure_and_its_disputed_calls(tmp_path):
    log, memory = logged(tmp_path)
    advice = awaiting(memory, Rule(text="Be kind."))
    exact = awaiting(memory, forbid("action.args.amount > 800"))
    rules = json.loads(cli("show", log, "--memory", memory, "--rules", "--json").stdout)["rules"]
    assert [rule["id"] for rule in rules[::2]] == [exact, advice]
    assert [call["conversation"] for call in rules[1]["blocked_calls"]] == ["fair", "big"]
    text = " ".join(cli("show", log, "--memory", memory, "--rules").stdout.split())
    assert "failure big Refund my order. comment Too much." in text


def test_a_decision_is_refused_on_a_bad_condition_or_a_rule_that_has_changed(tmp_path):
    log, memory = logged(tmp_path)
    desk = open_conversations(log, {"memory": str(memory)}, by="ana").review()
    (case,) = desk.waiting()
    with pytest.raises(InputError, match="Unknown fact"):
        desk.trial(case, LIMIT.text, "amount > 5")
    RuleMemory(memory).edit(case.rule.id, when="action.args.amount > 5")
    with pytest.raises(InputError, match="has changed since it was shown"):
        desk.decide(case, "approve")
    (case,) = desk.waiting()
    desk.decide(case, "ask")
    assert (case.rule.effect, case.rule.status, case.rule.by) == ("ask", "enforced", "ana")
    desk.decide(case, "retire")
    assert case.rule.status == "retired" and not desk.waiting()


def test_a_held_turn_is_flagged_and_its_hold_is_marked_wrong(tmp_path):
    memory = served(tmp_path)

    async def script(user):
        assert "Refund my order. ? unjudged · 2 held" in await user.press()
        assert "held: 1 conversation" in await user.press(*"ffff")
        await user.press("enter", "w")
        assert "No rule held this" in next(iter(user.app._notifications)).message
        assert "because action.args.amount = 900" in await user.press("n")
        assert "marked wrong (by ana" in await user.press("w")
        assert "▌wrong first refund(amount=900)" in await user.press("r") + await user.press(
            "enter"
        )
        assert "refund in first, by ana" in await user.press("escape", "escape", "escape", "o")
        await user.press("escape")
        assert not re.search(r"\b(episode|won|lost|fork)", await user.press("question_mark"))

    review(memory, script, size=(100, 50))
    (wrong,) = json.loads(cli("impact", memory, "--json").stdout)["marked_wrong"]
    assert (wrong["conversation"], wrong["tool"], wrong["by"]) == ("first", "refund", "ana")


def test_a_long_history_is_listed_a_page_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("mpr.debugger.sources.RecordedView.page_size", 1)
    memory = served(tmp_path)
    page = json.loads(cli("show", memory, "--json").stdout)
    assert (len(page["rows"]), page["more"], page["conversations"]) == (1, True, 2)
    assert len(json.loads(cli("show", memory, "--json", "--limit", 0).stdout)["rows"]) == 2

    async def script(user):
        await user.press()
        assert "Refund my order." in await user.press("G")

    review(memory, script)


def test_the_facts_behind_a_block_leave_out_a_record_whose_fields_are_shown():
    facts = {"about.id": {"cabin": "economy", "legs": 4}, "about.id.cabin": "economy", "about.i": 1}
    assert [each.text for each in fact_lines(facts)] == [
        'about.id.cabin = "economy"',
        "about.i = 1",
    ]
