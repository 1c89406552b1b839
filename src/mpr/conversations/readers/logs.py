"""Logs as a stream of conversations, with their verdicts, and with all that was wrong counted."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mpr.conversations.model import Conversation, FailureTest, calls_in, request_of
from mpr.conversations.readers.files import Problem, Unreadable
from mpr.conversations.readers.messages import Report
from mpr.conversations.readers.records import (
    Logged,
    Place,
    Reading,
    Spool,
    Tally,
    counted,
    path_of,
    set_given,
)
from mpr.conversations.readers.tools import Definitions, Schemas, definitions_in
from mpr.conversations.readers.verdicts import ScoreTest, passed_of, read_verdicts
from mpr.conversations.redaction import Redactor
from mpr.conversations.store import LogVerdicts
from mpr.errors import InputError
from mpr.text import one_line

Source = str | os.PathLike[str] | Iterable[Any]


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
        f"Read {counted(count, 'conversation')}, {counted(calls, 'call')} and "
        f"{counted(verdicts, 'verdict')}"
    )
    if problems:
        line += f", with {counted(problems, 'problem')}"
    return f"{line} ({skipped:,} left out)." if skipped else f"{line}."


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
        self._tally = Tally()
        self._listed: dict[Place, tuple[Spool, int]] = {}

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
        spool = Spool()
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
        tally = self._tally = Tally()
        reading = Reading(self._definitions, self._failed, self._conversations, tally)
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
            if id_ not in reading.ids:
                what = f"No conversation that was read has the id {one_line(id_, 60)!r}."
                fix = "Copy it from the log, into a column that is formatted as text."
                tally.report(Problem(self._csv, row.line, what, fix))

    def _judged(self, logged: Logged, report: Report) -> Conversation:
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
                set_given(found, comment="\n".join(comments))
        except Unreadable as error:
            if not overridden:
                report(error.what, error.fix)
        # A model's verdict only fills a gap.
        if row is not None and row.passed is not None and (overridden or passed is None):
            passed = row.passed
            found.pop("blamed", None)
            set_given(found, judged_by=row.by, comment=row.comment, blamed=row.blamed)
        found.pop("passed", None)
        return found if passed is None else found | {"passed": passed}

    def _with_feedback(self, found: Conversation) -> Conversation:
        given = self._feedback and self._feedback.on(found["id"], request_of(found))
        if given:
            found.pop("comment", None)
            found.pop("blamed", None)
            found["passed"] = given.passed
            set_given(found, judged_by="person", comment=given.comment)
        return found

    def _redacted(self, conversation: Conversation) -> Conversation:
        """Outside the pass: a hook that fails must stop the reading, not skip a conversation."""
        return self._redactor.conversation(conversation) if self._redactor else conversation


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
            path_of(item)
    return items
