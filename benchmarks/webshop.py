"""Does the learner work on WebShop, where Reflexion gained nothing?

    python benchmarks/webshop.py DATA --out runs/webshop
    python benchmarks/webshop.py DATA --out runs/webshop-model --model NAME --base-url URL \\
        --arms alone reflexion rules --goals 40 --train-goals 30 --seeds 1

Rules are learned on goals whose products are in no test goal. `--dev` scores other training goals
and leaves the test alone. The same --out resumes.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from webshop_world import MAX_STEPS, Catalogue, Visit, WebShop

import mpr
from mpr.config import Config
from mpr.experiments.protocol import METHODS, RETRY_TEMPERATURE, settings_of
from mpr.experiments.results import clustered, interval
from mpr.nodes.context import Context
from mpr.runs.folder import Run
from mpr.runs.runner import Runner, select_tasks, training_schedule
from mpr.settings import Schedule, Settings
from mpr.text import mentions


def first_hit(visit: Visit, with_options: bool = False) -> float:
    """A script, which reads the pages alone. It takes the longest named value of each option."""
    start = visit.reset()
    results = visit.step(f"search[{start.task}]")
    page = visit.step(next(action for action in results.actions if action.startswith("open")))
    offered = [action[len("choose[") : -1] for action in page.actions if "choose[" in action]
    for line in page.text.rpartition("\nPrice: ")[2].splitlines()[1:] if with_options else ():
        # A value may hold the separator itself, so the line cannot just be split.
        values = [value for value in offered if f"| {value} |" in f"| {line.partition(': ')[2]} |"]
        if named := [value for value in values if mentions(start.task, value)]:
            visit.step(f"choose[{max(named, key=len)}]")
    visit.step("buy")
    return visit.score


SCRIPTS = {"first-hit": False, "named-options": True}
ARMS = {"alone": "react", "retry": "retry", "reflexion": "reflexion", "rules": "ours"}
"""Each is played as this method of `mpr experiment` is."""


@dataclass(frozen=True)
class Bench:
    args: argparse.Namespace
    catalogue: Catalogue
    seed: int

    def shop(self, split: str) -> WebShop:
        return WebShop(self.catalogue, split, own_queries=self.args.model != "lexical")

    @property
    def settings(self) -> Settings:
        return Settings(max_steps=MAX_STEPS, seed=self.seed)

    @property
    def folder(self) -> Path:
        return self.args.out / f"seed-{self.seed}"

    def play(self, shop, tasks, settings, memory, schedule, out: Path):
        args = self.args
        config = Config(model=args.model, base_url=args.base_url, timeout=args.timeout)
        context = Context.open(config, settings, environment=shop, memory=memory)
        schedule = schedule or training_schedule(context, args.workers, rounds=args.rounds)
        summary = Runner(context, tasks, schedule, args.workers).play(out)
        if not summary.complete:
            raise SystemExit(f"{summary.run} is incomplete. {summary.stop}")
        return summary

    def train(self) -> mpr.RuleMemory:
        shop, place = self.shop("train"), self.folder / "memory"
        tasks = select_tasks(shop.tasks(), self.args.train_goals, seed=self.seed)
        memory = mpr.RuleMemory(place)
        done = self.play(shop, tasks, self.settings, memory, None, self.folder / "train")
        print(
            f"seed {self.seed}: training won {done.won} of {done.tasks} goals in "
            f"{done.environment_steps:,} steps, and {done.enforced} rules are enforced",
            flush=True,
        )
        return mpr.RuleMemory(place, frozen=True)

    def scores(self, arm: str) -> dict:
        """By seed and goal. With retries, a goal has the score of its best attempt."""
        args = self.args
        shop = self.shop("train" if args.dev else "test")
        order = {"seed": self.seed, "skip": args.train_goals} if args.dev else {}
        tasks = select_tasks(shop.tasks(), args.goals, **order)
        if arm in SCRIPTS:
            return {(self.seed, t): first_hit(shop.open(t.id), SCRIPTS[arm]) for t in tasks}
        method = METHODS[ARMS[arm]]
        memory = self.train() if method.training else None
        schedule = Schedule(
            rounds=args.attempts if method.retries else 1,
            retry_temperature=RETRY_TEMPERATURE if arm == "retry" else None,
        )
        out = self.folder / ("dev" if args.dev else "test") / arm
        self.play(shop, tasks, settings_of(method, self.settings), memory, schedule, out)
        best = dict.fromkeys((task.id for task in tasks), 0.0)
        for episode in Run(out).episodes():
            # A run records wins, so the partial score comes from playing its actions again.
            visit = shop.open(episode["task"])
            visit.reset()
            for step in episode["steps"]:
                visit.step(step["action"])
            best[episode["task"]] = max(best[episode["task"]], visit.score)
        return {(self.seed, task): best[task.id] for task in tasks}


def row(arm: str, seeds: list[dict]) -> str:
    scores = {key: score for each in seeds for key, score in each.items()}
    won = interval(clustered({key: float(score == 1) for key, score in scores.items()}))
    wins = ", ".join(str(list(each.values()).count(1)) for each in seeds)
    success = f"{100 * won.value:.1f} [{100 * won.low:.1f}, {100 * won.high:.1f}]"
    return f"| {arm} | {success} | {wins} of {len(seeds[0])} | {100 * fmean(scores.values()):.1f} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="The folder with the catalogue's two files.")
    parser.add_argument("--out", type=Path, required=True)
    usual = [*SCRIPTS, "alone", "retry", "rules"]
    parser.add_argument("--arms", nargs="*", choices=[*SCRIPTS, *ARMS], default=usual)
    parser.add_argument("--train-only", action="store_true", help="Learn the rules, and stop.")
    parser.add_argument("--dev", action="store_true", help="Score on other training goals.")
    parser.add_argument("--model", default="lexical")
    parser.add_argument("--base-url")
    parser.add_argument("--timeout", type=float, help="Seconds to wait for one reply.")
    parser.add_argument("--rounds", type=int, help="Of training. Default: as for `mpr train`.")
    numbers = {"goals": 500, "train-goals": 100, "attempts": 3, "seeds": 3, "seed": 0, "workers": 1}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="Default: %(default)s.")
    args = parser.parse_args(argv)
    try:
        catalogue = Catalogue(args.data)
        benches = [Bench(args, catalogue, args.seed + n) for n in range(args.seeds)]
        if args.train_only:
            for bench in benches:
                bench.train()
            return
        print("| arm | success, % | each seed | score |\n| --- | --- | --- | --- |")
        for arm in args.arms:
            print(row(arm, [bench.scores(arm) for bench in benches]), flush=True)
    except ValueError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
