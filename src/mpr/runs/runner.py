"""Playing a run: its tasks, its players, and the training graph with a folder as its journal."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from random import Random
from typing import Any, cast
from uuid import uuid4

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from mpr.config import Config, load_config
from mpr.environment import Task, tasks_of
from mpr.errors import InputError
from mpr.graphs.agent import agent_graph
from mpr.graphs.training import training_graph
from mpr.memory.learning.ledger import Commit
from mpr.memory.rules.power import policy_for
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.snapshot import Snapshot
from mpr.nodes.context import Context
from mpr.nodes.state import Job, JobInput
from mpr.nodes.training import Player, TrainingContext, TrainingOutput
from mpr.records import Episode, Json
from mpr.rule import digest
from mpr.runs.folder import HEADER, Header, Summary, read_header, summarize
from mpr.runs.journal import RunJournal, new_header
from mpr.settings import Schedule, configured_settings

MODEL_ROUNDS = 5
MODEL_FREE_ROUNDS, MODEL_FREE_TRIALS, MODEL_FREE_REFLECTIONS = 12, 6000, 3
WAIT_SECONDS = 60
_SWITCHES = ("guidance", "guard", "show_actions", "constrain", "trust_rules", "review")


def select_tasks(
    tasks: Sequence[Task],
    count: int | None = None,
    *,
    seed: int = 0,
    skip: int = 0,
    containing: str | None = None,
) -> list[Task]:
    """Take `count` tasks after the first `skip`, from a seeded order in which every prefix holds
    the groups in proportion. So `count=60` and `skip=60` split a set in two."""
    if repeated := [id_ for id_, n in Counter(task.id for task in tasks).items() if n > 1]:
        raise InputError(f"Two tasks have the id `{repeated[0]}`. Give each its own.")
    chosen = [task for task in tasks if (containing or "").lower() in task.id.lower()]
    if not chosen:
        example = f"Ids look like `{tasks[0].id}`." if tasks else "The environment has none."
        raise InputError(f"No task's id contains `{containing or ''}`. {example}")
    if skip >= len(chosen):
        raise InputError(f"Skipping {skip} of {len(chosen)} tasks leaves none. Skip fewer.")
    random, groups = Random(seed), dict[str, list[Task]]()
    for task in sorted(chosen, key=lambda task: task.id):
        groups.setdefault(task.group, []).append(task)
    places: dict[str, float] = {}
    for group in groups.values():
        random.shuffle(group)
        places |= {task.id: (index + 0.5) / len(group) for index, task in enumerate(group)}
    return sorted(chosen, key=lambda task: (places[task.id], task.id))[skip:][:count]


class Abandoned(Exception):
    """Nobody is waiting for this episode any more."""


def acts_locally(context: Context) -> bool:
    """The local model has one slot. Episodes that took turns in it would only wait for each other,
    and have their prompts read again."""
    return not isinstance(context.actor, str) and context.actor.local


class LocalPlayer:
    """Plays jobs side by side in this process. Threads suffice, as they wait for the model."""

    def __init__(
        self, context: Context, workers: int = 1, on_step: Callable[[], None] | None = None
    ):
        self._graph = agent_graph(lambda _: context, input_schema=JobInput, checkpointer=False)
        self._workers = 1 if acts_locally(context) else workers
        self._on_step = on_step
        self._abandoned = False
        context.on_step = self._stepped

    def play(self, job: Job) -> Episode:
        return cast(Episode, self._graph.invoke({"job": job})["episode"])

    def __call__(self, jobs: Iterable[Job]) -> Iterator[Episode]:
        ended: SimpleQueue[Episode | BaseException] = SimpleQueue()
        waiting, in_flight = iter(jobs), 0
        failure: BaseException | None = None
        self._abandoned = False
        try:
            while True:
                for job in islice(waiting, 0 if failure else self._workers - in_flight):
                    # A daemon, so that Ctrl-C does not wait for a model's reply.
                    threading.Thread(target=self._work, args=(job, ended), daemon=True).start()
                    in_flight += 1
                if not in_flight:
                    break
                result = ended.get()
                in_flight -= 1
                if isinstance(result, BaseException):
                    failure = failure or result
                else:
                    yield result
        finally:
            self._abandoned = in_flight > 0
        if failure:
            raise failure

    def _work(self, job: Job, ended: "SimpleQueue[Episode | BaseException]") -> None:
        try:
            ended.put(self.play(job))
        except BaseException as error:
            ended.put(error)

    def _stepped(self) -> None:
        if self._abandoned:
            raise Abandoned
        if self._on_step:
            self._on_step()


class Watcher:
    """Told of a run's progress. This one ignores it, and approves nothing."""

    def began(self, summary: Summary) -> None: ...

    def phase(self, name: str) -> None: ...

    def step(self) -> None: ...

    def episode(self, episode: Episode) -> None: ...

    def review(self, question: Json) -> Any:
        return "none"


