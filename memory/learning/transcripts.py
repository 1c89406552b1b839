"""A conversation as a model reads it: whole, with its line breaks and indentation, unless it must
be cut to fit. Each text sits in a tag that it cannot close."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from mpr.conversations.model import RAN, Conversation, Event, ToolCall
from mpr.memory.rules.call_facts import calls_of
from mpr.records import Episode
from mpr.text import quoted, untagged

SHORTEST = 120
"""No text is cut below this. Past it, whole events are left out of the middle."""
_FATES = {"ok": "", "failed": " (it failed)", "unanswered": " (it never ran)"}


def steps_of(conversation: Conversation) -> list[int]:
    """The events that a model can blame: each call that ran, and the agent's last words."""
    events = conversation["events"]
    ran = [i for i, e in enumerate(events) if e["type"] == "call" and e["status"] in RAN]
    last = len(events) - 1
    return ran if ran[-1:] == [last] else [*ran, last]


def own_step(conversation: Conversation, step: int, episode: Episode) -> int | None:
    """The same step in the episode, which is the last turn. None if it is in an earlier one."""
    events = conversation["events"]
    ran = sum(event["type"] == "call" and event["status"] in RAN for event in events)
    replied = "conversation" in episode
    earlier = ran - (len(episode["steps"]) - replied)
    return step - earlier if 0 < step - earlier <= len(episode["steps"]) else None


def describe_conversation(conversation: Conversation, chars: int, setting: bool = True) -> str:
    """In about `chars` characters. The `setting` is the tools and the system prompt."""
    numbers = {event: step for step, event in enumerate(steps_of(conversation), 1)}
    events = list(enumerate(conversation["events"]))
    system = [(i, e) for i, e in events if e.get("by") == "system"]
    events = [(i, e) for i, e in events if e.get("by") != "system"]
    opening = describe_setting(conversation, chars // 2) if setting else []
    room = chars - sum(map(len, opening))
    fits = max(4, room // (3 * SHORTEST))
    width = _width([len(text) for _, event in events for text in _texts(event)], room)
    lines = [_event(event, numbers.get(i), width) for i, event in events]
    if len(lines) > fits:
        lines[fits // 3 : fits // 3 - fits] = [f"({len(lines) - fits} events are left out.)"]
    elif (start := conversation.get("judged_from", 0)) > len(system):
        at = sum(i < start for i, _ in events)
        lines[at:at] = ["(The verdict is about the turn that starts here.)"] if at else []
    verdict = {True: "passed", False: "failed", None: "none"}[conversation.get("passed")]
    if comment := conversation.get("comment"):
        verdict += f"\n<comment>{cut(comment, max(width, chars // 10))}</comment>"
    return "\n".join(["<episode>", *opening, *lines, f"Verdict: {verdict}", "</episode>"])


def describe_setting(conversation: Conversation, chars: int) -> list[str]:
    """The tools and the latest system prompt."""
    prompts = [
        e["text"] for e in conversation["events"] if e["type"] == "said" and e["by"] == "system"
    ]
    system = "\n".join(list(dict.fromkeys(prompts))[-2:])
    tools = [
        f"{name}: {tool['description']} Arguments: {_json(tool['parameters'])}"
        for name, tool in conversation.get("tools", {}).items()
    ]
    width = _width([len(system), *map(len, tools)], chars)
    lines = (
        ["<tools>", *(f"- {quoted(tool, width)}" for tool in tools), "</tools>"] if tools else []
    )
    return [*lines, *([f"<system>{cut(system, width)}</system>"] if system else [])]


def sample_facts(conversation: Conversation, step: int) -> str:
    """The facts of one step's call that the transcript does not show at a glance."""
    steps = steps_of(conversation)
    index = steps[step - 1] if 1 <= step <= len(steps) else -1
    if index < 0 or conversation["events"][index]["type"] != "call":
        return ""
    facts = next(calls_of(conversation, index)).facts
    action = facts["action"]
    fields = {name: list(record) for name, record in action["about"].items()}
    sample = {"action.sources": dict(action["sources"]), "fields of action.about": fields}
    return _json(sample | {name: facts[name] for name in ("now", "context") if name in facts})


def _event(event: Event, step: int | None, width: int) -> str:
    number = f"Step {step}. " if step else ""
    if event["type"] == "said":
        return f"{number}<{event['by']}>{cut(event['text'], width)}</{event['by']}>"
    fate = _FATES.get(event["status"], f" (the guard {event['status']} it)")
    result = "(not kept)" if event["result"] is None else cut(event["result"], width)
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
        yield from (inline, *(text for _, text in blocks), event["result"] or "")


def _width(lengths: Sequence[int], room: int) -> int:
    """The length to cut texts to, so that they fit together and short ones stay whole."""
    for count, length in enumerate(sorted(lengths)):
        if length > (share := room // (len(lengths) - count)):
            return max(share, SHORTEST)
        room -= length
    return max([SHORTEST, *lengths])


def cut(text: str, width: int) -> str:
    if len(text) > width:
        head, tail = text[: width * 3 // 4], text[-(width // 4) :]
        text = f"{head} ({len(text) - len(head) - len(tail):,} characters are left out) {tail}"
    return untagged(text)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
