"""LangSmith's runs and Langfuse's observations as the steps of a trace."""

from typing import Any

from mpr.conversations.readers.drafts import Draft, decoded, label
from mpr.conversations.readers.old_forms import table
from mpr.conversations.readers.traces import Step, draft_of, utc
from mpr.records import Json

_THREAD = ("thread_id", "session_id", "conversation_id")


def trace_of(record: Json) -> str | None:
    """The id of the trace that it is a part of, or None if it is not from an export."""
    if "run_type" in record or "dotted_order" in record:
        # The dotted order begins with the root's start time and id.
        root = str(record.get("dotted_order") or "").partition(".")[0].partition("Z")[2]
        return label(record.get("trace_id") or root or record.get("id"))
    if _is_observation(record):
        return label(_get(record, "traceId", "trace_id"))
    trace = table(record, "trace") or record
    if "observations" in record or {"id", "timestamp", "input", "output"} <= trace.keys():
        return label(trace.get("id"))
    return None


def from_export(trace: str, records: list[Json]) -> Draft:
    langsmith = "run_type" in records[0] or "dotted_order" in records[0]
    return _from_langsmith(trace, records) if langsmith else _from_langfuse(trace, records)


def _from_langsmith(trace: str, records: list[Json]) -> Draft:
    runs: dict[str, Json] = {}
    waiting = list(records)
    for record in waiting:
        waiting += _objects(record.get("child_runs"))
        # Ingest records give a run in two parts, at its start and at its end.
        run = runs.setdefault(label(record.get("id")), {})
        extra = table(run, "extra") | table(record, "extra")
        run |= {key: value for key, value in record.items() if value is not None} | {"extra": extra}
    steps = [_run(run) for run in runs.values()]
    draft = draft_of(_root(trace, steps), steps)
    root = runs.get(trace) or next(iter(runs.values()))
    metadata = table(root, "extra", "metadata")
    draft.id, draft.task = trace, root.get("reference_example_id") or _get(metadata, *_THREAD)
    feedback = table(decoded(root.get("feedback_stats")))
    for name in feedback:
        stats = table(feedback, name)
        average = stats.get("avg")
        draft.scores[name] = list(table(stats, "values")) if average is None else average
        comments = stats.get("comments")
        draft.comments[name] = comments if isinstance(comments, list) else []
    return draft


def _run(run: Json) -> Step:
    extra, kind = table(run, "extra"), str(run.get("run_type"))
    inputs, outputs = decoded(run.get("inputs")), decoded(run.get("outputs"))
    if kind == "tool" and table(outputs).keys() == {"output"}:
        outputs = outputs["output"]
    if kind == "tool" and table(inputs).keys() == {"input"}:
        inputs = table(decoded(inputs["input"])) or inputs
    return Step(
        id=label(run.get("id")),
        parent=label(run.get("parent_run_id")),
        kind="model" if kind in ("llm", "chat_model") else kind,
        name=label(run.get("name")),
        start=utc(run.get("start_time")),
        inputs=inputs,
        outputs=outputs,
        error=run.get("error"),
        model=table(extra, "metadata").get("ls_model_name"),
        tools=table(extra, "invocation_params").get("tools"),
        call_id=extra.get("tool_call_id"),
    )


def _from_langfuse(trace: str, records: list[Json]) -> Draft:
    head: Json = {}
    observations: dict[str, Json] = {}
    scores: dict[str, Json] = {}
    for record in records:
        if _is_observation(record):
            observations[label(record.get("id"))] = record
            continue
        head = table(record, "trace") or record
        # Inside a trace, observations may lack the inputs and outputs that they have beside it.
        for holder in (head, record):
            observations |= {label(o.get("id")): o for o in _objects(holder.get("observations"))}
            found = enumerate(_objects(holder.get("scores")))
            scores |= {label(score.get("id", n)): score for n, score in found}
    steps = [_observation(each) for each in observations.values()]
    root = _root(trace, steps)
    root = Step(
        trace,
        "",
        "trace",
        "",
        utc(head.get("timestamp")) or root.start,
        head.get("input") or root.inputs,
        head.get("output") or root.outputs,
    )
    draft = draft_of(root, steps)
    draft.task = _get(head or records[0], "sessionId", "session_id")
    for score in scores.values():
        name = label(score.get("name"))
        word = _get(score, "stringValue", "string_value")
        categorical = _get(score, "dataType", "data_type") == "CATEGORICAL"
        draft.scores.setdefault(name, []).append(word if categorical else score.get("value"))
        draft.comments.setdefault(name, []).append(score.get("comment"))
    return draft


def _observation(record: Json) -> Step:
    kind = {"GENERATION": "model", "TOOL": "tool"}.get(str(record.get("type")), "span")
    answer = table(decoded(record.get("output")))
    call_id = answer.get("tool_call_id") if answer.get("type") == "tool" else None
    failed = record.get("level") == "ERROR"
    return Step(
        id=label(record.get("id")),
        parent=label(_get(record, "parentObservationId", "parent_observation_id")),
        # Older clients record a tool as a plain span.
        kind="tool" if call_id else kind,
        name=label(record.get("name")),
        start=utc(_get(record, "startTime", "start_time")),
        inputs=record.get("input"),
        outputs=record.get("output"),
        error=failed and (_get(record, "statusMessage", "status_message") or "Error"),
        model=record.get("model"),
        call_id=call_id,
    )


def _root(trace: str, steps: list[Step]) -> Step:
    ids = {step.id for step in steps}
    tops = [step for step in steps if step.parent not in ids]
    nothing = Step(trace, "", "trace", "", None, None, None)
    return min(tops, key=lambda step: (step.id != trace, str(step.start)), default=nothing)


def _is_observation(record: Json) -> bool:
    return "type" in record and bool(
        _get(record, "traceId", "trace_id") and _get(record, "startTime", "start_time")
    )


def _get(record: Json, *names: str) -> Any:
    """Langfuse's API and its Python client spell the same field differently."""
    return next((record[name] for name in names if record.get(name)), None)


def _objects(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
