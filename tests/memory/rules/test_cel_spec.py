"""Generated conditions, against Google's implementation of CEL and against their own parts."""

from random import Random

import pytest

from mpr.errors import InputError
from mpr.memory.rules.cel import Unknown, condition, tokens

FACTS = {
    "n": 7,
    "text": "héllo 😀",
    "numbers": [3, 0, -2, 3],
    "row": {"a": 1, "b": 0, "none": None, "word": "a"},
    "mixed": [1, 1.0, True, "a", None, [1], {"a": 1}],
}
# Left out, since docs/conditions.md departs from the specification there: arithmetic that mixes
# ints and doubles, and ordering NaN.
FORMS = {
    "B": [
        *("true", "false", "has(row.a)", "has(row.z)", "row.z", "row.a"),
        *("!(B)", "(B && B)", "(B || B)", "(B && B || B && B && B)", "(B ? B : B)"),
        *("(I < I)", "(I >= D)", "(D <= D)", "(S > S)", "(A == A)", "(A != A)", "(I == I)"),
        *("(A in mixed)", "(I in L)", "(S in row)", "S.contains(S)", "S.startsWith(S)"),
        *("S.endsWith(S)", "S.matches('^h.l+o|a$')", "L.exists(n, B)", "L.all(n, B)"),
        *("L.exists_one(n, B)", "row.exists(text, B)", "L.all(k, L.exists(n, k + I > n))"),
    ],
    "I": [
        *("n", "0", "-3", "9223372036854775807", "row.a", "row.z"),
        *("(I + I)", "(I - I)", "(I * I)", "(I / I)", "(I % I)", "-(I)", "size(S)", "size(L)"),
        *("L[I]", "int(D)", "(B ? I : I)", "int(string(I))"),
    ],
    "D": ["1.0", "-2.5", "0.0", "7.0", "3e2", ".5", "(D + D)", "(D * D)", "double(I % 1000)"],
    "S": ["text", "''", "'a'", r"'\u00e9'", r"r'\n'", '"""l"""', "(S + S)", "string(I)"],
    "L": [
        *("numbers", "numbers", "[]", "[1, 2]", "[n]", "[0]"),
        *("[I, I]", "(L + L)", "L.filter(n, B)", "L.map(n, I)", "L.map(n, B, I)"),
    ],
    "A": [
        *("null", "row", "row.none", "1", "1.0", "true"),
        *("I", "D", "S", "L", "B", "[A]", "{'a': A}", "mixed[I]"),
    ],
}
LEAVES = 6


def generate(random, letter, depth):
    form = random.choice(
        FORMS[letter][LEAVES:] if depth > random.random() else FORMS[letter][:LEAVES]
    )
    return "".join(generate(random, c, depth - 0.6) if c in FORMS else c for c in form)


def compiled(sources):
    for source in sources:
        try:
            yield condition(source)
        except InputError as error:
            assert "\n" not in str(error)


def test_conditions_give_what_googles_implementation_gives():
    cel = pytest.importorskip("cel_expr_python.cel")
    google = cel.NewEnv(variables=dict.fromkeys(FACTS, cel.Type.DYN))
    random, seen = Random(0), []
    for ours in compiled(generate(random, "B", random.uniform(1, 2.6)) for _ in range(1500)):
        theirs = google.compile(ours.source, disable_check=True).eval(data=FACTS).value()
        result = ours.evaluate(FACTS)
        seen.append(None if isinstance(result, Unknown) else result)
        assert seen[-1] is (theirs if isinstance(theirs, bool) else None), ours.source
    assert min(map(seen.count, (True, False, None))) > 150


def test_any_text_is_refused_or_runs():
    random = Random(0)
    odd = [*"()[]{}.,'\"\\!?:<-é\n\ud800", "cel.bind(", "has(", "matches", "timestamp", "getHours"]
    texts = []
    for _ in range(1500):
        parts = list(tokens(generate(random, "B", 1.5)))
        parts[random.randrange(len(parts))] = random.choice([*odd, *parts, ""])
        texts.append(" ".join(parts))
    survivors = list(compiled(texts))
    assert len(survivors) > 100
    for when in survivors:
        assert isinstance(when.evaluate(FACTS), bool | Unknown)
        try:
            when.check({})
        except InputError as error:
            assert "\n" not in str(error)
