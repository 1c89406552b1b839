"""What follows from the state at one step, worked out once for all of that step's nodes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from mpr.environment import Traits
from mpr.live.arguments import Uncheckable
from mpr.memory.rules.facts import Situation
from mpr.memory.rules.guard import Guard
from mpr.memory.rules.power import Policy, policy_for
from mpr.memory.store.snapshot import Snapshot
from mpr.nodes.state import AgentState, settings_of
from mpr.records import Rejection
from mpr.rule import StoredRule
from mpr.settings import Settings

MAX_POSITIONS = 512


@dataclass(frozen=True)
class Position:
    settings: Settings
    snapshot: Snapshot
    """The memory as it was when the episode began."""
    policy: Policy
    situation: Situation
    as_received: Callable[[str], str] | None
    history: tuple[str, ...] = ()

    @cached_property
    def guard(self) -> Guard:
        return Guard(self.policy, self.situation)

    def check(self, action: str, constraints_only: bool = False) -> Rejection | None:
        """Why the action may not run, as the environment will read it."""
        try:
            action = self.as_received(action) if self.as_received else action
        except Uncheckable as error:
            return Rejection(layer="constraint", rule=None, reason=str(error), facts={})
        return (
            self.guard.check_constraints(action) if constraints_only else self.guard.check(action)
        )

    @cached_property
    def rules(self) -> dict[str, StoredRule]:
        policy = self.policy
        return {rule.id: rule for rule in (*policy.constraints, *policy.enforced, *policy.shadow)}


class Positions:
    def __init__(self, snapshot: Callable[[], Snapshot], actor: str, traits: Traits) -> None:
        self._as_received = traits.as_received
        self._snapshot = snapshot
        self._actor = actor
        self._latest: dict[str, Position] = {}
        self._lock = threading.Lock()

    def get(self, state: AgentState) -> Position:
        history = tuple(step["action"] for step in state["steps"])
        position = self._latest.get(state["key"])
        if position is not None and position.history == history:
            return position
        if position is None or position.history != history[: len(position.history)]:
            settings, snapshot = settings_of(state), self._snapshot()
            policy = policy_for(
                snapshot.executable, settings, self._actor, retry=state["attempt"] > 1
            )
            position = Position(
                settings, snapshot, policy, Situation.at_start(state["start"]), self._as_received
            )
        situation = position.situation
        for step in state["steps"][len(position.history) :]:
            situation = situation.after(step["action"], step["result"])
        position = replace(position, situation=situation, history=history)
        with self._lock:
            self._latest[state["key"]] = position
            if len(self._latest) > MAX_POSITIONS:
                del self._latest[next(iter(self._latest))]
        return position

    def drop(self, key: str) -> None:
        with self._lock:
            self._latest.pop(key, None)
