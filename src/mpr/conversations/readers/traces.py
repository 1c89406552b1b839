"""The conversation in a trace: a tree of model calls, tool calls and the steps around them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, TypeGuard

from mpr.conversations.readers.drafts import Draft, decoded, label, moment_of
from mpr.conversations.readers.old_forms import calls_of, opened, result_of, table, users_text
from mpr.conversations.readers.problems import Unreadable
from mpr.records import Json

_NEVER = datetime.min.replace(tzinfo=UTC)


@dataclass
class Step:
    id: str
    parent: str
    kind: str
    """`model`, `tool`, or anything else."""
    name: str
    start: datetime | None
    inputs: Any
    outputs: Any
    error: Any = None
    model: Any = None
    tools: Any = None
    call_id: Any = None


@dataclass
class _Exchange:
    step: Step
    prompt: list[Json] = field(default_factory=list)
    reply: list[Json] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)

    @property
    def acts(self) -> bool:
        return bool(self.tools or _calls(self.reply) or _calls(self.prompt))


def utc(value: Any) -> datetime | None:
    """Tracers write UTC, often without saying so."""
    moment = moment_of(value)
    return moment and (moment if moment.tzinfo else moment.replace(tzinfo=UTC))


def draft_of(root: Step, steps: list[Step]) -> Draft:
    """From the model calls, which alone show the system prompt and the tools; or from the root."""
    steps = sorted(steps, key=lambda step: step.start or _NEVER)
    inner = _inside_tools(steps)
    ran = [step for step in steps if step.kind == "tool" and step.id not in inner]
    asked = [_exchange(step) for step in steps if step.kind == "model" and step.id not in inner]
    # The others route, summarise or judge, and their prompts are not the user's words.
    asked = [each for each in asked if each.acts] or [each for each in asked if each.prompt][-1:]
    if asked:
        messages, opening = _joined(asked), asked[0].prompt
    else:
        given, got = _prompt(root.inputs), _reply(root.outputs)
        messages = opening = got if _requests(got) else [*given, *got]
    if not messages:
        raise Unreadable(
            "This trace holds no messages.", "Export it with its model calls, inputs and outputs."
        )
    draft = Draft(
        _with_tool_steps(messages, ran),
        id=root.id,
        time=root.start,
        actor=asked[0].step.model if asked else None,
        tools=[tool for each in asked for tool in each.tools],
    )
    last_reply = max(
        (n for n, m in enumerate(_to_last_request(opening)) if _is_reply(m)), default=0
    )
    draft.earlier_requests = _requests(opening[:last_reply])
    if any(step.kind == "tool" and step.id in inner for step in steps):
        what = "Calls that were made inside a tool, such as a sub-agent's, are left out."
        draft.flaws.append((what, "Log that agent's messages as a conversation of their own."))
    return draft


def _inside_tools(steps: list[Step]) -> set[str]:
    children: dict[str, list[str]] = {}
    for step in steps:
        children.setdefault(step.parent, []).append(step.id)
    found: set[str] = set()
    waiting = [step.id for step in steps if step.kind == "tool"]
    while waiting:
        below = children.pop(waiting.pop(), [])
        found.update(below)
        waiting += below
    return found


def _exchange(step: Step) -> _Exchange:
    given, got = table(decoded(step.inputs)), table(decoded(step.outputs))
    tools = step.tools or given.get("tools") or got.get("tools")
    found = _Exchange(step, reply=_reply(step.outputs), tools=[*tools] if _is_list(tools) else [])
    if system := given.get("system") or given.get("instructions") or got.get("instructions"):
        found.prompt.append({"role": "system", "content": system})
    for message in _prompt(step.inputs):
        content = table(message, "content")
        # Langfuse lists the tools' definitions among the messages.
        if message.get("role") == "tool" and "name" in content and "tool_call_id" not in message:
            found.tools += [content] if content.keys() & {"parameters", "input_schema"} else []
        elif message.get("role") == "tool" and "function" in content:
            found.tools.append(content)
        else:
            found.prompt.append(message)
    return found


def _prompt(inputs: Any) -> list[Json]:
    found = decoded(inputs)
    if isinstance(found, dict):
        found = next((found[k] for k in ("messages", "input", "prompts") if found.get(k)), None)
    if _is_list(found) and _is_list(found[0]) and not isinstance(found[0][0], str):
        found = found[0]  # LangChain sends a batch of one.
    return _messages(found, "user")


def _reply(outputs: Any) -> list[Json]:
    found = decoded(outputs)
    if isinstance(found, dict) and "role" not in found and "content" not in found:
        keys = ("generations", "choices", "messages", "message", "output")
        key = next((key for key in keys if found.get(key)), "")
        found = found.get(key)
        if key in ("generations", "choices"):
            while _is_list(found):
                found = found[0]
            found = table(found, "message") or table(found).get("text")
    return _messages(found, "assistant")


def _messages(found: Any, role: str) -> list[Json]:
    items = found if isinstance(found, list) else [found] if found else []
    return [
        opened({"role": role, "content": each} if isinstance(each, str) else each)[1]
        for each in items
        if not isinstance(each, dict) or each.keys() & {"role", "type", "content"}
    ]


def _joined(asked: list[_Exchange]) -> list[Json]:
    """Each prompt adds what follows its last reply, so trimming and summarising lose nothing."""
    messages = [*asked[0].prompt, *asked[0].reply]
    for before, each in pairwise(asked):
        if each.prompt != before.prompt:
            last = max((n for n, m in enumerate(each.prompt) if _is_reply(m)), default=None)
            if last is None:
                messages += [
                    m for m in each.prompt if _role(m) == "tool" and m not in before.prompt
                ]
            else:
                messages += [m for m in each.prompt[last + 1 :] if _role(m) != "system"]
        messages += each.reply
    return messages


def _with_tool_steps(messages: list[Json], ran: list[Step]) -> list[Json]:
    """Adds the results that no model was shown, and calls that a model wrote as text."""
    if not _calls(messages):
        end = len(messages) - _is_reply(messages[-1])
        return [*messages[:end], *(m for step in ran for m in _as_call(step)), *messages[end:]]
    last = len(messages)
    while last and _is_reply(messages[last - 1]):
        last -= 1
    answers, unused = [], list(ran)
    # From the end: where a tracer keeps no call's id, the last runs of a tool are these calls'.
    for call in reversed(_calls(messages[last:])):
        earlier = sum(each.name == call.name for each in _calls(messages[:last]))
        named = [step for step in unused if step.name == call.name and not step.call_id][earlier:]
        fitting = [step for step in unused if step.call_id and step.call_id == call.id] or [
            step for step in named if decoded(step.inputs) == decoded(call.arguments)
        ]
        if step := next(reversed(fitting or named), None):
            unused.remove(step)
            answers += _answer(step, call.id)
    return [*messages, *answers]


def _as_call(step: Step) -> Iterator[Json]:
    given = decoded(step.inputs)
    arguments = given if isinstance(given, dict) else {"input": given}
    id_ = label(step.call_id) or step.id
    yield {"role": "assistant", "tool_calls": [{"id": id_, "name": step.name, "args": arguments}]}
    yield from _answer(step, id_)


def _answer(step: Step, id_: Any) -> list[Json]:
    answer = {"role": "tool", "tool_call_id": id_, "name": step.name}
    if step.error:
        return [answer | {"content": str(step.error), "status": "error"}]
    found = decoded(step.outputs)
    if "tool_call_id" in table(found) or "tool_call_id" in table(found, "kwargs"):
        return [opened(found)[1] | answer]
    return [] if step.outputs is None else [answer | {"content": result_of(step.outputs)}]


def _is_list(value: Any) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and bool(value)


def _role(message: Json) -> str:
    return opened(message)[0]


def _is_reply(message: Json) -> bool:
    return _role(message) == "agent"


def _calls(messages: list[Json]) -> list[Any]:
    return [call for message in messages if _is_reply(message) for call in calls_of(message)]


def _requests(messages: list[Json]) -> int:
    return sum(_role(message) == "user" and bool(users_text(message)) for message in messages)


def _to_last_request(messages: list[Json]) -> list[Json]:
    return messages[: max((n for n, m in enumerate(messages) if _requests([m])), default=0)]
