"""What conditions evaluate to, and what they tell about themselves."""

import json
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from enum import IntEnum, StrEnum
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy
import pytest
from ruamel.yaml import YAML

from mpr.errors import InputError
from mpr.memory.rules.cel import Unknown, condition, tokens

ROOT = Path(__file__).parents[3]
NOW = datetime(2024, 5, 15, 15, tzinfo=ZoneInfo("America/New_York"))
FACTS = {
    "now": NOW,
    "done": ("look", "pay"),
    "action": {"args": {"price": 9.5, "count": 2, "note": "Secret", "gift": None}, "about": {}},
    "history": [
        {"name": "look", "args": {"id": 7}, "result": {"total": 10, "tags": ["a", "b"]}},
        {"name": "pay", "args": {}},
    ],
}


class Lazy(Mapping):
    def __init__(self, **values):
        self.given, self.read = values, []

    def __getitem__(self, key):
        self.read.append(key)
        value = self.given[key]
        return value() if callable(value) else value

    def __iter__(self):
        return iter(self.given)

    def __len__(self):
        return len(self.given)


def evaluate(source, **facts):
    return condition(source).evaluate(FACTS | facts)


TRUE = r'''
size('é😀') == 2 && 'a'.size() == 1 && size({'a': 1}) == 1
'\x41\101\u0041\U00000041\n' == "AAAA\n" && r'\n' == '\\n' && """a"b""" == 'a"b' // note
-7 / 2 == -3 && -7 % 2 == -1 && 7 % -2 == 1 && 0x1F == 31 && 1u + 1u == 2 && .5 == 5e-1
action.args.price * action.args.count == 19 && 7 / 2.0 == 3.5 && 250.0 % 100 == 50
1 == 1.0 && true != 1 && [1] == [1.0] && [true] != [1] && {'a': [0]} != {'a': [false]}
1.0 in [1] && !(true in [1]) && !(true in {1: 2}) && 1.0 in {1: 2} && !(1 in {true: 2})
9007199254740993 > 9007199254740992.0 && 1.0 / 0.0 > 1e308 && double('nan') != double('nan')
(nothing || true) && (true || nothing) && !(nothing && false) && !(false && nothing && true)
history.exists(h, h.args.id == 7) && [0, 1].exists(n, 1 / n == 1) && ![0, 2].all(n, 1 / n == 1)
[1, 2].exists_one(n, n > 1) && ![2, 2].exists_one(n, n > 1) && {'a': 1}.all(k, k == 'a')
[1, 2, 3].filter(n, n > 1).map(n, n * 2) == [4, 6] && [1, 2].map(n, n > 1, -n) == [-2]
[1, 2].map(a, [10, 20].map(b, a * 100 + b)) == [[110, 120], [210, 220]]
[1, 2].map(a, [5].map(a, a)[0] + a) == [6, 7] && [1].all(done, done == 1) && 'pay' in done
[1, 2].map(a, cel.bind(c, a + 1, [10].map(b, b + c * 2)[0])) == [14, 16]
cel.bind(a, action.args, cel.bind(n, a.count + 1, n * n == 9)) && cel.bind(x, 1 / 0, true)
has(action.args.note) && !has(action.about.id) && has({'a': null}.a) && action.args.gift == null
!has(action.args.gift) && !has(action.args.other) && history.exists(h, has(h.args.id))
action['args']['count'] == 2 && done[1] == 'pay' && done == ['look', 'pay',] && {1: 2}[1] == 2
(false ? nothing : true ? 1 : 2) == 1 && 1 + 2 * 3 == 7 && --1 == 1 && !!true
'ÉAb'.lowerAscii() == 'Éab' && 'éaB'.upperAscii() == 'éAB' && ' a\n'.trim() == 'a'
'a,b'.split(',') == ['a', 'b'] && 'ab'.split('') == ['a', 'b'] && 'abc'.substring(1, 2) == 'b'
'$1,200,000'.replace(',', '').replace('$', '') == '1200000'
timestamp('June 2, 2025') == timestamp('2025-06-02')
timestamp('2 Sept 2025') == timestamp('2025-09-02')
'aba'.indexOf('a', 1) == 2 && 'a'.indexOf('b') == -1 && 'abc'.substring(1) == 'bc'
'abc'.contains('b') && 'abc'.startsWith('a') && 'abc'.endsWith('c') && 'a' + 'b' < 'b'
'Pay 12'.matches(r'(?i)^pay \d+$') && !'ab'.matches('^b') && 'ab'.matches('a' + '.')
'ж щи'.matches(r'\bщи\b') && 'josé\uff14'.matches(r'^\w+\d$') && !'éa'.matches(r'\ba')
'{"a.'.matches(r'^{"\Qa.\E') && '-[&<'.matches(r'^[\w-.][a[][&&]\<') && 'a'.matches(r'\p{^Greek}')
[1, 2.5].sum() == 3.5 && [].sum() == 0 && [2, 1.5].min() == 1.5 && ['a', 'b'].max() == 'b'
[1, 1.0, true, '0x1', [1], [1.0], {'a': 1}, {'a': 1.0}].distinct().size() == 5
[[1], 2, [[3]]].flatten() == [1, 2, [3]] && [1] + [2] == [1, 2]
int('-12') == -12 && int(-1.9) == -1 && double('1e3') == 1000 && double(1) == 1.0
string(1.0) == '1' && string(0.1) == '0.1' && string(true) == 'true' && string(12) == '12'
type(1) == int && type(1.0) == double && type(done) == list && type(null) == null_type
duration('1h30m') == duration('5400s') && duration('-1.5h').getMinutes() == -90
now - timestamp('2024-05-14 14:59') > duration('24h') && now + duration('1h') > now
timestamp('2024-03-10 12:00') - timestamp('2024-03-09 12:00') == duration('23h')
timestamp('2024-05-15T08:30').getHours() == 8 && timestamp('2024-05-15T12:30Z').getHours() == 8
now.getHours('UTC') == 19 && now.getHours('+05:30') == 0 && now.getHours('Asia/Tokyo') == 4
[now.getFullYear(), now.getMonth(), now.getDate(), now.getDayOfWeek()] == [2024, 4, 15, 3]
now.getDayOfMonth() == 14 && now.getDayOfYear() == 135 && int(now) == 1715799600
string(now) == '2024-05-15T19:00:00Z' && string(duration('1.5s')) == '1.5s'
'''


