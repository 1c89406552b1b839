"""From files, folders and Python objects to the conversations in them, each with its place."""

import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from mpr.conversations.model import Conversation
from mpr.conversations.readers.drafts import Draft, from_plain
from mpr.conversations.readers.exports import from_export, trace_of
from mpr.conversations.readers.files import MAX_CONVERSATION, LogFile, Span, too_large
from mpr.conversations.readers.problems import Problem, Tally, Unreadable, problem_of
from mpr.conversations.recorded import Listing, Recorded, read_recorded, rows_under
from mpr.conversations.values import plain
from mpr.errors import InputError
from mpr.text import one_line

SUFFIXES = (".json", ".jsonl", ".ndjson")
_PATIENCE = 1_000
"""A file in which this many records come before the first conversation is not a log."""

Logged = Draft | Conversation


class Place(NamedTuple):
    """Where a conversation lies. It holds for as long as its file is at most appended to."""

    file: Path | None
    line: int | None
    spans: tuple[Span, ...] = ()
    """Its records: one, or all those of a trace."""
    id: str = ""


class Sources:
    def __init__(self, source: Any) -> None:
        if isinstance(source, str | os.PathLike | dict):
            source = [source]
        if isinstance(source, bytes) or not isinstance(source, Iterable):
            raise InputError(
                f"Logs cannot be read from a value of type {type(source).__name__}. Give a file, "
                "a folder, or a list of files or of conversations."
            )
        # A generator gives its items only once, and there will be several passes.
        self._items = list(source) if isinstance(source, Iterator) else source
        self._last: LogFile | None = None
        self._listed: dict[str, tuple[Recorded, Listing]] = {}
        for item in self._items if isinstance(self._items, list | tuple) else ():
            _path(item)

    def all(self, tally: Tally) -> Iterator[tuple[Place, Logged]]:
        self._listed = {}
        traces: dict[str, list[tuple[int, Any]]] = {}
        for number, item in enumerate(self._items, 1):
            if (path := _path(item)) is not None:
                yield from self._under(path, tally)
                continue
            # LangSmith's and Langfuse's clients give objects.
            record = item.model_dump(mode="json") if hasattr(item, "model_dump") else item
            if (trace := _trace(record)) is not None:
                traces.setdefault(trace, []).append((number, record))
            else:
                yield from _tried(Place(None, number), [record], tally)
        for parts in traces.values():
            yield from _tried(Place(None, parts[0][0]), [record for _, record in parts], tally)

    def one(self, place: Place) -> Logged:
        if place.file is None:
            found = (each for at, each in self.all(Tally()) if at[:2] == place[:2])
        elif place.spans:
            return _logged(self._file(place.file).read(place.spans))
        elif (listed := self._listed.get(place.id)) is not None:
            return listed[0].judged(listed[1])
        else:
            found = (each for each in read_recorded(place.file) or () if each["id"] == place.id)
        if (logged := next(found, None)) is None:
            raise Unreadable("The conversation is no longer there.", "Read the logs again.")
        return logged

    def _file(self, path: Path) -> LogFile:
        if self._last is None or self._last.path != path:
            self._last = LogFile(path)
        return self._last

    def _under(self, path: Path, tally: Tally) -> Iterator[tuple[Place, Logged]]:
        if not path.is_dir():
            yield from _in_file(LogFile(path), tally)
            return
        before = tally.problem_count
        empty = True
        for found in self._in_folder(path, tally, set()):
            empty = False
            yield found
        if empty:
            first = "".join(f" {problem}" for problem in tally.problems[before : before + 1])
            raise InputError(
                f"{path} holds no conversation. Give a folder of {', '.join(SUFFIXES)} files, of "
                f"recorded conversations, or of a run with tools.{first}"
            )

    def _in_folder(
        self, path: Path, tally: Tally, met: set[Path]
    ) -> Iterator[tuple[Place, Logged]]:
        try:
            if not path.is_dir():
                yield from _in_file(LogFile(path), tally)
            elif (namespaces := rows_under(path)) is not None:
                for recorded, rows in namespaces:
                    yield from self._turns(recorded, rows, tally)
            elif (run := read_recorded(path)) is not None:
                yield from ((Place(path, None), each) for each in run)
            elif path.resolve() not in met:
                met.add(path.resolve())
                for child in sorted(path.iterdir()):
                    wanted = child.is_dir() or not set(SUFFIXES).isdisjoint(
                        map(str.lower, child.suffixes)
                    )
                    if wanted and not child.name.startswith((".", "__MACOSX")):
                        yield from self._in_folder(child, tally, met)
        except InputError as error:
            tally.report(Problem(None, None, str(error), ""))
        except OSError as error:
            tally.report(Problem(path, None, f"{error.strerror}.", "Check its permissions."))

    def _turns(
        self, recorded: Recorded, rows: list[Listing], tally: Tally
    ) -> Iterator[tuple[Place, Logged]]:
        for row in rows:
            try:
                conversation = recorded.judged(row)
            except InputError as error:
                tally.skip(None, None, error)
                continue
            # The first of an id is the one that is kept.
            self._listed.setdefault(row["id"], (recorded, row))
            yield Place(recorded.folder, None), conversation


