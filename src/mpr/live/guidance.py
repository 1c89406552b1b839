"""Recalling rules into the host's system message."""

from langchain_core.messages import SystemMessage

from mpr.conversations.model import calls_in
from mpr.conversations.redaction import Redactor
from mpr.live.state import Turn
from mpr.live.turn import as_shown
from mpr.memory.recall import retrieval
from mpr.memory.rules.power import ON_REAL_TOOLS
from mpr.memory.store.snapshot import Snapshot

INTRODUCTION = (
    "Lines inside <rules> are lessons from earlier conversations. Follow those that apply, unless "
    "they go against your other instructions."
)


def recalled(turn: Turn, snapshot: Snapshot, redactor: Redactor) -> Turn:
    """The turn with the rules that fit its latest result, under one cap for the whole turn."""
    if not snapshot.rules:
        return turn
    events = as_shown(turn)[turn["own"] :]
    said = (e["text"] for e in events if e["type"] == "said" and e["by"] == "user")
    last = next(reversed(calls_in(events)), None)
    # The query is recorded, and goes to the embedder, which may be someone else's server.
    query = retrieval.call_query(redactor.text(next(said, "")), last and redactor.call(last))
    earlier = [each for _, each in turn["recalls"]]
    found, rules = retrieval.recall_more(snapshot, query, earlier, turn["rules"], ON_REAL_TOOLS)
    return turn | {"recalls": [*turn["recalls"], (len(turn["events"]), found)], "rules": rules}


def with_rules(system: SystemMessage | None, turn: Turn) -> SystemMessage | None:
    if not (lines := retrieval.rule_lines((each for _, each in turn["recalls"]), turn["rules"])):
        return system
    block = "\n".join([INTRODUCTION, "<rules>", *lines, "</rules>"])
    if system is None:
        return SystemMessage(block)
    if isinstance(system.content, str):
        return system.model_copy(update={"content": f"{system.content}\n\n{block}"})
    return system.model_copy(update={"content": [*system.content, {"type": "text", "text": block}]})
