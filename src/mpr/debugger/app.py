"""`mpr debug`: a list, a reader and a rule page over any source, and two episodes side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any, ClassVar, cast

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widgets import Input, Static

from mpr.debugger import forms
from mpr.debugger.chats import Chat
from mpr.debugger.episodes import EpisodeView
from mpr.debugger.review import Ruling, TestedRule
from mpr.debugger.runs import RunView
from mpr.debugger.screens import Page, View, keys
from mpr.debugger.sources import ConversationsView
from mpr.debugger.views import (
    MARKS,
    TONES,
    Document,
    Filter,
    Line,
    Progress,
    Row,
    RuleView,
    Section,
    Source,
    count,
    line,
    section,
)
from mpr.debugger.widgets import STYLES, Pane, Say, cell, counting, holds, work
from mpr.errors import MprError
from mpr.text import one_line

Side = tuple[RunView, EpisodeView]
MAX_MARKS, FIRST_ROWS, PAGES_IN_VIEW = 12, 100, 40


class Debugger(App[Exception | None]):
    """It ends with the error that kept it from opening, if one did."""

    TITLE = "mpr debug"
    CSS_PATH = Path(__file__).with_name("assets") / "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (110, "-wide")]  # noqa: RUF012

    def __init__(
        self, source: Source, opened: Document | None = None, flags: Mapping[str, Any] = {}
    ) -> None:
        """`flags` are the user's settings for forks, such as `model`."""
        super().__init__()
        self.source, self.opened, self.flags = source, opened, flags

    async def on_mount(self) -> None:
        source, listing = self.source, ListScreen(self.source)
        await self.push_screen(listing)
        if self.opened:
            self.push_screen(Reader(source, self.opened, listing=listing))
        elif isinstance(source, RunView) and source.run.rows and (original := source.original()):
            self.push_screen(CompareScreen(original, source.first()))

    def action_help(self) -> None:
        screens: dict[str, type[View]] = {"Everywhere": View, "The list": ListScreen}
        screens |= {"Reading": Reader, "Rules": RuleScreen}
        sections = []
        for title, screen in screens.items():
            lines = [
                line(self.get_key_display(each), each.tooltip)
                for each in cast(list[Binding], screen.BINDINGS)
                if each.tooltip and self.screen.check_action(each.action.partition("(")[0], ())
            ]
            sections.append(section(title, lines))
        self.push_screen(Page(self.source, "Keys", lambda _: sections))


