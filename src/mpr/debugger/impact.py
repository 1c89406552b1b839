"""What the rules did, from the record alone: no rule is evaluated again. Turns come as a stream,
and only counts are kept of them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from math import hypot, sqrt

from mpr.conversations.model import REPLY, Conversation, Event, ToolCall, holders
from mpr.debugger.views import (
    Chart,
    Line,
    Overview,
    columns,
    count,
    filled,
    first_lines,
    line,
    section,
    verdict_of,
)
from mpr.memory.rules.lookups import only_reads
from mpr.records import Json
from mpr.rule import Mark, StoredRule
from mpr.text import one_line

HELD = ("refused", "challenged")
NEXT = {
    "met": "met the rule and finished",
    "other_way": "took another way",
    "changed": "changed the arguments or the wording",
    "insisted": "insisted after a challenge",
    "gave_up": "gave up",
}
MIN_THREADS = 30
"""With fewer judged threads on either side, an interval that respects threads is not reliable."""
MAX_DAYS, LINES_SHOWN, Z = 21, 10, 1.96

Marks = Mapping[tuple[str, str, str], Mark]
"""By the ids of a rule, a turn and a call."""


@dataclass
class Hold:
    """A held call or reply, with what the agent has done about it so far."""

    call: ToolCall
    next: str = "gave_up"
    worked: bool = False
    """Some call has worked since."""
    age: int = 0
    """How many requests have come since."""
    settled: bool = False

    def see(self, event: Event) -> None:
        if self.settled:
            return
        if self.call["name"] == REPLY and not self.age:
            self._after_reply(event)
        if event["type"] == "said":
            return
        if event["status"] != "ok":
            if event["name"] == self.call["name"] and self.next == "other_way":
                self.next = "gave_up"  # What it did in between was meant to meet the rule.
            return
        # A call that was made beside it is no reaction to it.
        if "message" in event and event["message"] == self.call.get("message"):
            return
        if event["name"] == self.call["name"]:
            self._after_same_tool(event)
        elif self.call["name"] != REPLY and not self.age and self.next == "gave_up":
            self.next = "gave_up" if only_reads(event["name"]) else "other_way"
        self.worked = True

    def _after_reply(self, event: Event) -> None:
        if event["type"] == "call":
            self.next = "gave_up"  # What it said before this was not its answer.
        elif event["by"] == "agent":
            same = not self.worked and event["text"] == self.call["args"].get("text")
            if self._still_objects(event) or same:
                self.next = "insisted"
            else:
                self.next = "met" if self.worked else "changed"

    def _after_same_tool(self, call: ToolCall) -> None:
        old, new = self.call["args"], call["args"]
        changed = {name for name in {*old, *new} if old.get(name) != new.get(name)}
        if changed and self.age:
            return  # It serves a new request.
        idle = not self.worked and not self.age
        if self._still_objects(call) or (idle and not changed and self._challenged):
            self.next = "insisted"
        elif changed and (idle or self._reads(changed)):
            self.next = "changed"
        else:
            self.next = "met"
        self.settled = self.next != "changed"

    @property
    def _challenged(self) -> bool:
        return self.call["status"] == "challenged"

    def _still_objects(self, event: Event) -> bool:
        return self._challenged and not set(holders(self.call)).isdisjoint(event.get("shadow", ()))

    def _reads(self, arguments: set[str]) -> bool:
        """Whether the rule read one of these. Without its facts, it may have."""
        facts = self.call["rejection"]["facts"] if "rejection" in self.call else {}
        paths = [name.split(".") for name in facts]
        read = [path[2:3] for path in paths if path[0] == "action" and path[1:] != ["name"]]
        return not facts or any(not name or name[0] in arguments for name in read)


class Impact:
    def __init__(
        self, rules: Mapping[str, StoredRule], marks: Marks, since: str = "", until: str = ""
    ) -> None:
        self.rules, self.marks, self.since, self.until = rules, marks, since, until
        self.total = Counter[str]()
        self.by_rule = defaultdict[str, Counter[str]](Counter)
        self.by_day = defaultdict[str, Counter[str]](Counter)
        self.wrong: list[Json] = []
        self._threads = Counter[tuple[str, bool, int, int]]()
        """How many there are with a first day, `held_out`, and numbers of verdicts and passes."""

    def add_thread(self, turns: Iterable[Conversation]) -> None:
        """Each turn has its own events alone."""
        holds: list[Hold] = []
        verdicts, first = Counter[tuple[bool, bool | None]](), None
        for turn in turns:
            day = turn.get("time", "")[:10]
            first = day if first is None else first
            verdicts[turn.get("held_out", False), turn.get("passed")] += 1
            self._count(turn, day)
            holds = self._follow(turn, holds)
        self._settle(holds)
        self.total["threads"] += bool(verdicts)
        for held_out in {held_out for held_out, _ in verdicts}:
            passed, failed = verdicts[held_out, True], verdicts[held_out, False]
            self._threads[first or "", held_out, passed + failed, passed] += 1

    def _count(self, turn: Conversation, day: str) -> None:
        verdict, events = verdict_of(turn.get("passed")), turn["events"]
        calls = [each for each in events if each["type"] == "call"]
        held = [call for call in calls if call["status"] in HELD]
        for counts in (self.total, self.by_day[day]):
            counts.update({"turns": 1, verdict: 1, "held": len(held), "held_turns": bool(held)})
        self.total["calls"] += sum(call["name"] != REPLY for call in calls)
        self.total["held_replies"] += sum(call["name"] == REPLY for call in held)
        self.total["model_judged"] += verdict != "unjudged" and turn.get("judged_by") == "model"
        for id_ in turn.get("recalled", ()):
            self.by_rule[id_]["recalled"] += 1
        for id_ in (id_ for event in events for id_ in event.get("shadow", ())):
            self.by_rule[id_]["let_through"] += 1
        for id_ in {id_ for call in held for id_ in holders(call)}:
            self.by_rule[id_][verdict] += 1
        for call, id_ in [(each, rule) for each in held for rule in holders(each)]:
            self.by_rule[id_].update(["held", call["status"]])
            if mark := self.marks.get((id_, turn["id"], call["id"])):
                self.by_rule[id_]["marked_right" if mark.right else "marked_wrong"] += 1
                if not mark.right:
                    self.wrong.append({"rule": id_, "tool": call["name"], **mark.model_dump()})

    def _follow(self, turn: Conversation, holds: list[Hold]) -> list[Hold]:
        """A hold is followed through the next request, since an agent may have to ask first."""
        begun = False
        for event in turn["events"]:
            asked = event["type"] == "said" and event["by"] != "agent"
            if asked and begun:
                holds = self._aged(holds)
            begun = not asked
            for hold in holds:
                hold.see(event)
            if event["type"] == "call" and event["status"] in HELD:
                holds.append(Hold(event))
        for hold in holds:
            if "stop" in turn and not hold.age and hold.call["name"] == REPLY:
                hold.next = "gave_up"
        return self._aged(holds)

    def _aged(self, holds: list[Hold]) -> list[Hold]:
        for hold in holds:
            hold.age += 1
        self._settle(hold for hold in holds if hold.age > 1)
        return [hold for hold in holds if hold.age <= 1]

    def _settle(self, holds: Iterable[Hold]) -> None:
        for hold in holds:
            for counts in (self.total, *(self.by_rule[id_] for id_ in holders(hold.call))):
                counts[hold.next] += 1

    def json(self) -> Json:
        total, rules = self.total, self.rules.values()
        active = [rule for rule in rules if rule.active]
        return {
            "since": self.since or None,
            "until": self.until or None,
            **_picked(total, "threads turns calls passed failed unjudged model_judged held"),
            "held_calls": total["held"] - total["held_replies"],
            **_picked(total, "held_replies held_turns"),
            "next": {name: total[name] for name in NEXT},
            "rules": sorted(
                map(self._rule, list(self.by_rule)), key=lambda r: (-r["held"], r["id"])
            ),
            "marked_wrong": self.wrong,
            "trend": self._trend(),
            "never_fired": [rule.id for rule in active if not self._fired(rule)],
            "awaiting_approval": [r.id for r in rules if r.status != "retired" and not r.approved],
            "holdout": self._holdout(),
        }

    def _rule(self, id_: str) -> Json:
        counts, rule = self.by_rule[id_], self.rules.get(id_)
        return {
            "id": id_,
            "text": rule.text if rule else None,
            "status": rule.status if rule else None,
            **_picked(counts, "held refused challenged let_through recalled"),
            **_picked(counts, "passed failed unjudged marked_right marked_wrong"),
            "next": {name: counts[name] for name in NEXT},
        }

    def _fired(self, rule: StoredRule) -> bool:
        ways = ("held", "let_through") if rule.effect in ("forbid", "ask") else ("recalled",)
        return any(self.by_rule.get(rule.id, Counter())[way] for way in ways)

    def _trend(self) -> list[Json]:
        """By day or, over more than three weeks, by week from its Monday."""
        days = sorted(date.fromisoformat(day) for day in self.by_day if day)
        length = 7 if days and (days[-1] - days[0]).days >= MAX_DAYS else 1
        periods = defaultdict[date, Counter[str]](Counter)
        for day in days:
            periods[day - timedelta(day.weekday() % length)] += self.by_day[day.isoformat()]
        return [
            {"from": start.isoformat(), "days": length}
            | _picked(counts, "turns passed failed held held_turns")
            for start, counts in periods.items()
        ]

    def _holdout(self) -> Json | None:
        """Only threads from the days on which some were held out are compared."""
        days = [day for day, held_out, _, _ in self._threads if held_out]
        if not days:
            return None
        first, last = min(days), max(days)
        sides = {False: Counter[tuple[int, int]](), True: Counter[tuple[int, int]]()}
        for (day, held_out, judged, passed), number in self._threads.items():
            if judged and first <= day <= last:
                sides[held_out][judged, passed] += number
        advised, without = pass_rate(sides[False]), pass_rate(sides[True])
        enough = min(advised["threads"], without["threads"]) >= MIN_THREADS
        gain = difference(advised, without) if enough else None
        return {"from": first, "to": last, "advised": advised, "held_out": without, "gain": gain}

    def overview(self) -> Overview:
        found = self.json()
        wrong = [
            line(m["rule"], f"{m['tool']} in {m['conversation']}, by {m['by']}", "bad", m["rule"])
            for m in found["marked_wrong"]
        ]
        period = [f"{name} {found[name]}" for name in ("since", "until") if found[name]]
        sections = filled(
            section(" ".join(["Turns", *period]), _totals(found)),
            section("What each rule held, and what the agent did next", _table(found["rules"])),
            section("Holds that people marked wrong", _first(wrong)),
            section("Trend", _first(list(_trend_lines(found["trend"][::-1])))),
            section("With and without advice", _holdout_lines(found["holdout"])),
            section("Never fired", self._named(found["never_fired"])),
            section("Awaiting approval", self._named(found["awaiting_approval"])),
        )
        return Overview(sections, [chart for chart in _charts(found) if chart.points])

    def _named(self, ids: Sequence[str]) -> list[Line]:
        return _first([line(id_, one_line(self.rules[id_].text), "", id_) for id_ in ids])


def pass_rate(threads: Counter[tuple[int, int]]) -> Json:
    """From how many threads had each number of verdicts and of passes. The 95% interval is
    Wilson's, for as many independent turns as would vary this much between threads."""
    judged = sum(size * number for (size, _), number in threads.items())
    passed = sum(passes * number for (_, passes), number in threads.items())
    found = {"threads": threads.total(), "judged": judged, "passed": passed}
    if not judged:
        return found | {"rate": None, "low": None, "high": None}
    rate = passed / judged
    if 0 < rate < 1:
        spread = sum((passes - rate * size) ** 2 * k for (size, passes), k in threads.items())
        n = judged / max(1.0, spread / (judged * rate * (1 - rate)))
    else:  # Nothing shows how alike a thread's turns are, so take them to be all the same.
        n = judged**2 / sum(size**2 * number for (size, _), number in threads.items())
    centre = (rate + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * sqrt(rate * (1 - rate) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return found | {"rate": rate, "low": max(0.0, centre - half), "high": min(1.0, centre + half)}


def difference(a: Json, b: Json) -> Json:
    """Of two pass rates, with Newcombe's interval."""
    value = a["rate"] - b["rate"]
    below = hypot(a["rate"] - a["low"], b["high"] - b["rate"])
    above = hypot(a["high"] - a["rate"], b["rate"] - b["low"])
    return {"value": value, "low": value - below, "high": value + above}


def _picked(counts: Counter[str], names: str) -> Json:
    return {name: int(counts[name]) for name in names.split()}


def _first(lines: list[Line]) -> list[Line]:
    return first_lines(lines, LINES_SHOWN)


def _totals(found: Json) -> Iterator[Line]:
    turns, calls = count(found["turns"], "turn"), count(found["calls"], "call")
    yield line("read", f"{count(found['threads'], 'conversation')}, with {turns} and {calls}")
    verdicts = ", ".join(f"{found[each]:,} {each}" for each in ("passed", "failed", "unjudged"))
    by_model = f" ({found['model_judged']:,} judged by a model)" if found["model_judged"] else ""
    yield line("verdicts", verdicts + by_model)
    replies = "1 reply" if found["held_replies"] == 1 else f"{found['held_replies']:,} replies"
    held = f"{count(found['held_calls'], 'call')} and {replies}"
    yield line("held", f"{held}, in {count(found['held_turns'], 'turn')}", "strong")
    if found["held"]:
        done = (f"{number:,} {NEXT[name]}" for name, number in found["next"].items() if number)
        yield line("next", ", ".join(done))


def _table(rules: Sequence[Json]) -> Iterator[Line]:
    if not (acted := [rule for rule in rules if rule["held"] or rule["let_through"]]):
        return
    names = ["held", *NEXT, "marked_wrong", "let_through"]
    cells = [[(rule | rule["next"])[name] for name in names] for rule in acted]
    header, *rows = columns([[name.removeprefix("marked_") for name in names], *cells])
    yield line("rule", header.replace("_", " "), "code")
    for rule, row in zip(acted, rows, strict=True):
        yield line(rule["id"], row, "code")
        yield line("", one_line(rule["text"] or "(not in this memory)"), "dim", rule["id"])


def _trend_lines(trend: Sequence[Json]) -> Iterator[Line]:
    for each in trend:
        judged = each["passed"] + each["failed"]
        rate = f"{each['passed'] / judged:.0%} of {judged:,} passed" if judged else "no verdict"
        period = " in the week" if each["days"] > 1 else ""
        yield line(
            each["from"], f"{count(each['turns'], 'turn')}{period}, {each['held']:,} held, {rate}"
        )


def _holdout_lines(found: Json | None) -> Iterator[Line]:
    if found is None:
        return
    for name in ("advised", "held_out"):
        side = found[name]
        judged = f"{count(side['judged'], 'judged turn')} in {count(side['threads'], 'thread')}"
        share = f" ({side['rate']:.0%})" if side["judged"] else ""
        yield line(name.replace("_", " "), f"{side['passed']:,} passed{share}, of {judged}")
    if (gain := found["gain"]) is None:
        few = f"Too few to compare: each side needs {MIN_THREADS} threads with a verdict."
        yield line("gain", few, "warn")
        return
    value, low, high = (f"{100 * gain[name]:+.1f}" for name in ("value", "low", "high"))
    doubt = " It may be chance." if gain["low"] <= 0 <= gain["high"] else ""
    yield line("gain", f"{value} points (95% interval {low} to {high}).{doubt}", "strong")


def _charts(found: Json) -> Iterator[Chart]:
    trend, held = found["trend"], found["held"]
    unit = "week" if trend and trend[0]["days"] > 1 else "day"
    judged = [(each["from"], each["passed"], each["passed"] + each["failed"]) for each in trend]
    yield Chart("line", f"Judged turns that passed, by {unit}", [p for p in judged if p[2]])
    if held:
        turns = [(each["from"], each["held_turns"], each["turns"]) for each in trend]
        yield Chart("line", f"Turns with a hold, by {unit}", turns)
        rules = [rule for rule in found["rules"][:LINES_SHOWN] if rule["held"]]
        named = [(one_line(rule["text"] or rule["id"], 90), rule["held"], held) for rule in rules]
        yield Chart("bars", "Holds, by rule", named)
        done = [(NEXT[name], number, held) for name, number in found["next"].items()]
        yield Chart("bars", "After a hold, the agent", done)
