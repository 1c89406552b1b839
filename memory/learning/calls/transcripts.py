"""Conversations, calls and tools as a model reads them.

Texts keep their line breaks and are whole, unless they must be cut to fit. Each sits in a tag or on
a line that it cannot close.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from mpr.conversations.model import RAN, REPLY, Conversation, Event, Tool, ToolCall, calls_in
from mpr.conversations.results import result_value
from mpr.memory.rules.call_facts import CallFacts
from mpr.memory.rules.cel import Unseen
from mpr.text import one_line, quoted, untagged

SHORTEST = 120
"""No text is cut below this. Past it, whole events are left out of the middle."""
DECIDING = 4
"""How many times as much room a text gets if it is likely to have decided the verdict."""
_FATES = {"ok": "", "failed": " (it failed)", "unanswered": " (it never ran)"}
_VERDICTS = {True: "passed", False: "failed", None: "none"}
_ID = re.compile(r"^(\w*_)?id=|^\w*(Id|ID)=|=(?=\S*\d)[\w#@.-]{4,}$")
_CHOICES, _DEPTH, _FIELDS = 7, 5, 40


def steps_of(conversation: Conversation) -> list[int]:
    """The events that a model can blame: each call that ran, and the agent's last words."""
    events = conversation["events"]
    ran = [i for i, e in enumerate(events) if e["type"] == "call" and e["status"] in RAN]
    after = range(ran[-1] + 1 if ran else 0, len(events))
    spoken = [index for index in after if events[index].get("by") == "agent"]
    return [*ran, *(spoken or after)[-1:]]


