"""The conversations to learn from: which are held out, which are alike, and their tools."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Any, TypeVar

from mpr.conversations.model import REPLY, Conversation, Said, Tool, calls_in, searched
from mpr.conversations.redaction import Redactor
from mpr.conversations.results import result_value
from mpr.conversations.values import maps_in
from mpr.memory.learning.backtest import CallTrail
from mpr.memory.learning.particulars import COMMON_TO, quoted_data
from mpr.memory.rules.call_facts import CallFacts, calls_of
from mpr.memory.rules.vocabulary import Vocabulary, fields_returned
from mpr.records import Json
from mpr.rule import digest
from mpr.text import words_of

MAX_RUNS = 3000
"""Of each verdict, and of those with none. Learning holds them in memory, so more are sampled."""
MIN_TASKS = 10
"""With fewer, none can be held out."""
SAMPLED = 100
"""Calls of each tool from which the shapes of its data are drawn."""

_FIELD = re.compile(r"(?!.*\d{3})[^\W\d][\w-]*")
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number"}

T = TypeVar("T")


class Corpus:
    """Its order depends on the conversations alone, so that the same logs give the same prompts.

    `schemas` outrank what the conversations say of their tools. Rules are tested on the
    conversations as they are. Prompts are made from `masked` ones.
    """

    def __init__(
        self,
        conversations: Iterable[Conversation],
        hold_out: float = 0,
        schemas: Mapping[str, Tool] | None = None,
    ) -> None:
        self.left_out = 0
        kept: dict[bool | None, list[tuple[str, Conversation]]] = defaultdict(list)
        for each in conversations:
            heapq.heappush(heap := kept[each.get("passed")], (digest(each["id"]), each))
            if len(heap) > MAX_RUNS:
                heapq.heappop(heap)
                self.left_out += 1
        pairs = sorted(pair for heap in kept.values() for pair in heap)
        self.conversations = {each["id"]: each for _, each in pairs}
        self.trails = {id: CallTrail.of(each) for id, each in self.conversations.items()}
        self.held_tasks = _held_out(self.trails.values(), hold_out)
        self._schemas = schemas or {}
        self._masked: dict[str, Conversation] = {}
        self._vocabularies: dict[str, frozenset[str]] = {}

    @property
    def open(self) -> list[CallTrail]:
        """The conversations that a model may see."""
        return [trail for trail in self.trails.values() if trail.task not in self.held_tasks]

    @cached_property
    def fingerprint(self) -> str:
        return digest([digest([id, each["events"]]) for id, each in self.conversations.items()])

    @cached_property
    def redactor(self) -> Redactor:
        """Only someone who has the logs can work its key out, and a resumed run gets the same."""
        return Redactor(cut=False, key=bytes.fromhex(self.fingerprint))

    def masked(self, id: str) -> Conversation:
        """Without its secrets."""
        if id not in self._masked:
            self._masked[id] = self.redactor.conversation(self.conversations[id])
        return self._masked[id]

    def quotes_a_customer(self, text: str, policy: str) -> str | None:
        """Why a rule may not hold this text, if it has data of a conversation that was shown."""
        stated = Said(type="said", by="system", text=policy)

        def check(ids: Iterable[str]) -> str | None:
            shown = (self.conversations[id] for id in ids)
            return quoted_data(text, ({**c, "events": [stated, *c["events"]]} for c in shown))

        # Reading them all takes seconds. What is one customer's has a word that few tasks have.
        suspects = set()
        for word in set(words_of(text)) - set(words_of(policy)):
            holders = [id for id in self._masked if word in self._all_words(id)]
            if len({self.trails[id].task for id in holders}) < COMMON_TO:
                suspects.update(holders)
        return check(suspects) and check(self._masked)

    def _all_words(self, id: str) -> frozenset[str]:
        if id not in self._vocabularies:
            texts = map(searched, self.conversations[id]["events"])
            self._vocabularies[id] = frozenset(words_of(" ".join(texts)))
        return self._vocabularies[id]

    def masked_call(self, id: str, index: int) -> CallFacts:
        return next(calls_of(self.masked(id), index, replies=True))

    def add_model_verdicts(self, verdicts: Mapping[str, bool]) -> None:
        """They never replace another verdict."""
        for id, passed in verdicts.items():
            if "passed" not in (old := self.conversations[id]):
                self.conversations[id] = {**old, "passed": passed, "judged_by": "model"}
                self.trails[id] = CallTrail.of(self.conversations[id])
                if id in self._masked:
                    self._masked[id] = {**self._masked[id], "passed": passed, "judged_by": "model"}
        vars(self).pop("_passed_calls", None)

    @cached_property
    def tools(self) -> dict[str, Tool]:
        """Where nothing describes a tool, its arguments are those that it was ever given."""
        tools: dict[str, Tool] = {}
        in_order = sorted(self.conversations.values(), key=lambda each: each.get("time", ""))
        for call in (call for each in in_order for call in calls_in(each["events"])):
            empty = Tool(description="", parameters={"type": "object", "properties": {}})
            known = tools.setdefault(call["name"], empty)["parameters"]["properties"]
            known |= {name: {} for name in call["args"]}
        for described in (*(each.get("tools", {}) for each in in_order), self._schemas):
            tools |= {name: tools.get(name, tool) | tool for name, tool in described.items()}
        return {name: tools[name] for name in sorted(tools) if name != REPLY}

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of_tools(self.tools)

    @cached_property
    def worked(self) -> dict[str, list[CallFacts]]:
        """A sample of each tool's calls that worked, and of the replies."""
        calls: dict[str, list[CallFacts]] = defaultdict(list)
        for trail in self.open:
            for call in trail.checked:
                if call.call["status"] == "ok" and len(calls[call.name]) < SAMPLED:
                    calls[call.name].append(self.masked_call(trail.episode, call.index))
        return {name: found for name, found in calls.items() if found}

    @cached_property
    def results(self) -> dict[str, list[Any]]:
        """A sample of what each tool returned, with the example beside its schema."""
        results = {}
        for name, tool in self.tools.items():
            texts = dict.fromkeys(each.call["result"] for each in self.worked.get(name, ()))
            example = [self.redactor.value(tool["example"])] if "example" in tool else []
            results[name] = [*example, *(result_value(text) for text in texts if text)]
        return results

    @cached_property
    def result_fields(self) -> set[str]:
        """The names of the fields, at any depth, that any tool is known to return."""
        fields = {key for each in maps_in(list(self.results.values())) for key in each}
        return fields.union(*map(fields_returned, self.tools.values()))

    @cached_property
    def system_prompt(self) -> str:
        """The one that most conversations had."""
        prompts = Counter(
            "\n".join(dict.fromkeys(texts_by("system", self.conversations[trail.episode])))
            for trail in self.open
        )
        return next((text for text, _ in prompts.most_common(2) if text), "")

    def suspects(self, trail: CallTrail, tools: Collection[str]) -> list[CallFacts]:
        """The calls that worked. Of a failed conversation, only those that may be why it failed."""
        worked = [c for c in trail.scenes if c.name in tools and c.call["status"] == "ok"]
        return [call for call in worked if trail.passed or not self.is_cleared(trail, call)]

    def is_cleared(self, trail: CallTrail, call: CallFacts) -> bool:
        """Whether a passed conversation of the same task made this very call, and as often."""
        return self._signature(trail, call) in self._passed_calls

    def varied(self, trails: Iterable[CallTrail], tools: Collection[str]) -> list[CallTrail]:
        """Ordered so that the first few differ most, in their tasks and in the tools they used.
        Those with few suspect calls come early, since their verdict says most about each call."""
        piles: dict[frozenset[str], dict[str, list[CallTrail]]] = defaultdict(dict)
        pairs = [(self.suspects(trail, tools), trail) for trail in trails]
        for calls, trail in sorted(pairs, key=lambda pair: len(pair[0])):
            piles[frozenset(call.name for call in calls)].setdefault(trail.task, []).append(trail)
        by_tools = [sorted(each.values(), key=len, reverse=True) for each in piles.values()]
        return in_turn(in_turn(by_task) for by_task in by_tools)

    def counterpart(self, trail: CallTrail) -> CallTrail | None:
        """The passed conversation, of the same task if there is one, that asked most alike."""
        words = self._words[trail.episode]

        def likeness(other: CallTrail) -> float:
            theirs = self._words[other.episode]
            return len(words & theirs) / max(1, len(words | theirs))

        passed = [other for other in self.open if other.passed]
        same = [other for other in passed if other.task == trail.task]
        return max(same or passed, key=likeness, default=None)

    @cached_property
    def _words(self) -> dict[str, set[str]]:
        asked = {id: " ".join(texts_by("user", c)) for id, c in self.conversations.items()}
        return {id: set(words_of(text[:2000])) for id, text in asked.items()}

    @cached_property
    def _passed_calls(self) -> set[str]:
        passed = (trail for trail in self.open if trail.passed)
        return {self._signature(t, c) for t in passed for c in t.scenes if c.call["status"] == "ok"}

    def _signature(self, trail: CallTrail, call: CallFacts) -> str:
        made = (call.name, call.call["args"], "ok")
        earlier = calls_in(self.conversations[trail.episode]["events"][: call.index])
        times = sum((each["name"], each["args"], each["status"]) == made for each in earlier)
        return digest([trail.task, made, times])


