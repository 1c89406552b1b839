"""An experiment's results, or a comparison of two runs, from run folders alone.

Near twins are not independent, so the unit of intervals and tests is the cluster of tasks.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, cast

import numpy as np
from pydantic import BaseModel
from scipy import stats

from mpr.environment import Task
from mpr.errors import InputError
from mpr.experiments.plan import Label, labelled_runs, manifest
from mpr.experiments.play import SOURCES, describe_rules
from mpr.records import add_usage
from mpr.runs.folder import EpisodeRow, Run, Summary, summarize

RESAMPLES = 9999
_BATCH = 500


Clusters = Mapping[str, Sequence[float]]
"""Each cluster's tasks, with one value a task: its mean over the seeds."""


class Interval(BaseModel):
    """A mean over tasks, with its 95% interval."""

    value: float
    low: float
    high: float


def interval(clusters: Clusters, floor: float = 0) -> Interval:
    """A percentile bootstrap over clusters, of values that lie between `floor` and 1."""
    sums, sizes = _totals(clusters)
    value = float(sums.sum() / sizes.sum())
    # The bootstrap cannot draw what it never saw, and collapses at 0% and 100%. So leave room for
    # the share of clusters that could be at either extreme unseen: Wilson's bound for none of n.
    unseen = stats.binomtest(0, len(sums)).proportion_ci(method="wilson").high
    low, high = value - unseen * (value - floor), value + unseen * (1 - value)
    if np.ptp(sums / sizes) > 1e-12:
        drawn = stats.bootstrap(
            (sums, sizes),
            lambda sums, sizes, axis: sums.sum(axis) / sizes.sum(axis),
            paired=True,
            method="percentile",
            n_resamples=RESAMPLES,
            batch=_BATCH,
            rng=np.random.default_rng(0),
        ).confidence_interval
        low, high = min(low, drawn.low), max(high, drawn.high)
    return Interval(value=value, low=float(low), high=float(high))


def paired_p(differences: Clusters) -> float:
    """Two-sided, from flipping the sign of whole clusters. Exact for up to 13 that differ."""
    sums, _ = _totals(differences)
    differing = sums[np.abs(sums) > 1e-12]
    if len(differing) < 2:
        return 1.0
    result = stats.permutation_test(
        (differing,),
        np.sum,
        permutation_type="samples",
        n_resamples=RESAMPLES,
        batch=_BATCH,
        rng=np.random.default_rng(0),
    )
    return float(result.pvalue)


