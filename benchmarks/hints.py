"""How often each kind of signal points at a true mistake, on ALFWorld.

python benchmarks/hints.py [--tasks 36]      the lexical actor on valid_train, under some rules
python benchmarks/hints.py --replays FILE    recorded actions: [{"game": ID, "actions": [...]}]

A signal that explains losses is rare in wins. In a loss, an `ignored` signal is right if a
shortened win of the same task needs an action of that name on those kinds of thing. The lexical
actor gets that win under the whole model-written pack; a loss for which it gets none is left out.
Any other signal is right if its step made no progress.
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from random import Random

from langchain_core.embeddings import DeterministicFakeEmbedding

from mpr import RuleMemory
from mpr.config import Config
from mpr.environment import tasks_of
from mpr.environments.alfworld import AlfWorld
from mpr.memory.learning.reflection import signals_of
from mpr.memory.mining.plans import shorten
from mpr.memory.rules.game_facts import Situation
from mpr.nodes.context import Context
from mpr.nodes.state import Job
from mpr.records import Episode, Signal, Step
from mpr.rule import StoredRule
from mpr.runs.runner import LocalPlayer, select_tasks
from mpr.settings import Settings

PACK = Path(__file__).parents[1] / "examples/packs/alfworld-model-written.yaml"
KEPT = 0.8
"""The chance that a rule is in play, so that the actor is good and still makes mistakes."""


class Bench:
    def __init__(self, split: str) -> None:
        memory = RuleMemory(embeddings=DeterministicFakeEmbedding(size=2))
        memory.import_pack(PACK)
        self.rules = memory.rules()
        self.context = Context.open(
            Config(model="lexical"), Settings(), environment=AlfWorld(split=split)
        )
        self.player = LocalPlayer(self.context)

    def play(self, task: str, rules: list[StoredRule], max_steps: int = 50) -> Episode:
        settings = Settings(learn="off", only=tuple(rules), max_steps=max_steps)
        return self.player.play(Job(task=task, settings=settings.as_json()))

    def sampled(self, count: int) -> Iterator[Episode]:
        for task in select_tasks(tasks_of(self.context.environment), count, seed=0):
            random = Random(task.id)
            for _ in range(2):
                yield self.play(task.id, [rule for rule in self.rules if random.random() < KEPT])

    def replayed(self, file: Path) -> Iterator[Episode]:
        sessions = self.context.sessions
        for record in json.loads(file.read_text()):
            episode, steps = self.play(record["game"], [], max_steps=1), list[Step]()
            sessions.start("replay", record["game"])
            for action in record["actions"]:
                result = sessions.step("replay", record["game"], steps, action)
                steps.append(episode["steps"][0] | {"action": action, "result": result})
                if result.get("won"):
                    break
            sessions.close("replay")
            episode["steps"] = steps
            episode["outcome"] = "won" if steps[-1]["result"].get("won") else "lost"
            yield episode

    def needed(self, episode: Episode) -> list[str] | None:
        win = self.play(episode["task"], self.rules)
        if win["outcome"] != "won":
            return None
        return [action for action, _ in shorten(win, self.context.sessions.replay)[0]]


def shape(episode: Episode, action: str) -> tuple[str, ...]:
    about = Situation.at_start(episode["start"]).about(action)
    return about["name"], *about["kinds"].values()


def is_right(signal: Signal, episode: Episode, needed: list[str]) -> bool:
    if signal["kind"] == "ignored":
        shapes = {shape(episode, action) for action in needed}
        return shape(episode, signal["detail"].split("`")[1]) in shapes
    return not episode["steps"][signal["step"] - 1]["result"].get("progress")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=36)
    parser.add_argument("--replays", type=Path)
    args = parser.parse_args()
    bench = Bench("valid_unseen" if args.replays else "valid_train")
    episodes = Counter[str]()
    counts = defaultdict[str, Counter[str]](Counter)
    for episode in bench.replayed(args.replays) if args.replays else bench.sampled(args.tasks):
        outcome = episode["outcome"]
        needed = bench.needed(episode) if outcome == "lost" else []
        if needed is None:
            continue
        episodes[outcome] += 1
        # As if it were lost, since a win is not searched for what it ignored.
        signals = signals_of(episode | {"outcome": "lost"})
        for kind in {signal["kind"] for signal in signals}:
            counts[kind][outcome] += 1
        for signal in signals if outcome == "lost" else ():
            counts[signal["kind"]].update(hints=1, right=is_right(signal, episode, needed))
    print("| signal | losses with it | wins with it | signals in losses | of those, right |")
    print("| --- | --- | --- | --- | --- |")
    for kind, n in sorted(counts.items()):
        shares = [f"{n[each]} of {episodes[each]}" for each in ("lost", "won")]
        print(f"| `{kind}` | {' | '.join(shares)} | {n['hints']} | {n['right']} |")


if __name__ == "__main__":
    main()
