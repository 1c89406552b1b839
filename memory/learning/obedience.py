"""Whether an actor did as a rule in its prompt says, at a step where the rule had a say."""

from collections.abc import Collection

from mpr.memory.rules.conditions import matching, outcome
from mpr.memory.rules.facts import Moment, Trail
from mpr.records import Episode, Step
from mpr.rule import Rule


def obeyed_in(episode: Episode) -> set[str]:
    """The ids of the executable rules that the actor had read, and then obeyed at least once."""
    steps, read, obeyed = episode["steps"], dict[str, Rule](), set[str]()
    if not any(step["recall"] for step in steps):
        return obeyed
    taken = {step["action"] for step in steps}
    for step, moment in zip(steps, Trail.of(episode).moments, strict=True):
        for hit in step["recall"]["injected"] if step["recall"] else ():
            shown = episode["rules"].get(hit["id"])
            if shown and shown["effect"] in ("forbid", "prefer"):
                fields = {name: value for name, value in shown.items() if name in Rule.model_fields}
                read[hit["id"]] = Rule.model_validate(fields)
        if step["by"] == "actor":
            open_ = read.keys() - obeyed
            obeyed |= {id_ for id_ in open_ if _obeys(read[id_], step, moment, taken)}
    return obeyed


def _obeys(rule: Rule, step: Step, moment: Moment, taken: Collection[str]) -> bool:
    situation = moment.situation
    if situation.offered is not None:
        choices = set(step["allowed"] or situation.offered)
        matched = choices.intersection(matching(rule, situation))
        left = matched if rule.effect == "prefer" else choices - matched
        return moment.action in left and left != choices
    if rule.effect != "forbid":
        return False
    # With no list, the only choices known to matter are those that the actor made at other steps.
    ruled_out = {each for each in taken if outcome(rule, situation.candidate(each)) is True}
    return bool(ruled_out) and moment.action not in ruled_out