def _path(item: Any) -> Path | None:
    if not isinstance(item, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(item))  # noqa: PTH111 - pathlib's raises for an unknown user.
    if not item or not os.path.exists(path):  # noqa: PTH110 - pathlib's raises for a long name.
        raise InputError(f"There is no log at {one_line(str(item), 200)!r}. Check the path.")
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} cannot be read twice, as a log is. Save it to a file first.")
    return path


def _in_file(file: LogFile, tally: Tally) -> Iterator[tuple[Place, Logged]]:
    # The runs of one trace may lie anywhere in the file, so they are read again at its end.
    traces: dict[str, list[Span]] = {}
    strays: list[tuple[int, InputError]] | None = []
    for span, record in file.values():
        if strays is not None:
            if fault := _no_conversation(record):
                strays.append((span.line, fault))
                if len(strays) < _PATIENCE:
                    continue
                break
            for line, fault in strays:
                tally.skip(file.path, line, fault)
            strays = None
        if (trace := _trace(record)) is not None:
            traces.setdefault(trace, []).append(span)
        else:
            yield from _tried(Place(file.path, span.line, (span,)), [record], tally)
    if strays is not None:
        if not strays:
            raise InputError(f"{file.path} holds no conversation. Export the log again.")
        raise InputError(f"{problem_of(file.path, *strays[0])} No conversation was found in it.")
    for spans in traces.values():
        place = Place(file.path, spans[0].line, tuple(spans))
        # Each step of a trace repeats the messages before it.
        if sum(span.end - span.start for span in spans) > 8 * MAX_CONVERSATION:
            tally.skip(place.file, place.line, too_large(8 * MAX_CONVERSATION))
        else:
            yield from _tried(place, file.read(spans), tally)


def _tried(place: Place, records: list[Any], tally: Tally) -> Iterator[tuple[Place, Logged]]:
    try:
        logged = _logged(records)
    except (InputError, RecursionError) as error:
        tally.skip(place.file, place.line, error)
    else:
        yield place, logged


def _trace(record: Any) -> str | None:
    return trace_of(record) if isinstance(record, dict) and "messages" not in record else None


def _no_conversation(record: Any) -> InputError | None:
    if isinstance(record, InputError):
        return record
    if isinstance(record, list) and record and not isinstance(record[0], str | int | float):
        return None
    if isinstance(record, dict) and (
        "messages" in record or {"id", "events"} <= record.keys() or _trace(record) is not None
    ):
        return None
    return Unreadable(
        "This is not a conversation, a LangSmith run or a Langfuse trace.",
        'Write each conversation as {"messages": [...]}.',
    )


def _logged(records: list[Any]) -> Logged:
    for record in records:
        if fault := _no_conversation(record):
            raise fault
    if isinstance(record, list):
        return Draft(record)
    if (trace := _trace(record)) is not None:
        return from_export(trace, records)
    if "messages" in record:
        return from_plain(record)
    try:
        return _conversations().validate_python(plain(record), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        field = one_line(".".join(map(str, first["loc"])), 60)
        raise Unreadable(f"Its `{field}` is wrong: {first['msg']}.", "Correct it.") from error


@cache
def _conversations() -> TypeAdapter[Conversation]:
    return TypeAdapter(Conversation)
