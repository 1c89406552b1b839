"""A group of similar failures, and reading what a model says about it. All of it is plain JSON."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from typing_extensions import TypedDict

from mpr.memory.learning.edits import MAX_EDITS, read_edits
from mpr.memory.learning.logs.casebook import Casebook
from mpr.memory.learning.reflection import read_reflection
from mpr.memory.learning.transcripts import steps_of
from mpr.models.replies import read_json
from mpr.records import Json
from mpr.rule import Rule
from mpr.text import one_line

MAX_ADVICE = 3
"""For each group. Advice cannot be back-tested, and it takes room in the agent's prompt."""


class Blame(TypedDict):
    """The reflector's view of one failed run."""

    events: list[int]
    """The calls that should not have been made."""
    cause: str


class Group(TypedDict):
    tools: list[str]
    """Empty for the failures that no block could mend."""
    blame: dict[str, Blame]
    lessons: list[str]
    advice: list[str]
    drafts: list[list[Json]]
    """The blocking rules of each of the distiller's replies. The last list stands."""
    problems: list[str]
    """What could not be used of its last reply."""
    seen: list[str]
    """The runs that the model saw before it wrote its first rules."""
    asked: int
    """How often the distiller was asked."""


def new_group(tools: list[str]) -> Group:
    return Group(
        tools=tools, blame={}, lessons=[], advice=[], drafts=[], problems=[], seen=[], asked=0
    )


def rules_of(group: Group, draft: int = -1) -> list[Rule]:
    return [Rule.model_validate(rule) for rule in group["drafts"][draft]] if group["drafts"] else []


def read_tools(reply: str, known: Sequence[str]) -> list[str]:
    """A reply that names no list leaves all tools in, which only costs calls."""
    named = (read_json(reply) or {}).get("tools")
    return [name for name in known if not isinstance(named, list) or name in named]


def with_reflection(group: Group, reply: str, shown: Sequence[str], casebook: Casebook) -> Group:
    """`shown` are the runs in the order of their numbers in the prompt."""
    found, blame = read_json(reply) or {}, {}
    for item in _list(found.get("runs")):
        number = item.get("run") if isinstance(item, dict) else None
        if isinstance(number, int) and 1 <= number <= len(shown):
            steps = steps_of(casebook.conversations[id := shown[number - 1]])
            cited = [step for step in _list(item.get("steps")) if step in range(1, len(steps) + 1)]
            events = [steps[int(step) - 1] for step in cited]
            blame[id] = Blame(events=events, cause=one_line(str(item.get("cause", "")), 500))
    lessons = _texts(found.get("lessons"))[:MAX_EDITS] or _texts([read_reflection(reply)[0]])
    advice = [] if group["tools"] else _texts(found.get("advice"))[:MAX_ADVICE]
    return {**group, "blame": blame, "lessons": lessons, "advice": advice, "seen": list(shown)}


def with_draft(group: Group, reply: str, writing: Collection[str], casebook: Casebook) -> Group:
    """A reply replaces the group's rules, unless nothing in it can be read."""
    items = (read_json(reply) or {}).get("edits")
    asked = group["asked"] + 1
    if not isinstance(items, list):
        return {**group, "asked": asked, "problems": read_edits(None, casebook.vocabulary)[1]}
    scenes = [s for trail in casebook.open for s in trail.scenes if s.name in writing]
    rules, problems = [], []
    for item in items[:MAX_EDITS]:
        edits, wrong = read_edits({"edits": [item]}, casebook.vocabulary, scenes=scenes)
        for rule in (edit["rule"] for edit in edits if edit["rule"]):
            if rule["effect"] == "advise" or rule["action"] in writing:
                rules.append(rule)
            else:
                wrong.append(f"`action` must be one of: {', '.join(group['tools'])}.")
        written = one_line(json.dumps(item, ensure_ascii=False), 1800)
        problems += [f"{problem.removeprefix('Edit 1: ')} In: {written}" for problem in wrong]
    blocking = [{**rule, "effect": "forbid"} for rule in rules if rule["effect"] != "advise"]
    advice = [rule["text"] for rule in rules if rule["effect"] == "advise"][:MAX_ADVICE]
    return {
        **group,
        "asked": asked,
        "drafts": [*group["drafts"], blocking],
        "advice": advice or group["advice"],
        "problems": problems,
    }


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _texts(value: Any) -> list[str]:
    return [one_line(text, 600) for text in _list(value) if isinstance(text, str) and text.strip()]
