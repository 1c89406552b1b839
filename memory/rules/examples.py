"""A rule's example calls: those that it must block, and those that it must allow."""

import json
from collections.abc import Iterator

from mpr.conversations.model import Transcript
from mpr.memory.rules.conditions import blocks
from mpr.memory.rules.past import Entry
from mpr.memory.rules.scene import Scene
from mpr.rule import Example, StoredRule


def broken_examples(rule: StoredRule) -> Iterator[str]:
    """What is wrong, for each example that the rule does not treat as it must."""
    for name, examples in (("blocks", rule.blocks), ("allows", rule.allows)):
        for number, example in enumerate(examples, 1):
            block = blocks(rule, _scene(example, rule.action or ""))
            where = f"Example {number} under `{name}`"
            if block is None and name == "blocks":
                yield f"{where} is allowed."
            elif block is not None and name == "allows":
                read = f"It read {json.dumps(block.facts, ensure_ascii=False)}."
                why = read if block.unknown is None else block.unknown.reason
                yield f"{where} is blocked. {why}"


def _scene(example: Example, action: str) -> Scene:
    transcript = Transcript(failed=lambda tool, result: False)
    for text in example.said:
        transcript.say("user", text)
    for text in example.replies:
        transcript.say("agent", text)
    for earlier in example.history:
        transcript.call("", earlier.name, earlier.args)
        result = earlier.result
        transcript.answer("", result if isinstance(result, str) else json.dumps(result))
    past = [Entry(event) for event in transcript.events]
    call = transcript.call("", example.tool or action, example.args)
    call["context"] = example.context
    return Scene(call, lambda: past, example.now.isoformat() if example.now else None)
