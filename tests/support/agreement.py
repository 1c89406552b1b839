"""Random conversations, played through every way in to the guard, and decided by an oracle.

The models and the tools are scripted from a plan. The oracle shares no code with the product: it
knows what each tool really did, in whatever form the tool hands that back.
"""

import asyncio
import json
import random
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from unittest.mock import patch
from uuid import uuid4

from fake_embeddings import WordEmbeddings
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from openai.types.chat import ChatCompletionMessage
from pydantic import BaseModel
from scripted import ScriptedModel

import mpr
from mpr.conversations.holds import POSTPONED
from mpr.integrations import state
from mpr.memory.rules import call_facts
from mpr.memory.rules.conditions import blocks

CAP = 10_000
"""Stands in for the characters of results that rules see, so that large results are cheap."""
RULES = {
    "large": "action.args.amount > 500",
    "total": "history.map(h, h.name == 'refund', h.args.amount).sum() + action.args.amount > 600",
    "verified": "!('verify' in done)",
    "sent": "action.about.order.state == 'sent'",
    "known to be sent": (
        "has(action.about.order) && has(action.about.order.state)"
        " && action.about.order.state == 'sent'"
    ),
    "paid": "action.args.amount > action.about.order.paid",
    "once": "history.exists(h, h.name == 'refund' && h.args.order == action.args.order)",
}
FAILURES = [
    {"error": "not found"},
    {"success": False},
    {"status": "error", "message": "Try later."},
    "ERROR: no such order",
    "Traceback (most recent call last):\nKeyError: 1",
    ToolException("It is down."),
]
SUCCESSES = ["Done.", {"ok": True, "error": None}, "No error was found."]


class Order(BaseModel):
    order: int
    state: str
    paid: int


FORMS = [
    lambda record: record,
    json.dumps,
    lambda record: Order(**record),
    lambda record: [record],
    lambda record: record | {"made": datetime(2026, 3, 1), "paid": Decimal(record["paid"])},
    lambda record: {"id": record["order"], "state": record["state"], "paid": record["paid"]},
    lambda record: [{"type": "text", "text": json.dumps(record)}],
]


@dataclass
class Call:
    name: str
    args: dict
    returns: object = "Done."
    works: bool = True
    record: dict | None = None
    size: int = 0
    inner: list = field(default_factory=list)
    """The calls of the sub-agent that it starts."""
    id: str = field(default_factory=lambda: uuid4().hex)


