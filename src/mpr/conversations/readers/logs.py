"""Logs as a stream of conversations, with their verdicts, and with all that was wrong counted."""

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
from mpr.conversations.model import Conversation, FailureTest, calls_in, request_of
from mpr.conversations.readers import files
from mpr.conversations.readers.exports import Score, parts_of
from mpr.conversations.readers.files import Problem, Unreadable, problem_of
from mpr.conversations.readers.forms import Fields, first, label, moment_of, prompt_of, table
from mpr.conversations.readers.messages import Report, events_of
from mpr.conversations.readers.tools import Definitions, Schemas, definitions_in
from mpr.conversations.readers.traces import Step, Trace
from mpr.conversations.readers.verdicts import ScoreTest, passed_of, read_verdicts
from mpr.conversations.redaction import Redactor
from mpr.conversations.store import LogVerdicts
from mpr.conversations.values import plain
from mpr.errors import InputError, StorageError
from mpr.text import one_line

Source = str | os.PathLike[str] | Iterable[Any]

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


class Entry(NamedTuple):
    """Enough of a conversation to list it."""

    id: str
    passed: bool | None
    time: str | None
    request: str
    """The start of the user's first message."""
    tools: tuple[str, ...]
    """The tool of each call, in order."""
    place: Place


def read_logs(
    source: Source,
    *,
    verdicts: str | Path | None = None,
    score: str | None = None,
    schemas: Schemas | None = None,
    redact: Callable[[str], str] | None = None,
    failed: FailureTest | None = None,
    feedback: LogVerdicts | None = None,
    conversations: str | Path | None = None,
) -> "Logs":
    """The conversations in a file, a folder, a list of those, or an iterable of records.

    `score` names the feedback score that says which passed, and `verdicts` is a CSV file that
    overrides it. `schemas` defines the tools. `redact` gets each text and returns what to keep.
    `failed` gets a tool's name and its result, and says whether the call failed. `feedback` holds
    people's verdicts, which override all others. `conversations` is the URL, with its password, of
    a database that the source names without one. Nothing is read until the result is iterated.
    """
    return Logs(
        _items_of(source),
        Path(verdicts).expanduser() if verdicts is not None else None,
        ScoreTest(score) if score is not None else None,
        definitions_in(schemas) if schemas is not None else Definitions(),
        Redactor(redact, cut=False) if redact else None,
        failed,
        feedback,
        conversations,
    )


def summary_of(count: int, calls: int, verdicts: int, problems: int = 0, skipped: int = 0) -> str:
    line = (
        f"Read {_counted(count, 'conversation')}, {_counted(calls, 'call')} and "
        f"{_counted(verdicts, 'verdict')}"
    )
    if problems:
        line += f", with {_counted(problems, 'problem')}"
    return f"{line} ({skipped:,} left out)." if skipped else f"{line}."


@dataclass
class _Logged:
    """A conversation with all that its log says about its verdict."""

    conversation: Conversation
    passed: Any = None
    scores: dict[str, list[Score]] | None = None
    """By name. None for our own records, which have a verdict and no scores."""


@dataclass
class _Tally:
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


