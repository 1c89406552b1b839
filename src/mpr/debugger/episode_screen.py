"""Stepping through an episode, alone or beside another."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal

from mpr.debugger.episode_view import EpisodeView
from mpr.debugger.fork_screen import ForkScreen
from mpr.debugger.lines import OUTCOME_TONES, count, ending, line, section
from mpr.debugger.rule_screen import RuleScreen
from mpr.debugger.run_view import RunView
from mpr.debugger.screens import Choice, Page, View
from mpr.debugger.why_screen import WhyScreen
from mpr.debugger.widgets import STYLES, Pane, Picker, cell

Side = tuple[RunView, EpisodeView]


class EpisodeScreen(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("n", "trouble(1)", "trouble"),
        Binding("N", "trouble(-1)", show=False),
        Binding("H", "switch(-1)", show=False),
        Binding("L", "switch(1)", show=False),
        Binding("p", "prompt", "prompt"),
        Binding("w", "why", "why"),
        Binding("x", "experiment", show=False),
        Binding("B", "blamed", show=False),
        Binding("r", "rules", "rules"),
        Binding("c", "compare", "compare"),
        Binding("f", "fork", "fork"),
        Binding("escape", "back", "back"),
    ]

    def __init__(
        self, view: RunView, episode: EpisodeView, page: int = 1, order: Sequence[str] = ()
    ) -> None:
        """`order` is the episodes that H and L go through."""
        super().__init__()
        self.view, self.episode, self.first = view, episode, page
        self.order = order if episode.id in order else [row["id"] for row in view.rows()]
        self.on_switch: Callable[[str], None] = lambda episode: None

    def body(self) -> ComposeResult:
        with Container(classes="split"):
            yield Picker(lambda index, width: _entry(self.episode, index + 1, width))
            yield Pane()

    @property
    def page(self) -> int:
        return self.picker.index + 1

    def on_mount(self) -> None:
        self.picker.fill(self.episode.end, self.first - 1)

    def on_picker_moved(self) -> None:
        episode = self.episode
        self.head(episode.goal, Text.assemble(f"{episode.title(self.page)} · ", _about(episode)))
        self.query_one(Pane).show(episode.page(self.page))

    def action_trouble(self, direction: int) -> None:
        if page := self.episode.next_trouble(self.page, direction):
            self.picker.go(page - 1)
        else:
            self.tell("No loop, failed action, rejection or unreadable reply in this episode.")

    def action_switch(self, by: int) -> None:
        known = self.episode.id in self.order
        index = self.order.index(self.episode.id) + by if known else 0
        if 0 <= index < len(self.order):
            self.attempt(lambda: self._switch(self.order[index]))
        else:
            self.tell("That was the last episode." if by > 0 else "That was the first episode.")

    def action_prompt(self) -> None:
        if prompts := self.episode.prompts(self.page):
            heading = f"{self.episode.title(self.page)}: the exact prompt and the raw reply"
            self.app.push_screen(Page(heading, prompts, at_end=True))
        else:
            self.tell("No model call was recorded here.")

    def action_why(self) -> None:
        self.picker.go(self.episode.end - 1)

    def action_blamed(self) -> None:
        if step := self.episode.blamed:
            self.picker.go(step - 1)
        else:
            self.tell("No experiment or reflection blames a single step of this episode.")

    def action_experiment(self) -> None:
        def ended(found: bool | None) -> None:
            if found:
                self.episode.reread()
                self.action_why()

        self.app.push_screen(WhyScreen(self.episode), ended)

    def action_rules(self) -> None:
        open_rules(self, self.view, self.episode.rules_on(self.page))

    def action_compare(self) -> None:
        view, own = self.view, self.episode.episode
        same = [row for row in view.rows() if row["task"] == own["task"]]
        rows = [row for row in same if row["id"] != own["id"]]
        if original := view.original():
            self._beside(original)
        elif (fork := view.winning_fork(self.episode)) and (
            not rows or self.page == self.episode.end
        ):
            self.app.push_screen(CompareScreen((view, self.episode), fork))
        elif len(rows) == 1:
            self.attempt(lambda: self._beside((view, view.episode(rows[0]["id"]))))
        elif rows:
            lines = [
                line(
                    f"attempt {row['attempt']}",
                    f"{ending(row['outcome'], row['stop'])}, after {count(row['steps'], 'step')}",
                    OUTCOME_TONES[row["outcome"]],
                )
                for row in rows
            ]

            def chosen(index: int) -> None:
                other = view.episode(rows[index]["id"])
                self.app.switch_screen(CompareScreen((view, other), (view, self.episode)))

            self.app.push_screen(Choice(f"Compare {self.episode.name} with", lines, chosen))
        else:
            self.tell("This task has no other attempt. Press f to fork this one.")

    def action_fork(self) -> None:
        def forked(path: Path | None) -> None:
            if path is not None:
                fork = RunView(path)
                sides = (self.view, self.episode), (fork, fork.episode(next(iter(fork.run.rows))))
                self.app.push_screen(CompareScreen(*sides))
                self.tell(f"Saved as {path}")

        self.attempt(lambda: self.app.push_screen(ForkScreen(self.episode, self.page), forked))

    def _beside(self, other: Side) -> None:
        self.app.push_screen(CompareScreen(other, (self.view, self.episode)))

    def _switch(self, id_: str) -> None:
        self.episode = self.view.episode(id_)
        self.picker.fill(self.episode.end, 0)
        self.on_switch(id_)


class CompareScreen(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("d", "difference", "first difference"),
        Binding("escape", "back", "back"),
    ]

    def __init__(self, left: Side, right: Side) -> None:
        super().__init__()
        self.sides, self.episodes = (left, right), (left[1], right[1])
        self.difference = left[1].first_difference(right[1])

    def body(self) -> ComposeResult:
        yield Picker(self._row)
        with Horizontal():
            yield Pane()
            yield Pane()

    def on_mount(self) -> None:
        found = f"first differ at step {self.difference}" if self.difference else "are the same"
        self.head(f"{self.episodes[0].goal} · The steps {found}.")
        self.picker.fill(max(each.end for each in self.episodes), (self.difference or 1) - 1)

    def on_picker_moved(self) -> None:
        page = self.picker.index + 1
        for pane, (view, episode) in zip(self.query(Pane), self.sides, strict=True):
            name = f"fork ({view.name})" if "parent" in view.run.header else episode.name
            tone = STYLES[OUTCOME_TONES[episode.episode["outcome"]]]
            pane.border_title = Text.assemble((episode.ending, tone), f" · {name}")
            over = [section("Ended", [line("", f"after {count(episode.end - 1, 'step')}", "dim")])]
            # What the two did is the point here, so it comes first.
            parts = episode.page(page) if page <= episode.end else over
            pane.show(sorted(parts, key=lambda part: part.title not in ("Did", "Result")))

    def on_picker_chosen(self) -> None:
        self.app.push_screen(EpisodeScreen(*self.sides[1], self.picker.index + 1))

    def action_difference(self) -> None:
        self.picker.go((self.difference or 1) - 1)

    def _row(self, index: int, width: int) -> Text:
        half = (width + 1) // 2
        row = Text.assemble(*(_entry(each, index + 1, half - 1) + " " for each in self.episodes))
        row.right_crop(1)
        if self.difference is None or index + 1 < self.difference:
            row.stylize(STYLES["dim"])
        return row


def open_rules(screen: View, view: RunView, first: Sequence[str] = ()) -> None:
    def visit(episode: str, step: int) -> None:
        screen.app.push_screen(EpisodeScreen(view, view.episode(episode), step))

    if view.rules:
        screen.app.push_screen(RuleScreen(view, first, visit))
    else:
        screen.tell("This run had no rules.")


def _about(episode: EpisodeView) -> Text:
    tone = STYLES[OUTCOME_TONES[episode.episode["outcome"]]]
    return Text.assemble((episode.ending, tone), (f" · {episode.name}", STYLES["dim"]))


def _entry(episode: EpisodeView, page: int, width: int) -> Text:
    if page > episode.end:
        return cell("", width)
    entry = episode.entry(page)
    number = "end" if page == episode.end else str(page)
    trouble = cell(f" {entry.label}", min(len(entry.label) + 1, width // 2), STYLES["warn"])
    action = cell(entry.text, width - 4 - trouble.cell_len, STYLES[entry.tone])
    return Text.assemble((f"{number:>3} ", STYLES["dim"]), action, trouble)
