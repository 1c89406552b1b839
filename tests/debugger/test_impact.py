import json
import random
import tracemalloc
from collections import Counter

import pytest
from debugged import HOSTILE, awaiting, called, cli, said, served, trained
from fake_embeddings import WordEmbeddings
from middleware_shop import LIMIT, forbid
from scripted import ScriptedModel

from mpr import Guard, RuleMemory
from mpr.debugger.impact import Impact, difference, pass_rate
from mpr.debugger.views import sections_text
from mpr.errors import InputError

ASKED, SORRY = said("user", "Refund it."), said("agent", "Sorry.")
AMOUNT, DONE = {"action.args.amount": 900}, {"done": []}


def pay(amount=900, **fields):
    return called("refund", {"amount": amount, "note": fields.pop("note", "")}, **fields)


def reply(text="Refunded.", **fields):
    return called("(reply)", {"text": text}, rule="r1", **fields)


def impact_of(*threads):
    found = Impact({}, {})
    for turns in threads:
        found.add_thread({"id": "t", "events": [], "time": "2025-01-01", **each} for each in turns)
    return found


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        ([[pay(rule="r1"), called("verify"), pay()]], "met"),
        ([[pay(rule="r1", facts=DONE), called("verify"), pay(note="Verified.")]], "met"),
        ([[pay(rule="r1"), said("agent", "Sure?")], [pay()]], "met"),
        ([[pay(rule="r1"), pay(500), called("verify"), pay()]], "met"),
        ([[pay(rule="r1", facts=AMOUNT), called("verify"), pay(450), pay(450)]], "changed"),
        ([[pay(rule="r1"), called("transfer"), SORRY]], "other_way"),
        ([[pay(rule="r1", status="challenged"), pay()]], "insisted"),
        ([[pay(rule="r1", status="challenged"), called("look"), pay(shadow=["r1"])]], "insisted"),
        ([[pay(rule="r1", status="challenged"), called("look"), pay()]], "met"),
        ([[pay(rule="r1"), SORRY]], "gave_up"),
        ([[pay(rule="r1"), called("get_order"), SORRY]], "gave_up"),
        ([[pay(rule="r1"), called("transfer", status="failed"), SORRY]], "gave_up"),
        ([[pay(rule="r1", message="m"), pay(5, message="m"), SORRY]], "gave_up"),
        ([[pay(rule="r1"), SORRY], [called("look"), pay(5)]], "gave_up"),
        ([[pay(rule="r1"), SORRY], [SORRY], [pay()]], "gave_up"),
        ([[reply(), pay(), said("agent", "Refunded.")]], "met"),
        ([[reply(), SORRY]], "changed"),
        ([[reply(status="challenged"), said("agent", "Refunded.")]], "insisted"),
        ([[reply(), said("agent", "Let me see."), called("look")]], "gave_up"),
    ],
)
def test_what_the_agent_did_next(turns, expected):
    as_turns = [{"events": [ASKED, *events]} for events in turns]
    as_a_log = [{"events": [each for turn in as_turns for each in turn["events"]]}]
    for thread in (as_turns, as_a_log):
        found = impact_of(thread).json()
        assert +Counter(found["next"]) == +Counter(found["rules"][0]["next"]) == {expected: 1}


def test_a_reply_that_was_held_to_the_end_and_another_thread_are_no_recovery():
    stopped = [{"events": [ASKED, reply(), reply(), SORRY], "stop": "held"}]
    found = impact_of(stopped, [{"events": [pay(rule="r1")]}], [{"events": [pay()]}]).json()
    assert (found["held"], found["held_calls"], found["held_replies"]) == (3, 1, 2)
    assert found["next"]["gave_up"] == 3 and found["calls"] == 2


def test_a_step_towards_a_call_that_is_held_again_is_no_other_way():
    events = [ASKED, pay(rule="r1"), called("verify"), pay(rule="r1"), SORRY]
    assert +Counter(impact_of([{"events": events}]).json()["next"]) == {"gave_up": 2}


def test_a_postponed_call_is_no_hold_and_each_of_several_rules_is_counted():
    both = pay(rule="r1")
    both["rejection"]["rules"] = ["r1", "r2"]
    found = impact_of([{"events": [both, pay(status="postponed")]}]).json()
    assert found["held"] == 1 and [rule["held"] for rule in found["rules"]] == [1, 1]


