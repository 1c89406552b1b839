"""What a rule would have done in past episodes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import log

from mpr.conversations.episodes import conversation_of
from mpr.conversations.model import Conversation
from mpr.memory.rules.cel import condition
from mpr.memory.rules.conditions import Candidate, blocks, matching, outcome
from mpr.memory.rules.facts import Moment, Trail
from mpr.memory.rules.guard import Guard
from mpr.memory.rules.power import Policy, in_order
from mpr.memory.rules.scene import Scene, scenes_of
from mpr.records import Episode
from mpr.rule import Rule, StoredRule

# With fewer tasks than this, two different rules often agree by chance.
TASKS_TO_CALL_ALIKE = 10


@dataclass(frozen=True)
class CallTrail:
    """A conversation's judged calls, ready for rules to be tested against."""

    episode: str
    task: str
    scenes: Sequence[Scene]
    passed: bool | None = None

    @classmethod
    def of(cls, conversation: Conversation) -> "CallTrail":
        scenes = scenes_of(conversation, conversation.get("judged_from", 0))
        ran = [scene for scene in scenes if scene.call["status"] != "postponed"]
        id = conversation["id"]
        return cls(id, conversation.get("task", id), ran, conversation.get("passed"))


Precedent = Trail | CallTrail


def precedent_of(episode: Episode) -> Precedent:
    conversation = conversation_of(episode)
    return Trail.of(episode) if conversation is None else CallTrail.of(conversation)


def matches_at(rule: Rule, moment: Moment) -> list[str]:
    """The actions that the rule matches: among those on offer, or else the one that was taken."""
    if moment.situation.offered is not None:
        return matching(rule, moment.situation)
    candidate = moment.situation.candidate(moment.action)
    return [moment.action] if blocks(rule, candidate) or outcome(rule, candidate) is True else []


def fires_in(rule: Rule, trails: Iterable[Precedent]) -> bool:
    return any(True for _ in behaviour(rule, trails))


def blocked_win(rule: Rule, wins: Iterable[Precedent]) -> tuple[str, str] | None:
    """For a `forbid` that blocks a step of a known win: that episode, and the reason in words."""
    for win in wins if rule.effect == "forbid" else ():
        for label, candidate in _effective(win):
            if blocks(rule, candidate):
                reason = f"Back-test: it blocks `{label}`, which the win {win.episode} needed."
                return win.episode, reason
    return None


def _effective(trail: Precedent) -> Iterator[tuple[str, Candidate]]:
    # Reasons outlive conversations, so a call is named without its arguments.
    if isinstance(trail, CallTrail):
        return ((scene.name, scene) for scene in trail.scenes if scene.call["status"] == "ok")
    moments = (moment for moment in trail.moments if not moment.result.get("no_effect"))
    return ((moment.action, moment.situation.candidate(moment.action)) for moment in moments)


def disagreement(rules: Iterable[StoredRule], wins: Iterable[Trail]) -> dict[str, float]:
    """For each `prefer`: how much likelier, in nats, the wins' steps are without it, to an actor
    that picks at random under the rules."""
    ordered, gains = in_order(rules), defaultdict[str, float](float)
    for moment in (moment for trail in wins for moment in trail.moments):
        guard = Guard(Policy(enforced=ordered), moment.situation)
        # Only the one that decided a step can change it.
        if rule := guard.preferred:
            others = Policy(enforced=[other for other in ordered if other is not rule])
            without = _likelihood(Guard(others, moment.situation), moment.action)
            gains[rule.id] += without - _likelihood(guard, moment.action)
    return gains


def _likelihood(guard: Guard, action: str) -> float:
    allowed, parse = guard.allowed or [action], guard.situation.syntax.parse
    # A plan hides the search that found it, so the same action elsewhere is partly right.
    similar = sum(parse(other).name == parse(action).name for other in allowed)
    return log(((action in allowed) + 0.1 * similar) / len(allowed) + 0.002)


def behaviour(rule: Rule, trails: Iterable[Precedent]) -> Iterator[tuple[str, str, int, list[str]]]:
    for trail in trails:
        if isinstance(trail, CallTrail):
            found = ([scene.name] if blocks(rule, scene) else [] for scene in trail.scenes)
        else:
            found = (matches_at(rule, moment) for moment in trail.moments)
        for index, matches in enumerate(found):
            if matches:
                yield trail.task, trail.episode, index, matches


def alike(a: Rule, b: Rule, trails: Sequence[Precedent]) -> bool:
    """Whether two executable rules do the same wherever they have been seen."""
    if (a.effect, a.action) != (b.effect, b.action):
        return False
    if a.effect == "prefer" and a.priority != b.priority:
        return False
    if a.when == b.when:
        return True
    seen = list(behaviour(a, trails))
    if not seen or seen != list(behaviour(b, trails)):
        return False
    return _terms(a) == _terms(b) or len({task for task, *_ in seen}) >= TASKS_TO_CALL_ALIKE


def _terms(rule: Rule) -> object:
    return rule.when and (condition(rule.when).paths, condition(rule.when).constants)
