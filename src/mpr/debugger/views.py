"""What the terminal app, the plain text and the report all show: a source's list, one document to
read, and its rules. Each is made of titled sections of labelled lines, which hold no markup."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from mpr.errors import InputError
from mpr.records import Decision, Json
from mpr.text import one_line, printable

Tone = Literal["", "dim", "good", "bad", "warn", "strong", "code"]
Progress = Callable[[int], object]
"""Is told how much has been read, and may raise to stop the reading."""

TONES: dict[str, Tone] = {
    **dict.fromkeys(["won", "passed", "enforced", "admitted", "promoted"], "good"),
    **dict.fromkeys(["lost", "failed", "refused", "rejected"], "bad"),
    **dict.fromkeys(["error", "challenged", "postponed", "demoted"], "warn"),
    **dict.fromkeys(["unjudged", "candidate", "retired"], "dim"),
}
MARKS = {"won": "✓", "passed": "✓", "lost": "✗", "failed": "✗", "error": "!", "unjudged": "?"}
SOURCES = {
    "model": "written by a model",
    "mined": "mined",
    "built-in": "built-in",
    "user": "stated by a user",
}
LABEL, MAX_COLUMN, BARS = 13, 48, "▁▂▃▄▅▆▇█"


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


def logic(effect: str, action: str | None, when: str | None) -> str:
    if effect == "advise":
        return "advise"
    return f"{effect} {action or 'any action'}" + (f" when {when}" if when else "")


def sparkline(shares: Sequence[float], width: int = 30) -> str:
    if len(shares) > width:
        shares = [shares[round(n * (len(shares) - 1) / (width - 1))] for n in range(width)]
    return "".join(BARS[min(int(share * len(BARS)), len(BARS) - 1)] for share in shares)


def verdict_of(passed: bool | None) -> str:
    return "unjudged" if passed is None else "passed" if passed else "failed"


def first_lines(lines: list[Line], shown: int) -> list[Line]:
    """The rest are folded."""
    rest = lines[shown:]
    more = [stand_in("folded", f"{len(rest):,} more"), *folded(rest)] if rest else []
    return [*lines[:shown], *more]


def pairs(values: Json, sign: str = " = ") -> list[str]:
    return [name + sign + json.dumps(value, ensure_ascii=False) for name, value in values.items()]


def fact_lines(facts: Json) -> list[Line]:
    """A whole record is left out where the fields that were read from it are shown."""
    shown = {k: v for k, v in facts.items() if not any(o.startswith(f"{k}.") for o in facts)}
    return [line("" if n else "because", pair, "code") for n, pair in enumerate(pairs(shown))]


def decision_lines(decisions: Iterable[Decision]) -> Iterator[Line]:
    for each in decisions:
        named = f"{each['rule'] or ''}  {each['text']}".strip() or "(no rule)"
        yield line(each["verdict"], named, TONES.get(each["verdict"], ""), each["rule"])
        yield line("", each["reason"], "dim")


def one_rule(start: str, ids: Iterable[str], fix: str) -> str:
    """The id that begins so."""
    found = {id_ for id_ in ids if id_.startswith(start)}
    if start not in found and len(found) != 1:
        raise InputError(f"No single rule is named `{one_line(start, 40)}`. {fix}")
    return start if start in found else found.pop()


@dataclass(frozen=True)
class Filter:
    only: str = "all"
    search: str = ""
    tool: str = ""
    rule: str = ""
    since: str = ""
    until: str = ""

    def __post_init__(self) -> None:
        for day in filter(None, (self.since, self.until)):
            try:
                if date.fromisoformat(day).isoformat() != day:
                    raise ValueError(day)
            except ValueError:
                wrong = one_line(day, 40)
                raise InputError(f"`{wrong}` is not a date. Write it as 2025-01-31.") from None

    @property
    def terms(self) -> list[str]:
        """The words of the search, in lower case. Those in double quotes are one phrase."""
        found = re.findall(r'["“]([^"”]*)["”]?|(\S+)', self.search.lower())
        return [term for phrase, word in found if (term := " ".join((phrase or word).split()))]

    def __str__(self) -> str:
        given = [f"{name} {value}" for name, value in asdict(self).items() if value]
        return one_line(", ".join(given).removeprefix("only "))


class Row(NamedTuple):
    """An episode or a conversation in a list."""

    id: str
    outcome: str
    title: str
    note: str
    """The outcome, with whatever else must show at a glance."""
    aside: str
    """Its task, or its time."""
    about: str
    """What is said of it once it is chosen."""
    group: str
    """Neighbours that share this share a line, as the attempts at a task do."""
    data: Json


class Chart(NamedTuple):
    kind: Literal["line", "bars"]
    title: str
    points: list[tuple[str, int, int]]
    """Each is a label, a part and its whole."""

    def section(self) -> Section:
        if self.kind == "bars" or len(self.points) < 2:
            lines = [line("", f"{n:,} of {whole:,}  {name}") for name, n, whole in self.points]
            return section(self.title, lines)
        shares = [part / whole for _, part, whole in self.points]
        trend = f"{shares[0]:.0%} {sparkline(shares)} {shares[-1]:.0%}"
        return section(self.title, [line("", trend)])


class Overview(NamedTuple):
    sections: list[Section]
    charts: list[Chart]

    def as_sections(self) -> list[Section]:
        return [*self.sections, *(chart.section() for chart in self.charts)]


class Document(ABC):
    """An episode or a conversation, as pages that are counted from 1."""

    continuous: ClassVar[bool] = False
    """Its pages are short, and are read one below the other."""
    id: str
    aliases: Sequence[str] = ()
    """Its other ids: those of a thread's turns."""
    title: str
    name: str
    outcome: str
    ending: str
    end: int
    """The last page."""

    @abstractmethod
    def entry(self, page: int) -> Line:
        """A page in a list of them. It has a label if something went wrong there."""

    @abstractmethod
    def page(self, page: int) -> list[Section]: ...

    @abstractmethod
    def json(self, pages: Sequence[int], prompts: bool) -> Json: ...

    def heading(self, page: int) -> str:
        return ""

    def read_line(self) -> str:
        """How much was read."""
        return ""

    def prompts(self, page: int) -> list[Section]:
        return []

    def page_of(self, at: int) -> int:
        """The page of a `Place`."""
        return at

    def rules_on(self, page: int) -> list[str]:
        ids = (each.rule for part in self.page(page) for each in part.lines if each.rule)
        return list(dict.fromkeys(ids))


