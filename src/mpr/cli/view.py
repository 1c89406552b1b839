"""`mpr show`, `debug`, `report` and `impact`."""

import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from mpr.cli import options as o
from mpr.cli.output import note, print_json, print_lines, say
from mpr.cli.reports import Schemas
from mpr.cli.rule_options import By
from mpr.errors import InputError

if TYPE_CHECKING:
    from mpr.debugger.views import Document, Filter, Source

app = typer.Typer()

Where = Annotated[
    str | None,
    Argument(
        metavar="[SOURCE]",
        help="A log, a memory, its recorded turns, or a run folder. Default: --memory.",
    ),
]
Which = Annotated[
    str | None,
    Argument(
        metavar="[ID]",
        help="A conversation's, turn's or thread's id, or its start. In a run: an episode's.",
    ),
]
Only = Annotated[
    str,
    Option(help="failed, passed, unjudged or held. In a run: lost, won, error, rejected or trial."),
]
Search = Annotated[str, Option(help="Only what holds all of these words, or this '\"phrase\"'.")]
Tool = Annotated[str, Option(help="Only conversations that call this tool.")]
Since = Annotated[str, Option(help="Only conversations from this day on, such as 2025-01-31.")]
Until = Annotated[str, Option(help="Only conversations up to and on this day.")]
Unfold = Annotated[bool, Option("--unfold", help="Add long texts and routine detail.")]
SOURCE_FLAGS = ("memory", "namespace", "conversations", "verdicts", "score", "schemas")
FOR_CONVERSATIONS = ("tool", "since", "until", *SOURCE_FLAGS)
PROBLEMS_SHOWN = 5


@app.command()
def show(
    run: Where = None,
    episode: Which = None,
    step: Annotated[int | None, Option(help="In a run: only this step.")] = None,
    prompts: Annotated[bool, Option("--prompts", help="In a run: add the prompts.")] = False,
    only: Only = "all",
    search: Search = "",
    tool: Tool = "",
    since: Since = "",
    until: Until = "",
    limit: Annotated[
        int | None, Option(min=0, help="List at most this many, or 0 for all. Of threads: 500.")
    ] = None,
    rules: Annotated[
        bool, Option("--rules", help="List the rules that await a decision, or a run's.")
    ] = False,
    rule: Annotated[str | None, Option(help="One rule, and where it acted or would have.")] = None,
    unfold: Unfold = False,
    verdicts: o.Verdicts = None,
    score: o.Score = None,
    schemas: Schemas = None,
    memory: o.Memory = None,
    namespace: o.Namespace = None,
    conversations: o.Conversations = None,
    json: o.Json = False,
) -> None:
    """Print conversations, rules or a run folder. As text, or as JSON."""
    flags = dict(locals())
    from mpr.debugger.views import Filter, document_text, sections_text

    if episode is None and (step is not None or prompts):
        raise InputError("--step and --prompts are about one episode. Give its id too.")
    if (episode is not None) + rules + (rule is not None) > 1:
        raise InputError("Give an id, --rules or --rule, but only one of them.")
    chosen, source = Filter(only, search, tool, rule or "", since, until), _open(run, flags)
    if episode is None and not rules and rule is None:
        episode = source.named
    document = None if episode is None else source.open(episode)
    if document:
        pages = _pages(document, step, prompts)
        if json:
            print_json(document.json(pages, prompts))
        else:
            print_lines(document_text(document, pages, prompts, unfold))
    elif rules:
        listed = source.rules()
        if json:
            print_json({"rules": [each.json(whole=False) for each in listed]})
        else:
            sections = [part for each in listed for part in each.brief()]
            print_lines([source.rules_heading(listed), *sections_text(sections, unfold)])
    else:
        _list(source, chosen, source.page_size if limit is None else limit, unfold, json)
    _finish(source, (document or source).read_line())


