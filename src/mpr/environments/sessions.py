"""Live environment sessions, as a cache of what the state says has happened."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar, cast

from mpr.environment import Environment, Observation, Session, Traits
from mpr.errors import EnvironmentFault, InputError, MprError
from mpr.models.faults import redact
from mpr.records import Move, Seen, Step
from mpr.text import one_line, with_article

MAX_OPEN = 256
T = TypeVar("T")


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
