"""The steps of a trace: which of them are tools, what each got, and which call each ran."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from typing import Any

from mpr.conversations.model import Event, ToolCall, calls_in
from mpr.conversations.readers.forms import (
    Answer,
    decoded,
    label,
    listed,
    message_of,
    table,
)
from mpr.conversations.results import result_value
from mpr.errors import InputError
from mpr.records import Json

BEFORE, AFTER = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)
_DECORATED = re.compile(
    r"^(?:running tool:|execute_tool|tools/call|function:|tool:) +|\.tool$", re.I
)
_NO_TOOL = re.compile(r"handoff to |\(merged")
"""Steps that tracers give a tool's kind, though no tool of that name ran."""


@dataclass
class Step:
    id: str
    parent: str = ""
    kind: str = ""
    """`model`, `tool`, or anything else."""
    name: str = ""
    start: datetime | None = None
    end: datetime | None = None
    inputs: list[Any] = field(default_factory=list)
    """Each form in which the tracer recorded them."""
    outputs: list[Any] = field(default_factory=list)
    error: str = ""
    tool: str = ""
    """The tool's name, where the tracer gives it apart from the step's."""
    call_id: str = ""
    model: str = ""
    system: Any = None
    tools: list[Any] = field(default_factory=list)
    task: str = ""
    tracer: str = ""

    def filled(self, other: "Step") -> "Step":
        """With what it lacks taken from another record of the same step."""
        missing = (each.name for each in fields(self) if not getattr(self, each.name))
        return replace(self, **{name: getattr(other, name) for name in missing if name != "parent"})

    @property
    def began(self) -> datetime:
        return self.start or BEFORE


class Pairing:
    """Which call each tool step ran. A step that no message asked for becomes a call of its own."""

    def __init__(self, events: list[Event], times: dict[str, datetime], ran: list[Step]) -> None:
        self._times = times
        turn = max((n for n in requests_in(events) if self._time(events[n]) == BEFORE), default=0)
        self._calls = calls_in(events[turn:])
        self._taken: dict[int, Step] = {}
        claimed = {step.call_id for step in ran}
        left = [step for step in ran if not self._take(step, self._by_id(step))]
        for exactly in (True, False):
            left = [s for s in left if not self._take(s, self._by_name(s, claimed, exactly))]
        self.unasked: list[tuple[Step, ToolCall]] = []
        for step in left:
            if not self._absorbed(step):
                call = ToolCall(
                    type="call",
                    id=step.id if step.call_id in ("", *self._ids()) else step.call_id,
                    name=step.tool or step.name,
                    args={},
                    status="unanswered",
                    result=None,
                    cut_args=["*"],
                )
                self._taken[id(call)] = step
                self._calls.append(call)
                self.unasked.append((step, call))
        self.found = [(self._taken[id(c)], c) for c in self._calls if id(c) in self._taken]

    def _ids(self) -> list[str]:
        return [call["id"] for call in self._calls]

    def _time(self, event: Event) -> datetime:
        return self._times.get(event.get("message", ""), BEFORE)

    def _take(self, step: Step, calls: list[ToolCall]) -> bool:
        call = next((each for each in calls if id(each) not in self._taken), None)
        if call is not None:
            self._taken[id(call)] = step
        return call is not None

    def _candidates(self, step: Step) -> list[ToolCall]:
        """Those of the last reply before it, and then any other that may still have been open."""
        times = [self._time(call) for call in self._calls]
        last = max((at for at in times if at < step.began), default=BEFORE)
        both = list(zip(times, self._calls, strict=True))
        return [call for at, call in both if last <= at <= step.began] + [
            call for at, call in both if at < last and call["status"] == "unanswered"
        ]

    def _by_id(self, step: Step) -> list[ToolCall]:
        same = [call for call in self._calls if call["id"] == step.call_id]
        # Some models number their calls anew in each message.
        return (
            same
            if len(same) < 2
            else [c for c in self._candidates(step) if c["id"] == step.call_id]
        )

    def _by_name(self, step: Step, claimed: set[str], exactly: bool) -> list[ToolCall]:
        name = step.tool or step.name
        return [
            call
            for call in self._candidates(step)
            if call["id"] not in claimed
            and call["name"] in (name, re.split(r"[ .:/]", name)[-1])
            and (not exactly or _agrees(received(step, call), call["args"]))
        ]

    def _absorbed(self, step: Step) -> bool:
        """Whether it is a second record of a step that has its call, or a retry of one."""
        asked = {id(call) for call in self._candidates(step) if "message" in call}
        for key, other in self._taken.items():
            earlier, later = (other, step) if other.began <= step.began else (step, other)
            at_once = earlier.end is None or later.began <= earlier.end
            one_call = key in asked or (step.call_id != "" and step.call_id == other.call_id)
            twice = at_once and (one_call or step.tracer != other.tracer)
            if (twice or (one_call and earlier.error)) and is_same_step(step, other):
                self._taken[key] = other.filled(step) if twice else later
                return True
        return False


