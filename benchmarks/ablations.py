"""What does the miner's score rest on? Take away each fact and prior that we designed, then all.

    python benchmarks/ablations.py --data DIR --out runs/ablations

Each row trains the `lexical` actor on 60 `valid_train` games, as `mpr train` does, and tests on
the others of that split. No unseen game is played. The same --out resumes.
"""

import argparse
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import mpr
from mpr.environment import tasks_of
from mpr.environments.alfworld import AlfWorld
from mpr.errors import MprError
from mpr.memory.mining import exploration, literals, miner, ranking, search
from mpr.memory.rules.game_facts import Situation
from mpr.nodes import training
from mpr.runs.runner import select_tasks

NEVER = literals.Literal("false", "never", lambda about: False, of_action=True)
AFTER = Situation.after


def nothing(*_):
    return []


def forgetful(situation, action, result):
    return replace(AFTER(situation, action, result), recent=frozenset())


@dataclass(frozen=True)
class Ablation:
    title: str
    hidden: tuple[str, ...] = ()
    """Fields that the environment no longer reports."""
    patches: tuple[tuple[object, str, object], ...] = ()

    @contextmanager
    def applied(self):
        with ExitStack() as stack:
            for each in self.patches:
                stack.enter_context(patch.object(*each))
            yield


SINGLE = {
    "leads": Ablation("`leads`", patches=((literals, "LEADS", NEVER), (search, "LEADS", NEVER))),
    "progress": Ablation("`progress`", hidden=("progress",)),
    "state": Ablation("`state`", hidden=("state",)),
    "no-repeat": Ablation("the no-repeat rule", patches=((Situation, "after", forgetful),)),
    "named": Ablation(
        '"only what the task names"',
        patches=((ranking, "_only_named", nothing), (exploration, "_only_named", nothing)),
    ),
    "exploration": Ablation(
        "exploration in training", patches=((training, "explore", lambda rules, *_: rules),)
    ),
    "search": Ablation(
        "the order of search, with `sightings` and so `leads`",
        ("sightings",),
        ((miner, "search_order", nothing),),
    ),
    "unshown": Ablation(
        "the three defaults for what plans do not show",
        patches=(
            (ranking, "_only_once", nothing),
            (ranking, "_tie_breaker", nothing),
            (ranking, "_asked_for_first", lambda table, rules: rules),
        ),
    ),
}
ABLATIONS = {
    "none": Ablation("nothing"),
    **SINGLE,
    "all": Ablation(
        "all of these",
        tuple(field for each in SINGLE.values() for field in each.hidden),
        tuple(change for each in SINGLE.values() for change in each.patches),
    ),
}


class Reduced:
    """Some of an environment's tasks, without some fields of its observations."""

    replay_safe = True

    def __init__(self, games, tasks, hidden):
        self.games, self.chosen, self.hidden = games, tasks, set(hidden)
        self.name, self.label = games.name, games.label

    def tasks(self):
        return self.chosen

    def open(self, task):
        return ReducedSession(self.games.open(task), self.hidden)


@dataclass
class ReducedSession:
    session: object
    hidden: set[str]

    def reset(self):
        return self.reduced(self.session.reset())

    def step(self, action):
        return self.reduced(self.session.step(action))

    def reduced(self, seen):
        return mpr.Observation(**seen.model_dump(exclude=self.hidden))


def measure(ablation, games, args, out):
    """The summaries of one training and its test."""
    pool, memory = tasks_of(games), out / "memory"
    known = Reduced(games, pool, ablation.hidden)
    held_out = select_tasks(pool, args.test_tasks, seed=args.seed, skip=args.train_tasks)
    others = Reduced(games, held_out, ablation.hidden)
    size = {"tasks": args.train_tasks, "rounds": args.rounds, "seed": args.seed}
    with ablation.applied():
        trained = complete(mpr.train(known, "lexical", memory, out=out / "train", **size))
        tested = mpr.evaluate(others, "lexical", memory, seed=args.seed, out=out / "test")
    return trained, complete(tested)


def complete(summary):
    if not summary.complete:
        raise SystemExit(f"{summary.run} is incomplete. {summary.stop}")
    return summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="The ALFWorld folder. Default: ALFWORLD_DATA.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=ABLATIONS, default=list(ABLATIONS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train-tasks", type=int, default=60)
    parser.add_argument("--test-tasks", type=int, help="A stratified sample. Default: all others.")
    parser.add_argument("--rounds", type=int, help="Default: as for `mpr train`.")
    args = parser.parse_args()
    try:
        games = AlfWorld(args.data, "valid_train")
        print("| without | won | steps a test game | steps spent on learning | enforced rules |")
        print("| --- | --- | --- | --- | --- |")
        for name in args.rows:
            out = args.out / f"seed-{args.seed}" / name
            trained, tested = measure(ABLATIONS[name], games, args, out)
            won = f"{tested.won} of {tested.tasks} ({tested.won / tested.tasks:.1%})"
            steps = f"{tested.steps / tested.tasks:.1f} | {trained.environment_steps:,}"
            print(f"| {ABLATIONS[name].title} | {won} | {steps} | {trained.enforced} |", flush=True)
    except MprError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
