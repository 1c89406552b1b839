"""Winning plans as examples: what is kept of a win, and which plans a task recalls."""

from collections import Counter
from collections.abc import Iterable
from math import log, sqrt

from mpr.memory.rules.facts import Trail
from mpr.memory.rules.words import words_of
from mpr.rule import Plan


def plan_of(win: Trail, environment: str) -> Plan:
    moments = win.moments
    kinds = (kind for m in moments for kind in m.situation.about(m.action)["kinds"].values())
    goal = moments[0].situation.task
    return Plan(
        environment=environment,
        task=win.task,
        episode=win.episode,
        goal=goal,
        actions=tuple(moment.action for moment in moments),
        things=tuple(sorted(set(words_of(" ".join(kinds))) & set(words_of(goal)))),
    )


def nearest(plans: Iterable[Plan], environment: str, task: str, goal: str, k: int) -> list[Plan]:
    """The plans whose goals are most like this one. A task's own plan would be its answer.

    What is to be done matters more than what it is done to, so the names of things only break ties.
    """
    others = [plan for plan in plans if plan.environment == environment and plan.task != task]
    things = {thing for plan in others for thing in plan.things}
    frames = [set(words_of(plan.goal)) - things for plan in others]
    counts = Counter(word for frame in frames for word in frame)
    weight = {word: log(1 + len(others) / count) ** 2 for word, count in counts.items()}
    words, ranked = set(words_of(goal)), []
    for plan, frame in zip(others, frames, strict=True):
        shared = sum(weight[word] for word in sorted(frame & words))
        fit = shared / sqrt(sum(weight[word] for word in sorted(frame)) or 1)
        named = len(words.intersection(plan.things))
        if fit or named:
            ranked.append(((-round(fit, 6), -named, len(plan.actions), plan.task), plan))
    return [plan for _, plan in sorted(ranked, key=lambda pair: pair[0])[:k]]
