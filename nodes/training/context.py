"""What the training graph works with: its state, and the live objects beside it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from typing_extensions import TypedDict

from mpr.memory.mining.experience import Experience
from mpr.memory.store.snapshot import Snapshot
from mpr.nodes.context import Context
from mpr.nodes.state import Job
from mpr.records import Decision, Episode, Json
from mpr.settings import SavedSettings, Schedule, Settings

Player = Callable[[Iterable[Job]], Iterator[Episode]]
"""Plays jobs, here or on other machines, and yields each episode as it ends."""


class Journal(Protocol):
    """Everything is written here before it takes effect. So a run resumes by starting again and
    taking from the journal whatever is in it."""

    id: str

    def has(self, episode: str) -> bool:
        """Whether the episode was played to its end, with no error."""

    def episode(self, episode: str) -> Episode: ...

    def task_of(self, episode: str) -> str: ...

    def may_have_acted(self, episode: str) -> bool:
        """Whether an unfinished episode may have touched its environment."""

    def began(self, episode: str) -> None: ...

    def add_episode(self, episode: Episode) -> None: ...

    def note_rules(self, snapshot: Snapshot) -> None:
        """Record the rules that the next episodes will see."""

    def commit(self, key: str) -> Json | None: ...

    def add_commit(self, key: str, commit: Mapping[str, Any]) -> None: ...


class TrainingOutput(TypedDict, total=False):
    round: int
    solved: list[str]
    errors: list[str]
    """Tasks that sit out the rest of the run, since an error ended their episode."""
    stop: str
    """Why the run ended early, if it did."""
    decisions: list[Decision]
    """The gate's decisions in the latest round."""


class Options(TypedDict):
    size: dict[str, int]
    settings: SavedSettings


class TrainingState(TrainingOutput, total=False):
    run: str
    options: Options
    """For whoever builds the `TrainingContext` from the state."""
    queue: list[str]
    played: list[str]
    """This round's finished episodes."""
    committed: int
    reflections: int
    lessons: dict[str, list[str]]


SHOWN = (*TrainingOutput.__annotations__, "queue", "played")
"""What Studio shows. Checkpoints hold the other keys too."""


@dataclass(eq=False)
class TrainingContext:
    agent: Context
    player: Player
    journal: Journal
    tasks: Sequence[str]
    schedule: Schedule
    report: Callable[[str], None] = lambda phase: None
    experience: Experience = field(default_factory=Experience)
    errors: int = 0
    """Episodes in a row that ended in an error."""

    @property
    def settings(self) -> Settings:
        return self.agent.settings

    @property
    def learns_rules(self) -> bool:
        return self.settings.learn == "rules" and self.agent.can_learn

    def goes_on(self, state: TrainingState) -> bool:
        """Whether another round follows the one that has just been played."""
        unsolved = len(self.tasks) - len(state["solved"]) - len(state["errors"])
        return unsolved > 0 and not state["stop"] and state["round"] < self.schedule.rounds
