"""The JSON values in a file, each with where it lies, so that it can be read again alone."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mpr.conversations.readers.problems import Unreadable
from mpr.conversations.values import Uncheckable, parse
from mpr.errors import InputError
from mpr.text import read_user_file

MAX_CONVERSATION = 32_000_000
MAX_DOCUMENT = 200_000_000
"""Bytes of a file that is not JSON Lines in UTF-8, and so is read whole."""
_PAGE = re.compile(r'\s*\{\s*"(?:data|runs|traces|conversations)"\s*:\s*\[')
_MESSAGES = re.compile(r'\[\s*\{\s*"(?:role|content|lc|type"\s*:\s*"(?:human|system))"')
_GAP = re.compile(r"[\s,\ufeff]*")
_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"\x28\xb5\x2f\xfd")
_DECODER = json.JSONDecoder(parse_int=lambda digits: float(digits) if digits[20:] else int(digits))


class Span(NamedTuple):
    line: int
    start: int
    end: int


Found = tuple[Span, Any]
"""A value, or the `Unreadable` that says why there is none."""


class LogFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def values(self) -> Iterator[Found]:
        return self._lines() if self._streams else self._document()

    def read(self, spans: Iterable[Span]) -> list[Any]:
        if not self._streams:
            return [_parsed(self._text[span.start : span.end]) for span in spans]
        found = []
        with self._opened() as file:
            for span in spans:
                file.seek(span.start)
                found.append(_parsed(file.read(span.end - span.start)))
        return found

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb", buffering=1 << 18) as file:
                yield file
        except OSError as error:
            raise InputError(f"Cannot read the log {self.path}: {error.strerror}.") from error

    @cached_property
    def _text(self) -> str:
        return read_user_file(self.path, MAX_DOCUMENT, "log")

    @cached_property
    def _streams(self) -> bool:
        """Whether it is JSON Lines. Its first lines may be broken, as `tail -c` leaves them."""
        with self._opened() as file:
            head = file.read(200).removeprefix(codecs.BOM_UTF8)
        if head.startswith(_PACKED):
            raise InputError(f"{self.path} is compressed or binary. Give it as JSON Lines.")
        text = head.decode(errors="replace").lstrip()
        if b"\0" in head or _PAGE.match(text) or text.startswith("["):
            return False
        first = islice(self._lines(), 1 if text.partition("\n")[0].strip() == "{" else 20)
        return any(isinstance(value, dict) for _, value in first) or (
            self.path.stat().st_size > MAX_DOCUMENT and self.path.suffix != ".json"
        )

    def _lines(self) -> Iterator[Found]:
        with self._opened() as file:
            number = end = 0
            while line := file.readline(MAX_CONVERSATION + 1):
                number, start, end = number + 1, end, end + len(line)
                if len(line) > MAX_CONVERSATION:
                    while line and not line.endswith(b"\n"):
                        line = file.readline(1 << 20)
                    end = file.tell()
                    yield Span(number, start, end), too_large(MAX_CONVERSATION)
                    continue
                # Files that were joined end to end each bring their own mark.
                if line.startswith(codecs.BOM_UTF8):
                    line, start = line[3:], start + 3
                if line and not line.isspace():
                    yield Span(number, start, end), _parsed(line)

    def _document(self) -> Iterator[Found]:
        """Values one after another. A list, bare or in a page of an API, gives its items."""
        text = self._text
        at = counted = 0
        line, listing, resume = 1, False, 0
        while (at := _skip(text, at)) < len(text):
            line, counted = line + text.count("\n", counted, at), at
            try:
                if listing and text[at] == "]":
                    at, listing = max(at + 1, resume), False
                elif not listing and (page := _PAGE.match(text, at)):
                    at, listing, resume = page.end(), True, _DECODER.raw_decode(text, at)[1]
                elif not listing and text[at] == "[" and not _MESSAGES.match(text, at):
                    at, listing = at + 1, True
                else:
                    value, end = _DECODER.raw_decode(text, at)
                    yield (
                        Span(line, at, end),
                        too_large(MAX_CONVERSATION) if end - at > MAX_CONVERSATION else value,
                    )
                    at = end
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply")
                what = f"This is not valid JSON ({cause}), so the rest of the file was not read."
                fault = Unreadable(what, "Mend it, or export the log again.")
                yield Span(getattr(error, "lineno", line), at, len(text)), fault
                return
        if listing:
            yield Span(line, at, at), Unreadable("The file ends inside a list.", "Export it again.")


def too_large(limit: int) -> Unreadable:
    return Unreadable(
        f"This conversation is over the limit of {limit:,} bytes.",
        "Remove its images and files, or split it.",
    )


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _parsed(data: str | bytes) -> Any:
    try:
        return parse(data)
    except UnicodeDecodeError:
        return Unreadable("This line is not UTF-8.", "Save the log as UTF-8.")
    except Uncheckable:
        return Unreadable("This line is nested too deeply.", "Flatten it, or remove it.")
    except ValueError as error:
        return Unreadable(
            f"This line is not valid JSON ({getattr(error, 'msg', error)}).",
            "Write each conversation as one JSON object on a line of its own.",
        )
