"""The JSON values in a log's file, each with its line, and what was wrong in it."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from mpr.conversations.values import Uncheckable, parse
from mpr.errors import InputError
from mpr.text import printable

SUFFIXES = (".json", ".jsonl", ".ndjson")
MAX_RECORD = 200_000_000
"""Bytes of a line, of a trace, or of a file that is not JSON Lines in UTF-8."""
_GZIP = b"\x1f\x8b"
_PACKED = (b"PK\x03\x04", b"PAR1", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ")
_GAP = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder(parse_int=lambda digits: float(digits) if digits[20:] else int(digits))


class Problem(NamedTuple):
    file: Path | None
    """None for conversations that were given in Python. Then `line` counts them from 1."""
    line: int | None
    what: str
    fix: str

    def __str__(self) -> str:
        if self.file is None:
            where = f"Conversation {self.line}: " if self.line else ""
        else:
            where = f"{self.file}, line {self.line}: " if self.line else f"{self.file}: "
        return printable(f"{where}{self.what} {self.fix}".strip())


class Unreadable(InputError):
    """Something in a log cannot be read. Whoever catches it knows the file and the line."""

    def __init__(self, what: str, fix: str = "") -> None:
        super().__init__(f"{what} {fix}".strip())
        self.what, self.fix = what, fix


def problem_of(file: Path | None, line: int | None, error: Exception) -> Problem:
    if isinstance(error, RecursionError):
        return Problem(file, line, "This is nested too deeply.", "Flatten it, or remove it.")
    if isinstance(error, Unreadable):
        return Problem(file, line, error.what, error.fix)
    return Problem(file, line, str(error), "")


def too_large() -> Unreadable:
    return Unreadable(
        f"This is over the limit of {MAX_RECORD:,} bytes.",
        "Remove its images and files, or split it into JSON Lines in UTF-8.",
    )


def is_log_name(path: Path) -> bool:
    """Rotated and gzipped logs keep their suffix before another."""
    return not set(SUFFIXES).isdisjoint(map(str.lower, path.suffixes))


def is_message(value: Any) -> bool:
    if not isinstance(value, dict) or "messages" in value:
        return False
    return bool(value.keys() & {"role", "lc", "parts"}) or value.get("type") in ("human", "system")


def values_in(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value, or the `Unreadable` that says why there is none. A list gives its items, unless
    they are messages."""
    with _opened(path) as file:
        head = file.read(200).removeprefix(codecs.BOM_UTF8)
        if head.startswith(_PACKED):
            raise InputError(f"{path} is compressed or binary. Give it as JSON Lines, or gzip it.")
        opening = head.lstrip().partition(b"\n")[0].strip()
        # The first lines of JSON Lines may be broken, as `tail -c` leaves them.
        lines = b"\0" not in head and opening[:1] != b"[" and opening != b"{"
        file.seek(0)
        if lines and any(isinstance(value, dict) for _, value in islice(_lines(file), 20)):
            file.seek(0)
            yield from _lines(file)
        else:
            file.seek(0)
            yield from _document(_text(file.read(MAX_RECORD + 1), path))


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(_GZIP)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if zipped else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is compressed, and cut short. Copy it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read the log {path}: {error.strerror}.") from error


def _text(data: bytes, path: Path) -> str:
    if len(data) > MAX_RECORD:
        raise InputError(f"{path}: {too_large()}")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8. Save the log as UTF-8.") from error


def _lines(file: IO[bytes]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), b""), 1):
        if len(line) > MAX_RECORD:
            while line and not line.endswith(b"\n"):
                line = file.readline(1 << 20)
            yield number, too_large()
        # Files that were joined end to end each bring their own mark.
        elif line := line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, _parsed(line)


def _parsed(line: bytes) -> Any:
    try:
        return parse(line)
    except UnicodeDecodeError:
        return Unreadable("This line is not UTF-8.", "Save the log as UTF-8.")
    except Uncheckable:
        return Unreadable("This line is nested too deeply.", "Flatten it, or remove it.")
    except ValueError as error:
        return Unreadable(
            f"This line is not valid JSON ({getattr(error, 'msg', error)}).",
            "Write each conversation as one JSON object on a line of its own.",
        )


def _document(text: str) -> Iterator[tuple[int, Any]]:
    """Item by item, so that a list that was cut short gives what it holds."""
    at = counted = 0
    line, listing = 1, False
    while (at := _skip(text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            if listing and text[at] == "]":
                at, listing = at + 1, False
            elif not listing and text[at] == "[" and not _holds_messages(text, at):
                at, listing = at + 1, True
            else:
                value, at = _DECODER.raw_decode(text, at)
                yield line, value
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            what = f"This is not valid JSON ({cause}), so the rest of the file was not read."
            yield getattr(error, "lineno", line), Unreadable(what, "Mend it, or export it again.")
            return
    if listing:
        yield line, Unreadable("The file ends inside a list.", "Export it again.")


def _holds_messages(text: str, at: int) -> bool:
    at = _skip(text, at + 1)
    return text.startswith("{", at) and is_message(_DECODER.raw_decode(text, at)[0])


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at