def test_it_reports_what_happened_and_not_what_todays_rules_would_do(tmp_path):
    memory = served(tmp_path)
    (limit,) = [rule for rule in RuleMemory(memory).rules() if rule.text == LIMIT.text]
    RuleMemory(memory).edit(limit.id, when="false")
    new = awaiting(memory, forbid("action.args.amount > 1").model_copy(update={"text": HOSTILE}))
    found = json.loads(cli("impact", memory, "--json").stdout)
    assert (found["turns"], found["threads"], found["held"], found["model_judged"]) == (3, 2, 2, 1)
    assert {r["id"]: r["held"] for r in found["rules"] if r["held"]} == {
        limit.id: 1,
        "r0123abcd": 1,
    }
    assert found["never_fired"] == found["awaiting_approval"] == [new] and not found["holdout"]
    text = cli("impact", memory).stdout
    assert "1 call and 1 reply, in 2 turns" in text and "\x1b" not in text
    assert json.loads(cli("impact", memory, "--since", "2999-01-01", "--json").stdout)["turns"] == 0


def test_it_agrees_with_what_a_guard_did(tmp_path):
    memory, embeddings = tmp_path / "memory", WordEmbeddings()
    guard = Guard(ScriptedModel(reply=str), memory, embeddings=embeddings, holdout=0.5)
    verified = guard.memory().add(forbid("!('verify' in done)")).id
    claim = "action.args.text.contains('Refunded') && !('refund' in done)"
    honest = guard.memory().add(forbid(claim, "(reply)")).id
    held_out = 0
    for number in range(8):
        with guard.turn("Refund it.", thread=f"thread-{number}") as turn:
            assert turn.check("refund", {"amount": 5}) and turn.reply("Refunded.")
            for name in ("verify", "refund") if number < 3 else ():
                assert turn.check(name, {"amount": 5}) is None
                turn.done("Done.")
            assert turn.reply("Refunded." if number < 3 else "I cannot.") is None
        guard.feedback(turn.id, passed=True)
        held_out += turn.held_out
    found = json.loads(cli("impact", memory, "--json").stdout)
    assert [found[name] for name in ("turns", "held", "held_replies", "passed")] == [8, 16, 8, 8]
    assert {rule["id"]: +Counter(rule["next"]) for rule in found["rules"]} == {
        verified: {"met": 3, "gave_up": 5},
        honest: {"met": 3, "changed": 5},
    }
    assert found["holdout"]["held_out"]["threads"] == held_out > 0
    assert "held reply    Refunded." in cli("show", memory, "thread-7").stdout


def test_a_run_is_no_memory(tmp_path):
    with pytest.raises(InputError, match="Name an agent's memory"):
        cli("impact", trained(tmp_path / "run"))


def test_the_trend_is_by_day_and_then_by_week():
    def trend(*days):
        found = impact_of(*([{"time": f"2025-01-{n:02}", "passed": n > 6}] for n in days)).json()
        return [(each["from"], each["passed"], each["failed"]) for each in found["trend"]]

    assert trend(7, 6) == [("2025-01-06", 0, 1), ("2025-01-07", 1, 0)]
    assert trend(7, 6, 30) == [("2025-01-06", 1, 1), ("2025-01-27", 1, 0)]


def test_a_holdout_is_compared_on_its_own_days_once_there_are_enough_threads():
    def threads(number, passed, turns=1, **fields):
        return [[{"passed": n < passed, **fields}] * turns for n in range(number)]

    advised, earlier = threads(100, 90), threads(500, 0, time="2024-12-01")
    few = impact_of(*advised, *threads(3, 0, turns=50, held_out=True))
    assert "Too few" in " ".join(sections_text(few.overview().sections))
    found = impact_of(*earlier, *advised, *threads(40, 20, held_out=True))
    assert found.json()["holdout"]["gain"]["value"] == pytest.approx(0.4)
    assert "+40.0 points (95% interval +23" in " ".join(sections_text(found.overview().sections))


def test_the_interval_is_newcombes_and_repeated_turns_do_not_narrow_it():
    # Newcombe (1998), table II: 56 of 70 against 48 of 80.
    for k in (1, 20):
        a, b = (pass_rate(Counter({(k, k): x, (k, 0): n - x})) for x, n in ((56, 70), (48, 80)))
        found = difference(a, b)
        assert (found["low"], found["high"]) == pytest.approx((0.0524, 0.3339), abs=1e-4)


def test_the_interval_seldom_shows_a_gain_that_is_not_there():
    rng = random.Random(0)

    def side(threads):
        drawn = ((rng.choice([1, 1, 2, 8]), rng.betavariate(0.6, 0.3)) for _ in range(threads))
        return pass_rate(Counter((n, sum(rng.random() < p for _ in range(n))) for n, p in drawn))

    gains = [difference(side(100), side(30)) for _ in range(500)]
    assert sum(not each["low"] <= 0 <= each["high"] for each in gains) <= 0.08 * len(gains)


def test_memory_stays_flat():
    def peak(turns):
        tracemalloc.start()
        impact_of({"events": [ASKED, pay(n, rule="r1")], "passed": True} for n in range(turns))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(2000) < 2 * peak(200) + 10_000
