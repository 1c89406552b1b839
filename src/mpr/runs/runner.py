"""Playing a run: the training graph, with a folder as its journal."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, cast
from uuid import uuid4

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from mpr.environment import Task
from mpr.errors import InputError
from mpr.graphs.training import training_graph
from mpr.memory.store.memory import RuleMemory
from mpr.models.budget import Budget
from mpr.nodes.kit import Kit
from mpr.nodes.training.course import Course, Player, TrainingOutput
from mpr.records import Episode, Json
from mpr.rule import digest
from mpr.runs.folder import HEADER, Header, read_header
from mpr.runs.journal import RunJournal, new_header
from mpr.runs.players import LocalPlayer
from mpr.runs.setup import Setup
from mpr.runs.summary import Summary, summarize
from mpr.settings import Schedule

MODEL_ROUNDS = 5
MODEL_FREE_ROUNDS, MODEL_FREE_TRIALS, MODEL_FREE_REFLECTIONS = 12, 6000, 3


class Watcher:
    """Told of a run's progress. This one ignores it, and approves nothing."""

    def began(self, summary: Summary) -> None: ...

    def phase(self, name: str) -> None: ...

    def step(self) -> None: ...

    def episode(self, episode: Episode) -> None: ...

    def review(self, question: Json) -> Any:
        return "none"


@dataclass(frozen=True)
class Resources:
    """What a run may use. None of it changes a result, so a resumed run may be given others."""

    workers: int = 1
    budget: Budget | None = None
    player: Callable[[Setup, Kit, "Resources"], Player] | None = None
    """Makes a player other than local threads. It may have a `close()`."""


def training_schedule(kit: Kit, workers: int = 1, **given: Any) -> Schedule:
    """The defaults for an actor, under whatever is `given` and not None."""
    free = isinstance(kit.actor, str)
    local = not isinstance(kit.actor, str) and kit.actor.local
    gated = kit.settings.gate and kit.traits.replay_safe
    defaults = {
        "rounds": (MODEL_FREE_ROUNDS if free and gated else MODEL_ROUNDS)
        if kit.traits.replay_safe
        else 1,
        "wave": workers,
        "mine": gated and (free or local),
        # Extra episodes cost nothing with a model-free actor, which loses in the same few ways.
        "trials": MODEL_FREE_TRIALS if free and gated else 0,
        "reflections": MODEL_FREE_REFLECTIONS if free and gated and kit.reflector else None,
    }
    return Schedule(**defaults | {key: value for key, value in given.items() if value is not None})


def play_run(
    setup: Setup,
    kit: Kit,
    tasks: Sequence[Task],
    schedule: Schedule,
    out: Path | None = None,
    resources: Resources | None = None,
    watcher: Watcher | None = None,
) -> Summary:
    """Play or resume a run. `kit` is `setup.open(resources.budget)`."""
    resources, watcher = resources or Resources(), watcher or Watcher()
    _check(kit, schedule)
    schedule = _with_first_wave(schedule, out)
    header = run_header(setup, kit, tasks, schedule)
    with ExitStack() as stack:
        # First, so that a player's refusal leaves no folder behind.
        if resources.player:
            player = resources.player(setup, kit, resources)
            stack.callback(getattr(player, "close", lambda: None))
        else:
            player = LocalPlayer(kit, resources.workers, watcher.step)
        journal = stack.enter_context(RunJournal(out or default_folder(header["command"]), header))
        before = summarize(journal.run)
        for usage in before.usage.values() if resources.budget else ():
            cast(Budget, resources.budget).spend(usage)
        watcher.began(before)
        journal.on_episode = watcher.episode
        if kit.memory is not None and kit.can_learn:
            kit.memory.write()
        ids = [task.id for task in tasks]
        result = _train(Course(kit, player, journal, ids, schedule, watcher.phase), watcher)
        journal.note_rules(kit.snapshot())
        journal.append({"type": "end", "stop": result["stop"] or _left_out(result, journal, kit)})
        return summarize(journal.run)


def run_header(setup: Setup, kit: Kit, tasks: Sequence[Task], schedule: Schedule) -> Header:
    learning = kit.can_learn and kit.settings.learn == "rules"
    version = kit.snapshot().version if kit.memory else None
    source = setup.source()
    roles = {"actor": kit.actor, "reflector": kit.reflector, "distiller": kit.distiller}
    sampling = ("temperature", "max_reply_tokens")
    identity = {
        "environment": kit.traits.name,
        "label": kit.traits.label or kit.traits.name,
        "tasks": f"{len(tasks)} tasks ({digest([task.id for task in tasks])[:8]})",
        **{role: getattr(chat, "name", chat) for role, chat in roles.items()},
        "sampling": {
            role: {key: (source["models"].get(role) or {}).get(key) for key in sampling}
            for role, chat in roles.items()
            if chat
        },
        "settings": kit.settings.as_json(),
        "schedule": schedule.model_dump(),
        # A frozen memory is its version. One that is being written to can only be its place.
        "memory": _place(kit.memory) if learning and kit.memory else version,
    }
    return new_header("train" if learning else "eval", identity, tasks, source, version)


def default_folder(command: str) -> Path:
    return Path("runs") / f"{datetime.now():%Y%m%d-%H%M%S}-{command}-{uuid4().hex[:4]}"


def _with_first_wave(schedule: Schedule, out: Path | None) -> Schedule:
    """A resumed run keeps the waves that it began with, so it may be given other workers."""
    if out is None or not (out / HEADER).is_file():
        return schedule
    first = read_header(out)["identity"].get("schedule", {})
    return schedule.model_copy(update={"wave": first.get("wave", schedule.wave)})


def _train(course: Course, watcher: Watcher) -> TrainingOutput:
    saver = InMemorySaver() if course.settings.review else False
    graph = training_graph(lambda _: course, checkpointer=saver)
    config: Any = {"configurable": {"thread_id": "run"}}
    state = graph.invoke({}, config)
    while state.get("__interrupt__"):
        answer = watcher.review(state["__interrupt__"][0].value)
        state = graph.invoke(Command(resume=answer), config)
    return cast(TrainingOutput, state)


def _check(kit: Kit, schedule: Schedule) -> None:
    if not kit.traits.replay_safe and (schedule.rounds > 1 or schedule.mine or schedule.trials):
        raise InputError(
            f"{kit.traits.name} is not replay-safe, so each task is played once and nothing is "
            "mined or tried. Leave out --rounds, --mine and --trials, or set `replay_safe = True` "
            "if repeating a task is harmless."
        )
    if schedule.mine and not kit.settings.gate:
        raise InputError("Mined rules need the gate, which --preset paper turns off. Drop one.")
    idle = kit.can_learn and kit.settings.learn == "rules" and not (kit.distiller or schedule.mine)
    # Rules that are there already, such as imported ones, can still be put on trial.
    if idle and all(rule.approved for rule in kit.snapshot().executable):
        raise InputError(
            "Nothing here can learn: the miner is off and no model writes rules. Add --mine, "
            f"or name one: --model provider:name --actor-model {kit.actor_name}."
        )


def _left_out(result: TrainingOutput, journal: RunJournal, kit: Kit) -> str:
    if not result["errors"]:
        return ""
    causes = [row["stop"] for row in journal.run.rows.values() if row["outcome"] == "error"]
    fix = "Repeat the command with the same --out to play them again."
    if not kit.traits.replay_safe:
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
