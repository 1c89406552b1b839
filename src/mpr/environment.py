"""What the agent needs from an environment, and a checker for it. Nothing has to inherit here."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from random import Random
from typing import Any, Protocol, TypeVar, runtime_checkable

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mpr.conversations.model import Tool
from mpr.errors import InputError
from mpr.syntax import Syntax
from mpr.text import one_line, with_article

TASKS_CHECKED, STEPS_CHECKED = 3, 8
T = TypeVar("T")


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


def check_environment(environment: Environment, actions: Sequence[str] = ()) -> None:
    """Raise a ValueError that names the first fault found, and its fix.

    The first tasks are opened and reset, and `actions` are played on the very first. Only a
    replay-safe environment is stepped beyond that, and played again to see that it repeats itself.
    """
    if isinstance(actions, str):
        raise InputError("`actions` is a list of actions. Put this one in a list.")
    traits = traits_of(require_environment(environment))
    for number, task in enumerate(_task_ids(environment)[:TASKS_CHECKED]):
        with ExitStack() as stack:
            first = _Walk(environment, task, stack)
            first.play(() if number else actions, traits)
            if traits.replay_safe:
                _check_replay(first, [_Walk(environment, task, stack) for _ in range(2)])


def require_environment(value: Any, what: str = "The environment") -> Environment:
    """The checks that call nothing."""
    if isinstance(value, type):
        raise InputError(f"{what} is a class. Make an instance: {value.__name__}().")
    if not all(callable(getattr(value, name, None)) for name in ("tasks", "open")):
        found = with_article(type(value).__name__)
        raise InputError(
            f"{what} is {found}, which lacks the methods tasks() and open(task). "
            "Give it both, or use mpr.ToolEnvironment or mpr.QuestionFile."
        )
    try:
        traits_of(value)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{what} has a wrong `{problem['loc'][0]}`: {problem['msg']}.") from error
    environment: Environment = value
    return environment


def _task_ids(environment: Environment) -> list[str]:
    tasks = _called("tasks()", environment.tasks)
    if isinstance(tasks, str) or not isinstance(tasks, Sequence) or not tasks:
        raise InputError("tasks() must return a list with at least one task id.")
    ids = [task.id if isinstance(task, Task) else task for task in tasks]
    if not all(isinstance(id_, str) and id_ for id_ in ids):
        raise InputError("tasks() must return ids that are text, and not empty. Use str(id).")
    if repeated := [id_ for id_, count in Counter(ids).items() if count > 1]:
        raise InputError(f"Two tasks have the id `{one_line(repeated[0], 80)}`. Give each its own.")
    return ids


class _Walk:
    """One session, with each observation checked as it comes."""

    def __init__(self, environment: Environment, task: str, stack: ExitStack) -> None:
        self.task = task
        self.session: Session = _called(f"open({task!r})", partial(environment.open, task))
        if not all(callable(getattr(self.session, name, None)) for name in ("reset", "step")):
            raise InputError(f"open({task!r}) must return an object with reset() and step(action).")
        stack.callback(getattr(self.session, "close", lambda: None))
        self.actions: list[str] = []
        self.seen: list[Observation] = []
        self._see("reset()", self.session.reset)
        if self.over:
            raise InputError(f"Task {task!r} is over at reset(). Set `won` and `done` in step().")

    @property
    def over(self) -> bool:
        return self.seen[-1].done or self.seen[-1].won

    def step(self, action: str) -> None:
        self.actions.append(action)
        self._see(f"step({action!r})", partial(self.session.step, action))

    def play(self, actions: Sequence[str], traits: Traits) -> None:
        for action in actions:
            if not self.over:
                self.step(action)
        random = Random(0)
        while traits.replay_safe and not self.over and len(self.actions) < STEPS_CHECKED:
            # A model may write anything, so a free-form environment has to answer nonsense.
            self.step(random.choice(self.seen[-1].actions or [traits.fallback or "xyzzy"]))

    def _see(self, call: str, make: Callable[[], Observation]) -> None:
        where = f"{call} of task {self.task!r}"
        seen = _called(where, make)
        if not isinstance(seen, Observation):
            found = with_article(type(seen).__name__)
            raise InputError(f"{where} returned {found}, not an mpr.Observation.")
        try:
            json.dumps(seen.state, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"{where}: `state` must be plain JSON. {error}.") from error
        self.seen.append(seen.model_copy(deep=True))
        if seen.actions == [] and not self.over:
            raise InputError(f"{where} offers no action. Set `done`, or leave `actions` as None.")
        syntax = _called(f"Reading the `syntax` of {where}", partial(Syntax, self.seen[0].syntax))
        for action in seen.actions or ():
            if (wording := syntax.parse(action).text) != action:
                raise InputError(f"{where} offers {action!r}. Offer its first form, {wording!r}.")


def _check_replay(first: _Walk, twins: list[_Walk]) -> None:
    """Two sessions take turns, which also shows up any state that they share."""
    if twins[0].session is twins[1].session:
        raise InputError("open() returned the same session twice. Make a new one at each call.")
    for number, expected in enumerate(first.seen):
        for twin in twins:
            if number:
                twin.step(first.actions[number - 1])
            again = twin.seen[-1].model_copy(update={"time": expected.time})
            if fields := [name for name, value in again if value != dict(expected)[name]]:
                raise InputError(
                    f"Task {first.task!r} gave another `{fields[0]}` when played again, after "
                    f"{first.actions[:number] or 'reset()'}. Seed it by the task, and keep each "
                    "session's state in that session. Otherwise set `replay_safe = False`."
                )


def _called(what: str, call: Callable[[], T]) -> T:
    try:
        return call()
    except Exception as error:
        raise InputError(f"{what} raised {type(error).__name__}: {error}") from error
