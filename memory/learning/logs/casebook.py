"""The conversations to learn from: which are kept out, which are alike, and which a model sees."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import zip_longest

from mpr.conversations.model import Conversation, Tool
from mpr.memory.learning.backtest import CallTrail
from mpr.memory.rules.scene import Scene
from mpr.memory.rules.vocabulary import Vocabulary
from mpr.memory.rules.words import words_of
from mpr.rule import digest

MAX_RUNS = 3000
"""Of each verdict. Learning holds them all in memory, so more are sampled."""
MIN_TASKS = 10
"""With fewer, none can be spared."""
OWN_GROUP = 8
"""Tools with fewer failures than this share their model calls, three to a group."""


class Casebook:
    """Its order depends on the conversations alone, so that the same logs give the same prompts."""

    def __init__(self, conversations: Iterable[Conversation], hold_out: float) -> None:
        self.left_out: Counter[str] = Counter()
        kept: dict[bool, list[tuple[str, Conversation]]] = {True: [], False: []}
        for each in conversations:
            if each.get("partial") or "passed" not in each:
                self.left_out["partial" if each.get("partial") else "unjudged"] += 1
                continue
            heapq.heappush(heap := kept[each["passed"]], (digest(each["id"]), each))
            if len(heap) > MAX_RUNS:
                heapq.heappop(heap)
                self.left_out["over_limit"] += 1
        self.conversations = {c["id"]: c for _, c in sorted([*kept[True], *kept[False]])}
        self.trails = {id: CallTrail.of(each) for id, each in self.conversations.items()}
        self.held_tasks = _held_out(self.trails.values(), hold_out)
        self.open = [trail for trail in self.trails.values() if trail.task not in self.held_tasks]
        """The runs that a model may see."""

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """Where logs do not describe a tool, its arguments are those that it was ever given."""
        given: dict[str, dict[str, object]] = defaultdict(dict)
        for scene in (scene for trail in self.trails.values() for scene in trail.scenes):
            given[scene.name] |= {name: {} for name in scene.call["args"]}
        tools = {
            name: Tool(description="", parameters={"type": "object", "properties": given[name]})
            for name in given
        }
        for each in sorted(self.conversations.values(), key=lambda each: each.get("time", "")):
            tools |= each.get("tools", {})
        return Vocabulary.of_tools(dict(sorted(tools.items())))

    @cached_property
    def tools(self) -> list[str]:
        """Those that have worked at least once."""
        scenes = (scene for trail in self.trails.values() for scene in trail.scenes)
        return sorted({scene.name for scene in scenes if scene.call["status"] == "ok"})

    @cached_property
    def system_prompt(self) -> str:
        """The one that most runs had."""
        prompts = Counter(
            "\n".join(dict.fromkeys(_texts(self.conversations[trail.episode], "system")))
            for trail in self.open
        )
        return next((text for text, _ in prompts.most_common(2) if text), "")

    def calls(self, trail: CallTrail, tools: Collection[str]) -> list[Scene]:
        """The calls that worked. Of a failed run, only those that may be why it failed."""
        worked = [s for s in trail.scenes if s.name in tools and s.call["status"] == "ok"]
        return [scene for scene in worked if trail.passed or not self.is_cleared(trail, scene)]

    def is_cleared(self, trail: CallTrail, scene: Scene) -> bool:
        """Whether a passed run of the same task made this very call, and as often."""
        return _signature(trail, scene) in self._passed_calls

    def groups(self, tools: Collection[str]) -> list[list[str]]:
        """The tools whose failures are studied together, those with most failures first. An empty
        group stands for the failures in which none of the tools is under suspicion."""
        failed = [trail for trail in self.open if not trail.passed]
        suspects = [sorted({s.name for s in self.calls(trail, tools)}) for trail in failed]
        counts = Counter(name for names in suspects for name in names).most_common()
        rare = [name for name, count in counts if count < OWN_GROUP]
        # A policy also covers tools that have not failed yet, and these cost no further call.
        rare += [name for name in tools if name not in dict(counts)][: -len(rare) % 3]
        groups = [[name] for name, count in counts if count >= OWN_GROUP]
        groups += [rare[start : start + 3] for start in range(0, len(rare), 3)]
        return [*groups, []] if [] in suspects else groups

    def runs(self, tools: Sequence[str], writing: Collection[str], passed: bool) -> list[CallTrail]:
        """A group's runs, ordered so that the first few are as unlike as can be. Those with fewest
        suspect calls come first in each task, since their verdict says most about each call."""
        piles: dict[object, list[CallTrail]] = defaultdict(list)
        counts = {t.episode: len(self.calls(t, writing)) for t in self.open if t.passed is passed}
        for trail in (self.trails[id] for id in sorted(counts, key=counts.__getitem__)):
            names = frozenset(scene.name for scene in self.calls(trail, tools))
            if names if tools else not counts[trail.episode]:
                piles[trail.task, names].append(trail)
        by_tools: dict[object, list[list[CallTrail]]] = defaultdict(list)
        for pile in sorted(piles.values(), key=len, reverse=True):
            by_tools[frozenset(s.name for s in self.calls(pile[0], tools))].append(pile)
        return _dealt(map(_dealt, by_tools.values()))

    def counterpart(self, trail: CallTrail) -> CallTrail | None:
        """The passed run, of the same task if there is one, in which the user asked most alike."""
        words = self._words(trail)

        def likeness(other: CallTrail) -> tuple[bool, float]:
            theirs = self._words(other)
            return other.task == trail.task, len(words & theirs) / max(1, len(words | theirs))

        return max((other for other in self.open if other.passed), key=likeness, default=None)

    def _words(self, trail: CallTrail) -> set[str]:
        return set(words_of(" ".join(_texts(self.conversations[trail.episode], "user"))[:2000]))

    @cached_property
    def _passed_calls(self) -> set[str]:
        return {
            _signature(trail, scene)
            for trail in self.open
            for scene in trail.scenes
            if trail.passed and scene.call["status"] == "ok"
        }


def _held_out(trails: Iterable[CallTrail], share: float) -> set[str]:
    """Spread evenly from the tasks that always pass to those that always fail."""
    verdicts: dict[str, list[bool]] = defaultdict(list)
    for trail in trails:
        verdicts[trail.task].append(not trail.passed)
    tasks = sorted(verdicts, key=lambda task: (_mean(verdicts[task]), digest(task)))
    count = round(share * len(tasks)) if len(tasks) >= MIN_TASKS else 0
    held = {tasks[int((index + 0.5) * len(tasks) / count)] for index in range(count)}
    # A few failures are all needed to learn from.
    return held if sum(any(verdicts[task]) for task in verdicts.keys() - held) >= 5 else set()


def _mean(values: Sequence[bool]) -> float:
    return sum(values) / len(values)


def _signature(trail: CallTrail, scene: Scene) -> str:
    made = (scene.name, scene.call["args"])
    earlier = (e.call for e in scene.past if e.worked and e.call)
    return digest([trail.task, made, sum((c["name"], c["args"]) == made for c in earlier)])


def _texts(conversation: Conversation, by: str) -> list[str]:
    return [e["text"] for e in conversation["events"] if e["type"] == "said" and e["by"] == by]


def _dealt(piles: Iterable[Sequence[CallTrail]]) -> list[CallTrail]:
    return [trail for row in zip_longest(*piles) for trail in row if trail is not None]
