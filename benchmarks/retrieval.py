"""Is the lesson that applies to a state among the five recalled, with 200 others in the memory?

    python benchmarks/retrieval.py --data DIR [--set tune]

States come from seeded play on `valid_train`, by a scripted wanderer that leans towards the
task's words. No two sets share a wording of a lesson or a seed. Do not tune on `test`.
"""

import argparse
import random
import zlib
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from ruamel.yaml import YAML

from mpr.environments.alfworld.world import AlfWorld
from mpr.memory.recall.retrieval import recall, state_query
from mpr.memory.rules.cel import condition
from mpr.memory.rules.game_facts import Situation
from mpr.memory.store.memory import RuleMemory
from mpr.rule import StoredRule
from mpr.text import words_of

DATA = YAML(typ="safe").load(Path(__file__).with_name("retrieval_lessons.yaml"))
GAMES, STEPS, STATES_PER_LESSON, K = 40, 60, 5, 5
SETS = {"tune": (0, 0), "tune2": (1, 0), "test": (1, 1)}
"""Name -> which half of the games, and the seed."""


def wander(world, task, rng):
    """Each state of one game after its first action, with the action that led to it."""
    session = world.open(task)
    now = Situation.at_start(session.reset().model_dump(exclude_defaults=True))
    goal = set(words_of(now.task))
    for _ in range(STEPS):
        action = max(now.offered, key=lambda action: appeal(now, action, goal, rng))
        if rng.random() < 0.03:
            action = "open the window"
        now = now.after(action, session.step(action).model_dump(exclude_defaults=True))
        if now.seen.get("done") or now.seen.get("won"):
            return
        yield now, action


def appeal(now, action, goal, rng):
    overlap = len(goal & {word for word in words_of(action) if len(word) > 3})
    about = now.about(action)
    if about["name"] in ("take", "put"):
        overlap += 2 * (("object" in about["named"]) == (about["name"] == "take"))
    return overlap - 2 * now.repeats[action] + action.startswith(("go", "open")) + 3 * rng.random()


def labelled_states(data, half, seed):
    """Lesson number -> a few states in which it applies, each from a different game."""
    rng, found = random.Random(seed), defaultdict(list)
    with closing(AlfWorld(data, "valid_train")) as world:
        # Trials of one task are near twins, so they go to the same half.
        ids = [task.id for task in world.tasks()]
        ids = [id for id in ids if zlib.crc32(id.split("/")[1].encode()) % 2 == half]
        for task in rng.sample(ids, GAMES):
            states = list(wander(world, task, rng))
            for number, lesson in enumerate(DATA["lessons"]):
                applies = condition(lesson["applies"])
                fitting = [
                    s for s in states if applies.evaluate(s[0].candidate(s[1]).facts) is True
                ]
                if fitting:
                    found[number].append(rng.choice(fitting))
    return {n: rng.sample(each, min(len(each), STATES_PER_LESSON)) for n, each in found.items()}


def memory_for(which, origins=None):
    """With `origins`, each lesson about households was learned somewhere: the labelled ones in a
    state where they apply, the others in any state."""
    texts = [lesson[which] for lesson in DATA["lessons"]] + DATA["household"]
    cues, rng = [()] * (len(texts) + len(DATA["other"])), random.Random(0)
    anywhere = [state for states in (origins or {}).values() for state in states]
    for number in range(len(texts)) if origins else ():
        now, action = rng.choice(origins.get(number) or anywhere)
        cues[number] = state_query(now.task, now.seen, action).split("\n")
    memory = RuleMemory()
    memory.write(
        [
            StoredRule(id=str(number), text=text, status="advisory", cue=cues[number])
            for number, text in enumerate(texts + DATA["other"])
        ]
    )
    return memory.snapshot()


def recalled(snapshot, now, action):
    query = state_query(now.task, now.seen, action)
    return [hit["id"] for hit in recall(snapshot, query, shown=(), k=K, tokens=10_000)["injected"]]


def nearest(snapshot, now, action):
    return [rule.id for rule, _ in snapshot.search(f"{now.task} {action}. {now.seen['text']}", K)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="The ALFWorld folder. Default: ALFWORLD_DATA.")
    parser.add_argument("--set", choices=SETS, default="test")
    args = parser.parse_args()
    half, seed = SETS[args.set]
    labelled = labelled_states(args.data, half, seed)
    states = [(str(number), *state) for number in labelled for state in labelled[number]]
    learned = memory_for(args.set, origins=labelled_states(args.data, 1 - half, seed))
    bare = memory_for(args.set)
    print(f"{args.set}: of {len(states)} states, with {len(bare.rules)} rules, in the top {K}:")
    for name, snapshot, find in (
        ("learned rules, each with a cue from another task", learned, recalled),
        ("rules with no cue", bare, recalled),
        ("one cosine query of task, action and observation", bare, nearest),
    ):
        hits = sum(id_ in find(snapshot, now, action) for id_, now, action in states)
        print(f"{hits:4} ({hits / len(states):.0%})  {name}")


if __name__ == "__main__":
    main()