def plan(seed):
    """The rules in force, and the batches of calls in each turn."""
    rng = random.Random(seed)

    def call(may_delegate):
        kind = rng.choices(["refund", "get", "verify", "read", "delegate"], [5, 4, 2, 1, 1])[0]
        order = rng.choice([1, 1, 2])
        args = {"order": rng.choice([order, str(order)])}
        if kind == "delegate" and may_delegate:
            return Call("delegate", {}, inner=[call(False) for _ in range(rng.randint(1, 2))])
        if kind == "read":
            size = rng.choice([CAP * 4 // 10, CAP * 12 // 10])
            return Call("read_manual", {}, "word " * (size // 5), size=size)
        if kind == "get":
            record = {"order": order, "state": rng.choice(["open", "open", "sent"])}
            record["paid"] = rng.choice([200, 1000, 1000])
            made = Call("get_order", args, rng.choice(FORMS)(record), record=record)
        elif kind == "verify":
            made = Call("verify", args, rng.choice(SUCCESSES))
        else:
            amount = rng.choice([50, 300, 400, 900])
            receipt = {"order": order, "refund_id": "R1", "amount": amount}
            args["amount"] = rng.choice([amount, str(amount)])
            made = Call("refund", args, rng.choice([receipt, *SUCCESSES]))
        if rng.random() < 0.2:
            made.returns, made.works = rng.choice(FAILURES), False
        return made

    def batches():
        return [
            [call(True) for _ in range(rng.choice([1, 1, 2]))] for _ in range(rng.randint(1, 2))
        ]

    turns = [batches() for _ in range(rng.choice([1, 1, 2]))]
    # Every conversation has something to decide.
    turns[-1][-1].append(next(c for c in iter(lambda: call(False), None) if c.name == "refund"))
    # A sub-agent and a call that runs beside it have no order.
    turns = [[part for batch in turn for part in _apart(batch)] for turn in turns]
    return rng.sample(sorted(RULES), rng.randint(1, 3)), turns, rng


def _apart(batch):
    return [[call] for call in batch] if any(call.inner for call in batch) else [batch]


def oracle(rules, turns):
    """By id, whether each refund may run."""
    worked, allowed = [], {}

    def record_of(order):
        """The record, None if it was never looked up, or "unknown"."""
        room = CAP
        for call in reversed(worked):
            room -= call.size if call.size <= CAP else 0
            if call.size > CAP or room < 0:
                return "unknown"
            if call.record and call.record["order"] == order:
                return call.record
        return None

    def forbids(rule, order, amount):
        refunds = [call.args for call in worked if call.name == "refund"]
        record = record_of(order)
        known = isinstance(record, dict)
        return {
            "large": amount > 500,
            "total": sum(int(each["amount"]) for each in refunds) + amount > 600,
            "verified": all(call.name != "verify" for call in worked),
            "sent": not known or record["state"] == "sent",
            "known to be sent": record == "unknown" or (known and record["state"] == "sent"),
            "paid": not known or amount > record["paid"],
            "once": any(int(each["order"]) == order for each in refunds),
        }[rule]

    for call in _flat(turns):
        if call.name == "refund":
            order, amount = int(call.args["order"]), int(call.args["amount"])
            allowed[call.id] = not any(forbids(rule, order, amount) for rule in rules)
        if call.works and allowed.get(call.id, True):
            worked.append(call)
    return allowed


def _flat(turns):
    return [each for turn in turns for batch in turn for c in batch for each in (c, *c.inner)]


class Desk:
    """The tools and the scripted models, for one conversation after another."""

    def __init__(self, folder):
        self.folder, self.calls, self.ran, self._ways = folder, {}, set(), {}
        self._batches, self._inner = [], []

        def run(id):
            call = self.calls[id.rstrip("+")]
            self.ran.add(call.id)
            if isinstance(call.returns, Exception):
                raise call.returns.with_traceback(None)  # Or it would keep every run alive.
            return call.returns

        def refund(order: int, amount: int, ticket: str):
            """Pay back."""
            return run(ticket)

        def get_order(order: int, ticket: str):
            """Look up."""
            return run(ticket)

        def verify(order: int, ticket: str):
            """Check the customer."""
            return run(ticket)

        def read_manual(ticket: str):
            """Read."""
            return run(ticket)

        def delegate(ticket: str):
            """Hand over."""
            self._inner[:] = [[call] for call in self.calls[ticket].inner]
            helper.invoke({"messages": "Go."})
            return run(ticket)

        self.functions = [refund, get_order, verify, read_manual, delegate]
        self.tools = [tool(function) for function in self.functions]
        for each in self.tools:
            each.handle_tool_error = True
        helper = create_agent(self._model(self._inner), self.tools[:-1])

    def _model(self, batches):
        def reply(messages):
            again = []
            for message in reversed(messages):
                if message.type != "tool":
                    break
                if message.text.startswith(POSTPONED):
                    again.insert(0, message.tool_call_id + "+")
            ids = again or ([call.id for call in batches.pop(0)] if batches else [])
            return AIMessage("" if ids else "Done.", tool_calls=list(map(self._sent, ids)))

        return ScriptedModel(reply=reply)

    def _sent(self, id):
        call = self.calls[id.rstrip("+")]
        return {"name": call.name, "args": call.args | {"ticket": call.id}, "id": id}

    def ways(self, rules):
        if (key := frozenset(rules)) not in self._ways:
            memory = mpr.RuleMemory(embeddings=WordEmbeddings())
            for name in rules:
                memory.add(mpr.Rule(text=name, effect="forbid", action="refund", when=RULES[name]))
            options = {"conversations": self.folder, "max_refusals": 99}
            guard = mpr.RuleMiddleware(None, memory, **options)
            model = self._model(self._batches)
            middleware = create_agent(model, self.tools, middleware=[guard])
            chat = mpr.create_agent(model, self.tools, memory=memory, **options)
            self._ways[key] = guard, middleware, chat
        return self._ways[key]

    def through_graph(self, agent, turns, is_saved, is_async):
        agent = agent.copy({"checkpointer": InMemorySaver()}) if is_saved else agent
        config = {"configurable": {"thread_id": uuid4().hex}} if is_saved else {}
        result = {"messages": []}
        for turn in turns:
            self._batches[:] = turn
            given = {"messages": [*([] if is_saved else result["messages"]), ("user", "Go on.")]}
            run = agent.ainvoke if is_async else agent.invoke
            result = asyncio.run(run(given, config)) if is_async else run(given, config)
        return result["mpr_run_id"]

    def through_guard(self, guard, turns):
        messages = []
        for batches in turns:
            messages.append({"role": "user", "content": "Go on."})
            with guard.turn(messages, tools=self.functions) as turn:
                for call in _flat([batches]):
                    sent = self._sent(call.id)
                    messages.append(_openai_message([sent]))
                    refusal = turn.check(call.name, json.dumps(sent["args"]), call.id)
                    text = refusal.text if refusal else turn.done(self._run(call), call.id)
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
        return turn.id

    def through_check_call(self, memory, turns):
        messages = []
        for batch in (batch for turn in turns for batch in turn):
            calls = _flat([[batch]])
            messages.append(_openai_message([self._sent(call.id) for call in calls]))
            for call in calls:
                args = self._sent(call.id)["args"]
                refusal = mpr.check_call(call.name, args, messages, memory, tools=self.functions)
                value = refusal.text if refusal else self._run(call)
                status = "error" if isinstance(value, Exception) else "success"
                is_blocks = isinstance(value, list) and "type" in value[0]
                content = value if is_blocks else str(value)
                messages.append(ToolMessage(content, tool_call_id=call.id, status=status))

    def _run(self, call):
        self.ran.add(call.id)
        return call.returns

    def disagreements(self, seed):
        """A line for each way in that decides some refund otherwise than the oracle does."""
        rules, turns, rng = plan(seed)
        expected = oracle(rules, turns)
        self.calls = {call.id: call for call in _flat(turns)}
        guard, middleware, chat = self.ways(rules)
        # Messages that are sent again do not hold a sub-agent's results.
        is_saved = rng.random() < 0.5 or any(call.inner for call in _flat(turns[:-1]))
        how = turns, is_saved, rng.random() < 0.2
        plays = {
            "middleware": lambda: self.through_graph(middleware, *how),
            "chat": lambda: self.through_graph(chat, *how),
            "Guard": lambda: self.through_guard(guard, turns),
            "check_call": lambda: self.through_check_call(guard.memory(), turns),
        }
        decided, records = {}, []
        with patch.object(call_facts, "KEPT_CHARS", CAP), patch.object(state, "KEPT_CHARS", CAP):
            for way, play in plays.items():
                self.ran.clear()
                records.append(play())
                decided[way] = {id: id in self.ran for id in expected}
            record = guard.store.get("default", records[seed % 2]) | {"judged_from": 0}
            decided["back-test"] = _tested(record, guard.memory())
        return [
            f"seed {seed}, {way}: {list(got.values())}, and not {list(expected.values())}"
            for way, got in decided.items()
            if got != expected
        ]


def _openai_message(calls):
    made = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": json.dumps(call["args"])},
        }
        for call in calls
    ]
    return ChatCompletionMessage(role="assistant", content=None, tool_calls=made)


def _tested(record, memory):
    return {
        facts.call["args"]["ticket"]: not any(blocks(rule, facts) for rule in memory.rules())
        for facts in call_facts.calls_of(record)
        if facts.name == "refund" and facts.call["status"] != "postponed"
    }
