"""Recalling rules into the host's system message."""

from collections.abc import Sequence

from langchain_core.messages import SystemMessage

from mpr.conversations.redaction import Redactor
from mpr.live.turn import Exchange, Turn
from mpr.memory.recall import retrieval
from mpr.memory.rules.facts import goal_of
from mpr.memory.store.snapshot import Snapshot
from mpr.records import Seen
from mpr.settings import Settings

INTRODUCTION = (
    "Lines inside <rules> are lessons from earlier conversations. Follow those that apply, unless "
    "they go against your other instructions."
)


def recalled(turn: Turn, own: Sequence[Exchange], snapshot: Snapshot, redactor: Redactor) -> Turn:
    """The turn with the rules that fit its latest result, under one cap for the whole turn."""
    if not snapshot.rules:
        return turn
    settings, last = Settings(), own[-1] if own else None
    # The query is recorded, and goes to the embedder, which may be someone else's server.
    query = retrieval.state_query(
        redactor.text(goal_of(turn["start"])),
        Seen(text=redactor.text(last["result"]["text"]) if last else ""),
        redactor.action(last["action"]) if last else None,
    )
    earlier = [each for _, each in turn["recalls"]]
    found, rules = retrieval.recall_more(snapshot, query, earlier, turn["rules"], settings)
    return {**turn, "recalls": [*turn["recalls"], (len(own), found)], "rules": rules}


def with_rules(system: SystemMessage | None, turn: Turn) -> SystemMessage | None:
    if not (lines := retrieval.rule_lines((each for _, each in turn["recalls"]), turn["rules"])):
        return system
    block = "\n".join([INTRODUCTION, "<rules>", *lines, "</rules>"])
    if system is None:
        return SystemMessage(block)
    if isinstance(system.content, str):
        return system.model_copy(update={"content": f"{system.content}\n\n{block}"})
    return system.model_copy(update={"content": [*system.content, {"type": "text", "text": block}]})
