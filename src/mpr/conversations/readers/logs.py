"""Logs as a stream of conversations, with their verdicts, and with all that was wrong counted."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mpr.conversations.feedback import Feedback
from mpr.conversations.model import (
    Conversation,
    FailureTest,
    calls_in,
    request_of,
    searched,
)
from mpr.conversations.readers.drafts import Draft, label
from mpr.conversations.readers.judging import Row, Score, passed_of, read_verdicts
from mpr.conversations.readers.messages import Report
from mpr.conversations.readers.old_forms import outline_of, texts_of
from mpr.conversations.readers.problems import Problem, Tally, Unreadable, problem_of
from mpr.conversations.readers.sources import Logged, Place, Sources
from mpr.conversations.redaction import Redactor
from mpr.errors import InputError
from mpr.text import one_line

Source = str | os.PathLike[str] | Iterable[Any]
T = TypeVar("T")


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
    text: str = ""
    """What a search reads, if that was asked for."""


def read_logs(
    source: Source,
    *,
    verdicts: str | Path | None = None,
    score: str | None = None,
    redact: Callable[[str], str] | None = None,
    failed: FailureTest | None = None,
    feedback: Feedback | None = None,
) -> "Logs":
    """The conversations in a file, a folder, a list of those, or an iterable of dicts.

    `score` names the feedback score that says which passed, and `verdicts` is a CSV file that
    overrides it. `redact` gets each text and returns what to keep. `failed` gets a tool's name and
    its result, and says whether the call failed. `feedback` holds people's verdicts, which
    override all others. Nothing is read until the result is iterated.
    """
    return Logs(
        Sources(source),
        Path(verdicts).expanduser() if verdicts is not None else None,
        Score(score) if score is not None else None,
        Redactor(redact, cut=False) if redact else None,
        failed,
        feedback,
    )


class Logs:
    """Each iteration reads the logs anew. The counts and `problems` are those of the latest."""

    def __init__(
        self,
        sources: Sources,
        verdicts: Path | None,
        score: Score | None,
        redactor: Redactor | None,
        failed: FailureTest | None,
        feedback: Feedback | None,
    ) -> None:
        self._sources, self._score, self._redactor, self._failed = sources, score, redactor, failed
        self._csv, self._feedback = verdicts, feedback
        self._rows: dict[str, Row] = read_verdicts(verdicts) if verdicts else {}
        self._tally = Tally()

    @property
    def count(self) -> int:
        """Conversations that were read."""
        return self._tally.count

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

    def __iter__(self) -> Iterator[Conversation]:
        return (conversation for _, conversation in self.placed())

    def placed(self) -> Iterator[tuple[Place, Conversation]]:
        return ((place, self._redacted(each)) for place, each in self._pass(self._conversation))

    def index(self) -> list[Entry]:
        """Quicker than iterating, since it reads no argument and no result."""
        return list(self.entries())

    def entries(self, text: bool = False) -> Iterator[Entry]:
        hide = self._redactor.text if self._redactor else str
        for _, entry in self._pass(partial(self._entry, text)):
            yield entry._replace(request=hide(entry.request)[:200], text=hide(entry.text))

    def read(self, place: Place) -> Conversation:
        try:
            logged = self._sources.one(place)
            if _own_id(logged) not in ("", place.id):
                raise Unreadable("The log has changed since it was listed.", "Read it again.")
            found = self._conversation(place, logged, lambda what, fix: None)
        except (InputError, RecursionError) as error:
            raise InputError(str(problem_of(place.file, place.line, error))) from error
        return self._redacted(found)

    def _pass(self, build: Callable[[Place, Logged, Report], T]) -> Iterator[tuple[Place, T]]:
        tally = self._tally = Tally()
        met: dict[str, int] = {}
        scores: set[str] = set()

        def report(what: str, fix: str) -> None:
            tally.report(Problem(place.file, place.line, what, fix))

        for place, logged in self._sources.all(tally):
            try:
                place = place._replace(id=_new_id(logged, met))
                found = build(place, logged, report)
            except (InputError, RecursionError) as error:
                tally.skip(place.file, place.line, error)
                continue
            met.setdefault(place.id, 1)
            tally.count += 1
            if self._score and isinstance(logged, Draft) and self._score.name not in scores:
                scores.update(map(str, logged.scores))
            yield place, found
        self._report_unused(tally, met, scores)

    def _report_unused(self, tally: Tally, met: dict[str, int], scores: set[str]) -> None:
        if self._score and self._score.name not in scores:
            names = one_line(", ".join(sorted(scores)), 200)
            fix = f"Name one of these: {names}." if scores else "Export the logs with their scores."
            what = f"No conversation has the score {self._score.name!r}."
            tally.report(Problem(None, None, what, fix))
        for id_, row in self._rows.items():
            if id_ not in met:
                what = f"No conversation that was read has the id {one_line(id_, 60)!r}."
                fix = "Copy it from the log, into a column that is formatted as text."
                tally.report(Problem(self._csv, row.line, what, fix))

    def _conversation(self, place: Place, logged: Logged, report: Report) -> Conversation:
        if isinstance(logged, Draft):
            found = logged.conversation(place.id, self._failed, report)
            for flaw in logged.flaws:
                report(*flaw)
        else:
            found = logged | {"id": place.id}
        passed, comment = self._verdict(place.id, logged, report)
        if self._feedback and (given := self._feedback.on(place.id, request_of(found))):
            passed, comment = given.passed, given.comment
        if passed is not None:
            found["passed"] = passed
        found.pop("comment", None)
        if comment:
            found["comment"] = comment
        return found

    def _entry(self, text: bool, place: Place, logged: Logged, report: Report) -> Entry:
        if isinstance(logged, Draft):
            (request, tools), time = outline_of(logged.messages), logged.when(report)
            texts = texts_of(logged.messages)
        else:
            request, time = request_of(logged), logged.get("time")
            tools = [call["name"] for call in calls_in(logged["events"])]
            texts = map(searched, logged["events"])
        passed, comment = self._verdict(place.id, logged, report)
        if self._feedback and (given := self._feedback.on(place.id, request)):
            passed, comment = given.passed, given.comment
        whole = "\n".join([comment, *texts]) if text else ""
        return Entry(place.id, passed, time, request, tuple(tools), place, whole)

    def _verdict(self, id_: str, logged: Logged, report: Report) -> tuple[bool | None, str]:
        if isinstance(logged, Draft):
            own, comment = logged.passed, label(logged.comment)
        else:
            own, comment = logged.get("passed"), logged.get("comment", "")
        if row := self._rows.get(id_):
            return row.passed, row.comment or comment
        try:
            if self._score is None or not isinstance(logged, Draft):
                return passed_of(own), comment
            comments = filter(None, map(label, logged.comments.get(self._score.name, ())))
            passed = self._score.passed(logged.scores.get(self._score.name))
            return passed, "\n".join(comments) or comment
        except Unreadable as error:
            report(error.what, error.fix)
            return None, comment

    def _redacted(self, conversation: Conversation) -> Conversation:
        """Outside the pass: a hook that fails must stop the reading, not skip a conversation."""
        return self._redactor.conversation(conversation) if self._redactor else conversation


def _own_id(logged: Logged) -> str:
    return label(logged.id if isinstance(logged, Draft) else logged["id"])


def _new_id(logged: Logged, met: dict[str, int]) -> str:
    if own := _own_id(logged):
        if own in met:
            raise Unreadable(
                f"An earlier conversation has the id {one_line(own, 60)!r}, so this is left out.",
                "Give each its own `id`. Runs of one task share a `task`.",
            )
        return own
    # From the messages alone, so that it outlives sorting the log and adding verdicts to it.
    content = logged.messages if isinstance(logged, Draft) else logged["events"]
    try:
        text = json.dumps(content, default=str, sort_keys=True)
    except (ValueError, TypeError, RecursionError) as error:
        raise Unreadable("Its messages are not JSON.", "Give it an `id`.") from error
    made = f"c-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    if made not in met:
        return made
    met[made] += 1
    return f"{made}-{met[made]}"
