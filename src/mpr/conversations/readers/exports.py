"""The records of tracers as steps and scores: OpenTelemetry's spans, wherever they were stored,
LangSmith's runs and Langfuse's observations."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

from mpr.conversations.readers.forms import Fields, decoded, first, label, listed, moment_of, table
from mpr.conversations.readers.steps import Step

_KINDS = {
    **dict.fromkeys(("llm", "chat_model", "generation", "chat", "completion"), "model"),
    **dict.fromkeys(("text_completion", "generate_content"), "model"),
    **dict.fromkeys(("tool", "execute_tool", "tools/call", "ai.toolcall"), "tool"),
}
_ATTRIBUTES = {
    "kind": (
        *("openinference.span.kind", "gen_ai.operation.name", "langfuse.observation.type"),
        *("langsmith.span.kind", "traceloop.span.kind", "llm.request.type", "mcp.method.name"),
        "ai.operationId",
    ),
    "inputs": (
        *("gen_ai.tool.call.arguments", "tool_arguments", "gcp.vertex.agent.tool_call_args"),
        *("ai.toolCall.args", "gen_ai.input.messages", "gcp.vertex.agent.llm_request"),
        *("langfuse.observation.input", "traceloop.entity.input", "ai.prompt.messages"),
        "input.value",
    ),
    "outputs": (
        *("gen_ai.tool.call.result", "tool_response", "gcp.vertex.agent.tool_response"),
        *("ai.toolCall.result", "gen_ai.output.messages", "gcp.vertex.agent.llm_response"),
        *("langfuse.observation.output", "traceloop.entity.output", "output.value"),
    ),
    "tool": ("gen_ai.tool.name", "tool.name", "ai.toolCall.name"),
    "call_id": ("gen_ai.tool.call.id", "tool_call.id", "tool.id", "ai.toolCall.id"),
    "model": (
        *("gen_ai.request.model", "llm.model_name", "langfuse.observation.model.name"),
        "ai.model.id",
    ),
    "tools": ("gen_ai.tool.definitions", "llm.tools", "llm.request.functions", "ai.prompt.tools"),
    "task": ("gen_ai.conversation.id", "session.id", "langfuse.session.id"),
}
"""Where each field of a step is, in the GenAI conventions, OpenInference's and their kin."""
_THREAD = ("thread_id", "session_id", "conversation_id")


class Score(NamedTuple):
    target: str
    """The id of a trace, of one of its steps, or of a session."""
    id: str
    name: str
    value: Any
    comment: str


Part = tuple[str, Step] | Score
"""A step with the id of its trace, or a score."""


def parts_of(record: Fields) -> list[Part] | None:
    """None if no tracer wrote the record. Clients spell a field in camel case or in snake case."""
    found = _snake(record)
    if batches := first(found, "resource_spans", "batches"):
        return list(_otlp(listed(batches)))
    if table(found, "trace").keys() & {"resourceSpans", "batches"}:
        return parts_of(found["trace"])
    if "run_type" in found or "dotted_order" in found:
        return list(_langsmith(found))
    if score := _score(found):
        return [score]
    if "span_id" in found or _at(found, "context.span_id"):
        return list(_span(found))
    if found.get("trace_id") and found.get("start_time") and "type" in found:
        return list(_observation(label(found["trace_id"]), found))
    head = table(found, "trace") or found
    if "observations" in found or {"id", "timestamp", "input", "output"} <= head.keys():
        return list(_langfuse(_snake(head), found))
    return None


# OpenTelemetry


def _otlp(batches: list[Any]) -> Iterator[Part]:
    for batch in map(_snake, batches):
        for scope in listed(first(batch, "scope_spans", "instrumentation_library_spans")):
            for span in listed(table(scope).get("spans")):
                yield from _span({"scope": table(scope, "scope"), **_snake(span)})


