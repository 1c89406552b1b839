"""One pass over files, folders and Python objects, which finds the conversations in them."""

import hashlib
import json
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from mpr import sql
from mpr.conversations.episodes import read_recorded
from mpr.conversations.model import Conversation, FailureTest
from mpr.conversations.readers import files
from mpr.conversations.readers.exports import Score, parts_of
from mpr.conversations.readers.files import Problem, Unreadable, problem_of
from mpr.conversations.readers.forms import Fields, first, label, moment_of, prompt_of, table
from mpr.conversations.readers.messages import Report, events_of
from mpr.conversations.readers.steps import Step
from mpr.conversations.readers.tools import Definitions
from mpr.conversations.readers.traces import Trace
from mpr.conversations.values import plain
from mpr.errors import InputError, StorageError
from mpr.text import one_line

MAX_PROBLEMS = 100
_PATIENCE = 1_000
"""A file in which this many records come before the first conversation is not a log."""
_PAGES = ("data", "items", "runs", "traces", "spans", "conversations")
"""Where a page of an API has its records."""
_MESSAGES = ("messages", "contents")


class Place(NamedTuple):
    """Where a conversation begins."""

    file: Path | None
    line: int | None
    id: str = ""


@dataclass
class Logged:
    """A conversation with all that its log says about its verdict."""

    conversation: Conversation
    passed: Any = None
    scores: dict[str, list[Score]] | None = None
    """By name. None for our own records, which have a verdict and no scores."""


@dataclass
class Tally:
    count: int = 0
    calls: int = 0
    verdicts: int = 0
    skipped: int = 0
    problem_count: int = 0
    problems: list[Problem] = field(default_factory=list)

    def report(self, problem: Problem) -> None:
        self.problem_count += 1
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(problem)

    def skip(self, place: Place, error: Exception) -> None:
        self.skipped += 1
        self.report(problem_of(place.file, place.line, error))


