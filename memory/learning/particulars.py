"""Rules about one particular thing: a game's numbered thing, or a customer's id, name or data."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from mpr.conversations.model import Conversation
from mpr.conversations.redaction import MASK, leaves
from mpr.conversations.results import result_value
from mpr.memory.learning.backtest import AnyTrail, CallTrail
from mpr.memory.rules.cel import condition
from mpr.memory.rules.lookups import Entry, comparable
from mpr.rule import Rule
from mpr.syntax import kind_of

CATEGORIES = 12
"""A field with more values than this is open-ended."""
_NAMING = re.compile(r"(?i:(^|[_\W])(id|uuid|e-?mail|(first|last|full|user)_?name))$|[a-z]I[dD]$")
_CODE = re.compile(r"\w@\w|[a-z][_#-]?\d{3}|^#?\d{5,}$")
# "Ring a bell 2 times" counts something.
_NUMBERED = re.compile(r"\b([^\W\d]+) ?(?:#|no\. |number )?\d+\b(?! (?:times|steps|turns)\b)")
_WORDS = re.compile(r"[^\W_]+")
COMMON_TO = 3
"""A value that this many tasks share is no one customer's."""
_IDENTIFIER = re.compile(
    r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"  # An e-mail address.
    r"|\d[\d ().-]{5,30}\d"  # A phone, card or account number.
    r"|\b(?=\w{0,40}\d)(?=\w{0,40}[^\W\d])\w{6,}"  # A code.
)
_PERSONAL = re.compile(
    r"(?i)^name$|(?:first|last|full|sur|user|customer|holder)_?name$|address\d?$|street|"
    r"e-?mail$|phone|birth|^dob$|passport|iban|ssn|zip|post(?:al)?_?code"
)
_INTRODUCED = re.compile(r"(?i:\bI am|\bI.m|\bname is|\bthis is) ([A-Z]\w+(?: [A-Z]\w+)?)")


def numbered_kinds(trails: Iterable[AnyTrail]) -> set[str]:
    """The kinds of thing that these games tell apart by number, as `door` for `door 2`."""
    things: set[str] = set()
    for trail in trails:
        for moment in () if isinstance(trail, CallTrail) else trail.moments:
            situation = moment.situation
            for action in (moment.action, *(situation.offered or ())):
                things.update(map(str, situation.syntax.parse(action).args.values()))
            things.update(*moment.result.get("sightings", {}).values())
    kinds = (kind_of(thing).lower().split() for thing in things if kind_of(thing) != thing)
    return {words[-1] for words in kinds if words}


def too_particular(rule: Rule, kinds: Collection[str]) -> str | None:
    """Why the rule would not carry over to another task, if it names a numbered thing."""
    for found in _NUMBERED.finditer(f"{rule.text}\n{rule.when or ''}".lower()):
        if any(found[1] in (kind, f"{kind}s", f"{kind}es") for kind in kinds):
            return (
                f"It names `{found[0]}`, and that number means something else in another task. "
                "Say what holds for every such thing."
            )
    return None


def quoted_data(text: str, conversations: Iterable[Conversation]) -> str | None:
    """Why a rule may not hold this text, if it quotes a customer's data. The reason does not.

    That is a secret, or an address, a long number, a code or a person's name from a conversation,
    unless the agent's instructions or tools have it too, or several tasks share it.
    """
    if MASK.search(text):
        return "It quotes a secret. Say what holds for every customer."
    # A round number is a limit.
    codes = {each for each in _IDENTIFIER.findall(text) if not re.fullmatch(r"\d+000(\.0+)?", each)}
    # Where a name is also a word, such as Will, only a capital or quotes show which is meant.
    names = set(re.findall(r"(?<=\w )[^\W\da-z_]\w+|(?<=['\"])[^\W\d]\w+", text))
    tasks: dict[str, set[str]] = defaultdict(set)
    for conversation in conversations:
        for quote in _quotes(text, codes, names, conversation):
            tasks[quote].add(conversation.get("task", conversation["id"]))
    if any(len(each) < COMMON_TO for each in tasks.values()):
        return "It quotes a customer's data. Say what holds for every customer."
    return None


