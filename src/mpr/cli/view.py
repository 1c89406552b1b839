"""`mpr show`, `debug`, `report`, `fork` and `live`."""

import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from mpr.cli import options as o
from mpr.cli.output import err, note, print_json, say
from mpr.errors import InputError

app = typer.Typer()

Run = Annotated[Path, Argument(help="A run's folder.")]
EPISODE = "An episode's id or a part of it, or a task's id for its last attempt."
Episode = Annotated[str | None, Argument(help=EPISODE)]
NewRun = Annotated[Path | None, Option(help="A new folder for the result.")]


@app.command()
def show(
    run: Run,
    episode: Episode = None,
    step: Annotated[int | None, Option(help="Only this step of the episode.")] = None,
    prompts: Annotated[bool, Option("--prompts", help="Add exact prompts and replies.")] = False,
    only: Annotated[str, Option(help="List: all, lost, won, error, rejected or trial.")] = "all",
    search: Annotated[str, Option(help="List episodes whose id, task or ending has these.")] = "",
    rules: Annotated[bool, Option("--rules", help="List the rules.")] = False,
    rule: Annotated[str | None, Option(help="One rule, its history and where it acted.")] = None,
    unfold: Annotated[bool, Option("--unfold", help="Add the routine detail.")] = False,
    json: o.Json = False,
) -> None:
    """Print a run, an episode or a rule as plain text or JSON."""
    from mpr.debugger import data, plain
    from mpr.debugger.run_view import RunView

    if episode is None and (step is not None or prompts):
        raise InputError("--step and --prompts are about one episode. Name it after the run.")
    if (episode is not None) + rules + (rule is not None) > 1:
        raise InputError("Name an episode, --rules or --rule, but only one of them.")
    view = RunView(run)
    result: Any
    if episode is not None:
        chosen = (view.episode(episode), step, prompts)
        result = data.episode_json(*chosen) if json else plain.episode_text(*chosen, unfold)
    elif rule is not None:
        result = (data.rule_json if json else plain.rule_text)(view, view.rule(rule))
    elif rules:
        result = (data.rules_json if json else plain.rules_text)(view)
    else:
        result = (data.run_json if json else plain.run_text)(view, view.rows(only, search))
    (print_json if json else _print)(result)


@app.command()
def debug(
    run: Run,
    episode: Episode = None,
    model: Annotated[str | None, Option(help="The actor of forks. Default: the run's.")] = None,
    base_url: o.BaseUrl = None,
    env: o.Env = None,
    data: o.Data = None,
) -> None:
    """Step through a finished or running run, and fork it. Press ? for the keys."""
    from mpr.debugger.run_view import RunView

    view = RunView(run)
    opened = None if episode is None else view.episode(episode)
    if find_spec("textual") is None:
        raise InputError("`mpr debug` needs the debug extra: pip install '.[debug]' in a clone.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError("`mpr debug` needs a terminal (ssh -t). For a pipe, use `mpr show`.")
    from mpr.debugger.app import Debugger

    Debugger(view, opened, {"model": model, "base_url": base_url, "env": env, "data": data}).run()


@app.command()
def report(
    run: Run,
    out: Annotated[Path | None, Option(help="The HTML file. Default: RUN.html, beside it.")] = None,
) -> None:
    """Write one HTML file with the scores, the rules and every attempt. It needs no network."""
    from mpr.debugger.report import write_report
    from mpr.debugger.run_view import RunView

    say(str(write_report(RunView(run), out)))


@app.command()
def fork(
    run: Run,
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
    from mpr.debugger.plain import comparison_text
    from mpr.debugger.run_view import RunView
    from mpr.runs.fork import Fork, typed_rules
    from mpr.runs.fork_spec import fork_spec_of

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
        _print(comparison_text(original, forked))
        note(f"\nSee them side by side: mpr debug {result.run.path}")
    if not result.summary.complete:
        note(f"Error: the fork is incomplete. {result.summary.stop}")
        raise typer.Exit(1)


@app.command()
def why(
    run: Run,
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
    from mpr.debugger.plain import finding_text
    from mpr.debugger.run_view import RunView
    from mpr.runs.fork_spec import fork_spec_of
    from mpr.runs.replayer import Replayer
    from mpr.runs.why import Experiment

    view = RunView(run)
    lost = view.episode(episode)
    experiment = Experiment(view.run, lost.id, max_forks)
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
        _print(finding_text(view.episode(lost.id)))
        if finding["fork"]:
            note(f"\nSee the winning fork beside the original: mpr debug {finding['fork']}")
    if finding["stop"]:
        note(f"Error: the experiment is incomplete. {finding['stop']}")
        raise typer.Exit(1)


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
    from mpr.debugger.live import converse
    from mpr.debugger.run_view import RunView
    from mpr.runs.flags import prepare, warnings
    from mpr.runs.live import STOPPED, play_live

    if memory and no_memory:
        raise InputError("--memory and --no-memory contradict each other. Drop one.")
    runner = prepare(flags, training=False)
    for warning in warnings(runner):
        note(f"Note: {warning}")
    view = RunView(play_live(runner, lambda pause: converse(pause, say, input), break_on, out))
    played = view.episode(next(iter(view.run.rows)))
    say(f"\n{played.ending}\nStep through it again: mpr debug {view.run.path}")
    if view.summary.stop not in ("", STOPPED):
        raise typer.Exit(1)


def _print(lines: Iterable[str]) -> None:
    # The views have already spelled out control characters, and Rich is slow on long output.
    for each in lines:
        print(each)


def _confirm(what: str, fix: str) -> None:
    if not sys.stdin.isatty():
        raise InputError(f"{what} {fix}")
    note(what)
    typer.confirm("Go on?", abort=True, err=True)
