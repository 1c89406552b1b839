"""One turn of a guarded agent, from a request to its reply: recall, check and record."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self
from uuid import uuid4

from typing_extensions import TypedDict

from mpr.conversations.holds import CHALLENGED, POSTPONED, REFUSED, REMINDER, UNSENT
from mpr.conversations.model import REPLY, Conversation, Event, Said, Tool, ToolCall, calls_in
from mpr.conversations.readers.messages import arguments_of
from mpr.conversations.results import settle
from mpr.conversations.store import ThreadCalls
from mpr.conversations.values import Uncheckable
from mpr.errors import InputError
from mpr.guard.arguments import received
from mpr.guard.memories import is_for
from mpr.guard.messages import messages_of
from mpr.guard.reporting import logged, report_held
from mpr.memory.recall.retrieval import call_query, rule_line
from mpr.memory.rules.calls import CallRules, Hold, reply_call
from mpr.memory.rules.refusals import rejection_of, reminder_of, step_of
from mpr.records import Json, Rejection
from mpr.rule import StoredRule, digest
from mpr.text import quoted
from mpr.verdicts import Verdict

if TYPE_CHECKING:
    from mpr.guard.guard import Guard

INTRODUCTION = (
    "Lines inside <rules> are lessons from earlier conversations. Follow those that apply, unless "
    "they go against your other instructions."
)
UNREADABLE = "The rules cannot be read at the moment, so no tool may run."
THREAD_UNREADABLE = (
    "A rule depends on this conversation's other requests, and their record cannot be reached."
)
SAME_IDS = "These calls share an id, so their order is unknown. Make one call at a time."
UNFINISHED = "it did not finish"
_UNIQUE_ID = 16
"""A call's id of this length is not one of those that some models number anew in each message."""


class TurnState(TypedDict):
    """All that a turn knows. It is plain JSON, so any process can take the turn up."""

    key: str
    id: str
    """Its record's. The host may choose it, so it is not always unique to this turn."""
    namespace: str
    thread: str | None
    """The host's id for the thread."""
    task: str
    """A key for the thread, also where the host has none."""
    since: float
    """When the thread began. Calls of requests that had ended by then are not its own."""
    actor: str
    events: list[Event]
    own: int
    """Where this turn's request is among the events. Any before it came in with the input."""
    shown: dict[str, str | None]
    """By an event's number: a result as the model saw it, where other middleware rewrote it."""
    recalled: list[str]
    reminded: list[str]
    stop: str | None
    """Why it ends without a whole answer, if it does."""


@dataclass(frozen=True)
class Earlier:
    """The finished turns of a thread whose host does not send them again."""

    events: Callable[[], list[Event]] = list
    previous: str | None = None
    """The id of the last one that was recorded."""
    gap: bool = False
    """One since then could not be recorded."""


@dataclass(frozen=True)
class Refusal:
    power: Literal["forbid", "challenge", "ask"]
    """`ask`: run the call only if a person agrees."""
    text: str
    """Give this to the model, as the call's result or in answer to its reply."""
    rule: str | None
    facts: Json
    """The values that the rule read."""


