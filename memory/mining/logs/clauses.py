"""The clauses that a mined rule is made of: each a small condition, its wording, and the calls
that it holds for."""

import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import combinations, permutations
from typing import Any

import numpy as np

from mpr.memory.mining.logs.columns import (
    MIN_CALLS,
    MIN_TASKS,
    Call,
    Column,
    Columns,
    Flags,
    Loop,
    Numbers,
    has,
    quoted,
    select,
)
from mpr.memory.rules.cel import condition

PRICES = {
    "made up": 0.0,
    "repeat": 0.0,
    "follow-up": 1.0,
    "time": 1.0,
    "source": 1.5,
    "skipped": 1.5,
    "again": 1.5,
    "comparison": 2.0,
    "word": 2.0,
    "claim": 2.5,
    "form": 2.5,
    "left out": 2.5,
    "unasked": 2.5,
    "choice": 2.0,
    "limit": 2.0,
}
"""The evidence that each kind of clause must bring, as a log of odds. Kinds that are free to
pick a value fit accidents more easily."""
DESCRIBING = ("choice", "limit", "comparison", "word", "left out")
"""Kinds that could describe a task instead of a mistake."""
MAX_COMPARED = 20
MAX_WORDS = 60
FAR_FETCHED = 2.5
"""The further price of arithmetic in a clause."""

NOT_ALLOWED = "tell the user that it is not allowed."

_PERIODS = (1, 2, 3, 7, 14, 30, 60, 90, 180, 365)
_USUAL = (12, 14, 18, 21, 24, 28, 48, 72, 120, 180, 365, 730)
_SHARES = {0.1: "a tenth of", 0.2: "a fifth of", 0.25: "a quarter of", 0.5: "half of", 2: "twice"}
_ORDER = {
    ">": (operator.gt, "more than"),
    "<": (operator.lt, "less than"),
    ">=": (operator.ge, "at least"),
    "<=": (operator.le, "at most"),
}
_AFFIXES = (
    ("endsWith", "end", r"@[\w.-]{1,60}$|(?<=\w)[./-][^\W\d]{2,12}$"),
    ("startsWith", "start", r"^/?[^\W\d]{1,12}[/:-](?!.*@)"),
)
_LETTERS = re.compile(r"[^\W\d_]+")


@dataclass(frozen=True)
class Clause:
    kind: str
    guards: tuple[str, ...]
    test: str
    says: str
    """Completes "Do not call this tool if ..."."""
    hits: Flags
    """The calls that it blocks, with its guards: those for which it is true or unknown."""
    advice: str = ""
    """What to do instead, where the clause itself shows that."""
    price: float = 0.0
    about: str = ""
    """Clauses that differ only in a value share it."""
    demand: str = ""
    """How a rule that is led by it begins, if not with "Do not call"."""


@dataclass(frozen=True)
class Measure:
    """A column as numbers. NaN is a value that is there and is no number."""

    column: Column
    path: str
    name: str
    numbers: Numbers

    @classmethod
    def of(cls, column: Column, path: str, name: str, values: Iterable[Any]) -> "Measure":
        return cls(column, path, name, np.array(list(map(_number, values)), dtype=np.float64))


def call_clauses(tool: str, columns: Columns) -> Iterator[Clause]:
    yield from _order(tool, columns)
    arguments = [each for each in columns.all if each.is_argument]
    for argument in arguments:
        yield from _sources(tool, argument, columns)
        yield from _forms(argument, columns)
    chosen = {each.path: each.name for each in arguments if _is_agents_choice(each, columns)}
    for clause in value_clauses(columns, _totals(tool, columns)):
        if (name := chosen.get(clause.about)) and not clause.advice:
            advice = f"Check {name} against the request. If it is right, {NOT_ALLOWED}"
            clause = replace(clause, advice=advice)
        yield clause
    for word in _request_words(columns):
        test = f"{quoted(word)} in words"
        said = _of_facts(columns, "word", test, f'the request says "{word}"')
        yield said
        yield Clause("word", (), f"!({test})", f'the request does not say "{word}"', ~said.hits)


