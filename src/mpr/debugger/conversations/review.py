"""The rules that await a decision, tested on the open conversations, and a person's decisions."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from mpr.config import Config
from mpr.conversations.model import Conversation, Tool, request_of
from mpr.debugger.conversations.case import Case, Context, Origin, context_of
from mpr.debugger.conversations.sources import Row, Source
from mpr.errors import InputError, MprError
from mpr.rule import StoredRule, key_of

if TYPE_CHECKING:
    from mpr.memory.learning.history import BlockedCall
    from mpr.memory.store.memory import RuleMemory
    from mpr.memory.store.snapshot import Snapshot

Ruling = Literal["approve", "ask", "retire"]
Progress = Callable[[int], object]


class Review:
    """The memory is read frozen, and only when it is first needed. A decision alone writes."""

    def __init__(self, source: Source, config: Config, by: str | None = None) -> None:
        self.source, self.config, self.by = source, config, by
        self.location, self.namespace = config.memory, config.namespace or "default"
        self._snapshot: Snapshot | None = None
        self._cases: dict[str, Case] = {}
        self._tools: dict[str, Tool] = {}
        self._reading = threading.Lock()

    @property
    def snapshot(self) -> "Snapshot":
        with self._reading:
            if self._snapshot is None:
                self._snapshot = self._open(frozen=True).snapshot()
            return self._snapshot

    @property
    def rules(self) -> dict[str, StoredRule]:
        """Empty if the memory cannot be read: conversations open without it."""
        with suppress(MprError):
            return dict(self.snapshot.rules)
        return {}

    def rules_for(self, row: Row) -> list[StoredRule]:
        if row.namespace not in (None, key_of(self.namespace)):
            return []
        return [rule for rule in self.rules.values() if rule.active and rule.executable]

    def waiting(self, progress: Progress = str) -> list[Case]:
        """The most useful first."""
        rules = [
            r for r in self.snapshot.rules.values() if r.status != "retired" and not r.approved
        ]
        untested = [rule for rule in rules if rule.id not in self._cases]
        self._cases |= {case.rule.id: case for case in self._test(untested, progress)}
        return sorted((self._cases[rule.id] for rule in rules), key=lambda case: case.rank)

    def case(self, id_: str) -> Case:
        if id_ not in self._cases:
            (self._cases[id_],) = self._test([self.snapshot.rules[id_]], str)
        return self._cases[id_]

    def forget(self) -> None:
        """A verdict has changed, and with it the records and perhaps the rules."""
        self._snapshot, self._cases = None, {}

    def trial(self, case: Case, text: str, when: str, progress: Progress = str) -> Case:
        """The rule as it would be after an edit. Nothing is written."""
        from mpr.memory.rules.vocabulary import Vocabulary, check_rule
        from mpr.memory.store.curation import edited

        rule = edited(case.rule, {"text": text, "when": when}, None)
        # A log without schemas does not show every tool and argument that there is.
        known = self._tools if rule.action in (None, *self._tools) else {}
        check_rule(rule, Vocabulary.of_tools(known) if known else None)
        return self._test([rule], progress)[0]

    def save(self, case: Case, trial: Case) -> Case:
        rule, reworded = trial.rule, trial.rule.text != case.rule.text
        record = trial.record if trial.tested.runs else None
        memory = self._unchanged(case.rule, embeds=reworded)
        trial.rule = memory.edit(
            rule.id, text=rule.text, when=rule.when or "", record=record, by=self.by
        )
        self._cases[rule.id], self._snapshot = trial, memory.snapshot()
        return trial

    def decide(self, case: Case, ruling: Ruling) -> Case:
        memory, id_ = self._unchanged(case.rule), case.rule.id
        if ruling == "retire":
            case.rule = memory.retire(id_, by=self.by)
        else:
            case.rule = memory.approve(id_, effect="ask" if ruling == "ask" else None, by=self.by)
        self._snapshot = memory.snapshot()
        return case

    def mark(self, case: Case, call: "BlockedCall", right: bool) -> Case:
        memory, id_ = self._open(), case.rule.id
        mark = memory.mark(id_, call["conversation"], call["call"], right, by=self.by)
        case.tested.mark(id_, mark)
        case.marks[mark.conversation, mark.call] = mark
        self._snapshot = memory.snapshot()
        return case

    def _unchanged(self, shown: StoredRule, embeds: bool = False) -> "RuleMemory":
        """A person decides on what they saw, and an agent may have revised the rule since."""
        memory = self._open(embeds=embeds)
        stated = {"text", "effect", "action", "when"}
        if memory.get(shown.id).model_dump(include=stated) != shown.model_dump(include=stated):
            self.forget()
            raise InputError(
                f"{shown.id} has changed since it was shown, so nothing was done. "
                "Leave the review and open it again."
            )
        return memory

    def _open(self, frozen: bool = False, embeds: bool = False) -> "RuleMemory":
        if self.location is None:
            raise InputError("Rules are reviewed in a memory. Name one with --memory.")
        from mpr.memory.recall.embedding import open_embeddings
        from mpr.memory.store.memory import RuleMemory

        embeddings = open_embeddings(self.config.embedder) if embeds else None
        return RuleMemory(
            self.location, namespace=self.namespace, embeddings=embeddings, frozen=frozen
        )

    def _test(self, rules: Sequence[StoredRule], progress: Progress) -> list[Case]:
        from mpr.memory.learning.history import Backtest

        marks = self.snapshot.marks
        tested = Backtest({rule.id: rule for rule in rules}, marks)
        wanted = {id_ for rule in rules for id_ in rule.origin}
        origins: dict[str, Origin] = {}
        contexts: dict[tuple[str, int], Context] = {}
        history: Iterable[Conversation] = self.source.history(self.namespace) if rules else ()
        for number, each in enumerate(history, 1):
            before = {id_: len(found) for id_, found in tested.blocks.items()}
            tested.add(each)
            for id_, found in tested.blocks.items():
                for call in found[before[id_] :]:
                    contexts[each["id"], call["event"]] = context_of(each, call["event"])
            if each["id"] in wanted:
                origins[each["id"]] = Origin(request_of(each), each.get("comment", ""))
            self._tools |= each.get("tools", {})
            if number % 200 == 0:
                progress(number)
        by_call = {r.id: {(m.conversation, m.call): m for m in marks(r.id)} for r in rules}
        return [Case(rule, tested, contexts, origins, by_call[rule.id]) for rule in rules]
