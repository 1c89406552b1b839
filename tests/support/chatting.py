"""A scripted support agent and learner, for the chat graph. No real model answers here."""

import json
import re

from langchain_core.messages import AIMessage
from scripted import Fault

RULE = {
    "text": "Escalate refunds over $500.",
    "effect": "forbid",
    "action": "refund",
    "when": "action.args.amount > 500",
}
LESSON = "Large refunds go to a manager."


def learned(step=1, rule=RULE):
    """One reply that serves both the reflector and the distiller."""
    reflection = {"step": step, "cause": "It made a large refund alone.", "lesson": LESSON}
    return json.dumps(reflection | {"edits": [{"op": "add", **rule}]})


def calling(*calls):
    made = [{"name": name, "args": args, "id": f"c{n}"} for n, (name, args) in enumerate(calls)]
    return AIMessage("", tool_calls=made)


def clerk(body):
    """For a `ScriptedServer`: it refunds what the customer's last message asks for."""
    last = body["messages"][-1]
    if "tools" not in body:
        return learned()
    if last["role"] == "tool":
        return f"Result: {last['content']}"
    order, amount = map(int, re.findall(r"\d+", last["content"]))
    return Fault(calls=(("refund", {"order": order, "amount": amount}),))