class ListScreen(View):
    """A long list is shown while the rest of it is being read."""

    AUTO_FOCUS = "Picker"
    BINDINGS: ClassVar[list[BindingType]] = keys(
        ("slash", "search", "search", 'search for words, or for "a phrase" in double quotes'),
        ("f", "filter", "filter", "filter by outcome"),
        ("F", "narrow", "more", "filter by tool, rule and date"),
        ("o", "overview", "overview", "totals and trends"),
        ("r", "rules", "rules", "the rules"),
        ("exclamation_mark", "problems", "", "what could not be read"),
    )

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.search = Input(placeholder='Search for words, or "a phrase"', compact=True)
        self.chosen, self.wanted, self.headline = Filter(), source.page_size, ""
        self.rows: list[Row] = []
        self.groups: list[list[Row]] = []
        self.column = self.marks = 0

    def body(self) -> ComposeResult:
        self.search.display = False
        yield from (self.search, self.picker, Static(id="selected"))

    @property
    def selected(self) -> Row | None:
        rows = self.groups[self.picker.index] if self.groups else []
        return rows[min(self.column, len(rows) - 1)] if rows else None

    def on_mount(self) -> None:
        self.list_rows(self.chosen)
        self._poller = self.set_interval(1, self._poll)

    def on_screen_resume(self) -> None:
        self._poll()

    def on_picker_moved(self) -> None:
        text = Text(f"No {self.source.noun} to list. Esc clears the search and the filters.")
        if row := self.selected:
            text = Text.assemble(
                f"{row.about}\n", (one_line(f"{row.id} · {row.aside}"), STYLES["dim"])
            )
        self.query_one("#selected", Static).update(text)
        if len(self.rows) == self.wanted and self.picker.index == len(self.groups) - 1:
            self.wanted *= 2
            self.list_rows(self.chosen)

    def on_picker_chosen(self) -> None:
        source, push = self.source, self.app.push_screen
        if row := self.selected:
            self.attempt(lambda: push(Reader(source, source.open(row), listing=self)))

    def on_input_changed(self) -> None:
        self.list_rows(replace(self.chosen, search=self.search.value))

    def on_input_submitted(self) -> None:
        self.picker.focus()

    def select(self, id_: str) -> None:
        for index, rows in enumerate(self.groups):
            for column, row in enumerate(rows):
                if row.id == id_:
                    self.column = column
                    self.picker.go(index)

    def action_search(self) -> None:
        self.search.display = True
        self.search.focus()

    def action_back(self) -> None:
        """Clears the search or, if there is none, the filters."""
        if not self.search.display:
            self.list_rows(Filter())
        self.search.value, self.search.display = "", False
        self.picker.focus()

    def action_sideways(self, by: int) -> None:
        last = len(self.groups[self.picker.index]) - 1 if self.groups else 0
        self.column = max(0, min(min(self.column, last) + by, last))
        self.picker.go(self.picker.index)

    def action_filter(self) -> None:
        names = self.source.filters
        only = names[(names.index(self.chosen.only) + 1) % len(names)]
        self.list_rows(replace(self.chosen, only=only))

    def action_narrow(self) -> None:
        source = cast(ConversationsView, self.source)
        self.attempt(
            lambda: self.app.push_screen(
                forms.FilterForm(source, self.chosen),
                lambda new: self.list_rows(new or self.chosen),
            )
        )

    def action_overview(self) -> None:
        def sections(progress: Progress) -> list[Section]:
            return self.source.overview(self.chosen, progress).as_sections()

        self.app.push_screen(Page(self.source, self.source.name, sections))

    def action_rules(self) -> None:
        self.app.push_screen(RuleScreen(self.source))

    def action_problems(self) -> None:
        lines = [line("", each, "warn") for each in self.source.problems()]
        found = section(count(len(lines), "problem"), lines)
        self.app.push_screen(Page(self.source, self.source.name, lambda _: [found]))

    def list_rows(self, chosen: Filter) -> None:
        self.chosen, source, wanted = chosen, self.source, self.wanted
        rows: list[Row] = []

        def job(say: Say) -> str:
            for row in islice(source.rows(chosen, counting(lambda _: say(" so far"))), wanted):
                rows.append(row)
                if len(rows) == FIRST_ROWS and not self.rows:
                    say(" so far")
            say("")
            return source.headline()

        def done(headline: str) -> None:
            self.headline = f" · {headline}"
            self._show(rows, ", and more below" if len(rows) == wanted else "")

        def failed(error: Exception) -> None:
            if self.headline:
                self.tell(error)
            else:
                self.app.exit(error)

        self.head(source.name + self.headline, f"{chosen}: reading…")
        work(self, job, done, lambda state: self._show(list(rows), state), failed)

    def row(self, index: int, width: int) -> Text:
        rows, here = self.groups[index], index == self.picker.index
        column = min(self.column, len(rows) - 1) if here else len(rows) - 1
        first, marks = max(0, column - MAX_MARKS + 1), Text()
        for place, row in enumerate(rows[first : first + MAX_MARKS], first):
            chosen = " reverse" if here and place == column and self.marks > 1 else ""
            marks.append(MARKS[row.outcome], STYLES[TONES[row.outcome]] + chosen).append(" ")
        marks.truncate(2 * self.marks, pad=True)
        row, room = rows[column], width - 2 * self.marks - 19
        aside = room // 3 if room > 80 else 0
        note = cell(row.note, 18, STYLES[TONES[row.outcome]])
        title = cell(row.title, room - aside)
        return Text.assemble(
            title, " ", marks, note, (f" {row.aside}" if aside else "", STYLES["dim"])
        )

    def _show(self, rows: list[Row], state: str) -> None:
        """The cursor stays on its line, if that is still listed."""
        here = self.selected and self.selected.group
        self.rows, self.groups = rows, [list(g) for _, g in groupby(rows, lambda row: row.group)]
        self.marks = min(max(map(len, self.groups), default=0), MAX_MARKS)
        index = next((n for n, group in enumerate(self.groups) if group[0].group == here), 0)
        self.picker.fill(len(self.groups), index)
        status = Text(f"{self.chosen}: {count(len(rows), self.source.noun)}{state}", STYLES["dim"])
        if problems := self.source.problems():
            status.append(f" · ! shows {count(len(problems), 'problem')}", STYLES["warn"])
        self.head(self.source.name + self.headline, status)

    def _poll(self) -> None:
        try:
            if self.source.refresh():
                self.list_rows(self.chosen)
        except MprError as error:
            self._poller.stop()
            self.tell(error)


