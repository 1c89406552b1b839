"""The live objects that the agent graph's nodes work with. None of them is in the state."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from mpr.config import ROLES, Config, models_from
from mpr.conversations.values import Uncheckable
from mpr.environment import Environment, Traits, tasks_of, traits_of
from mpr.environments.loading import EnvironmentSpec, Sessions
from mpr.errors import InputError
from mpr.memory.learning.ledger import Commit
from mpr.memory.rules.action_filter import ActionFilter
from mpr.memory.rules.game_facts import Situation, Trail
from mpr.memory.rules.power import Policy, policy_for
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.snapshot import Snapshot
from mpr.models.budget import Budget
from mpr.models.chat import Chat, open_chat
from mpr.models.spec import ModelConfig, is_model_free
from mpr.models.wrapped import Model, model_name, reply_settings
from mpr.nodes.state import AgentState, settings_of
from mpr.records import Episode, Json, Rejection, Role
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
    def guard(self) -> ActionFilter:
        return ActionFilter(self.policy, self.situation)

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


Recorder = Callable[[Episode, Snapshot, Commit | None], None]


@dataclass(eq=False)
class Context:
    environment: Environment
    actor: Chat | str
    """A model, or the name of a model-free actor."""
    reflector: Chat | None = None
    distiller: Chat | None = None
    memory: RuleMemory | None = None
    settings: Settings = field(default_factory=Settings)
    """For runs that bring none of their own."""
    budget: Budget | None = None
    record: Recorder | None = None
    """Told of each episode that the agent graph plays on its own."""
    on_step: Callable[[], None] | None = None
    wins: deque[Trail] = field(default_factory=lambda: deque(maxlen=50))
    """Recent wins of the agent graph on its own, for back-tests."""
    solved: set[str] = field(default_factory=set)
    """All the tasks that it has won."""
    source: Json = field(default_factory=lambda: {"environment": None, "models": {}, "replies": {}})
    """Where the environment and the models came from, for a run's header. It holds no secret."""
    reopen: "Callable[..., Context] | None" = None
    """Opens the same again, with a `budget`. It can be sent to another machine."""

    @classmethod
    def open(
        cls,
        config: Config,
        settings: Settings,
        *,
        environment: Environment | EnvironmentSpec | None = None,
        models: Mapping[Role, Model | None] | None = None,
        memory: RuleMemory | None = None,
        frozen: bool | None = None,
        budget: Budget | None = None,
    ) -> "Context":
        """The one way to open an agent. It checks the models' keys, and calls no model.

        What is not given is opened from `config`. Unless `frozen` says otherwise, that memory is
        frozen, and the split is the one for evaluation, if the settings learn nothing.
        """
        frozen = settings.learn == "off" if frozen is None else frozen
        models = models_from(config) if models is None else models
        budget = budget or config.budget()
        if environment is None:
            environment = EnvironmentSpec.of(config, training=not frozen)
        if (actor := models.get("actor")) is None:
            raise InputError(
                "No model is named. Pass --model local (no key needed), --model lexical (no model "
                "at all) or --model provider:name, or set `model` in mpr.toml."
            )
        chats = {
            role: open_chat(model, budget=budget, cache=config.reply_cache)
            for role in (ROLES if settings.learn != "off" else ROLES[:1])
            if (model := models.get(role)) is not None and not is_model_free(model)
        }
        reflector, distiller = chats.get("reflector"), chats.get("distiller")
        if settings.learn == "rules" and not (reflector and distiller):
            reflector = distiller = reflector or distiller
        given: Json = {"environment": environment, "models": models, "memory": memory}
        context = cls(
            environment.load() if isinstance(environment, EnvironmentSpec) else environment,
            chats.get("actor") or model_name(actor),
            reflector,
            distiller,
            config.open_memory(frozen) if memory is None and config.memory else memory,
            settings,
            budget,
            source=_source(environment, models),
            reopen=partial(cls.open, config, settings, frozen=frozen, **given),
        )
        context.snapshot()
        return context

    @cached_property
    def traits(self) -> Traits:
        return traits_of(self.environment)

    @cached_property
    def task_ids(self) -> list[str]:
        return [task.id for task in tasks_of(self.environment)]

    def __post_init__(self) -> None:
        self.sessions = Sessions(self.environment, self.traits)
        self._positions = Positions(self.snapshot, self.actor_name, self.traits)

    @property
    def actor_name(self) -> str:
        return self.actor if isinstance(self.actor, str) else self.actor.name

    @property
    def can_learn(self) -> bool:
        return self.memory is not None and not self.memory.frozen

    def snapshot(self) -> Snapshot:
        return Snapshot.empty() if self.memory is None else self.memory.snapshot()

    def position(self, state: AgentState) -> Position:
        return self._positions.get(state)

    def release(self, state: AgentState) -> None:
        self.sessions.close(state["key"])
        self._positions.drop(state["key"])


def _source(environment: object, models: Mapping[Role, Model | None]) -> Json:
    named = {role: model for role, model in models.items() if model}
    spec = environment if isinstance(environment, EnvironmentSpec) else None
    return {
        "environment": spec and spec.model_dump(mode="json"),
        "models": {role: _public(model) for role, model in named.items()},
        "replies": {
            role: reply_settings(model) for role, model in named.items() if not is_model_free(model)
        },
    }


def _public(model: Model) -> Json | None:
    """A model's settings without its address or extra fields, which may hold a secret."""
    if not isinstance(model, str | ModelConfig):
        return None
    config = ModelConfig(model=model) if isinstance(model, str) else model
    return config.model_dump(mode="json", exclude={"base_url", "extra_body"}, exclude_unset=True)
