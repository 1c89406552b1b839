"""From a verdict on a recorded turn to evidence and rules.

A customer's words reach the model that writes rules, so what it writes from one conversation may
be that customer's wish. Such a rule is shown only in its own thread, until failures in three
threads bear it out, or someone who is trusted does.
"""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from weakref import WeakValueDictionary

from mpr.conversations.model import Conversation, calls_in, holders
from mpr.conversations.store import ConversationStore
from mpr.conversations.tables import Judgement, feedback_key, now
from mpr.errors import InputError
from mpr.memory.learning.backtest import CallTrail, Judged, fires_in, record_of
from mpr.memory.learning.calls.distil import distil
from mpr.memory.learning.calls.reflect import reflect
from mpr.memory.learning.gate import Gate, History, from_a_person, refutation
from mpr.memory.learning.ledger import Commit, Ledger
from mpr.memory.learning.particulars import quoted_data
from mpr.memory.rules.vocabulary import Vocabulary
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.snapshot import Snapshot
from mpr.models.chat import Chat
from mpr.records import Decision, Edit, Json, Lesson
from mpr.rule import Evidence, Rule, StoredRule
from mpr.verdicts import Verdict

ENVIRONMENT = "middleware"
THREADS_TO_SHARE = 3

_learning: "WeakValueDictionary[tuple[str, str], threading.Semaphore]" = WeakValueDictionary()


