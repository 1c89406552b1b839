"""A memory's rules, tested on the open conversations, and a person's decisions on them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from mpr.config import Config
from mpr.conversations.model import REPLY, Conversation, Tool, ToolCall, request_of
from mpr.debugger.impact import HELD, Marks
from mpr.debugger.views import (
    SOURCES,
    TONES,
    Line,
    Place,
    Progress,
    RuleView,
    Section,
    count,
    fact_lines,
    line,
    logic,
    pairs,
    section,
    shortened,
    verdict_of,
)
from mpr.errors import InputError, MprError
from mpr.records import Json
from mpr.rule import Mark, Record, StoredRule
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.memory.learning.backtest import Backtest, BlockedCall
    from mpr.memory.store.memory import RuleMemory
    from mpr.memory.store.snapshot import Snapshot

Ruling = Literal["approve", "ask", "retire"]
History = Callable[[str, Sequence[StoredRule]], Iterable[Conversation]]
"""From a namespace and some of its rules: what to test them on."""
ORIGINS_SHOWN, TEXT_SHOWN = 2, 240


class Excerpt(NamedTuple):
    """Enough of a blocked call's conversation to judge the block by."""

    call: str
    request: str
    said: str
    """The user's last message before the call."""


class Review:
    """One namespace's rules. The memory is read when it is first needed, and only a decision
    writes to it."""

    def __init__(self, config: Config, namespace: str, history: History, by: str | None) -> None:
        self.config, self.namespace, self.history, self.by = config, namespace, history, by
        self.problem: MprError | None = None
        self._tested: dict[str, TestedRule] = {}
        self._tools: dict[str, Tool] = {}

    @cached_property
    def snapshot(self) -> "Snapshot":
        with self.opened(frozen=True) as memory:
            return memory.snapshot()

    @cached_property
    def rules(self) -> dict[str, StoredRule]:
        """Empty if the memory cannot be read, since conversations open without it."""
        try:
            return dict(self.snapshot.rules) if self.config.memory else {}
        except MprError as error:
            self.problem = error
            return {}

    @cached_property
    def marks(self) -> Marks:
        found = ((id_, mark) for id_ in self.rules for mark in self.snapshot.marks(id_))
        return {(id_, mark.conversation, mark.call): mark for id_, mark in found}

    def waiting(self, first: Sequence[str] = (), progress: Progress = str) -> list["TestedRule"]:
        """Those in `first`, and then those that await a decision, the most useful first."""
        rules = self.snapshot.rules
        named = [id_ for id_ in first if id_ in rules]
        others = [r.id for r in rules.values() if r.status != "retired" and not r.approved]
        tested = self.tested(list(dict.fromkeys([*named, *others])), progress)
        return tested[: len(named)] + sorted(tested[len(named) :], key=lambda each: each.rank)

    def tested(self, ids: Sequence[str], progress: Progress = str) -> list["TestedRule"]:
        untested = [self.snapshot.rules[id_] for id_ in ids if id_ not in self._tested]
        self._tested |= {each.id: each for each in self._test(untested, progress)}
        return [self._tested[id_] for id_ in ids]

    def forget_tests(self) -> None:
        self._tested = {}

    def trial(
        self, old: "TestedRule", text: str, when: str, progress: Progress = str
    ) -> "TestedRule":
        """The rule as it would be after an edit. Nothing is written."""
        from mpr.memory.rules.vocabulary import Vocabulary, check_rule
        from mpr.memory.store.curation import edited

        rule = edited(old.rule, {"text": text, "when": when}, None)
        # A log without schemas does not show every tool and argument that there is.
        known = self._tools if {*rule.actions} <= {*self._tools, REPLY} else {}
        check_rule(rule, Vocabulary.of_tools(known) if known else None)
        return self._test([rule], progress)[0]

    def save(self, old: "TestedRule", trial: "TestedRule") -> None:
        """`old` becomes the trial, wherever it is being shown."""
        text, when = trial.rule.text, trial.rule.when or ""
        record = trial.record if trial.backtest.runs else None
        with self._unchanged(old.rule, embeds=text != old.rule.text) as memory:
            trial.rule = memory.edit(old.id, text=text, when=when, record=record, by=self.by)
        vars(old).update(vars(trial))

    def decide(self, tested: "TestedRule", ruling: Ruling) -> None:
        with self._unchanged(tested.rule) as memory:
            if ruling == "retire":
                tested.rule = memory.retire(tested.id, by=self.by)
            else:
                asks = ruling == "ask"
                tested.rule = memory.approve(tested.id, effect="ask" if asks else None, by=self.by)

    def mark(self, id_: str, conversation: str, call: str, right: bool) -> Mark:
        with self.opened() as memory:
            mark = memory.mark(id_, conversation, call, right, by=self.by)
        with suppress(KeyError):
            self._tested[id_].backtest.mark(id_, mark)
        return mark

    @contextmanager
    def opened(self, frozen: bool = False, embeds: bool = False) -> Iterator["RuleMemory"]:
        """Unless it is frozen, what is known of the memory is read again afterwards."""
        if (location := self.config.memory) is None:
            raise InputError("Rules are reviewed in a memory. Name one with --memory.")
        from mpr.memory.recall.embedding import open_embeddings
        from mpr.memory.store.memory import RuleMemory

        embeddings = open_embeddings(self.config.embedder) if embeds else None
        memory = RuleMemory(
            location,
            namespace=self.namespace,
            embeddings=embeddings,
            frozen=frozen,
            database=self.config.conversations,
        )
        try:
            yield memory
        finally:
            memory.close()
            for name in () if frozen else ("snapshot", "rules", "marks"):
                self.__dict__.pop(name, None)

    @contextmanager
    def _unchanged(self, shown: StoredRule, embeds: bool = False) -> Iterator["RuleMemory"]:
        """A person decides on what they saw, and an agent may have revised the rule since."""
        stated = {"text", "effect", "action", "when"}
        with self.opened(embeds=embeds) as memory:
            if memory.get(shown.id).model_dump(include=stated) != shown.model_dump(include=stated):
                self.forget_tests()
                raise InputError(
                    f"{shown.id} has changed since it was shown, so nothing was done. "
                    "Go back to the list of rules, and read it again."
                )
            yield memory

    def _test(self, rules: Sequence[StoredRule], progress: Progress) -> list["TestedRule"]:
        from mpr.memory.learning.backtest import Backtest, worst_first

        backtest = Backtest({rule.id: rule for rule in rules}, self.snapshot.marks)
        found = [TestedRule(self, rule, backtest) for rule in rules]
        for number, each in enumerate(self.history(self.namespace, rules) if rules else (), 1):
            progress(number)
            backtest.add(each)
            self._tools |= each.get("tools", {})
            for tested in found:
                tested.note(each)
        for tested in found:
            tested.calls = worst_first(tested.calls)
        return found


