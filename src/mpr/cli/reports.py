"""How the commands print what was learned and tested, and what they note for later commands."""

import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from mpr.cli.output import err, note, say
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.backtesting import Tested
    from mpr.memory.learning.backtest import BlockedCall, Reading, Share, Standing, TestedRule
    from mpr.memory.learning.calls.judge import Agreement
    from mpr.memory.learning.calls.prompting import Progress
    from mpr.memory.store.memory import RuleMemory
    from mpr.nodes.learning.context import Learned
    from mpr.rule import Rule, StoredRule

Schemas = Annotated[
    Path | None, Option(help="A JSON list of the tools, in OpenAI's, Anthropic's or MCP's form.")
]

PROBLEMS_SHOWN = 10
BLOCKS_SHOWN = 3
UNCOVERED_SHOWN = 60
_VERDICTS = {True: "passed", False: "failed", None: "no verdict"}


@contextmanager
def progress_bar() -> Iterator["Progress"]:
    """A bar for each stage on a terminal, and a line for each elsewhere."""
    from rich import progress

    columns = (progress.TextColumn("{task.description}"), progress.BarColumn())
    counts = (progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, *counts, console=err, disable=not err.is_terminal) as bar:

        def show(what: str, done: int, total: int) -> None:
            if not done:
                bar.add_task(what, total=total)
                if bar.disable:
                    note(f"{what} ({total}).")
            bar.update(bar.task_ids[-1], completed=done)

        yield show


def remember_shown(memory: "RuleMemory", rules: Iterable["StoredRule"]) -> None:
    """So that `approve` can refuse a rule that has changed since. Without it, that asks more."""
    _write_note(memory, "shown", last_shown(memory) | {rule.id: wording(rule) for rule in rules})


def last_shown(memory: "RuleMemory") -> dict[str, str]:
    """The `wording` of each rule, as a command last printed it for this user."""
    return _read_note(memory, "shown")


def remember_logs(
    memory: "RuleMemory",
    ids: Iterable[str],
    logs: Sequence[str] | None,
    verdicts: Path | None = None,
    score: str | None = None,
) -> None:
    """So that `edit` can test these rules again on the files that they were tested on."""
    paths = [Path(each).expanduser() for each in logs or ()]
    if paths and all(map(os.path.exists, paths)):
        judged = {"verdicts": verdicts and str(verdicts.expanduser().resolve()), "score": score}
        given = {"logs": [str(path.resolve()) for path in paths], **judged}
        _write_note(memory, "logs", _read_note(memory, "logs") | dict.fromkeys(ids, given))


def last_logs(memory: "RuleMemory", id: str) -> dict[str, Any]:
    """Those files, as keywords of `retest`, if they are still there."""
    given = _read_note(memory, "logs").get(id, {})
    files = filter(None, [*given.get("logs", ()), given.get("verdicts")])
    return given if all(map(os.path.exists, files)) else {}


def as_flags(**values: object) -> str:
    given = {name: str(value) for name, value in values.items() if value}
    return " ".join(f"--{name} {shlex.quote(value)}" for name, value in given.items())


def wording(rule: "Rule") -> str:
    from mpr.rule import digest

    return digest([rule.text, rule.effect, rule.action, rule.when])[:16]


def _read_note(memory: "RuleMemory", kind: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_note_file(memory, kind).read_bytes()))
    except (OSError, ValueError):
        return {}


def _write_note(memory: "RuleMemory", kind: str, values: dict[str, Any]) -> None:
    from mpr.files import write_whole

    with suppress(OSError):
        write_whole(_note_file(memory, kind), json.dumps(values).encode(), parents=True)


def _note_file(memory: "RuleMemory", kind: str) -> Path:
    from mpr.config import cache_dir
    from mpr.rule import digest

    place = str(memory.location)
    place = place if "://" in place else str(Path(place).expanduser().resolve())
    return cache_dir() / kind / f"{digest([place, memory.namespace])[:24]}.json"


def note_problems(reading: "Reading") -> None:
    for problem in reading["problems"][:PROBLEMS_SHOWN]:
        note(problem)
    if count := reading["problem_count"]:
        skipped = f"Conversations left out: {reading['skipped']:,}."
        note(f"Problems in the logs: {count:,}. {skipped}")


def say_learned(
    learned: "Learned", with_uncovered: bool = False, with_blocks: bool = False
) -> None:
    if total := learned["failed"] + learned["passed"] + learned["unjudged"]:
        _say_read(total, learned["calls"], learned["together"])
    say_agreement(learned["agreement"])
    if learned["left_out"]:
        say(f"Left out, since a sample is enough to learn from: {learned['left_out']:,}.")
    for rule in learned["rules"]:
        _say_rule(rule)
        blocked = [each for each in learned["blocks"] if each["rule"] == rule["id"]]
        disputed = [each for each in blocked if each["counts"] and each["passed"]]
        _say_blocks((blocked if with_blocks else disputed)[:BLOCKS_SHOWN])
    for advice in learned["advice"]:
        say(f"\n{advice['rule']}  {one_line(advice['text'])}\n  advice, which blocks nothing")
        if advice["lacks"]:
            say(f"  it lacks: {one_line(advice['lacks'])}")
    if any(advice["lacks"] for advice in learned["advice"]):
        say("\nFor results' fields, name logs, or put an `example` result in each tool's schema.")
    if learned["rejected"]:
        say("\nRejected")
    for each in learned["rejected"]:
        texts = (each["text"], each["when"] or "", each["reason"])
        say("  * " + "\n    ".join(one_line(text, 400) for text in texts if text))
        _say_blocks(each["disputed"][:BLOCKS_SHOWN] if each["passage"] else [], "    ")
    if with_uncovered and (uncovered := learned["uncovered"]):
        say("\nThe policy also says this, which no rule covers")
        for sentence in uncovered[:UNCOVERED_SHOWN]:
            say(f"  * {one_line(sentence, 200)}")
        if more := len(uncovered[UNCOVERED_SHOWN:]):
            say(f"  and {more:,} more, which --json lists")
    if not learned["rules"]:
        say(f"\nNo rule that blocks was kept. {learned['why_none']}")
    elif total and not with_blocks:
        say("\nAll the memory's rules together")
        _say_standing(learned["together"])
        if held := learned["held_out"]:
            say(f"The rules learned without {counted(learned['held_out_tasks'], 'task')}, on those")
            _say_standing(held)
    if calls := learned["usage"]["calls"]:
        say(f"\nModel calls: {calls}.")


