"""A thread as a chat: a section for each message and each call, under a heading for each turn."""

import json
from collections.abc import Iterator, Sequence

from mpr.conversations.model import RAN, Event, Said, ToolCall
from mpr.debugger.conversations.sources import Row, Thread, Turn, judged
from mpr.debugger.episode_view import decision_lines
from mpr.debugger.lines import Line, Section, Tone, folded, line, section, shortened, stand_in
from mpr.debugger.step_view import fact_lines
from mpr.rule import StoredRule
from mpr.text import one_line

VERDICT_TONES: dict[str, Tone] = {"passed": "good", "failed": "bad", "unjudged": "dim"}
VERDICT_MARKS = {"passed": "✓", "failed": "✗", "unjudged": "?"}
SYSTEM_SHOWN, RESULT_SHOWN, MESSAGE_SHOWN = 60, 110, 3000


class ChatView:
    def __init__(self, row: Row, thread: Thread, rules: Sequence[StoredRule] = ()) -> None:
        """`rules` are today's: each call that one of them would stop says so."""
        self.row, self.conversation, self.turns = row, thread.conversation, thread.turns
        self.title = one_line(row.request, 300) or "(no request)"
        self.sections: list[Section] = []
        self.places: dict[int, int] = {}
        """Each event's section."""
        self.notable: list[int] = []
        """The sections of calls that failed, were held, or would be."""
        self._stopping = self._would_stop(rules)
        events = self.conversation["events"]
        if self.conversation.get("partial"):
            self._add("", [line("", "Earlier turns have expired, or were not recorded.", "warn")])
        ends = [*(turn.start for turn in self.turns[1:]), len(events)]
        for number, (turn, end) in enumerate(zip(self.turns, ends, strict=True), 1):
            title = f"Turn {number} of {len(self.turns)}" if turn.episode else "Conversation"
            self._add(title, list(_about(turn, self.turns[number:])))
            for place, event in enumerate(events[turn.start : end], turn.start):
                self.places[place] = len(self.sections)
                self._event(event)
            self._add("Learned", list(_learned(turn)))

    def _add(self, title: str, lines: list[Line]) -> None:
        if lines:
            self.sections.append(section(title, lines))

    def _event(self, event: Event) -> None:
        if event["type"] == "said":
            self._add("", _said(event))
            return
        stopping = self._stopping.get(id(event), [])
        if stopping or event["status"] not in ("ok", "unanswered"):
            self.notable.append(len(self.sections))
        self._add("", [line("call", call_text(event), "code"), *stopping, *_answer(event)])

    def _would_stop(self, rules: Sequence[StoredRule]) -> dict[int, list[Line]]:
        if not rules or self.conversation.get("partial"):
            return {}
        from mpr.memory.rules.conditions import blocks
        from mpr.memory.rules.scene import scenes_of

        found: dict[int, list[Line]] = {}
        for scene in scenes_of(self.conversation):
            for rule in rules if scene.call["status"] in (*RAN, "unanswered") else ():
                if block := blocks(rule, scene):
                    said = line("would stop", f"{rule.id}  {block.reason}", "warn", rule.id)
                    found.setdefault(id(scene.call), []).append(said)
                    found[id(scene.call)] += folded(fact_lines(block.facts))
        return found


def call_text(call: ToolCall) -> str:
    pairs = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in call["args"].items())
    return f"{call['name']}({', '.join(pairs)})"


def when(time: str | None) -> str:
    """To the minute, in the zone in which it was written."""
    return one_line((time or "")[:16].replace("T", " "))


def signature(by: str, at: str) -> str:
    return f"by {by}, {when(at)} UTC"


def _about(turn: Turn, later: Sequence[Turn]) -> Iterator[Line]:
    facts, verdict = turn.facts, judged(turn.facts.get("passed"))
    notes: list[str] = [verdict]
    if facts.get("whole"):
        notes.append("for the whole thread up to here")
    elif any(each.facts.get("whole") for each in later):
        notes.append("but a later verdict covers it")
    signed = f" ({signature(facts['by'], facts['at'])})" if facts.get("by") else ""
    yield line("verdict", ", ".join(notes) + signed, VERDICT_TONES[verdict])
    if facts.get("comment"):
        yield from shortened("comment", facts["comment"], MESSAGE_SHOWN)
    known = [turn.id, when(facts.get("time")), facts.get("actor")]
    yield line("id", " · ".join(filter(None, known)), "dim")
    if episode := turn.episode:
        if episode["outcome"] == "unjudged" and episode["stop"] != "not judged yet":
            yield line("ended", episode["stop"], "warn")
        recalls = (step["recall"] for step in episode["steps"] if step["recall"])
        for id_ in dict.fromkeys(hit["id"] for each in recalls for hit in each["injected"]):
            yield line("in prompt", f"{id_}  {episode['rules'][id_]['text']}", "", id_)


def _said(event: Said) -> list[Line]:
    if event["by"] == "system":
        return shortened("system", event["text"], SYSTEM_SHOWN, "dim")
    tone: Tone = "strong" if event["by"] == "user" else ""
    return shortened(event["by"], event["text"], MESSAGE_SHOWN, tone)


def _answer(call: ToolCall) -> Iterator[Line]:
    status, result, rejection = call["status"], call["result"], call.get("rejection")
    if rejection:
        rule = f"{rejection['rule']}  " if rejection["rule"] else ""
        tone: Tone = "bad" if status == "refused" else "warn"
        yield line(status, rule + rejection["reason"], tone, rejection["rule"])
        if facts := list(fact_lines(rejection["facts"])):
            long = sum(len(each.text) for each in facts) > 2 * RESULT_SHOWN
            yield from [stand_in("because", "the facts it read"), *folded(facts)] if long else facts
    elif result is None:
        yield line("result" if status in (*RAN, "unanswered") else status, "not recorded", "dim")
    elif status == "ok":
        yield from shortened("result", result or "(empty)", RESULT_SHOWN, "dim")
    else:
        tone = "bad" if status in ("failed", "refused") else "warn"
        yield from shortened(status, result, 3 * RESULT_SHOWN, tone)


def _learned(turn: Turn) -> Iterator[Line]:
    if turn.episode and (lesson := turn.episode["lesson"]):
        yield line("reflection", lesson["reflection"])
        if lesson["ungrounded"]:
            yield line("ungrounded", f"{lesson['ungrounded']} So it yields no rule.", "bad")
    yield from decision_lines(turn.decisions)
