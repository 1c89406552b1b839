"""A written policy: its parts, the passages that rules quote, and what no rule quotes."""

import re
from collections.abc import Iterable, Iterator

PART = 12_000
"""Characters of a policy for one prompt. The rules for more would not fit in one reply."""
_SHORTEST_QUOTE = 6
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n\s*(?=[-*+#\n]|\d+[.)])|(?<=:)\n")  # noqa: RUF001


def parts_of(policy: str) -> list[str]:
    """Cut before a heading, else at a blank line, else at a line's end."""
    parts = []
    while len(policy) > PART:
        ends = (policy.rfind(mark, PART // 2, PART) for mark in ("\n#", "\n\n", "\n", " "))
        end = next((each for each in ends if each > 0), PART)
        parts.append(policy[:end])
        policy = policy[end:]
    return [part.strip() for part in (*parts, policy) if part.strip()]


def quotes(passage: str, policy: str) -> bool:
    """Whether these are the policy's own words, whatever their case, marks and line breaks."""
    pieces, letters = _pieces(passage), _letters(policy)
    return bool(pieces) and all(piece in letters for piece in pieces)


def uncovered(policy: str, passages: Iterable[str]) -> list[str]:
    """The sentences that none of the passages touches. Headings and bare items are left out."""
    letters = _letters(policy)
    covered = bytearray(len(letters))
    for piece in (piece for passage in passages for piece in _pieces(passage)):
        for found in re.finditer(piece, letters):
            covered[found.start() : found.end()] = b"\1" * len(piece)
    return [text for text, start, end in _sentences(policy) if not any(covered[start:end])]


def _sentences(policy: str) -> Iterator[tuple[str, int, int]]:
    """Each with its place among the policy's letters."""
    end = 0
    for text in _SENTENCE_END.split(re.sub(r"(?m)^#.*", "\\g<0>\n", policy)):
        start, end = end, end + len(_letters(text))
        line = " ".join(text.replace("**", "").split()).lstrip("-*+ ")
        says_something = len(line.split()) > 4 or line.endswith((".", "!", "。"))
        if says_something and end - start > 3 and not line.startswith("#") and line[-1] != ":":
            yield line, start, end


def _pieces(passage: str) -> list[str]:
    pieces = [_letters(piece) for piece in re.split(r"\.\.\.|…|\n", passage)]
    return [piece for piece in pieces if len(piece) >= _SHORTEST_QUOTE]


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())