def _span(span: Fields) -> Iterator[Part]:
    """As OTLP, the SDK's console exporter or Phoenix writes it."""
    trace = _id(span.get("trace_id") or _at(span, "context.trace_id"))
    code = first(span, "status_code") or first(table(span, "status"), "code", "status_code")
    reason = span.get("status_message") or first(table(span, "status"), "message", "description")
    step = Step(
        id=_id(span.get("span_id") or _at(span, "context.span_id")),
        parent=_id(first(span, "parent_span_id", "parent_id")),
        kind=_KINDS.get(label(span.get("span_kind")).lower(), ""),
        name=label(span.get("name")),
        start=_utc(first(span, "start_time_unix_nano", "start_time")),
        end=_utc(first(span, "end_time_unix_nano", "end_time")),
        tracer=label(table(span, "scope").get("name")),
    )
    if code == 2 or label(code).upper().endswith("ERROR"):
        step.error = label(reason) or "Error"
    attributes = dict(_attributes(_at(span, "attributes")))
    for event in map(table, listed(first(span, "events", "span_events"))):
        name = label(first(event, "name", "event_name"))
        found = _attributes(event.get("attributes"))
        if name == "gen_ai.evaluation.result":
            keys = ("name", "score.value", "score.label", "explanation")
            title, value, word, why = (_at(found, f"gen_ai.evaluation.{key}") for key in keys)
            yield Score(trace, step.id, label(title), word if value is None else value, label(why))
        elif message := _event_message(name, found):
            side = "gen_ai.completion" if name == "gen_ai.choice" else "gen_ai.prompt"
            attributes[side] = [*listed(attributes.get(side)), message]
        elif name.startswith("gen_ai."):
            attributes = {**found, **attributes}
    yield trace, _mapped(step, attributes)


def _mapped(step: Step, attributes: Fields) -> Step:
    """The step, with what its attributes add. Every store of spans goes through here."""
    found = {
        name: [value for key in keys if (value := _at(attributes, key)) is not None]
        for name, keys in _ATTRIBUTES.items()
    }
    kinds = [_KINDS.get(label(kind).lower(), "") for kind in found["kind"]]
    if not kinds and _at(attributes, "gen_ai.tool.name"):
        kinds = ["tool"]
    elif (not kinds and _at(attributes, "gen_ai.request.model")) or re.search(
        r"\.do(Generate|Stream)$", label(attributes.get("ai.operationId"))
    ):
        kinds = ["model"]
    step.kind = step.kind or next(filter(None, kinds), "")
    step.inputs = [*step.inputs, *found["inputs"]]
    step.outputs = [*step.outputs, *found["outputs"]]
    for side, keys in (
        (step.inputs, ("llm.input_messages", "gen_ai.prompt")),
        (step.outputs, ("llm.output_messages", "gen_ai.completion")),
    ):
        for value in filter(None, (_at(attributes, key) for key in keys)):
            if step.kind == "tool":
                side.append(table(next(iter(listed(value)), None)).get("content", value))
            else:
                side.append([_flat_message(each) for each in _items(value)] or value)
    if answer := table(_at(attributes, "ai.response")):
        calls = listed(decoded(answer.get("toolCalls")))
        step.outputs.append({"content": answer.get("text"), "tool_calls": calls})
    for name in ("tool", "call_id", "model", "task"):
        setattr(step, name, getattr(step, name) or label(next(iter(found[name]), None)))
    step.system = _at(attributes, "gen_ai.system_instructions")
    for tools in found["tools"]:
        each = (decoded(_at(table(tool), "tool.json_schema") or tool) for tool in _items(tools))
        step.tools = step.tools or list(each)
    parameters = table(decoded(attributes.get("model_request_parameters")))
    step.tools = step.tools or listed(parameters.get("function_tools"))
    if not step.error and attributes.get("langfuse.observation.level") == "ERROR":
        step.error = label(attributes.get("langfuse.observation.status_message")) or "Error"
    step.error = step.error or label(_at(attributes, "error.type"))
    return step


