"""Playing an experiment's runs one after another, under one budget, each with its arm's rules."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from pathlib import Path
from statistics import fmean
from uuid import uuid4

from mpr.config import Config
from mpr.errors import InputError
from mpr.experiments.plan import (
    ExperimentPlan,
    Label,
    PlannedRun,
    claim,
    labelled_runs,
    memory_path,
    run_path,
    write_file,
    write_label,
)
from mpr.experiments.protocol import METHODS, RETRY_TEMPERATURE
from mpr.memory.recall.retrieval import rule_line
from mpr.memory.store.memory import RuleMemory
from mpr.nodes.context import Context
from mpr.records import Episode
from mpr.rule import StoredRule
from mpr.runs.folder import HEADER, Run, Summary, summarize
from mpr.runs.journal import RunJournal
from mpr.runs.runner import Runner, Watcher, run_header, training_schedule
from mpr.settings import Schedule
from mpr.text import estimate_tokens

# Model-written. They sound like lessons, and are about crafts that no task here calls for.
_LESSONS = (
    "When a melody leaps upward, let it return by small intervals in the other direction.",
    "Reef the mainsail before the wind rises, since it is harder to do so afterwards.",
    "If a sonnet's rhyme feels forced, change the earlier line and not the later one.",
    "Knit a small swatch first, and count its stitches before casting on the sleeve.",
    "Tune the lowest string first, because its tension shifts the pitch of the others.",
    "In an endgame with few pawns, bring the king toward the centre without delay.",
    "When two meanings of a word both fit, translate the one that the author used earlier.",
    "Prune roses just above an outward bud, so that the new shoot grows into free air.",
    "On a long climb, shift to a lower gear before the slope forces you to do so.",
    "Let a wash of watercolour dry fully before painting a darker shade across it.",
    "If a star is faint, gaze slightly beside it, where the eye is more sensitive.",
    "Breathe out under the water, so that each turn of the head is only for breathing in.",
)
SOURCES = {
    "model": "model-written",
    "mined": "mined",
    "built-in": "built-in",
    "user": "stated by the user",
}
NAMESPACE = "namespace.txt"
"""Holds the start of its namespaces' names, in an experiment whose memories are on a server."""


def rule_tokens(run: Run) -> int:
    """The mean length of the rules that reached an episode's prompt."""
    return round(fmean(_injected(each) for each in run.episodes() if each["outcome"] != "error"))


def placebo_rules(tokens: int) -> list[str]:
    """Rules that take up this many tokens of a prompt, to within one word."""
    rules: list[str] = []
    for index in count():
        lap, place = divmod(index, len(_LESSONS))
        # A repeat is numbered, or the memory would merge it with its first use.
        words = (f"{lap + 1}. {_LESSONS[place]}" if lap else _LESSONS[place]).split()
        fitting = [n for n in range(1, len(words) + 1) if _length(" ".join(words[:n])) <= tokens]
        if not fitting:
            break
        rules.append(" ".join(words[: fitting[-1]]))
        tokens -= _length(rules[-1])
    return rules


def _injected(episode: Episode) -> int:
    hits = [
        hit for step in episode["steps"] if step["recall"] for hit in step["recall"]["injected"]
    ]
    return sum(_length(episode["rules"][hit["id"]]["text"]) for hit in hits)


def _length(text: str) -> int:
    return estimate_tokens(rule_line(text))


def given_memories(plan: ExperimentPlan) -> dict[str, RuleMemory]:
    """By arm. All are opened at the start, so that a wrong path does not show hours later."""
    memories: dict[str, RuleMemory] = {}
    for part in plan.parts:
        if part.method.rules in ("memory", "pack"):
            if part.name not in memories:
                memories[part.name] = _given_memory(part, plan.config)
            _refuse_overlap(part, memories[part.name])
    return memories


def describe_rules(origin: str, rules: Iterable[StoredRule]) -> str:
    sources = Counter(rule.source for rule in rules if rule.active)
    counts = ", ".join(f"{n} {SOURCES[source]}" for source, n in sorted(sources.items()))
    return f"{origin} ({counts or 'no rules'})"


