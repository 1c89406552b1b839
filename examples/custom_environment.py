"""Your own environment: check it, learn rules in it, and score them on tasks held out.

    python examples/custom_environment.py

The actor is `lexical`, which needs no model and no key. From the examples folder, the command
line runs the same environment:

    mpr train --env custom_environment:Depot --model lexical --memory /tmp/depot --rounds 3
"""

import tempfile
from pathlib import Path

import mpr

GOODS = {
    "train": ["lamp", "kettle", "radio", "clock", "vase", "drill", "mirror", "globe"],
    "test": ["violin", "helmet", "camera", "teapot", "abacus", "compass", "lantern", "easel"],
}
SYNTAX = {name: [name + " {item}"] for name in ("wrap", "weigh", "ship")}


class Depot:
    """Ship what was ordered. Nobody tells the agent that a parcel must be wrapped first."""

    name = "depot"
    replay_safe = True  # The same actions give the same results, and harm nothing.

    def __init__(self, split: str = "train") -> None:
        self.label, self.goods = split, GOODS[split]

    def tasks(self) -> list[str]:
        return self.goods

    def open(self, task: str) -> "Order":
        return Order(task, shelf=[task, "brick", "broom"])


class Order:
    def __init__(self, wanted: str, shelf: list[str]) -> None:
        self.wanted, self.shelf = wanted, shelf

    def reset(self) -> mpr.Observation:
        self.actions = sorted(f"{name} {item}" for name in SYNTAX for item in self.shelf)
        goal = f"Deliver one {self.wanted}."
        return mpr.Observation(text=goal, actions=self.actions, syntax=SYNTAX)

    def step(self, action: str) -> mpr.Observation:
        if action not in self.actions:
            return mpr.Observation(text="You cannot.", actions=self.actions, no_effect=True)
        name, item = action.split()
        if name == "ship":
            whole = f"wrap {item}" not in self.actions
            text = f"The {item} arrives {'whole' if whole else 'broken'}."
            return mpr.Observation(text=text, done=True, won=whole and item == self.wanted)
        if name == "wrap":
            self.actions.remove(action)
        text = f"You {name} the {item}."
        return mpr.Observation(text=text, actions=self.actions, progress=name == "wrap")


def main(folder: Path) -> None:
    mpr.check_environment(Depot())
    memory = mpr.RuleMemory(folder / "memory")
    mpr.train(Depot("train"), "lexical", memory, rounds=5, trials=60, out=folder / "train")
    for rule in memory.rules("enforced"):
        print(f"Learned: {rule.text}")
    for name, rules in (("without", None), ("with", memory)):
        score = mpr.evaluate(Depot("test"), "lexical", rules, out=folder / name)
        print(f"Held out, {name} rules: {score.won} of {score.tasks}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