def _flat_message(given: Any) -> Any:
    """A message that was spread over attributes, as OpenAI's form has it."""
    found = table(_at(table(given), "message") or given)
    if "parts" in found or not found:
        return given
    contents = [_at(table(each), "message_content") for each in _items(_at(found, "contents"))]
    calls = [
        table(_at(table(each), "tool_call") or each) for each in _items(_at(found, "tool_calls"))
    ]
    content = found.get("content")
    return {
        **{key: found[key] for key in ("name", "tool_call_id") if key in found},
        "role": found.get("role") or ("user" if not calls else "assistant"),
        "content": contents or content,
        "tool_calls": [
            {"id": call.get("id"), "function": _at(call, "function") or call} for call in calls
        ],
    }


def _event_message(name: str, found: Fields) -> Fields | None:
    """Earlier GenAI conventions record each message as an event."""
    kind = re.fullmatch(r"gen_ai\.(?:(\w+)\.message|choice)", name)
    if kind is None:
        return None
    given = first(found, "content", "message")
    content = decoded(given)
    if "role" in table(content) or "tool_calls" in table(content):
        return {"role": kind[1] or "assistant", **content}
    return {
        "role": kind[1] or "assistant",
        "content": content if listed(content) else given,
        "tool_call_id": found.get("id"),
        "tool_calls": decoded(found.get("tool_calls")),
    }


def _attributes(given: Any) -> Fields:
    if not isinstance(given, list):
        return table(decoded(given))
    return {label(each.get("key")): _any_value(each.get("value")) for each in map(table, given)}


def _any_value(given: Any) -> Any:
    kind, value = next(iter(_snake(given).items()), (None, None))
    if kind == "array_value":
        return [_any_value(each) for each in listed(table(value).get("values"))]
    if kind == "kvlist_value":
        return _attributes(listed(table(value).get("values")))
    return (
        int(str(value))
        if kind == "int_value" and re.fullmatch(r"-?\d{1,20}", str(value))
        else value
    )


def _at(found: Fields, path: str) -> Any:
    """The value at a dotted path, whether the keys are flat, nested or some of each."""
    if (value := found.get(path)) is not None and value == value:
        return value
    start = f"{path}."
    below = {
        key.removeprefix(start): value
        for key, value in found.items()
        if isinstance(key, str) and key.startswith(start) and value is not None and value == value
    }
    if below:
        return below
    for dot in re.finditer(r"\.", path):
        if isinstance(inner := found.get(path[: dot.start()]), Mapping):
            return _at(inner, path[dot.end() :])
    return None


def _items(given: Any) -> list[Any]:
    """A list, also where it is JSON or its items are under the keys `0.`, `1.` and so on."""
    given = decoded(given)
    items: dict[int, dict[str, Any]] = {}
    for key, value in table(given).items():
        number, _, rest = str(key).partition(".")
        if number.isdecimal():
            items.setdefault(int(number), {}).update({rest: value} if rest else table(value))
    return listed(given) or [items[number] for number in sorted(items)]


def _id(given: Any) -> str:
    """In hexadecimal, as people see it. Protobuf's own JSON has base64."""
    text = label(given).removeprefix("0x")
    if len(text) in (12, 24) and text.endswith("="):
        with suppress(ValueError):
            return base64.b64decode(text).hex()
    return text


# LangSmith and Langfuse


