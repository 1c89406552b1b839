"""What an experiment on a lost episode found. It is kept beside the run, in RUN-why/."""

import json
from pathlib import Path
from typing import cast

from typing_extensions import TypedDict

from mpr.errors import InputError
from mpr.files import write_whole
from mpr.records import Episode, Outcome, Usage
from mpr.rule import digest
from mpr.runs.folder import Run, episode_file

FORMAT = 1
FINDING, WINNER = "finding.json", "winner"


class Cause(TypedDict):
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


class Finding(TypedDict):
    format: int
    episode: str
    fingerprint: str
    actor: str
    causes: list[Cause]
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


def write_finding(folder: Path, finding: Finding) -> None:
    write_whole(folder / FINDING, json.dumps(finding, indent=1).encode(), parents=True)


def read_finding(run: Run, episode: Episode) -> Finding | None:
    path = home_of(run, episode["id"]) / FINDING
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError):
        found = None
    whole = isinstance(found, dict) and found.keys() >= Finding.__required_keys__
    if not whole or found["format"] != FORMAT:
        raise InputError(f"{path} is damaged, or from a newer release. Run `mpr why` again.")
    return cast(Finding, found) if found["fingerprint"] == fingerprint(episode) else None
