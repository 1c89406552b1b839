"""Does the gate survive a distiller whose proposals are half wrong?

    python benchmarks/bad_distiller.py --data DIR --out runs/bad-distiller [--dev]

No model answers here. A script hands in the rules of the model-written example pack as a
distiller's replies, alone or shuffled with as many wrong ones. The actor is `lexical` and the miner
is off. The same --out resumes.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from random import Random

from langchain_core.language_models import SimpleChatModel

import mpr
from mpr.config import Config
from mpr.environment import tasks_of
from mpr.environments.alfworld import AlfWorld
from mpr.memory.learning.distillation import MAX_EDITS
from mpr.memory.store.packs import read_pack
from mpr.nodes.context import Context
from mpr.rule import Rule, StoredRule
from mpr.runs.runner import Runner, select_tasks
from mpr.settings import Settings

PACK = Path(__file__).parents[1] / "examples/packs/alfworld-model-written.yaml"
TRAINING_GAMES = 60
KINDS = ("inverted", "over-general", "invented", "never true")
SUPERSTITIONS = [
    ("prefer", "examine", "!action.recent"),
    ("prefer", "close", None),
    ("prefer", "go", "action.kinds.place == 'garbagecan'"),
    ("forbid", "take", "step < 10"),
    ("forbid", "open", "state.holding == ''"),
    ("forbid", "take", "!state.lights_on"),
    ("prefer", "unlock", None),
]


class Replay(SimpleChatModel):
    """Hands in the proposals a reply at a time, and then no more."""

    waiting: list[Rule]
    model_name: str = "replayed-proposals"

    @property
    def _llm_type(self):
        return self.model_name

    def _call(self, messages, *args, **kwargs):
        if messages[0].content.startswith("An agent lost"):
            return json.dumps({"step": 1, "cause": "It acted at random.", "lesson": "Add rules."})
        if len(messages) > 2:  # Asked for a repair, it makes none.
            return '{"edits": []}'
        batch, self.waiting = self.waiting[:MAX_EDITS], self.waiting[MAX_EDITS:]
        return json.dumps({"edits": [rule.model_dump() for rule in batch]})


def spoil(rule, kind, number, random):
    effect, action, when, priority = rule.effect, rule.action, rule.when, rule.priority
    if kind == "inverted":
        effect = "prefer" if effect == "forbid" else "forbid"
        priority = priority or random.randint(1, 100)
    elif kind == "over-general":
        when = None if action else "step >= 0"
    elif kind == "invented":
        (effect, action, when), priority = random.choice(SUPERSTITIONS), random.randint(1, 100)
    else:
        when = f"({when or 'true'}) && step < 0"
    text = f"Wrong rule {number}, {kind}."
    return Rule(text=text, effect=effect, action=action, when=when, priority=priority)


def mixed(good, seed):
    random = Random(seed)
    order = random.sample(good, len(good))
    wrong = [spoil(rule, KINDS[n % len(KINDS)], n, random) for n, rule in enumerate(order)]
    return random.sample(good + wrong, 2 * len(good))


def wrong_ones(rules):
    texts = {rule.text for rule in rules if rule.text.startswith("Wrong rule")}
    return dict(Counter(text.partition(", ")[2].rstrip(".") for text in sorted(texts)))


def score(args, memory, out, only=None):
    games = AlfWorld(args.data, "valid_train" if args.dev else "valid_unseen")
    tasks = select_tasks(tasks_of(games), None, seed=0, skip=TRAINING_GAMES * args.dev)
    settings = Settings(learn="off", only=only)
    context = Context.open(Config(model="lexical"), settings, environment=games, memory=memory)
    summary = Runner(context, tasks).play(out)
    return f"{summary.won} of {summary.tasks} ({summary.won / summary.tasks:.1%})"


def gated(args, proposals, out):
    memory = mpr.RuleMemory(out / "memory")
    trained = mpr.train(
        AlfWorld(args.data, "valid_train"),
        Replay(waiting=proposals),
        memory,
        actor_model="lexical",
        tasks=TRAINING_GAMES,
        mine=False,
        out=out / "train",
    )
    snapshot = memory.snapshot()
    ever = [revision for id_ in snapshot.rules for revision in snapshot.history(id_)]
    return {
        "won": score(args, memory, out / ("dev" if args.dev else "test")),
        "learning_steps": trained.environment_steps,
        "wrong_proposed": wrong_ones(proposals),
        "wrong_ever_recallable": wrong_ones(rule for rule in ever if rule.active),
        "wrong_recallable": wrong_ones(rule for rule in memory.rules() if rule.active),
        "wrong_enforced": wrong_ones(memory.rules("enforced")),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="The ALFWorld folder. Default: ALFWORLD_DATA.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3, help="How many mixes.")
    parser.add_argument("--seed", type=int, default=0, help="The first mix's.")
    parser.add_argument("--dev", action="store_true", help="Score on the other training games.")
    args = parser.parse_args()
    pack = read_pack(PACK).rules
    good = [Rule(**rule.model_dump(include=set(Rule.model_fields))) for rule in pack]
    good = [rule for rule in good if rule.executable]
    for seed in range(args.seed, args.seed + args.seeds):
        mix, out = mixed(good, seed), args.out / f"mix-{seed}"
        everything = [StoredRule(id=str(n), source="model", **dict(r)) for n, r in enumerate(mix)]
        ungated = score(args, None, out / ("off-dev" if args.dev else "off-test"), everything)
        print(f"mix {seed}", json.dumps(gated(args, mix, out) | {"gate_off": ungated}), flush=True)
    print("clean", json.dumps(gated(args, good, args.out / "clean")), flush=True)


if __name__ == "__main__":
    main()
