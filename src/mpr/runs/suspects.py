"""The rules that may have lost an episode, and the steps at which each made a difference.

Nothing is played here. The guard is asked again, on the recorded observations, without each rule.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from mpr.memory.rules.facts import Situation
from mpr.memory.rules.guard import Guard
from mpr.memory.rules.power import Policy, policy_for
from mpr.records import Episode
from mpr.rule import StoredRule
from mpr.runs.folder import Run
from mpr.settings import Settings

# How directly a rule stood in the way. Under a cap, the most direct are tried first.
RECALLED, NARROWED, REDIRECTED = range(3)


@dataclass
class Suspect:
    rule: StoredRule
    weight: int = RECALLED
    steps: dict[frozenset[str], int] = field(default_factory=dict)
    """For each set of actions that it kept from the actor, the first step at which it did."""

    @property
    def first(self) -> int:
        return min(self.steps.values())


def suspects_in(run: Run, episode: Episode) -> list[Suspect]:
    settings = Settings.from_json(episode["settings"])
    rules = run.rules(before=episode["id"])
    executable = [rule for rule in rules.values() if rule.executable]
    policy = policy_for(executable, settings, episode["actor"], episode["attempt"] > 1)
    in_play = {id_: rule for id_, rule in rules.items() if rule.active}
    in_play |= {rule.id: rule for rule in settings.only or ()}
    found: dict[str, Suspect] = {}
    for id_, step, kept, weight in _differences(episode, policy):
        if id_ in in_play:
            suspect = found.setdefault(id_, Suspect(in_play[id_]))
            suspect.steps.setdefault(frozenset(kept), step)
            suspect.weight = max(suspect.weight, weight)
    return sorted(found.values(), key=lambda each: (-each.weight, each.first))


def _differences(episode: Episode, policy: Policy) -> Iterator[tuple[str, int, set[str], int]]:
    situation = Situation.at_start(episode["start"])
    for number, step in enumerate([*episode["steps"], None], 1):
        for each in step["tries"] if step else episode["unfinished"]:
            if each["rejection"] and (rule := each["rejection"]["rule"]):
                yield rule, number, {each["action"] or ""}, REDIRECTED
        if step or episode["stop"] == "no action":
            guard = Guard(policy, situation)
            for rule in guard.fired:
                freed = set(Guard(_without(policy, rule), situation).allowed or ())
                if kept := freed - set(guard.allowed or ()):
                    named = any(situation.about(action)["named"] for action in kept)
                    turned = step is None or step["action"] not in freed
                    yield rule, number, kept, REDIRECTED if named or turned else NARROWED
        if step:
            for hit in step["recall"]["injected"] if step["recall"] else ():
                yield hit["id"], number, set(), RECALLED
            situation = situation.after(step["action"], step["result"])


def _without(policy: Policy, id_: str) -> Policy:
    return replace(
        policy,
        constraints=[rule for rule in policy.constraints if rule.id != id_],
        enforced=[rule for rule in policy.enforced if rule.id != id_],
    )
