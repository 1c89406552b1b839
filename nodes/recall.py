"""The `recall` node: retrieve rules for the task at the start, and for the state at each step."""

from mpr.memory.recall import retrieval
from mpr.nodes.context import Context
from mpr.nodes.state import AgentState, Update


def recall(state: AgentState, context: Context) -> Update:
    position = context.position(state)
    settings, rules = position.settings, position.snapshot.rules
    # A model-free actor has no prompt to put rules in.
    if not settings.guidance or isinstance(context.actor, str) or not rules:
        return {}
    past = [step["recall"] for step in state["steps"] if step["recall"]]
    last = position.history[-1] if position.history else None
    query = retrieval.state_query(position.situation.task, position.situation.seen, last)
    found, known = retrieval.recall_more(position.snapshot, query, past, state["rules"], settings)
    recalled = [rules[hit["id"]].text for hit in found["injected"]]
    return {"recall": found, "rules": known, "recalled": state["recalled"] + recalled}
