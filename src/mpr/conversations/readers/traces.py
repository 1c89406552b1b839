"""The conversation in a trace: a tree of model calls, tool steps and the steps around them.

The model calls give the words. The tool steps give what ran, and outrank them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from typing import Any

from mpr.conversations.holds import held_by_text
from mpr.conversations.model import Event, FailureTest, Said, ToolCall, calls_in
from mpr.conversations.readers.files import Unreadable
from mpr.conversations.readers.forms import (
    Message,
    decoded,
    first,
    listed,
    message_of,
    prompt_of,
    table,
)
from mpr.conversations.readers.messages import MessageReader, Report, arguments_of, report_cuts
from mpr.conversations.readers.steps import (
    AFTER,
    BEFORE,
    Pairing,
    Step,
    answer_in,
    is_same_step,
    received,
    recognised,
    requests_in,
    unquoted,
)
from mpr.conversations.readers.tools import Definitions
from mpr.conversations.results import settle
from mpr.conversations.values import Uncheckable
from mpr.errors import InputError
from mpr.text import one_line

_PAUSES = ("GraphInterrupt", "(Interrupt(", "Interrupt(")


@dataclass
class _Exchange:
    """One model call."""

    step: Step
    system: str = ""
    prompt: list[Message] = field(default_factory=list)
    reply: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)

    @property
    def has_request(self) -> bool:
        return any(map(_is_request, self.prompt))

    @property
    def goes_on(self) -> bool:
        """Where a server keeps the thread, a later prompt holds nothing of its start."""
        return not (self.system or self.has_request)

    @property
    def acts(self) -> bool:
        messages = [*self.prompt, *self.reply]
        return bool(self.tools) or any(each.calls or each.answers for each in messages)


class Trace:
    """Read once, when it is made."""

    def __init__(
        self, steps: list[Step], known: Definitions, failed: FailureTest | None, report: Report
    ) -> None:
        self.definitions, self._failed, self._report = known, failed, report
        self.actor = ""
        self._earlier_requests = 0
        self._numbers = count(1)
        steps = sorted(map(recognised, steps), key=lambda step: step.began)
        self._children: dict[str, list[Step]] = {}
        ids = {step.id for step in steps}
        for step in steps:
            parent = step.parent if step.parent in ids and step.parent != step.id else ""
            self._children.setdefault(parent, []).append(step)
        self._names = frozenset(step.tool or step.name for step in steps if step.kind == "tool")
        self.events = self._events_under("")
        if not self.events:
            raise Unreadable(
                "This trace holds no messages.",
                "Record and export it with its model calls' inputs and outputs.",
            )
        report_cuts(self.events, report)
        requests = requests_in(self.events)
        self.judged_from = max([0, *requests[1 : self._earlier_requests + 1]])
        """A trace repeats its thread's earlier turns, and its scores are not about those."""
        if not requests:
            self.events.insert(0, Said(type="said", by="user", text="", cut=True))
            report(
                "This trace holds none of the user's words, so rules cannot tell what was said.",
                "Record and export it with its model calls' inputs.",
            )

    def _events_under(self, parent: str) -> list[Event]:
        """Of the whole trace, or of what a tool did inside, such as a sub-agent's work."""
        steps = self._below(parent)
        exchanges = self._exchanges(steps)
        self.definitions.add([tool for each in exchanges for tool in each.tools], self._report)
        ran = [self._with_inner_records(step) for step in steps if step.kind == "tool"]
        ran = [step for step in ran if not step.error.startswith(_PAUSES)]
        timed = self._messages(exchanges, [] if parent else steps, bool(ran))
        if not parent:
            self.actor = next((each.step.model for each in exchanges if each.acts), "")
            self._earlier_requests = _earlier_requests([m for at, m in timed if at == BEFORE])
        reader = MessageReader(self._failed, self.definitions.parameters, self._report)
        times = {}
        for at, message in timed:
            # Tracers repeat ids, and leave them out.
            message.id = f"m{next(self._numbers)}"
            times[message.id] = at
            reader.read(message)
        noted = {a.id for _, m in timed if "args" in m.note for a in m.answers}
        return self._with_steps(reader.finish(), times, ran, noted)

    def _below(self, parent: str) -> list[Step]:
        """Its descendants, but for those inside a tool."""
        found = list(self._children.get(parent, ()))
        for step in found:
            if step.kind != "tool":
                found += self._children.get(step.id, ())
        return sorted(found, key=lambda step: step.began)

    # The words

    def _exchanges(self, steps: list[Step]) -> list[_Exchange]:
        found = {step.id: self._exchange(step) for step in steps if step.kind == "model"}
        found = {id_: each for id_, each in found.items() if each.prompt or each.reply}
        # A framework's tracer and a provider's both record a call, one inside the other.
        for id_, outer in reversed(list(found.items())):
            inner = [found[step.id] for step in self._below(id_) if step.id in found]
            if len(inner) == 1 and outer.prompt and outer.reply:
                outer.tools = outer.tools or inner[0].tools
                del found[inner[0].step.id]
            elif inner:
                found.pop(id_, None)
        return list(found.values())

    def _exchange(self, step: Step) -> _Exchange:
        found = _Exchange(step, tools=list(step.tools))
        names = self._names | self.definitions.parameters.keys()
        replies, prompts, faults, systems = [], [], [], [step.system]
        for given in map(decoded, step.outputs):
            systems.append(table(given).get("instructions"))
            found.tools += listed(table(given).get("tools"))
            try:
                replies.append(_messages(_reply_in(given), "assistant", frozenset()))
            except InputError as error:
                faults.append(error)
        for given in map(decoded, step.inputs):
            system, messages, tools = prompt_of(given)
            systems.append(system)
            found.tools += tools + [m["content"] for m in messages if _is_definition(m)]
            messages = [each for each in messages if not _is_definition(each)]
            try:
                prompts.append(_messages(messages, "user", frozenset(names)))
            except InputError as error:
                faults.append(error)
        prompt, found.reply = _fullest(prompts), _fullest(replies)
        found.prompt = [each for each in prompt if each.role != "system"]
        texts = [each.text for each in prompt if each.role == "system"]
        found.system = "\n".join(texts) or _system_text(next(filter(None, systems), None))
        if step.kind == "model" and (
            (step.inputs and not prompt) or (step.outputs and not found.reply and faults)
        ):
            self._report(
                f"The messages of the model call {one_line(step.name, 60)!r} are not understood.",
                str(faults[0]) if faults else "The rest of the trace is read without them.",
            )
        return found

    def _messages(
        self, exchanges: list[_Exchange], steps: list[Step], has_tool_steps: bool
    ) -> list[tuple[datetime, Message]]:
        """Each with the start of the model call that first shows it."""
        around = (self._exchange(step) for step in steps if step.kind not in ("model", "tool"))
        # The others route, summarise or judge, and their prompts are not the user's words.
        acting = [each for each in exchanges if each.acts]
        if acting:
            at = exchanges.index(acting[0])
            start = at if acting[0].has_request else max(0, at - 1)
            chosen = [exchanges[start]]
            chosen += [e for e in exchanges[start + 1 :] if e.acts or e.goes_on]
        else:
            chosen = exchanges[:1] if has_tool_steps else exchanges[-1:]
        opening = chosen[0] if chosen else _Exchange(Step(""))
        root = None
        if not (opening.has_request and opening.system) or not acting:
            root = next((e for e in around if any(map(_is_request, e.prompt + e.reply))), None)
        system = opening.system or (root.system if root else "")
        found = [(BEFORE, Message("system", text=system))]
        if acting or (chosen and not has_tool_steps):
            if root and not opening.has_request:
                found += [(BEFORE, each) for each in root.prompt if _is_request(each)]
            return found + _joined(chosen)
        # The model wrote its calls as text, and its prompts mix the user's words with results.
        source = root or opening
        reply = (
            source.reply if root and root.reply else [m for e in exchanges[-1:] for m in e.reply]
        )
        messages = reply if any(map(_is_request, reply)) else [*source.prompt, *reply]
        found += [(BEFORE, each) for each in messages]
        if reply and reply[-1].role == "agent" and not reply[-1].calls:
            found[-1] = (AFTER, reply[-1])
        return found

    # What ran

    def _with_inner_records(self, step: Step) -> Step:
        """A second tracer, or the tool's server, may record the same step inside it."""
        waiting = self._below(step.id)
        while again := next((each for each in waiting if is_same_step(step, each)), None):
            step = step.filled(again)
            again.kind = ""
            waiting = self._below(step.id)
        return step

    def _with_steps(
        self, events: list[Event], times: dict[str, datetime], ran: list[Step], noted: set[str]
    ) -> list[Event]:
        pairs = Pairing(events, times, ran)
        inner: dict[int, list[ToolCall]] = {}
        has_children = {call.get("parent") for call in calls_in(events)}
        for step, call in pairs.found:
            if call["id"] not in noted:
                self._apply(step, call)
            if call["id"] not in has_children:
                # A tool may ask a model for structured output, which looks like a call.
                below = calls_in(self._events_under(step.id))
                made = [each for each in below if each["status"] != "unanswered"]
                inner[id(call)] = [
                    {**each, "parent": each.get("parent", call["id"])} for each in made
                ]
        merged: list[Event] = []
        unasked = pairs.unasked[::-1]
        for event in events:
            while unasked and unasked[-1][0].began < times.get(event.get("message", ""), BEFORE):
                merged.append(unasked.pop()[1])
            merged.append(event)
        merged += [call for _, call in reversed(unasked)]
        return [each for event in merged for each in (event, *inner.get(id(event), ()))]

    def _apply(self, step: Step, call: ToolCall) -> None:
        if step.tool or step.name in self.definitions.parameters:
            call["name"] = step.tool or step.name
        if (sent := received(step, call)) is not None:
            try:
                call["args"] = arguments_of(sent, self.definitions.parameters.get(call["name"]))
                call.pop("cut_args", None)
            except Uncheckable:
                call["args"], call["cut_args"] = {}, ["*"]
        shown = call.copy()
        if step.outputs:
            answer = answer_in(step)
            settle(call, answer.returned if answer else unquoted(step.outputs[0]), self._failed)
            if call.get("cut") and shown["result"] is not None and not shown.get("cut"):
                settle(call, shown["result"], self._failed)
            if shown["status"] not in ("ok", "unanswered") and shown["result"] == call["result"]:
                call["status"] = shown["status"]
            elif answer and answer.error:
                call["status"] = "failed"
        elif call["status"] == "unanswered" and step.error:
            call["result"] = step.error
        elif call["status"] == "unanswered" and step.end:
            call["status"], call["cut"] = "ok", True
        if step.error and call["status"] in ("ok", "unanswered"):
            call["status"] = "failed"


