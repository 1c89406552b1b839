"""The environment and the actor of a recorded episode, opened once for any number of forks."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings

from mpr.environment import Environment
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError
from mpr.memory.recall.embedding import open_embeddings
from mpr.memory.store.memory import RuleMemory
from mpr.models.budget import Budget
from mpr.models.spec import MODEL_FREE
from mpr.nodes.context import Context
from mpr.records import Episode
from mpr.rule import StoredRule
from mpr.runs.fork_spec import ForkSpec
from mpr.settings import Settings
from mpr.spec import AgentSpec, Model, name_of


class Replayer:
    def __init__(
        self,
        original: Episode,
        environment: Environment | EnvironmentSpec,
        actor: Model,
        embeddings: Embeddings | None = None,
        budget: Budget | None = None,
        on_step: Callable[[], None] | None = None,
    ) -> None:
        # `learn` stays, since it decides what a retry enforces. Nobody commits a fork's job.
        settings = Settings.from_json(original["settings"]).but(reflect=False, plans=0)
        if name_of(actor) in MODEL_FREE or not settings.guidance:
            embeddings = DeterministicFakeEmbedding(size=2)  # Nothing is recalled: load no model.
        self._embeddings, self.on_step = embeddings, on_step
        spec = AgentSpec(environment, {"actor": actor}, None, settings)
        self._context = Context.open(spec, budget)
        self.actor = self._context.actor_name
        _check_environment(self._context, original)

    @classmethod
    def of(
        cls, original: Episode, spec: ForkSpec, on_step: Callable[[], None] | None = None
    ) -> "Replayer":
        budget = Budget(spec.config.max_tokens, spec.config.max_cost)
        embeddings = open_embeddings(spec.config.embedder)
        return cls(original, spec.environment, spec.actor, embeddings, budget, on_step)

    def with_rules(self, rules: Iterable[StoredRule]) -> tuple[Context, RuleMemory]:
        """A context with a memory of its own. The real one is never opened."""
        memory = RuleMemory(None, embeddings=self._embeddings)
        memory.write(list(rules))
        return replace(self._context, memory=memory), memory


def _check_environment(context: Context, original: Episode) -> None:
    name, task = context.traits.name, original["task"]
    if not context.traits.replay_safe:
        raise InputError(
            f"{name} is not replay-safe, so a fork could repeat what must happen once. "
            "Set `replay_safe = True` on it if playing a task again is harmless."
        )
    fix = "Name the run's own --env and --data."
    if task not in context.task_ids:
        raise InputError(f"{context.traits.label or name} has no task `{task}`. {fix}")
    start = context.sessions.start("check", task)
    context.sessions.close("check")
    # An episode whose environment failed to open has no start.
    if original["start"]["text"] not in ("", start["text"]):
        raise InputError(f"`{task}` now starts differently from the recorded episode. {fix}")
