"""`Guard`: the rules of one agent, with its records and its learner. It knows no framework."""

import inspect
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import wait
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID, uuid4

from langchain_core.embeddings import Embeddings
from langchain_core.messages import AnyMessage

from mpr.background import offload, run_coroutine, start
from mpr.conversations.model import Conversation, Event, FailureTest, Tool, ToolCall
from mpr.conversations.readers.messages import events_of
from mpr.conversations.schemas import parameters_of
from mpr.conversations.store import ConversationStore, address_of, store_for, thread_key
from mpr.conversations.values import plain
from mpr.errors import InputError
from mpr.guard.arguments import AnyTool, tools_of
from mpr.guard.learner import Learner
from mpr.guard.memories import Memories, Namespace
from mpr.guard.reporting import detached, log, logged, report_learned
from mpr.guard.turn import Turn, TurnState
from mpr.memory.store.memory import RuleMemory
from mpr.models.chat import open_chat
from mpr.models.wrapped import Model
from mpr.records import Decision, Json, Lesson
from mpr.verdicts import Verdict, read_verdict

Judgement = bool | tuple[bool, str] | None
Evaluator = Callable[[list[AnyMessage]], Judgement | Awaitable[Judgement]]

GIVING_UP = "I could not complete this request, because the actions that I tried are not allowed."
GIVING_UP_LATE = (
    "I could not complete all of this request, because a further step is not allowed. "
    "These steps were carried out, and have not been undone: {}."
)
NOT_LEARNED = (
    "The memory cannot be reached, so nothing is learned from the turn %s. Its verdict is kept. "
    "To learn from it later, give it to `feedback`."
)
EXPIRY_SECONDS, EXPIRY_WAIT = 3600, 0.5


