"""One rule under review: what it says, where it came from, and what it would have stopped."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

from mpr.conversations.model import Conversation, ToolCall
from mpr.debugger.conversations.chat import call_text, signature
from mpr.debugger.conversations.sources import judged
from mpr.debugger.lines import (
    Line,
    Section,
    Tone,
    count,
    filled,
    folded,
    line,
    logic,
    section,
    shortened,
    stand_in,
)
from mpr.debugger.rule_view import SOURCES, STATUS_TONES
from mpr.debugger.step_view import fact_lines
from mpr.rule import Mark, Record, StoredRule
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.memory.learning.history import Backtest, BlockedCall

CALLS_SHOWN, ORIGINS_SHOWN, TEXT_SHOWN = 4, 2, 240


class Origin(NamedTuple):
    request: str
    comment: str


class Context(NamedTuple):
    """Enough of a blocked call's conversation to judge the block by."""

    call: str
    said: str
    """The user's last message before it."""
    request: str


def context_of(conversation: Conversation, event: int) -> Context:
    events = conversation["events"]
    said = [e["text"] for e in events[:event] if e["type"] == "said" and e["by"] == "user"] or [""]
    return Context(call_text(cast(ToolCall, events[event])), said[-1], said[0])


@dataclass
class Case:
    rule: StoredRule
    tested: "Backtest"
    contexts: Mapping[tuple[str, int], Context]
    origins: Mapping[str, Origin]
    marks: dict[tuple[str, str], Mark]

    @cached_property
    def calls(self) -> "list[BlockedCall]":
        """The disputed first, then the catches. Marking one does not move it."""

        def place(call: "BlockedCall") -> tuple[bool, int, bool]:
            verdict = [True, False, None].index(call["passed"])
            return call["status"] != "ok", verdict, call["mark"] is not None

        return sorted(self.tested.blocks.get(self.rule.id, ()), key=place)

    @property
    def disputed(self) -> int:
        """Blocks in runs that passed, on which nobody has given their word."""
        return sum(c["counts"] and c["passed"] is True and c["mark"] is None for c in self.calls)

    @property
    def record(self) -> Record | None:
        """On the open conversations or, if there are none, as the memory has it."""
        if self.tested.runs and self.rule.id in self.tested.rules:
            return self.tested.record(self.rule.id)
        return self.rule.record

    @property
    def rank(self) -> tuple[object, ...]:
        """By tasks, since many runs of one task are little more evidence than one."""
        record = self.record or Record()
        tasks = record.passed_tasks - record.failed_tasks
        runs = record.passed_stopped - record.failed_stopped
        rule = self.rule
        return not rule.active, not rule.executable, tasks, runs, -record.failed_stopped, rule.id

    def entry(self) -> Line:
        """The rule in a list. Its label is its decision, or else its record in short."""
        rule, record = self.rule, self.record
        if rule.approved:
            decided = {"retired": "retired", "enforced": rule.effect}.get(rule.status, "approved")
            return line(decided.replace("forbid", "approved"), one_line(rule.text), "dim")
        short = f"{record.failed_stopped}✗ {record.passed_stopped}✓" if record else "untested"
        return line(short if rule.executable else "advice", one_line(rule.text))

    def sections(self) -> list[Section]:
        calls = section("Calls that it would have stopped", self._calls())
        return [*self.summary(), *filled(calls)]

    def summary(self) -> list[Section]:
        return filled(
            section(f"Rule {self.rule.id}", self.stated()),
            section("Record", self.record_lines()),
            section("Came from", self._origin()),
        )

    def stated(self) -> Iterator[Line]:
        rule = self.rule
        yield line("says", rule.text, "strong")
        yield line("does", logic(rule.effect, rule.action, rule.when), "code")
        if rule.by:
            decided = f"{rule.status}. {rule.reason} ({signature(rule.by, rule.at)})"
            yield line("status", decided, STATUS_TONES[rule.status])
        else:
            yield line("status", f"{rule.status}. {rule.reason}", STATUS_TONES[rule.status])

    def record_lines(self, before: "Case | None" = None) -> Iterator[Line]:
        record, old = self.record, before.record if before else None
        if record is None:
            stops = self.rule.effect in ("forbid", "ask")
            yield line(
                "", "No conversation to test it on." if stops else "It stops no call.", "dim"
            )
            return
        for name, tone in (("failed", "good"), ("passed", "bad")):
            stopped, runs, tasks = (
                getattr(record, name + end) for end in ("_stopped", "", "_tasks")
            )
            text = f"{stopped:,} of {count(runs, f'{name} run')}"
            text += f", in {count(tasks, 'task')}" if tasks else ""
            was = f" (was {getattr(old, f'{name}_stopped'):,})" if old else ""
            yield line("stops", text + was, cast(Tone, tone if stopped else ""))
        if self.disputed:
            yield line("disputed", f"{count(self.disputed, 'call')} in runs that passed", "warn")
        if marks := [call["mark"] for call in self.calls if call["mark"] is not None]:
            yield line("marked", f"{marks.count(True)} right, {marks.count(False)} wrong")
        if unjudged := {call["conversation"] for call in self.calls if call["passed"] is None}:
            yield line("stops", count(len(unjudged), "unjudged run"), "dim")
        if record.unevaluated:
            doubt = f"on {count(record.unevaluated, 'call')}, which it therefore blocks"
            yield line("cannot tell", doubt, "warn")
        if not self.tested.runs:
            yield line("", "As the memory has it. No open conversation tests it.", "dim")

    def call_entry(self, call: "BlockedCall") -> Line:
        """A blocked call in a list. Its label says what the block is worth."""
        text = f"{one_line(call['conversation'], 18)}  {self._context(call).call}"
        if call["mark"] is not None:
            return line("right" if call["mark"] else "wrong", one_line(text, 200), "dim")
        if call["status"] != "ok":
            return line("no effect", one_line(text, 200), "dim")
        label = {True: "disputed", False: "caught", None: "unjudged"}[call["passed"]]
        return line(label, one_line(text, 200), "warn" if call["passed"] else "")

    def call_sections(self, call: "BlockedCall") -> list[Section]:
        title = f"In {call['conversation']}, which {'is ' * (call['passed'] is None)}"
        return [section(title + judged(call["passed"]), self._call(call))]

    def _call(self, call: "BlockedCall") -> Iterator[Line]:
        context = self._context(call)
        if mark := self.marks.get((call["conversation"], call["call"])):
            said = f"{'right' if mark.right else 'wrong'} ({signature(mark.by, mark.at)})"
            yield line("marked", said, "good" if mark.right else "bad")
        yield line("call", context.call, "code")
        if call["status"] != "ok":
            yield line("", f"It was {call['status']} anyway, so it is not counted.", "dim")
        if call["unevaluated"]:
            yield line("cannot tell", call["unevaluated"], "warn")
        for fact in fact_lines(call["facts"]):
            yield from shortened(fact.label, fact.text, TEXT_SHOWN, "code")
        if context.request != context.said:
            yield from shortened("request", context.request, TEXT_SHOWN)
        yield from shortened("user said", context.said, TEXT_SHOWN)

    def _context(self, call: "BlockedCall") -> Context:
        return self.contexts[call["conversation"], call["event"]]

    def _origin(self) -> Iterator[Line]:
        origin = sorted(self.rule.origin, key=lambda id_: id_ not in self.origins)
        more = f", from {count(len(origin), 'failure')}" if origin else ", from no single failure"
        yield line("source", SOURCES[self.rule.source] + more)
        for id_ in origin[:ORIGINS_SHOWN]:
            found = self.origins.get(id_)
            about = one_line(found.request, TEXT_SHOWN) if found else "(not among those open)"
            yield line("failure", f"{id_}  {about}")
            if found and found.comment:
                yield from shortened("comment", found.comment, TEXT_SHOWN)

    def _calls(self) -> Iterator[Line]:
        entries = list(map(self.call_entry, self.calls))
        yield from entries[:CALLS_SHOWN]
        if rest := entries[CALLS_SHOWN:]:
            yield from [stand_in("folded", count(len(rest), "more call")), *folded(rest)]