@pytest.mark.parametrize("source", TRUE.strip().splitlines())
def test_the_language(source):
    assert evaluate(source) is True
    assert evaluate(f"!({source}\n)") is False


@pytest.mark.parametrize(
    ("source", "reason", "missing"),
    [
        ("action.about.id.cabin == 'x'", "`action.about.id` is missing", "action.about.id"),
        ("has(action.about.id.cabin)", "is missing", "action.about.id"),
        ("history.all(h, h.result.total > 0)", "is missing", "history[].result"),
        ("history.map(h, h.args).all(a, a.id > 0)", "is missing", "history[].args.id"),
        ("history.filter(h, true)[1].result == 1", "is missing", "history[].result"),
        ("cel.bind(r, action.about.id, r.x) && true", "is missing", "action.about.id"),
        ("done[2] == '' || done[-1] == ''", "no item", "done[]"),
        ("action.args.note > 5", "`action.args.note` (a string) and an int", None),
        ("action.args.gift.x", "`action.args.gift` is null, not a map", None),
        ("action.args.note", "is a string, not true or false", None),
        ("true && action.args.count", "is an int, not true or false", None),
        ("int(action.args.note) == 1", "not a whole number", None),
        ("timestamp(action.args.note) < now", "not a clear time", None),
        ("'a'.matches(action.args.note + '(')", "not valid RE2", None),
        ("double('nan') > 500", "NaN", None),
        ("[1, double('nan')].max() > 500", "NaN", None),
        ("9223372036854775807 + 1 > 0", "out of range", None),
        ("-9223372036854775808 / -1 > 0", "out of range", None),
        ("1 % 0 == 0", "by zero", None),
        ("[].min() == 0", "empty", None),
        ("['a'].sum() == 0", "not all numbers", None),
        ("[1, 0].exists_one(n, 1 / n == 1)", "by zero", None),
        ("size({'a': 1, 'a': 2}) == 1", "repeats a key", None),
        ("size() == 1", "nothing", None),
    ],
)
def test_an_unknown_says_why_and_quotes_no_value(source, reason, missing):
    result = evaluate(source)
    assert reason in result.reason
    assert result.missing == missing
    assert "Secret" not in result.reason
    with pytest.raises(TypeError):
        bool(result)


