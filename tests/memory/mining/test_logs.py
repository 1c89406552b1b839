import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np
import pytest
from depot import MISTAKES, WRITES, history
from histories import conversation

from mpr.conversations.readers import read_logs
from mpr.errors import InputError
from mpr.memory.mining.logs import mine_logs, search
from mpr.memory.mining.logs.tables import tables_of
from mpr.memory.rules.call_facts import calls_of
from mpr.memory.rules.conditions import blocks
from mpr.memory.rules.vocabulary import Vocabulary, check_rule


def logs(*arguments, **options):
    return [each for each, _ in history(*arguments, **options)]


def blocked(rules, run):
    calls = calls_of(run, replies=True)
    return {facts.call["id"] for facts in calls if any(blocks(r, facts) for r in rules)}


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
    assert guess.effect == "forbid" and "Do not make up the `address` of `reroute`." in guess.text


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
    runs += shipments(30, lambda case: False)[0]
    runs += [run for make in (wire, pallet, pick(lambda *_: False)) for run in cases(12, make)]
    for table in tables_of(runs, None, Vocabulary()):
        pairs = [rng.sample(range(len(table.clauses)), 2) for _ in range(30)]
        kinds = {(c.kind, c.about): [place] for place, c in enumerate(table.clauses)}
        for rule in [*pairs, *kinds.values()]:
            real = [blocks(table.rule(rule), call.facts) for call in table.calls]
            unknown += sum(block.unknown is not None for block in real if block)
            assert np.array_equal(table.hits(rule), list(map(bool, real))), table.rule(rule).when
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


def test_a_choice_that_the_agent_made_is_told_from_one_that_the_user_asked_for():
    def run(n):
        say = "Send it by express." if n % 4 == 1 else "Send it."
        call = ("send", {"kind": "plain" if n % 4 == 3 else "express"})
        return conversation(f"r{n}", call, passed=n % 2 == 1, say=say)

    [rule] = mine_logs([run(n) for n in range(80)])
    assert "`kind` is 'express' though the user did not say so" in rule.text


def test_a_look_up_gets_a_rule_only_if_it_is_named():
    def found(n):
        return [{"id": f"k{n}", "title": f"thing{n}"}]

    runs = sends(
        80, lambda n: {"to": "order" if n % 2 else f"x{n}"}, lambda n: n % 2 == 1, result_of=found
    )
    assert mine_logs(runs, None, 0.05) == []
    assert len(mine_logs(runs, {"send"}, 0.05)) == 1


NOW = datetime(2025, 3, 3, 12, tzinfo=UTC)


def shipments(count, wrong, seed=0, noise=0.05, reads=1.0):
    """Runs whose records have many shapes, and for each whether `wrong` held for its case."""
    rng, runs, truth = random.Random(seed), [], []
    for n in range(count):
        crate, firm = rng.randrange(10**6), f"{rng.getrandbits(40):x}"
        case = {
            "kg": rng.randrange(1, 400),
            "to": f"u{n}@{rng.choice(['home.test', 'home.test', 'away.test'])}",
            "packed": int((NOW - timedelta(days=rng.uniform(0, 60))).timestamp()),
            "value": f"{rng.uniform(5, 900):.2f}",
            "tags": rng.sample(["cold", "fragile", "signed", "bulk"], 2),
            "lines": [{"sort": rng.choice(["book", "tool", "toy", "acid"])} for _ in range(2)],
            "insurer": rng.choice([None, f"I{n}00"]),
            "zone": rng.choice(["Z1", "Z2", "Z3", "Z4", "Z5"]),
            "zones": rng.sample(["Z1", "Z2", "Z3", "Z4", "Z5"], 3),
            "used": rng.randrange(300),
            "quota": rng.randrange(300, 700),
            "debts": [{"due": rng.randrange(99)} for _ in range(rng.randrange(5))],
            "role": rng.choice(["clerk", "chief", "temp"]),
        }
        record = {name: case[name] for name in ("packed", "value", "tags", "lines", "insurer")}
        account = {"uuid": firm, "zones": case["zones"]}
        account["limits"] = {"used": case["used"], "max quota": case["quota"]}
        calls = [("depot.getCrate", {"crateNo": crate}, {"id": crate, "firm": firm, **record})]
        if rng.random() < reads:
            calls.append(("depot.getAccount", {"account": firm}, {"data": account}))
        calls.append(("depot.listDebts", {}, case["debts"]))
        args = {"crateNo": crate, "kg": case["kg"], "to": case["to"], "via": {"zone": case["zone"]}}
        calls.append(("depot.ship", args, {"waybill": f"W{rng.randrange(10**6)}", "state": "new"}))
        truth.append(bool(wrong(case)))
        passed = truth[-1] == (rng.random() < noise)
        run = conversation(f"s{n}", *calls, passed=passed, say=f"Ship {args}")
        run["events"][-1]["context"] = {"role": case["role"]}
        runs.append(run | {"time": NOW.isoformat()})
    return runs, truth


