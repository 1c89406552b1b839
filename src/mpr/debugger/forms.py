"""The app's forms. Their slow work runs in a thread, and Esc cancels it unless it writes."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.suggester import SuggestFromList
from textual.widget import Widget
from textual.widgets import Input, Label, SelectionList, Static, TextArea

from mpr.debugger.chats import Chat
from mpr.debugger.episodes import EpisodeView
from mpr.debugger.review import Ruling, TestedRule
from mpr.debugger.sources import ConversationsView
from mpr.debugger.views import Filter, count, section
from mpr.debugger.widgets import STYLES, Say, T, counting, drawn, work
from mpr.errors import InputError
from mpr.text import one_line, printable

CONSEQUENCES = {
    "approve": "Agents that use this memory will refuse the calls that it blocks.",
    "ask": "Agents that use this memory will hold such calls until a person answers.",
    "retire": "It will no longer be used, and learning will not bring it back.",
}


class Dialog(ModalScreen[T | None]):
    """Enter submits it. A result closes it, None leaves it open, and an error is shown in it."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "cancel", "cancel"),
        Binding("enter", "submit", priority=True),
    ]
    busy = writes = False

    def __init__(self, heading: str, hint: str, *fields: Widget) -> None:
        super().__init__()
        status = Static(Text(hint), id="status")
        self.form = Vertical(Static(Text(heading, "bold")), *fields, status, id="form")

    def compose(self) -> ComposeResult:
        yield self.form

    def submit(self, typed: dict[str, str], say: Say) -> T | None:
        raise NotImplementedError

    def say(self, message: object, tone: str = "") -> None:
        self.query_one("#status", Static).update(Text(printable(str(message)), STYLES[tone]))

    def action_cancel(self) -> None:
        if not (self.busy and self.writes):
            self.dismiss(None)

    def action_submit(self) -> None:
        typed = {str(each.id): each.value.strip() for each in self.query(Input)}
        typed |= {str(each.id): each.text.strip() for each in self.query(TextArea)}
        if not self.busy:
            self.busy = True
            work(self, lambda say: self.submit(typed, say), self._done, self.say, self._failed)

    def _done(self, result: T | None) -> None:
        self.busy = False
        if result is not None and self.is_current:
            self.dismiss(result)

    def _failed(self, error: Exception) -> None:
        self.busy = False
        self.say(error, "bad")


def field(
    label: str, id_: str, hint: str, options: list[str] | None = None, value: str = ""
) -> Widget:
    suggester = SuggestFromList(options, case_sensitive=False) if options else None
    hint += "; → completes what you type" if options else ""
    return Horizontal(Label(label), Input(value, hint, id=id_, suggester=suggester, compact=True))


class ForkForm(Dialog[Path]):
    AUTO_FOCUS = "#action"

    def __init__(self, episode: EpisodeView, page: int, flags: Mapping[str, Any]) -> None:
        self.episode, self.flags = episode, flags
        self.step = step = page if page < episode.end else max(episode.end - 1, 1)
        self.agreed: list[str] = []
        self.without: list[str] = []
        offered = [one_line(each) for each in episode.step(step).situation.offered or ()]
        taken = episode.entry(step).text if step < episode.end else "nothing"
        known = episode.episode["rules"]
        ids = [id_ for id_ in dict.fromkeys([*episode.rules_on(step), *known]) if id_ in known]
        rules = SelectionList(*[(Text(one_line(known[i]["text"])), i) for i in ids], compact=True)
        super().__init__(
            f"Fork at step {step}, which was: {one_line(taken, 44)}",
            "Tab moves on, Space ticks a rule, Enter plays, Esc cancels.",
            field("Take action", "action", "the actor chooses", offered),
            *([Horizontal(Label("Switch off"), rules, id="rules")] if ids else []),
            field("Add a rule", "text", "its text"),
            field("effect", "effect", "advise, forbid or prefer", ["advise", "forbid", "prefer"]),
            field("on action", "on", "any"),
            field("when", "when", "a CEL condition; always"),
            field("Model", "model", one_line(episode.episode["actor"])),
        )

    def on_selection_list_selected_changed(self, event: SelectionList.SelectedChanged[str]) -> None:
        # A tick shows only as a colour, which not every terminal has.
        self.without = event.selection_list.selected
        self.say(f"Switched off: {', '.join(self.without) or 'no rule'}.")

    def submit(self, typed: dict[str, str], say: Say) -> Path | None:
        # Only a fork needs LangGraph, which takes seconds to import.
        from mpr.runs.fork import Fork, fork_spec_of, typed_rules

        run, model = self.episode.run, typed["model"] or self.flags.get("model")
        fork_spec = fork_spec_of(run, {**self.flags, "model": model})
        if fork_spec.unvouched and fork_spec.unvouched != self.agreed:
            self.agreed = fork_spec.unvouched
            deeds = ", and ".join(fork_spec.unvouched)
            say(f"On the folder's word alone, this would {deeds}. Enter again agrees.")
            return None
        say("Playing…")
        played = itertools.count(1)

        def stepped() -> None:
            say(f"Playing… {count(next(played), 'step')}. Esc cancels.")

        added = typed_rules(*(typed[name] or None for name in ("text", "effect", "on", "when")))
        fork = Fork(run, self.episode.id, self.step, typed["action"] or None, self.without, added)
        return fork.play_as(fork_spec, on_step=stepped)


