import random
from collections import Counter

import numpy as np
import pytest
from depot import MISTAKES, WRITES, history
from histories import conversation

from mpr.conversations.readers import read_logs
from mpr.errors import InputError
from mpr.memory.mining.logs import mine_logs
from mpr.memory.mining.logs.survey import calls_of
from mpr.memory.mining.logs.table import rule_of, tables_of
from mpr.memory.rules.conditions import blocks
from mpr.memory.rules.vocabulary import Vocabulary, check_rule


def logs(*arguments, **options):
    return [each for each, _ in history(*arguments, **options)]


def blocked(rules, run):
    return {scene.call["id"] for scene in calls_of(run) if any(blocks(r, scene) for r in rules)}


def false_blocks(rules, runs):
    passed = [run for run in runs if run["passed"]]
    return sum(bool(blocked(rules, run)) for run in passed) / len(passed)


def shuffled(runs, seed):
    verdicts = random.Random(seed).sample([run["passed"] for run in runs], len(runs))
    return [run | {"passed": passed} for run, passed in zip(runs, verdicts, strict=True)]


def sends(count, args_of, passed_of, task_of=lambda n: None, result_of=lambda n: "Done."):
    return [
        conversation(
            f"r{n}", ("send", args_of(n), result_of(n)), passed=passed_of(n), task=task_of(n)
        )
        for n in range(count)
    ]


@pytest.mark.parametrize(("tools", "tasks"), [(WRITES, 30), (None, 0)])
def test_planted_rules_are_found_and_hit_only_the_wrong_call(tools, tasks):
    rules = mine_logs(logs(500, tasks=tasks), tools, 0.05)
    assert {rule.action for rule in rules} == WRITES and len(rules) == len(MISTAKES)
    caught = Counter()
    for run, wrong in history(150, seed=1):
        assert blocked(rules, run) == ({wrong[1]} if wrong else set())
        caught[wrong and wrong[0]] += 1
    assert all(caught[mistake] for mistake in MISTAKES)
    guess = next(rule for rule in rules if "sources" in rule.when)
    assert guess.effect == "forbid" and "Do not guess `address`: look it up" in guess.text


def test_only_the_named_tools_get_rules_whatever_the_order_of_the_logs():
    runs = logs(300)
    rules = mine_logs(runs, {"reroute"}, 0.05)
    assert {rule.action for rule in rules} == {"reroute"}
    assert mine_logs(runs[::-1], {"reroute"}, 0.05) == rules


def test_the_set_stays_within_the_allowance():
    runs = sends(300, lambda n: {"count": 900 if n % 3 == 0 else 5}, lambda n: n % 3 > 0 or n < 24)
    assert false_blocks(mine_logs(runs, None, 0.05), runs) == 8 / 208
    assert mine_logs(runs, None, 0.03) == []


def test_nothing_holds_without_a_pattern():
    runs = logs(200)
    assert mine_logs(logs(200, slips=0), WRITES, 0.05) == []
    assert [mine_logs(shuffled(runs, seed), WRITES, 0.05) for seed in range(2)] == [[], []]
    assert mine_logs([], None, 0.05) == []
    assert mine_logs([run | {"passed": False} for run in runs], None, 0.05) == []
    assert mine_logs([run | {"partial": True} for run in runs], None, 0.05) == []


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("to", "AB12", "CD34"),
        ("user_id", 7, 8),
        ("first_name", "ines", "omar"),
        ("to", "a@b.c", "d@b.c"),
    ],
)
def test_no_id_or_name_is_memorised(name, bad, good):
    runs = sends(80, lambda n: {name: good if n % 2 else bad}, lambda n: n % 2 == 1)
    assert mine_logs(runs, None, 0.05) == []


def test_a_hard_task_is_no_rule():
    def mined(task_of):
        runs = sends(120, lambda n: {"count": 900 if n < 40 else 5}, lambda n: n >= 40, task_of)
        return mine_logs(runs, None, 0.05)

    assert mined(lambda n: f"t{n // 20}") == []
    assert len(mined(lambda n: f"t{n % 6}")) == 1


def test_a_call_that_did_nothing_is_not_blamed():
    for result, count in (("Sent.", 1), ("Recipient not found.", 0), ("Error: no.", 0)):
        runs = sends(
            80,
            lambda n: {"to": "order" if n % 2 else f"x{n}"},
            lambda n: n % 2 == 1,
            result_of=lambda n, result=result: "Sent." if n % 2 else result,
        )
        assert len(mine_logs(runs, None, 0.05)) == count


def test_the_table_agrees_with_blocks_on_odd_arguments():
    rng, runs = random.Random(0), logs(60)
    odd = [None, "", "soon", 3, 2.5, True, [], ["a"], {"k": 1}, "2025-13-45", "it's \\"]
    for run in runs[::4]:
        args = run["events"][-1]["args"]
        args[rng.choice([*args, "in", "odd name"])] = rng.choice(odd)
    unknown = 0
    for table in tables_of(runs, WRITES):
        scenes = [scene for run in runs for scene in calls_of(run) if scene.name == table.tool]
        for _ in range(60):
            pair = rng.sample(range(len(table.clauses)), 2)
            rule = rule_of(table.tool, [table.clauses[index] for index in pair])
            real = [blocks(rule, scene) for scene in scenes]
            unknown += sum(block.unknown is not None for block in real if block)
            assert np.array_equal(table.hits[pair].all(axis=0), [bool(block) for block in real])
    assert unknown


def test_rules_fit_the_tools_schemas():
    schema = {
        "type": "object",
        "properties": {"to": {"type": "string"}},
        "additionalProperties": False,
    }
    tools = {"send": {"description": "", "parameters": schema}}
    runs = sends(80, lambda n: {"to": "order"} if n % 2 else {"too": f"x{n}"}, lambda n: n % 2 == 1)
    [rule] = mine_logs([run | {"tools": tools} for run in runs], None, 0.05)
    check_rule(rule, Vocabulary.of_tools(tools))


@pytest.mark.parametrize("share", [-0.1, 5, float("nan")])
def test_a_bad_allowance_is_refused(share):
    with pytest.raises(InputError, match="share from 0 to 1"):
        mine_logs([], None, share)


def test_real_logs_give_a_rule_against_guessed_addresses(shared):
    runs = list(read_logs(shared / "logs" / "office" / "train.jsonl"))
    rules = mine_logs(runs, {"email.forward_email"}, 0.05)
    assert "size(action.sources.recipient) == 0" in rules[0].when
    assert false_blocks(rules, runs) <= 0.05


@pytest.mark.parametrize(("bad", "count"), [("express", 1), ("refund", 0)])
def test_a_choice_is_refused_only_where_the_user_did_not_name_it(bad, count):
    runs = sends(80, lambda n: {"kind": "plain" if n % 2 else bad}, lambda n: n % 2 == 1)
    assert runs[0]["events"][1]["text"] == "Refund my order."
    rules = mine_logs(runs, None, 0.05)
    assert len(rules) == count and all(blocked([rule], runs[0]) for rule in rules)


def test_a_look_up_gets_a_rule_only_if_it_is_named():
    def found(n):
        return [{"id": f"k{n}", "title": f"thing{n}"}]

    runs = sends(
        80, lambda n: {"to": "order" if n % 2 else f"x{n}"}, lambda n: n % 2 == 1, result_of=found
    )
    assert mine_logs(runs, None, 0.05) == []
    assert len(mine_logs(runs, {"send"}, 0.05)) == 1
