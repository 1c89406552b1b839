"""A run as a source: its attempts, its scores, and its rules with where they acted. Opening it
reads its event log alone."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from mpr.debugger.episodes import EpisodeView, ending, steps_named
from mpr.debugger.steps import spent
from mpr.debugger.views import (
    SOURCES,
    TONES,
    Chart,
    Filter,
    Line,
    Overview,
    Place,
    Progress,
    Row,
    RuleView,
    Section,
    Source,
    count,
    decision_lines,
    filled,
    folded,
    line,
    logic,
    one_rule,
    section,
    sparkline,
    stand_in,
)
from mpr.errors import InputError
from mpr.records import Episode, Json
from mpr.rule import StoredRule
from mpr.runs.folder import WINNER, Run, Summary, home_of, summarize
from mpr.runs.folder import EpisodeRow as Played
from mpr.text import one_line

BY_POWER = ("enforced", "advisory", "candidate", "retired")
FILTERS: dict[str, Callable[[Played], bool]] = {
    "all": lambda row: row["kind"] == "attempt",
    "lost": lambda row: row["kind"] == "attempt" and row["outcome"] == "lost",
    "won": lambda row: row["kind"] == "attempt" and row["outcome"] == "won",
    "error": lambda row: row["outcome"] == "error",
    "rejected": lambda row: row["kind"] == "attempt" and row["rejections"] > 0,
    "trial": lambda row: row["kind"] == "trial",
}


class Use(NamedTuple):
    episode: str
    how: str
    """recalled, fired, overridden or advised."""
    steps: list[int]


class RunView(Source):
    noun, filters = "episode", tuple(FILTERS)
    headings = ("episode", "outcome", "task", "goal")

    def __init__(self, path: str | Path) -> None:
        self.run = Run(path)
        if self.run.header["command"] == "learn":
            raise InputError(
                f"{path} is from `mpr learn`, which plays no episodes. Repeat that command with "
                "this --out to see its report. events.jsonl holds its prompts and replies."
            )
        self.path = self.run.path.resolve()
        self.name = one_line(self.path.name)
        self._uses: dict[str, list[Use]] | None = None

    def refresh(self) -> bool:
        if changed := self.run.refresh():
            self._uses = None
            for name in ("summary", "_rules"):
                self.__dict__.pop(name, None)
        return changed

    @cached_property
    def summary(self) -> Summary:
        return summarize(self.run)

    def headline(self) -> str:
        summary = self.summary
        played = " on ".join(filter(None, [summary.actor, summary.label]))
        parts = [played or self.run.header["command"], self._solved()]
        return one_line(" · ".join(parts if summary.complete else [*parts, "not finished"]))

    def json(self) -> Json:
        return self.summary.model_dump() | {"parent": self.run.header.get("parent")}

    def played(self, only: str = "all") -> list[Played]:
        """In the order of their tasks."""
        tasks: dict[str, list[Played]] = {task["id"]: [] for task in self.run.header["tasks"]}
        for row in filter(FILTERS[self.check(only)], list(self.run.rows.values())):
            tasks.setdefault(row["task"], []).append(row)
        return [row for rows in tasks.values() for row in rows]

    def rows(self, chosen: Filter, progress: Progress = str) -> Iterator[Row]:
        terms = chosen.terms
        for row in self.played(chosen.only):
            text = one_line(f"{row['id']} {row['task']} {row['goal']} {row['stop']}").lower()
            if all(term in text for term in terms):
                note, task = ending(row["outcome"], row["stop"]), one_line(row["task"])
                sizes = f"{count(row['steps'], 'step')} · {count(row['rejections'], 'rejection')}"
                about = f"{row['kind']} {row['attempt']} · {note} · {sizes}"
                data = {key: value for key, value in row.items() if key != "type"}
                goal = one_line(row["goal"])
                yield Row(row["id"], row["outcome"], goal, note, task, about, row["task"], data)

    def open(self, which: Row | str) -> EpisodeView:
        return self.episode(which if isinstance(which, str) else which.id)

    def episode(self, name: str) -> EpisodeView:
        """By its id or a part that only it has, or the last attempt at the task of that name."""
        if name in self.run.rows:
            return EpisodeView(self.run, name)
        found = [row["id"] for row in self.played() if row["task"] == name][-1:]
        found = found or [row["id"] for row in self.played() if name in row["id"]]
        if len(found) > 1:
            some = one_line(", ".join(found), 100)
            raise InputError(f"{len(found)} episodes match `{name}` ({some}). Give a whole id.")
        return EpisodeView(self.run, found[0] if found else name)

    def rules(self, first: Sequence[str] = (), progress: Progress | None = None) -> list[RuleView]:
        if progress:
            self.uses(progress)
        known = self._rules
        return [known[id_] for id_ in dict.fromkeys([*first, *known]) if id_ in known]

    def rules_heading(self, rules: Sequence[RuleView]) -> str:
        return count(len(rules), "rule") if rules else "This run had no rules."

    def rule(self, start: str) -> RuleView:
        return self._rules[one_rule(start, self._rules, "`mpr show --rules` lists them.")]

    def uses(self, progress: Progress = str) -> dict[str, list[Use]]:
        """By rule. This reads every attempt. One that is damaged says so when it is opened."""
        if (uses := self._uses) is None:
            uses = {}
            for number, row in enumerate(self.played(), 1):
                progress(number)
                with suppress(InputError):
                    for id_, use in _uses_in(self.run.episode(row["id"])):
                        uses.setdefault(id_, []).append(use)
            self._uses = uses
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
                return RunView(home_of(self.run, episode.id) / WINNER).first()
        return None

    def first(self) -> "tuple[RunView, EpisodeView]":
        """With its first episode, which is a fork's only one."""
        return self, self.episode(next(iter(self.run.rows), ""))

    def overview(self, chosen: Filter, progress: Progress = str) -> Overview:
        sections = filled(
            section("Run", self._totals()),
            section("Fork", self._fork()),
            section("Cost", self._cost()),
            section("Between rounds", self._rounds()),
        )
        return Overview(sections, [each for each in (self._curve(), self._types()) if each.points])

    @cached_property
    def _rules(self) -> dict[str, "RunRule"]:
        rules: dict[str, RunRule] = {}
        for event in self.run.events:
            where = f"after {event['key']}" if event["type"] == "commit" else "as the run found it"
            for saved in event.get("revisions", ()):
                rule = StoredRule.model_validate(saved)
                known = rules.setdefault(rule.id, RunRule(self, rule))
                known.revisions.setdefault(rule.revision, (rule, where))
            for id_, evidence in event.get("evidence", ()):
                # As in the memory: an outcome counts once it is known, if the rule was followed.
                if id_ in rules and (won := evidence["won"]) is not None and not evidence["shadow"]:
                    wins, losses = rules[id_].record[-1]
                    rules[id_].record.append((wins + won, losses + (not won)))
        return dict(sorted(rules.items(), key=lambda pair: BY_POWER.index(pair[1].rule.status)))

    def _curve(self) -> Chart:
        rows = [r for r in self.run.rows.values() if FILTERS["won"](r) or FILTERS["lost"](r)]
        last = max((row["attempt"] for row in rows), default=0)
        if last <= 1:
            wins = accumulate(int(row["outcome"] == "won") for row in rows)
            points = [(str(n), won, n) for n, won in enumerate(wins, 1)]
            return Chart("line", "Episodes won so far, by episode", points)
        first = {row["task"]: row["attempt"] for row in reversed(rows) if row["outcome"] == "won"}
        new = Counter(first.values())
        solved = accumulate(new[attempt] for attempt in range(1, last + 1))
        points = [(str(n), won, self.summary.tasks) for n, won in enumerate(solved, 1)]
        return Chart("line", "Tasks solved so far, by attempt", points)

    def _types(self) -> Chart:
        tasks, solved = self.run.header["tasks"], {row["task"] for row in self.played("won")}
        total = Counter(task["group"] for task in tasks if task.get("group"))
        won = Counter(task.get("group") for task in tasks if task["id"] in solved)
        points = [(one_line(group), won[group], total[group]) for group in sorted(total)]
        return Chart("bars", "Solved by task type", points)

    def _solved(self) -> str:
        if {row["outcome"] for row in self.run.rows.values()} == {"unjudged"}:
            return "not judged yet"
        return f"{self.summary.won} of {count(self.summary.tasks, 'task')} solved"

    def _totals(self) -> Iterator[Line]:
        summary = self.summary
        yield line("played", f"{summary.label or 'tasks'}, by {summary.actor or 'an agent'}")
        first = f"{summary.won_first} at the first attempt"
        yield line("solved", f"{self._solved().removesuffix(' solved')}, {first}", "strong")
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
        if not self.summary.usage:
            yield line("models", "no call was recorded")
        seconds = sum(row["seconds"] for row in self.run.rows.values())
        steps = count(self.summary.environment_steps, "environment step")
        yield line("play", f"{steps}, {seconds:,.1f} s in episodes")

    def _rounds(self) -> Iterator[Line]:
        """What mining and trials decided."""
        for key, commit in self.run.commits.items():
            if key not in self.run.rows and (decided := commit["decisions"]):
                yield stand_in("folded", f"{count(len(decided), 'decision')} after {key}")
                yield from folded([line("after", key, "strong"), *decision_lines(decided)])


