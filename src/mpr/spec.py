"""A memory by name. Nothing new should use it: `Config.open_memory` does the same."""

from dataclasses import dataclass

from mpr.config import models_from as models_from  # MOVED
from mpr.memory.recall.embedding import open_embeddings
from mpr.memory.store.memory import RuleMemory
from mpr.models.spec import ModelConfig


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
