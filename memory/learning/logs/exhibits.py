"""What a model is shown of many calls: the shapes of their data, and each call with its facts."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from mpr.conversations.model import Tool
from mpr.memory.learning.backtest import CallTrail
from mpr.memory.rules.past import Entry
from mpr.memory.rules.scene import Scene
from mpr.text import one_line, quoted

SAMPLED = 200
"""Calls of each tool from which its shapes are drawn."""
_CHOICES, _DEPTH, _FIELDS = 7, 5, 40


def worked_calls(trails: Sequence[CallTrail]) -> dict[str, list[Scene]]:
    calls: dict[str, list[Scene]] = defaultdict(list)
    for scene in (scene for trail in trails for scene in trail.scenes):
        if scene.call["status"] == "ok" and len(calls[scene.name]) < SAMPLED:
            calls[scene.name].append(scene)
    return dict(sorted(calls.items()))


def describe_tool(name: str, tool: Tool, scenes: Sequence[Scene], width: int) -> str:
    arguments = shape([scene.call["args"] for scene in scenes])
    result = shape([Entry(scene.call).value for scene in scenes])
    lines = [f"{name}: {tool['description'][:400]}", f"args: {arguments}", f"result: {result}"]
    return "\n    ".join(quoted(line, width) for line in lines)


def describe_about(name: str, scenes: Sequence[Scene]) -> list[str]:
    """Which record each argument leads to. It is found by a field's name, so it may surprise."""
    lines = []
    for argument in dict.fromkeys(key for scene in scenes for key in scene.call["args"]):
        records = (scene.facts["action"]["about"].get(argument) for scene in scenes)
        kinds = Counter(", ".join(record) for record in records if record is not None)
        found = [f"{{{keys[:300]}}} in {count}" for keys, count in kinds.most_common(2)]
        if found:
            missing = f"missing in {len(scenes) - kinds.total()} of {len(scenes)} calls"
            lines.append(
                quoted(f"{name}: action.about.{argument} is {'; '.join(found)}; {missing}")
            )
    return lines


def shape(values: Sequence[Any], depth: int = 0) -> str:
    """The form that some values have, with an example wherever they are not one of a few."""
    maps = [value for value in values if isinstance(value, dict)]
    lists = [value for value in values if isinstance(value, list)]
    plain = [value for value in values if not isinstance(value, dict | list)]
    if depth > _DEPTH:
        return "..."
    forms = [_map_shape(maps, depth)] if maps else []
    if lists:
        forms.append(f"[{shape([item for each in lists for item in each[:10]], depth + 1)}]")
    counts = Counter(_json(value)[:70] for value in plain)
    # In a few tasks, ids and amounts repeat too.
    wordy = not any(letter.isdigit() for value in counts for letter in value)
    if wordy and len(counts) <= _CHOICES and 2 * len(counts) < len(plain):
        return " | ".join([*forms, *(value for value, _ in counts.most_common())])
    examples = {type(value): _json(value)[:70] for value in reversed(plain)}
    return " | ".join([*forms, *(f"e.g. {example}" for example in examples.values())])


def describe_call(
    scene: Scene, width: int, words: bool = True, results: Collection[str] = ()
) -> str:
    """A call with the facts that a rule could read. `words` adds what was said before it, and
    `results` names the tools whose latest results are added."""
    facts, action = scene.facts, scene.facts["action"]
    lines = [f"{scene.name} {_json(scene.call['args'])}"]
    shown: list[Any] = []
    for name, record in action["about"].items():
        if not any(record is other for other in shown) and len(shown) < 2:
            shown.append(record)
            lines.append(f"action.about.{name}: {_json(record)}")
    sourceless = [name for name, sources in action["sources"].items() if not sources]
    lines.append(f"arguments with empty action.sources: {_json(sourceless)}")
    lines += [f"{name}: {_json(facts[name])}" for name in ("now", "context") if name in facts]
    if words:
        lines.append(f"done, counted: {_json(Counter(facts['done']))}")
        said = (
            facts["said"]
            if len(facts["said"]) <= 6
            else [*facts["said"][:3], "…", *facts["said"][-3:]]
        )
        lines.append(f"said: {_json([one_line(text, width // len(said) - 8) for text in said])}")
    latest = {each["name"]: each for each in facts["history"] if each["name"] in results}
    lines += [f"latest result of {name}: {_json(h.get('result'))}" for name, h in latest.items()]
    return "\n  ".join(quoted(line, width) for line in lines)


def lacking_facts(scenes: Collection[Scene]) -> list[str]:
    """The optional facts that these logs mostly do not hold."""
    names = ("now", "context")
    return [name for name in names if 2 * sum(name in s.facts for s in scenes) <= len(scenes)]


def _map_shape(maps: Sequence[dict[str, Any]], depth: int) -> str:
    fields: dict[str, list[Any]] = defaultdict(list)
    for each in maps:
        for name, value in each.items():
            fields[name].append(value)
    # Keys that are data, such as ids or dates, differ from one map to the next.
    if len(fields) > _CHOICES and all(2 * len(values) < len(maps) for values in fields.values()):
        values = [value for each in fields.values() for value in each]
        return f"{{(keys such as {_json(list(fields)[:3])}): {shape(values, depth + 1)}}}"
    parts = (
        f"{name}{'?' * (len(values) < len(maps))}: {shape(values, depth + 1)}"
        for name, values in list(fields.items())[:_FIELDS]
    )
    return f"{{{', '.join(parts)}}}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
