"""Scores and costs of one method, from the event logs of its runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import cast

from pydantic import BaseModel

from mpr.environment import Task
from mpr.experiments.stats import Clusters, Interval, interval
from mpr.records import add_usage
from mpr.runs.folder import Row, Run
from mpr.runs.summary import Summary, summarize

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


class Score(BaseModel):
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
    def rows(self) -> dict[Task, list[Row]]:
        tasks = {task["id"]: Task(**task) for task in self.run.header["tasks"]}
        rows: dict[Task, list[Row]] = {task: [] for task in tasks.values()}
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
class Entry:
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


def score(entry: Entry) -> Score:
    runs, final = entry.runs, entry.outcomes()
    attempts = range(1, entry.attempts + 1)
    tasks = {task for _, task in final}
    groups = sorted({task.group for task in tasks} - {""})
    own, trainings = [each.run for each in runs], [each.training for each in runs if each.training]
    spent, solved = spend(own + trainings), int(sum(final.values()))
    steps = sum(each.summary.steps for each in runs)
    return Score(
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


def _paid(runs: Iterable[Run]) -> list[Row]:
    return [cast(Row, event) for run in runs for event in run.events if event["type"] == "episode"]