class Turn:
    """Made by `Guard.turn`. Use it in a `with` block, so that it is recorded however it ends.

    Calls may be checked and run side by side, from several threads.
    """

    def __init__(
        self,
        guard: "Guard",
        state: TurnState,
        tools: Mapping[str, Tool],
        *,
        context: Any = None,
        earlier: Earlier | None = None,
        given: Mapping[str, Any] = {},
    ) -> None:
        """`given` are the tools themselves, by name, which know best what they will receive."""
        self.guard, self.state, self.tools, self.context = guard, state, dict(tools), context
        self.lock = threading.RLock()
        self._earlier, self._given = earlier or Earlier(), given
        self._message: str | None = None
        self._ended = False

    @property
    def id(self) -> str:
        """For `feedback`."""
        return self.state["id"]

    # For a loop of your own

    def prompt(self, system: str = "") -> str:
        """The system prompt, with the recalled rules."""
        self.note_system(system)
        return "\n\n".join(filter(None, [system, rules_block(self.recall())]))

    def say(self, text: str | None) -> None:
        """What the agent wrote beside the calls that are checked next."""
        self._message = uuid4().hex
        if text:
            self.state["events"].append(
                Said(type="said", by="agent", text=text, message=self._message)
            )

    def check(
        self, name: str, args: Json | str, id: str | None = None, *, approved: bool = False
    ) -> Refusal | None:
        """None if the call may run: then run it, and give its result to `done`. With `approved`,
        a person has agreed to it."""
        if not isinstance(name, str):
            raise InputError("Call it as check(tool_name, arguments, call_id).")
        tool = self._given.get(name)
        call = self.prepare(name, args, id or uuid4().hex, self._message, tool)
        with self.lock:
            if approved:
                self._drop_question(call)
            hold = self.admit(call, approved=approved or (), keep_questions=True)
        return refusal_of(call, hold)

    def done(self, result: Any, id: str | None = None) -> str:
        """`result` is what the tool returned or raised. Returns the text to give the model."""
        with self.lock:
            waiting = [call for call in self.own_calls if _is_running(call)]
            found = [call for call in waiting if id in (None, call["id"])]
            if len(found) != 1:
                ids = ", ".join(call["id"] for call in waiting) or "none"
                raise InputError(f"Give `done` the id of a call that `check` allowed: {ids}.")
            self.finish_call(found[0], result)
            self.save(UNFINISHED, ended=False)
            return "\n\n".join(filter(None, [found[0]["result"], self.reminder()]))

    def reply(self, text: str) -> Refusal | None:
        """None if the agent may give this answer."""
        with self.lock:
            if refusal := self.hold_reply(text):
                return refusal
            self.say(text)
            self._message = None
            return None

    @property
    def given_up(self) -> str | None:
        """Once the model has been refused too often: the reply with which to end the turn."""
        if self._rounds_with("refused") <= self.guard.max_refusals:
            return None
        self.state["stop"] = "too many refusals"
        return self.guard.giving_up([call for call in self.own_calls if call["status"] == "ok"])

    def end(self, stop: str | None = None) -> str | None:
        """Judge, record and learn. Returns the id, or None if it could not be recorded."""
        self._ended = True
        verdict = None if stop else self.guard.evaluate(lambda: list(messages_of(self.own_events)))
        run_id = self.save(stop, verdict)
        if run_id:
            self.guard.learn(self.state["namespace"], run_id, verdict)
        return run_id

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._ended:
            self.end(f"{kind.__name__} was raised" if kind else None)

    # Recall

    def note_system(self, text: str, earlier: str = "") -> None:
        """A thread holds its system prompt again only when that has changed. `earlier` is a digest
        of the last one."""
        state = self.state
        prompts = [
            e["text"] for e in state["events"] if e["type"] == "said" and e["by"] == "system"
        ]
        if text and digest(text) != (digest(prompts[-1]) if prompts else earlier):
            said = Said(type="said", by="system", text=text)
            own, events = state["own"], state["events"]
            if len(events) - own <= 1:
                state["events"], state["own"] = [*events[:own], said, *events[own:]], own + 1

    def recall(self) -> list[StoredRule]:
        """The rules for the next prompt."""
        guard, state = self.guard, self.state
        with logged("recall rules"):
            events = self.own_events
            said = (e["text"] for e in events if e["type"] == "said" and e["by"] == "user")
            # The query goes to the embedder, which may be someone else's server.
            request = guard.masked(next(said, ""), self._conversation(events))
            views = call_query(request, None).split("\n")
            memory = guard.memory(state["namespace"])
            rules = memory.recall(views, guard.recall_tokens, self._is_shown, counts=False)
            state["recalled"] = list(dict.fromkeys([*state["recalled"], *(r.id for r in rules)]))
            return rules
        return []

    def _is_shown(self, rule: StoredRule) -> bool:
        if rule.approved and rule.executable and rule.status == "enforced":
            return self.guard.recall_enforced
        return not self.held_out and is_for(rule, self.state["task"])

    @cached_property
    def held_out(self) -> bool:
        """Whether this thread goes without advice and challenges, for comparison."""
        return int(digest(["holdout", self.state["task"]])[:8], 16) < self.guard.holdout * 16**8

    def reminder(self) -> str:
        """What to do next about each held call, where later results have changed that. Each thing
        is said once."""
        waiting = (call for call, moved_on in _waiting(self.own_calls) if moved_on)
        lines = dict.fromkeys(self._untold(waiting, reminder_of))
        return " ".join([REMINDER, *lines]) if lines else ""

    def nudge(self) -> str:
        """The one call that takes a held call further, to send as a message of its own. A small
        model that reads it in a result passes it on to the user. Each step is asked for once."""
        step = next(self._untold((call for call, _ in _waiting(self.own_calls)), step_of), "")
        return step and f"{UNSENT} {step[0].upper()}{step[1:]} now."

    def _untold(self, calls: Iterable[ToolCall], words: Callable[..., str]) -> Iterator[str]:
        for call in calls:
            text = ""
            with logged("check a held call again"):
                hold = self._rules().hold({**call, "running": []}, self.past, False, self.tools)
                text = words(hold, call, [*self.earlier, *self._as_shown()], self.tools)
            if text and (key := digest([_key(call), text])[:16]) not in self.state["reminded"]:
                self.state["reminded"] = [*self.state["reminded"], key]
                yield text

    # Checking

    def prepare(
        self,
        name: str,
        args: Any,
        id: str,
        message: str | None,
        tool: Any = None,
        runtime: Any = None,
    ) -> ToolCall:
        """A call as the rules will see it. One that they could not see is refused already."""
        call = ToolCall(type="call", id=id, name=name, args={}, status="unanswered", result=None)
        call["time"] = self.guard.now()
        if message:
            call["message"] = message
        if tool is None and name in self.tools:
            tool = self.tools[name]["parameters"]
        try:
            call["args"] = received(tool, _as_object(args), runtime)
        except Uncheckable as error:
            refuse(call, str(error))
            call["cut_args"] = ["*"]
            return call
        return self.guard.with_facts(call, getattr(runtime, "context", self.context))

    def admit(
        self,
        call: ToolCall,
        *,
        batch: Sequence[tuple[str, str]] = (),
        approved: Sequence[str] | bool = (),
        keep_questions: bool = False,
        will_run: bool = True,
    ) -> Hold | None:
        """Settle whether a call may run, and add it to the turn. One that may stays `unanswered`.

        `batch` has the id and the tool of each call that would start with it, for a host that can
        put some off. `approved` are the rules about which a person has let it pass. A call that
        waits for a person is not added, unless `keep_questions`.
        """
        hold = None
        rules = self._fresh_rules(call) if call["status"] == "unanswered" else None
        with self.lock:
            if rules and not _is_put_off(call, batch, rules):
                checked = False
                with logged("read the thread's other requests"), self._thread(rules) as calls:
                    self._merge(calls.others if calls else (), call)
                    hold = self._hold(call, rules, approved, postponable=bool(batch))
                    if calls and will_run and hold is None:
                        self._put(calls, call)
                    checked = True
                if not checked:
                    hold = self._hold_alone(call, rules, approved)
            if hold and hold.power == "ask" and not keep_questions:
                return hold
            self.add(call, hold)
        return hold

    def add(self, call: ToolCall, hold: Hold | None = None, note: str = "") -> None:
        """Add a call whose fate is settled. With `hold`, that is to be held."""
        if hold:
            rejection = rejection_of(hold, call, [*self.earlier, *self._as_shown()], self.tools)
            challenged = hold.power == "challenge"
            refused = UNSENT if call["name"] == REPLY else REFUSED
            words = [CHALLENGED if challenged else refused, rejection["reason"], note]
            call["status"] = "challenged" if challenged else "refused"
            call["result"], call["rejection"] = " ".join(filter(None, words)), rejection
        self.state["events"].append(call)
        report_held(call, self.state["namespace"])

    def would_forbid(self, call: ToolCall) -> bool:
        return self._hold(call, self._rules(), approved=True, postponable=False) is not None

    def finish_call(self, call: ToolCall, returned: Any) -> None:
        """`returned` is what the call's tool returned or raised."""
        with self.lock:
            settle(call, returned, self.guard.failed)
            self.publish(call)

    def publish(self, call: ToolCall) -> None:
        """Tell the thread's other requests how a call that was admitted has ended."""
        with logged("record a call"), self._thread(self._rules()) as calls:
            if calls:
                self._put(calls, call)

    def may_hold_reply(self) -> bool:
        with logged("read the rules"):
            rules = self._rules()
            return rules.may_hold_reply() and rules.may_hold_reply(self.past, self.tools)
        return False

    def hold_reply(self, text: str) -> Refusal | None:
        """Nobody can be asked about a reply, so a rule that would ask refuses it."""
        if not self.may_hold_reply():
            return None
        call = reply_call(text) | {"id": uuid4().hex, "time": self.guard.now()}
        call["message"] = call["id"]
        call = self.guard.with_facts(call, self.context)
        if hold := self._hold(call, self._rules(), (), postponable=False):
            self.add(call, hold)
        return refusal_of(call, hold)

    def _fresh_rules(self, call: ToolCall) -> CallRules | None:
        with logged("read the rules, so a tool call is refused"):
            return self._rules(fresh=True)
        refuse(call, UNREADABLE)
        return None

    def _rules(self, fresh: bool = False) -> CallRules:
        state, challenge = self.state, self.guard.challenge and not self.held_out
        return self.guard.memories.rules(state["namespace"], fresh, state["task"], challenge)

    def _hold(
        self, call: ToolCall, rules: CallRules, approved: Sequence[str] | bool, postponable: bool
    ) -> Hold | None:
        past = self.past
        if running := _running_before(call, past, postponable):
            call["running"] = running
        may_challenge = not approved and self._rounds_with("challenged") <= self.guard.max_refusals
        hold = rules.hold(call, past, may_challenge, self.tools)
        if hold is None or hold.power != "ask":
            return hold
        if isinstance(approved, bool):
            return None if approved else hold
        asking = [block for block in hold.blocks if block.rule_id not in approved]
        return Hold("ask", asking) if asking else None

    def _hold_alone(
        self, call: ToolCall, rules: CallRules, approved: Sequence[str] | bool
    ) -> Hold | None:
        """With no sight of the thread's other requests."""
        if rules.reads_past(call["name"]):
            refuse(call, THREAD_UNREADABLE)
            return None
        return self._hold(call, rules, approved, postponable=True)

    def _drop_question(self, call: ToolCall) -> None:
        """A call that a person has now agreed to was never refused."""
        events = self.state["events"]
        same = (call["name"], call["args"], "refused")
        asked = [e for e in self.own_calls if (e["name"], e["args"], e["status"]) == same]
        if asked:
            events[:] = [event for event in events if event is not asked[-1]]

    def _rounds_with(self, status: str) -> int:
        """How many of the model's messages in this turn had a call that met this fate."""
        own = (call for call in self.own_calls if call["status"] == status and "parent" not in call)
        return len({call.get("message") or id(call) for call in own})

    # Other requests on the same thread

    @contextmanager
    def _thread(self, rules: CallRules) -> Iterator[ThreadCalls | None]:
        """Two requests at once each begin from a past that lacks the other's calls. So where that
        matters to a rule, they check and note each call under one lock."""
        state = self.state
        if state["thread"] is None or not rules.reads_past():
            yield None
            return
        with self.guard.store.calls(state["namespace"], state["thread"], state["since"]) as calls:
            yield calls

    def _put(self, calls: ThreadCalls, call: ToolCall) -> None:
        # Without its result, which other middleware may yet hide.
        calls.put(self.id, {**call, "result": None}, self._conversation([]))

    def _merge(self, others: Sequence[tuple[str, ToolCall]], call: ToolCall) -> None:
        known = {_key(each): each for each in calls_in(self.past)} if others else {}
        for _, other in others:
            if _key(other) == _key(call):
                continue
            if (ours := known.get(_key(other))) is None:
                if other["status"] != "postponed":
                    self.state["events"].append(other)
            elif ours["status"] == "unanswered":
                ours["status"], ours["time"] = other["status"], other.get("time", "")

    def undo(self) -> None:
        """What this turn did has been taken back, so its calls no longer count."""
        with logged("forget an attempt's calls"), self._thread(self._rules()) as calls:
            if calls:
                calls.forget(self.id)

    # The record

    @cached_property
    def earlier(self) -> list[Event]:
        return self._earlier.events()

    @property
    def past(self) -> list[Event]:
        return [*self.earlier, *self.state["events"]]

    @property
    def own_calls(self) -> list[ToolCall]:
        return calls_in(self.state["events"][self.state["own"] :])

    @property
    def own_events(self) -> list[Event]:
        """From the request on, as the model saw them."""
        return self._as_shown()[self.state["own"] :]

    def save(
        self, stop: str | None = None, verdict: Verdict | None = None, *, ended: bool = True
    ) -> str | None:
        """Record the turn as it stands. Returns its id, or None if that failed."""
        state, earlier = self.state, self._earlier
        with self.lock, logged("record the turn"):
            if ended:
                with logged("count what the rules would have held"):
                    self._count_shadows()
                self.guard.expire_if_due()
            before = [] if earlier.previous else self.earlier
            conversation = self._conversation([*before, *self._as_shown()])
            conversation["judged_from"] = len(before) + state["own"]
            if stop := stop or state["stop"]:
                conversation["stop"] = stop
            if verdict:
                conversation["passed"], conversation["comment"] = verdict
                conversation["judged_by"] = "evaluator"
            return self.guard.store.save(
                state["namespace"],
                conversation,
                earlier.previous,
                whole=not earlier.previous,
                gap=earlier.gap and bool(earlier.previous),
                ended=ended,
            )
        return None

    def _conversation(self, events: list[Event]) -> Conversation:
        state = self.state
        conversation = Conversation(
            id=self.id,
            task=state["task"],
            events=events,
            tools=self.tools,
            actor=state["actor"],
            time=self.guard.now(),
            recalled=state["recalled"],
        )
        if state["thread"] is not None:
            conversation["thread"] = state["thread"]
        return conversation | {"held_out": True} if self.held_out else conversation

    def _as_shown(self) -> list[Event]:
        """What was hidden from the model stays hidden. A back-test then cannot tell what the guard
        made of that result."""
        events = list(self.state["events"])
        for number, result in self.state["shown"].items():
            if (event := events[int(number)])["type"] == "call":
                events[int(number)] = {**event, "result": result, "cut": True}
        return events

    def _count_shadows(self) -> None:
        """Note which rules that only advise would have held each call, on its real values."""
        state = self.state
        rules = self.guard.memories.rules(state["namespace"], False, None, challenge=True)
        if all(rule.approved and rule.status == "enforced" for rule in rules.rules):
            return
        events, past = state["events"], self.past
        for number, event in enumerate(events[state["own"] :], state["own"]):
            if event["type"] == "call":
                call = event if event["status"] in ("ok", "failed") else None
            elif event["by"] == "agent" and event is events[-1] and rules.may_hold_reply():
                call = reply_call(event["text"]) | {"time": self.guard.now()}
            else:
                call = None
            before = past[: len(self.earlier) + number]
            if call and (shadow := rules.shadow(call, before, self.tools)):
                event["shadow"] = shadow