@dataclass
class TestedRule(RuleView):
    """What a rule says, where it came from, and what it would have stopped."""

    places_title = "Calls that it would have stopped"
    review: Review
    rule: StoredRule
    backtest: "Backtest"
    calls: "list[BlockedCall]" = field(default_factory=list)
    excerpts: dict[tuple[str, int], Excerpt] = field(default_factory=dict)
    origins: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The request and the comment of each open conversation that it came from."""

    def __post_init__(self) -> None:
        self.id = self.rule.id

    def note(self, conversation: Conversation) -> None:
        """Keep what is needed of the conversation that was just tested."""
        id_, events = conversation["id"], conversation["events"]
        if id_ in self.rule.origin:
            self.origins[id_] = request_of(conversation), conversation.get("comment", "")
        for call in self.backtest.blocks.get(self.id, [])[len(self.calls) :]:
            event, past = events[call["event"]], events[: call["event"]]
            said = [e["text"] for e in past if e["type"] == "said" and e["by"] == "user"] or [""]
            text = call_text(event) if event["type"] == "call" else f"{REPLY} {event['text']}"
            self.excerpts[id_, call["event"]] = Excerpt(text, said[0], said[-1])
            self.calls.append(call)

    @property
    def record(self) -> Record | None:
        """On the open conversations or, if there are none, as the memory has it."""
        tested = self.backtest.runs and self.id in self.backtest.rules
        return self.backtest.record(self.id) if tested else self.rule.record

    @property
    def rank(self) -> tuple[object, ...]:
        """By tasks, since many tries at one task are little more evidence than one."""
        rule, record = self.rule, self.record or Record()
        tasks = record.passed_tasks - record.failed_tasks
        runs = record.passed_stopped - record.failed_stopped
        return not rule.active, not rule.executable, tasks, runs, -record.failed_stopped, rule.id

    def entry(self) -> Line:
        """Its label is its decision, or else its record in short."""
        rule, record = self.rule, self.record
        if rule.approved:
            asks = "ask" if rule.effect == "ask" else "approved"
            return line("retired" if rule.status == "retired" else asks, one_line(rule.text), "dim")
        short = f"{record.failed_stopped}✗ {record.passed_stopped}✓" if record else "untested"
        return line(short if rule.executable else "advice", one_line(rule.text))

    def summary(self) -> list[Section]:
        return [
            section(f"Rule {self.id}", self.stated()),
            section("Record", self.record_lines()),
            section("Came from", self._origin()),
        ]

    def places(self) -> list[Place]:
        return [
            Place(self._entry(call), call["conversation"], call["event"]) for call in self.calls
        ]

    def about(self, place: int) -> list[Section]:
        call = self.calls[place]
        judge = ", as a model judged" if call["model_judged"] else ""
        title = f"In {call['conversation']} ({verdict_of(call['passed'])}{judge})"
        return [section(title, self._call(call)), *self.summary()[:2]]

    def json(self, whole: bool) -> Json:
        record = self.record and self.record.model_dump()
        return self.rule.model_dump(mode="json") | {"record": record, "blocked_calls": self.calls}

    def mark(self, place: int, right: bool) -> None:
        call = self.calls[place]
        self.backtest.mark(
            self.id, self.review.mark(self.id, call["conversation"], call["call"], right)
        )

    def stated(self) -> list[Line]:
        rule = self.rule
        signed = f" ({signature(rule.by, rule.at)})" if rule.by else ""
        lines = [
            line("says", rule.text, "strong"),
            line("does", logic(rule.effect, rule.action, rule.when), "code"),
            line("status", f"{rule.status}. {rule.reason}{signed}", TONES.get(rule.status, "")),
        ]
        if rule.threads and not rule.approved:
            lines.append(line("shown to", f"only {count(len(rule.threads), 'thread')}", "warn"))
        return lines

    def record_lines(self, old: Record | None = None) -> Iterator[Line]:
        if (record := self.record) is None:
            stops = self.rule.effect in ("forbid", "ask")
            yield line(
                "", "No conversation to test it on." if stops else "It stops no call.", "dim"
            )
            return
        now, before = dict(record), dict(old or {})
        for name in filter(now.get, ("failed", "passed")):
            stopped, tasks = now[f"{name}_stopped"], now[f"{name}_tasks"]
            text = f"{stopped:,} of {now[name]:,} that {name}"
            text += f", in {count(tasks, 'task')}" if tasks else ""
            text += f" (was {before[f'{name}_stopped']:,})" if before else ""
            yield line("stops", text, ("good" if name == "failed" else "bad") if stopped else "")
        if record.unjudged_stopped or not (record.failed or record.passed):
            yield line(
                "stops", f"{record.unjudged_stopped:,} of {record.unjudged:,} unjudged", "dim"
            )
        if record.model_judged:
            yield line("", f"A model gave {record.model_judged:,} of these verdicts.", "warn")
        if disputed := sum(self._entry(call).label == "disputed" for call in self.calls):
            yield line(
                "disputed", f"{count(disputed, 'call')} in conversations that passed", "warn"
            )
        if marks := [call["mark"] for call in self.calls if call["mark"] is not None]:
            yield line("marked", f"{marks.count(True)} right, {marks.count(False)} wrong")
        if record.unevaluated:
            yield line(
                "unsure", f"of {count(record.unevaluated, 'call')}, and so blocks them", "warn"
            )
        if lacking := self.backtest.cannot_tell.get(self.id):
            yield line(
                "cannot tell", f"for {count(len(lacking), 'call')}, whose record is cut", "warn"
            )
        if not self.backtest.runs:
            yield line("", "As the memory has it. No open conversation tests it.", "dim")

    def _entry(self, call: "BlockedCall") -> Line:
        """Its label says what the block is worth."""
        excerpt = self.excerpts[call["conversation"], call["event"]]
        text = one_line(f"{one_line(call['conversation'], 18)}  {excerpt.call[:400]}", 200)
        if call["mark"] is not None:
            return line("right" if call["mark"] else "wrong", text, "dim")
        if call["status"] != "ok":
            return line("held" if call["status"] in HELD else "no effect", text, "dim")
        label = {True: "disputed", False: "caught", None: "unjudged"}[call["passed"]]
        return line(label, text, "warn" if call["passed"] else "")

    def _call(self, call: "BlockedCall") -> Iterator[Line]:
        excerpt = self.excerpts[call["conversation"], call["event"]]
        if mark := self.review.marks.get((self.id, call["conversation"], call["call"])):
            yield mark_line(mark)
        yield line("call", excerpt.call, "code")
        if call["status"] != "ok":
            yield line("", f"It was {call['status']} at the time, so it is not counted.", "dim")
        if call["unevaluated"]:
            yield line("unsure", call["unevaluated"], "warn")
        for fact in fact_lines(call["facts"]):
            yield from shortened(fact.label, fact.text, TEXT_SHOWN, "code")
        if excerpt.request != excerpt.said:
            yield from shortened("request", excerpt.request, TEXT_SHOWN)
        yield from shortened("user said", excerpt.said, TEXT_SHOWN)

    def _origin(self) -> Iterator[Line]:
        rule = self.rule
        origin = sorted(rule.origin, key=lambda id_: id_ not in self.origins)
        failures = f", from {count(len(origin), 'failure')}" if origin else ""
        yield line("source", SOURCES.get(rule.source, rule.source) + failures)
        if rule.passage:
            yield line("policy", rule.passage)
        for id_ in origin[:ORIGINS_SHOWN]:
            request, comment = self.origins.get(id_, ("(not among those tested)", ""))
            yield line("failure", f"{id_}  {one_line(request, TEXT_SHOWN)}")
            yield from shortened("comment", comment, TEXT_SHOWN) if comment else ()


def call_text(call: ToolCall) -> str:
    if call["name"] == REPLY:
        return f"{REPLY} {call['args'].get('text')}"
    return f"{call['name']}({', '.join(pairs(call['args'], '='))})"


def mark_line(mark: Mark) -> Line:
    said = f"{'right' if mark.right else 'wrong'} ({signature(mark.by, mark.at)})"
    return line("marked", said, "good" if mark.right else "bad")


def when(time: str | None) -> str:
    """To the minute, in the zone in which it was written."""
    return one_line((time or "")[:16].replace("T", " "))


def signature(by: str, at: str | None) -> str:
    return f"by {by}, {when(at)} UTC"
