"""The live display of a run, and its closing table."""

import sys
from collections.abc import Iterable
from typing import Any, Self

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.prompt import Prompt

from mpr.cli.output import err, note, print_table, say
from mpr.memory.rules.power import in_order
from mpr.nodes.context import Context
from mpr.records import Episode, Json, Usage
from mpr.rule import StoredRule
from mpr.runs.folder import Summary
from mpr.runs.runner import Watcher
from mpr.text import one_line


class LiveWatcher(Watcher):
    """One live line on a terminal. Elsewhere, a line for each phase and each attempt."""

    def __init__(self, context: Context | None = None) -> None:
        self._context = context
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[counts]}", markup=False),
            TimeElapsedColumn(),
            console=err,
            transient=True,
            disable=not err.is_terminal,
        )
        self._bar = self._progress.add_task("starting", total=None, counts="")
        self._won = self._tasks = self._steps = self._ended_steps = self._episodes = 0
        self._folder = ""

    def __enter__(self) -> Self:
        for chat in (self._context.actor, self._context.distiller) if self._context else ():
            if chat is not None and not isinstance(chat, str):
                chat.warm()  # A download shows its own progress.
        self._progress.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._progress.stop()
        if kind is not None and self._folder:
            what = "Interrupted" if kind is KeyboardInterrupt else "Stopped"
            note(f"{what}. To go on, repeat the command with --out {self._folder}")

    def began(self, summary: Summary) -> None:
        self._won, self._tasks, self._folder = summary.won, summary.tasks, summary.run
        self._steps = self._ended_steps = summary.environment_steps
        self._episodes = summary.episodes
        resumed = f", resumed after {summary.episodes} episodes" if summary.episodes else ""
        note(f"{summary.actor} on {summary.tasks} tasks of {summary.label}{resumed}: {summary.run}")

    def phase(self, name: str) -> None:
        self._progress.update(self._bar, description=name)
        if not err.is_terminal:
            note(name)

    def step(self) -> None:
        self._steps += 1
        self._show()

    def episode(self, episode: Episode) -> None:
        # Episodes on other machines report no steps until they end.
        self._ended_steps += len(episode["steps"])
        attempt = episode["kind"] == "attempt"
        self._episodes += attempt and episode["outcome"] != "error"
        self._won += attempt and episode["outcome"] == "won"
        self._show()
        if attempt and not err.is_terminal:
            stop = "error" if episode["outcome"] == "error" else episode["stop"]
            note(f"  {episode['id']}  {stop} after {len(episode['steps'])} steps")

    def review(self, question: Json) -> Any:
        if not (sys.stdin.isatty() and err.is_terminal):
            note(f"{len(question['rules'])} rules await `mpr rules approve`.")
            return "none"
        self._progress.stop()
        answer: dict[str, list[str]] = {"approve": [], "retire": [], "skip": []}
        for rule in question["rules"]:
            note(f"\n{rule['id']}  {one_line(rule['text'])}\n  {_effect(rule)}\n  {rule['reason']}")
            answer[Prompt.ask("", console=err, choices=list(answer), default="skip")] += [
                rule["id"]
            ]
        self._progress.start()
        return {"approve": answer["approve"], "retire": answer["retire"]}

    def _show(self) -> None:
        steps = max(self._steps, self._ended_steps)
        counts = f"won {self._won}/{self._tasks}, {self._episodes} episodes, {steps:,} steps"
        self._progress.update(self._bar, total=self._tasks, completed=self._won, counts=counts)


def print_summary(summary: Summary) -> None:
    rows: list[tuple[str, object]] = [("won", share(summary.won, summary.tasks))]
    if summary.episodes > summary.tasks:
        rows.append(("won at the first attempt", share(summary.won_first, summary.tasks)))
    rows += [
        ("episodes", summary.episodes),
        ("errors", summary.errors),
        ("steps", f"{summary.steps:,}"),
        ("steps with no choice left", share(summary.forced_steps, summary.steps)),
    ]
    if summary.environment_steps > summary.steps:
        rows.append(("steps with trials and replays", f"{summary.environment_steps:,}"))
    rows += [(role, _usage(usage)) for role, usage in summary.usage.items()]
    rows.append(("rules", f"{summary.rules}, of which {summary.enforced} enforced"))
    if summary.rejected_proposals:
        rows.append(("proposals rejected", summary.rejected_proposals))
    print_table("", [summary.actor, summary.label], rows)
    if "distiller" in summary.usage and summary.rejected_proposals and not summary.rules:
        note("Note: the distiller wrote no usable rule. Name a more capable model for it.")
    say(f"Step through it: mpr debug {summary.run}")


def print_rules(title: str, rules: Iterable[StoredRule]) -> None:
    rows = [(rule.text, rule.source, rule.status) for rule in in_order(rules)]
    print_table(title, ["rule", "source", "status"], rows)


def share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / whole:.0%})" if whole else "0"


def _usage(usage: Usage) -> str:
    read, written, cost = usage["input_tokens"], usage["output_tokens"], usage["cost"]
    tokens = "tokens unknown" if None in (read, written) else f"{read:,} + {written:,} tokens"
    return (
        f"{usage['calls']:,} calls, {tokens}, cost {'unknown' if cost is None else f'{cost:.4g}'}"
    )


def _effect(rule: Json) -> str:
    return one_line(
        f"{rule['effect']} {rule['action'] or 'any action'} when {rule['when'] or 'always'}"
    )
