"""`mpr train` and `mpr eval`."""

from contextlib import suppress
from typing import Annotated, Any

from typer import Exit, Option

from mpr.cli import options as o
from mpr.cli.output import note, print_json
from mpr.errors import InputError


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
    if memory and no_memory:
        raise InputError("--memory and --no-memory contradict each other. Drop one.")
    _play(dict(locals()), training=False)


def _play(flags: dict[str, Any], training: bool) -> None:
    from mpr.cli.progress import LiveWatcher, print_summary
    from mpr.runs.flags import prepare, warnings

    runner = prepare(flags, training)
    for warning in warnings(runner):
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