class Guard:
    """Recalls rules, checks calls and replies, records turns, and learns from those that fail.

    `model` writes the rules; None learns none. `evaluator` judges each turn from its messages.
    `namespace` is a name, or a function of the turn's context. docs/reference.md has the rest.
    """

    def __init__(
        self,
        model: Model | None,
        memory: RuleMemory | str | Path,
        *,
        evaluator: Evaluator | None = None,
        namespace: Namespace | None = None,
        embeddings: Embeddings | None = None,
        max_refusals: int = 3,
        give_up: str | Callable[[list[Json]], str] | None = None,
        conversations: str | Path | None = None,
        redact: Callable[[str], str] | None = None,
        retention_days: int = 30,
        challenge: bool = False,
        trusted: bool = False,
        holdout: float = 0,
        recall_tokens: int = 2000,
        recall_enforced: bool = True,
        nudge: bool | None = None,
        facts: Callable[..., Any] | None = None,
        failed: FailureTest | None = None,
        clock: Callable[[], datetime] = datetime.now,
        max_stale: float | None = None,
        reflector_prompt: str | None = None,
        distiller_prompt: str | None = None,
    ) -> None:
        check_counts(
            0, max_refusals=max_refusals, retention_days=retention_days, recall_tokens=recall_tokens
        )
        check_switches(challenge=challenge, trusted=trusted, recall_enforced=recall_enforced)
        check_switches(nudge=False if nudge is None else nudge)
        if type(holdout) not in (int, float) or not 0 <= holdout <= 1:
            raise InputError(f"`holdout` is a share from 0 to 1, such as 0.1, not {holdout!r}.")
        _check_function("evaluator", evaluator, "the turn's messages", 1)
        _check_function("redact", redact, "a text", 1)
        _check_function("failed", failed, "a tool's name and its result's text", 2)
        _check_function("clock", clock, "nothing, which returns a datetime", 0)
        if not isinstance(give_up, str):
            _check_function("give_up", give_up, "the calls that worked (or a text)", 1)
        self._facts_take = _check_function("facts", facts, "the context and the call", 2, 1, 0)

        self.evaluator, self.max_refusals, self.challenge = evaluator, max_refusals, challenge
        self.holdout, self.retention_days, self.nudge = holdout, retention_days, nudge
        self.recall_tokens, self.recall_enforced = recall_tokens, recall_enforced
        self.failed = failed and partial(_has_failed, failed)
        self._give_up, self._facts, self._clock = give_up, facts, clock
        self._chat = None if model is None else open_chat(model)
        self._learner_for = partial(
            Learner,
            reflector_prompt=reflector_prompt,
            distiller_prompt=distiller_prompt,
            trusted=trusted,
        )
        self._next_expiry = 0.0
        self.memories = Memories(memory, namespace, embeddings, max_stale, conversations)
        self._open_store(conversations, redact)

    def _open_store(self, place: str | Path | None, redact: Callable[[str], str] | None) -> None:
        if (store := store_for(self.memories.location, place, redact)) is None:
            raise InputError(
                "This memory is not a folder, so say where turns are recorded: `conversations=` "
                "takes a folder or a PostgreSQL URL."
            )
        self.store: ConversationStore = store

    def turn(
        self,
        messages: Iterable[Any] | str,
        *,
        tools: Iterable[AnyTool] = (),
        thread: str | None = None,
        context: Any = None,
        run_id: str | UUID | None = None,
        actor: str = "",
    ) -> Turn:
        """Begin a turn. `messages` is the conversation so far, in any SDK's form, and ends with the
        request. With `tools`, or their schemas, arguments are checked as those get them."""
        if isinstance(messages, Mapping):
            raise InputError("`messages` is the conversation so far: a list of messages, or text.")
        given = {name: tool for tool in tools for name in tools_of([tool])}
        described = tools_of(given.values())
        said = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        events = self.read(said, described)
        state = self.begin(events, self.memories.of_request(context), thread, run_id)
        self.meet(state["namespace"], described)
        return Turn(self, state | {"actor": actor}, described, context=context, given=given)

    def feedback(
        self,
        run_id: str | UUID,
        *,
        passed: bool,
        comment: str = "",
        namespace: str | None = None,
        thread: bool = False,
        trusted: bool = False,
    ) -> list[Decision]:
        """Judge a recorded turn, and learn from it if it failed. A repeat is harmless.

        With `thread`, the verdict is about all turns up to that one, and the id may be a thread's.
        With `trusted`, it is an operator's and not a customer's, so what it teaches is for all.
        """
        namespace = self.memories.named(namespace)
        if self.memories.location is None and self.memory(namespace).frozen:
            raise InputError("This agent has no memory to learn into. Pass `memory=` a folder.")
        self.expire_if_due()
        with detached():
            verdict = Verdict(passed, comment)
            decisions = self._learner(namespace).feedback(str(run_id), verdict, thread, trusted)
        report_learned(decisions, namespace, str(run_id))
        return decisions

    async def afeedback(
        self,
        run_id: str | UUID,
        *,
        passed: bool,
        comment: str = "",
        namespace: str | None = None,
        thread: bool = False,
        trusted: bool = False,
    ) -> list[Decision]:
        judge = partial(self.feedback, passed=passed, comment=comment, namespace=namespace)
        return await offload(partial(judge, run_id, thread=thread, trusted=trusted))

    def memory(self, namespace: str | None = None) -> RuleMemory:
        """The rules, to list, add, approve or retire."""
        return self.memories.memory(self.memories.named(namespace))

    def misfits(self, tools: Iterable[AnyTool], namespace: str | None = None) -> dict[str, str]:
        """By rule id: why a rule does not fit these tools, such as a misspelt argument."""
        rules = self.memories.rules(self.memories.named(namespace), True, None, False)
        return {rule.id: fault for rule, fault in rules.misfits(tools_of(tools))}

    def conversation(self, run_id: str | UUID, namespace: str | None = None) -> Path | str:
        """A turn's address, for `mpr show`, `mpr debug` and `mpr report`."""
        self.expire_if_due()
        return address_of(self.store, self.memories.named(namespace), str(run_id))

    def expire(self) -> None:
        """Delete the conversations, of every namespace, that are past the retention period."""
        self.store.expire(self.retention_days)

    def purge(self, namespace: str | None = None) -> None:
        """Delete a namespace's conversations, rules and evidence. There is no way back."""
        memory = self.memory(namespace)
        for folder in self.store.purge(memory.namespace):
            log.warning("%s quotes these conversations, and is on another machine.", folder)
        memory.purge()

    # The steps of a turn, for `Turn` and the integrations

    def read(self, messages: Iterable[Any], tools: Mapping[str, Tool]) -> list[Event]:
        parameters = {name: parameters_of(tool["parameters"]) for name, tool in tools.items()}
        return events_of(messages, self.failed, parameters)

    def begin(
        self,
        events: list[Event],
        namespace: str,
        thread: str | None,
        run_id: str | UUID | None,
        task: str | None = None,
    ) -> TurnState:
        """`events` end with the request."""
        since, is_read = time.time(), False
        with logged("read the rules"):
            is_read = bool(self.memory(namespace).current())
        if is_read and self._chat is None:
            self.memories.require(namespace)
        asking = (i for i in reversed(range(len(events))) if events[i].get("by") == "user")
        own, id = next(asking, len(events)), str(uuid4())
        thread = None if thread is None else str(thread)
        task = task or (thread and thread_key(thread))
        with logged("look for the turn's record"):
            id = self.store.new_id(namespace, str(run_id)) if run_id else id
            task = task or (self.store.task_of(namespace, events[:own]) if own else None)
        return TurnState(
            key=uuid4().hex,
            id=id,
            namespace=namespace,
            thread=thread,
            task=task or id,
            since=since,
            actor="",
            events=events,
            own=own,
            shown={},
            recalled=[],
            reminded=[],
            stop=None,
        )

    def meet(self, namespace: str, tools: Mapping[str, Tool]) -> None:
        """So that a rule which does not fit these tools is noticed, now and when one is written."""
        with logged("compare the rules with the tools"):
            self.memories.warn_of_misfits(namespace, tools)
            if tools and not (memory := self.memory(namespace)).frozen:
                memory.remember_tools(tools, create=self._chat is not None)

    def now(self) -> str:
        return with_offset(self._clock())

    def with_facts(self, call: ToolCall, context: Any) -> ToolCall:
        """If the host's function fails, the call has no `context`, so rules that read it refuse."""
        if self._facts is not None:
            with logged("get the application's facts"):
                about = {"name": call["name"], "args": plain(call["args"])}
                facts = _awaited(self._facts(*(context, about)[: self._facts_take]))
                if not isinstance(facts, Mapping):
                    raise InputError(f"`facts` returned {type(facts).__name__}. Return a dict.")
                call["context"] = plain(facts)
        return call

    def masked(self, text: str, around: Conversation) -> str:
        """Without secrets, such as the passwords that were used in `around`."""
        return self.store.redactor.knowing(around).text(text)

    def giving_up(self, worked: Sequence[ToolCall]) -> str:
        if isinstance(self._give_up, str):
            return self._give_up
        if self._give_up is not None:
            with logged("word the reply"):
                calls = [
                    {"name": c["name"], "args": c["args"], "result": c["result"]} for c in worked
                ]
                return str(self._give_up(calls))
        names = ", ".join(dict.fromkeys(call["name"] for call in worked))
        return GIVING_UP_LATE.format(names) if names else GIVING_UP

    def evaluate(self, messages: Callable[[], list[AnyMessage]]) -> Verdict | None:
        if self.evaluator is not None:
            with logged("evaluate the turn"), detached():
                return read_verdict(_awaited(self.evaluator(messages())), "The evaluator")
        return None

    def expire_if_due(self) -> None:
        if time.monotonic() >= self._next_expiry:
            self._next_expiry = time.monotonic() + EXPIRY_SECONDS
            # A day's turns can take seconds to delete, which no request should wait for.
            wait([start(self._expire_quietly)], EXPIRY_WAIT)

    def _expire_quietly(self) -> None:
        with logged("delete expired conversations"):
            self.expire()

    # Learning from a recorded turn. A failure here fails no run: `feedback` can make up for it.

    def learn(self, namespace: str, run_id: str, verdict: Verdict | None) -> None:
        if verdict is None or verdict.passed:
            self.count(namespace, run_id)
            return
        lesson = self.reflect(namespace, run_id) if self.can_learn(namespace) else None
        self.commit(namespace, run_id, self.distil(namespace, run_id, lesson))

    def can_learn(self, namespace: str) -> bool:
        writes = self._chat is not None and not self.memory(namespace).frozen
        return writes and self.memories.answers(namespace)

    def count(self, namespace: str, run_id: str) -> None:
        with logged(f"update the memory after the turn {run_id}"):
            report_learned(self._learner(namespace).count(run_id), namespace, run_id)

    def reflect(self, namespace: str, run_id: str) -> Lesson | None:
        if self._chat is not None:
            with logged(f"learn from the turn {run_id}"), detached():
                return self._learner(namespace).reflect(run_id)
        return None

    def distil(self, namespace: str, run_id: str, lesson: Lesson | None) -> Lesson | None:
        if lesson is not None and self.can_learn(namespace):
            with logged(f"learn from the turn {run_id}"), detached():
                return self._learner(namespace).distil(run_id, lesson)
        return lesson

    def commit(self, namespace: str, run_id: str, lesson: Lesson | None) -> list[Decision]:
        decisions = None
        with logged(f"update the memory after the turn {run_id}"):
            work = partial(self._learner(namespace).commit, run_id, lesson)
            if (decisions := self.memories.unless_down(namespace, work)) is None:
                self.count(namespace, run_id)
                log.warning(NOT_LEARNED, run_id)
        report_learned(decisions or [], namespace, run_id)
        return decisions or []

    def _learner(self, namespace: str) -> Learner:
        return self._learner_for(self._chat, self.memory(namespace), self.store)