def value_clauses(columns: Columns, totals: Iterable[Measure] = ()) -> Iterator[Clause]:
    """Tests of each column against constants, and against other columns."""
    amounts, times = list(totals), []
    for column in columns.all:
        yield from _absence(column, columns)
        yield from _choices(column)
        if column.kind == "time" and column.reading:
            times.append(_measure(columns, column, column.reading))
            yield from _times(times[-1], columns)
        elif column.kind == "number" and column.reading:
            amounts.append(_measure(columns, column, column.reading))
        elif column.kind == "list":
            amounts.append(_measure(columns, column, "size({})", "the number of items in "))
    for amount in amounts:
        yield from _limits(amount)
    yield from _amount_pairs([each for each in amounts if not each.column.loop][:MAX_COMPARED])
    yield from _time_pairs([each for each in times if not each.column.loop][:MAX_COMPARED])
    yield from _equal_pairs([each for each in columns.all if not each.loop])


def follow_up_clause(columns: Columns, tool: str, follow_up: str) -> Clause:
    test, says = f"!({quoted(follow_up)} in done)", f"you have not called `{follow_up}`"
    demand = f"After `{tool}`, call `{follow_up}` before you answer"
    return _of_facts(columns, "follow-up", test, says, demand=demand)


def claim_clause(replies: Sequence[Call], tool: str, word: str) -> Clause:
    test = rf"action.args.text.matches(r'(?i)\b{word}\b')"
    hits = np.array([condition(test).evaluate(each.facts.facts) is not False for each in replies])
    demand = f'Do not say "{word}" unless `{tool}` has worked'
    return Clause("claim", (), test, f'you say "{word}"', hits, demand=demand)


def priced(clauses: Iterable[Clause]) -> list[Clause]:
    """The distinct clauses, at their whole prices. Of those that block the same calls, the plainest
    stands for all. The more of a kind are tried, the better the best of them looks by chance."""
    distinct: dict[bytes, Clause] = {}
    for clause in sorted(clauses, key=lambda each: PRICES[each.kind] + each.price):
        if clause.hits.any() and not clause.hits.all():
            distinct.setdefault(clause.hits.tobytes(), clause)
    tried: dict[str, float] = defaultdict(float)
    for clause in distinct.values():
        tried[clause.kind] += math.exp(-clause.price)
    base = {kind: PRICES[kind] + math.log(max(1.0, count)) for kind, count in tried.items()}
    return [replace(each, price=each.price + base[each.kind]) for each in distinct.values()]


# What the agent did and did not do


def _of_facts(
    columns: Columns,
    kind: str,
    test: str,
    says: str,
    advice: str = "",
    demand: str = "",
    given: Column | None = None,
) -> Clause:
    hits = np.array([value is not False for value in columns.read(test, "").values])
    guards, hits = (given.guards, hits & given.present) if given else ((), hits)
    return Clause(kind, guards, test, says, hits, advice, demand=demand)


def _order(tool: str, columns: Columns) -> Iterator[Clause]:
    def clause(kind: str, test: str, says: str, demand: str, advice: str = "") -> Clause:
        return _of_facts(columns, kind, test, f"you have {says}", advice, demand)

    go_on, enough = "Use the result that you have, and go on.", f"If asked for more, {NOT_ALLOWED}"
    demand = f"Do not call `{tool}` again with the same arguments"
    yield clause("repeat", "action.repeats > 0", "made this very call", demand, go_on)
    demand = f"Call `{tool}` only once in a conversation"
    yield clause("again", f"{quoted(tool)} in done", "already called it", demand, enough)
    test, demand = "action.name in action.handled", f"Call `{tool}` only once on the same thing"
    yield clause("again", test, "called it on the same thing", demand, enough)
    for count in (2, 3, 4, 5):
        test = f"size(done.filter(d, d == {quoted(tool)})) >= {count}"
        demand = f"Call `{tool}` at most {count} times in a conversation"
        yield clause("again", test, f"called it {count} times", demand, enough)
    for other in columns.earlier_tools:
        if other != tool:
            for made, how in (("done", ""), ("action.handled", " on the same thing")):
                test, says = f"!({quoted(other)} in {made})", f"not called `{other}`{how}"
                yield clause("skipped", test, says, f"Call `{other}`{how} before `{tool}`")
            yield clause("choice", f"{quoted(other)} in done", f"called `{other}`", "")
    demand = f"Look up what `{tool}` needs before you call it"
    yield clause("skipped", "size(done) == 0", "looked nothing up", demand)


