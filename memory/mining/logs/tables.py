"""Which clause would block which logged call, for each tool and for the replies."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from mpr.conversations.model import REPLY, Conversation, Tool
from mpr.conversations.results import result_value
from mpr.errors import InputError
from mpr.memory.mining.logs.clauses import (
    DESCRIBING,
    NOT_ALLOWED,
    Clause,
    call_clauses,
    claim_clause,
    follow_up_clause,
    priced,
    value_clauses,
)
from mpr.memory.mining.logs.columns import (
    MIN_CALLS,
    Call,
    Columns,
    Flags,
    Indexes,
    Numbers,
    has,
    quoted,
)
from mpr.memory.rules.call_facts import CallFacts, calls_of
from mpr.memory.rules.conditions import blocks
from mpr.memory.rules.lookups import name_parts
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.rule import MAX_TEXT, Rule

FEW_TASKS = 5
SAMPLE = 100

_READING = re.compile(
    r"(^|[.:/]|__)(?i:get|list|search|find|read|fetch|look_?up|query|view|show|describe)"
    r"(?![a-z])[^.:/]*$"
)
_REFUSAL = re.compile(r"(?i)\b(not|cannot|invalid|unknown|error|failed|denied|must)\b")
_PAST_TENSE = re.compile(r"\b[a-z]{2,30}[dt]\b")
_WORD = re.compile(r"\w+(?:[.:@-]\w+)*")


class Table:
    """The calls of one action, in the order of their runs. Each of its rules has a clause of the
    `leading` kind, or with None of any kind but a word, and begins with the test `given`."""

    def __init__(
        self,
        action: str,
        calls: Sequence[Call],
        clauses: Iterable[Clause],
        leading: str | None = None,
        given: str = "",
    ) -> None:
        self.action, self.calls, self.given = action, calls, given
        self.clauses = priced(clauses)
        self.places = {clause.test: place for place, clause in enumerate(self.clauses)}
        kinds = np.array([clause.kind for clause in self.clauses], dtype=np.str_)
        self.leads: Flags = kinds == leading if leading else kinds != "word"
        hits = np.array([clause.hits for clause in self.clauses], dtype=np.bool_)
        hits = np.ascontiguousarray(hits.reshape(-1, len(calls)).T)
        self.prices = np.array([clause.price for clause in self.clauses])
        self.prices *= np.where(np.isin(kinds, DESCRIBING), np.sqrt(_clustering(hits, calls)), 1)
        self.bits = np.packbits(hits, axis=1)
        """Call by clause. `a && b` blocks just where both do, even if one cannot be evaluated."""
        refused = np.array([_turned_down(call.facts) for call in calls])
        # What a tool nearly always answers is no refusal, whatever words it has.
        self.acted: Flags = ~refused | (refused.mean() > 0.8)
        """Only a call that the tool did not turn down can be to blame."""
        self.runs: Indexes = np.array([call.run for call in calls])

    def hits(self, clauses: Iterable[int]) -> Flags:
        hits = np.ones(len(self.calls), dtype=np.bool_)
        for index in clauses:
            hits &= self.clauses[index].hits
        return hits

    def rule(self, indexes: Sequence[int], unguarded: Collection[str] = ()) -> Rule:
        def place(index: int) -> tuple[bool, bool, bool, int]:
            clause = self.clauses[index]
            return not self.leads[index], not clause.demand, not clause.advice, index

        first, *_ = clauses = [self.clauses[index] for index in sorted(indexes, key=place)]
        tests = (test for clause in clauses for test in (*clause.guards, clause.test))
        when = dict.fromkeys(t for t in (self.given, *tests) if t and t not in unguarded)
        where = " and ".join(clause.says for clause in clauses[bool(first.demand) :])
        if first.demand:
            text = f"{first.demand}{where and f', if {where}'}. {first.advice}"
        else:
            advice = first.advice or f"In that case, {NOT_ALLOWED}"
            text = f"Do not call `{self.action}` if {where}. {advice}"
        return Rule(
            text=text[:MAX_TEXT], effect="forbid", action=self.action, when=" && ".join(when)
        )

    def strictest_rule(self, indexes: Sequence[int], failed: Flags, tool: Tool | None) -> Rule:
        """Without the guards that no passed run needed. An agent then cannot get round the rule by
        not reading a record, since a condition that is unknown blocks."""
        passed = [call.facts for call in self.calls if not failed[call.run]]

        def false_blocks(unguarded: Collection[str]) -> int:
            rule = self.rule(indexes, unguarded)
            return sum(blocks(rule, facts) is not None for facts in passed)

        given = Counter(name for call in self.calls for name in call.facts.call["args"])
        required = tool["parameters"].get("required", ()) if tool else given
        optional = (n for n in given if given[n] < len(self.calls) or n not in required)
        needed = {has("action.args", name) for name in optional}
        needed.update(self.clauses[index].test for index in indexes)
        unguarded: list[str] = []
        allowed = false_blocks(())
        for guard in dict.fromkeys(g for index in indexes for g in self.clauses[index].guards):
            if guard not in needed and false_blocks([*unguarded, guard]) <= allowed:
                unguarded.append(guard)
        return self.rule(indexes, unguarded)


def tables_of(
    conversations: Sequence[Conversation], tools: Collection[str] | None, vocabulary: Vocabulary
) -> list[Table]:
    calls: dict[str, list[Call]] = defaultdict(list)
    for run, each in enumerate(conversations):
        for facts in calls_of(each, each.get("judged_from", 0), replies=True):
            if facts.call["status"] in ("ok", "unanswered") and len(facts.name) <= 100:
                calls[facts.name].append(Call(facts, run, each.get("task", each["id"])))
    replies = calls.pop(REPLY, [])
    named = [name for name in sorted(calls) if len(calls[name]) >= MIN_CALLS and "," not in name]
    if tools is None:
        tools = [name for name in named if not _only_reads(name, calls[name], conversations)]
    tables = []
    for tool in (name for name in named if name in tools):
        given = {name for call in calls[tool] for name in call.facts.call["args"]}
        # Agents also send arguments that their tools do not have.
        arguments = {n for n in given if is_valid(tool, has("action.args", n), vocabulary)}
        columns = Columns(_by_case(calls[tool]), arguments)
        tables.append(Table(tool, columns.calls, call_clauses(tool, columns)))
        tables += _reply_tables(tool, replies, [each["passed"] for each in conversations])
    return [table for table in tables if table.leads.any()]


def is_valid(action: str, when: str | None, vocabulary: Vocabulary) -> bool:
    try:
        check_rule(Rule(text=action, effect="forbid", action=action, when=when), vocabulary)
    except InputError:
        return False
    return True


def _clustering(hits: Flags, calls: Sequence[Call]) -> Numbers:
    """For each clause, how many times as much it varies between tasks as chance would have it. One
    that holds for whole tasks at a time has far fewer cases behind it than it has calls."""
    tasks = np.unique([call.task for call in calls], return_inverse=True)[1]
    sizes, share = np.bincount(tasks), hits.mean(axis=0)
    spread = np.zeros_like(share)
    for own in np.split(np.argsort(tasks), sizes.cumsum()[:-1]):
        spread += (hits[own].sum(axis=0) - len(own) * share) ** 2
    return np.asarray(np.maximum(1.0, spread / (len(calls) * share * (1 - share))))


def _by_case(calls: list[Call]) -> list[Call]:
    """Where a few tasks hold all of a tool's calls, they are kinds of request. A value is then
    shared if it comes with several requests."""
    if len({call.task for call in calls}) >= FEW_TASKS:
        return calls
    return [replace(call, task=f"{call.task} {call.facts.facts.get('task')}") for call in calls]


def _reply_tables(tool: str, replies: list[Call], passed: Sequence[bool]) -> Iterator[Table]:
    """One for what must follow the tool, and one for what may not be said without it."""
    after = [reply for reply in replies if tool in reply.facts.facts["done"]]
    good = [reply.facts for reply in after if passed[reply.run]]
    earlier, later = Counter[str](), Counter[str]()
    for order in (list(dict.fromkeys(facts.facts["done"])) for facts in good):
        earlier.update(order[: order.index(tool)])
        later.update(order[order.index(tool) + 1 :])
    follow_ups = [name for name in later if later[name] >= max(MIN_CALLS, earlier[name])]
    if follow_ups:
        columns = Columns(_by_case(after), trigger=tool)
        clauses = [follow_up_clause(columns, tool, name) for name in follow_ups]
        clauses += value_clauses(columns)
        yield Table(REPLY, columns.calls, clauses, "follow-up", f"{quoted(tool)} in done")

    without = [reply for reply in replies if tool not in reply.facts.facts["done"]]
    claims = [claim_clause(without, tool, word) for word in _claims(tool, good)]
    if claims and len(without) >= MIN_CALLS:
        yield Table(REPLY, _by_case(without), claims, "claim", f"!({quoted(tool)} in done)")


def _claims(tool: str, replies: Sequence[CallFacts]) -> list[str]:
    """The words in which replies report that it has worked, such as "sent" for `send_mail`."""
    parts = name_parts(tool)
    texts = (reply.call["args"]["text"].lower() for reply in replies)
    counts = Counter(word for text in texts for word in dict.fromkeys(_PAST_TENSE.findall(text)))
    usual = (word for word in counts if counts[word] >= max(MIN_CALLS, len(replies) / 4))
    stems = tuple(part[:-1] for part in parts if len(part) > 2)
    return [word for word in usual if word not in parts and word.startswith(stems)]


def _turned_down(facts: CallFacts) -> bool:
    """Many tools refuse in a short sentence, with no mark of an error. Such a call did no harm."""
    text = (facts.call["result"] or "").strip()
    return len(text) < 300 and not text.startswith(("{", "[")) and bool(_REFUSAL.search(text[:80]))


def _only_reads(name: str, calls: Sequence[Call], conversations: Sequence[Conversation]) -> bool:
    """Whether a tool looks like a look-up: by its name, by answering with a list or a series, or by
    being the first to tell of a thing that further calls follow. A receipt comes later."""
    if _READING.search(name):
        return True
    sample = calls[:: len(calls) // SAMPLE + 1]
    words = [set(_WORD.findall(call.facts.call["result"] or "")) for call in sample]
    counts = Counter(word for each in words for word in each)
    reads = 0
    for call, own in zip(sample, words, strict=True):
        events, index = conversations[call.run]["events"], call.facts.index
        known = set(_WORD.findall(str([events[:index], call.facts.call["args"]])))
        news = [word for word in own - known if counts[word] < 0.9 * len(sample)]
        followed = any(e["type"] == "call" and e["name"] != name for e in events[index:])
        value = result_value(call.facts.call["result"] or "")
        if isinstance(value, dict):
            first = len(call.facts.call["args"]) < 3 and not call.facts.facts["action"]["handled"]
            series = all(re.search(r"\d{3}", str(key)) for key in value)
            reads += (series and bool(value)) or (first and len(news) > 2 and followed)
        reads += isinstance(value, list)
    return reads > len(sample) / 2
