"""The prompts for learning from logs. Each fills the room that it is given, in characters."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

from mpr.memory.learning.backtest import CallTrail
from mpr.memory.learning.edits import MAX_EDITS
from mpr.memory.learning.logs import exhibits
from mpr.memory.learning.logs.casebook import Casebook
from mpr.memory.learning.logs.groups import MAX_ADVICE, Group, rules_of
from mpr.memory.learning.merit import History, outweighs, summary
from mpr.memory.learning.trajectory import render
from mpr.memory.learning.transcripts import cut, describe_conversation, steps_of
from mpr.memory.rules.cel import condition
from mpr.memory.rules.scene import Scene
from mpr.memory.rules.vocabulary import CALL_FACTS
from mpr.records import Message
from mpr.rule import Rule
from mpr.text import quoted

ROOMS = (56_000, 24_000, 9_000, 4_000)
"""The later ones are for a model whose context the first overflows."""
FALSE_BLOCKS_SHOWN = 4
MISSES_TO_REPAIR = 3


class Brief(NamedTuple):
    messages: list[Message]
    shown: list[str]
    """The runs in it, in order."""


Exhibit = tuple[str, str]
"""A run's id, and the text about it."""


@dataclass(frozen=True)
class Briefs:
    casebook: Casebook
    history: History
    """Of the runs that a model may see."""
    policy: str
    stored: Sequence[Rule]
    """The blocking rules that the memory has already."""

    def survey(self, room: int) -> Brief:
        tools = self._tools(self.casebook.tools, min(500, room // (3 * len(self.casebook.tools))))
        return Brief([Message(role="user", content=render("logs_survey", tools=tools))], [])

    def reflection(self, group: Group, writing: Sequence[str], room: int) -> Brief:
        """Failed runs, and after every second one the passed run that is most like it."""
        book, tools = self.casebook, group["tools"]
        failed = book.runs(tools, writing, passed=False)

        def trails() -> Iterator[CallTrail]:
            for number, trail in enumerate(failed):
                yield trail
                if number % 2 == 0 and (other := book.counterpart(trail)):
                    yield other

        def exhibit(number: int, trail: CallTrail) -> Exhibit:
            conversation, chars = book.conversations[trail.episode], max(room // 14, 1500)
            steps = {event: step for step, event in enumerate(steps_of(conversation), 1)}
            facts = [
                f"Facts, step {steps[len(s.past)]}: {exhibits.describe_call(s, chars // 4, False)}"
                for s in book.calls(trail, tools)[:2]
            ]
            transcript = describe_conversation(conversation, chars, setting=False)
            return trail.episode, "\n".join([f"Run {number}:", transcript, *facts])

        runs = (exhibit(number, trail) for number, trail in enumerate(_once(trails()), 1))
        values = {"tools": tools, "failed": len(failed), "max_advice": MAX_ADVICE}
        return self._brief("logs_reflector", "logs_runs", runs, room, **values)

    def draft(self, group: Group, writing: Sequence[str], room: int) -> Brief:
        """The blamed calls, and then calls of passed and of failed runs in turn."""
        book, tools = self.casebook, group["tools"]
        failed = book.runs(tools, writing, passed=False)
        blamed = {id for id, blame in group["blame"].items() if blame["events"]}
        failed.sort(key=lambda trail: trail.episode not in blamed)
        passed = book.runs(tools, writing, passed=True)
        calls = (
            self._call(trail, book.calls(trail, tools), group, room)
            for pair in zip_longest(failed, passed)
            for trail in filter(None, pair)
        )
        return self._for_distiller(group, calls, room, tested=[])

    def repair(self, group: Group, writing: Sequence[str], room: int) -> Brief:
        """Each rule's back-test, with its false blocks, and then the failures that all miss."""
        rules = rules_of(group)
        false = [list(self._false_blocks(n, rule, room)) for n, rule in enumerate(rules, 1)]
        firsts = [each for row in zip_longest(*false) for each in row if each]
        misses = (
            self._call(trail, self.casebook.calls(trail, group["tools"]), group, room, "MISSED: ")
            for trail in self._misses(group, writing)
        )
        calls = (each for pair in zip_longest(firsts, misses) for each in pair if each)
        return self._for_distiller(group, calls, room, [self._tested(rule) for rule in rules])

    def needs_repair(self, group: Group, writing: Sequence[str]) -> bool:
        """The first repair is for anything that could be better, a later one only for a loss."""
        drafts, records = group["drafts"], [self.history.record(r) for r in rules_of(group)]
        if group["problems"]:
            return True
        if group["asked"] == 1:
            missed = len(self._misses(group, writing)) >= MISSES_TO_REPAIR
            return missed or any(record.passed_stopped for record in records)
        lost = any(each.failed_stopped > 1 and not outweighs(each) for each in records)
        return lost and drafts[-2:-1] != drafts[-1:]

    def _for_distiller(
        self, group: Group, calls: Iterable[Exhibit], room: int, tested: list[str]
    ) -> Brief:
        tools = group["tools"]
        scenes = {name: self._worked.get(name, []) for name in tools}
        # A rule can read only what came before its call.
        earlier = {n for each in scenes.values() for scene in each for n in scene.facts["done"]}
        names = [*tools, *sorted(earlier - set(tools))][:30]
        lacking = exhibits.lacking_facts([scene for each in scenes.values() for scene in each])
        return self._brief(
            "logs_distiller",
            "logs_calls",
            calls,
            room,
            tools=tools,
            facts={name: text for name, text in CALL_FACTS.items() if name not in lacking},
            shapes=self._tools(names, max(room // (3 * len(names)), 150)),
            about=[line for n in tools for line in exhibits.describe_about(n, scenes[n])],
            lessons=group["lessons"],
            stored=[_line(rule) for rule in self.stored if rule.action in tools][:MAX_EDITS],
            tested=tested,
            problems=group["problems"],
            repair=group["asked"] > 0,
            allowed=self.history.allowed,
            max_edits=MAX_EDITS,
        )

    def _brief(
        self, system: str, user: str, cases: Iterable[Exhibit], room: int, **values: Any
    ) -> Brief:
        # A long policy is given whole, in room of its own, unless the context has overflowed.
        values["policy"] = cut(self.policy, len(self.policy) if room == ROOMS[0] else room // 3)
        opening = render(system, **values)
        left = max(room - len(opening) - len(render(user, cases=[], **values)), room // 3)
        shown: list[Exhibit] = []
        for case in cases:
            if (left := left - len(case[1])) < 0 and shown:
                break
            shown.append(case)
        content = render(user, cases=[text for _, text in shown], **values)
        messages = [Message(role="system", content=opening), Message(role="user", content=content)]
        return Brief(messages, [id for id, _ in shown])

    @cached_property
    def _worked(self) -> dict[str, list[Scene]]:
        return exhibits.worked_calls(self.casebook.open)

    def _tools(self, names: Sequence[str], width: int) -> list[str]:
        tools = self.casebook.vocabulary.tools or {}
        return [
            exhibits.describe_tool(name, tools[name], self._worked.get(name, []), width)
            for name in names
            if name in tools
        ]

    def _call(
        self, trail: CallTrail, scenes: list[Scene], group: Group, room: int, label: str = ""
    ) -> Exhibit:
        blame = group["blame"].get(trail.episode)
        blamed = [scene for scene in scenes if blame and len(scene.past) in blame["events"]]
        note = "a passed run" if trail.passed else "a failed run"
        note += f", as one of {len(scenes)} such calls" * (len(scenes) > 1)
        if blame and not trail.passed:
            view = "This call is to blame" if blamed else "The mistake may lie elsewhere"
            note += f". {view}: {quoted(blame['cause'])}"
        if comment := self.casebook.conversations[trail.episode].get("comment"):
            note += f". Comment: {quoted(comment, 300)}"
        text = exhibits.describe_call((blamed or scenes)[-1], _width(room))
        return trail.episode, f"{label}In {note}\n  {text}"

    def _false_blocks(self, number: int, rule: Rule, room: int) -> Iterator[Exhibit]:
        blocked = [b for b in self.history.test(rule).blocks[""] if b["counts"] and b["passed"]]
        trails = self.history.trails
        # One of each task first.
        firsts = {trails[each["conversation"]].task: each for each in reversed(blocked)}
        blocked.sort(key=lambda each: each is not firsts[trails[each["conversation"]].task])
        for each in blocked[:FALSE_BLOCKS_SHOWN]:
            scene = _scene_at(trails[each["conversation"]], each["event"])
            why = f", since it could not be evaluated: {quoted(each['unevaluated'] or '', 300)}"
            head = f"FALSE BLOCK by rule {number}, in a passed run{why * bool(each['unevaluated'])}"
            named = condition(rule.when).constants if rule.when else ()
            text = exhibits.describe_call(scene, _width(room), results=named)
            yield each["conversation"], f"{head}\n  {text}"

    def _misses(self, group: Group, writing: Sequence[str]) -> list[CallTrail]:
        """A run is missed too if it is stopped only at a call that is not to blame."""
        rules = [*self.stored, *rules_of(group)]
        blocks = (each for rule in rules for each in self.history.test(rule).blocks[""])
        blocked = {(each["conversation"], each["event"]) for each in blocks}

        def is_missed(trail: CallTrail) -> bool:
            suspects = [len(scene.past) for scene in self.casebook.calls(trail, group["tools"])]
            if blame := group["blame"].get(trail.episode):
                suspects = [event for event in suspects if event in blame["events"]]
            return bool(suspects) and not any((trail.episode, e) in blocked for e in suspects)

        return list(filter(is_missed, self.casebook.runs(group["tools"], writing, passed=False)))

    def _tested(self, rule: Rule) -> str:
        record, trails = self.history.record(rule), self.history.trails
        blocked = [each for each in self.history.test(rule).blocks[""] if each["counts"]]
        real = {
            id
            for id, event in ((b["conversation"], b["event"]) for b in blocked if not b["passed"])
            if not self.casebook.is_cleared(trails[id], _scene_at(trails[id], event))
        }
        notes = [self.history.objection(rule, (), None) or f"Back-test: {summary(record)}."]
        if idle := record.failed_stopped - len(real):
            notes.append(
                f"In {idle} of the failed, it stops only calls that a passed run made too."
            )
        if doubts := [each["unevaluated"] for each in blocked if each["unevaluated"]]:
            notes.append(f"It could not be evaluated on {len(doubts)} calls: {doubts[0]}")
        return f"{_line(rule)}\n   {quoted(' '.join(notes))}"


def _once(trails: Iterable[CallTrail]) -> Iterator[CallTrail]:
    met = set()
    for trail in trails:
        if trail.episode not in met:
            met.add(trail.episode)
            yield trail


def _scene_at(trail: CallTrail, event: int) -> Scene:
    return next(scene for scene in trail.scenes if len(scene.past) == event)


def _width(room: int) -> int:
    return max(room // 50, 300)


def _line(rule: Rule) -> str:
    fields = rule.model_dump(include={"text", "effect", "action", "when"})
    return quoted(json.dumps(fields, ensure_ascii=False))
