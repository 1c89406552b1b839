"""The three ways in from Python: a graph, a training run and an evaluation."""

from pathlib import Path
from typing import Any

from langgraph.types import Checkpointer

from mpr.config import Config
from mpr.environment import Environment, require_environment, tasks_of
from mpr.errors import InputError
from mpr.graphs.agent import agent_graph
from mpr.graphs.compiled import Graph
from mpr.memory.store.memory import RuleMemory
from mpr.models.budget import Budget
from mpr.models.wrapped import Model
from mpr.nodes.context import Context
from mpr.nodes.state import SHOWN, AgentOutput, input_with
from mpr.runs.folder import Summary
from mpr.runs.runner import Recording, Runner, agent_header, select_tasks, training_schedule
from mpr.settings import Settings, preset_settings

Memory = RuleMemory | str | Path
INTERNAL_SETTINGS = ("only", "profile")
TASKS_OFFERED = 50
"""As a tool, the graph sends them with each prompt of its host."""


def build_agent(
    environment: Environment,
    model: Model,
    memory: Memory | None = None,
    *,
    actor_model: Model | None = None,
    out: str | Path | None = None,
    checkpointer: Checkpointer = None,
    **settings: Any,
) -> Graph:
    """The agent graph. Its input is `{"task": id}`, and it learns unless the memory is frozen.

    `out` names a run folder to which each episode is added, for `mpr debug`.
    """
    context = _open(environment, model, actor_model, memory, _settings(Settings(), settings))
    if out is not None:
        context.record = Recording(Path(out), agent_header(context))
    return agent_graph(
        lambda _: context,
        input_schema=input_with([task.id for task in tasks_of(environment)], TASKS_OFFERED),
        output_schema=AgentOutput,
        checkpointer=checkpointer,
        shown=SHOWN,
    )


def train(
    environment: Environment,
    model: Model,
    memory: Memory,
    *,
    actor_model: Model | None = None,
    tasks: int | None = None,
    rounds: int | None = None,
    mine: bool | None = None,
    trials: int | None = None,
    preset: str | None = None,
    workers: int = 1,
    max_tokens: int | None = None,
    out: str | Path | None = None,
    **settings: Any,
) -> Summary:
    """Play the tasks in rounds, and learn rules into the memory. The same `out` resumes."""
    _check_counts(tasks=tasks, rounds=rounds, trials=trials, workers=workers)
    chosen = _settings(preset_settings(preset, training=True), settings)
    context = _open(environment, model, actor_model, memory, chosen, max_tokens)
    schedule = training_schedule(context, workers, rounds=rounds, mine=mine, trials=trials)
    selected = select_tasks(tasks_of(environment), tasks, seed=chosen.seed)
    return Runner(context, selected, schedule, workers).play(Path(out) if out else None)


def evaluate(
    environment: Environment,
    model: Model,
    memory: Memory | None,
    *,
    tasks: int | None = None,
    preset: str | None = None,
    workers: int = 1,
    max_tokens: int | None = None,
    out: str | Path | None = None,
    **settings: Any,
) -> Summary:
    """Play each task once, writing nothing to the memory. `memory=None` plays without rules."""
    _check_counts(tasks=tasks, workers=workers)
    chosen = _settings(preset_settings(preset, training=False), settings).but(learn="off")
    context = _open(environment, model, None, memory, chosen, max_tokens)
    if context.memory is not None:
        context.memory.require()
    selected = select_tasks(tasks_of(environment), tasks, seed=chosen.seed)
    return Runner(context, selected, workers=workers).play(Path(out) if out else None)


def _settings(base: Settings, given: dict[str, Any]) -> Settings:
    known = [name for name in Settings.model_fields if name not in INTERNAL_SETTINGS]
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"Unknown setting `{unknown[0]}`. Known: {', '.join(known)}.")
    return base.but(**given)


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        least = 0 if name == "trials" else 1
        if count is not None and (not isinstance(count, int) or count < least):
            raise InputError(f"`{name}` must be a whole number, {least} or more.")


def _open(
    environment: Environment,
    model: Model,
    actor_model: Model | None,
    memory: Memory | None,
    settings: Settings,
    max_tokens: int | None = None,
) -> Context:
    if isinstance(memory, str | Path):
        memory = RuleMemory(memory, frozen=settings.learn == "off")
    actor = model if actor_model is None else actor_model
    return Context.open(
        Config(),
        settings,
        environment=require_environment(environment),
        models={"actor": actor, "reflector": model, "distiller": model},
        memory=memory,
        budget=Budget(max_tokens),
    )
