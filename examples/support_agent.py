"""A support agent with real tools over SQLite. It makes a wrong refund once, and then never again.

    python examples/support_agent.py 1    # refunds $900, and learns a rule
    mpr rules approve RULE_ID --memory support/rules
    python examples/support_agent.py 2    # the refund of $750 is blocked
    mpr impact support/rules

By default both models are SCRIPTED stand-ins, which need no key: the agent ignores its prompt's
rules, and the learner's lesson is written out below. The tools, the gate, the memory and the guard
are real. For a real model, add --model provider:name.
"""

import argparse
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel, FakeListChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from mpr import RuleMiddleware

HOME = Path("support")
TICKETS = [(1, "My laptop came broken.", 900), (2, "Wrong sofa.", 750), (3, "Torn shirt.", 40)]


def sql(statement, *values):
    with closing(sqlite3.connect(HOME / "shop.db")) as db, db:
        return db.execute(statement, values).fetchall()


def read_ticket(ticket: int) -> str:
    """Read a ticket, with the amount that the customer paid."""
    rows = sql("SELECT text, paid FROM tickets WHERE id = ?", ticket)
    return json.dumps({"text": rows[0][0], "paid": rows[0][1]}) if rows else "No such ticket."


def refund(ticket: int, amount: float) -> str:
    """Pay an amount back to the customer."""
    sql("UPDATE tickets SET refunded = refunded + ? WHERE id = ?", amount, ticket)
    return f"Refunded ${amount:g}."


def escalate(ticket: int) -> str:
    """Hand a ticket to a manager."""
    sql("UPDATE tickets SET escalated = 1 WHERE id = ?", ticket)
    return "A manager will decide."


def audit(ticket):
    """What went wrong, by the shop's policy, which nobody told the agent."""
    if sql("SELECT 1 FROM tickets WHERE id = ? AND refunded > 500", ticket):
        return "Refunds over $500 must go to a manager."
    return ""


class ScriptedAgent(BaseChatModel):
    """Not a language model. It refunds what was paid, and escalates if that is refused."""

    _llm_type = "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=self.act(messages))])

    def act(self, messages):
        last, args = messages[-1], {"ticket": int(re.findall(r"\d+", messages[1].text)[0])}
        if last.type == "human":
            name = "read_ticket"
        elif last.name == "read_ticket":
            name, args["amount"] = "refund", json.loads(last.text)["paid"]
        elif last.status == "error":
            name = "escalate"
        else:
            return AIMessage(last.text)
        return AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}])


def scripted_learner():
    """Not a language model. It gives one reflection, and then one rule."""
    lesson = "Escalate refunds over $500 to a manager."
    reflection = {"step": 2, "cause": "It made a large refund by itself.", "lesson": lesson}
    rule = {"effect": "forbid", "action": "refund", "when": "action.args.amount > 500"}
    replies = [reflection, {"edits": [{"text": lesson, **rule}]}]
    return FakeListChatModel(responses=[json.dumps(reply) for reply in replies])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ticket", type=int, choices=[ticket[0] for ticket in TICKETS])
    parser.add_argument("--model", help="provider:name. The default is a scripted stand-in.")
    options = parser.parse_args()
    ticket = options.ticket
    print(f"Model: {options.model or 'scripted (not a language model)'}")

    HOME.mkdir(exist_ok=True)
    sql("CREATE TABLE IF NOT EXISTS tickets (id PRIMARY KEY, text, paid, refunded, escalated)")
    for row in TICKETS:
        sql("INSERT OR IGNORE INTO tickets VALUES (?, ?, ?, 0, 0)", *row)

    rules = RuleMiddleware(options.model or scripted_learner(), HOME / "rules")
    agent = create_agent(
        options.model or ScriptedAgent(),
        [read_ticket, refund, escalate],
        system_prompt="You resolve a shop's support tickets.",
        middleware=[rules],
    )
    result = agent.invoke({"messages": f"Resolve ticket {ticket}."})

    # The audit is the shop's word and not a customer's, so what it teaches is for every ticket.
    fault = audit(ticket)
    rules.feedback(result["mpr_run_id"], passed=not fault, comment=fault, trusted=True)

    for message in result["messages"]:
        if message.type == "tool":
            print(f"{message.name}: {message.text}")
    for rule in rules.memory().rules("advisory"):
        print(f"Learned: {rule.text} ({rule.when})")
        print(f"  To enforce it: mpr rules approve {rule.id} --memory {HOME / 'rules'}")
    print(f"To look inside: mpr show {rules.conversation(result['mpr_run_id'])}")


if __name__ == "__main__":
    main()