class Reader(View):
    BINDINGS: ClassVar[list[BindingType]] = keys(
        ("n", "next(1)", "next", "the next match or trouble, and N the one before"),
        ("N", "next(-1)", "", ""),
        ("L", "switch(1)", "", "the next in the list, and H the one before"),
        ("H", "switch(-1)", "", ""),
        ("r", "rules", "rules", "the rules, those of this step first"),
        ("p", "prompt", "prompt", "the exact prompt and the raw reply"),
        ("w", "why", "why", "why it ended: the experiment, the reflection, and what was blocked"),
        ("x", "experiment", "", "fork without each rule that acted, to find the one that lost it"),
        ("B", "blamed", "", "the step that the experiment or the reflection blames"),
        ("c", "compare", "compare", "beside another attempt, or a fork beside its original"),
        ("f", "fork", "fork", "fork from this step"),
        ("m", "judge(False)", "failed", "mark it failed, with a comment"),
        ("M", "judge(True)", "passed", "mark it passed"),
        ("y", "mark(True)", "right", "the rule was right to hold this call or reply"),
        ("w", "mark(False)", "wrong", "it was wrong to"),
    )

    def __init__(
        self, source: Source, document: Document, page: int = 0, listing: ListScreen | None = None
    ) -> None:
        """Without a `page`, it opens at the first match of the listing's search."""
        super().__init__(source)
        self.document, self.first, self.listing = document, page, listing
        self.pane.terms = listing.chosen.terms if listing and document.continuous else ()

    @property
    def page(self) -> int:
        return self.picker.index + 1

    @property
    def side(self) -> Side:
        return cast(Side, (self.source, self.document))

    def row(self, index: int, width: int) -> Text:
        return _entry(self.document, index + 1, width)

    def on_mount(self) -> None:
        self._show(self.document, self.first)

    def on_picker_moved(self) -> None:
        document, page = self.document, self.page
        ending = (document.ending, STYLES[TONES[document.outcome]])
        where = f"{heading} · " if (heading := document.heading(page)) else ""
        self.head(
            document.title, Text.assemble(where, ending, (f" · {document.name}", STYLES["dim"]))
        )
        last = min(page + PAGES_IN_VIEW, document.end) if document.continuous else page
        parts = [part for each in range(page, last + 1) for part in document.page(each)]
        if document.continuous and last < document.end:
            parts.append(section("", [line("", "It goes on. The arrows lead there.", "dim")]))
        self.pane.show(parts)

    def action_next(self, direction: int) -> None:
        troubles = (n for n in range(1, self.document.end + 1) if self.document.entry(n).label)
        pages = sorted(self._matches() or troubles, reverse=direction < 0)
        if ahead := [each for each in pages if (each - self.page) * direction > 0] or pages:
            self.picker.go(ahead[0] - 1)
        else:
            self.tell(f"Nothing failed or was held in this {self.source.noun}.")

    def action_switch(self, by: int) -> None:
        rows = self.listing.rows if self.listing else []
        index = next((n + by for n, row in enumerate(rows) if row.id == self.document.id), -1)
        if 0 <= index < len(rows):
            self.attempt(lambda: self._show(self.source.open(rows[index])))
        else:
            self.tell(f"That was the {'last' if by > 0 else 'first'} {self.source.noun}.")

    def action_rules(self) -> None:
        self.app.push_screen(RuleScreen(self.source, self.document.rules_on(self.page)))

    def action_prompt(self) -> None:
        if prompts := self.document.prompts(self.page):
            heading = f"{self.document.heading(self.page)}: the exact prompt and the raw reply"
            self.app.push_screen(Page(self.source, heading, lambda _: prompts, at_end=True))
        else:
            self.tell("No model call was recorded here.")

    def action_why(self) -> None:
        self.picker.go(self.document.end - 1)

    def action_blamed(self) -> None:
        if step := self.side[1].blamed:
            self.picker.go(step - 1)
        else:
            self.tell("No experiment or reflection blames a single step of this episode.")

    def action_experiment(self) -> None:
        form = forms.ExperimentForm(self.side[1], cast(Debugger, self.app).flags)
        self.app.push_screen(form, lambda found: self.action_why() if found else None)

    def action_compare(self) -> None:
        run, episode = self.side
        attempts = [row["id"] for row in run.played() if row["task"] == episode.episode["task"]]
        others = [id_ for id_ in attempts if id_ != episode.id]
        fork, push = run.winning_fork(episode), self.app.push_screen
        if original := run.original():
            push(CompareScreen(original, self.side))
        elif fork and (not others or self.page == episode.end):
            push(CompareScreen(self.side, fork))
        elif others:
            self.attempt(
                lambda: push(CompareScreen((run, run.episode(others[0])), self.side, others))
            )
        else:
            self.tell("This task has no other attempt. Press f to fork this one.")

    def action_fork(self) -> None:
        def forked(path: Path | None) -> None:
            if path is not None:
                self.app.push_screen(CompareScreen(self.side, RunView(path).first()))
                self.tell(f"Saved as {path}")

        form = forms.ForkForm(self.side[1], self.page, cast(Debugger, self.app).flags)
        self.app.push_screen(form, forked)

    def action_judge(self, passed: bool) -> None:
        def judged(said: str | None) -> None:
            if said:
                self.attempt(self._reopen)
                self.tell(said)

        source, chat = cast(ConversationsView, self.source), cast(Chat, self.document)
        self.app.push_screen(forms.VerdictForm(source, chat, passed), judged)

    def action_mark(self, right: bool) -> None:
        def mark() -> None:
            cast(Chat, self.document).mark(self.page, right)
            self._reopen()

        self.attempt(mark)

    def _reopen(self) -> None:
        self._show(self.source.open(cast(Chat, self.document).row), self.page)

    def _show(self, document: Document, page: int = 0) -> None:
        self.document = document
        self.picker.fill(document.end, (page or next(iter(self._matches()), 1)) - 1)
        if self.listing:
            self.listing.select(document.id)

    def _matches(self) -> list[int]:
        terms, page = self.pane.terms, self.document.page
        pages = range(1, self.document.end + 1) if terms else ()
        return [n for n in pages if any(holds(part, terms) for part in page(n))]


