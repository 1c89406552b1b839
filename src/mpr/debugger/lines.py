"""What every view is made of: titled sections of labelled lines. They hold text, never markup."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from mpr.records import Usage
from mpr.text import one_line, printable

Tone = Literal["", "dim", "good", "bad", "warn", "strong", "code"]
OUTCOME_TONES: dict[str, Tone] = {"won": "good", "lost": "bad", "error": "warn", "unjudged": "dim"}
MARKS = {"won": "✓", "lost": "✗", "error": "!", "unjudged": "?"}
_BARS = "▁▂▃▄▅▆▇█"


class Line(NamedTuple):
    label: str
    text: str
    tone: Tone
    rule: str
    """The rule that it speaks of, for views that can lead there."""
    fold: Literal["", "detail", "stand-in"] = ""
    """A detail is shown only on request, and then in place of the line that stands in for it."""


class Section(NamedTuple):
    title: str
    lines: list[Line]


def line(label: str, text: object, tone: Tone = "", rule: str | None = None) -> Line:
    return Line(one_line(label), printable(str(text)).strip("\n"), tone, rule or "")


def folded(lines: Iterable[Line]) -> list[Line]:
    return [each._replace(fold="detail") for each in lines]


def stand_in(label: str, text: str, tone: Tone = "dim") -> Line:
    return line(label, text, tone)._replace(fold="stand-in")


def shortened(label: str, text: str, limit: int, tone: Tone = "") -> list[Line]:
    """A long text folds behind its start."""
    whole = line(label, text, tone)
    if len(text) <= limit * 1.2:
        return [whole]
    return [stand_in(label, one_line(text[: 2 * limit], limit), tone), *folded([whole])]


def visible(lines: Iterable[Line], unfolded: bool) -> list[Line]:
    return [each for each in lines if each.fold != ("stand-in" if unfolded else "detail")]


def section(title: str, lines: Iterable[Line]) -> Section:
    return Section(one_line(title), list(lines))


def filled(*sections: Section) -> list[Section]:
    return [each for each in sections if each.lines]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def steps_named(steps: list[int]) -> str:
    listed = ", ".join(map(str, steps[:6])) + (", …" if len(steps) > 6 else "")
    return f"{'steps' if len(steps) > 1 else 'step'} {listed}"


def ending(outcome: str, stop: str) -> str:
    plain = stop in (outcome, "") or outcome == "unjudged"
    return one_line(outcome if plain else f"{outcome}: {stop}")


def logic(effect: str, action: str | None, when: str | None) -> str:
    if effect == "advise":
        return "advise"
    return f"{effect} {action or 'any action'}" + (f" when {when}" if when else "")


def spent(usage: Usage) -> str:
    read, written, cost = usage["input_tokens"], usage["output_tokens"], usage["cost"]
    known = read is not None and written is not None
    tokens = f"{read:,} tokens in, {written:,} out" if known else "tokens unknown"
    price = "cost unknown" if cost is None else f"cost {cost:.4f}"
    return f"{count(usage['calls'], 'call')}, {tokens}, {price}"


def sample(values: list[float], size: int) -> list[float]:
    """At most `size` evenly spaced values, the first and the last among them."""
    if len(values) <= size:
        return values
    return [values[round(i * (len(values) - 1) / (size - 1))] for i in range(size)]


def sparkline(shares: list[float]) -> str:
    return "".join(_BARS[min(int(share * len(_BARS)), 7)] for share in sample(shares, 30))
