"""The live objects that nodes work with. None of them is in the state."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from mpr.environment import Environment, Traits, tasks_of, traits_of
from mpr.environments.sessions import Sessions
from mpr.memory.learning.ledger import Commit
from mpr.memory.rules.facts import Trail
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.snapshot import Snapshot
from mpr.models.chat import Chat
from mpr.nodes.stage import Stage, Stages
from mpr.nodes.state import AgentState
from mpr.records import Episode
from mpr.settings import Settings

Recorder = Callable[[Episode, Snapshot, Commit | None], None]


@dataclass(eq=False)
class Kit:
    environment: Environment
    actor: Chat | str
    """A model, or the name of a model-free actor."""
    reflector: Chat | None = None
    distiller: Chat | None = None
    memory: RuleMemory | None = None
    settings: Settings = field(default_factory=Settings)
    """For runs that bring none of their own."""
    record: Recorder | None = None
    """Told of each episode that the agent graph plays on its own."""
    on_step: Callable[[], None] | None = None
    wins: deque[Trail] = field(default_factory=lambda: deque(maxlen=50))
    """Recent wins of the agent graph on its own, for back-tests."""

    @cached_property
    def traits(self) -> Traits:
        return traits_of(self.environment)

    @cached_property
    def task_ids(self) -> list[str]:
        return [task.id for task in tasks_of(self.environment)]

    def __post_init__(self) -> None:
        self.sessions = Sessions(self.environment, self.traits)
        self._stages = Stages(self.snapshot, self.actor_name)

    @property
    def actor_name(self) -> str:
        return self.actor if isinstance(self.actor, str) else self.actor.name

    @property
    def can_learn(self) -> bool:
        return self.memory is not None and not self.memory.frozen

    def snapshot(self) -> Snapshot:
        return Snapshot.empty() if self.memory is None else self.memory.snapshot()

    def stage(self, state: AgentState) -> Stage:
        return self._stages.get(state)

    def release(self, state: AgentState) -> None:
        self.sessions.close(state["key"])
        self._stages.drop(state["key"])