@app.command()
def debug(
    run: Where = None,
    episode: Which = None,
    model: Annotated[
        str | None, Option(help="The model that learns from feedback, or the actor of forks.")
    ] = None,
    base_url: o.BaseUrl = None,
    env: o.Env = None,
    data: o.Data = None,
    verdicts: o.Verdicts = None,
    score: o.Score = None,
    schemas: Schemas = None,
    memory: o.Memory = None,
    namespace: o.Namespace = None,
    conversations: o.Conversations = None,
    by: By = None,
) -> None:
    """Read conversations and decide on rules. It also steps through a run folder."""
    flags = {"model": model, "base_url": base_url, "env": env, "data": data}
    places = {"memory": memory, "namespace": namespace, "conversations": conversations}
    reading = {"verdicts": verdicts, "score": score, "schemas": schemas}
    source = _open(run, flags | places | reading, by)
    opened = source.open(name) if (name := episode or source.named) else None
    if find_spec("textual") is None:
        raise InputError("`mpr debug` needs the debug extra: pip install '.[debug]' in a clone.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError("`mpr debug` needs a terminal (ssh -t). For a pipe, use `mpr show`.")
    from mpr.debugger.app import Debugger

    if error := Debugger(source, opened, flags).run():
        raise error


@app.command()
def report(
    run: Where = None,
    out: Annotated[Path | None, Option(help="The HTML file. Default: beside its source.")] = None,
    only: Only = "all",
    search: Search = "",
    tool: Tool = "",
    rule: Annotated[str, Option(help="Only conversations in which this rule would act.")] = "",
    since: Since = "",
    until: Until = "",
    verdicts: o.Verdicts = None,
    score: o.Score = None,
    schemas: Schemas = None,
    memory: o.Memory = None,
    namespace: o.Namespace = None,
    conversations: o.Conversations = None,
) -> None:
    """Write one HTML file, with charts. It holds conversations and rules, or a run folder."""
    flags = dict(locals())
    from mpr.debugger.report import write_report
    from mpr.debugger.views import Filter

    source = _open(run, flags, only_for_conversations=("rule",))
    path, left_out = write_report(source, Filter(only, search, tool, rule, since, until), out)
    say(str(path))
    if left_out:
        note(f"Note: {left_out}")
    _finish(source, source.read_line())


@app.command()
def impact(
    place: Annotated[
        str | None,
        Argument(metavar="MEMORY", help="A memory, or its recorded turns. Default: --memory."),
    ] = None,
    since: Since = "",
    until: Until = "",
    unfold: Unfold = False,
    memory: o.Memory = None,
    namespace: o.Namespace = None,
    conversations: o.Conversations = None,
    json: o.Json = False,
) -> None:
    """Say what the rules held, and whether that helped."""
    flags = dict(locals())
    from mpr.debugger.sources import ConversationsView
    from mpr.debugger.views import Filter, sections_text

    chosen, source = Filter(since=since, until=until), _open(place, flags)
    if not isinstance(source, ConversationsView):
        raise InputError(f"{place} is a run, which `mpr show` sums up. Name an agent's memory.")
    found = source.impact(chosen.since, chosen.until)
    if json:
        print_json(found.json() | {"problems": source.problems()})
    else:
        print_lines(sections_text(found.overview().sections, unfold))
    _finish(source)


def _open(
    place: str | None,
    flags: Mapping[str, Any],
    by: str | None = None,
    only_for_conversations: tuple[str, ...] = (),
) -> "Source":
    from mpr.runs.folder import HEADER

    path = Path(place or "").expanduser()
    # A recorded turn of format 1 is a run folder too, until its store has been migrated.
    old_turn = path.resolve().match("?" * 24 + "/????-??-??/*")
    is_run = path.name == HEADER or (path / HEADER).exists() or any(path.glob(f"*/{HEADER}"))
    if place and is_run and not old_turn:
        from mpr.debugger.runs import RunView

        if given := [n for n in (*FOR_CONVERSATIONS, *only_for_conversations) if flags.get(n)]:
            raise InputError(f"--{given[0]} applies only to conversations. Leave it out here.")
        return RunView(path)
    from mpr.debugger.sources import open_conversations

    settings = (*SOURCE_FLAGS, "model", "base_url")
    return open_conversations(place, {name: flags.get(name) for name in settings}, by)


def _pages(document: "Document", step: int | None, prompts: bool) -> range:
    if document.continuous and (step is not None or prompts):
        raise InputError("--step or --prompts applies only to a run. Leave it out here.")
    if step is not None and not 1 <= step <= document.end:
        raise InputError(f"Give a --step from 1 to {document.end}, which is the outcome.")
    return range(1, document.end + 1) if step is None else range(step, step + 1)


def _list(source: "Source", chosen: "Filter", limit: int | None, unfold: bool, json: bool) -> None:
    from mpr.debugger.runs import RunView
    from mpr.debugger.views import columns, sections_text

    rule = source.rule(chosen.rule) if chosen.rule else None
    if rule and isinstance(source, RunView):
        if json:
            print_json(rule.json(whole=True))
        else:
            print_lines(sections_text(rule.sections(), unfolded=True))
        return
    found = source.rows(chosen)
    rows = list(islice(found, limit or None))
    more = next(found, None) is not None

    def lines() -> Iterator[str]:
        if isinstance(source, RunView):
            yield from [*sections_text(source.overview(chosen).as_sections(), unfold), ""]
        elif rule:
            yield from [*sections_text(rule.sections(), unfold), ""]
        cells = [(row.id, row.note, row.aside, row.title) for row in rows]
        yield from columns([source.headings, *cells]) if rows else [f"No {source.noun} to list."]

    if json:
        listed = {"rows": [row.data for row in rows], "more": more}
        print_json(source.json() | listed | ({"rule": rule.json(whole=True)} if rule else {}))
    else:
        print_lines(lines())
    if more:
        note(f"Note: these are the first {len(rows):,}. Filter them, or list all with --limit 0.")


def _finish(source: "Source", read: str = "") -> None:
    if read:
        note(read)
    problems = source.problems()
    for each in problems[:PROBLEMS_SHOWN]:
        note(f"Note: {each}")
    if problems[PROBLEMS_SHOWN:]:
        note("Note: there are more problems. `mpr show --json` lists them.")