POLICIES = {
    "`kg` is more than 250": lambda c: c["kg"] > 250,
    "the crate's `value` is more than 600": lambda c: float(c["value"]) > 600,
    "the crate's `packed` is more than 45 days ago": lambda c: (
        NOW.timestamp() - c["packed"] > 45 * 86400
    ),
    "`to` ends with '@away.test'": lambda c: "away" in c["to"],
    "`via.zone` is 'Z2' or 'Z4'": lambda c: c["zone"] in ("Z2", "Z4"),
    "`via.zone` is not among the firm's `zones`": lambda c: c["zone"] not in c["zones"],
    "'signed' is not among the crate's `tags`": lambda c: "signed" not in c["tags"],
    "`sort` is 'acid' for some item of": lambda c: {"sort": "acid"} in c["lines"],
    "the crate's `insurer` is not set": lambda c: c["insurer"] is None and c["kg"] > 100,
    "`kg` plus the firm's `limits.used` is more than": lambda c: c["kg"] + c["used"] > c["quota"],
    "the number of items in `depot.listDebts`'s result is": lambda c: len(c["debts"]) > 2,
    "the context's `role` is 'temp'": lambda c: (
        c["role"] == "temp" and c["kg"] > 100 and "cold" in c["tags"]
    ),
}


@pytest.mark.parametrize("says", POLICIES)
def test_a_policy_is_found_in_records_of_any_shape(says):
    [rule] = mine_logs(shipments(200, POLICIES[says])[0])
    assert rule.action == "depot.ship" and says in rule.text
    runs, truth = shipments(100, POLICIES[says], seed=1)
    assert sum(bool(blocked([rule], r)) != wrong for r, wrong in zip(runs, truth, strict=True)) <= 5


@pytest.mark.parametrize(("reads", "held"), [(1.0, True), (0.7, False)])
def test_an_unread_record_blocks_unless_passed_runs_went_without_it(reads, held):
    [rule] = mine_logs(shipments(200, lambda case: case["used"] > 200, reads=reads)[0])
    [unread], _ = shipments(1, lambda case: False, reads=0)
    assert bool(blocked([rule], unread)) == held


def test_wrong_verdicts_do_not_use_up_the_default_allowance():
    runs, _ = shipments(300, lambda case: case["kg"] > 150, noise=0.04)
    [rule] = mine_logs(runs)
    assert rule.when == "action.args.kg > 150" and false_blocks([rule], runs) > 0.05
    assert false_blocks(mine_logs(runs, None, 0.05), runs) <= 0.05


def answered(run, text):
    return run | {"events": [*run["events"], {"type": "said", "by": "agent", "text": text}]}


def test_a_call_that_must_follow_another_is_a_rule_on_the_reply():
    def run(n):
        amount, told = 17 * n % 400, n % 3 == 0
        calls = [("pay", {"amount": amount}), ("notify", {})][: 1 + told]
        made = conversation(f"r{n}", *calls, passed=told or amount <= 200, say=f"Pay {amount}.")
        return answered(made, "Done.")

    [rule] = mine_logs([run(n) for n in range(150)])
    assert rule.action == "(reply)"
    assert rule.text == (
        "After `pay`, call `notify` before you answer, if `amount` is more than 200."
    )


