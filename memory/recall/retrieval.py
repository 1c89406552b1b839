"""Choosing the rules that enter the prompt."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache

from mpr.conversations.model import ToolCall
from mpr.conversations.results import result_value
from mpr.memory.recall.embedding import Vector
from mpr.memory.recall.index import ANYTHING
from mpr.memory.rules.game_facts import Trail
from mpr.memory.store.snapshot import Snapshot
from mpr.records import Hit, Recall, Seen, Shown
from mpr.rule import StoredRule
from mpr.rule import shown as as_shown
from mpr.settings import Settings
from mpr.text import estimate_tokens, printable, quoted

NEAR_MISSES = 3
_VIEWS = 3
_MIN_CANDIDATES, _CANDIDATES_A_PLACE = 100, 4
MAX_PARSED = 20_000
_IDS = re.compile(r"(?<!\S)[^\s\d]*+\d\S*")
_THING = re.compile(r"(?<![\w-])([\w-]+) \d+\b")
_MORE_THINGS = re.compile(rf"(?:, (?:and )?an? {ANYTHING})+")

Query = Callable[[Sequence[Vector], list[str], int], Collection[str] | None]
"""Among some ids, so many that are nearest to each vector. None if it cannot tell now."""


def state_query(task: str, seen: Seen, last_action: str | None) -> str:
    """The agent's situation as a few short views, one a line.

    Names of things swamp a short text's vector, and most lessons name none. So two views hide
    them: what just happened, and the task. The third keeps those of the last action. Hiding names
    also makes views repeat, so that most come from the embedder's cache.
    """
    text, action = seen["text"][:2000], (last_action or "")[:200]
    offered = [each[:200] for each in seen.get("actions", [])[:500]]
    kinds = set(_THING.findall(" ".join([*offered, action, text]).lower()))
    goal = _first(task, 40)
    general = re.sub(r"[\w-]+", lambda w: ANYTHING if w[0].lower() in kinds else w[0], goal)
    if last_action is None:
        views = [goal, general]
    else:
        result = _first(_MORE_THINGS.sub("", _THING.sub(ANYTHING, text)), 24)
        unnamed, named = (_first(_THING.sub(name, action), 8) for name in (ANYTHING, r"\1"))
        views = [f"{unnamed}. {result}", general, f"{named}. {result}"]
    return "\n".join(dict.fromkeys(views))


def call_query(request: str, last: ToolCall | None) -> str:
    """The same for a conversation: the request, and the latest call with its result.

    The call is named by its tool and the names of its arguments and fields. Their values say
    little about which lesson applies, and without them the views repeat from turn to turn.
    """
    views = [_first(request, 40)]
    if last is not None:
        result = result_value((last["result"] or "")[:MAX_PARSED])
        record = result[0] if isinstance(result, list) and result else result
        gist = " ".join(record) if isinstance(record, dict) else _IDS.sub("", str(record)[:2000])
        call = _first(" ".join([last["name"], *last["args"]]), 8)
        views.append(f"{call}. {_first(gist, 24)}".replace("_", " "))
    return "\n".join(dict.fromkeys(views))


def cue_at(trail: Trail, step: int) -> tuple[str, ...]:
    """The views of the query as it stood before a step, counted from 1."""
    if not 1 <= step <= len(trail.moments):
        return ()
    now = trail.moments[step - 1].situation
    last = now.tried[-1].text if now.tried else None
    return _views(printable(state_query(now.task, now.seen, last)))


def within_budget(
    snapshot: Snapshot,
    rules: Sequence[StoredRule],
    views: Sequence[str],
    tokens: int,
    nearest: Query,
) -> list[StoredRule]:
    """All the rules if they fit in `tokens`, else those that best fit the views. They keep their
    order either way, so that a prompt changes as little as it can.

    Chroma finds the candidates by meaning, and shared words then help to rank them. When it cannot
    be asked, every rule is a candidate.
    """
    costs = {rule.id: estimate_tokens(rule_line(rule.text)) for rule in rules}
    if (total := sum(costs.values())) <= tokens:
        return list(rules)
    if tokens < min(costs.values(), default=1):
        return []
    ranked = list(costs)
    if views := [view for view in views if view.strip()]:
        count = max(_MIN_CANDIDATES, _CANDIDATES_A_PLACE * len(rules) * tokens // total)
        among = nearest([snapshot.query_vector(view) for view in views], ranked, count) or costs
        ranked = [rule.id for rule, _ in snapshot.relevant(views, len(among), among)]
    chosen = set()
    for id in ranked:
        if costs[id] <= tokens:
            chosen.add(id)
            tokens -= costs[id]
    return [rule for rule in rules if rule.id in chosen]


def recall(
    snapshot: Snapshot, query: str, *, shown: Collection[str], k: int, tokens: int
) -> Recall:
    """Of the `k` best rules, those not yet `shown` that fit in `tokens`; and the near misses."""
    injected: list[Hit] = []
    missed: list[Hit] = []
    found = snapshot.relevant(_views(query), k + NEAR_MISSES if k else 0)
    for rank, (rule, score) in enumerate(found):
        if rule.id in shown:
            continue
        hit: Hit = {"id": rule.id, "score": round(score, 4)}
        if rank < k and (cost := estimate_tokens(rule_line(rule.text))) <= tokens:
            injected.append(hit)
            tokens -= cost
        else:
            missed.append(hit)
    return Recall(query=query, injected=injected, missed=missed[:NEAR_MISSES])


def recall_more(
    snapshot: Snapshot,
    query: str,
    earlier: Sequence[Recall],
    rules: Mapping[str, Shown],
    settings: Settings,
) -> tuple[Recall, dict[str, Shown]]:
    """The next recall of an episode, under one cap for all of them, and `rules` with those that
    it mentions. A rule keeps the words that it had when the episode first met it."""
    spent = sum(map(estimate_tokens, rule_lines(earlier, rules)))
    found = recall(
        snapshot,
        query,
        shown={hit["id"] for each in earlier for hit in each["injected"]},
        k=settings.recall_rules,
        tokens=settings.recall_tokens - spent,
    )
    ids = [hit["id"] for hit in found["injected"] + found["missed"]]
    return found, {id_: rules.get(id_) or as_shown(snapshot.rules[id_]) for id_ in ids} | {**rules}


def rule_lines(recalls: Iterable[Recall | None], rules: Mapping[str, Shown]) -> list[str]:
    """What these recalls put into a prompt."""
    ids = [hit["id"] for each in recalls if each for hit in each["injected"]]
    return [rule_line(rules[id_]["text"]) for id_ in ids if id_ in rules]


@lru_cache(maxsize=1024)
def rule_line(text: str) -> str:
    return f"- {quoted(text)}"


def _views(query: str) -> tuple[str, ...]:
    return tuple(view for view in query.split("\n", _VIEWS - 1) if view.strip())


def _first(text: str, words: int) -> str:
    return " ".join(text[: words * 12].split()[:words])
