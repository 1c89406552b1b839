"""What a tool's logged calls look like, which decides the clauses that are tried."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mpr.conversations.model import Conversation
from mpr.memory.rules.past import Entry
from mpr.memory.rules.scene import Scene, scenes_of

MIN_CALLS = 4
MIN_TASKS = 3
"""A value or a word that fewer tasks share may be one task's own, so no rule quotes it."""
MAX_FIELDS = 20
MAX_CHOICES = 8
MAX_WORDS = 60

_NAME = re.compile(r"[A-Za-z_]\w{0,59}", re.ASCII)
_CHOICE = re.compile(r"[a-z][a-z_ -]{0,29}|[A-Z][A-Z_]{3,29}|[A-Z][a-z]{1,19}")
_IDENTIFYING = re.compile(
    r"(?i:(^|_)(id|name|user|login|owner|author|sender|recipient|by)s?$)|[a-z](Id|ID|Name|By)s?$"
)
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")
_REFUSAL = re.compile(r"(?i)\b(not|cannot|invalid|unknown|error|failed|denied|must)\b")
_LETTERS = re.compile(r"[^\W\d_]+")


@dataclass(frozen=True)
class Call:
    scene: Scene
    task: str


@dataclass
class Field:
    """The values of one argument, or of one field of the record that an argument is about."""

    name: str
    values: list[Any] = field(default_factory=list)
    tasks: list[str] = field(default_factory=list)

    def mostly(self, test: Callable[[Any], object]) -> bool:
        return sum(bool(test(value)) for value in self.values) >= 0.8 * len(self.values)

    @property
    def is_text(self) -> bool:
        return self.mostly(lambda value: isinstance(value, str))

    @property
    def is_number(self) -> bool:
        return not self.identifies and self.mostly(lambda value: type(value) in (int, float))

    @property
    def is_time(self) -> bool:
        return self.mostly(lambda value: isinstance(value, str) and _DATE.match(value))

    @property
    def identifies(self) -> bool:
        return bool(_IDENTIFYING.search(self.name))

    @property
    def choices(self) -> list[str | bool]:
        """Its values, if it takes one of a few plain words, as a status does."""
        tasks: dict[str | bool, set[str]] = defaultdict(set)
        for value, task in zip(self.values, self.tasks, strict=True):
            if isinstance(value, bool) or (isinstance(value, str) and _CHOICE.fullmatch(value)):
                tasks[value].add(task)
        common = [value for value in tasks if len(tasks[value]) >= MIN_TASKS]
        few = len(common) <= MAX_CHOICES and self.mostly(lambda value: value in common)
        return sorted(common, key=str) if few and not self.identifies else []


def calls_of(conversation: Conversation) -> Iterator[Scene]:
    """The calls that the verdict is about and that may have had an effect."""
    for scene in scenes_of(conversation, conversation.get("judged_from", 0)):
        if scene.call["status"] in ("ok", "unanswered"):
            yield scene


def turned_down(scene: Scene) -> bool:
    """Many tools refuse in a short sentence, with no mark of an error. Such a call did no harm."""
    text = (scene.call["result"] or "").strip()
    return len(text) < 300 and not text.startswith(("{", "[")) and bool(_REFUSAL.search(text[:80]))


def arguments(calls: Sequence[Call]) -> list[Field]:
    return _fields((call.scene.call["args"], call.task) for call in calls)


def record_fields(calls: Sequence[Call], argument: str) -> list[Field]:
    """The fields of the records that this argument refers to."""
    found = ((call.scene.facts["action"]["about"].get(argument), call.task) for call in calls)
    return [each for each in _fields((r, task) for r, task in found if r) if each.name != argument]


def earlier_tools(calls: Sequence[Call]) -> list[str]:
    counts = Counter(name for call in calls for name in dict.fromkeys(call.scene.facts["done"]))
    return [name for name, count in counts.most_common(MAX_FIELDS) if count >= MIN_CALLS]


def request_words(calls: Sequence[Call]) -> list[str]:
    """Words that many requests share. One that also occurs in the data may be a name."""
    tasks: dict[str, set[str]] = defaultdict(set)
    data: set[str] = set()
    for call in calls:
        for word in call.scene.facts["words"]:
            tasks[word].add(call.task)
        data.update(_LETTERS.findall(str(list(call.scene.call["args"].values())).lower()))
    for entry in {entry for call in calls for entry in call.scene.past if entry.worked}:
        data.update(_LETTERS.findall(entry.phrase))
    plain = [w for w in tasks if w.isalpha() and 1 < len(w) < 30 and w not in data]
    shared = sorted((-len(tasks[w]), w) for w in plain if len(tasks[w]) >= MIN_TASKS)
    return [word for _, word in shared[:MAX_WORDS]]


def only_reads(calls: Sequence[Call]) -> bool:
    """Whether a tool looks like a look-up: its first answer is mostly data that is news."""
    first = [call.scene for call in calls if call.scene.name not in call.scene.facts["done"]]
    return sum(map(_brings_news, first)) > len(first) / 2


def _brings_news(scene: Scene) -> bool:
    result = Entry(scene.call)
    if not isinstance(result.value, dict | list):
        return False
    known = Entry({"type": "said", "by": "agent", "text": str(scene.call["args"])}).words
    news = result.words.difference(known, *(entry.words for entry in scene.past))
    return len(news) > 0.4 * len(result.words) or result.value == []


def _fields(objects: Iterable[tuple[Mapping[str, Any], str]]) -> list[Field]:
    fields: dict[str, Field] = {}
    for each, task in objects:
        for name, value in each.items():
            if value is not None and _NAME.fullmatch(name):
                found = fields.setdefault(name, Field(name))
                found.values.append(value)
                found.tasks.append(task)
    common = sorted(fields.values(), key=lambda found: -len(found.values))[:MAX_FIELDS]
    return [found for found in common if len(found.values) >= MIN_CALLS]
