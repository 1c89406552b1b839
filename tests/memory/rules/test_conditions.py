"""Facts, and CEL conditions over them."""

from itertools import compress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpr import Rule
from mpr.errors import InputError
from mpr.memory.rules.cel import condition
from mpr.memory.rules.conditions import applies, matching
from mpr.memory.rules.game_facts import Situation
from mpr.memory.rules.vocabulary import Vocabulary, check_rule

SYNTAX = {"give": ["give {item} to {person}", "hand {person} {item}"], "visit": ["visit {person}"]}
START = {"text": "A hall.", "task": "Give a key to the guard.", "syntax": SYNTAX, "state": {"n": 1}}
WORDS = Vocabulary.of(START)


def rule(when, action="give"):
    return Rule(text="A rule.", effect="forbid", action=action, when=when)


def test_the_facts_of_an_action():
    now = Situation.at_start(START)
    now = now.after("visit guard 1", {"text": "", "sightings": {"guard 1": ["key 1", "key 2"]}})
    now = now.after("give key 1 to guard 1", {"text": "", "progress": True})
    now = now.after("give pen 1 to cook 1", {"text": "No.", "no_effect": True})
    assert now.facts["done"] == ("visit", "give")
    assert now.about("visit guard 1") == {
        "name": "visit",
        "text": "visit guard 1",
        "args": {"person": "guard 1"},
        "kinds": {"person": "guard"},
        "named": ("person",),
        "repeats": 1,
        "recent": False,
        "handled": ("visit", "give"),
        "seen": ("key",),
        "leads": ("key",),
        "quoted": (),
        "position": -1,
    }
    failed = now.about("give pen 1 to cook 1")
    assert (failed["named"], failed["recent"], failed["handled"]) == ((), True, ())


def test_a_tool_calls_arguments_keep_their_types():
    now, large = Situation.at_start({"text": ""}), rule("action.args.amount > 500", "refund")
    calls = ['{"amount": 500}', '{"amount": 500.5}', '{"amount": "x"}', "{}"]
    assert [applies(large, now, f"refund {args}") for args in calls] == [False, True, None, None]


def test_a_result_is_explained_by_the_values_that_it_read():
    when = condition("words.exists(w, w == action.kinds.item) && state.n > 0 // task")
    assert when.values(Situation.at_start(START).candidate("give key 2 to cook 1").facts) == {
        "action.kinds.item": "key",
        "state.n": 1,
        "words": ["give", "a", "key", "to", "the", "guard"],
    }


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (rule("action.nmed == []"), "Did you mean `named`"),
        (rule("inventory == []"), "Unknown fact `inventory`"),
        (rule("state.hands == ''"), "Unknown key of state"),
        (rule("action.args.thing == ''"), "Unknown argument of give"),
        (rule("true", "throw"), "Unknown action `throw`"),
        (rule("task.lower() == ''"), "Unknown function `lower`"),
        (rule("step > 1 and step < 3"), "not valid CEL"),
        (rule(None, None), "needs an action"),
        (rule("(" * 50 + "true" + ")" * 50), "nests over"),
        (rule("words.all(a, words.all(b, words.all(c, a == b)))"), "nests over"),
        (rule("!" * 500 + "true"), "operators"),
        (rule("size(said) > 0"), "Unknown fact `said`"),
        (rule("!done.contains('visit')"), "list"),
        (rule("!('ok' in observation)"), "contains"),
        (rule("history.exists(h, h.nmae == 'visit')"), "Did you mean `name`"),
        (rule("'" + "x" * 2000 + "' == task"), "characters"),
    ],
)
def test_a_bad_rule_is_refused_with_the_reason(bad, message):
    with pytest.raises(InputError, match=message):
        check_rule(bad, WORDS)


def test_names_inside_strings_are_not_facts():
    quoted = rule("task.contains('no.such(thing') || has(action.args.item)")
    check_rule(quoted, WORDS)
    assert applies(quoted, Situation.at_start(START), "give key 1 to cook 1") is True


PIECES = [
    *"()[]{}.,'\"\\!?:<-é ",
    "&&",
    "==",
    " in ",
    "action",
    "words",
    "args",
    "exists",
    "1",
    "r",
]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=14).map("".join))
def test_any_text_is_refused_or_gives_a_truth_value(when):
    try:
        check_rule(rule(when), WORDS)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        result = applies(rule(when), Situation.at_start(START), "give key 1 to cook 1")
        assert result in (True, False, None)


TESTS = ["true", "step > 0", "task == 'a && b'", "'item' in action.named", "action.args.no == 1"]
CONDITIONS = st.recursive(
    st.sampled_from([*TESTS, "has(action.args.item)", "has(state.n.deep)"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["{} && {}", "{} && {}", "{} || {}", "!({}) && ({})", "{} ? true : ({})"]),
        inner,
        inner,
    ),
    max_leaves=5,
)


@given(st.lists(st.tuples(CONDITIONS, st.sampled_from(["forbid", "prefer", "ask"])), max_size=4))
def test_remembered_matches_are_those_of_the_whole_condition(drawn):
    actions = ["give key 1 to cook 1", "give pen 1 to cook 1"]
    now = Situation.at_start(START | {"actions": actions})
    for when, effect in drawn * 2:
        whole = [condition(when).evaluate({**now.facts, "action": now.about(a)}) for a in actions]
        hits = [each is True or (effect == "ask" and each is not False) for each in whole]
        made = Rule(text="A rule.", effect=effect, action="give", when=when)
        assert matching(made, now) == list(compress(actions, hits))