class Place(NamedTuple):
    """Where a rule acted, or would have."""

    entry: Line
    document: str
    at: int


class RuleView(ABC):
    id: str
    places_title: ClassVar[str]

    @abstractmethod
    def entry(self) -> Line: ...

    @abstractmethod
    def summary(self) -> list[Section]: ...

    @abstractmethod
    def places(self) -> list[Place]: ...

    @abstractmethod
    def json(self, whole: bool) -> Json:
        """A list of rules may leave out what is slow to find."""

    def about(self, place: int) -> list[Section]:
        return self.summary()

    def brief(self) -> list[Section]:
        """As one of a printed list."""
        return self.sections()

    def sections(self) -> list[Section]:
        lines = first_lines([each.entry for each in self.places()], 4)
        return [*self.summary(), *filled(section(self.places_title, lines))]


class Source(ABC):
    """A run's episodes, or conversations."""

    noun: ClassVar[str]
    headings: ClassVar[Sequence[str]]
    """Of a row's id, note, aside and title."""
    filters: ClassVar[Sequence[str]]
    """The values of `Filter.only`."""
    page_size: ClassVar[int | None] = None
    """Set where there may be too many rows to list them all."""
    name: str
    path: Path
    """A report goes beside it."""
    named: str | None = None
    """The one conversation that its address names, if it does."""
    changed = False

    @abstractmethod
    def headline(self) -> str: ...

    @abstractmethod
    def rows(self, chosen: Filter, progress: Progress = str) -> Iterator[Row]: ...

    @abstractmethod
    def open(self, which: Row | str) -> Document: ...

    @abstractmethod
    def rules(self, first: Sequence[str] = (), progress: Progress | None = None) -> list[RuleView]:
        """The rules with the ids in `first` head the list."""

    @abstractmethod
    def rules_heading(self, rules: Sequence[RuleView]) -> str: ...

    @abstractmethod
    def rule(self, start: str) -> RuleView | None: ...

    @abstractmethod
    def overview(self, chosen: Filter, progress: Progress = str) -> Overview: ...

    @abstractmethod
    def json(self) -> Json: ...

    def problems(self) -> list[str]:
        return []

    def refresh(self) -> bool:
        """Whether the list has changed since this was last asked."""
        changed, self.changed = self.changed, False
        return changed

    def read_line(self) -> str:
        """How much was read."""
        return ""

    def check(self, only: str) -> str:
        if only not in self.filters:
            raise InputError(f"Unknown filter `{only}`. Use one of: {', '.join(self.filters)}.")
        return only


def sections_text(sections: Iterable[Section], unfolded: bool = False) -> Iterator[str]:
    """Lines are never wrapped or cut, so that `grep` finds them."""
    for title, lines in sections:
        if title:
            yield title
        for each in visible(lines, unfolded):
            for index, part in enumerate(each.text.split("\n")):
                yield f"  {'' if index else each.label:<{LABEL}} {part}".rstrip()


def document_text(
    document: Document, pages: Sequence[int], prompts: bool, unfolded: bool
) -> Iterator[str]:
    if not document.continuous:
        yield f"{document.name}: {document.title}"
    for page in pages:
        if heading := document.heading(page):
            yield f"\n== {heading}"
        # What a step saw is the result of the step that was printed just above it.
        parts = [each for each in document.page(page) if each.title != "Saw" or page == pages[0]]
        yield from sections_text([*parts, *(document.prompts(page) if prompts else ())], unfolded)


def columns(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), MAX_COLUMN) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
