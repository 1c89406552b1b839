"""A rule's example calls: those that it must block, and those that it must allow."""

import json
from collections.abc import Iterator

from mpr.conversations.model import Event, Said, ToolCall
from mpr.memory.rules.call_facts import CallFacts
from mpr.memory.rules.conditions import blocks
from mpr.rule import Example, StoredRule


def broken_examples(rule: StoredRule) -> Iterator[str]:
    """What is wrong, for each example that the rule does not treat as it must. One that names no
    tool is tried on each of the rule's."""
    for name, examples in (("blocks", rule.blocks), ("allows", rule.allows)):
        for number, example in enumerate(examples, 1):
            tools = [example.tool] if example.tool else rule.actions or [""]
            for tool in tools:
                block = blocks(rule, _facts(example, tool))
                where = f"Example {number} under `{name}`" + (
                    f", as `{tool}`," if tools[1:] else ""
                )
                if block is None and name == "blocks":
                    yield f"{where} is allowed."
                elif block is not None and name == "allows":
                    read = f"It read {json.dumps(block.facts, ensure_ascii=False)}."
                    why = read if block.unknown is None else block.unknown.reason
                    yield f"{where} is blocked. {why}"


def _facts(example: Example, tool: str) -> CallFacts:
    events: list[Event] = [Said(type="said", by="user", text=text) for text in example.said]
    events += [Said(type="said", by="agent", text=text) for text in example.replies]
    for each in example.history:
        text = each.result if isinstance(each.result, str) else json.dumps(each.result)
        events.append(
            ToolCall(type="call", id="", name=each.name, args=each.args, status="ok", result=text)
        )
    call = ToolCall(
        type="call", id="", name=tool, args=example.args, status="unanswered", result=None
    )
    call["context"] = example.context
    if example.now:
        call["time"] = example.now.isoformat()
    return CallFacts.of(call, events)