def holm(p_values: Sequence[float]) -> list[float]:
    """Each p-value, corrected for the number of tests."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return [float(p) for p in np.minimum(np.maximum.accumulate(scaled), 1)[np.argsort(order)]]


def _totals(clusters: Clusters) -> tuple[Any, Any]:
    ordered = [values for _, values in sorted(clusters.items())]
    return np.array([sum(v) for v in ordered], float), np.array([len(v) for v in ordered], float)


Outcomes = dict[tuple[int, Task], float]
"""By seed and task."""


class Spend(BaseModel):
    """None is unknown."""

    calls: float
    tokens: float | None
    cost: float | None
    steps: float

    def per(self, count: int) -> "Spend":
        return Spend(**{name: None if v is None else v / count for name, v in self})


class MethodScore(BaseModel):
    method: str
    actor: str
    rules: str
    split: str
    commands: list[str]
    tasks: int
    """Distinct tasks. Seeds are averaged within a task, so they never add to this."""
    clusters: int
    by_seed: dict[int, tuple[int, int]]
    """Solved, and scored."""
    by_attempt: list[Interval]
    """Solved by attempt 1, 2 and so on."""
    by_type: dict[str, Interval]
    type_sizes: dict[str, int]
    errors: int
    forced_share: float
    spent: Spend
    """Over all seeds, training included."""
    spent_in_test: Spend
    per_solved: Spend | None
    per_task_by_attempt: list[Spend]


@dataclass
class Played:
    """One run of a method, with the training that it relied on."""

    run: Run
    seed: int = 0
    training: Run | None = None

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.run)

    @cached_property
    def rows(self) -> dict[Task, list[EpisodeRow]]:
        tasks = {task["id"]: Task(**task) for task in self.run.header["tasks"]}
        rows: dict[Task, list[EpisodeRow]] = {task: [] for task in tasks.values()}
        for row in self.run.rows.values():
            if row["kind"] == "attempt":
                rows.setdefault(tasks.get(row["task"], Task(id=row["task"])), []).append(row)
        return rows

    @cached_property
    def attempts(self) -> int:
        planned = self.run.header["identity"].get("schedule", {}).get("rounds", 1)
        return int(max([planned, *(row["attempt"] for row in self.run.rows.values())]))

    @cached_property
    def won_at(self) -> dict[Task, int | None]:
        """The attempt that solved each task that has a result. An error is not a result."""
        found: dict[Task, int | None] = {}
        for task, rows in self.rows.items():
            lost = [row["attempt"] for row in rows if row["outcome"] == "lost"]
            if wins := [row["attempt"] for row in rows if row["outcome"] == "won"]:
                found[task] = min(wins)
            elif lost and (self.summary.complete or max(lost) == self.attempts):
                found[task] = None
        return found

    @property
    def finished(self) -> bool:
        """Half a run would be biased: its wins are known before its losses."""
        return bool(self.won_at) and all(
            task in self.won_at or any(row["outcome"] == "error" for row in rows)
            for task, rows in self.rows.items()
        )


@dataclass(frozen=True)
class MethodRuns:
    """A method's runs, one a seed."""

    name: str
    rules: str
    commands: list[str]
    runs: list[Played]

    @property
    def attempts(self) -> int:
        return max(each.attempts for each in self.runs)

    def outcomes(self, attempt: int | None = None) -> Outcomes:
        return {
            (each.seed, task): float(won is not None and won <= (attempt or self.attempts))
            for each in self.runs
            for task, won in each.won_at.items()
        }


def score(entry: MethodRuns) -> MethodScore:
    runs, final = entry.runs, entry.outcomes()
    attempts = range(1, entry.attempts + 1)
    tasks = {task for _, task in final}
    groups = sorted({task.group for task in tasks} - {""})
    own, trainings = [each.run for each in runs], [each.training for each in runs if each.training]
    spent, solved = spend(own + trainings), int(sum(final.values()))
    steps = sum(each.summary.steps for each in runs)
    return MethodScore(
        method=entry.name,
        actor=runs[0].summary.actor,
        rules=entry.rules,
        split=runs[0].summary.label,
        commands=entry.commands,
        tasks=len(tasks),
        clusters=len(clustered(final)),
        by_seed={each.seed: (each.summary.won, len(each.won_at)) for each in runs},
        by_attempt=[interval(clustered(entry.outcomes(attempt))) for attempt in attempts],
        by_type={
            group: interval(clustered({k: v for k, v in final.items() if k[1].group == group}))
            for group in groups
        },
        type_sizes={group: sum(task.group == group for task in tasks) for group in groups},
        errors=sum(each.summary.errors for each in runs),
        forced_share=sum(each.summary.forced_steps for each in runs) / max(1, steps),
        spent=spent,
        spent_in_test=spend(own),
        per_solved=spent.per(solved) if solved else None,
        per_task_by_attempt=[spend(own, k, trainings).per(len(final)) for k in attempts],
    )


def clustered(outcomes: Mapping[tuple[int, Task], float]) -> Clusters:
    by_task: dict[Task, list[float]] = defaultdict(list)
    for (_, task), value in outcomes.items():
        by_task[task].append(value)
    clusters: dict[str, list[float]] = defaultdict(list)
    for task in sorted(by_task, key=lambda task: task.id):
        clusters[task.cluster or task.id].append(fmean(by_task[task]))
    return clusters


def spend(runs: Sequence[Run], attempt: int | None = None, trainings: Sequence[Run] = ()) -> Spend:
    """What the runs used up to an attempt, and the trainings in all. Errors were paid for too."""
    rows = [row for row in _paid(runs) if attempt is None or row["attempt"] <= attempt]
    rows += _paid(trainings)
    usage = add_usage(*(usage for row in rows for usage in row["usage"].values()))
    read, written = usage["input_tokens"], usage["output_tokens"]
    commits = [commit for run in (*runs, *trainings) for commit in run.commits.values()]
    return Spend(
        calls=usage["calls"],
        tokens=None if read is None or written is None else read + written,
        cost=usage["cost"],
        steps=sum(row["steps"] for row in rows) + sum(c.get("replay_steps", 0) for c in commits),
    )