def training_schedule(context: Context, workers: int = 1, **given: Any) -> Schedule:
    """The defaults for an actor, under whatever is `given` and not None."""
    free = isinstance(context.actor, str)
    local = not isinstance(context.actor, str) and context.actor.local
    gated = context.settings.gate and context.traits.replay_safe
    defaults = {
        "rounds": (MODEL_FREE_ROUNDS if free and gated else MODEL_ROUNDS)
        if context.traits.replay_safe
        else 1,
        "wave": workers,
        "mine": gated and (free or local),
        # Extra episodes cost nothing with a model-free actor, which loses in the same few ways.
        "trials": MODEL_FREE_TRIALS if free and gated else 0,
        "reflections": MODEL_FREE_REFLECTIONS if free and gated and context.reflector else None,
    }
    return Schedule(**defaults | {key: value for key, value in given.items() if value is not None})


@dataclass(frozen=True)
class Runner:
    """A run that is ready to play. `workers`, `ray` and the context's budget change no result, so
    a resumed run may be given others."""

    context: Context
    tasks: Sequence[Task]
    schedule: Schedule = field(default_factory=Schedule)
    workers: int = 1
    ray: str | None = None
    """A cluster's address, to play there instead of in local threads."""
    charge_earlier: bool = True
    """On resuming, count what the run has spent against the budget."""

    def play(self, out: Path | None = None, watcher: Watcher | None = None) -> Summary:
        """Play the run, or resume the one in `out`."""
        context, watcher = self.context, watcher or Watcher()
        _check(context, self.schedule)
        schedule = _with_first_wave(self.schedule, out)
        header = run_header(context, self.tasks, schedule)
        with ExitStack() as stack:
            # First, so that a player's refusal leaves no folder behind.
            player: Player
            if self.ray:
                from mpr.runs.cluster import RayPlayer  # It builds on this module.

                player = stack.enter_context(closing(RayPlayer(self.ray, context, self.workers)))
            else:
                player = LocalPlayer(context, self.workers, watcher.step)
            folder = out or default_folder(header["command"])
            journal = stack.enter_context(RunJournal(folder, header))
            before = summarize(journal.run)
            if context.budget and self.charge_earlier:
                for usage in before.usage.values():
                    context.budget.spend(usage)
            watcher.began(before)
            journal.on_episode = watcher.episode
            if context.memory is not None and context.can_learn:
                context.memory.write()
            ids = [task.id for task in self.tasks]
            training = TrainingContext(context, player, journal, ids, schedule, watcher.phase)
            result = _train(training, watcher)
            journal.note_rules(context.snapshot())
            stop = result["stop"] or _left_out(result, journal, context)
            journal.append({"type": "end", "stop": stop})
            return summarize(journal.run)


def run_header(context: Context, tasks: Sequence[Task], schedule: Schedule) -> Header:
    learning = context.can_learn and context.settings.learn == "rules"
    version = context.snapshot().version if context.memory else None
    source = context.source
    roles = {"actor": context.actor, "reflector": context.reflector, "distiller": context.distiller}
    sampling = ("temperature", "max_reply_tokens")
    identity = {
        "environment": context.traits.name,
        "label": context.traits.label or context.traits.name,
        "tasks": f"{len(tasks)} tasks ({digest([task.id for task in tasks])[:8]})",
        **{role: getattr(chat, "name", chat) for role, chat in roles.items()},
        "sampling": {
            role: {key: (source["models"].get(role) or {}).get(key) for key in sampling}
            for role, chat in roles.items()
            if chat
        },
        "settings": context.settings.as_json(),
        "schedule": schedule.model_dump(),
        # A frozen memory is its version. One that is being written to can only be its place.
        "memory": _place(context.memory) if learning and context.memory else version,
    }
    # Left out where no model is called, so that those runs keep their ids.
    if replies := {role: each for role, each in source["replies"].items() if roles[role]}:
        identity["replies"] = replies
    return new_header("train" if learning else "eval", identity, tasks, source, version)


def default_folder(command: str) -> Path:
    return Path("runs") / f"{datetime.now():%Y%m%d-%H%M%S}-{command}-{uuid4().hex[:4]}"