def test_a_false_claim_is_a_rule_on_the_reply():
    def run(n):
        calls = [("refund_order", {"order": n})] if n % 3 == 0 else []
        reply = "I cannot refund that order." if n % 3 == 1 else "Your order is refunded."
        return answered(conversation(f"r{n}", *calls, passed=n % 3 < 2), reply)

    [rule] = mine_logs([run(n) for n in range(60)])
    assert rule.text == 'Do not say "refunded" unless `refund_order` has worked.'
    assert [bool(blocked([rule], run(n))) for n in range(3)] == [False, False, True]


def test_a_total_over_several_calls_is_found():
    rng = random.Random(0)

    def run(n):
        amounts = [rng.randrange(10, 300) for _ in range(rng.randint(1, 3))]
        calls = [("pay", {"amount": amount}) for amount in amounts]
        return conversation(f"r{n}", *calls, passed=sum(amounts) <= 400, say=f"Pay {amounts}.")

    [rule] = mine_logs([run(n) for n in range(150)])
    assert "the sum of `amount` over all its calls is more than 400" in rule.text


def cases(count, make, seed=0):
    """`make` draws a run's calls, and whether they break the rule."""
    rng = random.Random(seed)
    drawn = [make(rng) for _ in range(count)]
    runs = [
        conversation(f"r{n}", *calls, passed=not wrong, say=f"Do {calls[-1][1]}.")
        for n, (calls, wrong) in enumerate(drawn)
    ]
    return [run | {"time": NOW.isoformat()} for run in runs]


def wire(rng):
    balances = {rng.randrange(10**7, 10**8): rng.randrange(300, 3000) for _ in range(2)}
    (debit, balance), (credit, _) = balances.items()
    calls = [
        ("Inquiry", {"AcctNo": number}, {"Body": {"AcctNo": number, "Balance": f"${held:,}.00"}})
        for number, held in sorted(balances.items())
    ]
    args = {"Wire": {"Debit": debit, "Credit": credit, "Sum": rng.randrange(2000)}}
    return [*calls, ("Submit", args)], args["Wire"]["Sum"] > balance


def loan(form):
    def make(rng):
        late = {f"{rng.getrandbits(32):08x}-a": rng.randrange(-30, 50) for _ in range(3)}
        rows = [
            {"id": id, "attributes": {"due": (NOW - timedelta(days)).strftime(form)}}
            for id, days in late.items()
        ]
        id = rng.choice(list(late))
        return [("loans.index", {}, {"data": rows}), ("loans.renew", {"loan": id})], late[id] >= 30

    return make


def pick(wrong):
    def make(rng):
        rows = [{"sku": f"K{rng.randrange(10**5)}", "toxic": rng.random() < 0.2} for _ in range(4)]
        lines = [{"sku": row["sku"], "qty": rng.randrange(1, 80)} for row in rows[:2]]
        return [("catalogue", {}, rows), ("pick", {"lines": lines})], wrong(rows[:2], lines)

    return make


def pallet(rng):
    id, value = f"P{rng.randrange(10**4)}", rng.randrange(800)
    text = f"Pallet {id}\nstate: {rng.choice(['wet', 'dry'])}\nvalue: {value} EUR"
    return [("inspect", {"pallet": id}, text), ("scrap", {"pallet": id})], value > 500


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (wire, "`Submit` if `Wire.Sum` is more than the debit's `Balance`."),
        (loan("%d/%m/%Y"), "if the loan's `due` is more than 30 days ago."),
        (loan("%m-%d-%Y"), "if the loan's `due` is more than 30 days ago."),
        (loan("%B %d, %Y"), "if the loan's `due` is more than 30 days ago."),
        (loan("%Y%m%d"), "if the loan's `due` is more than 30 days ago."),
        (pick(lambda rows, _: any(r["toxic"] for r in rows)), "`toxic` is true for some item"),
        (pick(lambda _, lines: sum(x["qty"] for x in lines) > 100), "the total `qty` of `lines`"),
        (pallet, "`scrap` if `inspect`'s `value` is more than 500."),
    ],
)
def test_values_are_read_as_tools_write_them(make, says):
    [rule] = mine_logs(cases(120, make))
    assert says in rule.text
    assert all(bool(blocked([rule], run)) != run["passed"] for run in cases(30, make, seed=1))


