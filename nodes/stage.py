"""What follows from the state at one step, worked out once for all of that step's nodes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from mpr.memory.learning.outcomes import benched
from mpr.memory.rules.facts import Situation
from mpr.memory.rules.guard import Guard, Policy, in_order
from mpr.memory.store.snapshot import Snapshot
from mpr.nodes.state import AgentState
from mpr.records import Shown
from mpr.rule import StoredRule
from mpr.settings import Settings

MAX_STAGES = 512


@dataclass(frozen=True)
class Stage:
    settings: Settings
    snapshot: Snapshot
    """The memory as it was when the episode began."""
    policy: Policy
    situation: Situation
    history: tuple[str, ...] = ()

    @cached_property
    def guard(self) -> Guard:
        return Guard(self.policy, self.situation)

    @cached_property
    def rules(self) -> dict[str, StoredRule]:
        policy = self.policy
        return {rule.id: rule for rule in (*policy.constraints, *policy.enforced, *policy.shadow)}


class Stages:
    def __init__(self, snapshot: Callable[[], Snapshot], actor: str) -> None:
        self._snapshot = snapshot
        self._actor = actor
        self._latest: dict[str, Stage] = {}
        self._lock = threading.Lock()

    def get(self, state: AgentState) -> Stage:
        history = tuple(step["action"] for step in state["steps"])
        stage = self._latest.get(state["key"])
        if stage is not None and stage.history == history:
            return stage
        if stage is None or stage.history != history[: len(stage.history)]:
            settings, snapshot = Settings().but(**state["settings"]), self._snapshot()
            policy = policy_for(snapshot, settings, self._actor, retry=state["attempt"] > 1)
            stage = Stage(settings, snapshot, policy, Situation.at_start(state["start"]))
        situation = stage.situation
        for step in state["steps"][len(stage.history) :]:
            situation = situation.after(step["action"], step["result"])
        stage = replace(stage, situation=situation, history=history)
        with self._lock:
            self._latest[state["key"]] = stage
            if len(self._latest) > MAX_STAGES:
                del self._latest[next(iter(self._latest))]
        return stage

    def drop(self, key: str) -> None:
        with self._lock:
            self._latest.pop(key, None)


def policy_for(snapshot: Snapshot, settings: Settings, actor: str, retry: bool = False) -> Policy:
    """Sort the memory's executable rules by the power that they have under these settings."""
    active = [rule for rule in snapshot.executable if rule.active]
    if not settings.guard:
        return Policy(shadow=in_order(active))
    constraints = in_order(rule for rule in active if rule.constraint)
    if settings.only is not None:
        return Policy(constraints, in_order(settings.only))
    # A retry happens anyway, and only where replay is safe, so it tries new rules for free.
    on_trial = retry and settings.learn == "rules" and settings.gate

    def enforced(rule: StoredRule) -> bool:
        if settings.enforce not in ("all", rule.effect):
            return False
        if rule.approved:
            return rule.status == "enforced"
        if settings.review:
            return False
        if rule.status != "enforced":
            return on_trial and rule.actor == actor and not benched(rule)
        # What keeps a weak actor on track can hobble a strong one.
        return rule.effect == "forbid" or rule.actor in ("", actor) or settings.trust_rules

    learned = in_order(rule for rule in active if not rule.constraint)
    return Policy(
        constraints,
        [rule for rule in learned if enforced(rule)],
        [rule for rule in learned if not enforced(rule)],
    )


def shown(rule: StoredRule) -> Shown:
    return Shown(
        revision=rule.revision,
        text=rule.text,
        effect=rule.effect,
        action=rule.action,
        when=rule.when,
        status=rule.status,
    )
