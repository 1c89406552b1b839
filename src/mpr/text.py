"""Keeping text from users, models and tools as text."""

import json
import re
from pathlib import Path

from mpr.errors import InputError

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, limit: int | None = None) -> str:
    line = printable(" ".join(text.split()))
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"


def untagged(text: str) -> str:
    """Text that can neither close a prompt's tag nor open one."""
    return re.sub(r"<(?=\s{0,9}/|[A-Za-z|])", "&lt;", printable(text))


def quoted(text: str, limit: int | None = None) -> str:
    """One line that cannot close the tag or start the section that a prompt puts it in."""
    return untagged(one_line(text, limit))


def with_article(noun: str) -> str:
    """`a desk` or `an armchair`, going by the first letter."""
    return f"{'an' if noun.lower().startswith(tuple('aeiou')) else 'a'} {noun}"


def words_of(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.lower()))


def mentions(task: str, kind: str) -> bool:
    wanted = " ".join(words_of(kind))
    return bool(wanted) and f" {wanted} " in f" {' '.join(words_of(task))} "


def estimate_tokens(text: str) -> int:
    """A little above what common tokenizers give for English, without needing one."""
    return (len(text.encode(errors="replace")) + 2) // 3


def read_user_file(path: Path, max_bytes: int, what: str) -> str:
    """A file as editors and spreadsheets save it: with or without a BOM, with any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}.") from error
    if len(data) > max_bytes:
        raise InputError(f"The {what} {path} is over the limit of {max_bytes:,} bytes. Split it.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8. Save the {what} as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} is not a UTF-8 text file. Save the {what} as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