def rules_block(rules: Sequence[StoredRule]) -> str:
    lines = [rule_line(rule.text) for rule in rules]
    return "\n".join([INTRODUCTION, "<rules>", *lines, "</rules>"]) if lines else ""


def refuse(call: ToolCall, reason: str, rule: str | None = None) -> None:
    """For a call that something other than a rule's condition stops."""
    call["rejection"] = Rejection(layer="environment", rule=rule, reason=reason, facts={})
    call["status"], call["result"] = "refused", f"{REFUSED} {quoted(reason)}"


def refusal_of(call: ToolCall, hold: Hold | None) -> Refusal | None:
    if (rejection := call.get("rejection")) is None:
        return None
    power = hold.power if hold else "forbid"
    return Refusal(power, call["result"] or "", rejection["rule"], rejection["facts"])


def _as_object(args: Any) -> Json:
    if isinstance(args, dict):
        return args
    try:
        if isinstance(args, str) and args.lstrip()[:1] in ("", "{"):
            return arguments_of(args)
    except ValueError:
        pass
    raise Uncheckable("The arguments are not one JSON object.")


def _is_put_off(call: ToolCall, batch: Sequence[tuple[str, str]], rules: CallRules) -> bool:
    """Calls that run side by side cannot see each other, so one whose rules read the past runs
    alone. The model is asked to make the others again."""
    # A reviewer may have pointed this call at another tool.
    names = [call["name"] if id == call["id"] else name for id, name in batch]
    if (running := rules.running_now(names)) is None:
        return False
    ids = [id for id, _ in batch]
    if len(set(ids)) < len(ids):
        refuse(call, SAME_IDS)
    elif call["id"] in ids[running:]:
        call["status"], call["result"] = "postponed", POSTPONED
    return call["status"] != "unanswered"


