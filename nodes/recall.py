"""The `recall` node: retrieve rules for the task at the start, and for the state at each step."""

from mpr.memory.recall import retrieval
from mpr.nodes.kit import Kit
from mpr.nodes.stage import shown
from mpr.nodes.state import AgentState, Update
from mpr.text import estimate_tokens


def recall(state: AgentState, kit: Kit) -> Update:
    stage = kit.stage(state)
    settings, rules = stage.settings, stage.snapshot.rules
    # A model-free actor has no prompt to put rules in.
    if not settings.guidance or isinstance(kit.actor, str) or not rules:
        return {}
    past = [step["recall"] for step in state["steps"] if step["recall"]]
    spent = sum(estimate_tokens(retrieval.rule_line(text)) for text in state["recalled"])
    last = stage.history[-1] if stage.history else None
    found = retrieval.recall(
        stage.snapshot,
        retrieval.state_query(stage.situation.task, stage.situation.seen, last),
        shown={hit["id"] for each in past for hit in each["injected"]},
        k=settings.recall_rules,
        tokens=settings.recall_tokens - spent,
    )
    mentioned = {hit["id"]: shown(rules[hit["id"]]) for hit in found["injected"] + found["missed"]}
    return {
        "recall": found,
        "rules": mentioned | state["rules"],
        "recalled": state["recalled"] + [rules[hit["id"]].text for hit in found["injected"]],
    }