class Logs:
    """Each iteration reads the logs anew. The counts and `problems` are those of the latest."""

    def __init__(
        self,
        items: Iterable[Any],
        verdicts: Path | None,
        score: ScoreTest | None,
        definitions: Definitions,
        redactor: Redactor | None,
        failed: FailureTest | None,
        feedback: LogVerdicts | None,
        conversations: str | Path | None,
    ) -> None:
        self._items, self._definitions, self._failed = items, definitions, failed
        self._csv, self._score, self._feedback = verdicts, score, feedback
        self._rows = read_verdicts(verdicts) if verdicts else {}
        self._redactor, self._conversations = redactor, conversations
        self._tally = _Tally()
        self._listed: dict[Place, tuple[_Spool, int]] = {}

    @property
    def count(self) -> int:
        """Conversations that were read."""
        return self._tally.count

    @property
    def calls(self) -> int:
        return self._tally.calls

    @property
    def verdicts(self) -> int:
        return self._tally.verdicts

    @property
    def skipped(self) -> int:
        """Conversations that were broken or repeated, and so left out. Each is a problem."""
        return self._tally.skipped

    @property
    def problems(self) -> list[Problem]:
        """The first hundred."""
        return self._tally.problems

    @property
    def problem_count(self) -> int:
        return self._tally.problem_count

    @property
    def summary(self) -> str:
        """What was read, in one line."""
        return summary_of(self.count, self.calls, self.verdicts, self.problem_count, self.skipped)

    def __iter__(self) -> Iterator[Conversation]:
        return (self._redacted(conversation) for _, conversation in self._pass())

    def placed(self) -> Iterator[tuple[Place, Conversation]]:
        """It keeps each conversation in a temporary file, for `read`."""
        spool = _Spool()
        for place, found in self._pass():
            self._listed[place] = spool, spool.put(found)
            yield place, self._redacted(found)

    def index(self) -> list[Entry]:
        return [
            Entry(
                found["id"],
                found.get("passed"),
                found.get("time"),
                request_of(found)[:200],
                tuple(call["name"] for call in calls_in(found["events"])),
                place,
            )
            for place, found in self.placed()
        ]

    def read(self, place: Place) -> Conversation:
        """A conversation as it was when it was listed, with the latest feedback on it."""
        if place not in self._listed and all(each.place != place for each in self.index()):
            raise InputError("That conversation is not in the logs. List them again.")
        spool, at = self._listed[place]
        return self._redacted(self._with_feedback(spool.get(at)))

    def _pass(self) -> Iterator[tuple[Place, Conversation]]:
        tally = self._tally = _Tally()
        reading = _Reading(self._definitions, self._failed, self._conversations, tally)
        scores: set[str] = set()
        for place, logged in reading.all(self._items):
            found = self._with_feedback(self._judged(logged, reading.reporter(place)))
            tally.count += 1
            tally.calls += len(calls_in(found["events"]))
            tally.verdicts += "passed" in found
            if self._score and self._score.name not in scores:
                scores.update(logged.scores or ())
            yield place, found
        if self._score and self._score.name not in scores:
            names = one_line(", ".join(sorted(scores)), 200)
            fix = f"Name one of these: {names}." if scores else "Export the logs with their scores."
            what = f"No conversation has the score {self._score.name!r}."
            tally.report(Problem(None, None, what, fix))
        for id_, row in self._rows.items():
            if id_ not in reading.ids and row.passed is not None:
                what = f"No conversation that was read has the id {one_line(id_, 60)!r}."
                fix = "Copy it from the log, into a column that is formatted as text."
                tally.report(Problem(self._csv, row.line, what, fix))

    def _judged(self, logged: _Logged, report: Report) -> Conversation:
        found, passed = logged.conversation, None
        row = self._rows.get(found["id"])
        overridden = row is not None and row.passed is not None and row.by != "model"
        try:
            if self._score is None or logged.scores is None:
                passed = passed_of(logged.passed)
            else:
                scores = logged.scores.get(self._score.name, [])
                passed = self._score.passed([score.value for score in scores])
                comments = dict.fromkeys(score.comment for score in scores if score.comment)
                _set(found, comment="\n".join(comments))
        except Unreadable as error:
            if not overridden:
                report(error.what, error.fix)
        # A model's verdict only fills a gap.
        if row is not None and row.passed is not None and (overridden or passed is None):
            passed = row.passed
            found.pop("blamed", None)
            _set(found, judged_by=row.by, comment=row.comment, blamed=row.blamed)
        found.pop("passed", None)
        return found if passed is None else found | {"passed": passed}

    def _with_feedback(self, found: Conversation) -> Conversation:
        given = self._feedback and self._feedback.on(found["id"], request_of(found))
        if given:
            found.pop("comment", None)
            found.pop("blamed", None)
            found["passed"] = given.passed
            _set(found, judged_by="person", comment=given.comment)
        return found

    def _redacted(self, conversation: Conversation) -> Conversation:
        """Outside the pass: a hook that fails must stop the reading, not skip a conversation."""
        return self._redactor.conversation(conversation) if self._redactor else conversation


class _Spool:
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


