"""`mpr learn`: rules from logs."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from mpr.cli import options as o
from mpr.cli.output import note, print_json, say
from mpr.cli.rule_options import open_memory
from mpr.cli.standings import counted, note_problems, say_rule, say_standing
from mpr.errors import InputError
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.memory.learning.reports import Estimate, Learned

app = Typer()

_LEFT_OUT = {
    "unjudged": "they have no verdict",
    "partial": "their earlier turns have expired",
    "over_limit": "a sample is enough to learn from",
}
_SETTINGS = ("model", "base_url", "timeout", "max_tokens", "max_cost", "workers", "reply_cache")


@app.command()
def learn(
    logs: Annotated[list[Path], Argument(help="Files or folders of conversations.")],
    memory: o.Memory = None,
    model: Annotated[
        str | None, Option(help="Writes the rules. With none, they are only mined.")
    ] = None,
    policy: Annotated[
        Path | None, Option(help="A text file. Default: the logs' system prompt.")
    ] = None,
    no_policy: Annotated[bool, Option("--no-policy", help="Show the model no policy.")] = False,
    tools: Annotated[
        str | None, Option(help="A regular expression for the tools that may get rules.")
    ] = None,
    max_false_blocks: Annotated[
        float | None, Option(help="The share of passed runs that may be stopped. Default: 0.05.")
    ] = None,
    hold_out: Annotated[
        float | None, Option(help="The share of tasks kept from the model. Default: 0.2.")
    ] = None,
    repairs: Annotated[
        int | None, Option(help="How often a back-test goes back to the model. Default: 2.")
    ] = None,
    max_calls: Annotated[int | None, Option(help="Cap on model calls. Default: 40.")] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Estimate the model calls, and make none.")
    ] = False,
    verdicts: o.Verdicts = None,
    score: o.Score = None,
    namespace: o.Namespace = None,
    base_url: o.BaseUrl = None,
    timeout: o.Timeout = None,
    max_tokens: o.MaxTokens = None,
    max_cost: o.MaxCost = None,
    workers: Annotated[int | None, Option(help="Model calls in flight. Default: 8.")] = None,
    reply_cache: o.ReplyCache = None,
    out: o.Out = None,
    json: o.Json = False,
) -> None:
    """Learn rules from judged logs. They block nothing until you approve them."""
    flags = dict(locals())
    from mpr.config import load_config
    from mpr.conversations.feedback import Feedback
    from mpr.conversations.readers import read_logs
    from mpr.learning import open_chats, prepare, run, writers
    from mpr.models.budget import Budget
    from mpr.nodes.learning.context import Options
    from mpr.nodes.learning.survey import estimate
    from mpr.spec import models_from

    if policy and no_policy:
        raise InputError("--policy and --no-policy contradict each other. Drop one.")
    options = Options.of(**{name: flags[name] for name in Options.model_fields})
    config = load_config({name: flags[name] for name in _SETTINGS})
    models, budget = models_from(config), Budget(config.max_tokens, config.max_cost)
    if policy and not writers(models):
        raise InputError("Only a model can read a policy. Add --model, or leave out --policy.")
    chats = {} if dry_run else open_chats(models, budget, config.reply_cache)
    store = open_memory(memory, namespace, create=True)
    read = read_logs(logs, verdicts=verdicts, score=score, feedback=Feedback.of(store))
    context = prepare(read, store, options, "" if no_policy else policy, chats)
    note_problems(context.reading)
    if dry_run:
        planned = estimate(context, bool(writers(models)))
        (print_json if json else _show_estimate)(planned)
        if planned["groups"] and tools is None:
            note("That counts every tool. Name those that write with --tools, for a closer figure.")
        return
    context = replace(context, progress=note, workers=config.workers or context.workers)
    if chats:
        from mpr.runs.runner import default_folder

        out = out or default_folder("learn")
        note(f"The model's replies are kept in {out}.")
    learned = run(context, out)
    if json:
        print_json(learned)
        return
    where = ["--memory", memory] * bool(memory) + ["--namespace", namespace] * bool(namespace)
    _show(learned, bool(chats))
    if learned["rules"] or learned["advice"]:
        _show_next(learned, shlex.join(map(str, logs)), shlex.join(map(str, where)))


def _show_estimate(estimate: "Estimate") -> None:
    say(f"The logs hold {estimate['failed']:,} failed and {estimate['passed']:,} passed runs.")
    if not estimate["groups"]:
        say("It would make no model call, and only mine.")
        return
    groups = (", ".join(group) or "(no call to block)" for group in estimate["groups"])
    say(f"Groups of failures, by tool: {one_line('; '.join(groups))}.")
    say(
        f"It would make {estimate['min_calls']} to {estimate['max_calls']} model calls, which read "
        f"at most about {estimate['max_input_tokens']:,} tokens."
    )


def _show(learned: "Learned", with_model: bool) -> None:
    say(f"Learned from {learned['failed']:,} failed and {learned['passed']:,} passed runs.")
    for why, count in learned["left_out"].items():
        say(f"Left out, since {_LEFT_OUT[why]}: {count:,}.")
    for rule in learned["rules"]:
        say_rule(rule)
    for advice in learned["advice"]:
        say(f"\n{advice['rule']}  {one_line(advice['text'])}\n  advice, which cannot be tested")
    if learned["rejected"]:
        say("\nRejected")
    for each in learned["rejected"]:
        lines = filter(None, [one_line(each["text"], 200), one_line(each["reason"], 300)])
        say("  - " + "\n    ".join(lines))
    if learned["rules"]:
        say("\nAll the memory's rules together")
        say_standing(learned["together"])
        if held := learned["held_out"]:
            say(f"The rules learned without {counted(learned['held_out_tasks'], 'task')}, on those")
            say_standing(held)
    elif not learned["failed"]:
        say("No run failed, so there is nothing to learn.")
    else:
        hint = "" if with_model else " Mining cannot read a policy, so try --model."
        say(f"\nNo rule that blocks holds on these logs.{hint}")
    if calls := learned["usage"]["calls"]:
        say(f"Model calls: {calls}.")


def _show_next(learned: "Learned", logs: str, where: str) -> None:
    say("\nThe agent now sees these rules as advice. None blocks a call until you approve it:")
    first = learned["rules"][0]["id"] if learned["rules"] else learned["advice"][0]["rule"]
    say(f"  mpr rules test {logs} {where}".rstrip() + "    # the calls that each would block")
    say(f"  mpr rules approve {first} {where}".rstrip())