def _is_definition(message: Any) -> bool:
    """Langfuse lists the tools' definitions among the messages."""
    found, content = table(message), table(message, "content")
    described = content.keys() & {"function", "parameters", "input_schema"}
    return found.get("role") == "tool" and "tool_call_id" not in found and bool(described)


def _reply_in(outputs: Any) -> list[Any]:
    found = table(outputs)
    if key := next((key for key in ("generations", "choices", "candidates") if found.get(key)), ""):
        choice = found[key]
        while listed(choice):
            choice = choice[0]
        return [first(table(choice), "message", "content", "text")]
    if "role" in found or "lc" in found or "parts" in found or "data" in found:
        return [outputs]
    if table(found, "content").get("parts"):
        return [found["content"]]
    if "content" in found or "tool_calls" in found:
        return [{"role": "assistant", **found}]
    if isinstance(outputs, Mapping):
        inner = first(found, "messages", "message", "output", "completion", "answer", "text")
        return _reply_in(decoded(inner)) if inner else []
    return listed(outputs) or [outputs]


def _messages(given: list[Any], role: str, tools: frozenset[str]) -> list[Message]:
    """The items of one reply become one message, so that two records of it compare alike."""
    found: list[Message] = []
    for each in filter(None, given):
        if isinstance(each, str):
            each = {"role": role, "content": each}
        elif "parts" in table(each):
            each = {**each, "role": each.get("role") or role}
        message = message_of(each, tools)
        tools |= {asked.name for asked in message.calls}
        if message.role == "other" and not (message.unread or message.hosted):
            continue
        if found and found[-1].role == message.role == "agent" and not found[-1].answers:
            last = found[-1]
            last.text = "\n".join(filter(None, (last.text, message.text)))
            last.calls += message.calls
            last.answers += message.answers
            last.unread += message.unread
            last.hosted += message.hosted
        else:
            message.is_item = False
            found.append(message)
    return found