class RuleScreen(View):
    """The rules beside the chosen one's page or, once one is opened, the places where it acted."""

    BINDINGS: ClassVar[list[BindingType]] = keys(
        ("enter", "choose", "", "where a rule acted or would have, and then that place"),
        ("y", "mark(True)", "right", "stopping this call is right"),
        ("n,w", "mark(False)", "wrong", "it is wrong"),
        ("o", "origin", "origin", "the failure that the rule came from"),
        ("e", "edit", "edit", "edit the rule, and see its record change"),
        ("a", "decide('approve')", "approve", "approve it"),
        (
            "s",
            "decide('ask')",
            "ask",
            "approve it as an ask, so that such a call waits for a person",
        ),
        ("x", "decide('retire')", "retire", "retire it"),
    )

    def __init__(
        self, source: Source, first: Sequence[str] = (), opened: RuleView | None = None
    ) -> None:
        super().__init__(source)
        self.first, self.opened = first, opened
        self.rules: list[RuleView] = []
        self.entries: list[Line] = []

    @property
    def rule(self) -> RuleView | None:
        return self.opened or (self.rules[self.picker.index] if self.rules else None)

    def row(self, index: int, width: int) -> Text:
        label, text, tone, *_ = self.entries[index]
        return Text.assemble(cell(label, 11, STYLES[tone or "dim"]), text)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        usable = self.opened is not None or action != "mark"
        return usable and super().check_action(action, parameters)

    def on_screen_resume(self) -> None:
        """Also after a form or another screen, either of which may have changed the rules."""
        if self.opened:
            self._show([])
        else:
            # A rule that has been decided on stays in its place until the screen is left.
            first = [rule.id for rule in self.rules] or self.first
            self.read(lambda progress: self.source.rules(first, progress), self._show, "Rules")

    def on_picker_moved(self) -> None:
        if rule := self.rule:
            placed = self.opened and self.entries
            self.pane.show(rule.about(self.picker.index) if placed else rule.sections())

    def on_picker_chosen(self) -> None:
        self.action_choose()

    def action_choose(self) -> None:
        if not self.rule or not (places := self.rule.places()):
            self.tell(f"It acts in no {self.source.noun} here.")
        elif self.opened:
            self._visit(*places[self.picker.index][1:])
        else:
            self.app.push_screen(RuleScreen(self.source, opened=self.rule))

    def action_origin(self) -> None:
        if isinstance(rule := self.rule, TestedRule) and rule.origins:
            self._visit(next(iter(rule.origins)))
        else:
            self.tell("It came from none of these conversations.")

    def action_mark(self, right: bool) -> None:
        if isinstance(rule := self.opened, TestedRule) and self.entries:
            self.attempt(lambda: rule.mark(self.picker.index, right))
            self._show([])

    def action_edit(self) -> None:
        if isinstance(self.rule, TestedRule):
            self.app.push_screen(forms.EditForm(self.rule))

    def action_decide(self, ruling: Ruling) -> None:
        if isinstance(self.rule, TestedRule):
            self.app.push_screen(forms.DecisionForm(self.rule, ruling))

    def _visit(self, id_: str, at: int | None = None) -> None:
        def visit() -> None:
            document = self.source.open(id_)
            page = 0 if at is None else document.page_of(at)
            self.app.push_screen(Reader(self.source, document, page))

        self.attempt(visit)

    def _show(self, rules: list[RuleView]) -> None:
        self.rules = rules
        if rule := self.opened:
            self.entries = [place.entry for place in rule.places()]
            self.head(rule.entry().text, f"{rule.entry().label} · {rule.places_title}")
        else:
            self.entries = [rule.entry() for rule in rules]
            self.head("Rules", self.source.rules_heading(rules))
        self.picker.fill(len(self.entries), self.picker.index)


