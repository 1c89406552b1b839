"""`mpr learn` and `mpr judge`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from mpr.cli import options as o
from mpr.cli.output import note, print_json, say
from mpr.cli.reports import (
    Schemas,
    as_flags,
    counted,
    note_problems,
    progress_bar,
    remember_logs,
    remember_shown,
    say_agreement,
    say_learned,
)
from mpr.cli.rule_options import Conversations, open_memory
from mpr.errors import InputError

if TYPE_CHECKING:
    from mpr.nodes.learning.steps import Estimate

app = Typer()

_SETTINGS = ("model", "base_url", "timeout", "max_tokens", "max_cost", "workers", "reply_cache")
Policy = Annotated[Path | None, Option(help="A text file. Default: the logs' system prompt.")]
NoPolicy = Annotated[bool, Option("--no-policy", help="Show the model no policy.")]
DryRun = Annotated[bool, Option("--dry-run", help="Estimate the model calls, and make none.")]
Workers = Annotated[int | None, Option(help="Model calls in flight. Default: 8.")]


@app.command()
def learn(
    logs: Annotated[
        list[str] | None,
        Argument(help="Files or folders of conversations. Default: the memory's recorded turns."),
    ] = None,
    memory: o.Memory = None,
    model: Annotated[
        str | None, Option(help="Judges, and writes the rules. With none, they are only mined.")
    ] = None,
    policy: Policy = None,
    no_policy: NoPolicy = False,
    schemas: Schemas = None,
    tools: Annotated[
        str | None, Option(help="A regular expression for the tools that may get rules.")
    ] = None,
    max_false_blocks: Annotated[
        float | None, Option(help="The share of passed conversations to stop. Default: 0.05.")
    ] = None,
    max_rules: Annotated[int | None, Option(help="Keep only this many new rules.")] = None,
    hold_out: Annotated[
        float | None, Option(help="The share of tasks kept from the model. Default: 0.2.")
    ] = None,
    repairs: Annotated[
        int | None, Option(help="How often a back-test goes back to the model. Default: 2.")
    ] = None,
    max_calls: Annotated[int | None, Option(help="Cap on model calls. Default: 40.")] = None,
    dry_run: DryRun = False,
    verdicts: o.Verdicts = None,
    score: o.Score = None,
    namespace: o.Namespace = None,
    conversations: Conversations = None,
    base_url: o.BaseUrl = None,
    timeout: o.Timeout = None,
    max_tokens: o.MaxTokens = None,
    max_cost: o.MaxCost = None,
    workers: Workers = None,
    reply_cache: o.ReplyCache = None,
    out: o.Out = None,
    json: o.Json = False,
) -> None:
    """Learn rules from a policy or from logs. They block nothing until you approve them."""
    flags = dict(locals())
    from mpr.config import load_config, models_from
    from mpr.learning import Input, open_chats, prepare, run, writers
    from mpr.nodes.learning.context import Options
    from mpr.nodes.learning.steps import estimate
    from mpr.runs.runner import default_folder

    if text := next((each for each in logs or () if each.lower().endswith(".md")), None):
        raise InputError(f"{text} is no log. If it is the policy, name it after --policy.")
    given = Input(logs or None, _policy(policy, no_policy), None, schemas, verdicts, score)
    options = Options.of(**{name: flags[name] for name in Options.model_fields})
    config = load_config({name: flags[name] for name in _SETTINGS})
    models, budget = models_from(config), config.budget()
    chats = {} if dry_run else open_chats(models, budget, config.reply_cache)
    store = open_memory(memory, namespace, create=True, conversations=conversations)
    context = prepare(given, store, options, chats, bool(writers(models)))
    note_problems(context.reading)
    if dry_run:
        (print_json if json else _say_estimate)(estimate(context, bool(writers(models))))
        return
    if chats:
        out = out or default_folder("learn")
        note(f"It makes at most {options.max_calls} model calls, and keeps the replies in {out}.")
    with progress_bar() as progress:
        learned = run(replace(context, progress=progress, workers=config.workers or 8), out)
    remember_shown(store, [store.get(rule["id"]) for rule in learned["rules"]])
    if logs and not verdicts and learned["verdicts"]:
        verdicts = Path(learned["verdicts"])
    remember_logs(store, [rule["id"] for rule in learned["rules"]], logs, verdicts, score)
    store.close()  # It waits until a server has the schemas.
    if json:
        print_json(learned)
        return
    say_learned(learned, with_uncovered=policy is not None)
    if learned["verdicts"]:
        say(f"The model's verdicts are in {learned['verdicts']}, where you can correct them.")
    where = as_flags(memory=memory, namespace=namespace)
    judged = as_flags(verdicts=verdicts, score=score)
    if ids := [rule["id"] for rule in learned["rules"] if not rule["approved"]]:
        say("\nNone of these rules is enforced until you approve it:")
        tried = shlex.join(each for each in logs or () if "://" not in each)
        say("  " + " ".join(filter(None, ["mpr rules test", tried, judged, where])))
        say(f"  mpr rules approve {' '.join(ids)} {where}".rstrip())


@app.command()
def judge(
    logs: Annotated[list[str], Argument(help="Files or folders of conversations.")],
    model: Annotated[str | None, Option(help="The model that reads them.")] = None,
    policy: Policy = None,
    no_policy: NoPolicy = False,
    out: Annotated[Path, Option(help="Rows that it has already are kept.")] = Path("verdicts.csv"),
    max_calls: Annotated[int, Option(help="Cap on model calls. Each reads several.")] = 40,
    dry_run: DryRun = False,
    score: o.Score = None,
    memory: Annotated[str | None, Option(help="Judge first what its rules would stop.")] = None,
    namespace: o.Namespace = None,
    conversations: Conversations = None,
    base_url: o.BaseUrl = None,
    timeout: o.Timeout = None,
    max_tokens: o.MaxTokens = None,
    max_cost: o.MaxCost = None,
    workers: Workers = None,
    reply_cache: o.ReplyCache = None,
    json: o.Json = False,
) -> None:
    """Have a model say which conversations passed, in a CSV file that you can correct."""
    flags = dict(locals())
    from mpr.config import load_config, models_from
    from mpr.conversations.readers import summary_of
    from mpr.learning import Input, judge_into, open_chats, writers
    from mpr.memory.learning.calls.prompting import Asker

    config = load_config({name: flags[name] for name in _SETTINGS})
    models, budget = models_from(config), config.budget()
    if not writers(models):
        raise InputError("Only a model can judge. Add --model, such as --model openai:gpt-4.1.")
    chats = {} if dry_run else open_chats(models, budget, config.reply_cache)
    given = Input(logs, _policy(policy, no_policy), score=score)
    store = None
    if memory:
        store = open_memory(memory, namespace, frozen=True, conversations=conversations)
    with progress_bar() as progress:
        asker = Asker(chats, config.workers or 8, progress)
        judged = judge_into(out, given, asker, max_calls, store)
    note_problems(judged)
    if json:
        print_json(judged)
        return
    say(summary_of(judged["conversations"], judged["calls"], judged["verdicts"]))
    if judged["earlier"]:
        say(f"{out} has {judged['earlier']:,} of them already.")
    if dry_run:
        count = judged["conversations"] - judged["earlier"] - judged["left"]
        say(f"It would judge {count:,} in {counted(judged['model_calls'], 'model call')}.")
        return
    say(
        f"Model-judged: {judged['passed']:,} passed and {judged['failed']:,} failed. "
        f"Too unsure to count: {judged['unsure']:,}."
    )
    say_agreement(judged["agreement"])
    if judged["left"]:
        say(f"Not judged yet: {judged['left']:,}. Repeat the command to go on.")
    say(f"Correct the column `passed` in {out}, then give it to `mpr learn` as --verdicts.")


def _policy(policy: Path | None, no_policy: bool) -> str | Path | None:
    if policy and no_policy:
        raise InputError("--policy and --no-policy contradict each other. Drop one.")
    return "" if no_policy else policy


def _say_estimate(estimate: "Estimate") -> None:
    from mpr.conversations.readers import summary_of

    verdicts = estimate["failed"] + estimate["passed"]
    if count := verdicts + estimate["unjudged"]:
        say(summary_of(count, estimate["calls"], verdicts))
    if not estimate["max_calls"]:
        say("It would make no model call, and only mine.")
        return
    say(
        f"It would make {estimate['min_calls']} to {estimate['max_calls']} model calls, which read "
        f"at most about {estimate['max_input_tokens']:,} tokens."
    )