def _fullest(readings: list[list[Message]]) -> list[Message]:
    """Tracers record the same messages in several forms, and cut some of them short."""

    def size(messages: list[Message]) -> tuple[int, int]:
        calls = sum(len(each.calls) + len(each.answers) - len(each.unread) for each in messages)
        return calls, sum(bool(each.text) for each in messages)

    return max(readings, key=size, default=[])


def _system_text(given: Any) -> str:
    content = decoded(given) if listed(decoded(given)) else given
    return message_of({"role": "system", "content": content}).text


def _is_request(message: Message) -> bool:
    is_users = message.role == "user" and not (message.source or message.note)
    return is_users and bool(message.text) and not held_by_text(message.text)


def _alike(one: Message, other: Message) -> bool:
    """Whether these are two records of one message. One may lack the ids of its calls."""
    if one.calls or other.calls:
        return len(one.calls) == len(other.calls) and all(
            a.name == b.name and (a.id == b.id or not (a.id and b.id))
            for a, b in zip(one.calls, other.calls, strict=True)
        )
    ours, theirs = ([(a.id, a.name) for a in each.answers] for each in (one, other))
    return (one.role, one.text.strip(), ours) == (other.role, other.text.strip(), theirs)


def _begins(messages: list[Message], start: list[Message]) -> bool:
    return len(messages) >= len(start) and all(map(_alike, messages, start))


