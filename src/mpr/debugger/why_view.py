"""Why an episode was lost: what an experiment found, what was blocked, and the signs of failure."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpr.debugger.lines import Line, count, folded, line, logic, spent, stand_in, steps_named
from mpr.debugger.step_view import StepView
from mpr.records import Episode, Signal
from mpr.runs.findings import Cause, Finding

SIGNALS_SHOWN = 2


class Block(NamedTuple):
    """An action that the agent asked for, or that involves what the task names, and never took."""

    action: str
    rule: str
    steps: list[int]


def blocks_in(episode: Episode, steps: Sequence[StepView]) -> list[Block]:
    """Those of `forbid` rules first: a `prefer` only ever puts an action off."""
    taken = {step["action"] for step in episode["steps"]}
    untaken = {action for signal in episode["signals"] if (action := _untaken(signal))}
    found: dict[tuple[str, str], set[int]] = {}
    for number, view in enumerate(steps, 1):
        for each in view.tries:
            if each["rejection"] and (rule := each["rejection"]["rule"]):
                found.setdefault((each["action"] or "", rule), set()).add(number)
        for action in untaken.intersection(view.situation.offered or ()):
            if rule := view.blocker(action):
                found.setdefault((action, rule), set()).add(number)
    blocks = [Block(*key, sorted(at)) for key, at in found.items() if key[0] not in taken]
    return sorted(blocks, key=lambda each: (_prefers(episode, each.rule), each.steps, each.action))


def block_lines(episode: Episode, blocks: list[Block], cause: Cause | None) -> Iterator[Line]:
    by_rule: dict[str, list[Block]] = {}
    for each in blocks:
        by_rule.setdefault(each.rule, []).append(each)
    minor = [id_ for id_ in by_rule if _prefers(episode, id_)]
    minor = minor if len(minor) < len(by_rule) else []
    if cause:
        minor = [id_ for id_ in by_rule if id_ != cause["rule"]]
    for id_ in sorted(by_rule, key=minor.__contains__):
        lines = [
            line("blocked", f"`{each.action}` at {steps_named(each.steps)}", "bad")
            for each in by_rule[id_]
        ]
        text = episode["rules"][id_]["text"] if id_ in episode["rules"] else ""
        lines.append(line("by rule", f"{id_}  {text}", "", id_))
        yield from folded(lines) if id_ in minor else lines
    if minor:
        actions = count(sum(len(by_rule[id_]) for id_ in minor), "other action")
        yield stand_in("folded", f"{actions}, blocked by {count(len(minor), 'rule')}")


def signal_lines(episode: Episode, blocks: list[Block]) -> Iterator[Line]:
    """The learner's record calls an action that was never taken ignored, even if it was blocked."""
    blocked = {each.action for each in blocks}
    seen: Counter[str] = Counter()
    for each in episode["signals"]:
        if _untaken(each) not in blocked:
            kind = each["kind"].replace("_", " ")
            seen[kind] += 1
            shown = [line(f"step {each['step']}", f"{kind}: {each['detail']}")]
            yield from folded(shown) if seen[kind] > SIGNALS_SHOWN else shown
    if more := [f"{n - SIGNALS_SHOWN} more {k}" for k, n in seen.items() if n > SIGNALS_SHOWN]:
        yield stand_in("folded", ", ".join(more))


def finding_lines(episode: Episode, finding: Finding) -> Iterator[Line]:
    if finding["causes"]:
        yield from _cause(episode, finding, finding["causes"][0])
    else:
        yield line("experiment", _no_cause(finding), "strong")
    for each in finding["causes"][1:]:
        again = f", and {each['replays_won']} of {each['replays']} replays" * bool(each["replays"])
        won = f"Without it this is won too{again}."
        yield line("less likely", f"{each['rule']}  {each['text']} {won}", "dim", each["rule"])
    if untried := finding["untried"]:
        why = finding["stop"] or "Raise --max-forks."
        yield line("not tried", f"{count(len(untried), 'rule')} that acted. {why}", "warn")
    elif finding["stop"]:
        yield line("cut short", finding["stop"], "warn")
    cleared = f"{count(len(finding['cleared']), 'rule')} cleared"
    cost = f"; {spent(finding['usage'])}" if finding["usage"]["calls"] else ""
    played = f"{count(len(finding['forks']), 'fork')} by {finding['actor']}"
    yield line("tried", f"{played}, {cleared}{cost}", "dim")


def _cause(episode: Episode, finding: Finding, cause: Cause) -> Iterator[Line]:
    id_, step = cause["rule"], cause["step"]
    yield line("lost to", f"{id_}  {cause['text']}", "strong", id_)
    if rule := episode["rules"].get(id_):
        yield line("", logic(rule["effect"], rule["action"], rule["when"]), "code")
    was = [f"`{each['action']}`" for each in episode["steps"][step - 1 : step]]
    did = f"The agent chose {was[0] if was else 'nothing'}"
    if cause["blocked"]:
        yield line(f"step {step}", f"It blocked `{cause['instead']}`. {did}.", "bad")
    else:
        yield line(f"step {step}", f"{did}, and without the rule `{cause['instead']}`.", "bad")
    won = f"Without it from that step on, the task is won in {count(cause['steps'], 'step')}."
    yield line("experiment", won, "good")
    if cause["replays"] and finding["replays"]:
        off, on = (f"{each['replays_won']} of {each['replays']}" for each in (cause, finding))
        luck = (
            cause["replays_won"] / cause["replays"] <= finding["replays_won"] / finding["replays"]
        )
        doubt = " So the fork's win may be luck." * luck
        text = f"{off} won without it, and {on} with it.{doubt}"
        yield line("replays", text, "warn" if luck else "")


def _no_cause(finding: Finding) -> str:
    if not finding["cleared"]:
        return "No fork was finished." if finding["untried"] else "No rule changed any choice."
    together = {
        True: " It is won without all of them.",
        False: " It is lost without all of them too.",
        None: "",
    }[finding["won_without_all"]]
    return f"It is still lost without any one of the rules that were tried.{together}"


def _prefers(episode: Episode, id_: str) -> bool:
    return id_ in episode["rules"] and episode["rules"][id_]["effect"] == "prefer"


def _untaken(signal: Signal) -> str | None:
    """A signal holds its action only inside its sentence."""
    return signal["detail"][1:].rpartition("`")[0] if signal["kind"] == "ignored" else None