def recognised(step: Step) -> Step:
    answer = answer_in(step) if step.kind != "model" else None
    name = _DECORATED.sub("", step.name)
    # Older tracers record a tool as a plain span.
    if not (step.kind == "tool" or (answer and answer.name == name)):
        return step
    if _NO_TOOL.match(step.tool or name):
        return replace(step, kind="")
    given = table(decoded(step.inputs[0])) if step.inputs else {}
    asked = label(given.get("id")) if given.get("type") == "tool_call" else ""
    return replace(
        step,
        kind="tool",
        name=name,
        tool=step.tool or (answer.name if answer else ""),
        call_id=step.call_id or (answer.id if answer else asked),
    )


def is_same_step(one: Step, other: Step) -> bool:
    if other.kind != "tool" or (one.tool or one.name) != (other.tool or other.name):
        return False
    if one.call_id and other.call_id:
        return one.call_id == other.call_id
    ours, theirs = received(one), received(other)
    return ours is None or theirs is None or ours == theirs


def answer_in(step: Step) -> Answer | None:
    """Where the step's output is a tool's message."""
    found = table(decoded(step.outputs[0])) if step.outputs else {}
    if any(
        "tool_call_id" in each for each in (found, table(found, "kwargs"), table(found, "data"))
    ):
        with suppress(InputError):
            return next(iter(message_of(found).answers), None)
    # A tool that updates LangGraph's state returns its message inside a command.
    messages = listed(table(found, "update").get("messages"))
    return answer_in(Step("", outputs=messages[-1:])) if messages else None


def received(step: Step, call: ToolCall | None = None) -> Json | None:
    """What the tool got, or None if the step does not say."""
    if not step.inputs:
        return None
    asked = call["args"] if call else {}
    given = unquoted(step.inputs[0])
    for _ in range(3):
        value = result_value(given) if isinstance(given, str) else given
        if not isinstance(value, dict):
            break
        if value.keys() == {"input"} and "input" not in asked:
            given = value["input"]
        elif value.get("type") == "tool_call" and "args" in value:
            given = value["args"]
        elif value.keys() >= {"args", "kwargs"} and not value.keys() & asked.keys():
            if value["args"] and (asked or call is None):
                return None
            unnamed = {"args": value["args"]} if value["args"] else {}
            return {**unnamed, **table(value, "kwargs")}
        else:
            # A tracer that hides inputs leaves an empty object.
            return value if value or not asked else None
    # A tool with one argument may be recorded with that one's value alone.
    if call is None or (isinstance(given, str) and given.lstrip().startswith("{")):
        return None
    return {"input": given} if "cut_args" in call else None


def _agrees(ran: Json | None, asked: Json) -> bool:
    return ran is not None and all(str(asked.get(name)) == str(ran[name]) for name in ran)


def unquoted(value: Any) -> Any:
    """Tracers write every value as JSON, a text too."""
    text = result_value(value) if isinstance(value, str) and value.startswith('"') else None
    return text if isinstance(text, str) else value


def requests_in(events: list[Event]) -> list[int]:
    return [n for n, e in enumerate(events) if e["type"] == "said" and e["by"] == "user"]