def _sources(tool: str, argument: Column, columns: Columns) -> Iterator[Clause]:
    name, sources = argument.name, select("action.sources", argument.field)
    unsaid, of_tool = f"!('user' in {sources})", f"the {name} of `{tool}`"
    forms = [
        (
            "made up",
            f"size({sources}) == 0",
            f"{name} comes from neither the user nor a tool's result",
            "Look it up with a tool, or take it from the request.",
            f"Do not make up {of_tool}",
        ),
        (
            "source",
            f"!('tool' in {sources})",
            f"no result has shown this {name}",
            "Look it up first.",
            f"Take {of_tool} from a tool's result",
        ),
        (
            "source",
            unsaid,
            f"the user did not give this {name}",
            "",
            f"Take {of_tool} from the user",
        ),
        (
            "source",
            f"!({has('action.about', argument.field)})",
            f"you have not read the record of this {name}",
            "",
            f"Read the record of {name} before you call `{tool}`",
        ),
    ]
    if argument.kind == "choice":
        # One of a few fixed words is no guess, even if only the tool's description has it.
        forms = [("unasked", *form[1:]) for form in forms[:3]]
        for choice in map(quoted, argument.choices):
            test = f"{unsaid} && {argument.path} == {choice}"
            says = f"{name} is {choice} though the user did not say so"
            forms.append(("unasked", test, says, f"Choose the {name} that fits the request.", ""))
    return (_of_facts(columns, *form, given=argument) for form in forms)


def _is_agents_choice(argument: Column, columns: Columns) -> bool:
    """Whether the user seldom gives it. A wrong value is then likelier a slip than a wish."""
    said = columns.read(f"'user' in {select('action.sources', argument.field)}", "").values
    return bool(said.count(True) < argument.present.sum() / 2)


def _forms(argument: Column, columns: Columns) -> Iterator[Clause]:
    """Only punctuation tells forms apart. A pattern of letters and digits would learn ids."""
    if not argument.mostly(lambda value: isinstance(value, str)):
        return
    texts, path = [value for value in argument.values if isinstance(value, str)], argument.path
    brackets = "holds a backslash or a placeholder's brackets"
    forms = [
        (f"{path}.trim() == ''", "is empty", "Fill it in."),
        (rf"{path}.matches(r'[\\<{{\[]')", brackets, "Write out the plain value."),
    ]
    if argument.kind == "time":
        for form, _ in Counter(re.sub(r"\d", "0", text) for text in texts).most_common(3):
            if re.fullmatch(r"[0TZ :./+-]+", form):
                escaped = re.sub(r"[.+]", r"[\g<0>]", form)
                pattern = re.sub(r"0+", lambda run: rf"\d{{{len(run[0])}}}", escaped)
                says = f"is not written as {form.replace('0', 'N')}"
                forms.append((f"!{path}.matches(r'^{pattern}$')", says, "Write it in that form."))
    elif sum("@" in text for text in texts) > len(texts) / 2:
        forms.append((f"!{path}.contains('@')", "is not an address", "Give the whole address."))
    for test, says, advice in forms:
        yield _of_facts(columns, "form", test, f"{argument.name} {says}", advice, given=argument)


def _totals(tool: str, columns: Columns) -> Iterator[Measure]:
    """Each amount, summed over this call and the earlier ones."""
    for each in columns.all if tool in columns.earlier_tools else ():
        if each.in_arguments and each.kind == "number" and each.reading:
            own = each.reading.format(each.path)
            earlier = f"history.map(h, h.name == {quoted(tool)}, {own.replace('action', 'h', 1)})"
            path, name = f"{earlier}.sum() + {own}", f"the sum of {each.name} over all its calls"
            yield Measure.of(replace(each, price=1.0), path, name, columns.read(path, "").values)


def _request_words(columns: Columns) -> list[str]:
    """Words that many requests share. One that also occurs in the data may be a name."""
    tasks: dict[str, set[str]] = defaultdict(set)
    for words, task in zip(columns.read("words", "").values, columns.tasks, strict=True):
        for word in words or ():
            tasks[word].add(task)
    latest = {call.run: call.facts for call in columns.calls}.values()
    texts = (str([each.call["args"], list(each.facts["history"])]) for each in latest)
    data = {word for text in texts for word in _LETTERS.findall(text.lower())}
    plain = [word for word in tasks if word.isalpha() and 1 < len(word) < 30 and word not in data]
    shared = sorted((-len(tasks[word]), word) for word in plain if len(tasks[word]) >= MIN_TASKS)
    return [word for _, word in shared[:MAX_WORDS]]


# A column against constants


