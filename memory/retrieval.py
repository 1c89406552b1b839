"""Choosing the rules that enter the prompt."""

import re
from collections.abc import Collection

from mpr.memory.snapshot import Snapshot
from mpr.records import Hit, Recall, Seen
from mpr.text import estimate_tokens, quoted

NEAR_MISSES = 3
_NUMBER = re.compile(r"\s+\d+\b")


def state_query(task: str, seen: Seen, last_action: str | None) -> str:
    """A short text for the agent's situation. It is embedded at each step."""
    if last_action is None:
        return _gist(task, 40)
    return f"{_gist(task, 20)} {_gist(last_action, 8)}. {_gist(seen['text'], 14)}"


def recall(
    snapshot: Snapshot, query: str, *, shown: Collection[str], k: int, tokens: int
) -> Recall:
    """Of the `k` nearest rules, those not yet `shown` that fit in `tokens`; and the near misses."""
    injected: list[Hit] = []
    missed: list[Hit] = []
    for rank, (rule, score) in enumerate(snapshot.search(query, k + NEAR_MISSES if k else 0)):
        if rule.id in shown:
            continue
        hit = Hit(id=rule.id, score=round(score, 4))
        cost = estimate_tokens(rule_line(rule.text))
        if rank < k and cost <= tokens:
            injected.append(hit)
            tokens -= cost
        else:
            missed.append(hit)
    return Recall(query=query, injected=injected, missed=missed[:NEAR_MISSES])


def rule_line(text: str) -> str:
    return f"- {quoted(text)}"


def _gist(text: str, words: int) -> str:
    return " ".join(_NUMBER.sub("", text[: words * 12]).split()[:words])
