"""A run's rules: where each came from, how it changed, and where it acted."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mpr.debugger.lines import (
    Line,
    Section,
    Tone,
    count,
    filled,
    line,
    logic,
    section,
    sparkline,
    steps_named,
)
from mpr.records import Episode
from mpr.rule import StoredRule
from mpr.runs.folder import Run

STATUS_TONES: dict[str, Tone] = {
    "enforced": "good",
    "advisory": "",
    "candidate": "dim",
    "retired": "dim",
}
SOURCES = {
    "model": "written by a model",
    "mined": "mined",
    "built-in": "built-in",
    "user": "stated by a user",
}


class Use(NamedTuple):
    episode: str
    how: str
    """recalled, fired, overridden or advised."""
    steps: list[int]


@dataclass
class RuleView:
    revisions: dict[int, tuple[StoredRule, str]] = field(default_factory=dict)
    """By number, each with where in the run it appeared."""
    record: list[tuple[int, int]] = field(default_factory=list)
    """Wins and losses when the run first met it, and after each episode that counted."""
    from_zero: bool = False
    """The run holds no earlier counts, as a recorded turn does not."""

    @property
    def rule(self) -> StoredRule:
        return self.revisions[max(self.revisions)][0]

    @property
    def confidence(self) -> list[float]:
        rule = self.rule
        stages = (rule.model_copy(update={"wins": w, "losses": n}) for w, n in self.record)
        return [stage.confidence for stage in stages]

    def sections(self, uses: list[Use] | None) -> list[Section]:
        """`uses` is None while the episodes are still being read."""
        return filled(
            section(f"Rule {self.rule.id}", self._facts()),
            section("Used", _totals(uses)),
            section("Revisions", self._history()),
        )

    def _facts(self) -> Iterator[Line]:
        rule, confidence, (wins, losses) = self.rule, self.confidence, self.record[-1]
        yield line("says", rule.text, "strong")
        yield line("does", logic(rule.effect, rule.action, rule.when), "code")
        approved = ", approved by a person" if rule.approved else ""
        yield line("status", rule.status + approved, STATUS_TONES[rule.status])
        origin = f", from {', '.join(rule.origin)}" if rule.origin else ""
        yield line("origin", SOURCES[rule.source] + origin)
        scope = " in this run alone" * self.from_zero
        yield line("confidence", f"{confidence[-1]:.2f} ({wins} won, {losses} lost{scope})")
        if len(confidence) > 1:
            yield line(
                "over time", f"{confidence[0]:.2f} {sparkline(confidence)} {confidence[-1]:.2f}"
            )

    def _history(self) -> Iterator[Line]:
        before = None
        for number, (rule, where) in sorted(self.revisions.items()):
            yield line(f"revision {number}", f"{rule.status}, {where}", STATUS_TONES[rule.status])
            yield line("", rule.reason, "dim")
            does = logic(rule.effect, rule.action, rule.when)
            if before != (rule.text, does) and len(self.revisions) > 1:
                yield line("", rule.text)
                yield line("", does, "code")
            before = (rule.text, does)


def rule_views(run: Run) -> dict[str, RuleView]:
    """By id, those with the most power first."""
    views: dict[str, RuleView] = {}
    for event in run.events:
        where = f"after {event['key']}" if event["type"] == "commit" else "as the run found it"
        for saved in event.get("revisions", ()):
            rule = StoredRule.model_validate(saved)
            first = RuleView(record=[(rule.wins, rule.losses)], from_zero="wins" not in saved)
            view = views.setdefault(rule.id, first)
            view.revisions.setdefault(rule.revision, (rule, where))
        for id_, evidence in event.get("evidence", ()):
            # As in the memory: an outcome counts once it is known, and if the rule was followed.
            if id_ in views and evidence["won"] is not None and not evidence["shadow"]:
                wins, losses = views[id_].record[-1]
                views[id_].record.append((wins + evidence["won"], losses + (not evidence["won"])))
    order = list(STATUS_TONES)
    return dict(sorted(views.items(), key=lambda pair: order.index(pair[1].rule.status)))


def uses_in(episode: Episode) -> Iterator[tuple[str, Use]]:
    """Each rule's id, with one way in which the episode used it."""
    found: dict[tuple[str, str], list[int]] = {}
    for number, step in enumerate(episode["steps"], 1):
        ways = {
            "recalled": [hit["id"] for hit in step["recall"]["injected"]] if step["recall"] else [],
            "fired": step["fired"],
            "overridden": step["yielded"],
            "advised": step["shadow"],
        }
        for how, ids in ways.items():
            for id_ in ids:
                found.setdefault((id_, how), []).append(number)
    for each in episode["unfinished"]:
        if each["rejection"] and (rule := each["rejection"]["rule"]):
            found.setdefault((rule, "fired"), []).append(len(episode["steps"]) + 1)
    return ((id_, Use(episode["id"], how, steps)) for (id_, how), steps in found.items())


def use_line(use: Use, run: Run) -> Line:
    where = steps_named(sorted(set(use.steps)))
    return line(use.how, f"{use.episode} ({run.rows[use.episode]['outcome']}), {where}")


def _totals(uses: list[Use] | None) -> Iterator[Line]:
    if not uses:
        yield line(
            "", "Reading the episodes…" if uses is None else "In no attempt of this run.", "dim"
        )
        return
    for how, episodes in Counter(use.how for use in uses).items():
        steps = sum(len(set(use.steps)) for use in uses if use.how == how)
        yield line(how, f"at {count(steps, 'step')} of {count(episodes, 'episode')}")
