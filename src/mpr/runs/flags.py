"""From a command's flags, the MPR_* variables and mpr.toml to a run that is ready to play."""

from collections.abc import Iterator, Mapping
from typing import Any

from mpr.config import Config, load_config
from mpr.environment import tasks_of
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError
from mpr.memory.rules.power import policy_for
from mpr.models.budget import Budget
from mpr.nodes.context import Context
from mpr.runs.players import acts_locally
from mpr.runs.runner import Runner, training_schedule
from mpr.runs.selection import select_tasks
from mpr.settings import Schedule, preset_settings
from mpr.spec import AgentSpec, memory_from, models_from

_SWITCHES = ("guidance", "guard", "show_actions", "constrain", "trust_rules", "review")


def warnings(runner: Runner) -> Iterator[str]:
    """What a user might not expect of this run."""
    context, settings, snapshot = runner.context, runner.context.settings, runner.context.snapshot()
    if context.traits.label.startswith("practice"):
        yield "These are generated practice games. `mpr data download` fetches the real ones."
    if acts_locally(context) and runner.workers > 1 and not runner.ray:
        yield "The local model answers one prompt at a time, so episodes are played in turn."
    if (
        context.memory
        and not context.can_learn
        and not (settings.plans and snapshot.plans)
        and not any(r.active for r in snapshot.rules.values())
    ):
        yield "The memory holds no active rule, so this plays as with --no-memory."
    if settings.plans and not context.traits.replay_safe:
        yield f"{context.traits.name} is not replay-safe, so no plan is kept."
    elif settings.plans and not context.can_learn:
        if isinstance(context.actor, str):
            yield f"The {context.actor} actor reads no prompt, so --plans changes nothing."
        elif not any(plan.environment == context.traits.name for plan in snapshot.plans):
            yield "There is no plan to recall. `mpr train --plans N` keeps them in its memory."
    if not settings.guard and any(rule.constraint for rule in snapshot.executable):
        yield "The guard is off, so your constraints are not checked."
    trusting = policy_for(
        snapshot.executable, settings.but(trust_rules=True), context.actor_name
    ).enforced
    if held := len(trusting) - len(
        policy_for(snapshot.executable, settings, context.actor_name).enforced
    ):
        yield (
            f"{held} prefer rules were earned by another actor, so they only advise. "
            "--trust-rules enforces them."
        )


def prepare(flags: Mapping[str, Any], training: bool) -> Runner:
    config = load_config({k: v for k, v in flags.items() if k in Config.model_fields})
    memory = None if flags.get("no_memory") else memory_from(config, frozen=not training)
    if memory is None and not flags.get("no_memory"):
        other = "" if training else ", or --no-memory to play without rules"
        raise InputError(f"No memory is named. Pass --memory FOLDER{other}.")
    given = {name: flags.get(name) for name in _SWITCHES}
    given |= {
        "max_steps": config.max_steps,
        "seed": config.seed,
        "plans": config.plans,
        "learn": None if training else "off",
    }
    settings = preset_settings(config.preset, training).but(
        **{name: value for name, value in given.items() if value is not None}
    )
    spec = AgentSpec(
        environment_from(config, training),
        models_from(config),
        memory,
        settings,
        config.reply_cache and config.reply_cache.absolute(),
    )
    workers = config.workers or 1
    context = Context.open(spec, budget_from(config))
    tasks = select_tasks(
        tasks_of(context.environment),
        config.tasks,
        seed=settings.seed,
        skip=flags.get("skip", 0),
        containing=flags.get("task"),
    )
    schedule = Schedule()
    if training:
        limits = {name: flags.get(name) for name in ("mine", "trials", "reflections")}
        schedule = training_schedule(context, workers, rounds=config.rounds, **limits)
    return Runner(context, tasks, schedule, workers, config.ray)


def environment_from(config: Config, training: bool) -> EnvironmentSpec:
    data = config.data and config.data.absolute()
    return EnvironmentSpec(env=config.env, data=data, split=config.split, training=training)


def budget_from(config: Config) -> Budget:
    return Budget(config.max_tokens, config.max_cost)
