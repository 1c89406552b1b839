"""A run: its tasks by attempts, and its scores. Episodes are read only when they are opened."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from mpr.debugger.episode_view import EpisodeView, decision_lines
from mpr.debugger.lines import Line, Section, count, filled, line, section, sparkline, spent
from mpr.debugger.rule_view import RuleView, Use, rule_views, uses_in
from mpr.errors import InputError
from mpr.runs.findings import WINNER, home_of
from mpr.runs.folder import Row, Run
from mpr.runs.summary import Summary, summarize
from mpr.text import one_line

JUDGED = ("won", "lost")
FILTERS: dict[str, Callable[[Row], bool]] = {
    "all": lambda row: row["kind"] == "attempt",
    "lost": lambda row: row["kind"] == "attempt" and row["outcome"] == "lost",
    "won": lambda row: row["kind"] == "attempt" and row["outcome"] == "won",
    "error": lambda row: row["outcome"] == "error",
    "rejected": lambda row: row["kind"] == "attempt" and row["rejections"] > 0,
    "trial": lambda row: row["kind"] == "trial",
}


class Curve(NamedTuple):
    title: str
    unit: str
    """What the first, second, ... share comes after."""
    shares: list[float]


class RunView:
    def __init__(self, path: str | Path) -> None:
        self.run = Run(path)
        if self.run.header["command"] == "learn":
            raise InputError(
                f"{path} is from `mpr learn`, which plays no episodes. Repeat that command with "
                "this --out to see its report. events.jsonl holds its prompts and replies."
            )
        self.name = one_line(self.run.path.resolve().name)
        self._uses: dict[str, tuple[Row, list[tuple[str, Use]]]] = {}

    def refresh(self) -> bool:
        if changed := self.run.refresh():
            for name in ("summary", "rules"):
                self.__dict__.pop(name, None)
        return changed

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.run)

    @cached_property
    def rules(self) -> dict[str, RuleView]:
        return rule_views(self.run)

    def rows(self, only: str = "all", search: str = "") -> list[Row]:
        """The episodes that pass a filter and hold every word, in the order of their tasks."""
        return [row for rows in self.tasks(only, search) for row in rows]

    def tasks(self, only: str = "all", search: str = "") -> list[list[Row]]:
        if only not in FILTERS:
            raise InputError(f"Unknown filter `{only}`. Use one of: {', '.join(FILTERS)}.")
        words = search.casefold().split()
        tasks: dict[str, list[Row]] = {task["id"]: [] for task in self.run.header["tasks"]}
        for row in filter(FILTERS[only], list(self.run.rows.values())):
            text = f"{row['id']} {row['task']} {row['goal']} {row['stop']}".casefold()
            if all(word in text for word in words):
                tasks.setdefault(row["task"], []).append(row)
        return [rows for rows in tasks.values() if rows]

    def episode(self, name: str) -> EpisodeView:
        """By its id or a part that only it has, or the last attempt at the task of that name."""
        rows = self.run.rows
        found = [name] if name in rows else [r["id"] for r in self.rows() if r["task"] == name][-1:]
        found = found or [row["id"] for row in self.rows() if name in row["id"]]
        if len(found) > 1:
            some = one_line(", ".join(found), 100)
            raise InputError(f"{len(found)} episodes match `{name}` ({some}). Give a whole id.")
        return EpisodeView(self.run, found[0] if found else name)

    def rule(self, start: str) -> RuleView:
        found = (
            [start] if start in self.rules else [id_ for id_ in self.rules if id_.startswith(start)]
        )
        if len(found) != 1:
            raise InputError(f"No single rule is named `{start}`. `mpr show --rules` lists them.")
        return self.rules[found[0]]

    def uses(self, stop: Callable[[], bool] = lambda: False) -> dict[str, list[Use]]:
        """By rule. This reads every attempt, once."""
        uses: dict[str, list[Use]] = {}
        for row in self.rows():
            if stop():
                break
            if row["id"] not in self._uses or self._uses[row["id"]][0] is not row:
                self._uses[row["id"]] = (row, list(uses_in(self.run.episode(row["id"]))))
            for id_, use in self._uses[row["id"]][1]:
                uses.setdefault(id_, []).append(use)
        return uses

    def original(self) -> "tuple[RunView, EpisodeView] | None":
        """The episode that this run was forked from, if its folder is still there."""
        if parent := self.run.header.get("parent"):
            for path in (Path(parent["run"]), self.run.path.parent / Path(parent["run"]).name):
                with suppress(InputError):
                    if (view := RunView(path)).run.header["id"] == parent["id"]:
                        return view, view.episode(parent["episode"])
        return None

    def winning_fork(self, episode: EpisodeView) -> "tuple[RunView, EpisodeView] | None":
        """The fork that an experiment on the episode won with, if its folder is still there."""
        with suppress(InputError):
            if episode.finding:
                view = RunView(home_of(self.run, episode.id) / WINNER)
                return view, view.episode(next(iter(view.run.rows), ""))
        return None

    def headline(self) -> str:
        summary = self.summary
        solved = f"{summary.won} of {count(summary.tasks, 'task')} solved"
        if self._unjudged:
            solved = "not judged yet"
        played = " on ".join(filter(None, [summary.actor, summary.label]))
        parts = [played or self.run.header["command"], solved]
        return one_line(" · ".join(filter(None, parts)))

    def curve(self) -> Curve:
        rows = [r for r in self.run.rows.values() if FILTERS["all"](r) and r["outcome"] in JUDGED]
        last = max((row["attempt"] for row in rows), default=0)
        if last <= 1:
            wins = accumulate(int(row["outcome"] == "won") for row in rows)
            return Curve("Episodes won so far", "episode", [w / n for n, w in enumerate(wins, 1)])
        first = {row["task"]: row["attempt"] for row in reversed(rows) if row["outcome"] == "won"}
        new = Counter(first.values())
        solved = accumulate(new[attempt] for attempt in range(1, last + 1))
        return Curve("Tasks solved so far", "attempt", [n / self.summary.tasks for n in solved])

    def groups(self) -> list[tuple[str, int, int]]:
        """Each type of task, with how many were solved and how many there are."""
        tasks = self.run.header["tasks"]
        solved = {row["task"] for row in self.rows("won")}
        total = Counter(task["group"] for task in tasks if task.get("group"))
        won = Counter(task.get("group") for task in tasks if task["id"] in solved)
        return [(one_line(group), won[group], total[group]) for group in sorted(total)]

    def overview(self) -> list[Section]:
        curve = self.curve()
        trend = (
            f"{curve.shares[0]:.0%} {sparkline(curve.shares)} {curve.shares[-1]:.0%}"
            if curve.shares
            else ""
        )
        groups = [line("", f"{won} of {total}  {name}") for name, won, total in self.groups()]
        return filled(
            *self.facts(),
            section(curve.title, [line(f"by {curve.unit}", trend)] if curve.shares[1:] else []),
            section("Solved by task type", groups),
        )

    def facts(self) -> list[Section]:
        return filled(
            section("Run", self._totals()),
            section("Fork", self._fork()),
            section("Cost", self._cost()),
        )

    def rounds(self) -> list[Section]:
        """What was decided between rounds, by mining and trials."""
        commits = [each for key, each in self.run.commits.items() if key not in self.run.rows]
        return filled(
            *(section(f"After {c['key']}", decision_lines(c["decisions"])) for c in commits)
        )

    @property
    def _unjudged(self) -> bool:
        return {row["outcome"] for row in self.run.rows.values()} == {"unjudged"}

    def _totals(self) -> Iterator[Line]:
        summary = self.summary
        yield line("played", f"{summary.label or 'tasks'}, by {summary.actor or 'an agent'}")
        first = f"{summary.won_first} at the first attempt"
        solved = f"{summary.won} of {count(summary.tasks, 'task')}, {first}"
        yield line("solved", "not judged yet" if self._unjudged else solved, "strong")
        others = f"{count(summary.trial_episodes, 'trial')}, {count(summary.errors, 'error')}"
        yield line("episodes", f"{count(summary.episodes, 'attempt')}, {others}")
        yield line("steps", f"{summary.steps:,}, of which {summary.forced_steps:,} left no choice")
        refused = f"{count(summary.rejected_proposals, 'proposal')} rejected"
        yield line("rules", f"{summary.rules} active, {summary.enforced} enforced, {refused}")
        # A recorder with no list of tasks has no end to reach.
        if not summary.complete and self.run.header["tasks"]:
            yield line("incomplete", summary.stop, "warn")

    def _fork(self) -> Iterator[Line]:
        if parent := self.run.header.get("parent"):
            yield line("from", f"step {parent['step']} of {parent['episode']} in {parent['run']}")
            yield line("changed", "; ".join(parent["changes"]) or "nothing")

    def _cost(self) -> Iterator[Line]:
        for role, usage in self.summary.usage.items():
            yield line(role, spent(usage))
        if self.run.header["command"] == "middleware":
            yield line("actor", "its model calls are not recorded")
        elif not self.summary.usage:
            yield line("models", "none was called")
        seconds = sum(row["seconds"] for row in self.run.rows.values())
        steps = count(self.summary.environment_steps, "environment step")
        yield line("play", f"{steps}, {seconds:,.1f} s in episodes")
