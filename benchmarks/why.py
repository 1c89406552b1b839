"""How often `mpr why` names a bad rule first, when it hides among good ones.

    python benchmarks/why.py --data ALFWORLD_DATA [--episodes 20] [--seed 0]

The good rules are examples/packs/alfworld-model-written.yaml, and the actor is `lexical`. The bad
ones are model-written, and each is seeded in turn. An episode counts if the good rules alone win
its game and it is lost once the bad rule is added. Nothing else selects it.
"""

import argparse
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from random import Random

from langchain_core.embeddings import DeterministicFakeEmbedding

from mpr import Rule, RuleMemory
from mpr.config import Config
from mpr.environment import Environment, Task, tasks_of
from mpr.environments.loading import EnvironmentSpec
from mpr.nodes.context import Context
from mpr.rule import StoredRule, rule_id
from mpr.runs.folder import Run
from mpr.runs.fork import Replayer
from mpr.runs.runner import Runner
from mpr.runs.why import RuleAblation
from mpr.settings import Schedule, Settings

PACK = Path(__file__).parent.parent / "examples/packs/alfworld-model-written.yaml"
GAMES_TRIED = 25
BAD = {
    "never takes the target": ("forbid", "take", "'object' in action.named", 0),
    "avoids the destination": ("forbid", "go", "'place' in action.named", 0),
    "never opens": ("forbid", "open", None, 0),
    "skips treatments": ("forbid", None, "action.name in ['clean', 'heat', 'cool']", 0),
    "never returns": ("forbid", "go", "action.repeats > 0", 0),
    "gives up late": ("forbid", "put", "step > 8", 0),
    "avoids surfaces": ("forbid", "go", "action.kinds.place in ['countertop', 'diningtable']", 0),
    "takes things back": ("prefer", "take", "'object' in action.named", 99),
    "wanders when holding": ("prefer", "go", "state.holding != ''", 99),
    "drawers first": ("prefer", "go", "action.kinds.place in ['drawer', 'cabinet']", 30),
    "delivers too early": ("prefer", "go", "state.holding != '' && 'place' in action.named", 72),
    "repeats itself": ("prefer", None, "action.repeats > 0 && action.name == 'go'", 26),
}


def seeded(name: str) -> StoredRule:
    """As the gate would have stored it, so that nothing marks it out."""
    effect, action, when, priority = BAD[name]
    fields = {"text": name, "effect": effect, "action": action, "when": when, "priority": priority}
    learned = {"source": "model", "status": "enforced", "actor": "lexical"}
    return StoredRule(id=rule_id(Rule(**fields)), **fields, **learned)


def play(environment: Environment, task: Task, bad: list[StoredRule], out: Path) -> Run:
    memory = RuleMemory(None, embeddings=DeterministicFakeEmbedding(size=2))
    memory.import_pack(PACK, enforce=True)
    memory.write(bad)
    context = Context.open(
        Config(model="lexical"), Settings(learn="off"), environment=environment, memory=memory
    )
    Runner(context, [task], Schedule()).play(out)
    return Run(out)


def measure(environment: Environment, episodes: int, seed: int, scratch: Path) -> None:
    tasks = tasks_of(environment)
    games = enumerate(cycle(Random(seed).sample(tasks, len(tasks))))
    kinds, named, forks, seconds = cycle(BAD), [], 0, 0.0
    while len(named) < episodes:
        bad = seeded(next(kinds))
        for number, task in islice(games, GAMES_TRIED):
            run = play(environment, task, [bad], scratch / f"bad-{number}")
            (lost,) = run.episodes()
            if lost["outcome"] == "lost":
                (good,) = play(environment, task, [], scratch / f"good-{number}").episodes()
                if good["outcome"] == "won":
                    break
        else:
            print(f"{bad.text}: lost none of {GAMES_TRIED} games")
            continue
        began = time.perf_counter()
        finding = RuleAblation(run, lost["id"]).conduct(Replayer(lost, environment, "lexical"))
        seconds, forks = seconds + time.perf_counter() - began, forks + len(finding["forks"])
        causes = finding["causes"]
        named.append(bool(causes) and causes[0]["rule"] == bad.id)
        first = "step {step}, `{instead}`: {text}".format(**causes[0]) if causes else "nothing"
        wins = f"{len(causes)} of {len(causes) + len(finding['cleared'])} removals win"
        print(f"{'found ' if named[-1] else 'MISSED'} {bad.text}; {wins}; {first}", flush=True)
    print(f"named first: {sum(named)} of {episodes}")
    print(f"for each episode: {forks / episodes:.0f} forks, {seconds / episodes:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="ALFWorld's games. Default: $ALFWORLD_DATA.")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="For the order of the games.")
    options = parser.parse_args()
    games = EnvironmentSpec(env="alfworld", data=options.data, split="valid_train")
    with tempfile.TemporaryDirectory() as folder:
        measure(games.load(), options.episodes, options.seed, Path(folder))
