"""`mpr show`, `debug` and `report`, on a run or on conversations."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from mpr.cli import options as o
from mpr.cli.output import note, print_json, print_lines, say
from mpr.cli.rule_options import By
from mpr.errors import InputError

if TYPE_CHECKING:
    from mpr.debugger.conversations.listing import ConversationsView, Filter

app = typer.Typer()

Where = Annotated[
    Path | None,
    Argument(help="A run, a log, a memory, or a folder of recorded turns. Default: --memory."),
]
Which = Annotated[
    str | None,
    Argument(help="An episode's or a conversation's id, or a part of it, or a task's id."),
]
Only = Annotated[
    str,
    Option(help="In a run: lost, won, error, rejected, trial. Else: failed, passed, unjudged."),
]
Search = Annotated[str, Option(help="List only what holds all of these words.")]
Tool = Annotated[str, Option(help="Only conversations that call this tool.")]
Since = Annotated[str, Option(help="Only conversations from this day on, such as 2025-01-31.")]
Until = Annotated[str, Option(help="Only conversations up to and on this day.")]
Kept = Annotated[
    Path | None, Option(help="The memory's recorded turns, if they are not beside it.")
]
PROBLEMS_SHOWN = 5


@app.command()
def show(
    run: Where = None,
    episode: Which = None,
    step: Annotated[int | None, Option(help="Only this step of the episode.")] = None,
    prompts: Annotated[bool, Option("--prompts", help="Add exact prompts and replies.")] = False,
    only: Only = "all",
    search: Search = "",
    tool: Tool = "",
    since: Since = "",
    until: Until = "",
    rules: Annotated[
        bool, Option("--rules", help="List a run's rules, or those that await a decision.")
    ] = False,
    rule: Annotated[str | None, Option(help="One rule, and where it acted or would have.")] = None,
    unfold: Annotated[bool, Option("--unfold", help="Add the routine detail.")] = False,
    memory: o.Memory = None,
    namespace: o.Namespace = None,
    conversations: Kept = None,
    json: o.Json = False,
) -> None:
    """Print a run, an episode, conversations or a rule as plain text or JSON."""
    from mpr.debugger.opening import is_run, open_conversations

    if episode is None and (step is not None or prompts):
        raise InputError("--step and --prompts are about one episode. Name it after the run.")
    if (episode is not None) + rules + (rule is not None) > 1:
        raise InputError("Name an episode, --rules or --rule, but only one of them.")
    result: Any
    place = {"memory": memory, "namespace": namespace}
    if run is None or not is_run(run):
        from mpr.debugger.conversations.listing import Filter

        _refuse("a run", step=step is not None, prompts=prompts)
        chosen = Filter(only, search, tool, rule or "", since, until)
        opened = open_conversations(run, place, conversations)
        result = _conversations(opened, chosen, episode, rules, unfold, json)
        (print_json if json else print_lines)(result)
        _problems(opened)
        return
    from mpr.debugger import data, plain
    from mpr.debugger.run_view import RunView

    view = RunView(run)
    _refuse("conversations", tool=tool, since=since, until=until, **place)
    if episode is not None:
        which = (view.episode(episode), step, prompts)
        result = data.episode_json(*which) if json else plain.episode_text(*which, unfold)
    elif rule is not None:
        result = (data.rule_json if json else plain.rule_text)(view, view.rule(rule))
    elif rules:
        result = (data.rules_json if json else plain.rules_text)(view)
    else:
        result = (data.run_json if json else plain.run_text)(view, view.rows(only, search))
    (print_json if json else print_lines)(result)


@app.command()
def debug(
    run: Where = None,
    episode: Which = None,
    model: Annotated[
        str | None, Option(help="The actor of forks, or the model that learns from feedback.")
    ] = None,
    base_url: o.BaseUrl = None,
    env: o.Env = None,
    data: o.Data = None,
    memory: o.Memory = None,
    namespace: o.Namespace = None,
    conversations: Kept = None,
    by: By = None,
) -> None:
    """Step through a run, or read conversations and decide on rules. Press ? for the keys."""
    from mpr.debugger.opening import is_run, open_conversations

    flags = {"model": model, "base_url": base_url, "env": env, "data": data}
    if run is not None and is_run(run):
        from mpr.debugger.run_view import RunView

        view = RunView(run)
        _refuse("conversations", memory=memory, namespace=namespace)
        opened = None if episode is None else view.episode(episode)
        _require_terminal()
        from mpr.debugger.app import Debugger

        Debugger(view, opened, flags).run()
        return
    flags |= {"memory": memory, "namespace": namespace}
    listing = open_conversations(run, flags, conversations, by)
    row = None if episode is None else listing.load().find(episode)
    _require_terminal()
    from mpr.debugger.conversations.app import Reviewer

    if error := Reviewer(listing, row).run():
        raise error


@app.command()
def report(
    run: Where = None,
    out: Annotated[Path | None, Option(help="The HTML file. Default: RUN.html, beside it.")] = None,
    only: Annotated[str, Option(help="Only failed, passed or unjudged conversations.")] = "all",
    search: Annotated[str, Option(help="Only conversations that hold all of these words.")] = "",
    tool: Tool = "",
    rule: Annotated[str, Option(help="Only conversations in which this rule would act.")] = "",
    since: Since = "",
    until: Until = "",
    memory: o.Memory = None,
    namespace: o.Namespace = None,
    conversations: Kept = None,
) -> None:
    """Write one HTML file with a run, or with conversations and rules. It needs no network."""
    from mpr.debugger.opening import is_run, open_conversations

    filters = {"search": search, "tool": tool, "rule": rule, "since": since, "until": until}
    if run is not None and is_run(run):
        from mpr.debugger.report import write_report
        from mpr.debugger.run_view import RunView

        view = RunView(run)
        _refuse("conversations", only=only != "all", memory=memory, namespace=namespace, **filters)
        say(str(write_report(view, out)))
        return
    from mpr.debugger.conversations import report as page
    from mpr.debugger.conversations.listing import Filter

    chosen = Filter(only, **filters)
    opened = open_conversations(run, {"memory": memory, "namespace": namespace}, conversations)
    rows = opened.load(texts=bool(search)).listed(chosen)
    say(str(page.write_report(opened, rows, out or opened.report_file)))
    if left_out := page.left_out(rows):
        note(f"Note: {left_out}")
    _problems(opened)


def _conversations(
    view: "ConversationsView",
    chosen: "Filter",
    id_: str | None,
    rules: bool,
    unfold: bool,
    json: bool,
) -> Any:
    from mpr.debugger.conversations import output
    from mpr.debugger.plain import sections_text

    if rules:
        cases = view.review.waiting()
        return output.review_json(cases) if json else output.review_text(cases, unfold)
    view.load(texts=bool(chosen.search))
    if id_ is not None:
        chat = view.chat(view.find(id_))
        return output.chat_json(chat) if json else sections_text(chat.sections, unfold)
    listed = (view, view.listed(chosen), view.case(chosen.rule) if chosen.rule else None)
    return output.list_json(*listed) if json else output.list_text(*listed, unfold)


def _problems(view: "ConversationsView") -> None:
    problems = view.problems()
    for each in problems[:PROBLEMS_SHOWN]:
        note(f"Note: {each}")
    if problems[PROBLEMS_SHOWN:]:
        note("Note: there are more problems. `mpr show --json` lists them.")


def _refuse(meant_for: str, **flags: object) -> None:
    if given := [name for name, value in flags.items() if value]:
        raise InputError(f"--{given[0]} applies only to {meant_for}. Leave it out here.")


def _require_terminal() -> None:
    if find_spec("textual") is None:
        raise InputError("`mpr debug` needs the debug extra: pip install '.[debug]' in a clone.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError("`mpr debug` needs a terminal (ssh -t). For a pipe, use `mpr show`.")