def describe_conversation(
    conversation: Conversation, chars: int, acting: Collection[str] = (), verdict: bool = True
) -> str:
    """In about `chars` characters, without its system prompt. `acting` are the tools that change
    something: the results that their calls drew on are the last to be cut."""
    numbers = {event: step for step, event in enumerate(steps_of(conversation), 1)}
    events = {i: e for i, e in enumerate(conversation["events"]) if e.get("by") != "system"}
    weights = dict.fromkeys(events, 1) | dict.fromkeys(_deciding(conversation, acting), DECIDING)
    sizes = [(len(text), weights[i]) for i, event in events.items() for text in _texts(event)]
    width = _width(sizes, chars)
    lines = [_event(event, numbers.get(i), width * weights[i]) for i, event in events.items()]
    if len(lines) > (fits := max(4, chars // (2 * SHORTEST))) and len("".join(lines)) > 1.5 * chars:
        lines[fits // 3 : fits // 3 - fits] = [f"({len(lines) - fits} events are left out.)"]
    elif at := sum(index < conversation.get("judged_from", 0) for index in events):
        lines.insert(at, "(The verdict is about the turn that starts here.)")
    if verdict:
        lines.append(f"Verdict: {describe_verdict(conversation)}")
        blamed, ids = conversation.get("blamed"), [e.get("id") for e in conversation["events"]]
        steps = (step for i, step in numbers.items() if blamed and ids[i] == blamed)
        lines += [f"It blames step {step}." for step in steps]
        if comment := conversation.get("comment"):
            lines.append(f"<comment>{cut(comment, max(width, chars // 10))}</comment>")
    return "\n".join(["<episode>", *_setting(conversation, width), *lines, "</episode>"])


def _setting(conversation: Conversation, width: int) -> Iterator[str]:
    """The time and the application's facts at its last call. No message need give them."""
    last = calls_in(conversation["events"])[-1:]
    if time := next((call["time"] for call in last if "time" in call), conversation.get("time")):
        yield f"The time: {quoted(time, 40)}"
    for call in last:
        if context := call.get("context"):
            yield f"The application's facts: {quoted(_json(context), max(width, 500))}"


def describe_verdict(conversation: Conversation) -> str:
    by_model = conversation.get("judged_by") == "model"
    return _VERDICTS[conversation.get("passed")] + (" (model-judged)" if by_model else "")


def outline_conversation(conversation: Conversation, chars: int, acting: Collection[str]) -> str:
    """What the user asked, what the agent changed and how it ended, to compare another with."""
    events = conversation["events"]
    last = steps_of(conversation)[-1:]
    kept = [
        _without_result(event)
        for index, event in enumerate(events)
        if event.get("by") == "user" or event.get("name") in acting or index in last
    ][-20:]
    width = _width([(len(text), 1) for event in kept for text in _texts(event)], chars)
    lines = (_event(event, None, width).removesuffix("\n<result></result>") for event in kept)
    return "\n".join(["<outline>", *lines, "</outline>"])


def describe_call(
    call: CallFacts, conversation: Conversation, width: int, results: Collection[str] = ()
) -> str:
    """A call with the facts that a rule could read. `results` names the tools whose latest result
    is added to those that its arguments came from."""
    before = conversation["events"][: call.index]
    action, names = call.facts["action"], call.call["args"]
    lines = [f"{call.name} {_json(call.call['args'])}"]
    records: dict[str, str] = {}
    for name, record in _records(call).items():
        records.setdefault(_json(record), name)
    lines += [f"action.about.{name}: {record}" for record, name in list(records.items())[:2]]
    if call.name != REPLY:
        sourceless = [name for name, each in known(action["sources"], names).items() if each == []]
        lines.append(f"arguments with empty action.sources: {_json(sourceless)}")
    lines += [f"{n}: {_json(v)}" for n, v in known(call.facts, ("now", "context")).items()]
    worked = [each for each in calls_in(before) if each["status"] == "ok"]
    lines.append(f"done, counted: {_json(Counter(each['name'] for each in worked))}")
    shown = {each["name"]: each for each in worked if each["name"] in results}
    shown |= {each["name"]: each for each in _drawn_on(call.call, worked)}
    texts = {name: _result(each) for name, each in shown.items()}
    lines += [f"result of {n}: {t}" for n, t in texts.items() if t not in records][-3:]
    for fact, by, count in (("said", "user", 8), ("replies, the last", "agent", 2)):
        spoken = [e["text"] for e in before if e["type"] == "said" and e["by"] == by]
        spoken = [*spoken[: count // 4], *spoken[count // 4 :][count // 4 - count :]]
        each = _width([(len(text), 1) for text in spoken], width - 40 - 3 * count)
        lines.append(f"{fact}: {_json([one_line(text, each) for text in spoken])}")
    return "\n  ".join(quoted(line, width) for line in lines)


def describe_tool(
    name: str, tool: Tool, calls: Sequence[CallFacts], results: Sequence[Any], width: int
) -> str:
    """What is known of its arguments and results: from real ones where there are any."""
    lines = [f"{name}: {tool['description'][:400]}"]
    if not calls or any(tool["parameters"].get("properties", {}).values()):
        lines.append(f"takes: {_outline(tool['parameters'])}")
    if calls:
        lines.append(f"args: {shape([each.call['args'] for each in calls])}")
    if results:
        lines.append(f"result: {shape(results)}")
    if tool.get("returns"):
        lines.append(f"returns: {_outline(tool['returns'])}")
    elif not results:
        lines.append("result: not known")
    return "\n    ".join(quoted(line, width) for line in lines)


def describe_about(name: str, calls: Sequence[CallFacts]) -> list[str]:
    """Which record each argument leads to. It is found by its value, so it may surprise."""
    by_argument: dict[str, list[Any]] = defaultdict(list)
    for call in calls:
        for argument, record in _records(call).items():
            by_argument[argument].append(record)
    lines: dict[frozenset[str], str] = {}
    for argument, records in by_argument.items():
        counts = Counter(key for record in records for key in record)
        fields = ", ".join(f"{k}{'' if n == len(records) else '?'}" for k, n in counts.items())
        if 4 * len(records) > len(calls):
            missing = f"missing in {len(calls) - len(records)} of {len(calls)} calls"
            line = f"{name}: action.about.{argument} is {{{fields[:400]}}}; {missing}"
            lines.setdefault(frozenset(counts), quoted(line))
    return list(lines.values())


def _without_result(event: Event) -> Event:
    return event if event["type"] == "said" else event | {"result": ""}


def _records(call: CallFacts) -> dict[str, Any]:
    """`action.about`. A count or a category finds a record too, so ids are preferred."""
    records = known(call.facts["action"]["about"], call.call["args"])
    ids = [name for name in records if _ID.search(f"{name}={call.call['args'][name]}")]
    return {name: records[name] for name in ids} or records


def known(facts: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Those of these facts that are there, and were seen."""
    found = {}
    for name in names:
        with suppress(KeyError, Unseen):
            value = facts[name]
            if not hasattr(value, "gap"):
                found[name] = value
    return found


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


def _outline(schema: Any, depth: int = 0) -> str:
    """A JSON schema in a third of its length. One that is not plain is shown as it is."""
    match schema:
        case {"$ref": _} | {"$defs": _} | {"anyOf": _} | {"oneOf": _} | {"allOf": _}:
            return _json(schema)
        case {"properties": dict(fields)} if depth <= _DEPTH:
            needed = schema.get("required", fields)
            parts = (
                f"{name}{'' if name in needed else '?'}: {_outline(each, depth + 1)}"
                for name, each in fields.items()
            )
            form = f"{{{', '.join(parts)}}}"
        case {"enum": list(values)}:
            form = " | ".join(map(_json, values))
        case {"items": dict(items)} if depth <= _DEPTH:
            form = f"[{_outline(items, depth + 1)}]"
        case {"type": str(form)} if "additionalProperties" not in schema:
            pass
        case _:
            return _json(schema)
    if schema.get("default") is not None:
        form += f" = {_json(schema['default'])}"
    about = one_line(str(schema.get("description", "")), 140)
    return f"{form} ({about})" if about and depth else form


def _map_shape(maps: Sequence[dict[str, Any]], depth: int) -> str:
    fields: dict[str, list[Any]] = defaultdict(list)
    for each in maps:
        for name, value in each.items():
            fields[name].append(value)
    # Keys that are data, such as ids or dates, differ from one map to the next.
    if len(fields) > _CHOICES and all(2 * len(values) < len(maps) for values in fields.values()):
        values = [value for each in fields.values() for value in each]
        return f"{{(keys such as {_json(list(fields)[:3])}): {shape(values, depth + 1)}}}"
    # A field that is null in the one example that there is may be absent from other results.
    optional = {
        name for name, values in fields.items() if len(values) < len(maps) or values == [None]
    }
    parts = (
        f"{name}{'?' if name in optional else ''}: {shape(values, depth + 1)}"
        for name, values in list(fields.items())[:_FIELDS]
    )
    return f"{{{', '.join(parts)}}}"


def _deciding(conversation: Conversation, acting: Collection[str]) -> set[int]:
    """What the user said, each call that acts with the words before it and the results behind it,
    and the agent's last words."""
    events = conversation["events"]
    deciding = {i for i, event in enumerate(events) if event.get("by") == "user"}
    places = {id(event): index for index, event in enumerate(events)}
    for index, event in enumerate(events):
        if event["type"] == "call" and event["name"] in acting:
            drawn = _drawn_on(event, calls_in(events[:index]))
            spoken = [i for i in range(index) if events[i].get("by") == "agent"]
            deciding.update([index], spoken[-1:], (places[id(each)] for each in drawn))
    return deciding.union(steps_of(conversation)[-1:])


def _drawn_on(call: ToolCall, earlier: Sequence[ToolCall]) -> list[ToolCall]:
    """For each id-like value among a call's arguments, the latest result that holds it."""
    values, found = list(call["args"].values()), []
    for value in values:
        if isinstance(value, dict | list):
            values.extend(value.values() if isinstance(value, dict) else value[:20])
        elif len(text := str(value)) >= 4 and " " not in text:
            holders = (each for each in reversed(earlier) if text in (each["result"] or ""))
            found.append(next(holders, None))
    return [each for each in earlier if any(each is other for other in found)]


def _event(event: Event, step: int | None, width: int) -> str:
    number = f"Step {step}. " if step else ""
    if event["type"] == "said":
        return f"{number}<{event['by']}>{cut(event['text'], width)}</{event['by']}>"
    fate = _FATES.get(event["status"], f" (the guard {event['status']} it)")
    result = "(not kept)" if event["result"] is None else cut(_result(event), width)
    inline, blocks = _arguments(event)
    parts = [f"{number}<call>{quoted(event['name'], 200)} {cut(inline, width)}"]
    parts += [f"<text of {quoted(name, 80)}>\n{cut(text, width)}\n</text>" for name, text in blocks]
    return "\n".join(parts) + f"</call>{fate}\n<result>{result}</result>"


def _arguments(call: ToolCall) -> tuple[str, list[tuple[str, str]]]:
    """As JSON, but for texts of several lines, which are easier to read as they are."""
    long = {k: v for k, v in call["args"].items() if isinstance(v, str) and "\n" in v}
    return _json({k: v for k, v in call["args"].items() if k not in long}), list(long.items())


def _texts(event: Event) -> Iterator[str]:
    if event["type"] == "said":
        yield event["text"]
    else:
        inline, blocks = _arguments(event)
        yield from (inline, *(text for _, text in blocks), _result(event))


def _result(call: ToolCall) -> str:
    """JSON is shown without its spaces, which saves a tenth of the room."""
    value = result_value(text := call["result"] or "")
    return _json(value) if isinstance(value, dict | list) else text


def _width(sizes: Sequence[tuple[int, int]], room: int) -> int:
    """From each text's length and weight: the length, for a weight of one, to cut them to, so that
    they fit together and short ones stay whole."""
    weights = sum(weight for _, weight in sizes)
    for length, weight in sorted(sizes, key=lambda size: size[0] / size[1]):
        if length > room * weight / weights:
            return max(room // weights, SHORTEST)
        room, weights = room - length, weights - weight
    return max([SHORTEST, *(length for length, _ in sizes)])


def cut(text: str, width: int) -> str:
    if len(text) > width + 30:  # The note would be longer than what it stands for.
        head, tail = text[: width * 3 // 4], text[-(width // 4) :]
        text = f"{head} ({len(text) - len(head) - len(tail):,} characters are left out) {tail}"
    return untagged(text)


def _json(value: Any) -> str:
    def plain(other: Any) -> Any:
        return dict(other) if isinstance(other, Mapping) else str(other)

    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=plain)
