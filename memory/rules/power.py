"""Which rules have which power, and how sure a record of wins and losses lets us be."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import comb

from mpr.rule import StoredRule
from mpr.settings import Settings

ON_REAL_TOOLS = Settings(attempts=1, review=True, enforce="forbid")
"""A real call cannot be undone or tried out, so nothing blocks one unless a person said so."""
SURE = 0.9
"""The posterior probability that moves a rule."""
POOR_RATE = 0.2
"""A rule under which fewer episodes than this are won is doing no good."""
_ASKING = ("ask", "enforced", True)


def in_order(rules: Iterable[StoredRule]) -> list[StoredRule]:
    """The order in which rules act: `forbid` before `prefer`, each by falling priority."""
    return sorted(rules, key=lambda rule: (rule.effect != "forbid", -rule.priority, rule.id))


@dataclass(frozen=True)
class Policy:
    """The executable rules of one episode, by the power that they have in it."""

    constraints: Sequence[StoredRule] = ()
    enforced: Sequence[StoredRule] = ()
    """Sorted by `in_order`."""
    shadow: Sequence[StoredRule] = ()
    asks: Sequence[StoredRule] = ()
    """They hold a call until a person has decided. Only a person grants that."""


def policy_for(
    rules: Iterable[StoredRule], settings: Settings, actor: str, retry: bool = False
) -> Policy:
    """Sort executable rules by the power that they have under these settings."""
    active = [rule for rule in rules if rule.active]
    if not settings.guard:
        return Policy(shadow=in_order(active))
    constraints = in_order(rule for rule in active if rule.constraint)
    asks = in_order(r for r in active if (r.effect, r.status, r.approved) == _ASKING)
    if settings.only is not None:
        only = in_order(rule for rule in settings.only if rule.effect != "ask")
        return Policy(constraints, only, asks=asks)
    # A retry happens anyway, and only where replay is safe, so it tries new rules for free.
    on_trial = retry and settings.learn == "rules" and settings.gate

    def enforced(rule: StoredRule) -> bool:
        if settings.enforce not in ("all", rule.effect) or rule.effect == "ask":
            return False
        if rule.approved:
            return rule.status == "enforced"
        if settings.review:
            return False
        if rule.status != "enforced":
            return on_trial and rule.actor == actor and not benched(rule)
        # What keeps a weak actor on track can hobble a strong one.
        return rule.effect == "forbid" or rule.actor in ("", actor) or settings.trust_rules

    learned = in_order(rule for rule in active if not rule.constraint and rule not in asks)
    return Policy(
        constraints,
        [rule for rule in learned if enforced(rule)],
        [rule for rule in learned if not enforced(rule)],
        asks,
    )


def chance_above(rate: float, wins: int, losses: int) -> float:
    """P(true win rate > rate) under a uniform prior: the Beta tail, by its binomial identity."""
    # Scaling a long record down keeps the powers in range, and only makes the answer less sure.
    scale = max(1.0, (wins + losses) / 500)
    wins, n = round(wins / scale), round((wins + losses) / scale) + 1
    return sum(comb(n, k) * rate**k * (1 - rate) ** (n - k) for k in range(wins + 1))


def benched(rule: StoredRule) -> bool:
    """Whether retries have lost so often under a rule that they now go without it. It may only have
    kept bad company, so it stays advisory. Mined rules are varied by exploration instead."""
    return not rule.from_miner and is_poor(rule.wins, rule.losses)


def is_poor(wins: int, losses: int) -> bool:
    return 1 - chance_above(POOR_RATE, wins, losses) >= SURE
