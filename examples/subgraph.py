"""The agent as one node of your own graph, which keeps its own state and context.

    python examples/subgraph.py

The actor is `lexical`, which needs no model and no key. Name yours in its place, such as
"openai:gpt-4.1-mini", and the agent also writes rules after each loss.
"""

from dataclasses import dataclass

from custom_environment import Depot
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from typing_extensions import TypedDict

import mpr


class Ticket(TypedDict, total=False):
    message: str
    reply: str
    task: str  # The agent reads this...
    won: bool  # ...and writes whichever keys of its output you declare.
    actions: list[str]


@dataclass
class Shop:
    name: str


def read_order(ticket: Ticket) -> Ticket:
    return {"task": ticket["message"].rstrip(".").split()[-1]}


def write_reply(ticket: Ticket, runtime: Runtime[Shop]) -> Ticket:
    news = "is on its way" if ticket["won"] else "is delayed"
    return {"reply": f"{runtime.context.name}: your {ticket['task']} {news}."}


def main() -> None:
    memory = mpr.RuleMemory()
    memory.add(
        mpr.Rule(
            text="Ship only what was ordered, and only once it is wrapped.",
            effect="forbid",
            action="ship",
            when="!('item' in action.named && 'wrap' in action.handled)",
        )
    )
    host = StateGraph(Ticket, Shop)
    agent = mpr.build_agent(Depot(), "lexical", memory)
    host.add_sequence([read_order, ("agent", agent), write_reply])
    host.add_edge(START, "read_order")

    ticket = host.compile().invoke({"message": "Please send a lamp."}, context=Shop("Corner Shop"))
    print("Actions:", "; ".join(ticket["actions"]))
    print(ticket["reply"])


if __name__ == "__main__":
    main()