@dataclass(frozen=True)
class Learner:
    """For one namespace. It reads only what was recorded, which is masked already."""

    chat: Chat | None
    memory: RuleMemory
    store: ConversationStore
    reflector_prompt: str | None = None
    distiller_prompt: str | None = None
    trusted: bool = False

    @property
    def writes_rules(self) -> bool:
        return self.chat is not None and not self.memory.frozen

    def count(self, run_id: str) -> list[Decision]:
        """The evidence of a turn that did not fail. It reads no other conversation."""
        if self.memory.frozen:
            return []
        turn = self.store.own_part(self.memory.namespace, run_id)
        if evidence := evidence_of(turn):
            self.memory.note(evidence)
        doubted = turn.get("passed") and any(each.shadow for _, each in evidence)
        if not doubted or not self.memory.reachable:
            return []
        ledger = Ledger(self.memory.current())
        self._retire_refuted(ledger, turn)
        if ledger.commit.revisions:
            self.memory.write(ledger.commit.revisions)
        return ledger.commit.decisions

    def reflect(self, run_id: str) -> Lesson:
        """Why a turn that was recorded as failed did fail."""
        assert self.chat is not None
        return reflect(self.chat, self._get(run_id), self.reflector_prompt)

    def distil(self, run_id: str, lesson: Lesson) -> Lesson:
        assert self.chat is not None
        conversation, snapshot = self._get(run_id), self.memory.snapshot()
        return distil(self.chat, conversation, lesson, snapshot, self.distiller_prompt)

    def commit(self, run_id: str, lesson: Lesson | None) -> list[Decision]:
        """Pass an evaluator's failed turn, and its lesson if there is one, through the gate."""
        return self._commit(run_id, "evaluator", lesson, self.trusted)

    def feedback(
        self,
        id: str,
        verdict: Verdict,
        thread: bool = False,
        trusted: bool = False,
        by: str | None = None,
    ) -> list[Decision]:
        """Keep a person's verdict, then learn from it. Each different comment is learned from
        once. With `thread`, it is about all turns up to that one, and `id` may be a thread's."""
        for name, value in (("passed", verdict.passed), ("thread", thread), ("trusted", trusted)):
            if not isinstance(value, bool):
                raise InputError(f"`{name}` must be True or False, not {value!r}.")
        if not isinstance(verdict.comment, str):
            raise InputError(f"`comment` must be text, not {type(verdict.comment).__name__}.")
        namespace, trusted = self.memory.namespace, trusted or self.trusted
        run_id = (self.store.latest_of(namespace, id) if thread else None) or id
        # A double click then asks the model once. Between processes, the first lesson counts.
        with _learning.setdefault((namespace, run_id), threading.Semaphore()):
            key = self._judge(run_id, verdict, thread, by)
            if (learned := self.store.learned(namespace, run_id).get(key)) is not None:
                return self._write(learned) + (self._vouch_for(learned) if trusted else [])
            if verdict.passed or not self.writes_rules:
                # Under another key, so that a model can still learn from this comment later.
                return self._commit(run_id, f"{key} counted", None, trusted)
            return self._commit(run_id, key, self.distil(run_id, self.reflect(run_id)), trusted)

    def _get(self, run_id: str) -> Conversation:
        return self.store.get(self.memory.namespace, run_id)

    def _judge(self, run_id: str, verdict: Verdict, whole: bool, by: str | None) -> str:
        """Store the verdict. Its key is that of the one before it, if it says nothing more."""
        comment = self.store.redactor.comment(verdict.comment, self._get(run_id))
        given = Judgement(passed=verdict.passed, comment=comment, whole=whole, judged_by="person")
        before = self.store.verdict(self.memory.namespace, run_id)
        if before and before.get("judged_by") == "person":
            given["whole"] = whole or before.get("whole", False)
            if comment in before.get("comment", ""):
                given["comment"] = before.get("comment", "")
        given["at"] = now()
        self.store.judge(self.memory.namespace, run_id, given | {"by": by} if by else given)
        return feedback_key(given["passed"], given["comment"], given["whole"])

    def _commit(
        self, run_id: str, key: str, lesson: Lesson | None, trusted: bool
    ) -> list[Decision]:
        """The decisions reach the turn's row before the memory. So a step that is repeated after a
        crash decides nothing anew, and no rule outlives a purge that overtook it."""
        commit = (
            Commit() if self.memory.frozen else self._decide(self._get(run_id), lesson, trusted)
        )
        learned = {**commit.as_json(), "lesson": lesson}
        return self._write(self.store.add_learned(self.memory.namespace, run_id, key, learned))

    def _write(self, learned: Json) -> list[Decision]:
        commit = Commit.from_json(learned)
        if not self.memory.frozen:
            self.memory.write(commit.revisions, commit.evidence)
        return commit.decisions

    def _decide(self, conversation: Conversation, lesson: Lesson | None, trusted: bool) -> Commit:
        ledger = Ledger(self.memory.snapshot())
        turn = self.store.own_part(self.memory.namespace, conversation["id"])
        ledger.commit.evidence += [each for each in evidence_of(turn) if each[0] in ledger.rules]
        if conversation["passed"]:
            self._retire_refuted(ledger, turn)
            return ledger.commit
        edits, trail = lesson["edits"] if lesson else [], CallTrail.of(conversation)
        caught = [r for r in ledger.stopping if r.threads and fires_in(r, [trail])]
        proposed = [Rule(text="-", action=e["rule"]["action"]) for e in edits if e["rule"]]
        history = self._history(trail, [*proposed, *caught], ledger.snapshot)
        gate = Gate(
            ledger,
            Vocabulary.of_tools(conversation["tools"]),
            "model",
            ENVIRONMENT,
            conversation.get("actor", ""),
            [trail],
            history=history,
            threads=() if trusted else (trail.task,),
        )
        for edit in edits:
            if allowed := _allowed_edit(edit, conversation, gate):
                gate.apply(allowed)
        for problem in lesson["problems"] if lesson else ():
            # A problem repeats what the model wrote, and decisions are logged.
            reason = quoted_data(problem, [conversation]) or f"Not well-formed: {problem}"
            ledger.note(None, "", "rejected", reason)
        written = _written(ledger.commit)
        for id_ in dict.fromkeys([*written, *(rule.id for rule in caught)]):
            _widen(gate, ledger.rules[id_], proposed_here=id_ in written)
        return ledger.commit

    def _history(self, trail: CallTrail, rules: Sequence[Rule], snapshot: Snapshot) -> History:
        def load() -> list[CallTrail]:
            tools = {name for rule in rules for name in rule.actions}
            sample = self.store.sample(self.memory.namespace, tools)
            whole = (c for c in sample if not c["partial"] and c["id"] != trail.episode)
            return [*map(CallTrail.of, whole), trail]

        return History(load, snapshot, growing=True)

    def _retire_refuted(self, ledger: Ledger, passed: Conversation) -> None:
        """A learned rule would have held a call of a turn that passed. Each turn's row says which
        rules would have held it, so weighing that needs no back-test."""
        doubted = {id_ for event in passed["events"] for id_ in event.get("shadow", ())}
        for rule in ledger.stopping:
            if rule.id not in doubted or from_a_person(rule, ledger.snapshot):
                continue
            rows = self.store.latest_judged(self.memory.namespace, _last_change(rule, ledger))
            runs = {row.id: Judged(row.task, row.standing == "passed") for row in rows}
            stopped = {row.id for row in rows if f" {rule.id} " in row.shadow}
            stopped |= {id_ for id_ in rule.origin if id_ in runs and not runs[id_].passed}
            # A person's word on a block outranks the verdict, which is about the whole turn.
            for mark in ledger.snapshot.marks(rule.id):
                if mark.conversation in runs and mark.right == runs[mark.conversation].passed:
                    stopped.discard(mark.conversation)
            if reason := refutation(rule, record_of(runs, stopped)):
                ledger.revise(rule, "retired", reason, status="retired", episodes=(passed["id"],))

    def _vouch_for(self, learned: Json) -> list[Decision]:
        """Trusted feedback has repeated what a customer said."""
        ledger = Ledger(self.memory.snapshot())
        for id_ in _written(Commit.from_json(learned)):
            if (rule := ledger.rules.get(id_)) and rule.threads and rule.active:
                ledger.revise(rule, "promoted", "Trusted feedback bears it out.", threads=())
        return self._write(dict(ledger.commit.as_json())) if ledger.commit.revisions else []


