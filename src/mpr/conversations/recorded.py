"""Reading recorded turns back as conversations. `store.py` describes the folders."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NotRequired

from typing_extensions import TypedDict

from mpr.conversations.episodes import conversation_of
from mpr.conversations.model import Conversation, Event, Tool, calls_in
from mpr.conversations.values import parse
from mpr.errors import InputError
from mpr.runs.folder import HEADER, Run

INDEX, TURN = "index.jsonl", "conversation.json"
DAY = "[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]"
NAMESPACE = "[0-9a-f]" * 24
RUN_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
FORMAT = 1


class RecordedTurn(TypedDict):
    """What one turn adds to its thread."""

    format: int
    previous: str | None
    """The run id of the turn before it."""
    gap: bool
    """A turn between the two could not be recorded."""
    events: list[Event]
    own: int
    """Where the turn's request is among the events."""
    tools: NotRequired[dict[str, Tool]]
    """Left out where they are those of the turn before it."""


class Listing(TypedDict):
    """A turn's line in its day's index: all that a list needs. A later line adds the verdict."""

    id: str
    time: str
    actor: str
    request: str
    previous: str | None
    thread: str | None
    """A digest of the host's thread id."""
    tools: list[str]
    rules: list[str]
    """Those that were in the prompt, held a call, or would have."""
    passed: NotRequired[bool]
    comment: NotRequired[str]
    whole: NotRequired[bool]
    """The verdict is about the whole thread up to here."""