def say_agreement(agreement: "Agreement") -> None:
    if agreement["compared"]:
        say(
            f"Where there was a verdict already, the model agreed on {agreement['agreed']:,} of "
            f"{agreement['compared']:,}. It passed {agreement['missed_failures']:,} that failed, "
            f"and failed {agreement['false_alarms']:,} that passed."
        )


def say_tested(tested: "Tested", limit: int | None) -> None:
    from mpr.memory.learning.backtest import worst_first

    if examples := tested["examples"]:
        say(f"Example calls: {examples - len(tested['broken_examples'])} of {examples} hold.")
    if not tested["rules"]:
        say("No rule here can block. `mpr learn` and `mpr rules add` make some.")
        return
    if not tested["conversations"]:
        if not examples:
            say("No rule has example calls. Name logs to test the rules on.")
        return
    _say_read(tested["conversations"], tested["calls"], tested["together"])
    if tested["never_called"]:
        say(
            f"Rules name tools that they never call: {one_line(', '.join(tested['never_called']))}."
        )
    by_rule: dict[str, list[BlockedCall]] = defaultdict(list)
    for each in worst_first(tested["blocks"]):
        by_rule[each["rule"]].append(each)
    reasons = {each["rule"]: each["unevaluated"] for each in tested["cannot_tell"]}
    for rule in tested["rules"]:
        _say_rule(rule)
        if reason := reasons.get(rule["id"]):
            say(f"    {one_line(reason, 200)}")
        blocked = by_rule[rule["id"]]
        _say_blocks(blocked[:limit])
        if more := len(blocked) - len(blocked[:limit]):
            say(f"  and {more:,} more, which --all lists")
    say("\nAll rules together")
    _say_standing(tested["together"])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _say_read(conversations: int, calls: int, counts: "Standing") -> None:
    from mpr.conversations.readers import summary_of

    line = summary_of(conversations, calls, counts["failed"] + counts["passed"])
    by_model = counts["model_judged"]
    say(f"{line} Model-judged: {by_model:,}." if by_model else line)


def _say_rule(rule: "TestedRule") -> None:
    when = f" when {rule['when']}" if rule["when"] else ""
    say(f"\n{rule['id']}  {one_line(rule['text'])}")
    say("  " + one_line(f"{rule['effect']} {rule['action'] or 'any tool'}{when}"))
    if rule["passage"]:
        say(f'  policy: "{one_line(rule["passage"], 300)}"')
    _say_standing(rule)


def _say_standing(standing: "Standing") -> None:
    s = standing
    if s["failed"] or s["passed"]:
        by = " (model-judged verdicts)" if s["model_judged"] else ""
        failed = _share(s["failed_stopped"], s["failed"], s["failed_tasks"], s["caught"])
        passed = _share(s["passed_stopped"], s["passed"], s["passed_tasks"], s["false_blocks"])
        say(f"  failed conversations stopped  {failed}{by}")
        say(f"  passed conversations stopped  {passed}{by}")
    if s["unjudged"]:
        say(f"  stopped, with no verdict      {s['unjudged_stopped']:,} of {s['unjudged']:,}")
    if s["unevaluated"]:
        say(f"  calls blocked since a condition could not be evaluated: {s['unevaluated']:,}")
    if s["cannot_tell"]:
        say(f"  cannot tell, since the record lacks a fact: {counted(s['cannot_tell'], 'call')}")


def _share(stopped: int, total: int, tasks: int, share: "Share") -> str:
    if not total:
        return "none to test on"
    interval = f"{share['value']:.1%}, 95% interval {share['low']:.0%} to {share['high']:.0%}"
    spread = f", in {counted(tasks, 'task')}" if tasks else ""
    return f"{stopped:,} of {total:,} ({interval}){spread}"


def _say_blocks(blocked: Sequence["BlockedCall"], indent: str = "  ") -> None:
    for block in blocked:
        notes = [_VERDICTS[block["passed"]] + (", model-judged" if block["model_judged"] else "")]
        if block["status"] != "ok":
            fate = "failed" if block["status"] == "failed" else f"was {block['status']}"
            notes.append(f"not counted: the call {fate}")
        if block["mark"] is not None:
            notes.append(f"marked {'right' if block['mark'] else 'wrong'}")
        where = f"{block['conversation']}, {block['call']} ({'; '.join(notes)})"
        say(f"{indent}- {one_line(where)}")
        if block["unevaluated"]:
            say(f"{indent}    {one_line(block['unevaluated'])}")
        for name, value in block["facts"].items():
            say(f"{indent}    {one_line(f'{name} = {json.dumps(value, ensure_ascii=False)}', 200)}")
