"""An experiment before it is played: its runs, what they would cost, and its folder.

The folder holds ordinary runs, each with a label beside it.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from mpr.config import Config, load_config, models_from
from mpr.environment import Task, tasks_of, traits_of
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError, StorageError
from mpr.experiments.protocol import (
    BUILT_IN,
    TRAININGS,
    Method,
    Protocol,
    read_protocol,
    settings_of,
)
from mpr.files import write_whole
from mpr.models.spec import IN_PROCESS, MODEL_FREE, ModelConfig, provider_of
from mpr.records import Json, Role, Usage, add_usage
from mpr.runs.folder import HEADER, Run
from mpr.runs.runner import MODEL_FREE_REFLECTIONS, MODEL_FREE_ROUNDS, MODEL_ROUNDS, select_tasks
from mpr.settings import Settings

# Round guesses, in tokens, for a text game and a model that does not think at length.
OPENING, TURN, REPLY, LEARNER_PROMPT, LEARNER_REPLY = 500, 70, 30, 1500, 200
SHORT_EPISODE, PLAN = 15, 80
ASSUMPTIONS = (
    f"Low: every task is won at once, in {SHORT_EPISODE} steps. High: every attempt is lost at the "
    f"step limit. Both guess {OPENING} tokens of opening prompt, {TURN} more a step and {REPLY} a "
    "reply. Rejected proposals, trials and a model's thinking come on top."
)
MANIFEST = "experiment.json"


Phase = Literal["training", "test"]
Models = Mapping[Role, ModelConfig | None]


@dataclass(frozen=True)
class PlannedRun:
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
class ExperimentPlan:
    name: str
    protocol: Protocol
    config: Config
    parts: list[PlannedRun]
    skipped: dict[str, str]
    """Methods that do not apply, with the reason."""
    ray: str | None = None
    """From the flag alone, since it moves the experiment's memories to a server."""


def make_plan(name: str, flags: Mapping[str, Any]) -> ExperimentPlan:
    config = load_config({k: v for k, v in flags.items() if k in Config.model_fields})
    if config.role("actor") is None:
        raise InputError("No model is named. Pass --model lexical, local or provider:name.")
    protocol = _under_flags(name, flags, config)
    data = config.data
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
    parts: list[PlannedRun] = []
    for seed in range(protocol.seed or 0, (protocol.seed or 0) + protocol.seeds):
        shared = protocol.shared_settings().but(seed=seed)
        known, unseen = split_tasks(protocol, training_pool, pool, seed)
        models = _models(Method(), config)
        study = PlannedRun("training", "", Method(), models, shared, train, known, protocol.rounds)
        exam = PlannedRun("test", "", Method(), models, shared, test, unseen, protocol.attempts)
        parts += _parts(methods, study, exam, config, name == "paper")
    return ExperimentPlan(name, protocol, config, parts, skipped, flags.get("ray"))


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
    methods: Mapping[str, Method],
    study: PlannedRun,
    exam: PlannedRun,
    config: Config,
    as_paper: bool,
) -> Iterator[PlannedRun]:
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
    models = models_from(config)
    if method.actor:
        # As if by --actor-model, so that the address and key of another model stay behind.
        models["actor"] = config.but(actor_model=method.actor).role("actor")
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


class CostEstimate(BaseModel):
    """One method or training, summed over seeds."""

    phase: str
    method: str
    tasks: int = 0
    low: Usage = add_usage()
    high: Usage = add_usage()


def estimate(plan: ExperimentPlan) -> list[CostEstimate]:
    found: dict[tuple[str, str], CostEstimate] = {}
    for part in plan.parts:
        key = (part.phase, part.name)
        each = found.setdefault(key, CostEstimate(phase=part.phase, method=part.name))
        each.tasks += len(part.tasks)
        each.low = add_usage(each.low, *_usages(part, losing=False))
        each.high = add_usage(each.high, *_usages(part, losing=True))
    return list(found.values())