class Recorded:
    """One namespace's turns as they were when this first looked. Make a new one to see more."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.days = sorted(folder.glob(DAY), reverse=True)
        self._turn = lru_cache(maxsize=512)(self._read)

    def path(self, run_id: str) -> Path | None:
        days = self.days if RUN_ID.fullmatch(run_id) else []
        return next((day / run_id for day in days if (day / run_id).is_dir()), None)

    @cached_property
    def listings(self) -> dict[str, Listing]:
        """By run id, oldest first."""
        return {id: row for day in reversed(self.days) for id, row in listings_in(day).items()}

    def conversation(self, run_id: str, whole: bool = False) -> Conversation:
        """All of the thread up to the end of one turn, without a verdict. `partial` is set if
        some of it has expired or was never recorded."""
        turns, ids, partial = [self._turn(run_id)], [run_id], False
        while (previous := turns[-1]["previous"]) and previous not in ids:
            try:
                turns.append(self._turn(previous))
                ids.append(previous)
            except InputError:
                partial = True
                break
        events = [event for turn in reversed(turns) for event in turn["events"]]
        own = len(events) - len(turns[0]["events"]) + turns[0]["own"]
        return Conversation(
            id=run_id,
            task=ids[-1],
            events=events,
            tools=next((turn["tools"] for turn in turns if "tools" in turn), {}),
            judged_from=0 if whole else own,
            partial=partial or any(turn["gap"] for turn in turns),
        )

    def judged(self, row: Listing) -> Conversation:
        """With its verdict, if it has one."""
        known: Any = {k: v for k, v in row.items() if k in ("time", "actor", "passed", "comment")}
        conversation: Conversation = self.conversation(row["id"], row.get("whole", False)) | known
        return conversation

    def standing(self) -> list[Listing]:
        """The turns, but for those that a later verdict on their whole thread covers."""
        covered: set[str] = set()
        for row in reversed(self.listings.values()):
            if (row.get("whole") or row["id"] in covered) and row["previous"]:
                covered.add(row["previous"])
        return [row for row in self.listings.values() if row["id"] not in covered]

    def conversations(self, rows: list[Listing] | None = None) -> Iterator[Conversation]:
        for row in self.standing() if rows is None else rows:
            # One that expired meanwhile, or is damaged, must not stop all learning.
            with suppress(InputError):
                yield self.judged(row)

    def _read(self, run_id: str) -> RecordedTurn:
        if (path := self.path(run_id)) is None:
            raise InputError(f"{self.folder} has no recorded run {run_id[:80]!r}.")
        return read_turn(path)


def read_turn(path: Path) -> RecordedTurn:
    try:
        turn: RecordedTurn = parse((path / TURN).read_bytes())
        if turn["format"] <= FORMAT:
            return turn
    except FileNotFoundError:
        return _from_episode(path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path / TURN} is damaged. Restore it from a copy.") from error
    raise InputError(f"{path} was recorded by a later release. Upgrade meta-policy-reflexion.")


def listings_in(day: Path) -> dict[str, Listing]:
    rows: dict[str, Any] = {}
    with suppress(FileNotFoundError), (day / INDEX).open("rb") as file:
        for line in file:
            # A line that a full disk cut short is made up for below.
            with suppress(ValueError):
                row = json.loads(line)
                rows.setdefault(row["id"], {}).update(row)
    with suppress(FileNotFoundError):
        for path in day.iterdir():
            if "time" not in rows.get(path.name, ()) and RUN_ID.fullmatch(path.name):
                with suppress(InputError):
                    rows[path.name] = _listing_from_folder(path) | rows.get(path.name, {})
    listed = (row for row in rows.values() if "time" in row)
    return {row["id"]: row for row in sorted(listed, key=lambda row: row["time"])}


def read_recorded(path: Path) -> Iterator[Conversation] | None:
    """The conversations in a folder of ours: all recorded turns, a namespace's, a day's, one
    turn, or a run whose actions are tool calls. None if it is none of these."""
    if (path / HEADER).is_file() and not path.resolve().parent.match(DAY):
        attempts = (each for each in Run(path).episodes() if each["kind"] == "attempt")
        return filter(None, map(conversation_of, attempts))
    if (found := rows_under(path)) is None:
        return None
    return (each for recorded, rows in found for each in recorded.conversations(rows))


def rows_under(path: Path) -> list[tuple[Recorded, list[Listing]]] | None:
    """For each namespace, the turns that lie in a folder. None if it holds no recorded turns."""
    path = path.resolve()
    if path.parent.match(DAY) and (path / HEADER).is_file():
        row = listings_in(path.parent).get(path.name)
        return [(Recorded(path.parents[1]), [row] if row else [])]
    if path.match(f"{NAMESPACE}/{DAY}") and path.is_dir():
        recorded, ids = Recorded(path.parent), listings_in(path)
        return [(recorded, [row for row in recorded.standing() if row["id"] in ids])]
    folders = [path] if path.match(NAMESPACE) else sorted(path.glob(NAMESPACE))
    namespaces = [each for each in map(Recorded, folders) if each.days]
    return [(each, each.standing()) for each in namespaces] or None


def _from_episode(path: Path) -> RecordedTurn:
    """Release 0.1 recorded the episode alone, with no results from earlier turns."""
    run = Run(path)
    conversation = conversation_of(run.episode(path.name))
    if conversation is None:
        raise InputError(f"{path} is not a recorded conversation.")
    for call in calls_in(conversation["events"]):
        call["time"] = run.header["created"]
    events, own, tools = conversation["events"], conversation["judged_from"], conversation["tools"]
    return RecordedTurn(format=1, previous=None, gap=False, events=events, own=own, tools=tools)


def _listing_from_folder(path: Path) -> Listing:
    run, turn = Run(path), read_turn(path)
    episode = run.episode(path.name)
    row = Listing(
        id=path.name,
        time=run.header["created"],
        actor=episode["actor"],
        request=run.rows[path.name]["goal"],
        previous=turn["previous"],
        thread=None,
        tools=sorted({call["name"] for call in calls_in(turn["events"][turn["own"] :])}),
        rules=list(episode["rules"]),
    )
    if episode["outcome"] in ("won", "lost"):
        row["passed"] = episode["outcome"] == "won"
        row["comment"] = episode["stop"] * (episode["stop"] != episode["outcome"])
    return row
