"""A conversation as pages: one for each message and each call, and a heading for each turn."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from mpr.conversations.model import (
    RAN,
    REPLY,
    Conversation,
    Event,
    Said,
    ToolCall,
    calls_in,
    holders,
)
from mpr.conversations.readers import summary_of
from mpr.conversations.redaction import MASK
from mpr.debugger.impact import HELD
from mpr.debugger.review import Review, call_text, mark_line, signature, when
from mpr.debugger.views import (
    TONES,
    Document,
    Line,
    Row,
    Section,
    count,
    decision_lines,
    fact_lines,
    folded,
    line,
    section,
    shortened,
    stand_in,
    verdict_of,
)
from mpr.errors import InputError
from mpr.records import Json
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.conversations.search import Turn

SYSTEM_SHOWN, RESULT_SHOWN, MESSAGE_SHOWN = 60, 110, 3000
JUDGES = {"model": "judged by a model", "evaluator": "by the application's evaluator"}


class Chat(Document):
    continuous = True

    def __init__(
        self, row: Row, conversation: Conversation, turns: Sequence["Turn"], review: Review
    ) -> None:
        """A log's conversation is a single turn."""
        self.row, self.conversation, self.turns, self.review = row, conversation, turns, review
        self.id, self.name, self.title = row.id, one_line(row.id), row.title
        self.outcome, self.ending = row.outcome, row.note
        self.aliases = [turn.id for turn in turns]
        self._pages: list[tuple[Line, Section]] = []
        self._events: dict[int, tuple[int, str]] = {}
        """By page: an event's index, and its turn's id."""
        events, stopping = conversation["events"], self._would_stop()
        self._tools = {each["id"]: each["name"] for each in events if each["type"] == "call"}
        ends = [*(turn.start for turn in turns[1:]), len(events)]
        for number, (turn, end) in enumerate(zip(turns, ends, strict=True), 1):
            title = f"Turn {number} of {len(turns)}" if "namespace" in row.data else "Conversation"
            self._add(line("", title, "dim"), section(title, self._about(turn, turns[number:])))
            for index, event in enumerate(events[turn.start : end], turn.start):
                self._add_event(event, turn, stopping[index])
                self._events[len(self._pages)] = index, turn.id
            reflection = [line("reflection", turn.reflection)] if turn.reflection else []
            if learned := [*reflection, *decision_lines(turn.decisions)]:
                self._add(line("", "Learned", "dim"), section("Learned", learned))
        self.end = len(self._pages)

    def entry(self, page: int) -> Line:
        return self._pages[page - 1][0]

    def page(self, page: int) -> list[Section]:
        return [self._pages[page - 1][1]]

    def page_of(self, at: int) -> int:
        return next((page for page, (index, _) in self._events.items() if index == at), 1)

    def json(self, pages: Sequence[int], prompts: bool) -> Json:
        kept = ("time", "actor", "passed", "comment", "whole", "judged_by", "by", "at", "stop")
        turns = [
            {"id": turn.id, "start": turn.start, "decisions": list(turn.decisions)}
            | {name: turn.facts.get(name) for name in kept}
            for turn in self.turns
        ]
        return {**self.conversation, "verdict": self.outcome, "turns": turns}

    def read_line(self) -> str:
        calls = sum(call["name"] != REPLY for call in calls_in(self.conversation["events"]))
        return summary_of(1, calls, sum("passed" in turn.facts for turn in self.turns))

    def mark(self, page: int, right: bool) -> None:
        """Say whether the rules that held the call or reply on this page were right to."""
        index, turn = self._events.get(page, (None, ""))
        event = None if index is None else self.conversation["events"][index]
        if event is None or event["type"] != "call" or not holders(event):
            raise InputError("No rule held this. Go to a held call or reply with n, and mark that.")
        for id_ in holders(event):
            self.review.mark(id_, turn, event["id"], right)

    def _add(self, entry: Line, part: Section) -> None:
        self._pages.append((entry, part))

    def _add_event(self, event: Event, turn: "Turn", stopping: list[Line]) -> None:
        trouble = stopping[0].label if stopping else ""
        if event["type"] == "said":
            lines, text = _said(event), f"{event['by']}: {event['text'][:400]}"
        else:
            lines, text = list(self._call(event, turn)), call_text(event)
            trouble = trouble if event["status"] in ("ok", "unanswered") else event["status"]
        lines += [self._rule("let through", id_) for id_ in event.get("shadow", ())]
        if masks := {found for each in lines for found in MASK.findall(each.text)}:
            lines.append(line("masked", f"{count(len(masks), 'secret')}, before storing", "dim"))
        entry = line(trouble, one_line(text[:400], 200), lines[0].tone)
        self._add(entry, section("", [*lines, *stopping]))

    def _call(self, call: ToolCall, turn: "Turn") -> Iterator[Line]:
        if call["name"] == REPLY:
            yield from shortened("held reply", str(call["args"].get("text")), MESSAGE_SHOWN, "dim")
        else:
            yield line("call", call_text(call), "code")
        if parent := call.get("parent"):
            yield line(
                "sub-agent", f"Its own call, inside {self._tools.get(parent, parent)}.", "dim"
            )
        if names := call.get("cut_args"):
            which = "The arguments" if "*" in names else ", ".join(names)
            yield line("cut", f"{which}: not read or not kept in full.", "warn")
        yield from _answer(call)
        if call.get("cut"):
            yield line("cut", "The result was not read or not kept in full.", "warn")
        for id_ in holders(call)[1:]:
            yield self._rule("also by", id_)
        for id_ in holders(call):
            if mark := self.review.marks.get((id_, turn.id, call["id"])):
                yield mark_line(mark)

    def _rule(self, label: str, id_: str) -> Line:
        rule = self.review.rules.get(id_)
        return line(label, f"{id_}  {rule.text if rule else ''}", "", id_)

    def _would_stop(self) -> dict[int, list[Line]]:
        """By event: what today's rules say of those that were not held."""
        found = defaultdict[int, list[Line]](list)
        if rules := [
            rule for rule in self.review.rules.values() if rule.active and rule.executable
        ]:
            from mpr.memory.learning.backtest import backtest

            tested = backtest(rules, [self.conversation | {"judged_from": 0}])
            for label, by_rule in (
                ("would stop", tested.blocks),
                ("cannot tell", tested.cannot_tell),
            ):
                for call in (call for calls in by_rule.values() for call in calls):
                    if call["status"] not in HELD:
                        why = [line("", call["unevaluated"], "dim")] if call["unevaluated"] else []
                        said = self._rule(label, call["rule"])._replace(tone="warn")
                        found[call["event"]] += [said, *why, *folded(fact_lines(call["facts"]))]
        return found

    def _about(self, turn: "Turn", later: Sequence["Turn"]) -> Iterator[Line]:
        facts, verdict = turn.facts, verdict_of(turn.facts.get("passed"))
        notes = [verdict, JUDGES.get(facts.get("judged_by", ""))]
        if facts.get("whole"):
            notes.append("for the whole thread up to here")
        elif any(each.facts.get("whole") for each in later):
            notes.append("but a later verdict covers it")
        signed = f" ({signature(facts['by'], facts.get('at'))})" if facts.get("by") else ""
        yield line("verdict", ", ".join(filter(None, notes)) + signed, TONES[verdict])
        if facts.get("comment"):
            yield from shortened("comment", facts["comment"], MESSAGE_SHOWN)
        known = [turn.id, when(facts.get("time")), facts.get("actor")]
        yield line("id", " · ".join(filter(None, known)), "dim")
        if turn is self.turns[0] and self.conversation.get("partial"):
            yield line("cut", "Earlier turns have expired, or were not recorded.", "warn")
        if facts.get("stop"):
            yield line("broke off", facts["stop"], "warn")
        if facts.get("held_out"):
            yield line("held out", "It went without advice and challenges, for comparison.", "dim")
        recalled = [self._rule("in prompt", id_) for id_ in facts.get("recalled", ())]
        many = [stand_in("in prompt", count(len(recalled), "rule")), *folded(recalled)]
        yield from many if len(recalled) > 5 else recalled