class CompareScreen(View):
    BINDINGS: ClassVar[list[BindingType]] = keys(
        ("d", "difference", "first difference", ""),
        ("c", "another", "another attempt", ""),
    )

    def __init__(self, left: Side, right: Side, others: Sequence[str] = ()) -> None:
        """`others` are the attempts that can stand on the left, from the one that does."""
        super().__init__(right[0])
        self.sides, self.episodes, self.others = (left, right), (left[1], right[1]), others
        self.difference = left[1].first_difference(right[1])

    def body(self) -> ComposeResult:
        yield from (self.picker, Horizontal(Pane(), Pane()))

    def row(self, index: int, width: int) -> Text:
        half = (width + 1) // 2
        row = Text(" ").join(_entry(each, index + 1, half - 1) for each in self.episodes)
        if self.difference is None or index + 1 < self.difference:
            row.stylize(STYLES["dim"])
        return row

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        usable = len(self.others) > 1 or action != "another"
        return usable and super().check_action(action, parameters)

    def on_mount(self) -> None:
        found = f"first differ at step {self.difference}" if self.difference else "are the same"
        self.head(self.episodes[0].title, f"The steps {found}. Enter opens the right one.")
        self.picker.fill(max(each.end for each in self.episodes), (self.difference or 1) - 1)

    def on_picker_moved(self) -> None:
        page = self.picker.index + 1
        for pane, (run, episode) in zip(self.query(Pane), self.sides, strict=True):
            name = f"fork ({run.name})" if "parent" in run.run.header else episode.name
            ending = (episode.ending, STYLES[TONES[episode.outcome]])
            pane.border_title = Text.assemble(ending, f" · {name}")
            over = [section("Ended", [line("", f"after {count(episode.end - 1, 'step')}", "dim")])]
            # What the two did is the point here, so it comes first.
            parts = episode.page(page) if page <= episode.end else over
            pane.show(sorted(parts, key=lambda part: part.title not in ("Did", "Result")))

    def on_picker_chosen(self) -> None:
        self.app.push_screen(Reader(*self.sides[1], self.picker.index + 1))

    def action_difference(self) -> None:
        self.picker.go((self.difference or 1) - 1)

    def action_another(self) -> None:
        right, others = self.sides[1], [*self.others[1:], self.others[0]]
        run, switch = right[0], self.app.switch_screen
        self.attempt(lambda: switch(CompareScreen((run, run.episode(others[0])), right, others)))


def _entry(document: Document, page: int, width: int) -> Text:
    if page > document.end:
        return cell("", width)
    entry = document.entry(page)
    number = "end" if page == document.end and not document.continuous else str(page)
    trouble = cell(f" {entry.label}", min(len(entry.label) + 1, width // 2), STYLES["warn"])
    text = cell(entry.text, width - 4 - trouble.cell_len, STYLES[entry.tone])
    return Text.assemble((f"{number:>3} ", STYLES["dim"]), text, trouble)