def with_offset(now: datetime) -> str:
    """So that a back-test reads the same hour wherever it runs."""
    return (now if now.tzinfo else now.astimezone()).isoformat()


def check_counts(least: int, **counts: object) -> None:
    for name, count in counts.items():
        if type(count) is not int or count < least:
            raise InputError(f"`{name}` must be a whole number, {least} or more, not {count!r}.")


def check_switches(**switches: object) -> None:
    for name, switch in switches.items():
        if not isinstance(switch, bool):
            raise InputError(f"`{name}` must be True or False, not {switch!r}.")


def _check_function(name: str, function: Any, takes: str, *counts: int) -> int:
    """How many arguments it takes: the first of `counts` that fits."""
    for count in counts if function is not None else ():
        try:
            inspect.signature(function).bind(*range(count))
        except TypeError:
            continue
        except ValueError:
            pass  # Some built-in functions have no signature.
        return count
    if function is not None:
        raise InputError(f"`{name}` must be a function of {takes}.")
    return 0


def _has_failed(failed: FailureTest, tool: str, result: str) -> bool:
    """A result that the host's test cannot read does not count as done."""
    with logged("tell whether a call failed"):
        return bool(failed(tool, result))
    return True


def _awaited(answer: Any) -> Any:
    return run_coroutine(answer) if inspect.isawaitable(answer) else answer
