"""`mpr fork`, `why` and `live`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mpr.cli import options as o
from mpr.cli.output import err, note, print_json, print_lines, say
from mpr.errors import InputError

app = typer.Typer()

Run = Annotated[Path, Argument(help="A run's folder.")]
EPISODE = "An episode's id or a part of it, or a task's id for its last attempt."
NewRun = Annotated[Path | None, Option(help="A new folder for the result.")]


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
        print_lines(comparison_text(original, forked))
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
        print_lines(finding_text(view.episode(lost.id)))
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


def _confirm(what: str, fix: str) -> None:
    if not sys.stdin.isatty():
        raise InputError(f"{what} {fix}")
    note(what)
    typer.confirm("Go on?", abort=True, err=True)