def _joined(exchanges: list[_Exchange]) -> list[tuple[datetime, Message]]:
    """Each prompt adds what is new in it, so trimming and summarising lose nothing."""
    found = [(BEFORE, each) for each in exchanges[0].prompt]
    before = None
    for each in exchanges:
        if before is not None:
            again = len(each.prompt) == len(before.prompt) and each.prompt == before.prompt
            if again and each.prompt and each.reply and _begins(before.reply, each.reply):
                continue
            new = [] if again else _new_in(each, before, [message for _, message in found])
            # A reply that only the next prompt shows was made by the call before.
            found += [((before if m.role == "agent" else each).step.began, m) for m in new]
        found += [(each.step.began, message) for message in each.reply]
        before = each
    return found


def _new_in(exchange: _Exchange, before: _Exchange, known: list[Message]) -> list[Message]:
    prompt = exchange.prompt
    if before.has_request and _begins(prompt, before.prompt):
        new = prompt[len(before.prompt) :]
        if before.reply and new and new[0].role == "agent":
            # The host may have found calls in the reply's text.
            before.reply[-1].calls = before.reply[-1].calls or new[0].calls
            return new[1:]
        return new
    replies = [message for message in known if message.role == "agent"]
    for at in reversed(range(len(prompt))):
        if prompt[at].role == "agent" and any(_alike(prompt[at], each) for each in replies):
            latest = _alike(prompt[at], replies[-1])
            return [m for m in prompt[at + 1 :] if latest or not any(_alike(m, k) for k in known)]
    # The server keeps the thread, or this is another agent, whose prompt no user wrote.
    same_agent = (exchange.system, exchange.tools) == (before.system, before.tools)
    waits = bool(before.reply) and not before.reply[-1].calls
    opening = next((message.text for message in known if _is_request(message)), "\0")
    return [
        message
        for message in prompt
        if (message.answers and not any(message.answers == each.answers for each in known))
        or message.calls
        or (same_agent and waits and _is_request(message) and opening[:200] not in message.text)
    ]


def _earlier_requests(opening: list[Message]) -> int:
    """Those before the last reply that a request follows."""
    last = max((n for n, each in enumerate(opening) if _is_request(each)), default=0)
    reply = max((n for n, each in enumerate(opening[:last]) if each.role == "agent"), default=0)
    return sum(map(_is_request, opening[:reply]))