def _given_memory(part: PlannedRun, config: Config) -> RuleMemory:
    method = part.method
    if method.rules == "pack":
        memory = config.but(memory=None, namespace=None).open_memory()
        memory.import_pack(Path(method.path or ""), enforce=method.enforce_pack)
        return memory
    location = method.path or config.memory
    if location is None:
        raise InputError(f"The arm `{part.name}` needs a memory. Pass --memory, or give it a path.")
    return config.but(memory=location).open_memory(frozen=True)


def _refuse_overlap(part: PlannedRun, memory: RuleMemory) -> None:
    snapshot = memory.snapshot()
    trained_on = {each.task for id_ in snapshot.rules for each in snapshot.evidence(id_)}
    trained_on |= {plan.task for plan in snapshot.plans}
    if both := sorted(trained_on & {task.id for task in part.tasks}):
        raise InputError(
            f"The memory of `{part.name}` was trained on {len(both)} of the test tasks, such as "
            f"`{both[0]}`. Name a memory that was trained on other tasks."
        )


class Memories:
    """Where an experiment keeps its memories: in its folder, or on a Chroma server for Ray."""

    def __init__(self, plan: ExperimentPlan, out: Path) -> None:
        """Refuses now what would otherwise stop the experiment hours later. It writes nothing."""
        self._plan, self._out, self._file = plan, out, out / NAMESPACE
        methods = [part.method for part in plan.parts]
        trains = any(method.training for method in methods)
        needed = any(method.rules != "none" or method.placebo_for for method in methods)
        on_server = bool(plan.ray and needed) or (trains and self._file.exists())
        self._server = (plan.config.memory or "") if on_server else None
        if self._server is not None and "://" not in self._server:
            why = "With --ray" if plan.ray else f"{out} was begun with --ray, so"
            raise InputError(
                f"{why} the experiment keeps its memories on a Chroma server. "
                "Pass --memory http://HOST:PORT; `chroma run` starts one."
            )
        if plan.ray and needed and any(out.glob("seed-*/memory")):
            raise InputError(
                f"{out} keeps its memories in folders, which Ray's nodes cannot share. "
                "Go on without --ray, or use another --out."
            )
        for method in methods:
            if plan.ray and method.rules == "memory" and "://" not in (method.path or "://"):
                raise InputError(
                    f"Ray's nodes cannot share the folder {method.path}. Move its rules to the "
                    "server with `mpr rules export` and `mpr rules import`, and name its URL."
                )

    def trained(self, seed: int, training: str) -> Config:
        """The settings, with this training's memory as theirs."""
        if self._server is None:
            path = memory_path(self._out, seed, training)
            return self._plan.config.but(memory=str(path), namespace=None, conversations=None)
        return self._on_server(f"seed-{seed}/{training}")

    def shared(self, memory: RuleMemory) -> Config:
        """The settings under which Ray's nodes open a given memory, a pack or a placebo."""
        if memory.location is not None:
            return self._plan.config.but(memory=str(memory.location), namespace=memory.namespace)
        config = self._on_server(f"given/{memory.snapshot().version}")
        config.open_memory().write(memory.rules())
        return config

    def _on_server(self, name: str) -> Config:
        if not self._file.exists():
            write_file(self._file, f"experiment-{uuid4().hex[:12]}\n")
        namespace = f"{self._file.read_text(encoding='utf-8').strip()}/{name}"
        return self._plan.config.but(memory=self._server, namespace=namespace, conversations=None)


Watch = Callable[[Context], AbstractContextManager[Watcher]]


def play_experiment(
    plan: ExperimentPlan, out: Path, command: str, watch: Watch = lambda _: nullcontext(Watcher())
) -> list[str]:
    """Play or resume every run of the plan. Returns why it is incomplete, if it is."""
    player = _Player(plan, out, command, watch)
    stops: list[str] = []
    finished: set[Path] = set()
    for part in plan.parts:
        if (needed := player.needs(part)) and needed not in finished:
            continue
        summary = player.play(part)
        if summary.complete:
            finished.add(Path(summary.run))
            continue
        stops.append(f"{summary.run}: {summary.stop}")
        # A run that one episode's error cut short met a cap or a dead server. So would the next.
        if any(row["stop"] == summary.stop for row in Run(summary.run).rows.values()):
            break
    return stops


