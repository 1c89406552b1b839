"""An experiment's results, or a comparison of two runs, from run folders alone."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from mpr.errors import InputError
from mpr.experiments.folder import Label, labelled_runs, manifest
from mpr.experiments.scores import Entry, Outcomes, Played, Score, clustered, score
from mpr.experiments.sources import SOURCES, describe_rules
from mpr.experiments.stats import Interval, holm, interval, paired_p
from mpr.runs.folder import Run
from mpr.runs.summary import summarize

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
    methods: list[Score]
    training: list[Score]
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
        Entry(name, describe_rules("memory", each.run.rules().values()), [command], [each])
        for name, each in zip(names, runs, strict=True)
    ]
    return _results("compare", entries, [], [each.run for each in runs], notes)


def _entry(group: list[tuple[Label, Played]]) -> Entry:
    label, runs = group[0][0], [played for _, played in group]
    trainings = [each.training for each in runs if each.training]
    commands = list(dict.fromkeys(label.command for label, _ in group))
    return Entry(label.method, _learned(trainings) if trainings else label.rules, commands, runs)


def _learned(trainings: list[Run]) -> str:
    """Such as `14/12/15 mined, from 60 of valid_train`, with one count a seed."""
    summaries = [summarize(run) for run in trainings]
    sources = {rule.source for run in trainings for rule in run.rules().values() if rule.active}
    kinds = " and ".join(SOURCES[source] for source in sorted(sources)) or "learned"
    counts = "/".join(str(each.rules) for each in summaries)
    return f"{counts} {kinds}, from {summaries[0].tasks} of {summaries[0].label}"


def _results(
    protocol: str, tests: list[Entry], trained: list[Entry], runs: list[Run], notes: Sequence[str]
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


def _pair(entry: Entry, against: str, theirs: Outcomes) -> Pair | None:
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


def _unit(scores: list[Score]) -> Unit:
    if not any(each.spent_in_test.calls for each in scores):
        return "steps"
    return "calls" if any(each.spent.tokens is None for each in scores) else "tokens"


def _equal_budget(entries: dict[str, Entry], scores: list[Score], unit: Unit) -> list[EqualBudget]:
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