class _Reading:
    """One pass, from files, folders and Python objects to the conversations in them."""

    def __init__(
        self,
        definitions: Definitions,
        failed: FailureTest | None,
        conversations: str | Path | None,
        tally: _Tally,
    ) -> None:
        self._conversations = conversations
        self._definitions, self._failed, self._tally = definitions, failed, tally
        self.ids: dict[str, int] = {}
        self._traces: dict[str, _Pending] = {}
        self._scores: dict[str, list[Score]] = {}
        self._spool = _Spool()
        self._records = 0

    def reporter(self, place: Place) -> Report:
        """A fault that recurs in one conversation is one problem."""
        return cache(lambda what, fix: self._tally.report(Problem(*place[:2], what, fix)))

    def all(self, items: Iterable[Any]) -> Iterator[tuple[Place, _Logged]]:
        for number, item in enumerate(items, 1):
            if not isinstance(item, str | os.PathLike):
                yield from self._record(Place(None, number), item)
            elif (path := _path(item)) is None:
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
            what = f"{_counted(unused, 'score')} named no trace that was read."
            fix = "Export the traces too, and each score with its subject."
            self._tally.report(Problem(None, None, what, fix))

    def _top_folder(self, path: Path) -> Iterator[tuple[Place, _Logged]]:
        records, problems = self._records, len(self._tally.problems)
        yield from self._folder(path, set())
        if self._records == records:
            cause = "".join(f" {each}" for each in self._tally.problems[problems : problems + 1])
            raise InputError(
                f"{path} holds no conversation. Give a folder of {', '.join(files.SUFFIXES)} "
                f"files, of recorded conversations, or of a run with tools.{cause}"
            )

    def _folder(self, path: Path, met: set[Path]) -> Iterator[tuple[Place, _Logged]]:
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
    ) -> Iterator[tuple[Place, _Logged]]:
        for each in conversations:
            self._records += 1
            logged = _Logged(each, each.get("passed"))
            yield from self._tried(Place(folder, None), lambda report, same: same, logged)

    def _file(self, path: Path) -> Iterator[tuple[Place, _Logged]]:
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

    def _record(self, place: Place, given: Any) -> Iterator[tuple[Place, _Logged]]:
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
        self, place: Place, read: Callable[..., _Logged], *given: Any
    ) -> Iterator[tuple[Place, _Logged]]:
        try:
            logged = read(self.reporter(place), *given)
            if (id_ := logged.conversation["id"]) in self.ids:
                raise Unreadable(
                    f"An earlier conversation has the id {one_line(id_, 60)!r}.",
                    "Give each its own `id`. Runs of one task share a `task`.",
                )
        except (InputError, RecursionError) as error:
            self._tally.skip(place, error)
        else:
            self.ids[id_] = 1
            yield place._replace(id=id_), logged

    def _plain(self, report: Report, given: Fields) -> _Logged:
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
        _set(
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
        return _Logged(found, record.get("passed"), scores)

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

    def _trace(self, report: Report, id_: str, pending: _Pending, used: set[str]) -> _Logged:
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
        _set(
            found,
            tools=trace.definitions.tools,
            task=task,
            actor=trace.actor,
            time=start and start.isoformat(),
            judged_from=trace.judged_from,
        )
        return _Logged(found, None, scores)


def _items_of(source: Any) -> Iterable[Any]:
    if isinstance(source, str | os.PathLike | Mapping) or hasattr(source, "model_dump"):
        source = [source]
    if isinstance(source, bytes) or not isinstance(source, Iterable):
        raise InputError(
            f"Logs cannot be read from a value of type {type(source).__name__}. Give a file, "
            "a folder, or a list of files or of conversations."
        )
    # A generator gives its items only once, and there will be several passes.
    items = list(source) if isinstance(source, Iterator) else source
    for item in items if isinstance(items, list | tuple) else ():
        if isinstance(item, str | os.PathLike):
            _path(item)
    return items


def _path(item: str | os.PathLike[str]) -> Path | None:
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


def _own(report: Report, record: Any) -> _Logged:
    """A `Conversation`, written as JSON."""
    if fault := _no_record(record):
        raise fault
    try:
        found = _conversations().validate_python(plain(record), strict=True)
    except ValidationError as error:
        cause = error.errors()[0]
        name = one_line(".".join(map(str, cause["loc"])), 60)
        raise Unreadable(f"Its `{name}` is wrong: {cause['msg']}.", "Correct it.") from error
    return _Logged(found, found.get("passed"))


@cache
def _conversations() -> TypeAdapter[Conversation]:
    return TypeAdapter(Conversation)


def _set(conversation: Any, **given: Any) -> None:
    conversation.update({name: value for name, value in given.items() if value})


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