def evidence_of(turn: Conversation) -> list[tuple[str, Evidence]]:
    """From one turn's own events. With no verdict, that a rule was recalled says nothing."""
    fired = Counter(id_ for call in calls_in(turn["events"]) for id_ in holders(call))
    shadow = Counter(id_ for event in turn["events"] for id_ in event.get("shadow", ()))
    recalled = turn.get("recalled", [])
    return [
        (
            id_,
            Evidence(
                episode=turn["id"],
                task=turn["task"],
                actor=turn.get("actor", ""),
                won=turn.get("passed"),
                late=turn.get("judged_by") == "person",
                recalled=id_ in recalled,
                fired=fired[id_],
                shadow=shadow[id_],
            ),
        )
        for id_ in sorted({*fired, *shadow, *(recalled if "passed" in turn else ())})
    ]


def _allowed_edit(edit: Edit, conversation: Conversation, gate: Gate) -> Edit | None:
    """The edit, as far as this conversation may make it."""
    fields = edit["rule"] or {}
    texts = [str(fields.get(name) or "") for name in ("text", "when", "passage")]
    if why := quoted_data("\n".join(texts), [conversation]):
        gate.ledger.note(None, "", "rejected", why)
        return None
    if edit["rule"]:
        # Examples from a live turn would be made of a customer's values.
        edit = edit | {"rule": {k: v for k, v in fields.items() if k not in ("blocks", "allows")}}
    target = gate.ledger.rules.get(edit["id"] or "")
    if edit["op"] == "add" or target is None or gate.threads in ((), target.threads):
        return edit
    if edit["op"] == "revise":
        return Edit(op="add", id=None, rule=edit["rule"])
    reason = "Other threads rely on this rule, so one customer's conversation cannot retire it."
    gate.ledger.note(target.id, target.text, "rejected", reason)
    return None


def _written(commit: Commit) -> list[str]:
    """The rules that stand for what the model proposed."""
    kept = (d for d in commit.decisions if d["verdict"] in ("admitted", "merged", "revised"))
    return [each["rule"] for each in kept if each["rule"]]


def _widen(gate: Gate, rule: StoredRule, proposed_here: bool) -> None:
    """Show a private rule to more threads, now that a failure in this one bears it out."""
    if not rule.threads or not rule.active or from_a_person(rule, gate.ledger.snapshot):
        return
    assert gate.history is not None
    threads = tuple(dict.fromkeys([*rule.threads, *(gate.threads if proposed_here else ())]))
    caught = gate.history.record(rule).failed_tasks if rule.executable else 0
    if proposed_here and not gate.threads:
        gate.ledger.revise(rule, "promoted", "Trusted feedback bears it out.", threads=())
    elif (count := max(len(threads), caught)) >= THREADS_TO_SHARE:
        reason = f"Failures in {count} threads bear it out, so every thread is shown it."
        gate.ledger.revise(rule, "promoted", reason, threads=())
    elif threads != rule.threads:
        gate.ledger.revise(rule, "revised", "A second thread is shown it.", threads=threads)


def _last_change(rule: StoredRule, ledger: Ledger) -> str:
    """The turn that last changed what the rule holds, if one has. Earlier counts are another's."""
    revisions = ledger.snapshot.history(rule.id)
    for old, new in reversed(list(pairwise(revisions))):
        if (old.action, old.when) != (new.action, new.when):
            return new.episodes[0] if new.episodes else ""
    return ""
