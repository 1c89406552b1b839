"""How `mpr learn` and `mpr rules test` print what rules did on logs."""

from typing import TYPE_CHECKING

from mpr.cli.output import note, say
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.memory.learning.history import Share, Standing
    from mpr.memory.learning.reports import Reading, TestedRule

PROBLEMS_SHOWN = 10


def note_problems(reading: "Reading") -> None:
    for problem in reading["problems"][:PROBLEMS_SHOWN]:
        note(problem)
    if count := reading["problem_count"]:
        skipped = f"Conversations left out: {reading['skipped']:,}."
        note(f"Problems in the logs: {count:,}. {skipped}")


def say_rule(rule: "TestedRule") -> None:
    when = f" when {rule['when']}" if rule["when"] else ""
    say(f"\n{rule['id']}  {one_line(rule['text'])}")
    say("  " + one_line(f"{rule['effect']} {rule['action'] or 'any tool'}{when}"))
    say_standing(rule)


def say_standing(standing: "Standing") -> None:
    s = standing
    failed = _runs(s["failed_stopped"], s["failed"], s["failed_tasks"], s["caught"])
    passed = _runs(s["passed_stopped"], s["passed"], s["passed_tasks"], s["false_blocks"])
    say(f"  failed runs stopped  {failed}\n  passed runs stopped  {passed}")
    if s["unjudged_stopped"]:
        say(f"  runs with no verdict stopped: {s['unjudged_stopped']:,}")
    if s["unevaluated"]:
        say(f"  calls blocked since a condition could not be evaluated: {s['unevaluated']:,}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _runs(stopped: int, total: int, tasks: int, share: "Share") -> str:
    if not total:
        return "none to test on"
    interval = f"{share['value']:.1%}, 95% interval {share['low']:.0%} to {share['high']:.0%}"
    return f"{stopped:,} of {total:,} ({interval})" + f", in {counted(tasks, 'task')}" * bool(tasks)
