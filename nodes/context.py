"""The live objects that nodes work with. None of them is in the state."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from mpr.environment import Environment, Traits, tasks_of, traits_of
from mpr.environments.loading import EnvironmentSpec
from mpr.environments.sessions import Sessions
from mpr.errors import InputError
from mpr.memory.learning.ledger import Commit
from mpr.memory.rules.facts import Trail
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.snapshot import Snapshot
from mpr.models.budget import Budget
from mpr.models.chat import Chat, open_chat
from mpr.models.spec import MODEL_FREE
from mpr.nodes.position import Position, Positions
from mpr.nodes.state import AgentState
from mpr.records import Episode, Role
from mpr.settings import Settings
from mpr.spec import ROLES, AgentSpec, MemorySpec, name_of

Recorder = Callable[[Episode, Snapshot, Commit | None], None]


@dataclass(eq=False)
class Context:
    spec: AgentSpec
    """What the rest was opened from."""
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

    @classmethod
    def open(cls, spec: AgentSpec, budget: Budget | None = None) -> "Context":
        """Check the models' keys and open the memory. No model is called."""
        if spec.models.get("actor") is None:
            raise InputError(
                "No model is named. Pass --model local (no key needed), --model lexical (no model "
                "at all) or --model provider:name, or set `model` in mpr.toml."
            )
        roles = ROLES if spec.settings.learn != "off" else ROLES[:1]
        chats = {role: _chat(spec, role, budget) for role in roles}
        reflector, distiller = chats.get("reflector"), chats.get("distiller")
        if spec.settings.learn == "rules" and not (reflector and distiller):
            reflector = distiller = reflector or distiller
        environment, memory = spec.environment, spec.memory
        context = cls(
            spec,
            environment.load() if isinstance(environment, EnvironmentSpec) else environment,
            chats["actor"] or name_of(spec.models["actor"]),
            reflector,
            distiller,
            memory.open() if isinstance(memory, MemorySpec) else memory,
            spec.settings,
            budget,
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


def _chat(spec: AgentSpec, role: Role, budget: Budget | None) -> Chat | None:
    model = spec.models.get(role)
    if model is None or name_of(model) in MODEL_FREE:
        return None
    return open_chat(model, budget=budget, cache=spec.reply_cache)
