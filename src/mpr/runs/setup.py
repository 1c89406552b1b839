"""From names and settings to the live objects of a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from langchain_core.language_models import BaseChatModel

from mpr.config import Config, ModelConfig
from mpr.environment import Environment
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError
from mpr.memory.recall.embedding import open_embeddings
from mpr.memory.store.memory import RuleMemory
from mpr.models.budget import Budget
from mpr.models.chat import Chat, open_chat
from mpr.models.lexical import CHOOSERS
from mpr.nodes.kit import Kit
from mpr.records import Json, Role
from mpr.settings import Settings

Model = str | ModelConfig | BaseChatModel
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
class Setup:
    """What a run plays with. Made of specs alone, it can be sent to another machine."""

    environment: Environment | EnvironmentSpec
    models: Mapping[Role, Model | None]
    memory: RuleMemory | MemorySpec | None = None
    settings: Settings = field(default_factory=Settings)
    reply_cache: Path | None = None

    def open(self, budget: Budget | None = None) -> Kit:
        """Check the models' keys and open the memory. No model is called."""
        if self.models.get("actor") is None:
            raise InputError(
                "No model is named. Pass --model local (no key needed), --model lexical (no model "
                "at all) or --model provider:name, or set `model` in mpr.toml."
            )
        roles = ROLES if self.settings.learn != "off" else ROLES[:1]
        chats = {role: self._chat(self.models.get(role), budget) for role in roles}
        reflector, distiller = chats.get("reflector"), chats.get("distiller")
        if self.settings.learn == "rules" and not (reflector and distiller):
            reflector = distiller = reflector or distiller
        environment, memory = self.environment, self.memory
        kit = Kit(
            environment.load() if isinstance(environment, EnvironmentSpec) else environment,
            chats["actor"] or name_of(self.models["actor"]),
            reflector,
            distiller,
            memory.open() if isinstance(memory, MemorySpec) else memory,
            self.settings,
        )
        kit.snapshot()
        return kit

    def source(self) -> Json:
        """What a fork needs in order to play on from a run folder."""
        spec = self.environment if isinstance(self.environment, EnvironmentSpec) else None
        return {
            "environment": spec and spec.model_dump(mode="json"),
            "models": {role: _public(model) for role, model in self.models.items() if model},
        }

    def _chat(self, model: Model | None, budget: Budget | None) -> Chat | None:
        if model is None or name_of(model) in CHOOSERS:
            return None
        return open_chat(model, budget=budget, cache=self.reply_cache)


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
    if isinstance(model, BaseChatModel):
        return None
    config = ModelConfig(model=model) if isinstance(model, str) else model
    return config.model_dump(mode="json", exclude={"base_url", "extra_body"}, exclude_unset=True)
