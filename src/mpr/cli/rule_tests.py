"""`mpr rules test`: replay the rules over logs."""

import json
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mpr.cli import options as o
from mpr.cli.output import note, print_json, say
from mpr.cli.rule_options import Json, Memory, Namespace, open_memory
from mpr.cli.standings import counted, note_problems, say_rule, say_standing
from mpr.errors import InputError
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.memory.learning.history import BlockedCall
    from mpr.memory.learning.reports import Tested

app = typer.Typer()

BLOCKS_SHOWN = 3
_RUNS = {True: "passed", False: "failed", None: "no verdict"}


@app.command("test")
def try_rules(
    logs: Annotated[
        list[Path] | None, typer.Argument(help="Files or folders. With none, only examples run.")
    ] = None,
    memory: Memory = None,
    namespace: Namespace = None,
    max_false_blocks: Annotated[
        float | None, typer.Option(help="Exit with 1 if over this share of passed runs is stopped.")
    ] = None,
    verdicts: o.Verdicts = None,
    score: o.Score = None,
    everything: Annotated[bool, typer.Option("--all", help="List every blocked call.")] = False,
    as_json: Json = False,
) -> None:
    """Show what the rules would have done on logs, and run their examples. Nothing is written."""
    from mpr.backtesting import backtest

    if max_false_blocks is not None and not 0 <= max_false_blocks <= 1:
        raise InputError("--max-false-blocks is a share from 0 to 1, so write 5% as 0.05.")
    store = open_memory(memory, namespace, frozen=True)
    tested = backtest(logs or None, store, verdicts=verdicts, score=score)
    note_problems(tested)
    stopped, passed = tested["together"]["passed_stopped"], tested["together"]["passed"]
    if max_false_blocks is not None and not passed:
        raise InputError(
            "--max-false-blocks needs logs with passed runs. Name some, or give their verdicts "
            "with --score or --verdicts."
        )
    if as_json:
        print_json(tested)
    else:
        _show(tested, bool(logs), None if everything else BLOCKS_SHOWN)
    failures = list(tested["broken_examples"])
    if max_false_blocks is not None and stopped / passed > max_false_blocks:
        limit = f"{100 * max_false_blocks:g}%"
        failures.append(f"The rules stop {stopped:,} of {passed:,} passed runs, over {limit}.")
    for failure in failures:
        note(f"Failed: {one_line(failure)}")
    if failures:
        raise typer.Exit(1)


def _show(tested: "Tested", with_logs: bool, limit: int | None) -> None:
    if examples := tested["examples"]:
        say(f"Example calls: {examples - len(tested['broken_examples'])} of {examples} hold.")
    if not tested["rules"]:
        say("No rule in this memory can block. `mpr learn` and `mpr rules add` make some.")
        return
    if not with_logs:
        if not examples:
            say("No rule has example calls. Name logs to test the rules on.")
        return
    say(
        f"Tried {counted(len(tested['rules']), 'rule')} on {counted(tested['calls'], 'call')} in "
        f"{counted(tested['conversations'], 'conversation')}."
    )
    if tested["unjudged"]:
        say(f"Conversations with no verdict: {tested['unjudged']:,}.")
    if tested["partial"]:
        say(f"Left out, since their earlier turns have expired: {tested['partial']:,}.")
    by_rule: dict[str, list[BlockedCall]] = defaultdict(list)
    # False blocks first: they are what a person has to judge.
    for each in sorted(tested["blocks"], key=lambda b: (not b["counts"], not b["passed"])):
        by_rule[each["rule"]].append(each)
    for rule in tested["rules"]:
        say_rule(rule)
        blocked = by_rule[rule["id"]]
        for each in blocked[:limit]:
            _say_block(each)
        if more := len(blocked) - len(blocked[:limit]):
            say(f"  and {more:,} more, which --all lists")
    say("\nAll rules together")
    say_standing(tested["together"])


def _say_block(block: "BlockedCall") -> None:
    notes = [_RUNS[block["passed"]]]
    if block["status"] != "ok":
        notes.append(f"not counted: the call was {block['status']}".replace("was failed", "failed"))
    if block["mark"] is not None:
        notes.append(f"marked {'right' if block['mark'] else 'wrong'}")
    say("  - " + one_line(f"{block['conversation']}, {block['call']} ({'; '.join(notes)})"))
    if block["unevaluated"]:
        say(f"      {one_line(block['unevaluated'])}")
    for name, value in block["facts"].items():
        say("      " + one_line(f"{name} = {json.dumps(value, ensure_ascii=False)}", 200))
