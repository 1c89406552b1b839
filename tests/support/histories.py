"""Small made-up histories of a shop, for the tests of learning from logs."""

import json

from mpr.conversations.readers import events_of
from mpr.rule import Rule


def logged(
    id, *calls, passed=None, task=None, say="Refund my order.", system="Be careful.", reply=None
):
    """A line of a log. Each call is a tool's name, its arguments and, optionally, its result."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": say}]
    for number, (name, args, *result) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(args)}
        call = {"id": f"c{number}", "type": "function", "function": function}
        text = result[0] if result else "Done."
        text = text if isinstance(text, str) else json.dumps(text)
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{number}", "content": text})
    if reply:
        messages.append({"role": "assistant", "content": reply})
    return {"id": id, "task": task or id, "passed": passed, "messages": messages}


def conversation(*arguments, **options):
    line = {k: v for k, v in logged(*arguments, **options).items() if v is not None}
    return {"events": events_of(line.pop("messages")), **line}


def refund(amount, order=1, result="Done."):
    return "refund", {"order": order, "amount": amount}, result


def forbid(when, action="refund", text=None):
    return Rule(text=text or f"Not when {when}", effect="forbid", action=action, when=when)