def _paid(runs: Iterable[Run]) -> list[EpisodeRow]:
    return [
        cast(EpisodeRow, event)
        for run in runs
        for event in run.events
        if event["type"] == "episode"
    ]


Unit = Literal["tokens", "calls", "steps"]

ALL_PAIRS_UP_TO = 4
CONTROLS = (
    ("mpr", "reflexion"),
    ("mpr-hac", "mpr"),
    ("reflexion", "retry"),
    ("ours-prompt", "placebo"),
)
_TOTALS = ("tasks", "episodes", "won", "errors", "steps", "model_calls", "rules")


class Pair(BaseModel):
    """`method` less `against`, on the tasks and seeds that both have a result for."""

    method: str
    against: str
    tasks: int
    better: int
    worse: int
    difference: Interval
    p: float
    p_holm: float = 1


class EqualBudget(BaseModel):
    """Plain retry, stopped after the attempt that brings its cost nearest to the method's."""

    method: str
    attempts: int
    matched: bool
    """False: retry's attempts ran out before it had spent as much."""
    retry: Interval
    pair: Pair


class Results(BaseModel):
    protocol: str
    totals: dict[str, int]
    """Counts over every run, trainings and unfinished ones too."""
    methods: list[MethodScore]
    training: list[MethodScore]
    pairs: list[Pair]
    unit: Unit
    """What budgets are compared in."""
    equal_budget: list[EqualBudget]
    notes: list[str]


def experiment_results(out: Path, notes: Sequence[str] = ()) -> Results:
    protocol, found = manifest(out)["protocol"], labelled_runs(out)
    trainings = {(each.seed, each.method): run for each, run in found if each.phase == "training"}
    groups: dict[tuple[str, str], list[tuple[Label, Played]]] = defaultdict(list)
    unfinished = []
    for label, run in sorted(found, key=lambda each: each[0].place):
        played = Played(run, label.seed, trainings.get((label.seed, label.training or "")))
        if played.finished:
            groups[label.phase, label.method].append((label, played))
        else:
            unfinished.append(run.path.relative_to(out).as_posix())
    if unfinished:
        notes = [*notes, f"Unfinished, and left out of the tables: {', '.join(unfinished)}."]
    if given := sorted({label.method for label, _ in found if label.given}):
        notes = [*notes, f"The cost of making their rules is not counted for: {', '.join(given)}."]
    entries = {key: _entry(group) for key, group in groups.items()}
    tests = [entry for (phase, _), entry in entries.items() if phase == "test"]
    trained = [entry for (phase, _), entry in entries.items() if phase == "training"]
    return _results(protocol, tests, trained, [run for _, run in found], notes)


def compare_runs(first: Path, second: Path, command: str) -> Results:
    """The second run against the first."""
    runs = [Played(Run(path)) for path in (first, second)]
    if cut := next((each for each in runs if not each.finished), None):
        raise InputError(f"{cut.run.path} is unfinished. Repeat its command to finish it first.")
    shared = runs[0].won_at.keys() & runs[1].won_at.keys()
    if not shared:
        raise InputError(
            f"{first} and {second} have no task in common. "
            "Play both with the same --env, --split, --tasks and --seed."
        )
    notes = ["Costs are each run's own: a training in another folder is not counted."]
    if any(len(each.won_at) > len(shared) for each in runs):
        notes.append(f"The paired test uses only the {len(shared)} tasks that both runs scored.")
    old, new = (each.run.header["identity"].get("settings", {}) for each in runs)
    if changes := [
        f"{key} ({old[key]}, {new.get(key)})" for key in old if old[key] != new.get(key)
    ]:
        notes.append(f"Settings that differ: {', '.join(changes)}.")
    names = (
        [first.name, second.name] if first.name != second.name else [f"A {first}", f"B {second}"]
    )
    entries = [
        MethodRuns(name, describe_rules("memory", each.run.rules().values()), [command], [each])
        for name, each in zip(names, runs, strict=True)
    ]
    return _results("compare", entries, [], [each.run for each in runs], notes)


