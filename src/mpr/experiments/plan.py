"""From a protocol and the user's models to the list of runs. Nothing is played here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from mpr.config import Config, ModelConfig, load_config
from mpr.environment import Task, tasks_of, traits_of
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError
from mpr.experiments.methods import TRAININGS, Method, settings_of
from mpr.experiments.protocol import BUILT_IN, Protocol, read_protocol
from mpr.models.spec import MODEL_FREE
from mpr.records import Role
from mpr.runs.selection import select_tasks
from mpr.settings import Settings
from mpr.spec import ROLES

Phase = Literal["training", "test"]
Models = Mapping[Role, ModelConfig | None]


@dataclass(frozen=True)
class Part:
    """One run of an experiment."""

    phase: Phase
    name: str
    method: Method
    models: Models
    settings: Settings
    environment: EnvironmentSpec
    tasks: list[Task]
    rounds: int | None
    """None leaves it to the actor's default for training."""

    @property
    def actor(self) -> str:
        return _name(self.models["actor"])


@dataclass(frozen=True)
class Plan:
    name: str
    protocol: Protocol
    config: Config
    parts: list[Part]
    skipped: dict[str, str]
    """Methods that do not apply, with the reason."""
    ray: str | None = None
    """From the flag alone, since it moves the experiment's memories to a server."""


def make_plan(name: str, flags: Mapping[str, Any]) -> Plan:
    config = load_config({k: v for k, v in flags.items() if k in Config.model_fields})
    if config.role("actor") is None:
        raise InputError("No model is named. Pass --model lexical, local or provider:name.")
    protocol = _under_flags(name, flags, config)
    data = config.data and config.data.absolute()
    test = EnvironmentSpec(env=protocol.env, data=data, split=protocol.test_split)
    train = EnvironmentSpec(env=protocol.env, data=data, split=protocol.train_split, training=True)
    if protocol.one_pool:
        train = test
    chosen, environment = protocol.chosen(), test.load()
    safe, pool = traits_of(environment).replay_safe, tasks_of(environment)
    skipped = {
        key: reason
        for key, method in chosen.items()
        if (reason := _why_not(method, protocol.shared_settings(), _models(method, config), safe))
    }
    methods = {key: method for key, method in chosen.items() if key not in skipped}
    if not methods:
        key, reason = next(iter(skipped.items()))
        raise InputError(f"No method applies: `{key}` {reason}. Change --methods or --model.")
    trains = any(method.training for method in methods.values())
    training_pool = pool if protocol.one_pool else tasks_of(train.load()) if trains else []
    parts: list[Part] = []
    for seed in range(protocol.seed or 0, (protocol.seed or 0) + protocol.seeds):
        shared = protocol.shared_settings().but(seed=seed)
        known, unseen = split_tasks(protocol, training_pool, pool, seed)
        models = _models(Method(), config)
        study = Part("training", "", Method(), models, shared, train, known, protocol.rounds)
        exam = Part("test", "", Method(), models, shared, test, unseen, protocol.attempts)
        parts += _parts(methods, study, exam, config, name == "paper")
    return Plan(name, protocol, config, parts, skipped, flags.get("ray"))


def split_tasks(
    protocol: Protocol, training_pool: list[Task], test_pool: list[Task], seed: int
) -> tuple[list[Task], list[Task]]:
    """One seed's training tasks and test tasks, which never overlap."""
    known = select_tasks(training_pool, protocol.train_tasks, seed=seed) if training_pool else []
    skip = len(known) if protocol.one_pool else 0
    if skip and skip >= len(test_pool):
        raise InputError(f"Training takes all {skip} tasks. Lower --train-tasks to leave a test.")
    unseen = select_tasks(test_pool, protocol.test_tasks, seed=seed, skip=skip)
    if both := sorted({task.id for task in known} & {task.id for task in unseen}):
        raise InputError(
            f"{len(both)} tasks are in both training and test, such as `{both[0]}`. Name two "
            "separate splits, or set one_pool = true and train_tasks to divide one."
        )
    return known, unseen


def _under_flags(name: str, flags: Mapping[str, Any], config: Config) -> Protocol:
    """Flags come first, then the protocol, then MPR_* and mpr.toml."""
    protocol = read_protocol(name)
    steps = flags.get("max_steps") or protocol.settings.get("max_steps") or config.max_steps
    protocol = protocol.but(
        env=protocol.env or config.env or ("alfworld" if name in BUILT_IN else None),
        seed=config.seed if protocol.seed is None else None,
        settings=protocol.settings | ({"max_steps": steps} if steps else {}),
    )
    if protocol.one_pool and protocol.train_split:
        raise InputError(f"{name}: one_pool divides test_split. Remove train_split, or one_pool.")
    return protocol.but(**{key: flags.get(key) for key in Protocol.model_fields})


def _parts(
    methods: Mapping[str, Method], study: Part, exam: Part, config: Config, as_paper: bool
) -> Iterator[Part]:
    trained: set[str] = set()
    for name, method in methods.items():
        if (training := method.training) and training not in trained:
            trained.add(training)
            settings = study.settings.but(**TRAININGS[training], learn="rules")
            yield replace(study, name=training, settings=settings)
        settings = settings_of(method, exam.settings)
        if as_paper and name == "reflexion":  # The paper's Table 2 has it on the training tasks.
            yield replace(study, name=name, method=method, settings=settings)
        yield replace(
            exam,
            name=name,
            method=method,
            models=_models(method, config),
            settings=settings,
            rounds=exam.rounds if method.retries else 1,
        )


def _models(method: Method, config: Config) -> Models:
    models = {role: config.role(role) for role in ROLES}
    if method.actor:
        # As if by --actor-model, so that the address and key of another model stay behind.
        first = config.sources[0].model_copy(update={"actor_model": method.actor})
        changed = config.model_copy(update={"sources": (first, *config.sources[1:])})
        models["actor"] = changed.role("actor")
    return models


def _why_not(method: Method, shared: Settings, models: Models, replay_safe: bool) -> str | None:
    settings, actor = settings_of(method, shared), _name(models["actor"])
    free = {role: _name(model) in (*MODEL_FREE, "") for role, model in models.items()}
    if free["actor"] and (method.needs_model or settings.critique or settings.learn == "lessons"):
        return f"needs a prompt, and the {actor} actor reads none"
    if settings.learn == "lessons" and free["reflector"]:
        return "needs a model as the reflector"
    if method.rules == "mpr" and free["reflector"] and free["distiller"]:
        return "needs a model that writes rules"
    if method.rules == "ours-plans" and not replay_safe:
        return "shortens wins by replay, and this environment is not replay-safe"
    if method.retries and not replay_safe:
        return "repeats tasks, and this environment is not replay-safe"
    return None


def _name(model: ModelConfig | None) -> str:
    return model.model if model else ""
