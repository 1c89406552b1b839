"""What an agent is made of, by name. `Context.open` turns it into live objects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from mpr.config import Config, ModelConfig
from mpr.environment import Environment
from mpr.environments.loading import EnvironmentSpec
from mpr.memory.recall.embedding import open_embeddings
from mpr.memory.store.memory import RuleMemory
from mpr.models.spec import MODEL_FREE
from mpr.models.wrapped import Model as Model
from mpr.models.wrapped import reply_settings
from mpr.records import Json, Role
from mpr.settings import Settings

ROLES: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True)
class MemorySpec:
    location: str
    namespace: str = "default"
    embedder: ModelConfig | None = None
    frozen: bool = False

    def open(self) -> RuleMemory:
        embeddings = open_embeddings(self.embedder)
        return RuleMemory(
            self.location, namespace=self.namespace, embeddings=embeddings, frozen=self.frozen
        )


@dataclass(frozen=True)
class AgentSpec:
    """What a run plays with. Made of specs alone, it can be sent to another machine."""

    environment: Environment | EnvironmentSpec
    models: Mapping[Role, Model | None]
    memory: RuleMemory | MemorySpec | None = None
    settings: Settings = field(default_factory=Settings)
    reply_cache: Path | None = None

    def source(self) -> Json:
        """What a fork needs in order to play on from a run folder."""
        spec = self.environment if isinstance(self.environment, EnvironmentSpec) else None
        return {
            "environment": spec and spec.model_dump(mode="json"),
            "models": {role: _public(model) for role, model in self.models.items() if model},
            "replies": {
                role: reply_settings(model)
                for role, model in self.models.items()
                if model and name_of(model) not in MODEL_FREE
            },
        }


def models_from(config: Config) -> dict[Role, Model | None]:
    return {role: config.role(role) for role in ROLES}


def memory_from(config: Config, frozen: bool) -> MemorySpec | None:
    if config.memory is None:
        return None
    return MemorySpec(config.memory, config.namespace or "default", config.embedder, frozen)


def name_of(model: Model | None) -> str:
    return (
        model.model if isinstance(model, ModelConfig) else model if isinstance(model, str) else ""
    )


def _public(model: Model) -> Json | None:
    """A model's settings without its address or extra fields, which may hold a secret."""
    if not isinstance(model, str | ModelConfig):
        return None
    config = ModelConfig(model=model) if isinstance(model, str) else model
    return config.model_dump(mode="json", exclude={"base_url", "extra_body"}, exclude_unset=True)