def _with_first_wave(schedule: Schedule, out: Path | None) -> Schedule:
    """A resumed run keeps the waves that it began with, so it may be given other workers."""
    if out is None or not (out / HEADER).is_file():
        return schedule
    first = read_header(out)["identity"].get("schedule", {})
    return schedule.model_copy(update={"wave": first.get("wave", schedule.wave)})


def _train(training: TrainingContext, watcher: Watcher) -> TrainingOutput:
    saver = InMemorySaver() if training.settings.review else False
    graph = training_graph(lambda _: training, checkpointer=saver)
    config: Any = {"configurable": {"thread_id": "run"}}
    state = graph.invoke({}, config)
    while state.get("__interrupt__"):
        answer = watcher.review(state["__interrupt__"][0].value)
        state = graph.invoke(Command(resume=answer), config)
    return cast(TrainingOutput, state)


def _check(context: Context, schedule: Schedule) -> None:
    if not context.traits.replay_safe and (schedule.rounds > 1 or schedule.mine or schedule.trials):
        raise InputError(
            f"{context.traits.name} is not replay-safe, so each task is played once and nothing is "
            "mined or tried. Leave out --rounds, --mine and --trials, or set `replay_safe = True` "
            "if repeating a task is harmless."
        )
    if schedule.mine and not context.settings.gate:
        raise InputError("Mined rules need the gate, which --preset paper turns off. Drop one.")
    idle = (
        context.can_learn
        and context.settings.learn == "rules"
        and not (context.distiller or schedule.mine)
    )
    # Rules that are there already, such as imported ones, can still be put on trial.
    if idle and all(rule.approved for rule in context.snapshot().executable):
        raise InputError(
            "Nothing here can learn: the miner is off and no model writes rules. Add --mine, "
            f"or name one: --model provider:name --actor-model {context.actor_name}."
        )


def _left_out(result: TrainingOutput, journal: RunJournal, context: Context) -> str:
    if not result["errors"]:
        return ""
    causes = [row["stop"] for row in journal.run.rows.values() if row["outcome"] == "error"]
    fix = "Repeat the command with the same --out to play them again."
    if not context.traits.replay_safe:
        fix = "Those that had begun to act are never played again, as that is not replay-safe."
    cause = f" The last: {causes[-1]}" if causes else ""
    return f"An error or a crash ended {len(result['errors'])} episodes.{cause} {fix}"


def _place(memory: RuleMemory) -> str:
    location = str(memory.location)
    if "://" in location:
        location = location.rpartition("@")[2]
    elif memory.location is not None:
        location = str(Path(location).expanduser().resolve())
    return f"{location} ({memory.namespace})"


def agent_header(context: Context) -> Header:
    """Settings are left out of the identity: each episode records its own."""
    traits = context.traits
    identity = {
        "environment": traits.name,
        "label": traits.label or traits.name,
        "actor": context.actor_name,
    }
    return new_header("agent", identity, source=context.source)


class Recording:
    """A `Context.record`. It holds the folder only while it writes, so processes can share one."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path = path.absolute()
        self._header = header
        self._lock = threading.Lock()
        # A wrong folder is refused now, not after an episode has been paid for.
        self._open().close()

    def __call__(self, episode: Episode, snapshot: Snapshot, changes: Commit | None) -> None:
        with self._lock, self._open() as journal:
            journal.note_rules(snapshot)
            journal.add_episode(episode)
            if changes is not None:
                journal.add_commit(episode["id"], changes.as_json())
            journal.append({"type": "end", "stop": ""})

    def _open(self) -> RunJournal:
        return RunJournal(self._path, self._header, WAIT_SECONDS)


def run_warnings(runner: Runner) -> Iterator[str]:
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


def prepare_run(flags: Mapping[str, Any], training: bool) -> Runner:
    """From a command's flags, the MPR_* variables and mpr.toml to a run that is ready."""
    config = load_config({k: v for k, v in flags.items() if k in Config.model_fields})
    if flags.get("no_memory"):
        if flags.get("memory"):
            raise InputError("--memory and --no-memory contradict each other. Drop one.")
        config = config.but(memory=None)
    elif config.memory is None:
        other = "" if training else ", or --no-memory to play without rules"
        raise InputError(f"No memory is named. Pass --memory FOLDER{other}.")
    given = {name: flags.get(name) for name in _SWITCHES}
    settings = configured_settings(config, training, learn=None if training else "off", **given)
    context, workers = Context.open(config, settings), config.workers or 1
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