def _of_columns(
    kind: str,
    read: Sequence[Column],
    test: str,
    says: str,
    holds: Flags,
    price: float = 0.0,
) -> Iterator[Clause]:
    """The clause, unless it is the same wherever its columns have values."""
    present = read[0].present
    for other in read[1:]:
        present = present & other.present
    hits = holds & present
    if not 0 < np.count_nonzero(hits) < np.count_nonzero(present):
        return
    if loop := read[0].loop:
        test, says = loop.test.replace("{}", test), loop.says.replace("{}", says.strip())
        hits = np.bincount(loop.calls[hits], minlength=len(loop.over.values)) > 0
    guards = tuple(guard for column in read for guard in column.guards)
    price += sum(column.price for column in read)
    yield Clause(kind, guards, test, says, hits, "", price, " ".join(c.path for c in read))


def _absence(column: Column, columns: Columns) -> Iterator[Clause]:
    if column.loop or column.present.all() or not (own := column.own_guards):
        return
    holder, there = column.guards[:-own], " && ".join(column.guards[-own:])
    seen = np.array([v is True for v in columns.read(" && ".join(holder) or "true", "").values])
    missing = "is left out" if column.is_argument else "is not set"
    advice = f"Give {column.name}." if column.is_argument else ""
    says, hits = f"{column.name} {missing}", seen & ~column.present
    yield Clause("left out", holder, f"!({there})", says, hits, advice, column.price)
    if hits.any():
        says = f"{column.name} is set"
        yield Clause("left out", holder, there, says, column.present, "", column.price + 1)


def _choices(column: Column) -> Iterator[Clause]:
    path, name = column.path, column.name or "the value"

    def both(
        test: str, denial: str, says: str, holds: list[bool], price: float
    ) -> Iterator[Clause]:
        yield from _of_columns("choice", [column], test, f"{name} {says}", np.array(holds), price)
        says = says.replace("is", "is not", 1)
        price += 0.5
        yield from _of_columns(
            "choice", [column], denial, f"{name} {says}", ~np.array(holds), price
        )

    if column.kind == "choice":
        for choice in column.choices:
            value, holds = quoted(choice), [v == choice for v in column.values]
            if column.loop and path == "i":
                yield from _tagged(column.loop, value, np.array(holds))
            yield from both(f"{path} == {value}", f"{path} != {value}", f"is {value}", holds, 0)
        for pair in combinations(column.choices, 2) if len(column.choices) > 3 else ():
            test = f"{path} in [{', '.join(map(quoted, pair))}]"
            says, holds = f"is {' or '.join(map(quoted, pair))}", [v in pair for v in column.values]
            yield from both(test, f"!({test})", says, holds, 1.5)
    elif column.kind in ("text", "id") and column.mostly(lambda value: isinstance(value, str)):
        # An id is one thing's own, but its prefix or an address's domain may be a kind of thing.
        for method, verb, pattern in _AFFIXES:
            found = [re.search(pattern, v) if isinstance(v, str) else None for v in column.values]
            for part in column.shared([match and match[0] for match in found]):
                test, has_it = f"{path}.{method}({quoted(part)})", getattr(str, method.lower())
                holds = [not isinstance(v, str) or has_it(v, part) for v in column.values]
                lacks = [not isinstance(v, str) or not has_it(v, part) for v in column.values]
                for form, says, hits, price in (
                    (test, f"{verb}s", holds, 1.0),
                    (f"!{test}", f"does not {verb}", lacks, 1.5),
                ):
                    says = f"{name} {says} with {quoted(part)}"
                    yield from _of_columns("choice", [column], form, says, np.array(hits), price)


def _tagged(loop: Loop, value: str, holds: Flags) -> Iterator[Clause]:
    """That a list of tags has this item, or lacks it."""
    many = loop.over
    among, test = (
        np.bincount(loop.calls[holds], minlength=len(many.values)) > 0,
        f"{value} in {many.path}",
    )
    for form, verb, hits, price in ((test, "is", among, 0.4), (f"!({test})", "is not", ~among, 1)):
        yield from _of_columns(
            "choice", [many], form, f"{value} {verb} among {many.name}", hits, price
        )


def _measure(columns: Columns, column: Column, form: str, of: str = "") -> Measure:
    values = column.values if form == "{}" else columns.apply(column, form.format("x"))
    return Measure.of(column, form.format(column.path), of + column.name, values)