class ExperimentForm(Dialog[bool]):
    """It starts by itself, unless the user must first agree to its cost."""

    def __init__(self, episode: EpisodeView, flags: Mapping[str, Any]) -> None:
        about = Static(Text("This forks the episode without each rule that acted in it."))
        super().__init__("Why did it lose?", "Preparing…", about)
        self.episode, self.flags = episode, flags
        self.asked: list[str] = []

    def on_mount(self) -> None:
        self.action_submit()

    def submit(self, typed: dict[str, str], say: Say) -> bool | None:
        from mpr.runs.fork import Replayer, fork_spec_of
        from mpr.runs.why import RuleAblation

        run, status = self.episode.run, ""
        experiment, fork_spec = RuleAblation(run, self.episode.id), fork_spec_of(run, self.flags)
        if (deeds := experiment.deeds(fork_spec)) != self.asked:
            self.asked = deeds
            say(f"It would {', and '.join(deeds)}. Enter agrees, and Esc cancels.")
            return None

        def forked(number: int) -> None:
            nonlocal status
            status = f"Playing fork {number} of at most {experiment.max_forks}. Esc cancels."
            say(status)

        experiment.conduct(Replayer.of(experiment.original, fork_spec, lambda: say(status)), forked)
        self.episode.reread()
        return True


class FilterForm(Dialog[Filter]):
    def __init__(self, source: ConversationsView, chosen: Filter) -> None:
        super().__init__(
            "List only some conversations",
            "Tab moves on, Enter lists, Esc cancels.",
            field("Tool", "tool", "any", list(map(one_line, source.tools())), chosen.tool),
            field("Rule", "rule", "any; an id, or its start", value=chosen.rule),
            field("Since", "since", "a date, such as 2025-01-31", value=chosen.since),
            field("Until", "until", "that day included", value=chosen.until),
        )
        self.source, self.chosen = source, chosen

    def submit(self, typed: dict[str, str], say: Say) -> Filter:
        say("Listing…")
        chosen = replace(self.chosen, **typed)
        next(self.source.rows(chosen, counting(lambda n: say(f"Listing… {n:,}"))), None)
        return chosen


class VerdictForm(Dialog[str]):
    writes = True

    def __init__(self, source: ConversationsView, chat: Chat, passed: bool) -> None:
        model, turns = None if passed else source.teacher(), len(chat.turns)
        calls = f" It calls {one_line(model.model)}, and trusts what is learned." if model else ""
        turn = field("Turn", "turn", f"the whole thread, or a number from 1 to {turns}")
        super().__init__(
            f"Mark as {'passed' if passed else 'failed'}: {one_line(chat.title, 52)}",
            f"Enter records it, Esc cancels.{calls}",
            field("Comment", "comment", "optional" if passed else "what went wrong"),
            *([turn] if turns > 1 else []),
        )
        self.source, self.chat, self.passed = source, chat, passed

    def submit(self, typed: dict[str, str], say: Say) -> str:
        turns = {str(number): turn for number, turn in enumerate(self.chat.turns, 1)}
        if (number := typed.get("turn", "")) and number not in turns:
            raise InputError(f"Give a turn from 1 to {len(turns)}, or none for all of them.")
        say("Recording…")
        decided = self.source.judge(self.chat, self.passed, typed["comment"], turns.get(number))
        led = f" It led to {count(len(decided), 'decision')} on rules." if decided else ""
        return f"Marked as {'passed' if self.passed else 'failed'}.{led}"


class EditForm(Dialog[bool]):
    AUTO_FOCUS = "#when"

    def __init__(self, tested: TestedRule) -> None:
        rule = tested.rule
        self.record = Static(drawn([section("", tested.record_lines())]))
        on = f"{rule.effect} {rule.action or 'any action'}" if rule.executable else "advice"
        areas = [
            Horizontal(Label(id_.title()), TextArea(text, id=id_, compact=True), classes="area")
            for id_, text in (("text", printable(rule.text)), ("when", printable(rule.when or "")))
        ]
        hint = "Enter tests the edit, and saves nothing yet."
        super().__init__(one_line(f"Edit {rule.id}: {on}"), hint, *areas, self.record)
        self.tested = tested
        self.tried: tuple[dict[str, str], TestedRule] | None = None

    def submit(self, typed: dict[str, str], say: Say) -> bool | None:
        tested, review = self.tested, self.tested.review
        if self.tried and self.tried[0] == typed:
            self.writes = True
            review.save(tested, self.tried[1])
            return True
        say("Testing…")
        progress = counting(lambda number: say(f"Testing… {number:,}"))
        trial = review.trial(tested, typed["text"], typed["when"], progress)
        at_once = " Agents obey it at once." if tested.rule.status == "enforced" else ""
        say(f"Enter again saves it.{at_once} Esc leaves the rule as it was.")
        record = drawn([section("", trial.record_lines(tested.record))])
        self.app.call_from_thread(self.record.update, record)
        self.tried = typed, trial
        return None


class DecisionForm(Dialog[bool]):
    writes = True

    def __init__(self, tested: TestedRule, ruling: Ruling) -> None:
        rule = tested.rule
        question = f"Make {rule.id} an ask?" if ruling == "ask" else f"{ruling.title()} {rule.id}?"
        consequence = CONSEQUENCES["ask" if (ruling, rule.effect) == ("approve", "ask") else ruling]
        if ruling == "approve" and rule.effect in ("advise", "prefer"):
            consequence = "Every thread will be shown it, and learning will not change it."
        about = Static(drawn([section("", [*tested.stated()[:2], *tested.record_lines()])]))
        super().__init__(question, f"{consequence}\nEnter confirms, Esc cancels.", about)
        self.tested, self.ruling = tested, ruling

    def submit(self, typed: dict[str, str], say: Say) -> bool:
        self.tested.review.decide(self.tested, self.ruling)
        return True
