"""Is the lesson that applies to a state among the five recalled, with 200 others in the memory?

    python benchmarks/retrieval.py --data DIR [--set tune]

States come from seeded play on `valid_train`, by a scripted wanderer that leans towards the
task's words. The two sets share no task and no wording of a lesson. Tune on `tune` only.
"""

import argparse
import random
import time
import zlib
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from ruamel.yaml import YAML

from mpr.environments.alfworld.world import AlfWorld
from mpr.memory.conditions import condition
from mpr.memory.facts import Situation, words_of
from mpr.memory.retrieval import recall, state_query
from mpr.memory.store import RuleMemory
from mpr.rule import StoredRule

DATA = YAML(typ="safe").load(Path(__file__).with_name("retrieval_lessons.yaml"))
GAMES, STEPS, STATES_PER_LESSON, K = 40, 60, 5, 5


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


def labelled_states(data, which):
    """Lesson number -> a few states in which it applies, each from a different game."""
    rng, found = random.Random(0), defaultdict(list)
    with closing(AlfWorld(data, "valid_train")) as world:
        # Trials of one task are near twins, so they go to the same set.
        half = {"tune": 0, "test": 1}[which]
        ids = [task.id for task in world.tasks()]
        ids = [id for id in ids if zlib.crc32(id.split("/")[1].encode()) % 2 == half]
        for task in rng.sample(ids, GAMES):
            states = list(wander(world, task, rng))
            for number, lesson in enumerate(DATA["lessons"]):
                applies = condition(lesson["applies"])
                if fitting := [state for state in states if applies.test(state[0], [state[1]])[0]]:
                    found[number].append(rng.choice(fitting))
    return {n: rng.sample(each, min(len(each), STATES_PER_LESSON)) for n, each in found.items()}


def memory_for(which):
    texts = [lesson[which] for lesson in DATA["lessons"]] + DATA["household"] + DATA["other"]
    memory = RuleMemory()
    memory.write([StoredRule(id=str(n), text=t, status="advisory") for n, t in enumerate(texts)])
    return memory.snapshot()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="The ALFWorld folder. Default: ALFWORLD_DATA.")
    parser.add_argument("--set", choices=("tune", "test"), default="test")
    args = parser.parse_args()
    snapshot, results, baseline, seconds = memory_for(args.set), [], 0, 0.0
    for number, states in sorted(labelled_states(args.data, args.set).items()):
        queries = [state_query(now.task, now.seen, action) for now, action in states]
        began = time.process_time()
        recalled = [recall(snapshot, query, shown=(), k=K, tokens=10_000) for query in queries]
        seconds += time.process_time() - began
        hits = [str(number) in [hit["id"] for hit in each["injected"]] for each in recalled]
        plain = [f"{now.task} {action}. {now.seen['text']}" for now, action in states]
        baseline += sum(str(number) in [r.id for r, _ in snapshot.search(q, K)] for q in plain)
        print(f"{sum(hits)}/{len(hits)}  {DATA['lessons'][number][args.set]}")
        results += hits
    print(
        f"{args.set}: {sum(results)} of {len(results)} states ({sum(results) / len(results):.0%}) "
        f"had their lesson in the top {K} of {len(snapshot.rules)} rules, "
        f"at {1000 * seconds / len(results):.1f} ms of CPU a recall. "
        f"One cosine query of task, action and observation finds {baseline}."
    )


if __name__ == "__main__":
    main()