def _quotes(
    text: str, codes: Collection[str], names: Collection[str], conversation: Conversation
) -> Iterator[str]:
    ours, theirs = [str(conversation.get("tools", ""))], [conversation.get("comment", "")]
    personal: set[str] = set()
    for event in conversation["events"]:
        if event["type"] == "said":
            (ours if event["by"] == "system" else theirs).append(event["text"])
            personal.update(_INTRODUCED.findall(event["text"]) if event["by"] == "user" else ())
            continue
        ours.append(event["name"])
        data = [event["args"], event.get("context"), result_value(event["result"] or "")]
        for field, value in leaves(data):
            ours.append(field)
            theirs.append(str(value))
            if _PERSONAL.search(field):
                personal.add(str(value))
    public, private = (_spaced(" ".join(each).casefold()) for each in (ours, theirs))
    words, known = _spaced(text.casefold()), {name.casefold() for name in names}
    for code in (_spaced(each.casefold()) for each in codes):
        if code in private and code not in public:
            yield code
    for value in personal:
        spaced = _spaced(value.casefold())
        if len(spaced.split()) > 1 and spaced in words and (spaced not in public or "@" in value):
            yield spaced
        elif len(spaced.split()) <= 3 and "@" not in value:
            yield from (word for word in known & {*spaced.split()} if f" {word} " not in public)


class Particulars:
    """A literal is particular if it picks out one or two values of an open-ended field. A prefix
    that many values share is not, and nor is anything that the agent's instructions say."""

    def __init__(self, trails: Iterable[CallTrail]) -> None:
        self._trails = trails
        self._values: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        """Field -> value -> the tasks in which it was seen."""
        self._tools: set[str] = set()
        self._instructions: str | None = None

    def memorised(self, rule: Rule) -> tuple[str, str] | None:
        """If the rule compares with an id or a name: the field, and that value."""
        for field, literal in condition(rule.when).literals_compared if rule.when else ():
            if isinstance(literal, bool) or literal in (0, 1):
                continue
            # A pattern may list several names.
            text = re.sub(r"\(\?\w*[:)]|\\[bsdwBSDW][+*?]?|[\\^$()]|\.[*+]", "", _text(literal))
            for part in filter(_WORDS.search, text.split("|")):
                if self._is_particular(field or "", part.strip(), isinstance(literal, str)):
                    return field or "its condition", part.strip()
        return None

    def _is_particular(self, field: str, literal: str, is_text: bool) -> bool:
        if _spaced(literal) in self._read() or literal in self._tools:
            return False
        values = self._values.get(field, {})
        matched = [
            v for v in values if (_spaced(literal) in _spaced(v) if is_text else v == literal)
        ]
        if matched and not all(map(_is_prose, matched)):
            return len(matched) <= 2 and (self._is_open(field) or _is_code(literal, is_text))
        if not is_text or re.fullmatch(r"\d{1,3}|\w", literal):
            return False
        # Within a text, such as what the user said, it is whatever it is in the fields.
        homes = [name for name, seen in self._values.items() if literal in seen]
        return _is_code(literal, is_text) or (bool(homes) and all(map(self._is_open, homes)))

    def _is_open(self, field: str) -> bool:
        values = self._values[field]
        if len(values) > CATEGORIES or _NAMING.search(field):
            return True
        # Most tasks bring a value of their own.
        alone = sum(len(tasks) == 1 for tasks in values.values())
        return alone >= 5 and 2 * alone > sum(map(len, values.values()))

    def _read(self) -> str:
        """The instructions. The history is read only once a rule has a literal."""
        if self._instructions is None:
            prompts: dict[str, set[str]] = defaultdict(set)
            for trail in (trail for trail in self._trails if trail.scenes):
                for entry in (*trail.scenes[-1].past, Entry(trail.scenes[-1].call)):
                    if entry.by == "system":
                        prompts[entry.text or ""].add(trail.task)
                    elif entry.call:
                        self._tools.add(entry.call["name"].casefold())
                        for field, value in leaves([entry.call["args"], entry.value]):
                            if field:
                                self._values[field][_text(value)].add(trail.task)
            # A prompt that is made anew for each user holds that user's particulars.
            shared = [
                text for text, tasks in prompts.items() if len(tasks) > 1 or len(prompts) == 1
            ]
            self._instructions = _spaced(" ".join(shared).casefold())
        return self._instructions


def _text(value: Any) -> str:
    return str(comparable(value))[:200].casefold()


def _spaced(text: str) -> str:
    return f" {' '.join(_WORDS.findall(text))} "


def _is_prose(value: str) -> bool:
    return value.count(" ") > 4


def _is_code(literal: str, is_text: bool) -> bool:
    return is_text and bool(_CODE.search(literal))
