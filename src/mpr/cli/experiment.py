"""`mpr experiment` and `mpr compare`."""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

from mpr.cli import options as o
from mpr.cli.output import note, print_json, print_table, say
from mpr.errors import InputError

if TYPE_CHECKING:
    from mpr.experiments.plan import ExperimentPlan
    from mpr.experiments.results import Results

app = Typer()

# A recorded command ends up in published tables, so it holds no address and no private path.
_PLACEHOLDERS = {"base_url": "URL", "data": "DIR", "memory": "MEMORY", "ray": "ADDRESS"}
_NOT_RECORDED = ("protocol", "out", "json", "dry_run", "no_play", "reply_cache")


@app.command()
def experiment(
    protocol: Annotated[str, Argument(help="paper, strict, or a TOML file of your own.")],
    model: o.Model = None,
    actor_model: o.ActorModel = None,
    methods: Annotated[
        str | None, Option(help="Play only these, such as retry,ours. Default: all that apply.")
    ] = None,
    seeds: Annotated[
        int | None, Option(help="How many seeds, counting up from --seed. Built-in protocols: 3.")
    ] = None,
    seed: o.Seed = None,
    train_tasks: Annotated[int | None, Option(help="Train on this many tasks.")] = None,
    test_tasks: Annotated[int | None, Option(help="Test on this many tasks.")] = None,
    rounds: Annotated[int | None, Option(help="Rounds of training.")] = None,
    attempts: Annotated[
        int | None, Option(help="Attempts at a test task, for methods that retry. Default: 6.")
    ] = None,
    trials: Annotated[int | None, Option(help="Cap on extra episodes that test rules.")] = None,
    max_steps: o.MaxSteps = None,
    base_url: o.BaseUrl = None,
    timeout: o.Timeout = None,
    env: o.Env = None,
    data: o.Data = None,
    memory: Annotated[
        str | None, Option(help='For arms with rules = "memory". With --ray: a Chroma server.')
    ] = None,
    namespace: o.Namespace = None,
    max_tokens: o.MaxTokens = None,
    max_cost: o.MaxCost = None,
    workers: o.Workers = None,
    reply_cache: o.ReplyCache = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Estimate calls and tokens, and play nothing.")
    ] = False,
    no_play: Annotated[
        bool, Option("--no-play", help="Only write the results of the finished runs in --out.")
    ] = False,
    out: Annotated[
        Path | None, Option(help="The experiment's folder. Naming it again resumes it.")
    ] = None,
    json: o.Json = False,
    ray: o.Ray = None,
) -> None:
    """Play methods over seeds under one protocol, and compare them."""
    flags = dict(locals())
    _require_extra()
    from mpr.runs.runner import default_folder

    if no_play and (out is None or dry_run):
        raise InputError("--no-play needs the experiment's --out, and no --dry-run.")
    out, skipped, stops = out or default_folder("experiment"), [], []
    if not no_play:
        from mpr.experiments.plan import make_plan

        names = None if methods is None else methods.replace(",", " ").split() or [""]
        plan = make_plan(protocol, flags | {"methods": names})
        skipped = _skipped(plan)
        if dry_run:
            _print_estimate(plan, skipped, json)
            return
        stops = _play(plan, out, _command(flags), skipped)

    from mpr.experiments.results import experiment_results

    _report(experiment_results(out, skipped), out, json, stops)
    if stops:
        note("Error: the experiment is incomplete. " + " ".join(stops))
        note(f"To go on, repeat the command with --out {out}")
        raise Exit(1)


@app.command()
def compare(
    first: Annotated[Path, Argument(help="The run to compare against.")],
    second: Annotated[Path, Argument(help="A run on the same tasks.")],
    out: Annotated[
        Path | None, Option(help="Also write Markdown, CSV, JSON and plots to this folder.")
    ] = None,
    json: o.Json = False,
) -> None:
    """Compare two runs task by task."""
    _require_extra()
    from mpr.experiments.plan import MANIFEST
    from mpr.experiments.results import compare_runs

    if out and (out / MANIFEST).exists():
        raise InputError(f"{out} holds an experiment's own results. Use another --out.")
    command = shlex.join(["mpr", "compare", str(first), str(second)])
    _report(compare_runs(first, second, command), out, json, [])


def _play(plan: "ExperimentPlan", out: Path, command: str, skipped: list[str]) -> list[str]:
    from mpr.cli.progress import LiveWatcher
    from mpr.experiments.play import play_experiment

    class Watcher(LiveWatcher):
        def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
            super().__exit__(None)  # It would name one run's folder as the way to go on.
            if kind is not None:
                note(f"Stopped. To go on, repeat the command with --out {out}")

    for line in skipped:
        note(f"Note: {line}")
    return play_experiment(plan, out, command, Watcher)


def _report(results: "Results", out: Path | None, json: bool, stops: list[str]) -> None:
    from mpr.experiments.report import notes, tables, write_results

    if out:
        write_results(results, out)
        note(f"Markdown, CSV, JSON and plots: {out}")
    if json:
        fields = results.model_dump(mode="json")
        print_json(fields.pop("totals") | fields | {"stops": stops})
        return
    for table in tables(results):
        print_table(table.title, table.columns, table.rows)
    for line in notes(results):
        say(line)


def _print_estimate(plan: "ExperimentPlan", skipped: list[str], json: bool) -> None:
    from mpr.experiments.plan import ASSUMPTIONS, estimate
    from mpr.experiments.report import estimate_table

    estimates, lines = estimate(plan), [ASSUMPTIONS, *skipped]
    if json:
        print_json({"estimates": [each.model_dump() for each in estimates], "notes": lines})
        return
    table = estimate_table(estimates)
    print_table(table.title, table.columns, table.rows)
    for line in lines:
        say(line)


def _skipped(plan: "ExperimentPlan") -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in plan.skipped.items():
        by_reason.setdefault(reason, []).append(name)
    return [f"Skipped {', '.join(names)}: each {reason}." for reason, names in by_reason.items()]


def _command(flags: dict[str, Any]) -> str:
    words = ["mpr", "experiment", flags["protocol"]]
    for name, value in flags.items():
        if value is not None and name not in _NOT_RECORDED:
            words += [f"--{name.replace('_', '-')}", _PLACEHOLDERS.get(name, str(value))]
    return shlex.join(words)


def _require_extra() -> None:
    if not (find_spec("scipy") and find_spec("matplotlib")):
        raise InputError(
            "Statistics and plots need an extra: pip install 'meta-policy-reflexion[experiments]'"
        )
