"""The model-free actors. They know no domain: they only choose among the actions on offer."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from random import Random

Chooser = Callable[[Sequence[str], Collection[str], Mapping[str, int], Random], str]

WORD_WEIGHT = 4.0
REPEAT_WEIGHT = 0.25


def lexical(
    actions: Sequence[str], words: Collection[str], repeats: Mapping[str, int], random: Random
) -> str:
    """Sample by the words that an action shares with the task, and by its novelty."""
    # Short words are mostly articles and prepositions, which say nothing about the task.
    wanted = {word for word in words if len(word) > 2}
    weights = [
        WORD_WEIGHT ** len(wanted.intersection(re.findall(r"\w+", action.lower())))
        * REPEAT_WEIGHT ** min(repeats.get(action, 0), 20)
        for action in actions
    ]
    return random.choices(actions, weights)[0]


def uniform(
    actions: Sequence[str], words: Collection[str], repeats: Mapping[str, int], random: Random
) -> str:
    return random.choice(actions)


CHOOSERS: dict[str, Chooser] = {"lexical": lexical, "random": uniform}
