"""Opening environments: by name (a built-in one, `package.module:factory` or a question file), and
their live sessions, which are a cache of what the state says has happened."""

import inspect
import os
import pkgutil
import re
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from pydantic import BaseModel, ConfigDict

from mpr.config import Config
from mpr.environment import (
    Environment,
    Observation,
    Session,
    Traits,
    require_environment,
    tasks_of,
    traits_of,
)
from mpr.environments import alfworld
from mpr.environments.questions import QuestionFile, read_questions
from mpr.errors import EnvironmentFault, InputError, MprError
from mpr.memory.rules.vocabulary import Vocabulary
from mpr.models.faults import redact
from mpr.records import Move, Seen, Step
from mpr.text import one_line, with_article

MAX_OPEN = 256
T = TypeVar("T")
DEFAULT_SPLITS = {True: "valid_train", False: "valid_unseen"}
_FACTORY = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


class Sessions:
    def __init__(self, environment: Environment, traits: Traits) -> None:
        self._environment = environment
        self._traits = traits
        self._open: dict[str, tuple[Session, list[str]]] = {}
        self._lock = threading.Lock()

    def start(self, key: str, task: str) -> Seen:
        session = _guarded(lambda: self._environment.open(task))
        self._keep(key, session, [])
        return _seen(session.reset)

    def step(self, key: str, task: str, past: Sequence[Step], action: str) -> Seen:
        """Take an action after `past`. A session that has another history is rebuilt by replay."""
        history = [step["action"] for step in past]
        # Taken out while in use, so that two forks of one checkpoint never share a session.
        with self._lock:
            session, played = self._open.pop(key, (None, None))
        if session is None or played != history:
            _close(session)
            session = self._rebuild(task, past)
        try:
            return _seen(lambda: session.step(action))
        finally:
            self._keep(key, session, [*history, action])

    def replay(self, task: str, actions: Sequence[str]) -> list[Move]:
        """Play actions from the start until the episode ends, skipping any that is not on offer."""
        session, seen = self._reopen(task)
        moves: list[Move] = []
        try:
            for action in actions:
                if action in seen.get("actions", [action]):
                    seen = _seen(partial(session.step, action))
                    moves.append((action, seen))
                if seen.get("done") or seen.get("won"):
                    break
        finally:
            _close(session)
        return moves

    def close(self, key: str) -> None:
        with self._lock:
            session, _ = self._open.pop(key, (None, None))
        _close(session)

    def _reopen(self, task: str) -> tuple[Session, Seen]:
        if not self._traits.replay_safe:
            raise InputError(
                f"{self._traits.name} is not replay-safe, so an episode cannot be rebuilt or "
                "forked. Start a new run, or set `replay_safe = True` if repeating it is harmless."
            )
        session = _guarded(lambda: self._environment.open(task))
        return session, _seen(session.reset)

    def _rebuild(self, task: str, past: Sequence[Step]) -> Session:
        session, _ = self._reopen(task)
        for number, step in enumerate(past, 1):
            seen = _seen(partial(session.step, step["action"]))
            if seen["text"] != step["result"]["text"]:
                _close(session)
                raise EnvironmentFault(
                    f"Replaying {task} gave another observation at step {number}. "
                    "A replay-safe environment must be deterministic: seed it by the task."
                )
        return session

    def _keep(self, key: str, session: Session, history: list[str]) -> None:
        with self._lock:
            replaced, _ = self._open.pop(key, (None, None))
            self._open[key] = (session, history)
            full = len(self._open) > MAX_OPEN
            abandoned = self._open.pop(next(iter(self._open)))[0] if full else None
        _close(replaced)
        _close(abandoned)


def _guarded(call: Callable[[], T]) -> T:
    try:
        return call()
    except MprError:
        raise
    except Exception as error:
        # The message goes into the run's log, and a client library may have put a key in it.
        said = one_line(redact(str(error), []), 500)
        raise EnvironmentFault(f"The environment raised {type(error).__name__}: {said}") from None