@pytest.mark.parametrize(
    "written",
    [
        "2024-05-15T19:00:00Z",
        "2024-05-15t19:00:00.000000000z",
        "2024-05-15 15:00",
        " 2024/05/15 15:00:00 ",
        "2024-05-15T21:00+02:00",
        "2024-05-15 21:00:00+02",
        "2024-05-15 19:00:00 UTC",
        "2024-05-15 21:00:00 +0200 CEST",
        "20240515T190000Z",
        "Wed, 15 May 2024 19:00:00 GMT",
        "15 May 2024 19:00 -0000",
        "1715799600",
        1715799600,
        1715799600000.0,
        datetime(2024, 5, 15, 15),
    ],
)
def test_times_are_read_as_tools_write_them(written):
    assert evaluate("timestamp(t) == now", t=written) is True


@pytest.mark.parametrize(
    "written",
    [
        "01/02/2024",
        "3 Foo 2024",
        "15 May 2024 03:00 PM",
        "2024-02-30",
        "15:00",
        "",
        True,
        math.nan,
        10**30,
    ],
)
def test_an_unclear_time_is_unknown(written):
    assert isinstance(evaluate("timestamp(t) == now", t=written), Unknown)


def test_without_now_a_time_is_in_utc():
    assert condition("int(timestamp('1970-01-02')) == 86400").evaluate({}) is True


def test_only_the_keys_that_are_needed_are_read():
    args = Lazy(a=1, b=lambda: 1 / 0, gift=None)
    facts = Lazy(action=Lazy(args=args), history=lambda: 1 / 0)
    assert condition("action.args.a == 1 || size(history) > 0").evaluate(facts) is True
    assert (facts.read, args.read) == (["action"], ["a"])
    assert condition("has(action.args.c) || has(action.args.gift)").evaluate(facts) is False
    assert "ZeroDivisionError" in condition("action.args.b == 1").evaluate(facts).reason
    assert condition("action.args.b == 1 || true").evaluate(facts) is True


def test_subclasses_of_plain_values_are_those_values():
    values = [StrEnum("Size", "big").big, IntEnum("Level", "low").low, numpy.float64(2.5)]
    assert evaluate("x == ['big', 1, 2.5] && x[2] > x[1] && size(x[0]) == 3", x=values) is True


def odd_values():
    deep, circular = [], {}
    for _ in range(5000):
        deep = [deep]
    circular["a"] = circular
    numbers = [10**5000, -(2**63), math.nan, math.inf, numpy.arange(3), [numpy.arange(3)]]
    others = [object(), b"x", {1}, {(1,): 2}, "\ud800", datetime.max.replace(tzinfo=UTC)]
    return [deep, circular, Lazy(a=lambda: 1 / 0), *numbers, *others]


USES = """x; x == x; x > 1; x * x > 1.5; -x == 1; x.a.a == 1; has(x.a); x[x]; x in x; 'a' in x;
size(x) > 0; x.all(i, i == i); [x, x].distinct() == []; [x].sum() > 0; [x].max() == x; {x: 1}[x];
string(x) == ''; int(x) == 0; double(x) == 0; timestamp(x) + duration('1h') > now; type(x) == int;
x.matches(x); x.lowerAscii().split(x) == []; now.getHours(x) == 1; x.flatten() == []"""


@pytest.mark.parametrize("source", USES.split(";"))
def test_no_value_makes_it_raise(source):
    for value in odd_values():
        assert isinstance(evaluate(source, x=value), bool | Unknown)
        shown = json.dumps(condition(source).values({"x": value}), allow_nan=False)
        assert len(shown) < 1500


def test_a_value_of_no_known_type_is_not_taken_for_unequal():
    assert isinstance(evaluate("x == 5", x=object()), Unknown)
    assert evaluate("x != null", x=object()) is True


CALLS = [{"name": "look", "args": {"id": n, "other": -1}} for n in range(200)]


@pytest.mark.parametrize(
    "source",
    [
        "history.exists(a, history.exists(b, a.name == b.name && a.args.id == b.args.other))",
        "text.lowerAscii().contains('drop table')",
        r"text.matches(r'(?i)(drop|delete)\s+table') || text.matches('(a+)+$')",
        "history.exists(h, text.lowerAscii() == h.name)",
    ],
)
def test_large_but_reasonable_work_is_done(source):
    assert evaluate(source, history=CALLS, text="ab " * 333_333) is False


