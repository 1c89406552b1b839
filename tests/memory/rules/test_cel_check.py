"""Checking a condition's names and types against a schema of the facts."""

import pytest

from mpr.errors import InputError
from mpr.memory.rules.cel import condition

TEXT = {"type": "string"}
ARGS = {
    "x-keys": "argument of refund",
    "properties": {
        "amount": {"type": "number"},
        "count": {"type": ["integer", "null"]},
        "cabin": {"anyOf": [{"enum": ["economy", "business"]}, {"type": "null"}]},
        "level": {"type": "integer", "enum": [1, 2]},
        "kind": {"anyOf": [{"const": "a"}, TEXT]},
        "pay": {"oneOf": [{"properties": {"card": TEXT}}, {"properties": {"iban": TEXT}}]},
        "both": {"allOf": [{"properties": {"a": TEXT}}, {"properties": {"b": TEXT}}]},
        "scores": {"type": "object", "additionalProperties": {"type": "integer"}},
        "open": {"type": "object", "properties": {"a": TEXT}, "additionalProperties": True},
        "none": {"type": "object", "properties": {}},
        "any": True,
    },
}
NAME = {"type": "string", "enum": ["verify", "refund"], "x-values": "tool"}
SCHEMA = {
    "type": "object",
    "x-keys": "fact",
    "properties": {
        "args": ARGS,
        "now": {"type": "timestamp"},
        "observation": TEXT,
        "done": {"type": "array", "items": NAME},
        "history": {"type": "array", "items": {"properties": {"name": NAME, "result": {}}}},
    },
}


@pytest.mark.parametrize(
    "source",
    [
        "args.amount * args.count > 500 && args.count == 1.0",
        "observation != null && args.cabin in ['economy', null] && args.level == 2.0",
        "args.kind == 'other' && args.cabin.upperAscii() == 'ECONOMY'",
        "(args.any ? observation : '') != args.cabin",
        "args.pay.card == args.pay.iban && args.both.a == args.both.b",
        "args.scores.x > args.scores[observation] && args.open.other == 1",
        "args.any.a[0].b.exists(x, x.y) && args.any",
        "history.map(h, h.result.total).sum() > 5 && done[size(done) - 1] == 'verify'",
        "history.filter(h, h.name in done).all(h, has(h.result.id)) && done != []",
        "now - timestamp(observation) > duration('24h') && now.getHours('Europe/Paris') < 9",
        "args.exists(key, key.startsWith('a')) && 'amount' in args && {1: 2}.all(k, k > 0)",
        "cel.bind(n, size(done), n > 1) && {'economy': 1}[args.cabin] > 0",
        "[done, done].flatten().distinct().exists(d, d == 'verify') && type(args.any) == map",
        "(args.any ? 'a' : 1) == 1 && observation.split(' ')[0] == 'a' && 1 == 2",
        "[1]" + ".map(x, [x, x])" * 20 + "[0]" * 21 + " == 1",
    ],
)
def test_a_sound_condition_passes(source):
    condition(source).check(SCHEMA)
    condition(source).check({})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("don == []", "Unknown fact `don`. Did you mean `done`? Known: args, now,"),
        ("args.amuont > 1", "Unknown argument of refund `amuont`. Did you mean `amount`?"),
        ("has(args.amuont)", "Unknown argument of refund"),
        ("args['a\\nb'] > 1", "Unknown argument of refund `a\\nb`"),
        ("'amuont' in args", "Unknown argument of refund"),
        ("args.none.a == 1", "Known: none."),
        ("args.pay.cash == ''", "Known: card, iban."),
        ("history.exists(h, h.nmae == 'x')", "Unknown field `nmae`. Did you mean `name`?"),
        ("history.filter(h, true)[0].nmae == 'x'", "Unknown field `nmae`"),
        ("cel.bind(h, history[0], h.nmae == 'x')", "Unknown field `nmae`"),
        ("!('verfy' in done)", "Unknown tool `verfy`. Did you mean `verify`?"),
        ("done == ['verfy']", "Unknown tool `verfy`"),
        ("args.cabin != 'Business'", "Unknown value of args.cabin `Business`"),
        ("args.cabin in ['economy', 'first']", "`first`"),
        ("args.level == 3", "Known: 1, 2."),
        ("!done.contains('verify')", "Write `item in list`."),
        ("'ok' in observation", "text.contains(part)"),
        ("done == 'verify'", "item in list"),
        ("'verify' in history", "never equal"),
        ("done.name == 'x'", "`done` has no field `name`. It is a list."),
        ("done[-1] == 'verify'", "x[size(x) - 1]"),
        ("observation.exists(c, true)", "a list or a map"),
        ("args.amount", "must be true or false, but is `args.amount` (a number)"),
        ("args.amount && true", "must be true or false"),
        ("done.exists(d, d)", "must be true or false"),
        ("args.amount > '500'", "Mend the quotes"),
        ("args.count == '5'", "never equal"),
        ("args.scores.x == 'a'", "never equal"),
        ("args.amount in ['5']", "never equal"),
        ("observation < now", "timestamp()"),
        ("now - now > 24", "duration('24h')"),
        ("type(args.any) == 'string'", "without quotes"),
        ("history.sum() > 1", "map()"),
        ("observation.substring() == ''", "It takes (string, int) or"),
        ("observation.matches('(?=a)')", "not valid RE2"),
        ("duration('2d') > now - now", "such as 48h"),
        ("timestamp('01/02/2024') > now", "not a clear time"),
        ("now.getHours('Paris') > 1", "Europe/Paris"),
        ("args.count / 0 > 1", "by zero"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(source, message):
    with pytest.raises(InputError) as raised:
        condition(source).check(SCHEMA)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)
