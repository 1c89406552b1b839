"""Deciding on rules: those that wait, and the calls that one of them would have stopped."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.worker import get_current_worker

from mpr.debugger.conversations.case import Case
from mpr.debugger.conversations.chat_screen import ChatScreen
from mpr.debugger.conversations.forms import DecisionForm, EditForm
from mpr.debugger.conversations.listing import ConversationsView
from mpr.debugger.conversations.review import Ruling
from mpr.debugger.dialog import Cancelled
from mpr.debugger.lines import Line, count, line, section
from mpr.debugger.screens import View
from mpr.debugger.widgets import STYLES, Pane, Picker, cell
from mpr.errors import MprError
from mpr.text import one_line


class _Deciding(View):
    """A list beside a page, with the keys that change the rule in hand."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("e", "edit", "edit"),
        Binding("a", "decide('approve')", "approve"),
        Binding("s", "decide('ask')", "ask"),
        Binding("x", "decide('retire')", "retire"),
        Binding("escape", "back", "back"),
    ]

    def __init__(self, view: ConversationsView) -> None:
        super().__init__()
        self.view, self.review = view, view.review

    @property
    def case(self) -> Case | None:
        raise NotImplementedError

    def entry(self, index: int) -> Line:
        raise NotImplementedError

    def changed(self, case: Case | None) -> None:
        raise NotImplementedError

    def body(self) -> ComposeResult:
        with Container(classes="split"):
            yield Picker(self._row)
            yield Pane()

    def action_edit(self) -> None:
        if self.case:
            self.app.push_screen(EditForm(self.review, self.case), self.changed)

    def action_decide(self, ruling: Ruling) -> None:
        if self.case:
            self.app.push_screen(DecisionForm(self.review, self.case, ruling), self.changed)

    def visit(self, conversation: str, event: int | None = None) -> None:
        view = self.view
        self.attempt(
            lambda: self.app.push_screen(ChatScreen(view, view.find(conversation), event=event))
        )

    def _row(self, index: int, width: int) -> Text:
        label, text, tone, *_ = self.entry(index)
        return Text.assemble(cell(label, 10, STYLES[tone or "dim"]), text)


class ReviewScreen(_Deciding):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("o", "origin", "origin")]
    cases: list[Case] = []  # noqa: RUF012 - it is replaced, never changed.

    @property
    def case(self) -> Case | None:
        return self.cases[self.picker.index] if self.cases else None

    def entry(self, index: int) -> Line:
        return self.cases[index].entry()

    def on_mount(self) -> None:
        self.head("Review", Text("Testing the rules…", STYLES["dim"]))
        self.run_worker(self._load, thread=True)

    def on_screen_resume(self) -> None:
        if self.cases:  # The rule may have been edited, or a verdict given, meanwhile.
            self.run_worker(self._load, thread=True, exclusive=True)

    def changed(self, case: Case | None) -> None:
        if case:
            self._show([case if old.rule.id == case.rule.id else old for old in self.cases])

    def on_picker_moved(self) -> None:
        if self.case:
            self.query_one(Pane).show(self.case.sections())

    def on_picker_chosen(self) -> None:
        if self.case and self.case.calls:
            self.app.push_screen(CallsScreen(self.view, self.case))
        else:
            self.tell("It would have stopped no call of these conversations.")

    def action_origin(self) -> None:
        known = (
            [id_ for id_ in self.case.rule.origin if id_ in self.case.origins] if self.case else []
        )
        if known:
            self.visit(known[0])
        else:
            self.tell("It came from none of these conversations.")

    def _load(self) -> None:
        worker, later = get_current_worker(), self.app.call_from_thread

        def progress(number: int) -> None:
            if worker.is_cancelled:
                raise Cancelled
            later(self.head, "Review", Text(f"Testing the rules… {number:,}", STYLES["dim"]))

        try:
            waiting = self.review.waiting(progress)
            # What has been decided stays in its place until the screen is left.
            ids = dict.fromkeys(case.rule.id for case in [*self.cases, *waiting])
            later(self._show, [self.review.case(id_) for id_ in ids])
        except Cancelled:
            pass
        except MprError as error:
            later(self.head, "Review")
            later(self.query_one(Pane).show, [section("No rules", [line("", error, "warn")])])

    def _show(self, cases: list[Case]) -> None:
        self.cases, review = cases, self.review
        left = count(sum(not case.rule.approved for case in cases), "rule")
        where = "" if review.namespace == "default" else f" in {one_line(review.namespace)}"
        hint = "Runs stopped: ✗ failed, ✓ passed. Enter lists the calls." if cases else ""
        self.head(f"Review · {left} to decide on{where}", Text(hint, STYLES["dim"]))
        self.picker.fill(len(cases), self.picker.index)


class CallsScreen(_Deciding):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "mark(True)", "right"),
        Binding("n", "mark(False)", "wrong"),
    ]

    def __init__(self, view: ConversationsView, case: Case) -> None:
        super().__init__(view)
        self._case = case

    @property
    def case(self) -> Case:
        return self._case

    def entry(self, index: int) -> Line:
        return self.case.call_entry(self.case.calls[index])

    def on_mount(self) -> None:
        self.changed(self.case)

    def changed(self, case: Case | None) -> None:
        index = self.picker.index if case in (None, self._case) else 0
        self._case = case or self._case
        stops = [each.text for each in self.case.record_lines() if each.label == "stops"]
        runs = " and ".join(text.partition(",")[0] for text in stops[:2])
        state = f"{self.case.entry().label} · " if self.case.rule.approved else ""
        about = f"{state}Stops {runs} · {self.case.disputed} disputed"
        self.head(one_line(self.case.rule.text), Text(about, STYLES["dim"]))
        self.picker.fill(len(self.case.calls), index)

    def on_picker_moved(self) -> None:
        calls, rule = self.case.calls, section("Rule", self.case.stated())
        about = self.case.call_sections(calls[self.picker.index]) if calls else []
        self.query_one(Pane).show([*about, rule])

    def on_picker_chosen(self) -> None:
        call = self.case.calls[self.picker.index]
        self.visit(call["conversation"], call["event"])

    def action_mark(self, right: bool) -> None:
        if self.case.calls:
            call = self.case.calls[self.picker.index]
            self.attempt(lambda: self.changed(self.review.mark(self.case, call, right)))
