"""`matches`: RE2 patterns, with a price worked out from the pattern before any text is searched.

RE2 reads a byte in a few steps while it stays among the states of its automaton that it has
already built. Building a state costs in proportion to the matches under way, and each position
of the pattern that accepts several characters can double the number of states.
"""

import re
from dataclasses import dataclass
from typing import Any

import re2

from mpr.memory.rules.cel.values import Fault, Run

_MAX_PATTERN = 1000
_PIECE = re.compile(
    r"""(?P<wide>\\[pP]\{[^}]*\}|\\[pP].|\\[wWdDsSC]|\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*+\])
    |(?P<flags>\(\?[-a-zA-Z]*\))|(?P<open>\((?:\?[-a-zA-Z]*:)?)|(?P<close>\))|(?P<bar>\|)
    |\{(?P<count>\d{1,4}(?:,\d{0,4})?)\}\??|(?P<optional>[*+?]\??)|\\x\{\w*\}|\\.|.""",
    re.VERBOSE | re.DOTALL,
)
_OPTIONS = re2.Options()
_OPTIONS.log_errors = False
_OPTIONS.never_capture = True


@dataclass(frozen=True)
class Pattern:
    text: str
    compiled: Any
    states: int
    """How many states a search may have to build, at one a byte."""
    state_price: int

    def search(self, run: Run, text: str) -> bool:
        run.charge(4000 + (0 if text.isascii() else 5 * len(text)))
        data = text.encode(errors="surrogatepass")
        run.states = paid = getattr(run, "states", {})
        built = paid.get(self.text, 0)
        new = min(len(data), self.states - built)
        run.charge(6 * len(data) + new * self.state_price)
        paid[self.text] = built + new
        return self.compiled.search(data) is not None


def read_pattern(text: str, run: Run | None = None) -> Pattern:
    """Compile a pattern: at the cost of `run`, or freely when the rule is written."""
    if len(text) > _MAX_PATTERN:
        raise Fault(f"the pattern is over {_MAX_PATTERN} characters")
    if run:
        run.charge(50_000 + 3000 * len(text) + 20 * len(text) * text.count("["))
    positions, wide = _measure(text)
    if run:
        run.charge(positions * (1_500_000 if r"\p" in text.lower() else 10_000))
    try:
        compiled = re2.compile(text.encode(errors="surrogatepass"), _OPTIONS)
    except re2.error:
        raise Fault(
            "the pattern is not valid RE2, which has no look-around and no back-references, "
            "or it is too large"
        ) from None
    _ = compiled.reverseprogramsize  # Or RE2 would build that program during the first match.
    under_way = 8 + wide + text.count("|") + max(0, positions - len(text))
    return Pattern(text, compiled, (positions + 1) << min(wide, 32), 40 * under_way)


def _measure(text: str) -> tuple[int, int]:
    """The pattern's positions with its repeats written out, and how many of them are wide."""
    groups: list[list[tuple[int, int]]] = [[]]
    for piece in _PIECE.finditer(text):
        atoms, what = groups[-1], piece.lastgroup
        if what == "open":
            groups.append([])
        elif what == "close" and groups[1:]:
            groups.pop()
            groups[-1].append(_total(atoms))
        elif what == "count" and atoms:
            times = max(int(count or 1) for count in piece["count"].split(","))
            atoms[-1] = (atoms[-1][0] * times, atoms[-1][1] * times)
        elif what == "optional" and atoms:
            atoms[-1] = (atoms[-1][0], max(atoms[-1][1], 1))
        elif what == "bar":
            atoms += [] if (0, 1) in atoms else [(0, 1)]
        elif what != "flags":
            atoms.append((1, int(what == "wide")))
    return _total([atom for atoms in groups for atom in atoms])


def _total(atoms: list[tuple[int, int]]) -> tuple[int, int]:
    return sum(atom[0] for atom in atoms), sum(atom[1] for atom in atoms)
