"""An episode as pages: one for each step, and a last one for its outcome and its lesson."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest

from mpr.debugger.lines import (
    OUTCOME_TONES,
    Line,
    Section,
    Tone,
    count,
    ending,
    filled,
    line,
    logic,
    section,
    spent,
)
from mpr.debugger.step_view import StepView, exchange, had_no_effect
from mpr.debugger.why_view import Block, block_lines, blocks_in, finding_lines, signal_lines
from mpr.errors import InputError
from mpr.memory.rules.facts import Situation, goal_of
from mpr.records import Call, Decision, Edit, Message, Try, calls_of, prompts_of
from mpr.runs.findings import Cause, Finding, read_finding
from mpr.runs.folder import Run, row_of
from mpr.text import one_line

ROUTINE_FIRINGS = 5
TROUBLES = {
    "loop": "loop",
    "no_effect": "no effect",
    "rejected": "rejection",
    "unreadable": "unreadable reply",
}
VERDICT_TONES: dict[str, Tone] = {
    "admitted": "good",
    "promoted": "good",
    "rejected": "bad",
    "retired": "bad",
    "demoted": "warn",
}


class EpisodeView:
    """Pages are counted from 1, so a step's page is its number."""

    def __init__(self, run: Run, id_: str) -> None:
        self.run, self.id = run, id_
        self.episode = run.episode(id_)
        self.steps = self.episode["steps"]
        self.end = len(self.steps) + bool(self.episode["unfinished"]) + 1
        self.goal = one_line(goal_of(self.episode["start"]), 300)
        self.ending = ending(self.episode["outcome"], self.episode["stop"])
        self.name = one_line(f"{self.episode['kind']} {self.episode['attempt']} ({id_})")
        self._situations = [Situation.at_start(self.episode["start"])]

    def check(self, page: int) -> int:
        if not 1 <= page <= self.end:
            steps = count(self.end - 1, "step")
            raise InputError(f"Episode {self.id} has {steps}. Give a --step from 1 to {self.end}.")
        return page

    def title(self, page: int) -> str:
        return "Outcome" if page == self.end else f"Step {page} of {self.end - 1}"

    def entry(self, page: int) -> Line:
        """A page in a list of them. Its label names its troubles."""
        if page == self.end:
            return line("", self.ending, OUTCOME_TONES[self.episode["outcome"]])
        troubles = self.troubles.get(page, [])
        action = self.steps[page - 1]["action"] if page <= len(self.steps) else "(not executed)"
        return line(", ".join(troubles), one_line(action), "warn" if troubles else "")

    def page(self, page: int) -> list[Section]:
        return self._outcome() if page == self.end else self.step(page).sections()

    def step(self, page: int) -> StepView:
        for past in self.steps[len(self._situations) - 1 : page - 1]:
            self._situations.append(self._situations[-1].after(past["action"], past["result"]))
        step = self.steps[page - 1] if page <= len(self.steps) else None
        situation = self._situations[min(page - 1, len(self.steps))]
        recall = step["recall"] if step else None
        rules = self.episode["rules"]
        cause = self._cause["rule"] if self._cause else None
        return StepView(situation, rules, recall, self._tries(page), step, self._routine, cause)

    def prompts(self, page: int) -> list[Section]:
        return [exchange(call, prompt) for call, prompt in self.calls(page)]

    def calls(self, page: int) -> list[tuple[Call, list[Message]]]:
        """The page's model calls: a step's by the actor, the outcome's by the other roles."""
        lesson = self.episode["lesson"]
        calls: Sequence[Call] = [call for each in self._tries(page) for call in each["calls"]]
        if page == self.end:
            calls = lesson["calls"] if lesson else []
        return [(call, self._prompts[id(call)]) for call in calls]

    @property
    def decisions(self) -> list[Decision]:
        return list(self.run.commits.get(self.id, {}).get("decisions", ()))

    @cached_property
    def finding(self) -> Finding | None:
        return read_finding(self.run, self.episode) if self.episode["outcome"] == "lost" else None

    @cached_property
    def blocks(self) -> list[Block]:
        if self.episode["outcome"] != "lost":
            return []
        return blocks_in(self.episode, [self.step(page) for page in range(1, self.end)])

    @property
    def blamed(self) -> int | None:
        """The step that the experiment or the reflection singles out, if either does."""
        return cause["step"] if (cause := self._cause) else self._reflected_on

    def reread(self) -> None:
        """After an experiment."""
        for name in ("finding", "_routine"):
            self.__dict__.pop(name, None)

    def rules_on(self, page: int) -> list[str]:
        ids = (each.rule for part in self.page(page) for each in part.lines if each.rule)
        return list(dict.fromkeys(ids))

    @cached_property
    def troubles(self) -> dict[int, list[str]]:
        """By page. Read from the steps too, since not every recorder extracts signals."""
        found = [(signal["step"], signal["kind"]) for signal in self.episode["signals"]]
        for page in range(1, self.end):
            layers = [each["rejection"]["layer"] for each in self._tries(page) if each["rejection"]]
            found += [(page, "unreadable" if layer == "reply" else "rejected") for layer in layers]
        found += [(n, "no_effect") for n, s in enumerate(self.steps, 1) if had_no_effect(s)]
        troubles: dict[int, list[str]] = {}
        for page, kind in sorted(set(found)):
            if kind in TROUBLES:
                troubles.setdefault(page, []).append(TROUBLES[kind])
        return troubles

    def next_trouble(self, page: int, direction: int = 1) -> int | None:
        """The next page with trouble, going round at the end."""
        pages = sorted(self.troubles, reverse=direction < 0)
        ahead = [each for each in pages if (each - page) * direction > 0]
        return next(iter(ahead or pages), None)

    def first_difference(self, other: "EpisodeView") -> int | None:
        """The first page on which the two act differently or get different results."""
        moves = ([(s["action"], s["result"]["text"]) for s in v.steps] for v in (self, other))
        return next((n for n, (a, b) in enumerate(zip_longest(*moves), 1) if a != b), None)

    @cached_property
    def _routine(self) -> set[str]:
        rules = self.episode["rules"]
        fired = Counter(id_ for step in self.steps for id_ in step["fired"] if id_ in rules)
        often = max(ROUTINE_FIRINGS, len(self.steps) / 3)
        ids = {id_ for id_, n in fired.items() if n >= often and rules[id_]["effect"] == "forbid"}
        return ids - {self._cause["rule"]} if self._cause else ids

    @property
    def _cause(self) -> Cause | None:
        with suppress(InputError):
            return next(iter(self.finding["causes"]), None) if self.finding else None
        return None

    @property
    def _reflected_on(self) -> int | None:
        lesson = self.episode["lesson"]
        step = lesson["blamed"] if lesson and not lesson["ungrounded"] else None
        return step if step and 1 <= step < self.end else None

    @cached_property
    def _prompts(self) -> dict[int, list[Message]]:
        calls = calls_of(self.episode)
        return dict(zip(map(id, calls), prompts_of(calls), strict=True))

    def _tries(self, page: int) -> list[Try]:
        if page <= len(self.steps):
            return self.steps[page - 1]["tries"]
        return self.episode["unfinished"] if page < self.end else []

    def _outcome(self) -> list[Section]:
        lesson = self.episode["lesson"]
        proposals = [each for edit in lesson["edits"] for each in _edit(edit)] if lesson else []
        proposals += (
            [line("malformed", each, "bad") for each in lesson["problems"]] if lesson else []
        )
        return filled(
            section("Why", self.why()),
            section("Reflection", self._reflection()),
            section("Blocked", block_lines(self.episode, self.blocks, self._cause)),
            section("Signals", signal_lines(self.episode, self.blocks)),
            section("Proposal", proposals),
            section("Gate", decision_lines(self.decisions)),
            section("Episode", self._facts()),
        )

    def why(self) -> Iterator[Line]:
        try:
            finding = self.finding
        except InputError as error:
            yield line("experiment", error, "warn")
            return
        episode = self.episode
        untold = not episode["lesson"] and self.run.header["source"].get("environment")
        if finding:
            yield from finding_lines(episode, finding)
        elif episode["outcome"] == "lost" and episode["rules"] and untold:
            untested = "Not tested yet. `mpr why`, or x in the app, forks it without each rule."
            yield line("experiment", untested, "dim")

    def _facts(self) -> Iterator[Line]:
        episode = self.episode
        row = row_of(episode)
        yield line("outcome", self.ending, OUTCOME_TONES[episode["outcome"]])
        yield line("task", episode["task"])
        if not self.steps:
            yield line("saw", episode["start"]["text"])
        yield line("actor", episode["actor"])
        forced = f"{row['forced']} left no choice, {count(row['rejections'], 'rejection')}"
        yield line("steps", f"{row['steps']} ({forced}), {episode['seconds']:.2f} s")
        for role, usage in row["usage"].items():
            yield line(f"{role} use", spent(usage), "dim")

    def _reflection(self) -> Iterator[Line]:
        if (lesson := self.episode["lesson"]) is None:
            return
        if blamed := self._reflected_on:
            yield line("blamed", f"step {blamed}: {self.entry(blamed).text}", "strong")
        elif not lesson["ungrounded"]:
            yield line("blamed", "no single step", "dim")
        yield line("reflection", lesson["reflection"])
        if lesson["ungrounded"]:
            yield line("ungrounded", f"{lesson['ungrounded']} So it yields no rule.", "bad")
        elif not lesson["edits"] and not lesson["problems"]:
            yield line("", "No change to the rules was proposed.", "dim")


def decision_lines(decisions: Sequence[Decision]) -> Iterator[Line]:
    for each in decisions:
        named = f"{each['rule'] or ''}  {each['text']}".strip() or "(no rule)"
        yield line(each["verdict"], named, VERDICT_TONES.get(each["verdict"], ""), each["rule"])
        yield line("", each["reason"], "dim")


def _edit(edit: Edit) -> Iterator[Line]:
    rule = edit["rule"] or {}
    yield line(edit["op"], f"{edit['id'] or ''}  {rule.get('text', '')}".strip(), "", edit["id"])
    if rule:
        does = logic(rule.get("effect", "advise"), rule.get("action"), rule.get("when"))
        yield line("", does, "code")