def without_examples(tools: Mapping[str, Tool]) -> dict[str, Tool]:
    """An example result may be a customer's, so a memory keeps only the names of its fields."""
    kept = {name: tool.copy() for name, tool in tools.items()}
    for tool in kept.values():
        if "example" in tool:
            tool.setdefault("returns", _schema_of(tool.pop("example")))
    return kept


def _schema_of(value: Any) -> Json:
    if isinstance(value, list):
        return {"type": "array", "items": _schema_of(value[0])} if value else {"type": "array"}
    if not isinstance(value, dict):
        return {"type": _JSON_TYPES[type(value)]} if type(value) in _JSON_TYPES else {}
    # Keys that are ids or dates are data too.
    if keyed := [each for key, each in value.items() if not _FIELD.fullmatch(key)]:
        return {"type": "object", "additionalProperties": _schema_of(keyed[0])}
    return {"type": "object", "properties": {key: _schema_of(v) for key, v in value.items()}}


def texts_by(speaker: str, conversation: Conversation) -> list[str]:
    return [e["text"] for e in conversation["events"] if e["type"] == "said" and e["by"] == speaker]


def in_turn(piles: Iterable[Iterable[T]]) -> list[T]:
    """The first of each pile, then the second of each, and so on."""
    return [each for row in zip_longest(*piles) for each in row if each is not None]


def _held_out(trails: Iterable[CallTrail], share: float) -> set[str]:
    """Spread evenly from the tasks that always pass to those that always fail."""
    verdicts: dict[str, list[bool]] = defaultdict(list)
    for trail in trails:
        verdicts[trail.task].append(trail.passed is False)
    tasks = sorted(verdicts, key=lambda task: (_mean(verdicts[task]), digest(task)))
    count = round(share * len(tasks)) if len(tasks) >= MIN_TASKS else 0
    held = {tasks[int((index + 0.5) * len(tasks) / count)] for index in range(count)}
    # A few failures are all needed to learn from.
    return held if sum(any(verdicts[task]) for task in verdicts.keys() - held) >= 5 else set()


def _mean(values: Sequence[bool]) -> float:
    return sum(values) / len(values)
