"""The facts of a game, worked out from what the agent itself saw and did."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from mpr.conversations.episodes import call_of, opening_of
from mpr.memory.rules.call_facts import CallFacts
from mpr.memory.rules.lookups import Entry
from mpr.records import Episode, Move, Seen
from mpr.syntax import Action, Syntax, kind_of, syntax_of
from mpr.text import mentions, words_of

Facts = dict[str, Any]

_mentions = lru_cache(maxsize=4096)(mentions)
_WORD = re.compile(r"\w+(?:[^\w\s]\w+)*")
"""With its inner punctuation, so that `2.5` does not quote `5`."""


def goal_of(start: Seen) -> str:
    return start.get("task") or start["text"]


class Command(NamedTuple):
    """An action of a game, with its facts."""

    name: str
    facts: Facts
    is_call: bool = False


@dataclass(frozen=True)
class Situation:
    """Everything known before one step. `after` gives the next one; nothing is changed in place."""

    task: str
    syntax: Syntax
    seen: Seen
    tried: tuple[Action, ...] = ()
    effective: tuple[Action, ...] = ()
    recent: frozenset[str] = frozenset()
    sightings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    tools: Mapping[str, Sequence[str]] | None = None
    past: tuple[Entry, ...] = ()
    """Where the actions are `tools`: the episode so far, as a conversation."""

    @classmethod
    def at_start(cls, start: Seen) -> "Situation":
        syntax = syntax_of(start.get("syntax", {}))
        earlier = tuple(map(syntax.parse, start.get("earlier", ())))
        recent = frozenset(action.text for action in earlier)
        sightings = start.get("sightings", {})
        tools = start.get("tools")
        past = () if tools is None else tuple(map(Entry, opening_of(start)))
        return cls(goal_of(start), syntax, start, earlier, earlier, recent, sightings, tools, past)

    def after(self, text: str, result: Seen) -> "Situation":
        action = self.syntax.parse(text)
        ran = self.syntax.parse(result["received"]) if "received" in result else action
        call = () if self.tools is None else (Entry(call_of(ran, self.tools, result)),)
        return Situation(
            self.task,
            self.syntax,
            result,
            (*self.tried, action),
            self.effective if result.get("no_effect") else (*self.effective, action),
            (frozenset() if result.get("progress") else self.recent) | {action.text},
            {**self.sightings, **result.get("sightings", {})},
            self.tools,
            (*self.past, *call),
        )

    @property
    def offered(self) -> list[str] | None:
        return self.seen.get("actions")

    @cached_property
    def by_name(self) -> dict[str, list[str]]:
        """The offered actions, grouped by name."""
        groups: dict[str, list[str]] = {}
        for text in self.offered or ():
            groups.setdefault(self.syntax.parse(text).name, []).append(text)
        return groups

    @cached_property
    def facts(self) -> Facts:
        return {
            "task": self.task,
            "words": words_of(self.task),
            "observation": self.seen["text"],
            "step": len(self.tried),
            "done": tuple(action.name for action in self.effective),
            "last": self.tried[-1].name if self.tried else "",
            "history": tuple({"name": a.name, "args": a.args} for a in self.effective),
            "offered": tuple(self.by_name),
            "state": self.seen.get("state", {}),
        }

    def about(self, text: str) -> Facts:
        """The facts under `action` for one candidate."""
        if text not in self._described:
            self._described[text] = self._describe(self.syntax.parse(text))
        return self._described[text]

    def candidate(self, text: str) -> Command | CallFacts:
        """An action with all the facts that a rule can read of it."""
        if text not in self._candidates:
            action = self.syntax.parse(text)
            self._candidates[text] = (
                Command(action.name, {**self.facts, "action": self.about(text)})
                if self.tools is None
                else self._call_facts(action, self.tools)
            )
        return self._candidates[text]

    def _call_facts(self, action: Action, tools: Mapping[str, Sequence[str]]) -> CallFacts:
        about = self.about(action.text)
        given = {name: self.facts[name] for name in ("task", "offered", "state")}
        given |= {f"action.{name}": about[name] for name in ("text", "recent", "seen", "leads")}
        return CallFacts(call_of(action, tools), lambda: self.past, self.seen.get("time"), given)

    @cached_property
    def _candidates(self) -> dict[str, Command | CallFacts]:
        return {}

    @cached_property
    def matches(self) -> dict[object, list[str]]:
        """Which actions each rule matched here. Back-tests ask the same many times."""
        return {}

    @cached_property
    def _described(self) -> dict[str, Facts]:
        return {}

    @cached_property
    def repeats(self) -> Counter[str]:
        return Counter(action.text for action in self.tried)

    @cached_property
    def _involving(self) -> dict[str, list[str]]:
        """Argument -> the names of the effective actions that involved it."""
        names: dict[str, list[str]] = {}
        for action in self.effective:
            for value in action.args.values():
                names.setdefault(str(value), []).append(action.name)
        return names

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {text: n for texts in self.by_name.values() for n, text in enumerate(texts)}

    @cached_property
    def _rivals(self) -> dict[str, set[tuple[int, int]]]:
        """Action name -> where the task quotes the arguments that are on offer with it."""
        return {
            name: {
                span
                for text in texts
                for value in self.syntax.parse(text).args.values()
                for span in _spans(self.task, str(value))
            }
            for name, texts in self.by_name.items()
        }

    def _quotes(self, name: str, value: str) -> bool:
        """A task that says `old oak door` does not quote `oak door`, if both are on offer."""
        return any(
            not any(
                a <= start and end <= b for a, b in self._rivals.get(name, set()) - {(start, end)}
            )
            for start, end in _spans(self.task, value)
        )

    def _describe(self, action: Action) -> Facts:
        values = [str(value) for value in action.args.values()]
        kinds = dict(zip(action.args, map(kind_of, values), strict=True))
        things = [thing for value in values for thing in self.sightings.get(value, ())]
        # A tool call's arguments have no order, so any of them identifies its subject.
        subjects = values[:1] if action.name in self.syntax.templates else values
        untouched = [kind_of(thing) for thing in things if thing not in self._involving]
        return {
            "name": action.name,
            "text": action.text,
            "args": action.args,
            "kinds": kinds,
            "named": tuple(role for role, kind in kinds.items() if _mentions(self.task, kind)),
            "quoted": tuple(r for r, v in action.args.items() if self._quotes(action.name, str(v))),
            "position": self._positions.get(action.text, -1),
            "repeats": self.repeats[action.text],
            "recent": action.text in self.recent,
            "handled": _distinct(n for value in subjects for n in self._involving.get(value, ())),
            "seen": _distinct(map(kind_of, things)),
            "leads": _distinct(kind for kind in untouched if _mentions(self.task, kind)),
        }


@dataclass(frozen=True)
class Moment:
    """One step of a past episode: where the agent stood, what it did, and what came of it."""

    situation: Situation
    action: str
    result: Seen


@dataclass(frozen=True)
class Trail:
    """A past episode or a shortened plan, ready for rules to be tested against."""

    episode: str
    task: str
    moments: tuple[Moment, ...]

    @classmethod
    def walk(cls, episode: str, task: str, start: Seen, moves: Iterable[Move]) -> "Trail":
        situation = Situation.at_start(start)
        moments = []
        for action, result in moves:
            moments.append(Moment(situation, action, result))
            situation = situation.after(action, result)
        return cls(episode, task, tuple(moments))

    @classmethod
    def of(cls, episode: Episode) -> "Trail":
        moves = ((step["action"], step["result"]) for step in episode["steps"])
        return cls.walk(episode["id"], episode["task"], episode["start"], moves)


@lru_cache(maxsize=4096)
def _spans(task: str, phrase: str) -> tuple[tuple[int, int], ...]:
    """Each place where the task has the phrase, from its first word to the one after its last."""
    words, wanted = _WORD.findall(task.lower()), _WORD.findall(phrase.lower())
    spans = ((start, start + len(wanted)) for start in range(len(words)) if wanted)
    return tuple((start, end) for start, end in spans if words[start:end] == wanted)


def _distinct(items: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(items))
