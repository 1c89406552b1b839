"""Guarding, recording and learning from one agent, in the steps of a turn.

`RuleMiddleware` and `mpr.create_agent` both call these. Each takes the graph's state, and most
return an update to it. All are sync: from an event loop, call them through `offload`.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from langchain_core.messages import SystemMessage, ToolMessage
from langchain_core.messages import ToolCall as SentCall
from langchain_core.tools import BaseTool

from mpr.background import run_coroutine
from mpr.conversations.model import Said, ToolCall
from mpr.conversations.redaction import Redactor
from mpr.conversations.store import Conversations, beside
from mpr.errors import InputError
from mpr.live import checks, guidance, turn
from mpr.live.arguments import received, tools_of
from mpr.live.episodes import shadows
from mpr.live.evaluation import detached, evaluate
from mpr.live.host_facts import HostFacts, Wait
from mpr.live.learner import Learner
from mpr.live.messages import NOTE, answer_in, note_on, pending, text_of
from mpr.live.options import Options
from mpr.live.reader import Reader
from mpr.live.recorder import Ending, Recorder
from mpr.live.reporting import log, logged, report_held, report_learned
from mpr.live.state import Checked, GuardState, State, Turn
from mpr.live.tenants import Tenants
from mpr.live.threads import Threads
from mpr.memory.learning.outcomes import evidence_of
from mpr.memory.store.memory import RuleMemory
from mpr.models.chat import open_chat
from mpr.models.wrapped import Model
from mpr.records import Decision, Episode, Json, Lesson
from mpr.rule import digest
from mpr.runs.folder import Run
from mpr.verdicts import Verdict

GIVING_UP = "I could not complete this request, because the actions that I tried are not allowed."
NOT_LEARNED = (
    "The memory cannot be reached, so nothing is learned from the run %s. Its verdict is kept. "
    "To learn from it later, give it to `feedback`."
)
EXPIRY_SECONDS = 3600


@dataclass(frozen=True)
class Guidance:
    system: SystemMessage | None
    """The system message with the recalled rules."""
    update: GuardState
    gives_up: bool
    """Too many calls were refused. Reply with `GIVING_UP`, and do not call the model."""


class Supervisor:
    def __init__(
        self, model: Model | None, memory: RuleMemory | str | Path, options: Options
    ) -> None:
        self.options = options
        self.tenants = Tenants(memory, options)
        folder = options.conversations or beside(self.tenants.location)
        if folder is None:
            raise InputError("This memory is not a folder. Name one with `conversations=`.")
        self.conversations = Conversations(Path(folder).expanduser().resolve())
        self._chat = None if model is None else open_chat(model)
        self._redactor = Redactor(options.redact)
        self._facts = HostFacts(options.facts)
        self._read, self._threads = Reader(self._failed), Threads()
        self._recorder = Recorder(self.conversations, self._threads, self._redactor)
        self._next_expiry = 0.0

    def begin(self, state: State, context: Any, namespace: str | None = None) -> GuardState:
        # The namespace is kept in the state, since a resumed run loses its context.
        now = turn.begin(state, namespace or self.tenants.of_request(context), self._read)
        return {"mpr_turn": now, "mpr_calls": [], "mpr_run_id": None}

    def guide(
        self,
        state: State,
        context: Any,
        system: SystemMessage | None,
        tools: Iterable[BaseTool | Json],
        actor: str,
    ) -> Guidance:
        """Before each model call. Apply the update together with the model's reply."""
        known = state.get("mpr_tools") or {}
        described = known
        with logged("describe the tools"):
            described = known | tools_of(tools)
        now = turn.caught_up(state, self._turn(state, context), self._read, described)
        # Later in a turn, the check of a call has just read the rules.
        fresh = None if now["asked"] else False
        if not now["asked"] and system is not None:
            now = _with_system(now, state, text_of(system))
        now |= {"asked": True, "actor": actor}
        gives_up = turn.rounds_with("refused", now) > self.options.max_refusals
        with logged("recall rules"):
            snapshot, rulebook = self.tenants.rules(now["namespace"], fresh)
            rulebook.warn_of_misfits(described)
            now = guidance.recalled(now, snapshot, self._redactor)
        update = GuardState(mpr_turn=now)
        if state.get("mpr_calls"):
            update["mpr_calls"] = []
        if described != known:
            update["mpr_tools"] = described
        return Guidance(guidance.with_rules(system, now), update, gives_up)

    def check(
        self,
        state: State,
        runtime: Any,
        sent: SentCall,
        tool: BaseTool | None,
        wait: Wait = run_coroutine,
        earlier: Checked | None = None,
    ) -> Checked:
        """Before each tool call. It may interrupt, to ask a person. `runtime` is the tool's.
        What a person answered in an `earlier` check of this call still stands."""
        context = getattr(runtime, "context", None)
        now = turn.caught_up(state, self._turn(state, context), self._read)
        message, batch = pending(state["messages"])
        call = ToolCall(
            type="call",
            id=sent["id"] or "",
            name=sent["name"],
            args={},
            status="unanswered",
            result=None,
            time=checks.time_of(self.options.clock()),
        )
        if message.id:
            call["message"] = message.id
        rulebook, approved = None, list(earlier.get("approved", ())) if earlier else []
        with logged("read the rules, so a tool call is refused"):
            rulebook = self.tenants.rules(now["namespace"], fresh=True)[1]
        if rulebook is None:
            call, edited = checks.refused(call, checks.UNREADABLE), None
        else:
            call, edited = checks.Check(
                guard=rulebook.guard,
                scene=partial(self._threads.scene, state, now, alone=len(message.tool_calls) == 1),
                receive=lambda args: received(tool, args, runtime),
                may_challenge=turn.rounds_with("challenged", now) <= self.options.max_refusals,
                was_asked=earlier is None and rulebook.has_asked(call["name"]),
                approved=approved,
                with_context=partial(self._facts.added, context=context, wait=wait),
            ).of(call, sent["args"], batch, earlier.get("edited") if earlier else None)
        report_held(call, now["namespace"])
        checked = Checked(call=call, place=_place(sent, message.tool_calls), said=text_of(message))
        if approved:
            checked["approved"] = approved
        return checked if edited is None else checked | {"edited": edited}

    def may_ask(self, namespace: str, tool: str) -> bool:
        """Whether `check` may interrupt for a call of this tool, by the rules that it last read."""
        with logged("read the rules"):
            return self.tenants.rules(namespace, fresh=None)[1].has_asked(tool)
        return True

    def answered(self, checked: Checked, result: Any) -> Checked:
        """After a call has run: `result` is what its tool returned or raised."""
        call, answer = checked["call"].copy(), answer_in(result, checked["call"]["id"])
        raised = isinstance(result, BaseException)
        call["result"] = text = f"Error: {result!r}" if raised else _text(answer)
        error = raised or (answer is not None and answer.status == "error")
        call["status"] = "failed" if error or self._failed(call["name"], text) else "ok"
        if answer is not None:
            answer.response_metadata[NOTE] = note_on(call)
        return Checked(call=call, place=checked["place"], said=checked["said"])

    def evaluate(self, state: State, context: Any, wait: Wait = run_coroutine) -> Verdict | None:
        if self.options.evaluator is None:
            return None
        now = turn.caught_up(state, self._turn(state, context), self._read)
        return evaluate(self.options.evaluator, turn.own_messages(state, now), wait)

    def finish(self, state: State, context: Any, ending: Ending, learn: bool = True) -> GuardState:
        """Record the turn. Unless `learn`, a failure is left to `reflect`, `distil` and `commit`.
        To drop the turn from its thread, as a retry does, apply only the update's `mpr_run_id`."""
        now, run_id = turn.caught_up(state, self._turn(state, context), self._read), None
        namespace = now["namespace"]
        self.expire_if_due()
        with logged("record the run"):
            path, episode = self._record(state, now, ending)
            run_id = path.name
            if episode["outcome"] != "lost":
                self._count(namespace, episode)
            elif learn:
                learns = self._chat is not None and self.tenants.answers(namespace)
                lesson = self.reflect(namespace, run_id) if learns else None
                self.commit(namespace, run_id, self.distil(namespace, run_id, lesson))
        thread = self._threads.after(state, now, run_id)
        update = GuardState(mpr_run_id=run_id, mpr_turn=None, mpr_thread=thread, mpr_calls=[])
        return update | {"mpr_exchanges": []} if state.get("mpr_exchanges") else update

    def broke_off(
        self, state: State, context: Any, ending: Ending, last: Sequence[Checked] = ()
    ) -> None:
        """Record a turn that an exception or a handoff ends. If other middleware lets it go on
        after all, its final record replaces this one."""
        with logged("record the run"):
            state = {**state, "mpr_calls": [*(state.get("mpr_calls") or ()), *last]}
            now = turn.caught_up(state, self._turn(state, context), self._read)
            self._threads.broke_off(now, self._record(state, now, ending)[0])

    def reflect(self, namespace: str, run_id: str) -> Lesson | None:
        """None if there is no model to ask, or it failed. Feedback can still learn from the run."""
        if self._chat is not None:
            with logged(f"learn from the run {run_id}"), detached():
                return self._learner(namespace).reflect(self.conversations.find(namespace, run_id))
        return None

    def distil(self, namespace: str, run_id: str, lesson: Lesson | None) -> Lesson | None:
        learner = self._learner(namespace)
        if lesson is not None and learner.writes_rules and self.tenants.answers(namespace):
            with logged(f"learn from the run {run_id}"), detached():
                return learner.distil(self.conversations.find(namespace, run_id), lesson)
        return lesson

    def commit(self, namespace: str, run_id: str, lesson: Lesson | None) -> list[Decision]:
        decisions: list[Decision] = []
        with logged(f"update the memory after the run {run_id}"):
            path = self.conversations.find(namespace, run_id)
            work = partial(self._learner(namespace).commit, path, lesson)
            if (made := self.tenants.unless_down(namespace, work)) is not None:
                decisions = made
            else:
                self._note(namespace, Run(path).episode(run_id))
                log.warning(NOT_LEARNED, run_id)
        report_learned(decisions, namespace, run_id)
        return decisions

    def feedback(
        self, run_id: object, passed: bool, comment: str, namespace: str | None, thread: bool
    ) -> list[Decision]:
        for name, value in (("passed", passed), ("thread", thread)):
            if not isinstance(value, bool):
                raise InputError(f"`{name}` must be True or False, not {value!r}.")
        if not isinstance(comment, str):
            raise InputError(f"`comment` must be text, not {type(comment).__name__}.")
        namespace = self.tenants.named(namespace)
        if self.tenants.location is None and self.tenants.memory(namespace).frozen:
            raise InputError("This agent has no memory to learn into. Pass `memory=` a folder.")
        self.expire_if_due()
        latest = self.conversations.latest_of(namespace, str(run_id)) if thread else None
        path = latest or self.conversations.find(namespace, str(run_id))
        verdict = Verdict(passed, self._redactor.text(comment))
        with detached():
            decisions = self._learner(namespace).feedback(path, verdict, thread)
        report_learned(decisions, namespace, path.name)
        return decisions

    def purge(self, namespace: str | None) -> None:
        memory = self.tenants.memory(self.tenants.named(namespace))
        self.conversations.purge(memory.namespace)
        memory.purge()
        self._threads.forget()
        self._read.forget()

    def expire_if_due(self) -> None:
        if time.monotonic() >= self._next_expiry:
            self._next_expiry = time.monotonic() + EXPIRY_SECONDS
            with logged("delete expired conversations"):
                self.conversations.expire(self.options.retention_days)

    def _turn(self, state: State, context: Any) -> Turn:
        # A hand-built graph has none, nor has a thread that was paused before we were added.
        return turn.resumed(state, self._read) or turn.before_calls(
            state, self.tenants.of_request(context), self._read
        )

    def _record(self, state: State, now: Turn, ending: Ending) -> tuple[Path, Episode]:
        snapshot, shadow = None, {}
        with logged("count what the rules would have blocked"):
            snapshot, rulebook = self.tenants.rules(now["namespace"], fresh=None)
            shadow = shadows(self._threads.scenes(state, now), rulebook.guard)
        earlier = self._threads.broken(now)
        return self._recorder.record(state, now, ending, shadow, snapshot, earlier)

    def _count(self, namespace: str, episode: Episode) -> None:
        """A turn that did not fail gives evidence. Only a pass that a rule would have blocked
        needs the gate."""
        if episode["outcome"] == "won" and any(step["shadow"] for step in episode["steps"]):
            self.commit(namespace, episode["id"], None)
        else:
            with logged(f"update the memory after the run {episode['id']}"):
                self._note(namespace, episode)

    def _note(self, namespace: str, episode: Episode) -> None:
        # With no outcome, that a rule was recalled says nothing. That it blocked does.
        judged = episode["outcome"] != "unjudged"
        telling = judged or any(step["fired"] or step["shadow"] for step in episode["steps"])
        if telling and not self.tenants.memory(namespace).frozen:
            evidence = [(id, e) for id, e in evidence_of(episode) if judged or e.fired or e.shadow]
            self.tenants.note(namespace, evidence, self.conversations.root)

    def _learner(self, namespace: str) -> Learner:
        prompts = (self.options.reflector_prompt, self.options.distiller_prompt)
        return Learner(self._chat, self.tenants.memory(namespace), self.conversations, *prompts)

    def _failed(self, tool: str, result: str) -> bool:
        """A result that the host's test cannot read does not count as done."""
        with logged("tell whether a call failed"):
            return bool(self.options.failed(tool, result))
        return True


def _with_system(now: Turn, state: State, text: str) -> Turn:
    """A thread holds its system prompt again only when that has changed."""
    thread = state.get("mpr_thread")
    if not text or (thread and digest(text) == thread["system"]):
        return now
    events, own = now["events"], now["own"]
    system = Said(type="said", by="system", text=text)
    return now | {"events": [*events[:own], system, *events[own:]], "own": own + 1}


def _place(sent: SentCall, calls: Sequence[SentCall]) -> int:
    same = [place for place, call in enumerate(calls) if call["id"] == sent["id"]]
    return min(same, key=lambda place: calls[place]["args"] != sent["args"], default=0)


def _text(answer: ToolMessage | None) -> str:
    return "" if answer is None else text_of(answer)
