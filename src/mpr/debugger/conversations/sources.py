"""Logs and recorded turns behind one face: rows to list, texts to search, and threads to read."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from mpr.conversations.feedback import Feedback
from mpr.conversations.model import Conversation, request_of, searched
from mpr.conversations.readers import read_logs
from mpr.conversations.recorded import Listing, Recorded, read_turn
from mpr.errors import InputError
from mpr.records import Decision, Episode
from mpr.rule import key_of
from mpr.runs.folder import Run, read_header

Judged = Literal["passed", "failed", "unjudged"]


class Row(NamedTuple):
    """One conversation of a log, or one thread of recorded turns."""

    id: str
    verdict: Judged
    time: str | None
    request: str
    tools: Sequence[str]
    rules: Collection[str]
    """Those that were in its prompt, held one of its calls, or would have, when it was recorded."""
    turns: Sequence[str]
    """Their ids, oldest first."""
    days: Collection[str]
    place: Any
    namespace: str | None = None
    """The key of a recorded thread's."""


class Turn(NamedTuple):
    """The part of a thread that one verdict is about. A log's conversation is a single one."""

    id: str
    start: int
    """Where it begins among the thread's events."""
    facts: Mapping[str, Any]
    """Whichever are known of time, actor, task, passed, comment, whole, by and at."""
    episode: Episode | None = None
    decisions: Sequence[Decision] = ()


class Thread(NamedTuple):
    conversation: Conversation
    turns: list[Turn]


class Source(Protocol):
    def rows(self, texts: dict[Any, bytes] | None = None) -> Iterator[Row]:
        """Into `texts`, by each row's place, goes what a search reads."""

    def thread(self, row: Row) -> Thread: ...

    def history(self, namespace: str) -> Iterator[Conversation]:
        """What rules are tested on."""

    def problems(self) -> list[str]: ...


class LogSource:
    def __init__(self, path: Path, feedback: Feedback | None) -> None:
        self.path, self.feedback = path, feedback
        self._logs = read_logs(path, feedback=feedback)

    def rows(self, texts: dict[Any, bytes] | None = None) -> Iterator[Row]:
        logs = read_logs(self.path, feedback=self.feedback)
        for id_, passed, time, request, tools, place, text in logs.entries(texts is not None):
            if texts is not None:
                texts[place] = searchable(text)
            days = (time[:10],) if time else ()
            yield Row(id_, judged(passed), time, request, tools, (), (id_,), days, place)
        self._logs = logs

    def thread(self, row: Row) -> Thread:
        conversation = self._logs.read(row.place)
        given = self.feedback and self.feedback.on(row.id, request_of(conversation))
        facts = {**conversation, **(given._asdict() if given else {})}
        return Thread(conversation, [Turn(row.id, 0, facts)])

    def history(self, namespace: str) -> Iterator[Conversation]:
        return iter(read_logs(self.path, feedback=self.feedback))

    def problems(self) -> list[str]:
        more = self._logs.problem_count - len(self._logs.problems)
        return [*map(str, self._logs.problems), *[f"And {more:,} more."] * bool(more)]


class RecordedSource:
    def __init__(self, folders: Sequence[Path], day: str | None = None) -> None:
        """`folders` are namespaces'. With a `day`, only the threads that have a turn on it."""
        self.folders, self._day = folders, day
        self._damaged: dict[str, str] = {}
        self.reread()

    def reread(self) -> None:
        self._recorded = {folder: Recorded(folder) for folder in self.folders}

    def rows(self, texts: dict[Any, bytes] | None = None) -> Iterator[Row]:
        rows = [row for recorded in self._recorded.values() for row in _threads(recorded)]
        for row in sorted(rows, key=lambda row: row.time or "", reverse=True):
            if self._day is None or self._day in row.days:
                if texts is not None:
                    texts[row.place] = b"\n".join(map(searchable, self._texts(row)))
                yield row

    def thread(self, row: Row) -> Thread:
        recorded, turns, start = self._recorded[row.place[0]], [], 0
        conversation = recorded.conversation(row.id)
        for id_ in row.turns:
            if (path := recorded.path(id_)) is not None:
                run = Run(path)
                decisions = run.commits.get(id_, {}).get("decisions", ())
                turns.append(Turn(id_, start, recorded.listings[id_], run.episode(id_), decisions))
                start += len(read_turn(path)["events"])
        return Thread(conversation, turns)

    def history(self, namespace: str) -> Iterator[Conversation]:
        for folder, recorded in self._recorded.items():
            if folder.name == key_of(namespace):
                rows = [r for r in recorded.standing() if self._day in (None, r["time"][:10])]
                yield from recorded.conversations(rows)

    def problems(self) -> list[str]:
        return list(self._damaged.values())

    def namespace_of(self, folder: Path) -> str | None:
        """A folder is named by a digest, and each of its turns holds the name."""
        for path in folder.glob("*/*/"):
            with suppress(InputError):
                if key_of(name := read_header(path)["identity"].get("label", "")) == folder.name:
                    return str(name)
        return None

    def _texts(self, row: Row) -> Iterator[str]:
        recorded = self._recorded[row.place[0]]
        for id_ in row.turns:
            listing = recorded.listings[id_]
            usual = recorded.folder.joinpath(listing["time"][:10], id_)
            yield listing.get("comment", "")
            try:
                path = usual if usual.is_dir() else recorded.path(id_)
                yield from map(searched, read_turn(path)["events"] if path else ())
            except InputError as error:
                self._damaged[id_] = str(error)


def judged(passed: bool | None) -> Judged:
    return "unjudged" if passed is None else "passed" if passed else "failed"


def searchable(text: str) -> bytes:
    """Bytes take a quarter of the room of a text with an emoji in it. Only ASCII is lowered."""
    return text.encode(errors="replace").lower()


def _threads(recorded: Recorded) -> Iterator[Row]:
    listings = recorded.listings
    continued = {each["previous"] for each in listings.values()}
    for id_ in listings.keys() - continued:
        chain = {id_: (last := listings[id_])}
        earliest = last
        while (previous := earliest["previous"]) in listings and previous not in chain:
            earliest = chain[str(previous)] = listings[str(previous)]
        turns = list(reversed(chain.values()))
        yield Row(
            id_,
            _verdict(turns),
            last["time"],
            earliest["request"],
            [name for each in turns for name in each["tools"]],
            {rule for each in turns for rule in each["rules"]},
            list(reversed(chain)),
            {each["time"][:10] for each in turns},
            (recorded.folder, id_),
            recorded.folder.name,
        )


def _verdict(turns: Sequence[Listing]) -> Judged:
    """A thread failed if a turn did, and passed if all did. A verdict on the whole thread replaces
    those on the turns before it."""
    first = max((n for n, each in enumerate(turns) if each.get("whole")), default=0)
    verdicts = {each.get("passed") for each in turns[first:]}
    return "failed" if False in verdicts else "unjudged" if None in verdicts else "passed"