def _langsmith(run: Fields, trace: str = "") -> Iterator[Part]:
    # The dotted order lists the start time and the id of each run, from the root down.
    path = [each.partition("Z")[2] for each in label(run.get("dotted_order")).split(".")]
    above = listed(run.get("parent_run_ids")) or path[:-1]
    id_, extra = label(run.get("id")), table(decoded(run.get("extra")))
    trace = label(run.get("trace_id") or trace or next(iter(above), id_))
    metadata = {**table(extra, "metadata"), **table(run, "metadata")}
    kind = _KINDS.get(label(run.get("run_type")).lower(), "")
    inputs, outputs = decoded(run.get("inputs")), decoded(run.get("outputs"))
    step = Step(
        id=id_,
        parent=label(run.get("parent_run_id") or next(reversed(above), None)),
        kind=kind,
        name=label(run.get("name")),
        start=_utc(run.get("start_time")),
        end=_utc(run.get("end_time")),
        inputs=[inputs] if inputs or (kind == "tool" and inputs is not None) else [],
        outputs=[outputs] if outputs else [],
        error=label(run.get("error"))
        or ("Error" if run.get("status") in ("error", "ERROR") else ""),
        call_id=label(extra.get("tool_call_id")),
        model=label(metadata.get("ls_model_name")),
        tools=listed(table(extra, "invocation_params").get("tools")),
        task=label(first(run, "reference_example_id", "thread_id") or first(metadata, *_THREAD)),
    )
    if table(outputs).keys() == {"output"}:
        step.outputs = [outputs["output"]]
    yield trace, step
    for name, stats in table(decoded(run.get("feedback_stats"))).items():
        average = table(stats).get("avg")
        values = list(table(stats, "values")) if average is None else average
        comment = "\n".join(filter(None, map(label, listed(table(stats).get("comments")))))
        yield Score(id_, "", label(name), values, comment)
    for child in listed(run.get("child_runs")):
        yield from _langsmith({"parent_run_id": id_, **_set(child)}, trace)


def _langfuse(head: Fields, record: Fields) -> Iterator[Part]:
    trace = label(head.get("id"))
    yield trace, _step_of({**head, "start_time": head.get("timestamp"), "metadata": None})
    # Inside a trace, observations may lack the inputs and outputs that they have beside it.
    for holder in (record, head) if head is not record and "trace" in record else (head,):
        for observation in filter(None, map(_snake, listed(holder.get("observations")))):
            yield from _observation(trace, observation)
        for number, given in enumerate(listed(holder.get("scores"))):
            if score := _score({"id": number, **_snake(given), "trace_id": trace}):
                yield score


def _observation(trace: str, record: Fields) -> Iterator[Part]:
    step = _step_of(record)
    step.parent = step.parent or trace
    yield trace, step


def _step_of(record: Fields) -> Step:
    metadata = table(decoded(record.get("metadata")))
    step = Step(
        id=label(record.get("id")),
        parent=label(record.get("parent_observation_id")),
        kind=_KINDS.get(label(record.get("type")).lower(), ""),
        name=label(record.get("name")),
        start=_utc(record.get("start_time")),
        end=_utc(record.get("end_time")),
        inputs=[record["input"]] if record.get("input") not in (None, "null") else [],
        outputs=[record["output"]] if record.get("output") not in (None, "null") else [],
        model=label(record.get("model")),
        task=label(record.get("session_id")),
        tracer=label(_at(metadata, "scope.name")),
    )
    if record.get("level") == "ERROR":
        step.error = label(record.get("status_message")) or "Error"
    return _mapped(step, table(decoded(_at(metadata, "attributes"))))


def _score(record: Fields) -> Score | None:
    """Langfuse's score, LangSmith's feedback or Phoenix's annotation."""
    if first(record, "start_time", "start_time_unix_nano") and "key" not in record:
        return None
    subject, result = _snake(record.get("subject")), table(_at(record, "result"))
    name = first(record, "key", "annotation_name", "name")
    target = first(subject, "trace_id", "id") or first(
        record, "trace_id", "run_id", "span_id", "session_id"
    )
    graded = result.keys() & {"score", "label"} or record.keys() & {"score", "value"}
    if name is None or not graded or not (target or record.keys() & {"data_type", "source"}):
        return None
    value = first(result, "score", "label") if result else first(record, "score", "value")
    if record.get("data_type") == "CATEGORICAL":
        value = record.get("string_value") or value
    comment = label(record.get("comment") or result.get("explanation"))
    return Score(label(target), label(record.get("id")), label(name), value, comment)


def _snake(record: Any) -> Fields:
    return {
        key if "." in key else re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower(): value
        for key, value in table(record).items()
        if isinstance(key, str)
    }


def _set(record: Any) -> Fields:
    return {key: value for key, value in table(record).items() if value is not None}


def _utc(value: Any) -> datetime | None:
    """Tracers write UTC, often without saying so."""
    moment = moment_of(value)
    return moment and (moment if moment.tzinfo else moment.replace(tzinfo=UTC))