def _said(event: Said) -> list[Line]:
    if event["by"] == "system":
        lines = shortened("system", event["text"], SYSTEM_SHOWN, "dim")
    else:
        lines = shortened(
            event["by"], event["text"], MESSAGE_SHOWN, "strong" if event["by"] == "user" else ""
        )
    cut = line("cut", "This message was not read or not kept in full.", "warn")
    return [*lines, cut] if event.get("cut") else lines


def _answer(call: ToolCall) -> Iterator[Line]:
    status, result = call["status"], call["result"]
    if rejection := call.get("rejection"):
        said = f"{rejection['rule'] or ''}  {rejection['reason']}".strip()
        yield line(status, said, TONES.get(status, "warn"), rejection["rule"])
        facts = fact_lines(rejection["facts"])
        long = sum(len(each.text) for each in facts) > 2 * RESULT_SHOWN
        yield from [stand_in("because", "the facts it read"), *folded(facts)] if long else facts
    elif result is None:
        yield line("result" if status in (*RAN, "unanswered") else status, "not recorded", "dim")
    elif status == "ok":
        yield from shortened("result", result or "(empty)", RESULT_SHOWN, "dim")
    else:
        yield from shortened(status, result, 3 * RESULT_SHOWN, TONES.get(status, "warn"))
