"""Playing a logged conversation again through `create_agent` and the middleware.

The model and the tools are scripted from the log. What the guard did with each call is then held
against a back-test of the same history: once as the host would log it, once as we recorded it.
"""

import json
from collections import deque
from datetime import datetime

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, convert_to_messages, convert_to_openai_messages
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from scripted import ScriptedModel

from mpr.conversations.holds import POSTPONED
from mpr.conversations.readers import events_of
from mpr.memory.rules.call_facts import calls_of
from mpr.memory.rules.conditions import blocks
from mpr.middleware import RuleMiddleware


def replay(log, memory, folder, checkpointed):
    """For each call: the rule that refused it live, or None; and the rules that each back-test
    says would have."""
    messages = convert_to_messages(log["messages"])
    system = messages.pop(0) if messages[0].type == "system" else None
    results = {m.tool_call_id: m.text for m in messages if m.type == "tool"}
    waiting, ran = deque(), set()

    def reply(prompt):
        again = {m.tool_call_id for m in prompt[-20:] if m.text.startswith(POSTPONED)} - ran
        if again:
            ran.update(again)
            asked = next(m for m in reversed(prompt) if m.type == "ai").tool_calls
            calls = [call | {"id": call["id"] + "+"} for call in asked if call["id"] in again]
            return AIMessage("", tool_calls=calls)
        return waiting.popleft() if waiting else ""

    class Logged(StructuredTool):
        def invoke(self, call, *_, **__):
            text = results.get(call["id"].rstrip("+"), "")
            return convert_to_messages(
                [{"role": "tool", "tool_call_id": call["id"], "content": text}]
            )[0]

    names = sorted({call["name"] for m in messages if m.type == "ai" for call in m.tool_calls})
    tools = [Logged(name=name, args_schema={"type": "object"}) for name in names]
    now = datetime.fromisoformat(log["time"])
    rules = RuleMiddleware(None, memory, conversations=folder, max_refusals=999, clock=lambda: now)
    saver = InMemorySaver() if checkpointed else None
    agent = create_agent(
        ScriptedModel(reply=reply),
        tools,
        system_prompt=system,
        middleware=[rules],
        checkpointer=saver,
    )
    result, new = {"messages": []}, []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message.type == "human" or (message.type == "ai" and not (new or waiting)):
            new.append(message)
        elif message.type == "ai":
            waiting.append(message)
        replied = message.type == "ai" and waiting and not message.tool_calls
        if waiting and (replied or following is None or following.type == "human"):
            sent = new if checkpointed else [*result["messages"], *new]
            result = agent.invoke({"messages": sent}, {"configurable": {"thread_id": "1"}})
            new = []
    if "mpr_run_id" not in result:
        return []

    notes = [
        (m.tool_call_id, m.response_metadata["mpr"]) for m in result["messages"] if m.type == "tool"
    ]
    live = {id: note.get("rule") for id, note in notes if note["status"] != "postponed"}
    as_logged = convert_to_openai_messages([*filter(None, [system]), *result["messages"]])
    logged = {"id": "", "time": log["time"], "events": events_of(json.loads(json.dumps(as_logged)))}
    recorded = rules.store.get("default", result["mpr_run_id"])
    tested = [_blocked(each, memory.rules()) for each in (logged, recorded)]
    return [(id, rule, [each[id] for each in tested]) for id, rule in live.items()]


def agrees(live, tested):
    first, second = tested
    return first == second and (live in first if live else not first)


def _blocked(conversation, rules):
    scenes = calls_of(conversation)
    return {s.call["id"]: {rule.id for rule in rules if blocks(rule, s)} for s in scenes}
