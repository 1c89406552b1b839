"""What the agent needs from an environment. Nothing has to inherit from these."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from pydantic import BaseModel, ConfigDict, Field

from mpr.conversations.model import Tool


class Task(BaseModel):
    """A task's id, with labels for sampling and reports. The agent never sees any of them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str
    group: str = Field("", description="Its type: samples are stratified and scores split by it.")
    cluster: str = Field("", description="Near twins share one; intervals treat them as a unit.")


class Observation(BaseModel):
    """What the agent sees after a reset or a step. Only `text` is required."""

    model_config = ConfigDict(extra="forbid")

    text: str
    actions: list[str] | None = Field(None, description="What is on offer; None is free-form.")
    won: bool = False
    done: bool = Field(False, description="The episode is over. Without `won`, it is lost.")
    no_effect: bool = Field(False, description="The action failed or was not understood.")
    progress: bool = Field(False, description="The action changed something for the first time.")
    state: dict[str, Any] = Field({}, description="JSON facts that follow from what was seen.")
    sightings: dict[str, list[str]] = Field({}, description="Place -> what is now known there.")
    task: str = Field("", description="On reset: the goal in words. Default: `text`.")
    syntax: dict[str, list[str]] = Field({}, description="On reset: action name -> its forms.")
    tools: dict[str, list[str]] = Field(
        {}, description="On reset: each `name {JSON}` action, with the names of its arguments."
    )
    schemas: dict[str, Tool] = Field({}, description="On reset: those tools, to call natively.")
    system: str = Field("", description="On reset: the instructions that go with `schemas`.")
    time: str = Field("", description="In ISO 8601, with its zone: `now` for the next call.")
    received: str = Field("", description="The call as its tool read it, if not as it was sent.")
    cut: bool = Field(False, description="`text` is not all of a tool's result.")


class Session(Protocol):
    """One episode of one task. An optional `close()` is called when it ends."""

    def reset(self) -> Observation: ...

    def step(self, action: str) -> Observation: ...


@runtime_checkable
class Environment(Protocol):
    """A set of tasks. Sessions may be open side by side, in different threads.

    The optional attributes are the fields of `Traits`, and an optional `close()`.
    """

    def tasks(self) -> Sequence[str | Task]: ...

    def open(self, task: str) -> Session: ...


class Traits(BaseModel):
    """The optional attributes of an environment, with their defaults."""

    model_config = ConfigDict(frozen=True, from_attributes=True)

    name: str = Field("", description="Recorded with each rule that is learned here.")
    label: str = Field("", description="Names these tasks beside a score, such as a split.")
    replay_safe: bool = Field(False, description="Deterministic, and harmless to play again.")
    fallback: str | None = Field(None, description="A harmless action for when the actor has none.")
    instructions: str = Field("", description="Tells the actor how to act here.")
    examples: str = Field("", description="Short example turns for the actor's prompt.")
    state_facts: dict[str, str] = Field({}, description="Each key of `state`, explained.")
    as_received: Callable[[str], str] | None = Field(
        None, description="An action as it will be read. The guard checks that form."
    )


def traits_of(environment: Environment) -> Traits:
    traits = Traits.model_validate(environment)
    return traits if traits.name else traits.model_copy(update={"name": type(environment).__name__})


def tasks_of(environment: Environment) -> list[Task]:
    return [Task(id=task) if isinstance(task, str) else task for task in environment.tasks()]
