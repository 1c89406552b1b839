"""Checking a user's environment against what the agent relies on."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from random import Random
from typing import Any, TypeVar

from pydantic import ValidationError

from mpr.environment import Environment, Observation, Session, Task, Traits, traits_of
from mpr.errors import InputError
from mpr.syntax import Syntax
from mpr.text import one_line, with_article

TASKS_CHECKED, STEPS_CHECKED = 3, 8
T = TypeVar("T")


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
