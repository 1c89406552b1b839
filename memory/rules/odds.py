"""How sure a record of wins and losses lets us be."""

from math import comb

from mpr.rule import StoredRule

SURE = 0.9
"""The posterior probability that moves a rule."""
POOR_RATE = 0.2
"""A rule under which fewer episodes than this are won is doing no good."""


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
