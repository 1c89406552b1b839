import random

import pytest
from fake_embeddings import WordEmbeddings
from histories import conversation, forbid, refund

from mpr.memory.learning.backtest import CallTrail
from mpr.memory.learning.calls.corpus import Corpus
from mpr.memory.learning.gate import Gate, History, admit_best_first, chance
from mpr.memory.learning.ledger import Ledger
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.snapshot import Snapshot
from mpr.rule import Proposal, Record, StoredRule

BIG = forbid("action.args.amount > 500")


def runs(*kinds):
    """Each kind is a count, an amount, a verdict and, optionally, the one task that they share."""
    return [
        conversation(f"{k}-{n}", refund(amount), passed=passed, task=task[0] if task else None)
        for k, (count, amount, passed, *task) in enumerate(kinds)
        for n in range(count)
    ]


def history(conversations, **options):
    return History(lambda: list(map(CallTrail.of, conversations)), Snapshot.empty(), **options)


def selected(conversations, rules, mined=(), passage="", max_rules=None, **options):
    ledger, past = Ledger(Snapshot.empty()), history(conversations, **options)
    tried = None if past.bears_out(rules, ()) else len(rules)
    vocabulary = Corpus(conversations).vocabulary
    gate = Gate(ledger, vocabulary, "model", "logs", "", (), history=past, tried=tried)
    written = [Proposal(**dict(rule), passage=passage) for rule in rules]
    admit_best_first(gate, written, mined, max_rules)
    return ledger


@pytest.mark.parametrize(
    ("kinds", "tried", "objection"),
    [
        ([(1, 900, False)], None, None),
        ([(1, 900, False), (1, 900, True), (50, 1, True)], None, "do not outweigh"),
        ([(6, 900, False), (1, 900, True), (50, 1, True)], None, None),
        ([(3, 900, False, "same"), (1, 900, True), (50, 1, True)], None, "do not outweigh"),
        ([(30, 900, False), (4, 900, True), (50, 1, True)], None, "over the limit of 5%"),
        ([(6, 900, False), (9, 900, True), (4, 1, False), (300, 1, True)], 20, None),
        ([(3, 900, False), (50, 1, False), (50, 1, True)], 1, None),
        ([(1, 900, False), (30, 900, None)], None, "30 of 30 with no verdict"),
        ([(1, 900, False), (3, 900, None)], None, "3 of 3 with no verdict"),
        ([(1, 900, False), (6, 900, None), (24, 1, None)], None, None),
        ([(5, 900, False), (30, 900, None)], None, None),
        ([(9, 900, False), (2, 900, True), (9, 1, True), (200, 1, None)], None, None),
        ([(3, 900, False), (50, 1, False), (50, 1, True)], 20, "could be chance"),
    ],
)
def test_catches_are_weighed_against_false_blocks_and_chance(kinds, tried, objection):
    found = history(runs(*kinds)).objection(BIG, [], tried)
    assert found is None if objection is None else objection in found


def test_a_long_condition_must_catch_in_several_tasks_unless_it_quotes_a_policy():
    long = forbid(" && ".join([BIG.when] * 7))
    one, two = (runs((n, 900, False), (5, 1, False), (9, 1, True)) for n in (1, 2))
    assert "2 different tasks" in history(one).objection(long, [], None)
    assert history(two).objection(long, [], None) is None
    assert history(one).objection(Proposal(**dict(long), passage="No big ones."), [], None) is None


def test_a_ban_of_a_tool_that_passed_runs_need_is_no_precondition():
    idle = [conversation(f"idle{n}", passed=True) for n in range(100)]
    found = history(runs((20, 1, False), (3, 1, True)) + idle).objection(forbid(None), [], None)
    assert "only 3 passed ones use its tool" in found


def test_chance_is_fishers_test():
    record = Record(failed_stopped=3, passed_stopped=1, failed=4, passed=4)
    assert chance(record) == pytest.approx(17 / 70)


def test_the_limit_holds_for_the_set_and_the_better_rule_gets_the_room():
    kinds = (4, 10, False), (1, 10, True), (9, 20, False), (1, 20, True), (20, 30, True)
    weak, strong = forbid("action.args.amount < 15"), forbid("action.args.amount / 10 == 2")
    ledger = selected(runs(*kinds), [weak, strong])
    [kept] = ledger.stopping
    assert (kept.when, kept.status, kept.approved) == (strong.when, "advisory", False)
    assert (kept.record.failed_stopped, kept.record.passed_stopped) == (9, 1)
    assert "would stop 2 of 22" in ledger.commit.decisions[1]["reason"]


