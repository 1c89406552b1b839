"""Reading a run folder. The format is described in docs/runs.md."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NotRequired, cast

from typing_extensions import TypedDict

from mpr.errors import InputError
from mpr.records import Episode, Json, Outcome, Usage, add_usage, calls_of
from mpr.rule import StoredRule

FORMAT = 2
HEADER, EVENTS, EPISODES = "run.json", "events.jsonl", "episodes"
STAGES = "stages"
"""A subfolder for the runs that led up to this one, as in the demo."""
_NEEDED = {"episode": {"id", "outcome"}, "commit": {"key"}, "began": {"id"}}


class Header(TypedDict):
    kind: Literal["mpr-run"]
    format: int
    id: str
    command: str
    """train, eval, fork, or whatever else recorded it."""
    created: str
    identity: Json
    """All that affects results. A run resumes only if this is unchanged."""
    tasks: list[Json]
    source: Json
    """Where the environment and the models came from, for forks. It never holds a key."""
    memory_version: str | None
    packages: dict[str, str]
    parent: NotRequired[Json]


class Row(TypedDict):
    """An episode's line in the event log: all that lists and scores need."""

    id: str
    kind: Literal["attempt", "trial"]
    task: str
    goal: str
    attempt: int
    outcome: Outcome
    stop: str
    steps: int
    forced: int
    """Steps at which the guard left no choice."""
    rejections: int
    usage: dict[str, Usage]
    """By role."""
    seconds: float


def row_of(episode: Episode) -> Row:
    usage: dict[str, Usage] = {}
    for call in calls_of(episode):
        usage[call["role"]] = add_usage(usage.get(call["role"], add_usage()), call["usage"])
    tries = [each for step in episode["steps"] for each in step["tries"]] + episode["unfinished"]
    return Row(
        id=episode["id"],
        kind=episode["kind"],
        task=episode["task"],
        goal=(episode["start"].get("task") or episode["start"]["text"])[:300],
        attempt=episode["attempt"],
        outcome=episode["outcome"],
        stop=episode["stop"],
        steps=len(episode["steps"]),
        forced=sum(step["by"] == "forced" for step in episode["steps"]),
        rejections=sum(each["rejection"] is not None for each in tries),
        usage=usage,
        seconds=episode["seconds"],
    )


class Run:
    """A finished or still-running run. `refresh` reads what has been added since."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.header = read_header(self.path)
        self.events: list[Json] = []
        self.rows: dict[str, Row] = {}
        """By episode id. An episode played again after an error replaces its earlier row."""
        self.commits: dict[str, Json] = {}
        """By episode id, or `round N` for what was decided after a round."""
        self.read_bytes = 0
        self.refresh()

    def refresh(self) -> bool:
        """Whether there was anything new. A last line with no newline is not whole yet."""
        before = len(self.events)
        try:
            file = (self.path / EVENTS).open("rb")
        except FileNotFoundError:
            return False
        with file:
            file.seek(self.read_bytes)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._index(_parse(line, self.path / EVENTS, len(self.events) + 1))
                self.read_bytes += len(line)
        return len(self.events) > before

    def episode(self, episode: str) -> Episode:
        if episode not in self.rows:
            raise InputError(f"{self.path} has no episode `{episode}`. `mpr show` lists them.")
        path = episode_file(self.path, episode)
        try:
            lines = path.read_bytes().splitlines()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Restore it.") from error
        events = [_parse(line, path, number) for number, line in enumerate(lines, 1)]
        if [event.pop("type") for event in events][-1:] != ["end"]:
            raise InputError(f"{path} is cut short. Restore it from a copy.")
        return cast(Episode, {**events[0], "steps": events[1:-1], **events[-1]})

    def episodes(self) -> Iterator[Episode]:
        return map(self.episode, list(self.rows))

    def revisions(self, before: str | None = None) -> Iterator[StoredRule]:
        """Each rule revision that the run knew of, in order: in all, or before an episode."""
        last = self.rows.get(before or "")
        for event in self.events:
            if event is last:
                return
            yield from map(StoredRule.model_validate, event.get("revisions", ()))

    def rules(self, before: str | None = None) -> dict[str, StoredRule]:
        """The rules as they stood at the end of the run, or when an episode was played."""
        return {rule.id: rule for rule in self.revisions(before)}

    def _index(self, event: Json) -> None:
        self.events.append(event)
        if event["type"] == "episode":
            self.rows[event["id"]] = cast(Row, event)
        elif event["type"] == "commit":
            self.commits[event["key"]] = event


def episode_file(run: Path, episode: str) -> Path:
    return run / EPISODES / (re.sub(r"[^\w-]", "_", episode) + ".jsonl")


def read_header(path: Path) -> Header:
    try:
        header = json.loads((path / HEADER).read_bytes())
    except (OSError, ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("kind") != "mpr-run":
        inner = sorted(path.glob(f"*/{HEADER}")) if path.is_dir() else []
        fix = (
            f"Name a run inside it, such as {inner[-1].parent}." if inner else "Name a run's --out."
        )
        problem = f"has no readable {HEADER}" if path.exists() else "does not exist"
        raise InputError(f"{path} is not a run folder: it {problem}. {fix}")
    if not isinstance(header.get("format"), int) or header["format"] > FORMAT:
        raise InputError(
            f"{path} has run format {header.get('format')}, and this release reads up to "
            f"{FORMAT}. Upgrade meta-policy-reflexion."
        )
    if not header.keys() >= Header.__required_keys__:
        raise InputError(f"{path / HEADER} is damaged. Restore it from a copy.")
    return cast(Header, header)


def _parse(line: bytes, path: Path, number: int) -> Json:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        event = None
    kind = event.get("type") if isinstance(event, dict) else None
    if not isinstance(kind, str) or not event.keys() >= _NEEDED.get(kind, set()):
        raise InputError(f"{path}, line {number}, is damaged. Restore the file from a copy.")
    return cast(Json, event)