class _Player:
    def __init__(self, plan: ExperimentPlan, out: Path, command: str, watch: Watch) -> None:
        self.plan, self.config, self.out = plan, plan.config, out
        self.command, self.watch = command, watch
        self.memories = Memories(plan, out)
        self.given = given_memories(plan)
        self.budget = self.config.budget()
        claim(out, plan)
        for _, run in labelled_runs(out):
            for usage in summarize(run).usage.values():
                self.budget.spend(usage)

    def needs(self, part: PlannedRun) -> Path | None:
        """The run that must be complete before this one."""
        method, seed = part.method, part.settings.seed
        if method.placebo_for:
            return run_path(self.out, seed, "test", method.placebo_for)
        if method.training:
            return run_path(self.out, seed, "training", method.training)
        return None

    def play(self, part: PlannedRun) -> Summary:
        path = run_path(self.out, part.settings.seed, part.phase, part.name)
        earlier = Run(path) if (path / HEADER).exists() else None
        context = self._open(part)
        schedule = self._schedule(part, context, earlier)
        # Opening the journal refuses changed settings, even where nothing is left to play.
        with RunJournal(path, run_header(context, part.tasks, schedule)) as journal:
            write_label(self.out, self._label(part, context))
            if (summary := summarize(journal.run)).complete:
                return summary
        # The budget already holds what this run spent before.
        workers = self.config.workers or 1
        runner = Runner(context, part.tasks, schedule, workers, self.plan.ray, charge_earlier=False)
        with self.watch(context) as watcher:
            return runner.play(path, watcher)

    def _open(self, part: PlannedRun) -> Context:
        config, settings, method = (
            self.config.but(memory=None, namespace=None),
            part.settings,
            part.method,
        )
        learns, given = settings.learn == "rules", None
        if learns or method.training:
            config = self.memories.trained(settings.seed, method.training or part.name)
        elif method.placebo_for:
            real = self.needs(part)
            assert real is not None
            tokens, given = rule_tokens(Run(real)), config.open_memory()
            rules = [given.add(text) for text in placebo_rules(tokens)]
            settings = settings.but(recall_rules=max(1, len(rules)), recall_tokens=tokens)
        elif method.rules != "none":
            given = self.given[part.name]
        if given is not None and self.plan.ray:
            config, given = self.memories.shared(given), None
        return Context.open(
            config,
            settings,
            environment=part.environment,
            models=part.models,
            memory=given,
            frozen=not learns,
            budget=self.budget,
        )

    def _schedule(self, part: PlannedRun, context: Context, earlier: Run | None) -> Schedule:
        if part.settings.learn != "rules":
            # Plain retry has only sampling to make a second attempt differ from the first.
            plain = part.method.retries and part.settings.learn == "off"
            temperature = (part.settings.temperature or RETRY_TEMPERATURE) if plain else None
            return Schedule(rounds=part.rounds or 1, retry_temperature=temperature)
        return training_schedule(
            context,
            self.config.workers or 1,
            rounds=part.rounds,
            trials=self.plan.protocol.trials if part.settings.gate else None,
            # So that a training can go on with another number of workers.
            wave=earlier.header["identity"]["schedule"]["wave"] if earlier else None,
        )

    def _label(self, part: PlannedRun, context: Context) -> Label:
        method, rules = part.method, context.snapshot().rules.values()
        if part.settings.learn == "rules":
            source = "learned here"
        elif method.placebo_for:
            source = "irrelevant, model-written"
        elif method.training:
            source = f"`{method.training}` training"
        elif method.rules == "pack":
            source = describe_rules(Path(method.path or "").name, rules)
        elif method.rules == "memory":
            source = describe_rules(f"memory {context.snapshot().version[:8]}", rules)
        else:
            source = "none"
        return Label(
            phase=part.phase,
            method=part.name,
            place=[*METHODS, *self.plan.protocol.arms].index(part.name),
            seed=part.settings.seed,
            rules=source,
            training=method.training,
            given=part.name in self.given and part.phase == "test",
            command=self.command,
        )