def test_small_true_rules_are_kept_together_and_dropped_when_verdicts_are_shuffled():
    rules = [forbid(f"action.args.amount / 100 == {n}") for n in range(1, 12)]
    true = runs(*((2, 100 * n, False) for n in range(1, 11)), (30, 5, False), (50, 5, True))
    assert len(selected(true, rules).stopping) == 10
    kept = 0
    for seed in range(5):
        verdicts = random.Random(seed).sample([each["passed"] for each in true], len(true))
        shuffled = [each | {"passed": passed} for each, passed in zip(true, verdicts, strict=True)]
        kept += len(selected(shuffled, rules).stopping)
    assert kept == 0


def test_a_policy_rule_needs_no_catch_but_is_dropped_for_false_blocks():
    past = runs((20, 5, False), (50, 5, True), (2, 200, True))
    rules = [BIG, forbid("action.args.amount > 100")]
    assert [rule.when for rule in selected(past, rules, passage="Small.").stopping] == [BIG.when]
    assert selected(past, rules).stopping == []


def test_the_best_rules_are_kept_up_to_a_number_and_none_only_asks_for_a_look_up():
    past = runs((9, 900, False), (4, 200, False), (50, 5, True))
    rules = [forbid("action.args.amount == 200"), BIG]
    assert [rule.when for rule in selected(past, rules, max_rules=1).stopping] == [BIG.when]
    reads = forbid("action.args.amount > action.about.order.total")
    ledger = selected([], [forbid("!has(action.about.order)"), reads], passage="Check.")
    assert [rule.when for rule in ledger.stopping] == [reads.when]


def test_the_default_limit_allows_for_wrong_verdicts_on_mined_rules_and_a_stated_one_does_not():
    past = runs((60, 900, False), (4, 900, True), (50, 5, True))
    assert len(selected(past, [], [BIG]).stopping) == 1
    assert selected(past, [], [BIG], max_false_blocks=0.05).stopping == []


@pytest.mark.parametrize("mine", [{"source": "user"}, {"source": "model", "packs": ("p",)}])
def test_learning_changes_no_rule_that_a_person_stated_or_imported(mine):
    memory = RuleMemory(embeddings=WordEmbeddings())
    memory.write([StoredRule(id="r", status="advisory", **dict(BIG), **mine)])
    past, ledger = runs((3, 900, False)), Ledger(memory.snapshot())
    seen = [CallTrail.of(past[0])]
    gate = Gate(ledger, Corpus(past).vocabulary, "model", "", "", seen, history=history(past))
    gate.apply({"op": "retire", "id": "r", "rule": None})
    gate.apply({"op": "revise", "id": "r", "rule": forbid("action.args.amount > 1").model_dump()})
    gate.admit(BIG)
    assert ledger.commit.revisions == [] and len(ledger.commit.decisions) == 3


def test_what_a_rule_caught_in_other_logs_still_counts_live():
    record = Record(failed_stopped=9, failed_tasks=9, failed=30, passed=100)
    proven = StoredRule(id="r", record=record, **dict(BIG))
    live = history(runs((1, 900, True)), growing=True)
    assert live.refutation(proven) is None
    assert "do not outweigh" in live.refutation(StoredRule(id="r", **dict(BIG)))


@pytest.mark.parametrize(
    ("when", "memorises"),
    [
        ("action.args.order == 7003", True),
        ("action.args.order in [7003, 7004]", True),
        ("action.args.card == 'gift_3'", True),
        ("action.about.order.buyer.startsWith('Dana')", True),
        ("said.exists(s, s.matches('(?i)\\\\b(dana|eli)\\\\b'))", True),
        ("task.contains('ZX-4411')", True),
        ("action.about.order.state == 'sent'", False),
        ("action.about.order.state == 'lost'", False),
        ("action.args.card.startsWith('gift')", False),
        ("action.args.card == ''", False),
        ("action.args.order > 7003 || size(done) == 3", False),
        ("!('look' in done) && !task.contains('refund')", False),
        ("!('user' in action.sources.order)", False),
    ],
)
def test_a_rule_may_name_a_category_but_no_id_and_no_person(when, memorises):
    conversations = []
    for n, name in enumerate(["Abe", "Bea", "Cal", "Dana", "Eli", "Fay", "Gil", "Hua"]):
        record = {"order": 7000 + n, "buyer": name, "state": ["sent", "open"][n % 2]}
        calls = ("look", {}, record), ("refund", {"order": 7000 + n, "card": f"gift_{n}"})
        conversations.append(conversation(name, *calls, passed=False, say=f"I am {name}."))
    found = history(conversations).objection(forbid(when), [], None)
    assert ("memorises" in (found or "")) == memorises
