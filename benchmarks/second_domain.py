"""Do mined rules help on a domain that the learner was not built on? TextWorld's cooking games.

    python benchmarks/second_domain.py

The actor is `lexical` and the rules come from the miner, so no language model takes part. The
miner needs some wins to start from, so the games are the generator's simple ones: one room, a
recipe of one ingredient, and no cutting or cooking. Eating or cooking the ingredient loses.
Held-out games have other seeds, and foods from the generator's own test split.
"""

import argparse
import json
import re
import tempfile
import threading
from functools import cache
from pathlib import Path
from unittest.mock import patch

import textworld
from scipy import stats
from textworld.challenges.tw_cooking import cooking

import mpr
from mpr.config import cache_dir
from mpr.runs.folder import Run

GAME = {"recipe": 1, "take": 1, "go": 1, "open": False, "cook": False, "cut": False, "drop": False}
FIRST_SEED = {"train": 1, "valid": 1001, "test": 2001}
SYNTAX = {
    **{name: [name] for name in ("look", "inventory")},
    **{
        name: [f"{name} {{object}}"]
        for name in ("examine", "open", "close", "drop", "eat", "drink")
    },
    **{name: [f"{name} {{object}} with {{tool}}"] for name in ("cook", "chop", "dice", "slice")},
    "take": ["take {object} from {place}"],
    "pick": ["take {object}"],
    "put": ["put {object} on {place}"],
    "insert": ["insert {object} into {place}"],
    "prepare": ["prepare meal"],
}
# TextWorld's parsers are shared by all games, and are not thread-safe.
ENGINE = threading.Lock()


class Cooking:
    name = "textworld-cooking"
    replay_safe = True
    fallback = "look"

    def __init__(self, split: str, count: int = 12) -> None:
        self.label = split
        self.seeds = range(FIRST_SEED[split], FIRST_SEED[split] + count)

    def tasks(self) -> list[str]:
        return [f"{self.label}-{seed}" for seed in self.seeds]

    def open(self, task: str) -> "Game":
        with ENGINE:
            return Game(game_file(task))


class Game:
    """It passes on the game's text and its offered commands, and reads nothing else but the end."""

    def __init__(self, path: Path) -> None:
        wanted = textworld.EnvInfos(admissible_commands=True, objective=True, won=True, lost=True)
        self.engine = textworld.start(str(path), wanted)
        self.engine.seed(1)

    def reset(self) -> mpr.Observation:
        with ENGINE:
            turn = self.engine.reset()
        return observe(turn, task=turn.objective, syntax=SYNTAX)

    def step(self, action: str) -> mpr.Observation:
        with ENGINE:
            turn, _, _ = self.engine.step(action)
        return observe(turn, progress="Your score has just gone up" in turn.feedback)

    def close(self) -> None:
        with ENGINE:
            self.engine.close()


def observe(turn: textworld.GameState, **fields: object) -> mpr.Observation:
    # The status line counts moves, which would make every observation a new one.
    text = re.sub(r"\n> .*\Z", "", turn.feedback).strip()
    actions, done = turn.admissible_commands, turn.won or turn.lost
    return mpr.Observation(text=text, actions=actions, won=turn.won, done=done, **fields)


def game_file(task: str) -> Path:
    """Generated and compiled on first use, then kept."""
    split, seed = task.split("-")
    setting = "".join(f"{name}{int(value)}" for name, value in GAME.items())
    path = cache_dir() / "textworld-cooking" / f"{setting}-{task}.z8"
    if not path.exists():
        options = textworld.GameOptions()
        options.seeds, options.path = int(seed), str(path)
        with patch.object(cooking.KnowledgeBase, "load", load_knowledge):
            game = cooking.make(GAME | {"recipe_seed": 0, "split": split}, options)
        textworld.generator.compile_game(game, options)
    return path


# The generator parses its rules again for each game, which is most of its time.
load_knowledge = cache(cooking.KnowledgeBase.load)


def success(games: Cooking, memory: Path | None, out: Path, seeds: int, steps: int) -> dict:
    """Each game's share of wins over the actor's seeds, and how much the rules left to it."""
    wins, played, forced = dict.fromkeys(games.tasks(), 0), 0, 0
    for seed in range(seeds):
        folder = out / f"seed-{seed}"
        summary = mpr.evaluate(games, "lexical", memory, seed=seed, max_steps=steps, out=folder)
        require_complete(summary)
        played, forced = played + summary.steps, forced + summary.forced_steps
        for row in Run(folder).rows.values():
            wins[row["task"]] += row["outcome"] == "won"
    return {"by_game": [won / seeds for won in wins.values()], "steps": played, "forced": forced}


def require_complete(summary) -> None:
    if not summary.complete:
        raise SystemExit(f"{summary.run} is incomplete. {summary.stop}")


def interval(gains: list[float]) -> list[float] | None:
    """95%, by resampling games: each is paired with itself, and its seeds stay together."""
    if len(set(gains)) == 1:
        return None
    found = stats.bootstrap((gains,), stats.tmean, method="percentile", rng=0)
    return [round(float(end), 3) for end in found.confidence_interval]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--split", choices=["valid", "test"], default="test", help="held out")
    numbers = {"train": 15, "held-out": 20, "seeds": 3, "rounds": 8, "trials": 150, "steps": 30}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--out", type=Path, help="keep the runs and the memory here")
    args = parser.parse_args()
    out = args.out or Path(tempfile.mkdtemp(prefix="second-domain-"))

    games, held_out = Cooking("train", args.train), Cooking(args.split, args.held_out)
    mpr.check_environment(games)
    limits = {"rounds": args.rounds, "trials": args.trials, "max_steps": args.steps}
    trained = mpr.train(games, "lexical", out / "memory", out=out / "train", **limits)
    require_complete(trained)
    arms = {
        name: success(held_out, memory, out / name, args.seeds, args.steps)
        for name, memory in (("without_rules", None), ("with_rules", out / "memory"))
    }
    before, after = (arm.pop("by_game") for arm in arms.values())
    for arm, shares in zip(arms.values(), (before, after), strict=True):
        arm["success"] = round(sum(shares) / len(shares), 3)
    gains = [new - old for old, new in zip(before, after, strict=True)]
    report = {
        "actor": "lexical",
        "rule_source": "mined",
        "game": GAME,
        "arguments": vars(args) | {"out": str(out)},
        "training": trained.model_dump(include={"won", "episodes", "trial_episodes", "enforced"}),
        **arms,
        "gain": round(sum(gains) / len(gains), 3),
        "gain_interval_95": interval(gains),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
