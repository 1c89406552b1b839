"""From a command's flags, the MPR_* variables and mpr.toml to a run that is ready to play."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mpr.config import Config, load_config
from mpr.environment import Task, tasks_of
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError
from mpr.memory.rules.power import policy_for
from mpr.models.budget import Budget
from mpr.nodes.kit import Kit
from mpr.runs.cluster import RayPlayer
from mpr.runs.players import acts_locally
from mpr.runs.runner import Resources, Watcher, play_run, training_schedule
from mpr.runs.selection import select_tasks
from mpr.runs.setup import Setup, memory_from, models_from
from mpr.runs.summary import Summary
from mpr.settings import Schedule, preset_settings

_SWITCHES = ("guidance", "guard", "show_actions", "constrain", "trust_rules", "review")


@dataclass(frozen=True)
class Request:
    setup: Setup
    kit: Kit
    tasks: list[Task]
    schedule: Schedule
    resources: Resources

    def play(self, out: Path | None, watcher: Watcher | None = None) -> Summary:
        return play_run(
            self.setup, self.kit, self.tasks, self.schedule, out, self.resources, watcher
        )

    def warnings(self) -> Iterator[str]:
        """What a user might not expect of this run."""
        kit, settings, snapshot = self.kit, self.kit.settings, self.kit.snapshot()
        if kit.traits.label.startswith("practice"):
            yield "These are generated practice games. `mpr data download` fetches the real ones."
        if acts_locally(kit) and self.resources.workers > 1 and not self.resources.player:
            yield "The local model answers one prompt at a time, so episodes are played in turn."
        if kit.memory and not kit.can_learn and not any(r.active for r in snapshot.rules.values()):
            yield "The memory holds no active rule, so this plays as with --no-memory."
        if not settings.guard and any(rule.constraint for rule in snapshot.executable):
            yield "The guard is off, so your constraints are not checked."
        trusting = policy_for(
            snapshot.executable, settings.but(trust_rules=True), kit.actor_name
        ).enforced
        if held := len(trusting) - len(
            policy_for(snapshot.executable, settings, kit.actor_name).enforced
        ):
            yield (
                f"{held} prefer rules were earned by another actor, so they only advise. "
                "--trust-rules enforces them."
            )


def prepare(flags: Mapping[str, Any], training: bool) -> Request:
    config = load_config({k: v for k, v in flags.items() if k in Config.model_fields})
    memory = None if flags.get("no_memory") else memory_from(config, frozen=not training)
    if memory is None and not flags.get("no_memory"):
        other = "" if training else ", or --no-memory to play without rules"
        raise InputError(f"No memory is named. Pass --memory FOLDER{other}.")
    given = {name: flags.get(name) for name in _SWITCHES}
    given |= {
        "max_steps": config.max_steps,
        "seed": config.seed,
        "learn": None if training else "off",
    }
    settings = preset_settings(config.preset, training).but(
        **{name: value for name, value in given.items() if value is not None}
    )
    setup = Setup(
        environment_from(config, training),
        models_from(config),
        memory,
        settings,
        config.reply_cache and config.reply_cache.absolute(),
    )
    resources = resources_from(config)
    kit = setup.open(resources.budget)
    tasks = select_tasks(
        tasks_of(kit.environment),
        config.tasks,
        seed=settings.seed,
        skip=flags.get("skip", 0),
        containing=flags.get("task"),
    )
    schedule = Schedule()
    if training:
        limits = {name: flags.get(name) for name in ("mine", "trials", "reflections")}
        schedule = training_schedule(kit, resources.workers, rounds=config.rounds, **limits)
    return Request(setup, kit, tasks, schedule, resources)


def environment_from(config: Config, training: bool) -> EnvironmentSpec:
    data = config.data and config.data.absolute()
    return EnvironmentSpec(env=config.env, data=data, split=config.split, training=training)


def resources_from(config: Config) -> Resources:
    player = partial(RayPlayer, config.ray) if config.ray else None
    return Resources(config.workers or 1, Budget(config.max_tokens, config.max_cost), player)
