"""Choosing a run's tasks."""

from collections import Counter
from collections.abc import Sequence
from random import Random

from mpr.environment import Task
from mpr.errors import InputError


def select_tasks(
    tasks: Sequence[Task],
    count: int | None = None,
    *,
    seed: int = 0,
    skip: int = 0,
    containing: str | None = None,
) -> list[Task]:
    """Take `count` tasks after the first `skip`, from a seeded order in which every prefix holds
    the groups in proportion. So `count=60` and `skip=60` split a set in two."""
    if repeated := [id_ for id_, n in Counter(task.id for task in tasks).items() if n > 1]:
        raise InputError(f"Two tasks have the id `{repeated[0]}`. Give each its own.")
    chosen = [task for task in tasks if (containing or "").lower() in task.id.lower()]
    if not chosen:
        example = f"Ids look like `{tasks[0].id}`." if tasks else "The environment has none."
        raise InputError(f"No task's id contains `{containing or ''}`. {example}")
    if skip >= len(chosen):
        raise InputError(f"Skipping {skip} of {len(chosen)} tasks leaves none. Skip fewer.")
    random, groups = Random(seed), dict[str, list[Task]]()
    for task in sorted(chosen, key=lambda task: task.id):
        groups.setdefault(task.group, []).append(task)
    places: dict[str, float] = {}
    for group in groups.values():
        random.shuffle(group)
        places |= {task.id: (index + 0.5) / len(group) for index, task in enumerate(group)}
    return sorted(chosen, key=lambda task: (places[task.id], task.id))[skip:][:count]
