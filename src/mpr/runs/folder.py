"""Reading a run folder, its totals, and the findings beside it. See docs/runs.md for the format."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NotRequired, cast

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from mpr.errors import InputError
from mpr.files import write_whole
from mpr.records import Episode, Json, Outcome, Usage, add_usage, calls_of
from mpr.rule import StoredRule, digest

FORMAT = 3
HEADER, EVENTS, EPISODES = "run.json", "events.jsonl", "episodes"
STAGES = "stages"
"""A subfolder for the runs that led up to this one, as in the demo."""
_NEEDED = {"episode": {"id", "outcome"}, "commit": {"key"}, "began": {"id"}}
FINDING_FORMAT = 1
FINDING, WINNER = "finding.json", "winner"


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


class EpisodeRow(TypedDict):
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


def row_of(episode: Episode) -> EpisodeRow:
    usage: dict[str, Usage] = {}
    for call in calls_of(episode):
        usage[call["role"]] = add_usage(usage.get(call["role"], add_usage()), call["usage"])
    tries = [each for step in episode["steps"] for each in step["tries"]] + episode["unfinished"]
    return EpisodeRow(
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
        self.rows: dict[str, EpisodeRow] = {}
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
            self.rows[event["id"]] = cast(EpisodeRow, event)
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


class Summary(BaseModel):
    """Counts for the whole run, resumed parts included."""

    run: str = Field(description="The run's folder.")
    label: str = Field(description="Which tasks these were, such as a split.")
    actor: str
    tasks: int
    episodes: int = Field(description="Finished attempts. Trials are counted apart.")
    won: int = Field(description="Tasks solved, at any attempt.")
    won_first: int = Field(description="Tasks solved at the first attempt.")
    errors: int = Field(description="Episodes that an error ended, and that have no result yet.")
    steps: int = Field(description="Steps of the attempts.")
    forced_steps: int = Field(description="Those at which the guard left no choice.")
    trial_episodes: int
    environment_steps: int = Field(description="Attempts, trials and replays together.")
    model_calls: int
    usage: dict[str, Usage] = Field(description="By role.")
    rules: int = Field(description="Advisory and enforced rules at the end.")
    enforced: int
    rejected_proposals: int
    complete: bool
    stop: str = Field(description="Why it is incomplete.")


def summarize(run: Run) -> Summary:
    # Episodes that broke off and were played again cost tokens and steps all the same.
    paid = [cast(EpisodeRow, event) for event in run.events if event["type"] == "episode"]
    usage: dict[str, Usage] = {}
    for row in paid:
        for role, spent in row["usage"].items():
            usage[role] = add_usage(usage.get(role, add_usage()), spent)
    rows = list(run.rows.values())
    attempts = [row for row in rows if row["kind"] == "attempt" and row["outcome"] != "error"]
    wins = [row for row in attempts if row["outcome"] == "won"]
    rules = [rule for rule in run.rules().values() if rule.active]
    commits = run.commits.values()
    end = run.events[-1] if run.events and run.events[-1]["type"] == "end" else None
    # Only episodes that are not replay-safe are announced. One that never ended met a crash.
    crashed = {e["id"] for e in run.events if end and e["type"] == "began"} - run.rows.keys()
    return Summary(
        run=str(run.path),
        label=run.header["identity"].get("label", ""),
        actor=run.header["identity"].get("actor", ""),
        tasks=len(run.header["tasks"]) or len({row["task"] for row in rows}),
        episodes=len(attempts),
        won=len({row["task"] for row in wins}),
        won_first=len({row["task"] for row in wins if row["attempt"] == 1}),
        errors=sum(row["outcome"] == "error" for row in rows) + len(crashed),
        steps=sum(row["steps"] for row in attempts),
        forced_steps=sum(row["forced"] for row in attempts),
        trial_episodes=sum(row["kind"] == "trial" for row in rows),
        environment_steps=sum(row["steps"] for row in paid)
        + sum(commit.get("replay_steps", 0) for commit in commits),
        model_calls=sum(spent["calls"] for spent in usage.values()),
        usage=usage,
        rules=len(rules),
        enforced=sum(rule.status == "enforced" for rule in rules),
        rejected_proposals=sum(d["verdict"] == "rejected" for c in commits for d in c["decisions"]),
        complete=end is not None and not end["stop"],
        stop=end["stop"] if end else "It is still running, or was interrupted.",
    )


class LossCause(TypedDict):
    """A rule without which the episode is won."""

    rule: str
    text: str
    step: int
    """Where the winning fork leaves the original."""
    instead: str
    """What the fork did at that step."""
    blocked: bool
    """The guard had ruled that action out."""
    steps: int
    """The length of the winning fork."""
    replays: int
    """Plays of the whole task without the rule, under other seeds."""
    replays_won: int


class Tried(TypedDict):
    without: list[str]
    step: int
    seed: int
    outcome: Outcome
    steps: int


class WhyFinding(TypedDict):
    """What `mpr why` found for a lost episode. It is kept beside the run, in RUN-why/."""

    format: int
    episode: str
    fingerprint: str
    actor: str
    causes: list[LossCause]
    """The likeliest first."""
    cleared: list[str]
    """Rules without which it is still lost."""
    untried: list[str]
    """Rules that acted, and that the cap or an error left no fork for."""
    won_without_all: bool | None
    """Tried only if no single rule is a cause."""
    replays: int
    """Plays of the whole task with every rule, under other seeds."""
    replays_won: int
    forks: list[Tried]
    usage: Usage
    stop: str
    """The error that ended the experiment early, or nothing."""
    fork: str | None
    """The run folder of the first cause's winning fork."""


def home_of(run: Run, episode: str) -> Path:
    path = run.path.resolve()
    return path.with_name(f"{path.name}-why") / episode_file(path, episode).stem


def fingerprint(episode: Episode) -> str:
    """Another run may since have been played into a folder of the same name."""
    return digest([episode["id"], episode["rules"], [s["action"] for s in episode["steps"]]])[:16]


def write_finding(folder: Path, finding: WhyFinding) -> None:
    write_whole(folder / FINDING, json.dumps(finding, indent=1).encode(), parents=True)


def read_finding(run: Run, episode: Episode) -> WhyFinding | None:
    path = home_of(run, episode["id"]) / FINDING
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError):
        found = None
    whole = isinstance(found, dict) and found.keys() >= WhyFinding.__required_keys__
    if not whole or found["format"] != FINDING_FORMAT:
        raise InputError(f"{path} is damaged, or from a newer release. Run `mpr why` again.")
    return cast(WhyFinding, found) if found["fingerprint"] == fingerprint(episode) else None
