"""Playing an experiment's runs one after another, under one budget."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from mpr.experiments import folder
from mpr.experiments.memories import Memories
from mpr.experiments.methods import METHODS, RETRY_TEMPERATURE
from mpr.experiments.placebo import placebo_rules, rule_tokens
from mpr.experiments.plan import Part, Plan
from mpr.experiments.sources import blank_memory, describe_rules, given_memories
from mpr.memory.store.memory import RuleMemory
from mpr.models.budget import Budget
from mpr.nodes.context import Context
from mpr.runs.folder import HEADER, Run
from mpr.runs.journal import RunJournal
from mpr.runs.runner import Runner, Watcher, run_header, training_schedule
from mpr.runs.summary import Summary, summarize
from mpr.settings import Schedule
from mpr.spec import AgentSpec, MemorySpec

Watch = Callable[[Context], AbstractContextManager[Watcher]]


def play_experiment(
    plan: Plan, out: Path, command: str, watch: Watch = lambda _: nullcontext(Watcher())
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
    def __init__(self, plan: Plan, out: Path, command: str, watch: Watch) -> None:
        self.plan, self.config, self.out = plan, plan.config, out
        self.command, self.watch = command, watch
        self.memories = Memories(plan, out)
        self.given = given_memories(plan)
        self.budget = Budget(self.config.max_tokens, self.config.max_cost)
        folder.claim(out, plan)
        for _, run in folder.labelled_runs(out):
            for usage in summarize(run).usage.values():
                self.budget.spend(usage)

    def needs(self, part: Part) -> Path | None:
        """The run that must be complete before this one."""
        method, seed = part.method, part.settings.seed
        if method.placebo_for:
            return folder.run_path(self.out, seed, "test", method.placebo_for)
        if method.training:
            return folder.run_path(self.out, seed, "training", method.training)
        return None

    def play(self, part: Part) -> Summary:
        path = folder.run_path(self.out, part.settings.seed, part.phase, part.name)
        earlier = Run(path) if (path / HEADER).exists() else None
        spec = self._spec(part)
        context = Context.open(spec, self.budget)
        schedule = self._schedule(part, context, earlier)
        # Opening the journal refuses changed settings, even where nothing is left to play.
        with RunJournal(path, run_header(context, part.tasks, schedule)) as journal:
            folder.write_label(self.out, self._label(part, context))
            if (summary := summarize(journal.run)).complete:
                return summary
        # The budget already holds what this run spent before.
        workers = self.config.workers or 1
        runner = Runner(context, part.tasks, schedule, workers, self.plan.ray, charge_earlier=False)
        with self.watch(context) as watcher:
            return runner.play(path, watcher)

    def _spec(self, part: Part) -> AgentSpec:
        memory: RuleMemory | MemorySpec | None = None
        spec = AgentSpec(
            part.environment, part.models, None, part.settings, self.config.reply_cache
        )
        if part.settings.learn == "rules":
            memory = self.memories.trained(part.settings.seed, part.name, frozen=False)
        elif part.method.training:
            memory = self.memories.trained(part.settings.seed, part.method.training, frozen=True)
        elif part.method.placebo_for:
            return self._with_placebo(spec, part)
        elif part.method.rules != "none":
            memory = self.memories.reachable(self.given[part.name])
        return replace(spec, memory=memory)

    def _with_placebo(self, spec: AgentSpec, part: Part) -> AgentSpec:
        real = self.needs(part)
        assert real is not None
        tokens, memory = rule_tokens(Run(real)), blank_memory(self.config)
        rules = [memory.add(text) for text in placebo_rules(tokens)]
        settings = part.settings.but(recall_rules=max(1, len(rules)), recall_tokens=tokens)
        return replace(spec, memory=self.memories.reachable(memory), settings=settings)

    def _schedule(self, part: Part, context: Context, earlier: Run | None) -> Schedule:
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

    def _label(self, part: Part, context: Context) -> folder.Label:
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
        return folder.Label(
            phase=part.phase,
            method=part.name,
            place=[*METHODS, *self.plan.protocol.arms].index(part.name),
            seed=part.settings.seed,
            rules=source,
            training=method.training,
            given=part.name in self.given and part.phase == "test",
            command=self.command,
        )
