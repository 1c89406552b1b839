"""The `recall` node: retrieve rules for the task at the start, and for the state at each step."""

from mpr.memory.recall import retrieval
from mpr.nodes.kit import Kit
from mpr.nodes.state import AgentState, Update


def recall(state: AgentState, kit: Kit) -> Update:
    stage = kit.stage(state)
    settings, rules = stage.settings, stage.snapshot.rules
    # A model-free actor has no prompt to put rules in.
    if not settings.guidance or isinstance(kit.actor, str) or not rules:
        return {}
    past = [step["recall"] for step in state["steps"] if step["recall"]]
    last = stage.history[-1] if stage.history else None
    query = retrieval.state_query(stage.situation.task, stage.situation.seen, last)
    found, known = retrieval.recall_more(stage.snapshot, query, past, state["rules"], settings)
    recalled = [rules[hit["id"]].text for hit in found["injected"]]
    return {"recall": found, "rules": known, "recalled": state["recalled"] + recalled}