def _waiting(calls: Sequence[ToolCall]) -> Iterator[tuple[ToolCall, bool]]:
    """The calls that a rule held or put off, and that were not made again. With each, whether some
    other call has worked since, or beside it."""
    own = [call for call in calls if "parent" not in call and call["name"] != REPLY]
    for number, call in enumerate(own):
        by_rule = call["status"] == "refused" and call.get("rejection", {}).get("rule")
        if not (by_rule or call["status"] == "postponed"):
            continue
        beside = [c for c in own if "message" in c and c["message"] == call.get("message")]
        # To repeat one of a message's calls to a tool is not to make the others again.
        others = [each["args"] for each in beside if each["args"] != call["args"]]
        since = own[number + 1 :]
        made = any(c["name"] == call["name"] and c["args"] not in others for c in since)
        if not made:
            yield call, any(each["status"] == "ok" for each in [*since, *beside])


def _is_running(call: ToolCall) -> bool:
    """The guard let it start, and has not seen it end."""
    return call["status"] == "unanswered" and "time" in call


def _running_before(call: ToolCall, past: Sequence[Event], postponable: bool) -> list[str]:
    running, ancestor = [], call.get("parent")
    for each in reversed(calls_in(list(past))):
        if each["id"] == ancestor:
            ancestor = each.get("parent")
        elif _is_running(each) and not (postponable and each.get("message") == call.get("message")):
            running.append(each["id"])
    return running[::-1]


def _key(call: ToolCall) -> tuple[str | None, str, str]:
    message = call.get("message") if len(call["id"]) < _UNIQUE_ID else None
    return message, call["id"], call["name"]
