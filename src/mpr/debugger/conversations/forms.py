"""The forms for conversations: filters, a verdict, an edit to a rule, and a decision on one."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.widgets import Input, Label, Static, TextArea

from mpr.debugger.conversations.case import Case
from mpr.debugger.conversations.chat import ChatView
from mpr.debugger.conversations.listing import ConversationsView, Filter
from mpr.debugger.conversations.review import Review, Ruling
from mpr.debugger.dialog import Dialog, Report, field
from mpr.debugger.lines import section
from mpr.debugger.widgets import drawn
from mpr.errors import InputError
from mpr.text import one_line, printable

CONSEQUENCES = {
    "approve": "Agents that use this memory will refuse the calls that it blocks.",
    "ask": "Agents that use this memory will hold such calls until a person answers.",
    "retire": "It will no longer be used, and learning will not bring it back.",
}


class FilterForm(Dialog[Filter]):
    def __init__(self, view: ConversationsView, chosen: Filter) -> None:
        super().__init__()
        self.view, self.chosen = view, chosen

    def compose(self) -> ComposeResult:
        chosen, tools = self.chosen, list(map(one_line, self.view.tools))
        with Vertical(id="form"):
            yield Static(Text("List only some conversations", "bold"))
            yield field("Tool", "tool", "any; → completes what you type", tools, chosen.tool)
            yield field("Rule", "rule", "any; an id, or its start", value=chosen.rule)
            yield field("Since", "since", "a date, such as 2025-01-31", value=chosen.since)
            yield field("Until", "until", "that day included", value=chosen.until)
            yield Static(Text("Tab moves on, Enter lists, Esc cancels."), id="status")

    def on_input_submitted(self) -> None:
        typed = {str(each.id): each.value.strip() for each in self.query(Input)}

        def checked(report: Report) -> Filter:
            report("Listing…")
            self.view.listed(chosen := replace(self.chosen, **typed))
            return chosen

        self.work(checked)


class VerdictForm(Dialog[str]):
    def __init__(self, view: ConversationsView, chat: ChatView, passed: bool) -> None:
        super().__init__()
        self.view, self.chat, self.passed = view, chat, passed

    def compose(self) -> ComposeResult:
        turns, verdict = len(self.chat.turns), "passed" if self.passed else "failed"
        model = None if self.passed else self.view.teacher(self.chat)
        calls = f" It calls {one_line(model)} to learn from it." if model else ""
        with Vertical(id="form"):
            yield Static(Text(f"Mark as {verdict}: {one_line(self.chat.title, 52)}", "bold"))
            yield field("Comment", "comment", "optional" if self.passed else "what went wrong")
            if turns > 1:
                yield field("Turn", "turn", f"the whole thread, or a number from 1 to {turns}")
            yield Static(Text(f"Enter records it, Esc cancels.{calls}"), id="status")

    def on_input_submitted(self) -> None:
        typed = {str(each.id): each.value.strip() for each in self.query(Input)}

        def record(report: Report) -> str:
            numbers = [str(n) for n in range(1, len(self.chat.turns) + 1)]
            if (turn := typed.get("turn")) and turn not in numbers:
                raise InputError(f"Give a turn from 1 to {len(numbers)}, or none for all of them.")
            report("Recording…")
            number = int(turn) if turn else None
            return self.view.judge(self.chat, self.passed, typed["comment"], number)

        self.work(record, cancellable=False)


class EditForm(Dialog[Case]):
    AUTO_FOCUS = "#when"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "submit", priority=True)]

    def __init__(self, review: Review, case: Case) -> None:
        super().__init__()
        self.review, self.case = review, case
        self.tried: tuple[tuple[str, str], Case] | None = None

    def compose(self) -> ComposeResult:
        rule = self.case.rule
        on = (
            f"{rule.effect} {one_line(rule.action or 'any action')}"
            if rule.executable
            else "advice"
        )
        with Vertical(id="form"):
            yield Static(Text(f"Edit {rule.id}: {on}", "bold"))
            for label, id_, text in (("Text", "text", rule.text), ("When", "when", rule.when)):
                area = TextArea(printable(text or ""), id=id_, compact=True)
                yield Horizontal(Label(label), area, classes="area")
            yield Static(drawn([section("", self.case.record_lines())]), id="record")
            yield Static(Text("Enter tests the edit, and saves nothing yet."), id="status")

    def action_submit(self) -> None:
        text, when = (area.text.strip() for area in self.query(TextArea))
        if self.tried and self.tried[0] == (text, when):
            trial = self.tried[1]
            self.work(lambda _: self.review.save(self.case, trial), cancellable=False)
        else:
            self.work(lambda report: self._test(text, when, report))

    def _test(self, text: str, when: str, report: Callable[[str], None]) -> None:
        report("Testing…")
        trial = self.review.trial(self.case, text, when, lambda n: report(f"Testing… {n:,}"))
        live = " Agents obey it at once." if self.case.rule.status == "enforced" else ""
        report(f"Enter again saves it.{live} Esc leaves the rule as it was.")
        record = drawn([section("", trial.record_lines(self.case))])
        self.app.call_from_thread(self.query_one("#record", Static).update, record)
        self.tried = (text, when), trial


class DecisionForm(Dialog[Case]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "confirm")]

    def __init__(self, review: Review, case: Case, ruling: Ruling) -> None:
        super().__init__()
        self.review, self.case, self.ruling = review, case, ruling

    def compose(self) -> ComposeResult:
        rule, ruling = self.case.rule, self.ruling
        question = "Make {} an ask?" if ruling == "ask" else f"{ruling.capitalize()} {{}}?"
        consequence = CONSEQUENCES["ask" if (ruling, rule.effect) == ("approve", "ask") else ruling]
        if ruling == "approve" and rule.effect in ("advise", "prefer"):
            consequence = "Learning will no longer revise or retire it."
        lines = [*list(self.case.stated())[:2], *self.case.record_lines()]
        with Vertical(id="form"):
            yield Static(Text(question.format(rule.id), "bold"))
            yield Static(drawn([section("", lines)]))
            yield Static(Text(f"{consequence}\nEnter confirms, Esc cancels."), id="status")

    def action_confirm(self) -> None:
        self.work(lambda _: self.review.decide(self.case, self.ruling), cancellable=False)