class Spool:
    """Values in a temporary file that has no name, so that a large log need not fit in memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.size = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this does.
        weakref.finalize(self, file.close)
        return file

    def put(self, value: Any) -> int:
        try:
            with self._lock:
                at = self._file.seek(self.size)
                self.size += self._file.write(pickle.dumps(value))
                self._file.flush()
        except OSError as error:
            raise StorageError(
                f"Cannot write a temporary file: {error.strerror}. Free some space, or set TMPDIR."
            ) from error
        return at

    def get(self, at: int) -> Any:
        with self._lock:
            self._file.seek(at)
            return pickle.load(self._file)


@dataclass
class _Pending:
    """A trace whose steps may lie anywhere in the logs, so it is read at their end."""

    place: Place
    steps: list[Step | int] = field(default_factory=list)
    """Those that came from a file are in the spool."""
    size: int = 0


class Reading:
    def __init__(
        self,
        definitions: Definitions,
        failed: FailureTest | None,
        conversations: str | Path | None,
        tally: Tally,
    ) -> None:
        self._conversations = conversations
        self._definitions, self._failed, self._tally = definitions, failed, tally
        self.ids: dict[str, int] = {}
        self._traces: dict[str, _Pending] = {}
        self._scores: dict[str, list[Score]] = {}
        self._spool = Spool()
        self._records = 0

    def reporter(self, place: Place) -> Report:
        """A fault that recurs in one conversation is one problem."""
        return cache(lambda what, fix: self._tally.report(Problem(*place[:2], what, fix)))

    def all(self, items: Iterable[Any]) -> Iterator[tuple[Place, Logged]]:
        for number, item in enumerate(items, 1):
            if not isinstance(item, str | os.PathLike):
                yield from self._record(Place(None, number), item)
            elif (path := path_of(item)) is None:
                yield from self._own_records(
                    None, read_recorded(str(item), self._conversations) or ()
                )
            elif path.is_dir():
                yield from self._top_folder(path)
            else:
                yield from self._file(path)
        used: set[str] = set()
        for id_, pending in self._traces.items():
            yield from self._tried(pending.place, self._trace, id_, pending, used)
        if unused := sum(len(self._scores[target]) for target in self._scores.keys() - used):
            what = f"{counted(unused, 'score')} named no trace that was read."
            fix = "Export the traces too, and each score with its subject."
            self._tally.report(Problem(None, None, what, fix))

    def _top_folder(self, path: Path) -> Iterator[tuple[Place, Logged]]:
        records, problems = self._records, len(self._tally.problems)
        yield from self._folder(path, set())
        if self._records == records:
            cause = "".join(f" {each}" for each in self._tally.problems[problems : problems + 1])
            raise InputError(
                f"{path} holds no conversation. Give a folder of {', '.join(files.SUFFIXES)} "
                f"files, of recorded conversations, or of a run with tools.{cause}"
            )

    def _folder(self, path: Path, met: set[Path]) -> Iterator[tuple[Place, Logged]]:
        try:
            if not path.is_dir():
                yield from self._file(path)
            elif (recorded := read_recorded(path)) is not None:
                yield from self._own_records(path, recorded)
            elif path.resolve() not in met:
                met.add(path.resolve())
                for child in sorted(path.iterdir()):
                    wanted = child.is_dir() or (child.is_file() and files.is_log_name(child))
                    if wanted and not child.name.startswith((".", "__MACOSX")):
                        yield from self._folder(child, met)
        except InputError as error:
            self._tally.report(Problem(None, None, str(error), ""))
        except OSError as error:
            self._tally.report(Problem(path, None, f"{error.strerror}.", "Check its permissions."))

    def _own_records(
        self, folder: Path | None, conversations: Iterable[Conversation]
    ) -> Iterator[tuple[Place, Logged]]:
        for each in conversations:
            self._records += 1
            logged = Logged(each, each.get("passed"))
            yield from self._tried(Place(folder, None), lambda report, same: same, logged)

    def _file(self, path: Path) -> Iterator[tuple[Place, Logged]]:
        """What comes before the first record is held back: the file may be no log at all."""
        strays: list[tuple[Place, Exception]] | None = []
        for line, value in files.values_in(path):
            place = Place(path, line)
            if strays is not None:
                if fault := _no_record(value):
                    strays.append((place, fault))
                    if len(strays) < _PATIENCE:
                        continue
                    break
                for stray in strays:
                    self._tally.skip(*stray)
                strays = None
            yield from self._record(place, value)
        if strays:
            cause = problem_of(path, strays[0][0].line, strays[0][1])
            raise InputError(f"{cause} No conversation was found in it.")
        if strays is not None:
            raise InputError(f"{path} holds no conversation. Export the log again.")

    def _record(self, place: Place, given: Any) -> Iterator[tuple[Place, Logged]]:
        # LangSmith's and Langfuse's clients give objects.
        record = given.model_dump(mode="json") if hasattr(given, "model_dump") else given
        self._records += 1
        if (page := _page(record)) is not None:
            for each in page:
                yield from self._record(place, each)
        elif isinstance(record, list):
            yield from self._tried(place, self._plain, {"messages": record})
        elif _is_plain(record):
            yield from self._tried(place, self._plain, record)
        elif isinstance(record, Mapping) and (parts := parts_of(record)) is not None:
            for part in parts:
                if isinstance(part, Score):
                    self._scores.setdefault(part.target, []).append(part)
                else:
                    self._keep(place, *part)
        else:
            yield from self._tried(place, _own, record)

    def _keep(self, place: Place, trace: str, step: Step) -> None:
        pending = self._traces.setdefault(trace, _Pending(place))
        if place.file is None:
            pending.steps.append(step)
        elif pending.size <= files.MAX_RECORD:
            pending.steps.append(at := self._spool.put(step))
            pending.size += self._spool.size - at

    def _tried(
        self, place: Place, read: Callable[..., Logged], *given: Any
    ) -> Iterator[tuple[Place, Logged]]:
        try:
            logged = read(self.reporter(place), *given)
            if (id_ := logged.conversation["id"]) in self.ids:
                raise Unreadable(
                    f"An earlier conversation has the id {one_line(id_, 60)!r}.",
                    "Give each its own `id`. Tries at one task share a `task`.",
                )
        except (InputError, RecursionError) as error:
            self._tally.skip(place, error)
        else:
            self.ids[id_] = 1
            yield place._replace(id=id_), logged

    def _plain(self, report: Report, given: Fields) -> Logged:
        record = {str(name).lower(): value for name, value in given.items()} | dict(given)
        system, messages, tools = prompt_of(record)
        if not messages:
            raise Unreadable("Its `messages` is empty or not a list.", "List the messages there.")
        if system:
            messages = [{"role": "system", "content": system}, *messages]
        known = Definitions(self._definitions)
        known.add(tools, report)
        if not (events := events_of(messages, self._failed, known.parameters, report)):
            raise Unreadable("Its messages hold no text and no call.", "Give each a `content`.")
        found = Conversation(id=label(record.get("id")) or self._new_id(messages), events=events)
        moment = moment_of(record.get("time"))
        if moment is None and (time := label(record.get("time"))):
            report(
                f"The time {one_line(time, 40)!r} is not understood, and is left out.",
                "Write it in ISO 8601, as 2024-05-15T15:00:00-05:00.",
            )
        set_given(
            found,
            tools=known.tools,
            task=label(record.get("task")),
            actor=label(first(record, "model", "modelId")),
            time=moment and moment.isoformat(),
            comment=label(record.get("comment")),
        )
        values = {**given, **table(record, "scores")}
        scores = {
            str(name): [Score("", "", str(name), value, "")]
            for name, value in values.items()
            if name not in _MESSAGES
        }
        return Logged(found, record.get("passed"), scores)

    def _new_id(self, messages: list[Any]) -> str:
        """From the messages alone, so that it outlives sorting the log and adding verdicts."""
        try:
            text = json.dumps(messages, default=str, sort_keys=True)
        except (ValueError, TypeError) as error:
            raise Unreadable("Its messages are not JSON.", "Give it an `id`.") from error
        made = f"c-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        if made not in self.ids:
            return made
        self.ids[made] += 1
        return f"{made}-{self.ids[made]}"

    def _trace(self, report: Report, id_: str, pending: _Pending, used: set[str]) -> Logged:
        if pending.size > files.MAX_RECORD:
            raise files.too_large()
        # A step may be recorded twice, or at its start and again at its end.
        merged: dict[str, Step] = {}
        for number, each in enumerate(pending.steps):
            step = self._spool.get(each) if isinstance(each, int) else each
            step.id = step.id or f"step-{number}"
            merged[step.id] = merged[step.id].filled(step) if step.id in merged else step
        steps = sorted(merged.values(), key=lambda step: (step.id != id_, step.began))
        task = next((step.task for step in steps if step.task), "")
        scores: dict[str, list[Score]] = {}
        # The scores of the whole trace outrank those of a step or a session.
        for targets in ({id_}, merged.keys() - {id_}, {task} - {""}):
            used.update(targets)
            given = [score for target in sorted(targets) for score in self._scores.get(target, ())]
            for name in {score.name for score in given} - scores.keys():
                scores[name] = list({s[:2]: s for s in given if s.name == name}.values())
        trace = Trace(steps, Definitions(self._definitions), self._failed, report)
        found = Conversation(id=id_, events=trace.events)
        start = next((step.start for step in steps if step.start), None)
        set_given(
            found,
            tools=trace.definitions.tools,
            task=task,
            actor=trace.actor,
            time=start and start.isoformat(),
            judged_from=trace.judged_from,
        )
        return Logged(found, None, scores)


def path_of(item: str | os.PathLike[str]) -> Path | None:
    """None for what names recorded turns and is no file: a database's URL, or a turn's address."""
    if sql.is_url(os.fspath(item)):
        return None
    path = Path(os.path.expanduser(item))  # noqa: PTH111 - pathlib's raises for an unknown user.
    if not item or not os.path.exists(path):  # noqa: PTH110 - pathlib's raises for a long name.
        with suppress(OSError, RuntimeError):
            if item and read_recorded(path) is not None:
                return None
        raise InputError(f"There is no log at {one_line(str(item), 200)!r}. Check the path.")
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} cannot be read twice, as a log is. Save it to a file first.")
    return path


def _page(record: Any) -> list[Any] | None:
    if not isinstance(record, Mapping) or _is_plain(record):
        return None
    return next((record[key] for key in _PAGES if isinstance(record.get(key), list)), None)


def _is_plain(record: Any) -> bool:
    if not isinstance(record, Mapping):
        return False
    is_request = "model" in record and "input" in record and "type" not in record
    return is_request or any(key in record for key in _MESSAGES)


def _no_record(value: Any) -> InputError | None:
    if isinstance(value, InputError):
        return value
    if isinstance(value, list) and value and not isinstance(value[0], str | int | float):
        return None
    if isinstance(value, Mapping) and (
        _is_plain(value)
        or _page(value) is not None
        or {"id", "events"} <= value.keys()
        or parts_of(value) is not None
    ):
        return None
    return Unreadable(
        "This is not a conversation, a span, a LangSmith run or a Langfuse trace.",
        'Write each conversation as {"messages": [...]}.',
    )


def _own(report: Report, record: Any) -> Logged:
    """A `Conversation`, written as JSON."""
    if fault := _no_record(record):
        raise fault
    try:
        found = _conversations().validate_python(plain(record), strict=True)
    except ValidationError as error:
        cause = error.errors()[0]
        name = one_line(".".join(map(str, cause["loc"])), 60)
        raise Unreadable(f"Its `{name}` is wrong: {cause['msg']}.", "Correct it.") from error
    return Logged(found, found.get("passed"))


@cache
def _conversations() -> TypeAdapter[Conversation]:
    return TypeAdapter(Conversation)


def set_given(conversation: Any, **given: Any) -> None:
    conversation.update({name: value for name, value in given.items() if value})


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
