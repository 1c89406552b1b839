"""The clauses that a mined rule is made of: each is a small condition, with its wording."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, permutations

from mpr.memory.mining.logs import survey
from mpr.memory.mining.logs.survey import Call, Field

PRICES = {
    "made up": 0.0,
    "repeat": 0.0,
    "source": 1.5,
    "skipped": 1.5,
    "again": 1.5,
    "time": 1.0,
    "comparison": 2.0,
    "form": 2.5,
    "left out": 2.5,
    "choice": 3.0,
    "limit": 3.0,
    "word": 2.0,
}
"""The evidence that each kind of clause must bring, as a log of odds. Kinds that are free to
pick a value fit accidents more easily."""
FREE = ("choice", "limit", "word", "left out")
"""Kinds that could describe a task instead of a mistake, so several tasks must bear them out."""


@dataclass(frozen=True)
class Clause:
    kind: str
    tests: tuple[str, ...]
    """CEL, to be joined by `&&`. The last is the test, and those before it guard it."""
    says: str
    """Completes "Do not call this tool when ..."."""
    advice: str = ""
    """What to do instead. A clause with none can only narrow another."""


def clauses_for(tool: str, calls: Sequence[Call]) -> Iterator[Clause]:
    arguments = survey.arguments(calls)
    dated = all("now" in call.scene.facts for call in calls)
    yield from _order(tool, survey.earlier_tools(calls))
    yield from _pairs(arguments)
    for argument in arguments:
        path, name = f"action.args.{argument.name}", f"`{argument.name}`"
        given = (f"has({path})",)
        yield Clause("left out", (f"!has({path})",), f"{name} is left out", f"Give {name}.")
        yield from _sources(argument)
        yield from _unasked(argument)
        yield from _forms(argument, given, path, name)
        yield from _values(argument, given, path, name, dated, f"Use {{}} {name}, or do without.")
        if not argument.choices and not argument.is_time:
            yield from _record(
                argument, survey.record_fields(calls, argument.name), arguments, dated
            )
    for word in survey.request_words(calls):
        test = f"{_quoted(word)} in words"
        yield Clause("word", (test,), f'the request says "{word}"')
        yield Clause("word", (f"!({test})",), f'the request does not say "{word}"')


def _order(tool: str, earlier: Sequence[str]) -> Iterator[Clause]:
    once = "Use the result that you have, and go on."
    yield Clause("repeat", ("action.repeats > 0",), "you have already made this very call", once)
    same = "you have already called it on the same thing"
    yield Clause("again", ("action.name in action.handled",), same, once)
    yield Clause("again", ("action.name in done",), "you have already called it", once)
    first = "Look up what the call needs first."
    yield Clause("skipped", ("size(done) == 0",), "you have looked nothing up", first)
    for other in earlier:
        if other != tool:
            name, first = _quoted(other), f"Call `{other}` first."
            yield Clause(
                "skipped", (f"!({name} in done)",), f"you have not called `{other}`", first
            )
            says = f"you have not called `{other}` on the same thing"
            yield Clause("skipped", (f"!({name} in action.handled)",), says, first)


def _sources(argument: Field) -> Iterator[Clause]:
    name, sources = f"`{argument.name}`", f"action.sources.{argument.name}"

    def clause(kind: str, test: str, says: str, advice: str) -> Clause:
        # One of a few fixed words is no guess, even if only the tool's description has it.
        kind = "choice" if argument.choices else kind
        return Clause(kind, (f"has(action.args.{argument.name})", test), says, advice)

    says = f"{name} comes from neither the user nor a tool's result"
    advice = f"Do not guess {name}: look it up with a tool, or take it from the request."
    yield clause("made up", f"size({sources}) == 0", says, advice)
    says = f"no tool's result has shown this {name}"
    yield clause("source", f"!('tool' in {sources})", says, "Look it up first.")
    says = f"the user did not give this {name}"
    yield clause("source", f"!('user' in {sources})", says, "Use the user's own words.")


def _unasked(argument: Field) -> Iterator[Clause]:
    """A choice that the user named is never refused: that would ban a kind of request."""
    path, name = f"action.args.{argument.name}", f"`{argument.name}`"
    for choice in map(_quoted, argument.choices):
        tests = (
            f"has({path})",
            f"!('user' in action.sources.{argument.name})",
            f"{path} == {choice}",
        )
        says = f"{name} is {choice} though the user did not say so"
        yield Clause("choice", tests, says, f"Choose the {name} that fits the request.")


def _record(
    argument: Field, fields: Sequence[Field], arguments: Sequence[Field], dated: bool
) -> Iterator[Clause]:
    about, name = f"action.about.{argument.name}", f"`{argument.name}`"
    if fields:
        tests = (f"has(action.args.{argument.name})", f"!has({about})")
        yield Clause(
            "source", tests, f"you have not read the record of this {name}", "Read it first."
        )
    for field in fields:
        path, its = f"{about}.{field.name}", f"the `{field.name}` of this {name}"
        known = (f"has({about})", f"has({path})")
        advice = f"Check whether the request is about one with {{}} `{field.name}`."
        for choice in map(_quoted, field.choices):
            for test, verb, instead in (("==", "is", "another"), ("!=", "is not", "that")):
                state, says = f"{path} {test} {choice}", f"{its} {verb} {choice}"
                yield Clause("choice", (*known, state), says, advice.format(instead))
        yield from _values(field, known, path, its, dated, advice)
        for other in arguments:
            value, theirs = f"action.args.{other.name}", f"`{other.name}`"
            both, advice = (*known, f"has({value})"), f"Check {theirs} against that record."
            if field.is_number and other.is_number:
                yield Clause(
                    "comparison", (*both, f"{value} > {path}"), f"{theirs} is over {its}", advice
                )
                yield Clause(
                    "comparison", (*both, f"{value} < {path}"), f"{theirs} is under {its}", advice
                )
            if field.name == other.name:
                yield Clause(
                    "comparison", (*both, f"{value} != {path}"), f"{theirs} is not {its}", advice
                )


def _values(
    field: Field, guards: tuple[str, ...], path: str, name: str, dated: bool, advice: str
) -> Iterator[Clause]:
    """`advice` has a {} for the kind of value that would be allowed."""

    def clause(kind: str, test: str, says: str, instead: str) -> Clause:
        return Clause(kind, (*guards, test), f"{name} {says}", advice.format(instead))

    if field.is_number:
        for limit in _limits([v for v in field.values if type(v) in (int, float)]):
            yield clause("limit", f"{path} > {limit}", f"is over {limit}", "a lower")
            yield clause("limit", f"{path} < {limit}", f"is under {limit}", "a higher")
    elif field.mostly(lambda value: isinstance(value, list)):
        for limit in _limits([len(v) for v in field.values if isinstance(v, list)]):
            yield clause("limit", f"size({path}) > {limit}", f"has over {limit} items", "a shorter")
    elif field.is_time:
        hourly = field.mostly(lambda value: ":" in str(value))
        for each in _times(f"timestamp({path})", dated, hourly):
            yield clause(*each)


def _times(time: str, dated: bool, hourly: bool) -> Iterator[tuple[str, str, str, str]]:
    later, earlier = "a later", "an earlier"
    if dated:
        yield "time", f"{time} < now", "is in the past", later
        yield "time", f"{time} > now", "is in the future", earlier
        for hours, span in ((24, "24 hours"), (168, "7 days"), (720, "30 days")):
            kind, gap = "time" if hours == 24 else "limit", f"duration('{hours}h')"
            yield kind, f"now - {time} > {gap}", f"is over {span} ago", later
            yield kind, f"now - {time} < {gap}", f"is in the last {span} or later", earlier
            yield kind, f"{time} - now > {gap}", f"is over {span} ahead", earlier
    yield "limit", f"{time}.getDayOfWeek() in [0, 6]", "is on a weekend", "another"
    if hourly:
        for hour in (7, 8, 9, 10):
            yield "limit", f"{time}.getHours() < {hour}", f"is before {hour}:00", later
        for hour in (16, 17, 18, 20):
            yield "limit", f"{time}.getHours() >= {hour}", f"is {hour}:00 or later", earlier


def _pairs(arguments: Sequence[Field]) -> Iterator[Clause]:
    advice = "Check both against the request."
    for one, other in permutations(arguments, 2):
        a, b = f"action.args.{one.name}", f"action.args.{other.name}"
        given, first, second = (f"has({a})", f"has({b})"), f"`{one.name}`", f"`{other.name}`"
        if one.is_time and other.is_time:
            test = f"timestamp({a}) > timestamp({b})"
            yield Clause("comparison", (*given, test), f"{first} is after {second}", advice)
        elif one.is_number and other.is_number:
            yield Clause("comparison", (*given, f"{a} > {b}"), f"{first} is over {second}", advice)
    for one, other in combinations(arguments, 2):
        if {str(v) for v in one.values} & {str(v) for v in other.values}:
            a, b = f"action.args.{one.name}", f"action.args.{other.name}"
            tests, says = (
                (f"has({a})", f"has({b})", f"{a} == {b}"),
                f"`{one.name}` equals `{other.name}`",
            )
            yield Clause("comparison", tests, says, advice)


def _forms(field: Field, guards: tuple[str, ...], path: str, name: str) -> Iterator[Clause]:
    """Only punctuation tells forms apart. A pattern of letters and digits would learn ids."""
    if not field.is_text:
        return
    texts = [value for value in field.values if isinstance(value, str)]

    def clause(test: str, says: str, advice: str) -> Clause:
        return Clause("form", (*guards, test), f"{name} {says}", advice)

    yield clause(f"{path}.trim() == ''", "is empty", "Fill it in.")
    says = "holds a backslash or a placeholder's brackets"
    yield clause(rf"{path}.matches(r'[\\<{{\[]')", says, "Write out the plain value.")
    if field.is_time:
        for form, _ in Counter(re.sub(r"\d", "0", text) for text in texts).most_common(3):
            if re.fullmatch(r"[0TZ :./+-]+", form):
                pattern = re.sub(
                    r"0+", lambda run: rf"\d{{{len(run[0])}}}", re.sub(r"[.+]", r"[\g<0>]", form)
                )
                says = f"is not written as {form.replace('0', 'N')}"
                yield clause(f"!{path}.matches(r'^{pattern}$')", says, "Write it in that form.")
    elif sum("@" in text for text in texts) > len(texts) / 2:
        yield clause(f"!{path}.contains('@')", "is not an address", "Give the whole address.")


def _limits(numbers: Sequence[float]) -> list[float]:
    """Round numbers across the range, since a limit that people set is round."""
    ordered = sorted(number for number in numbers if abs(number) < 1e15)
    steps = {float(f"{ordered[len(ordered) * i // 12]:.1g}") for i in range(12) if ordered}
    return [int(step) if step.is_integer() else step for step in sorted(steps)]


def _quoted(value: str | bool) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return f"'{text[1:-1]}'" if isinstance(value, str) and "'" not in value else text