def test_a_rule_on_deep_fields_with_long_names_fits_in_a_condition():
    def make(rng):
        id, facts = f"R{rng.randrange(10**5)}", [rng.random() < 0.6 for _ in range(2)]
        record = {"reservation_identifier": id}
        for name, value in zip("ab", facts, strict=True):
            for level in range(4):
                value = {f"{name}_{level}_{'long' * 10}": value}
            record |= value
        args = {"reservation_identifier": id}
        return [("get_reservation", args, record), ("cancel", args)], all(facts)

    [rule] = mine_logs(cases(100, make))
    assert rule.when.count("== true") == 2


def test_an_age_is_found_though_some_runs_have_no_time():
    runs = cases(150, loan("%Y-%m-%d"))
    for run in runs[::4]:
        del run["time"]
    assert "more than 30 days ago" in mine_logs(runs)[0].text


def test_a_check_that_several_tools_need_is_one_rule():
    def make(rng):
        checked, args = rng.random() < 0.6, {"order": rng.randrange(999)}
        return [("verify", args)] * checked + [(rng.choice(["pay", "ship"]), args)], not checked

    [rule] = mine_logs(cases(100, make))
    assert sorted(rule.actions) == ["pay", "ship"]
    assert rule.text == "Call `verify` before `{}` or `{}`.".format(*rule.actions)


def test_a_receipt_is_taken_neither_for_a_look_up_nor_for_a_refusal():
    def make(receipt, rng):
        args, amount = {"order": f"o{rng.randrange(9999)}"}, rng.randrange(400)
        calls = [("get_order", args, args), ("pay", args | {"amount": amount}, receipt(rng))]
        return [*calls, ("notify", args | {"amount": 0})], amount > 200

    for receipt in (
        lambda rng: {name: rng.getrandbits(30) for name in "abcd"},
        lambda rng: "Paid. It will not show until tomorrow.",
    ):
        rules = mine_logs(cases(80, partial(make, receipt)))
        assert "`pay` if `amount` is more than 200" in rules[0].text


def test_long_logs_are_sampled_and_a_rare_tool_keeps_its_runs(monkeypatch):
    monkeypatch.setattr(search, "ENOUGH_RUNS", 80)
    common = [conversation(f"c{n}", ("wave", {}), passed=True) for n in range(1000)]
    rare = cases(80, pallet)
    assert len(list(search._sample(common + rare))) == 160
    assert mine_logs(common + rare)[0].action == "scrap"


def test_a_follow_up_depends_on_the_record_of_the_call_that_it_follows():
    def make(rng):
        rows = [{"id": f"d{rng.randrange(9999)}", "shared": rng.random() < 0.5} for _ in range(2)]
        reads = [("get_disk", {"disk_id": row["id"]}, row) for row in rows]
        told, wiped = rng.random() < 0.3, rng.choice(rows)
        calls = [*reads, ("wipe", {"disk_id": wiped["id"]})] + [("notify", {})] * told
        return calls, wiped["shared"] and not told

    [rule] = mine_logs([answered(run, "Done.") for run in cases(150, make)])
    assert rule.text.endswith("call `notify` before you answer, if the disk's `shared` is true.")


def test_real_logs_whose_policy_is_out_of_reach_give_no_accident(shared):
    assert mine_logs(list(read_logs(shared / "logs" / "airline" / "train.jsonl"))) == []