def _entry(group: list[tuple[Label, Played]]) -> MethodRuns:
    label, runs = group[0][0], [played for _, played in group]
    trainings = [each.training for each in runs if each.training]
    commands = list(dict.fromkeys(label.command for label, _ in group))
    return MethodRuns(
        label.method, _learned(trainings) if trainings else label.rules, commands, runs
    )


def _learned(trainings: list[Run]) -> str:
    """Such as `14/12/15 mined, from 60 of valid_train`, with one count a seed."""
    summaries = [summarize(run) for run in trainings]
    sources = {rule.source for run in trainings for rule in run.rules().values() if rule.active}
    kinds = " and ".join(SOURCES[source] for source in sorted(sources)) or "learned"
    counts = "/".join(str(each.rules) for each in summaries)
    return f"{counts} {kinds}, from {summaries[0].tasks} of {summaries[0].label}"


def _results(
    protocol: str,
    tests: list[MethodRuns],
    trained: list[MethodRuns],
    runs: list[Run],
    notes: Sequence[str],
) -> Results:
    entries, scores = {each.name: each for each in tests}, [score(each) for each in tests]
    found = (_pair(entries[a], b, entries[b].outcomes()) for a, b in _planned(list(entries)))
    pairs = [pair for pair in found if pair]
    for pair, corrected in zip(pairs, holm([pair.p for pair in pairs]), strict=True):
        pair.p_holm = corrected
    unit = _unit(scores)
    summaries = [summarize(run) for run in runs]
    return Results(
        protocol=protocol,
        totals={name: sum(getattr(each, name) for each in summaries) for name in _TOTALS},
        methods=scores,
        training=[score(each) for each in trained],
        pairs=pairs,
        unit=unit,
        equal_budget=_equal_budget(entries, scores, unit),
        notes=list(notes),
    )


def _planned(names: list[str]) -> list[tuple[str, str]]:
    """Fixed by the methods' names and never by their scores."""
    if len(names) <= ALL_PAIRS_UP_TO:
        return [(later, earlier) for earlier, later in combinations(names, 2)]
    main = "ours" if "ours" in names else names[-1]
    controls = [(a, b) for a, b in CONTROLS if a in names and b in names and main not in (a, b)]
    return [(main, name) for name in names if name != main] + controls


def _pair(entry: MethodRuns, against: str, theirs: Outcomes) -> Pair | None:
    ours = entry.outcomes()
    differences = clustered({key: ours[key] - theirs[key] for key in ours if key in theirs})
    if not differences:
        return None
    by_task = [value for values in differences.values() for value in values]
    return Pair(
        method=entry.name,
        against=against,
        tasks=len(by_task),
        better=sum(value > 0 for value in by_task),
        worse=sum(value < 0 for value in by_task),
        difference=interval(differences, floor=-1),
        p=paired_p(differences),
    )


def _unit(scores: list[MethodScore]) -> Unit:
    if not any(each.spent_in_test.calls for each in scores):
        return "steps"
    return "calls" if any(each.spent.tokens is None for each in scores) else "tokens"


def _equal_budget(
    entries: dict[str, MethodRuns], scores: list[MethodScore], unit: Unit
) -> list[EqualBudget]:
    retry = next((each for each in scores if each.method == "retry"), None)
    if retry is None:
        return []
    costs, found = [getattr(each, unit) for each in retry.per_task_by_attempt], []
    for each in scores:
        budget = getattr(each.per_task_by_attempt[-1], unit)
        attempts = 1 + min(range(len(costs)), key=lambda k: abs(costs[k] - budget))
        pair = _pair(entries[each.method], "retry", entries["retry"].outcomes(attempts))
        if pair and each is not retry and each.actor == retry.actor:
            found.append(
                EqualBudget(
                    method=each.method,
                    attempts=attempts,
                    matched=costs[-1] >= budget,
                    retry=retry.by_attempt[attempts - 1],
                    pair=pair,
                )
            )
    for row, corrected in zip(found, holm([row.pair.p for row in found]), strict=True):
        row.pair.p_holm = corrected
    return found