def _usages(part: PlannedRun, losing: bool) -> Iterator[Usage]:
    settings, free, tasks = part.settings, part.actor in MODEL_FREE, len(part.tasks)
    rounds = (part.rounds or (MODEL_FREE_ROUNDS if free else MODEL_ROUNDS)) if losing else 1
    steps = settings.max_steps if losing else min(SHORT_EPISODE, settings.max_steps)
    recalls = part.method.rules != "none" or part.method.placebo_for or settings.learn == "rules"
    rules = settings.recall_tokens if recalls and settings.guidance else 0
    rules += PLAN * settings.plans
    calls = tasks * rounds * steps * (2 if settings.critique else 1)
    yield _usage(part.models["actor"], calls, OPENING + rules + TURN * (steps - 1) // 2, REPLY)
    prompt = LEARNER_PROMPT + TURN * steps // 2
    if losing and settings.learn == "lessons":
        yield _usage(part.models["reflector"], tasks * (rounds - 1), prompt, LEARNER_REPLY)
    if losing and settings.learn == "rules":
        losses = rounds * (min(tasks, MODEL_FREE_REFLECTIONS) if free else tasks)
        yield _usage(part.models["reflector"], losses, prompt, LEARNER_REPLY)
        yield _usage(part.models["distiller"], losses, prompt, LEARNER_REPLY)


def _usage(model: ModelConfig | None, calls: int, read: int, written: int) -> Usage:
    if model is None or model.model in MODEL_FREE or not calls:
        return add_usage()
    cost = 0.0 if provider_of(model.model) in IN_PROCESS else None
    if model.input_price is not None and model.output_price is not None:
        cost = calls * (read * model.input_price + written * model.output_price) / 1e6
    return Usage(calls=calls, input_tokens=calls * read, output_tokens=calls * written, cost=cost)


class Label(BaseModel):
    """What a run is to its experiment. One file a run, so that arms can be played side by side."""

    phase: Phase
    method: str
    place: int = 0
    """Orders the tables: built-in methods, then arms as the protocol lists them."""
    seed: int
    rules: str
    """Where its rules came from, in words."""
    training: str | None = None
    given: bool = False
    """Its rules were made outside the experiment."""
    command: str


def run_path(out: Path, seed: int, phase: Phase, name: str) -> Path:
    return out / f"seed-{seed}" / phase / name


def memory_path(out: Path, seed: int, training: str) -> Path:
    return out / f"seed-{seed}" / "memory" / training


def claim(out: Path, plan: ExperimentPlan) -> None:
    """Start the folder, or check that its runs and the planned ones can share a table."""
    actor = plan.config.role("actor")
    identity = plan.protocol.model_dump(exclude={"methods", "arms", "seed", "seeds", "settings"})
    identity |= {"protocol": Path(plan.name).name, "actor": actor and actor.model}
    identity |= plan.protocol.shared_settings().model_dump(exclude={"attempts"})
    if out.exists() and not (out / MANIFEST).exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an experiment. Name a new or empty folder.")
    if not any(out.glob(f"seed-*/*/*/{HEADER}")):
        write_file(out / MANIFEST, json.dumps(identity, indent=1))
    changes = [
        f"{key} was {json.dumps(old)}, now {json.dumps(identity.get(key))}"
        for key, old in manifest(out).items()
        if old != identity.get(key)
    ]
    if changes:
        raise InputError(
            f"{out} holds an experiment with other settings: {'; '.join(changes)}. "
            "Repeat its settings to go on with it, or use another --out."
        )


def manifest(out: Path) -> Json:
    try:
        return dict(json.loads((out / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise InputError(f"{out} has no readable {MANIFEST}. Name an experiment's --out.") from None


def write_label(out: Path, label: Label) -> None:
    path = run_path(out, label.seed, label.phase, label.method).with_suffix(".json")
    if not path.exists():
        write_file(path, label.model_dump_json(indent=1))


def labelled_runs(out: Path) -> list[tuple[Label, Run]]:
    found = []
    for path in sorted(out.glob("seed-*/*/*.json")):
        if (path.with_suffix("") / HEADER).exists():
            try:
                label = Label.model_validate_json(path.read_bytes())
            except ValidationError:
                raise InputError(f"{path} is damaged. Delete it and repeat the command.") from None
            found.append((label, Run(path.with_suffix(""))))
    return sorted(found, key=lambda each: each[0].seed)


def write_file(path: Path, content: str | bytes) -> None:
    try:
        write_whole(path, content.encode() if isinstance(content, str) else content, parents=True)
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. Mend that, then repeat the command."
        ) from error
