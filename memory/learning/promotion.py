"""How far the evidence has brought a rule, and what it still needs in order to be enforced."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from mpr.memory.rules.odds import SURE, benched, chance_above
from mpr.rule import Evidence, StoredRule

TASKS_TO_PROMOTE = 3
_REAL_TOOLS = ("middleware", "logs")
"""What live turns and imported logs record as their environment."""


@dataclass(frozen=True)
class Tally:
    """The tasks in which a rule had its way with one actor, each with an episode that shows it.
    A task counts once, or retries of one hard task would outvote all the others."""

    won: Mapping[str, str]
    lost: Mapping[str, str]
    overruled: bool
    """The actor read this `prefer`, chose otherwise and won, so obedience does not count. Else a
    rule that suits only some tasks would be judged on those alone. The back-test sees to that for
    a `forbid`."""

    @classmethod
    def of(cls, rule: StoredRule, evidence: Iterable[Evidence], actor: str) -> "Tally":
        own = [each for each in evidence if each.actor == actor]
        overruled = rule.effect == "prefer" and any(e.won and e.recalled and e.shadow for e in own)
        counted = [e for e in own if e.fired or (e.obeyed and e.followed and not overruled)]
        won = {each.task: each.episode for each in counted if each.won}
        lost = {each.task: each.episode for each in counted if each.task not in won}
        return cls(won, lost, overruled)

    @property
    def confirmed(self) -> bool:
        return _enough(len(self.won), len(self.lost))

    @property
    def wins_missing(self) -> int:
        return next(more for more in count() if _enough(len(self.won) + more, len(self.lost)))


def _enough(won: int, lost: int) -> bool:
    return won >= TASKS_TO_PROMOTE and chance_above(0.5, won, lost) >= SURE


def needs(rule: StoredRule, evidence: Sequence[Evidence]) -> list[str]:
    """What stands between the rule and its full power, in sentences."""
    approve = f"`mpr rules approve {rule.id}`"
    real = rule.record is not None or rule.environment in _REAL_TOOLS
    if rule.status == "retired":
        return [f"A person's approval, to be used again: {approve}."]
    if rule.status == "candidate":
        return [f"An episode in which it applies, to enter the prompt. {approve} skips the wait."]
    if not rule.executable:
        edit = f"`mpr rules edit {rule.id} --effect forbid --action NAME --when CONDITION`"
        return ["Nothing, as advice. Only a rule with an effect can be enforced:", f"{edit}."]
    if rule.status == "enforced":
        return _once_enforced(rule, approve)
    if real:
        return [f"A person's approval, since no record makes a rule block real tools: {approve}."]
    if rule.earned or rule.approved:
        why = "It has passed its trial" if rule.earned else "The gate leaves it alone"
        return [f"A person's approval. {why}: {approve}."]
    actors = sorted({each.actor for each in evidence}) or [rule.actor]
    lines = [_progress(Tally.of(rule, evidence, actor), actor) for actor in actors]
    if benched(rule):
        lines.append("So many episodes were lost under it that retries go without it.")
    return [*lines, f"Where tasks cannot be replayed, or to skip the wait: {approve}."]


def _once_enforced(rule: StoredRule, approve: str) -> list[str]:
    if rule.approved:
        return ["Nothing. It is enforced, and a person approved it."]
    where = "Nothing, in an environment."
    if rule.effect == "prefer" and rule.actor:
        where = f"Nothing, for {rule.actor}. Other actors need --trust-rules, or its approval."
    if rule.effect == "prefer":
        return [where]
    return [where, f"On real tools and under --review, it blocks only after {approve}."]


def _progress(tally: Tally, actor: str) -> str:
    if tally.confirmed:
        return f"One more training episode in which {actor} meets it. Its record is good enough."
    more, how = tally.wins_missing, "fires" if tally.overruled else "fires or is obeyed"
    line = (
        f"Training wins{f' by {actor}' * bool(actor)} in {more} more task{'s' * (more > 1)} in "
        f"which it {how}. So far: {len(tally.won)} won, {len(tally.lost)} lost."
    )
    return line + " Obedience does not count, as it won by choosing otherwise." * tally.overruled