def _seen(call: Callable[[], Observation]) -> Seen:
    observation = _guarded(call)
    if not isinstance(observation, Observation):
        found = with_article(type(observation).__name__)
        raise InputError(
            f"The environment returned {found}, not an mpr.Observation. "
            "Run mpr.check_environment on it."
        )
    return cast(Seen, observation.model_dump(mode="json", exclude_defaults=True))


def _close(session: Session | None) -> None:
    # The outcome is known by now, and a failing clean-up must not change it.
    with suppress(Exception):
        getattr(session, "close", lambda: None)()


class EnvironmentSpec(BaseModel):
    """What `--env`, `--data` and `--split` say."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    env: str | None = None
    data: Path | None = None
    split: str | None = None
    training: bool = False
    """Chooses the split when none is named."""

    @classmethod
    def of(cls, config: Config, training: bool) -> "EnvironmentSpec":
        return cls(env=config.env, data=config.data, split=config.split, training=training)

    def load(self) -> Environment:
        if self.env is None or self.env in ("alfworld", "practice"):
            return self._built_in()
        if ".py:" in self.env or self.env.endswith(".py"):
            raise InputError(
                "--env takes a module and a function in it, not a Python file. "
                "For `make` in my_app/tasks.py, write --env my_app.tasks:make."
            )
        if _FACTORY.fullmatch(self.env):
            return self._from_factory(self.env)
        path = Path(self.env).expanduser()
        if path.suffix or os.path.isfile(path):  # noqa: PTH113 (Path raises on a very long name)
            has_splits = any(question.split for question in read_questions(path))
            return QuestionFile(path, split=self._split if has_splits else self.split)
        raise InputError(
            f"Unknown environment `{one_line(self.env, 80)}`. Use alfworld, practice, "
            "package.module:factory, or a question file (CSV or JSON Lines)."
        )

    @property
    def _split(self) -> str:
        return self.split or ("train" if self.training else "test")

    def _from_factory(self, name: str) -> Environment:
        factory = imported(name)
        if not callable(factory):
            raise InputError(f"{name} is not callable. Name a function or class that makes one.")
        try:
            takes_split = "split" in inspect.signature(factory).parameters
            if self.split and not takes_split:
                raise InputError(f"{name} takes no `split`. Add that parameter, or drop --split.")
            environment = factory(split=self._split) if takes_split else factory()
        except MprError:
            raise
        except Exception as error:
            raise InputError(f"Calling {name} raised {_described(error)}") from error
        return require_environment(environment, f"What {name} returned")

    def _built_in(self) -> Environment:
        practice_split = self.split in (None, "train", "test")
        if self.env == "practice" or (
            self.env is None and practice_split and alfworld.find_data(self.data) is None
        ):
            return alfworld.AlfWorld.practice(self._split)
        return alfworld.AlfWorld(self.data, self.split or DEFAULT_SPLITS[self.training])


def imported(name: str) -> object:
    # A console script, unlike `python -m`, does not look in the working directory.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(
            f"Cannot import {name}: {_described(error)} Check the name, and run the command "
            "from the folder that holds the module."
        ) from error


def _described(error: Exception) -> str:
    """An error with its place in the user's code, since the command line shows no traceback."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = frame.filename in (__file__, pkgutil.__file__) or frame.filename.startswith("<")
    place = "" if ours else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {one_line(str(error), 300)}{place}."


def vocabulary_for(env: str | None, data: str | Path | None) -> Vocabulary:
    """The action names and facts of an environment, read from its first task."""
    env = None if env == "alfworld" else env
    environment = EnvironmentSpec(env=env, data=Path(data) if data else None).load()
    traits = traits_of(environment)
    sessions = Sessions(environment, traits)
    start = sessions.start("", tasks_of(environment)[0].id)
    sessions.close("")
    return Vocabulary.of(start, traits.state_facts)
