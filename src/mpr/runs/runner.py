"""Playing a run: the training graph, with a folder as its journal."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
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
from mpr.nodes.context import Context
from mpr.nodes.training.context import Player, TrainingContext, TrainingOutput
from mpr.records import Episode, Json
from mpr.rule import digest
from mpr.runs.cluster import RayPlayer
from mpr.runs.folder import HEADER, Header, read_header
from mpr.runs.journal import RunJournal, new_header
from mpr.runs.players import LocalPlayer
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
    source = context.spec.source()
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
