"""The commands that play games: `train`, `eval`, `demo`, `fork`, `why` and `live`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer, confirm

from mpr.cli import options as o
from mpr.cli.output import err, note, print_json, print_lines, print_table, say
from mpr.errors import InputError

if TYPE_CHECKING:
    from mpr.runs.folder import Summary

TOTALS = ("episodes", "errors", "steps", "environment_steps", "model_calls")


def train(
    model: o.Model = None,
    memory: o.Memory = None,
    rounds: Annotated[
        int | None, Option(help="Attempts at each task. Default: 5, or 12 for lexical.")
    ] = None,
    mine: Annotated[
        bool | None, Option(help="Mine rules from episodes. Default: for lexical and local actors.")
    ] = None,
    review: Annotated[
        bool, Option("--review", help="Enforce no learned rule until you approve it.")
    ] = False,
    trials: Annotated[
        int | None,
        Option(min=0, help="Cap on extra episodes that test rules. Default: 0 for models."),
    ] = None,
    reflections: Annotated[
        int | None, Option(min=0, help="Cap on losses reflected on in each round.")
    ] = None,
    actor_model: o.ActorModel = None,
    base_url: o.BaseUrl = None,
    timeout: o.Timeout = None,
    namespace: o.Namespace = None,
    env: o.Env = None,
    data: o.Data = None,
    split: o.Split = None,
    tasks: o.Tasks = None,
    skip: o.Skip = 0,
    task: o.Task = None,
    max_steps: o.MaxSteps = None,
    preset: o.Preset = None,
    guidance: o.Guidance = None,
    plans: o.Plans = None,
    guard: o.Guard = None,
    show_actions: o.ShowActions = None,
    constrain: o.Constrain = None,
    trust_rules: o.TrustRules = False,
    max_tokens: o.MaxTokens = None,
    max_cost: o.MaxCost = None,
    seed: o.Seed = None,
    workers: o.Workers = None,
    reply_cache: o.ReplyCache = None,
    ray: o.Ray = None,
    out: o.Out = None,
    json: o.Json = False,
) -> None:
    """Play tasks in rounds, and learn rules from them."""
    _play(dict(locals()), training=True)


def evaluate(
    model: o.Model = None,
    memory: o.Memory = None,
    no_memory: Annotated[bool, Option("--no-memory", help="Play without rules.")] = False,
    actor_model: o.ActorModel = None,
    base_url: o.BaseUrl = None,
    timeout: o.Timeout = None,
    namespace: o.Namespace = None,
    env: o.Env = None,
    data: o.Data = None,
    split: o.Split = None,
    tasks: o.Tasks = None,
    skip: o.Skip = 0,
    task: o.Task = None,
    max_steps: o.MaxSteps = None,
    preset: o.Preset = None,
    guidance: o.Guidance = None,
    plans: o.Plans = None,
    guard: o.Guard = None,
    show_actions: o.ShowActions = None,
    constrain: o.Constrain = None,
    trust_rules: o.TrustRules = False,
    max_tokens: o.MaxTokens = None,
    max_cost: o.MaxCost = None,
    seed: o.Seed = None,
    workers: o.Workers = None,
    reply_cache: o.ReplyCache = None,
    ray: o.Ray = None,
    out: o.Out = None,
    json: o.Json = False,
) -> None:
    """Play each task once, with the memory frozen."""
    _play(dict(locals()), training=False)


def _play(flags: dict[str, Any], training: bool) -> None:
    from mpr.cli.progress import LiveWatcher, print_summary
    from mpr.runs.runner import prepare_run, run_warnings

    runner = prepare_run(flags, training)
    for warning in run_warnings(runner):
        note(f"Note: {warning}")
    with LiveWatcher(runner.context) as watcher:
        summary = runner.play(flags["out"], watcher)
    with suppress(Exception):  # The result is known, and a failing clean-up must not hide it.
        getattr(runner.context.environment, "close", lambda: None)()
    if flags["json"]:
        print_json(summary.model_dump())
    else:
        print_summary(summary)
    if not summary.complete:
        note(f"Error: the run is incomplete. {summary.stop} Its folder: {summary.run}")
        raise Exit(1)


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


app = Typer()

RunFolder = Annotated[Path, Argument(help="A run's folder.")]
EPISODE = "An episode's id or a part of it, or a task's id for its last attempt."
NewRun = Annotated[Path | None, Option(help="A new folder for the result.")]


@app.command()
def fork(
    run: RunFolder,
    episode: Annotated[str, Argument(help=EPISODE)],
    step: Annotated[int, Option(help="The first step to play again.")] = 1,
    action: Annotated[str | None, Option(help="Take this action at that step.")] = None,
    without: Annotated[list[str] | None, Option(help="Switch off this rule. Repeatable.")] = None,
    add: Annotated[str | None, Option(help="Add a rule with this text.")] = None,
    effect: Annotated[str | None, Option(help="Its effect: advise, forbid or prefer.")] = None,
    on: Annotated[str | None, Option(help="The action name that it applies to.")] = None,
    when: Annotated[str | None, Option(help="Its condition, in CEL.")] = None,
    model: Annotated[str | None, Option(help="The actor. Default: the run's.")] = None,
    base_url: o.BaseUrl = None,
    env: o.Env = None,
    data: o.Data = None,
    max_tokens: o.MaxTokens = None,
    yes: Annotated[bool, Option("--yes", help="Trust the model and code that RUN names.")] = False,
    out: NewRun = None,
    json: o.Json = False,
) -> None:
    """Play on from a step with something changed. The run and the memory stay as they are."""
    from mpr.debugger.episodes import comparison_text
    from mpr.debugger.runs import RunView
    from mpr.runs.fork import Fork, fork_spec_of, typed_rules

    view = RunView(run)
    original, added = view.episode(episode), typed_rules(add, effect, on, when)
    flags = {"model": model, "base_url": base_url, "env": env, "data": data}
    fork_spec = fork_spec_of(view.run, flags | {"max_tokens": max_tokens})
    if fork_spec.unvouched and not yes:
        what = f"On the run folder's word alone, this would {', and '.join(fork_spec.unvouched)}."
        _confirm(what, "Name it yourself with that flag, or pass --yes.")
    result = RunView(
        Fork(view.run, original.id, step, action, without or (), added).play_as(fork_spec, out)
    )
    forked = result.episode(next(iter(result.run.rows)))
    if json:
        where = {"parent": result.run.header["parent"], "episode": forked.id}
        difference = {"first_difference": original.first_difference(forked)}
        print_json(result.summary.model_dump() | where | difference)
    else:
        print_lines(comparison_text(original, forked))
        note(f"\nSee them side by side: mpr debug {result.run.path}")
    if not result.summary.complete:
        note(f"Error: the fork is incomplete. {result.summary.stop}")
        raise Exit(1)


@app.command()
def why(
    run: RunFolder,
    episode: Annotated[str, Argument(help=EPISODE)],
    max_forks: Annotated[int, Option(min=1, help="Play at most this many forks.")] = 60,
    model: Annotated[str | None, Option(help="The actor. Default: the run's.")] = None,
    base_url: o.BaseUrl = None,
    env: o.Env = None,
    data: o.Data = None,
    max_tokens: o.MaxTokens = None,
    yes: Annotated[
        bool, Option("--yes", help="Agree to model calls, and trust the code that RUN names.")
    ] = False,
    json: o.Json = False,
) -> None:
    """Find the rule that lost an episode, by forking it without each rule that acted."""
    from mpr.debugger.episodes import finding_text
    from mpr.debugger.runs import RunView
    from mpr.runs.fork import Replayer, fork_spec_of
    from mpr.runs.why import RuleAblation

    view = RunView(run)
    lost = view.episode(episode)
    experiment = RuleAblation(view.run, lost.id, max_forks)
    flags = {"model": model, "base_url": base_url, "env": env, "data": data}
    fork_spec = fork_spec_of(view.run, flags | {"max_tokens": max_tokens})
    if (deeds := experiment.deeds(fork_spec)) and not yes:
        _confirm(f"This would {', and '.join(deeds)}.", "Pass --yes to agree.")
    with err.status("Opening the environment") as status:
        finding = experiment.conduct(
            Replayer.of(lost.episode, fork_spec),
            lambda number: status.update(f"Playing fork {number} of at most {max_forks}"),
        )
    if json:
        print_json(finding)
    else:
        print_lines(finding_text(view.episode(lost.id)))
        if finding["fork"]:
            note(f"\nSee the winning fork beside the original: mpr debug {finding['fork']}")
    if finding["stop"]:
        note(f"Error: the experiment is incomplete. {finding['stop']}")
        raise Exit(1)


@app.command()
def live(
    model: o.Model = None,
    memory: o.Memory = None,
    no_memory: Annotated[bool, Option("--no-memory", help="Play without rules.")] = False,
    task: Annotated[str | None, Option(help="Play a task whose id contains this.")] = None,
    break_on: Annotated[str | None, Option(help="Pause only where this rule fires.")] = None,
    base_url: o.BaseUrl = None,
    namespace: o.Namespace = None,
    env: o.Env = None,
    data: o.Data = None,
    split: o.Split = None,
    max_steps: o.MaxSteps = None,
    trust_rules: o.TrustRules = False,
    max_tokens: o.MaxTokens = None,
    seed: o.Seed = None,
    out: NewRun = None,
) -> None:
    """Play one task with the memory frozen, pausing before each action."""
    flags = dict(locals())
    from mpr.debugger.runs import RunView
    from mpr.debugger.steps import converse
    from mpr.runs.live import STOPPED, play_live
    from mpr.runs.runner import prepare_run, run_warnings

    runner = prepare_run(flags, training=False)
    for warning in run_warnings(runner):
        note(f"Note: {warning}")
    view = RunView(play_live(runner, lambda pause: converse(pause, say, input), break_on, out))
    played = view.episode(next(iter(view.run.rows)))
    say(f"\n{played.ending}\nStep through it again: mpr debug {view.run.path}")
    if view.summary.stop not in ("", STOPPED):
        raise Exit(1)


def _confirm(what: str, fix: str) -> None:
    if not sys.stdin.isatty():
        raise InputError(f"{what} {fix}")
    note(what)
    confirm("Go on?", abort=True, err=True)