class RunRule(RuleView):
    places_title = "Where"

    def __init__(self, source: RunView, first: StoredRule) -> None:
        self.source, self.id = source, first.id
        self.revisions: dict[int, tuple[StoredRule, str]] = {}
        """By number, each with where in the run it appeared."""
        self.record = [(first.wins, first.losses)]
        """Wins and losses when the run first met it, and after each episode that counted."""

    @property
    def rule(self) -> StoredRule:
        return self.revisions[max(self.revisions)][0]

    @property
    def uses(self) -> list[Use]:
        return self.source.uses().get(self.id, [])

    @cached_property
    def confidence(self) -> list[float]:
        rule = self.rule
        return [rule.model_copy(update={"wins": w, "losses": n}).confidence for w, n in self.record]

    def entry(self) -> Line:
        return line(self.rule.status, one_line(self.rule.text), TONES.get(self.rule.status, ""))

    def brief(self) -> list[Section]:
        rule = self.rule
        said = one_line(f"{rule.text} [{logic(rule.effect, rule.action, rule.when)}]")
        return [section("", [line(self.id, f"{rule.status:<9} {self.confidence[-1]:.2f}  {said}")])]

    def summary(self) -> list[Section]:
        return [
            section(f"Rule {self.id}", self._facts()),
            section("Used", self._totals()),
            section("Revisions", self._history()),
        ]

    def places(self) -> list[Place]:
        rows = self.source.run.rows
        return [
            Place(line(how, f"{id_} ({rows[id_]['outcome']}), {steps_named(at)}"), id_, at[0])
            for id_, how, at in self.uses
        ]

    def json(self, whole: bool) -> Json:
        wins, losses = self.record[-1]
        found = self.rule.model_dump(mode="json")
        found |= {"wins": wins, "losses": losses, "confidence": self.confidence[-1]}
        if whole:
            found["confidence_over_time"] = self.confidence
            found["revisions"] = [r.model_dump(mode="json") for r, _ in self.revisions.values()]
            found["uses"] = [use._asdict() for use in self.uses]
        return found

    def _facts(self) -> Iterator[Line]:
        rule, trend, (wins, losses) = self.rule, self.confidence, self.record[-1]
        yield line("says", rule.text, "strong")
        yield line("does", logic(rule.effect, rule.action, rule.when), "code")
        approved = ", approved by a person" if rule.approved else ""
        yield line("status", rule.status + approved, TONES.get(rule.status, ""))
        origin = f", from {', '.join(rule.origin)}" if rule.origin else ""
        yield line("origin", SOURCES.get(rule.source, rule.source) + origin)
        yield line("confidence", f"{trend[-1]:.2f} ({wins} won, {losses} lost)")
        if len(trend) > 1:
            yield line("over time", f"{trend[0]:.2f} {sparkline(trend)} {trend[-1]:.2f}")

    def _totals(self) -> Iterator[Line]:
        if not self.uses:
            yield line("", "In no attempt of this run.", "dim")
        for how, episodes in Counter(use.how for use in self.uses).items():
            steps = sum(len(use.steps) for use in self.uses if use.how == how)
            yield line(how, f"at {count(steps, 'step')} of {count(episodes, 'episode')}")

    def _history(self) -> Iterator[Line]:
        before = None
        for number, (rule, where) in sorted(self.revisions.items()):
            yield line(f"revision {number}", f"{rule.status}, {where}", TONES.get(rule.status, ""))
            yield line("", rule.reason, "dim")
            does = logic(rule.effect, rule.action, rule.when)
            if before != (rule.text, does) and len(self.revisions) > 1:
                yield line("", rule.text)
                yield line("", does, "code")
            before = (rule.text, does)


def _uses_in(episode: Episode) -> Iterator[tuple[str, Use]]:
    """Each rule's id, with one way in which the episode used it."""
    found: dict[tuple[str, str], set[int]] = {}
    for number, step in enumerate(episode["steps"], 1):
        ways = {
            "recalled": [hit["id"] for hit in step["recall"]["injected"]] if step["recall"] else [],
            "fired": step["fired"],
            "overridden": step["yielded"],
            "advised": step["shadow"],
        }
        for how, ids in ways.items():
            for id_ in ids:
                found.setdefault((id_, how), set()).add(number)
    for each in episode["unfinished"]:
        if each["rejection"] and (rule := each["rejection"]["rule"]):
            found.setdefault((rule, "fired"), set()).add(len(episode["steps"]) + 1)
    return ((id_, Use(episode["id"], how, sorted(at))) for (id_, how), at in found.items())