def test_every_pair_of_200_lazy_calls_can_be_compared():
    source = "history.all(a, history.filter(b, b.args.id == a.args.id).size() == 1)"
    assert evaluate(source, history=[Lazy(**call) for call in CALLS]) is True
    assert evaluate(source, history=[Lazy()]).missing == "history[].args"


@pytest.mark.parametrize(
    "source",
    [
        "size(['x']" + ".map(x, x + x)" * 45 + ") == 0",
        "size([[1]]" + ".map(x, x + x)" * 45 + ") == 0",
        "cel.bind(big, [1]" + ".map(x, [x, x])" * 40 + ", big == big)",
        "history.exists(a, history.exists(b, [a] == [b, 1] || a.args == b))",
        "history.exists(h, text.contains(h.name))",
        "text.matches('a[ab ]{900}c')",
    ],
)
def test_too_much_work_is_unknown(source):
    assert "too much work" in evaluate(source, history=CALLS, text="ab " * 333_333).reason


def test_threads_share_a_condition():
    shared = condition("items.all(a, items.all(b, a + b == n * 2))")
    cases = [{"items": [n] * 40, "n": n} for n in range(30)]
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(shared.evaluate, cases)) == {True}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a and b", "not valid CEL .at character 3, 'and'.*&&"),
        ("a = 1", "not valid CEL"),
        ("", "not valid CEL"),
        ("(a", "missing `\\)`"),
        ("a == 'b\nc", "Close the quote"),
        (r"a.matches('\d')", "Double the backslash"),
        ("a.lower() == ''", "Unknown function `lower`.*lowerAscii"),
        ("has(a)", "has.action.args.note"),
        ("a.exists(x > 1)", "list.exists"),
        ("(" * 13 + "a" + ")" * 13, "nests over"),
        ("a.all(b, a.map(c, a.all(d, true)) == [])", "nests over"),
        ("!" * 101 + "a", "operators"),
        ("a" * 1001, "characters"),
    ],
)
def test_bad_text_is_refused_in_one_line(source, message):
    with pytest.raises(InputError, match=message) as raised:
        condition(source)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "source",
    ["!" * 100 + "true", "1" + "+1" * 99 + ">0", "false?false:" * 80 + "true"],
)
def test_the_longest_conditions_run(source):
    condition(source).check({})
    assert evaluate(source) is True


@pytest.mark.parametrize(
    "pack", ["examples/packs/alfworld-model-written.yaml", "tests/samples/pack-v1.yaml"]
)
def test_stored_conditions_compile(pack):
    sources = [rule["when"] for rule in YAML().load(ROOT / pack)["rules"] if "when" in rule]
    assert sources
    for source in sources:
        condition(source).check({})


def test_what_a_condition_reads():
    when = condition(
        "cel.bind(a, action.args, a.count > 1.5 && has(a.no)) && now > now // state\n"
        "&& history.exists(h, h.args.id in [7, 'A1']) && action.args['note'].trim() != 'x.y'"
    )
    names = ["action.args.count", "action.args.no", "action.args.note", "history", "now"]
    assert when.paths == [tuple(name.split(".")) for name in names]
    assert when.constants == {"1.5", "7", "A1", "note", "x.y"}
    assert when.literals_compared == (("id", 7), ("id", "A1"), ("note", "x.y"))
    assert when.values(FACTS) == {
        "action.args.count": 2,
        "action.args.note": "Secret",
        "history": FACTS["history"],
        "now": "2024-05-15T15:00:00-04:00",
    }


def test_large_values_are_abridged():
    shown = condition("a == b").values({"a": "x" * 10**6, "b": list(range(10**4))})
    assert shown["a"].endswith("x…")
    assert shown["b"][-1].endswith("more")
    assert len(json.dumps(shown)) < 1200


@pytest.mark.parametrize(
    ("source", "never"),
    [
        ("a && false", True),
        ("a > 1 && (b && !(a>1))", True),
        ("a && !a || false", True),
        ("a && !a || b", False),
        ("a == 1 && !(a == true)", False),
        ("a == 'b && false && c'", False),
    ],
)
def test_a_contradiction_is_found(source, never):
    assert condition(source).never_true is never


def test_tokens_ignore_spacing_but_not_text():
    assert tokens("a>=1 // why") == tokens(" a >= 1") == ("a", ">=", "1")
    assert tokens("a == 'b c'") != tokens("a == 'bc'")
    assert tokens("§ 'open") == ("§", "'open")
