"""`mpr demo`."""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from mpr.cli import options as o
from mpr.cli.output import note, print_json, print_table, say

if TYPE_CHECKING:
    from mpr.runs.summary import Summary

TOTALS = ("episodes", "errors", "steps", "environment_steps", "model_calls")


def demo(
    model: Annotated[str, Option(help="For every role.")] = "local",
    base_url: o.BaseUrl = None,
    seed: o.Seed = None,
    out: o.Out = None,
    json: o.Json = False,
) -> None:
    """Learn rules on practice games, then play unseen ones with and without them."""
    from mpr.cli.progress import LiveWatcher, print_rules
    from mpr.config import load_config
    from mpr.experiments.demo import memory_of, stages
    from mpr.runs.folder import Run
    from mpr.runs.runner import default_folder

    out = out or default_folder("demo")
    config = load_config({"model": model, "base_url": base_url, "seed": seed})
    played: dict[str, Summary] = {}
    for number, stage in enumerate(stages(config, out), 1):
        note(f"\n{number}. {stage.title}.")
        with LiveWatcher(stage.runner.context) as watcher:
            played[stage.name] = summary = stage.runner.play(stage.out, watcher)
        note(f"Won {summary.won} of {summary.tasks}; the memory holds {summary.rules} rules.")
        if not summary.complete:
            note(f"Error: {summary.stop} To go on: mpr demo --out {out}")
            raise Exit(1)

    if json:
        totals = {name: sum(getattr(each, name) for each in played.values()) for name in TOTALS}
        parts = {name: each.model_dump() for name, each in played.items()}
        print_json(parts["with_rules"] | totals | {"stages": parts})
        return
    print_rules("What it learned", (rule for rule in Run(out).rules().values() if rule.active))
    if "reflect" in played:
        written = Run(played["reflect"].run).commits.values()
        for each in (decision for commit in written for decision in commit["decisions"]):
            say(f"The model's proposal was {each['verdict']}: {each['text']} {each['reason']}")
    _print_scores(played["without_rules"], played["with_rules"])
    say(f"Step through it:  mpr debug {out}")
    say(f"See the evidence: mpr rules list --memory {memory_of(out)}")


def _print_scores(without: "Summary", with_rules: "Summary") -> None:
    rows = [
        (name, f"{each.won} of {each.tasks}", each.steps, each.forced_steps, each.model_calls)
        for name, each in (("without rules", without), ("with rules", with_rules))
    ]
    columns = ["", "won", "steps", "steps with no choice left", "model calls"]
    print_table(f"{with_rules.actor} on unseen practice games (small rooms)", columns, rows)
