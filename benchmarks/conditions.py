"""How long conditions take: common ones, and those that spend the whole budget in each way."""

import time
import timeit
from argparse import Namespace
from datetime import datetime
from pathlib import Path
from random import Random
from zoneinfo import ZoneInfo

from measuring import Figure, main

from mpr.memory.rules.cel import Unknown, condition
from mpr.memory.rules.cel.functions import read_pattern

CALLS, MEGABYTE, TARGET_MS, ROUNDS = 200, 10**6, 1000, 3
COMMON = ["action.args.amount > 500", "'refund' in done"]
NEEDED = [
    "history.exists(a, history.exists(b, a.name == b.name && a.args.id == b.args.other))",
    "history.all(a, history.filter(b, b.args.id == a.args.id).size() == 1)",
    "history.all(h, now - timestamp(h.result.at) > duration('24h'))",
    "history.exists(h, h.result.text.matches(r'(?i)\\b(denied|refused)\\b'))",
    "action.args.text.lowerAscii().contains('drop table')",
    "action.args.text.matches(r'(?i)(drop|delete)\\s+(table|from)')",
    "action.args.text.matches(r'\\d{3}-\\d{2}-\\d{4}')",
]
# Each is repeated in a two-level loop until the budget is spent. None of them is ever true.
BODIES = [
    "b",
    "!b",
    "b.absent",
    "has(b.absent)",
    "b.name.field",
    "has(b.name.field)",
    "b.name == 'x'",
    "b.args.n < 0",
    "b != b || size(b) == 0",
    "b.args.absent.field == 1",
    "b.name.size() == b.args.n.size()",
    "b.name > 1",
    "b.name < ''",
    "b.name in done",
    "b.args.n in [0.5, 1.5]",
    "b.name in a.args",
    "b.args.n * 2.5 / 3 < b.args.n % 1 - 1",
    "b.args.n / 0 == 1",
    "b.result != b.result",
    "size([b, b, b]) == size({b.name: b})",
    "size([b.result, a.result].distinct()) == 0",
    "history[b.args.n].name == ''",
    "b.name.contains('x')",
    "b.name.startsWith('x')",
    "b.name.upperAscii().trim().split('O')[0].substring(1) == 'x'",
    "b.name.matches('x+')",
    "a.name.matches(b.args.id + a.args.id)",
    "a.name.matches(r'(?i)\\pL' + b.args.id + a.args.id)",
    "string(double(string(b.args.n))) == ''",
    "timestamp(b.result.at).getHours() == 99",
    "timestamp(b.result.mailed) > now",
    "timestamp(b.args.n).getHours('Asia/Tokyo') == 99",
    "now.getHours(b.name) == 99",
    "duration(string(b.args.n) + 'h').getMinutes() < 0",
    "string(timestamp(b.args.n)) == ''",
    "[b.args.n, 1, 2].sum() < [b.args.n].min()",
    "size([history, [b]].flatten() + history) == 0",
    "action.args.text.contains(b.name)",
    "size(action.args.text + b.name) == 0",
    "(action.args.accents + b.name).lowerAscii() == ''",
    "(action.args.accents + b.name).matches('x')",
    "size(action.args.text.split(b.name.substring(0, 0))) == 0",
    "action.args.run.contains(action.args.near + b.name.substring(0, 0))",
]
OTHERS = [
    "action.args.text.matches('a[ab ]{20}c')",
    "action.args.text.substring(0, 19000).matches('a[ab ]{20}c')",
    "action.args.text.substring(0, 500).matches('a[ab ]{900}c')",
    "action.args.text.matches('a.{10}c')",
    "action.args.accents.substring(0, 2000).matches(r'é[^x]{50}\\pL{20}c')",
    "size(action.args.numbers.distinct()) == 0",
    "action.args.numbers.sum() == 0",
    "action.args.numbers.exists(n, false)",
    "size(action.args.numbers.map(n, n)) == 0",
    "action.args.numbers == action.args.numbers",
    "cel.bind(big, [1]" + ".map(x, [x, x])" * 30 + ", big == big)",
    "size(['x']" + ".map(x, x + x)" * 40 + ") == 0",
]


def facts() -> dict:
    result = {"at": "2024-05-15 10:00", "mailed": "Wed, 15 May 2024 10:00:00 GMT"}
    history = [
        {
            "name": "look_up",
            "args": {"id": f"A{n:05}", "other": "B00000", "n": n},
            "result": {**result, "text": "All is well. " * 80, "rows": list(range(10))},
        }
        for n in range(CALLS)
    ]
    args = {
        "amount": 20,
        "text": "".join(Random(0).choices("ab ", k=MEGABYTE)),
        "accents": "é😀" * 50_000,
        "run": "a" * 2400,
        "near": "a" * 1200 + "baa",
        "numbers": list(range(MEGABYTE)),
    }
    now = datetime(2024, 6, 1, tzinfo=ZoneInfo("America/New_York"))
    return {"action": {"args": args}, "history": history, "done": ("a", "b", "c"), "now": now}


def timed(source: str, known: dict) -> tuple[float, bool]:
    """Milliseconds of processor time for a first evaluation, and whether it was unknown."""
    condition.cache_clear()
    read_pattern.cache_clear()
    evaluate = condition(source).evaluate
    start = time.thread_time()
    result = evaluate(known)
    return (time.thread_time() - start) * 1000, isinstance(result, Unknown)


def measure(options: Namespace, scratch: Path) -> list[Figure]:
    known, figures = facts(), []
    for source in COMMON:
        names = {"evaluate": condition(source).evaluate, "known": known}
        best = min(timeit.repeat("evaluate(known)", globals=names, number=1000, repeat=20)) * 1000
        figures.append(Figure(f"`{source}`", f"{best:.1f} µs", "10 µs", best <= 10))
    cases = {source: source for source in NEEDED}
    for body in BODIES:
        # It reads `a` too, or the inner loop would be worked out only once.
        repeated = " || ".join([body] * 4 + ["a == null"])
        source = f"history.exists(a, history.exists(b, {repeated}))"
        cases[body] = source
    cases |= {source: source for source in OTHERS}
    # Whole rounds, so that a busy moment of the machine does not spoil all of one case's times.
    rounds = [{name: timed(case, known) for name, case in cases.items()} for _ in range(ROUNDS)]
    for name, source in cases.items():
        taken, unknown = min(times[name] for times in rounds)
        met = taken <= TARGET_MS and not (unknown and source in NEEDED)
        value = f"{taken:.1f} ms, {'unknown' if unknown else 'evaluated'}"
        figures.append(Figure(f"`{name[:90]}`", value, f"{TARGET_MS} ms", met))
    return figures


if __name__ == "__main__":
    main(__doc__, measure)