def _number(value: Any) -> float:
    """Times are in days."""
    if isinstance(value, datetime):
        value = value - datetime.fromtimestamp(0, UTC)
    if isinstance(value, timedelta):
        return value / timedelta(days=1)
    return float(value) if type(value) in (int, float) and abs(value) < 1e15 else math.nan


def _round_limits(numbers: Numbers, fine: bool = True) -> dict[float, float]:
    """Limits across the numbers' range, with their prices. One that people set is round."""
    numbers = numbers[~np.isnan(numbers)]
    if not numbers.size:
        return {}
    limits = {float(f"{n:.1g}") for n in np.quantile(numbers, np.linspace(0, 1, 25))}
    low, high = np.quantile(numbers, [0.02, 0.98])
    if fine and high > low:
        step = 10.0 ** math.ceil(math.log10((high - low) / 100))
        step = step / 2 if (high - low) / step <= 50 else step
        step = max(step, 1.0) if (numbers % 1 == 0).all() else step
        limits |= {round(n * step, 9) for n in range(int(low // step), int(high // step) + 2)}
        limits |= {0, *_USUAL}
    found = {}
    for limit in sorted(limits):
        digits = f"{abs(limit):.12g}".replace(".", "").strip("0")
        price = 0.0 if digits in ("", "1", "2", "5") else 2.0 * len(digits) - 1.7
        if limit in _USUAL or (len(digits) == 2 and digits.endswith("5")):
            price = 1.0 if limit in _USUAL else 0.7
        if numbers.min() <= limit <= numbers.max():
            found[int(limit) if limit == int(limit) else limit] = price
    return found


def _sides(numbers: Numbers, limit: Any) -> Iterator[tuple[str, str, Flags, float]]:
    """Each way to compare: its sign, its words, where it is true or unknown, and its price."""
    unknown = np.isnan(numbers - limit)
    for sign in _ORDER if (numbers == limit).any() else (">", "<"):
        compare, says = _ORDER[sign]
        yield sign, says, compare(numbers, limit) | unknown, 0.5 * (len(sign) - 1)


def _limits(amount: Measure, read: Sequence[Column] = (), price: float = 0.0) -> Iterator[Clause]:
    for limit, roundness in _round_limits(amount.numbers, fine=not read).items():
        for sign, side, holds, more in _sides(amount.numbers, limit):
            test, says = f"{amount.path} {sign} {limit}", f"{amount.name} is {side} {limit}"
            cost = price + roundness + more
            yield from _of_columns("limit", read or [amount.column], test, says, holds, cost)


def _spans(days: Numbers, path: str, says: str, read: Sequence[Column]) -> Iterator[Clause]:
    """Limits on a duration. `says` has a {} for the words of one, such as "more than 3 days"."""
    whole = {n: price for n, price in _round_limits(days).items() if n >= 1 and n % 1 == 0}
    limits = {24 * n: max(0.3, price) for n, price in whole.items()}
    limits |= dict.fromkeys((1, 2, 4, 12), 1.0) | {24 * n: 0.0 for n in _PERIODS}
    for hours, roundness in limits.items() if not np.isnan(days).all() else ():
        span = f"{hours // 24} days" if hours > 48 else f"{hours} hours"
        kind = "time" if hours == 24 and len(read) == 1 else "limit"
        for sign, side, holds, more in _sides(days, hours / 24):
            test, words = f"{path} {sign} duration('{hours}h')", f"{side} {span}"
            yield from _of_columns(
                kind, read, test, says.replace("{}", words), holds, roundness + more
            )


def _times(time: Measure, columns: Columns) -> Iterator[Clause]:
    column, path, name = time.column, time.path, time.name
    dated = columns.dated(column)
    age = _measure(columns, dated, f"now - {column.reading}").numbers
    yield from _of_columns("time", [dated], f"{path} < now", f"{name} is in the past", ~(age <= 0))
    yield from _of_columns(
        "time", [dated], f"{path} > now", f"{name} is in the future", ~(age >= 0)
    )
    for days, span, words, beyond in (
        (age, f"now - {path}", "ago", " or in the future"),
        (-age, f"{path} - now", "from now", " or in the past"),
    ):
        for clause in _spans(days, span, f"{name} is {{}} {words}", [dated]):
            # "Less than 3 days ago" does not sound as if it held for tomorrow.
            also = beyond if f"{span} <" in clause.test and (days < 0).any() else ""
            yield replace(clause, says=clause.says.replace(f" {words}", f" {words}{also}"))
    weekday = _measure(columns, column, f"{column.reading}.getDayOfWeek()")
    test, says = f"{weekday.path} in [0, 6]", f"{name} is on a weekend"
    yield from _of_columns("limit", [column], test, says, ~np.isin(weekday.numbers, range(1, 6)))
    hours = _measure(columns, column, f"{column.reading}.getHours()")
    for hour in range(6, 23):
        price = 0.0 if hour in (8, 9, 17, 18) else 1.5
        for sign, says in (("<", f"before {hour}:00"), (">=", f"{hour}:00 or later")):
            holds = _ORDER[sign][0](hours.numbers, hour) | np.isnan(hours.numbers)
            test = f"{hours.path} {sign} {hour}"
            yield from _of_columns("limit", [column], test, f"{name} is {says}", holds, price)


# A column against another


def _amount_pairs(amounts: Sequence[Measure]) -> Iterator[Clause]:
    for one, other in combinations(amounts, 2):
        read = [one.column, other.column]
        if one.column.path == other.column.path:
            continue
        # Of two fields, one that counts items is seldom set against one that does not.
        counts = (one.column.kind == "list") != (other.column.kind == "list")
        odd = FAR_FETCHED if counts and not one.column.in_arguments else 0.0
        for sign, side, holds, price in _sides(one.numbers, other.numbers):
            test, says = f"{one.path} {sign} {other.path}", f"{one.name} is {side} {other.name}"
            yield from _of_columns("comparison", read, test, says, holds, price + odd)
        if not one.column.in_arguments:
            continue
        for share, words in _SHARES.items():
            test = f"{one.path} > {share} * {other.path}"
            says, whole = f"{one.name} is more than {words} {other.name}", one.numbers / share
            yield from _of_columns(
                "comparison", read, test, says, ~(whole <= other.numbers), FAR_FETCHED
            )
        for sign, words, combine in (("+", "plus", np.add), ("*", "times", np.multiply)):
            if "history" in one.path + other.path:
                continue
            path, name = f"{one.path} {sign} {other.path}", f"{one.name} {words} {other.name}"
            both = Measure(one.column, path, name, combine(one.numbers, other.numbers))
            yield from _limits(both, read, FAR_FETCHED)
            for third in amounts:
                if third is not one and third is not other:
                    test, says = f"{path} > {third.path}", f"{name} is more than {third.name}"
                    holds, all_read = ~(both.numbers <= third.numbers), [*read, third.column]
                    yield from _of_columns("comparison", all_read, test, says, holds, FAR_FETCHED)


def _time_pairs(times: Sequence[Measure]) -> Iterator[Clause]:
    for one, other in permutations(times, 2):
        read, days = [one.column, other.column], one.numbers - other.numbers
        test, says = f"{one.path} > {other.path}", f"{one.name} is after {other.name}"
        yield from _of_columns("comparison", read, test, says, ~(days <= 0))
        says = f"{one.name} is {{}} after {other.name}"
        for clause in _spans(days, f"{one.path} - {other.path}", says, read):
            yield replace(clause, price=clause.price + FAR_FETCHED)


def _equal_pairs(columns: Sequence[Column]) -> Iterator[Clause]:
    """Two fields that are often the same, or a value and a list that often has it."""
    words = [c for c in columns if c.kind in ("id", "text", "choice", "time") or c.in_arguments]
    words = [column for column in words if not column.mostly(lambda v: isinstance(v, bool))]
    codes: dict[str, int] = {}
    coded = [np.array([codes.setdefault(repr(v), len(codes)) for v in c.values]) for c in words]
    for (one, ours), (other, theirs) in combinations(zip(words, coded, strict=True), 2):
        same, a, b = ours == theirs, one.path, other.path
        if np.count_nonzero(same & one.present) >= MIN_CALLS:
            for sign, verb, holds in (("==", "is", same), ("!=", "is not", ~same)):
                says = f"{one.name} {verb} {other.name}"
                yield from _of_columns("comparison", [one, other], f"{a} {sign} {b}", says, holds)
    for many in (column for column in columns if column.kind == "list"):
        lists = [value if isinstance(value, list | tuple) else () for value in many.values]
        for one in words:
            among = np.array([v in each for v, each in zip(one.values, lists, strict=True)])
            test = f"{one.path} in {many.path}"
            for form, verb, holds in ((test, "is", among), (f"!({test})", "is not", ~among)):
                says = f"{one.name} {verb} among {many.name}"
                yield from _of_columns("comparison", [one, many], form, says, holds)
