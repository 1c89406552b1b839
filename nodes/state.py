"""The agent graph's state. It is plain JSON, so any checkpoint can be resumed or forked."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, cast

from pydantic import Field
from typing_extensions import TypedDict

from mpr.memory.learning.reflection import Background
from mpr.records import (
    Decision,
    Episode,
    Json,
    Outcome,
    Recall,
    Rejection,
    Seen,
    Shown,
    ShownPlan,
    Step,
    Try,
)
from mpr.settings import SavedSettings, Settings

_TASK = "A task's id. Leave it out to play the first task."


class Job(TypedDict, total=False):
    """One episode, as `training` and forks ask for it. The caller commits its outcome."""

    id: str
    kind: Literal["attempt", "trial"]
    task: str
    attempt: int
    settings: SavedSettings
    lessons: list[str]
    """Notes from this task's earlier attempts."""
    loss: Episode
    """The attempt before this one, to compare a win with."""
    background: Background
    steps: list[Step]
    """A fork's shared past."""
    plans: list[ShownPlan]
    """A fork's examples."""
    action: str
    """A fork's first action."""


class AgentInput(TypedDict, total=False):
    task: Annotated[str, Field(description=_TASK)]


def input_with(tasks: Sequence[str], most: int) -> type[Any]:
    """An `AgentInput` that offers these ids: to pick from, or as examples if they are too many."""
    offer: Json = {"enum": list(tasks)} if 0 < len(tasks) <= most else {"examples": list(tasks[:5])}
    task = Annotated[str, Field(description=_TASK, json_schema_extra=offer)]
    return cast(type[Any], cast(Any, TypedDict)("AgentInput", {"task": task}, total=False))


class JobInput(AgentInput, total=False):
    job: Job | None


class AgentOutput(TypedDict, total=False):
    """The last attempt in brief: small enough to be a tool's result."""

    task: str
    answer: str | None
    won: bool
    outcome: Outcome | None
    stop: str
    attempt: int
    actions: list[str]
    observation: str
    decisions: list[Decision]


class JobOutput(AgentOutput, total=False):
    episode: Episode | None


class GuardResult(TypedDict):
    action: str | None
    allowed: bool
    by: Literal["actor", "forced", "fallback", "user"]
    rejection: Rejection | None


class AgentState(JobOutput, total=False):
    # What a person reads, and may edit, at a stop.
    recalled: list[str]
    proposal: str | None
    verdict: GuardResult | None

    # The step in hand.
    recall: Recall | None
    tries: list[Try]

    # The episode so far.
    job: Job | None
    key: str
    """Names this attempt in the cache of live sessions."""
    settings: SavedSettings
    folder: str
    """In Studio: the run folder that records this episode."""
    start: Seen
    steps: list[Step]
    rules: dict[str, Shown]
    memory_version: str | None
    dropped: int
    """How many early steps are left out of the prompt, after a context overflow."""
    lessons: list[str]
    plans: list[ShownPlan]
    loss: Episode | None
    began: float
    fatal: bool
    retry: bool


SHOWN = (*AgentOutput.__annotations__, "recalled", "proposal", "verdict", "steps", "folder")
"""What Studio, `get_state` and streams show. Checkpoints hold the other keys too."""

Update = AgentState
"""What a node returns: the keys that it changes."""


def settings_of(state: AgentState) -> Settings:
    return Settings.from_json(state["settings"])
