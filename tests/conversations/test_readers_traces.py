import copy
import gzip
import json
from contextlib import suppress
from functools import cache
from uuid import UUID

import pytest
import tracing
from hypothesis import given, settings
from hypothesis import strategies as st
from langfuse.api import ObservationsV2Response, ScoreV3_Boolean
from langsmith.schemas import Feedback, Run
from langsmith.types import Run as QueriedRun

from mpr.conversations.model import calls_in
from mpr.conversations.readers import events_of, read_logs
from mpr.errors import InputError

USER = {"role": "user", "content": "Refund 7."}
TOOLS = [{"name": "pay", "parameters": {"properties": {"n": {"type": "integer"}}}}]


def told(events):
    return [e.get("text") or (e["name"], e["args"], e["status"], e["result"]) for e in events]


def asks(id_, n):
    call = {"id": id_, "function": {"name": "pay", "arguments": json.dumps({"n": n})}}
    return {"role": "assistant", "tool_calls": [call]}


def answer(id_):
    return {"role": "tool", "tool_call_id": id_, "content": f"Paid {id_}."}


def step(n, kind, inputs, outputs, parent=0, **more):
    """As `Client.list_runs` gives it."""
    return Run(
        id=UUID(int=n),
        trace_id=UUID(int=0),
        parent_run_id=UUID(int=parent) if n else None,
        name="pay" if kind == "tool" else kind,
        run_type=kind,
        start_time=f"2025-01-01T00:00:{n:02}",
        inputs=inputs,
        outputs=outputs,
        **more,
    )


def model(n, messages, reply, tools=TOOLS, **more):
    inputs = {"messages": messages, "tools": tools}
    return step(n, "llm", inputs, reply and {"choices": [{"message": reply}]}, **more)


def test_langsmith_runs_newest_first_with_a_trimmed_history_and_side_calls(tmp_path):
    feedback = {"correct": {"n": 1, "avg": 0.0, "values": {}, "comments": ["Paid twice."]}}
    summary = {"role": "user", "content": "A summary."}
    runs = [
        step(0, "chain", {}, {}, feedback_stats=feedback, extra={"metadata": {"thread_id": "t"}}),
        model(1, [{"role": "user", "content": "Route this."}], {"role": "assistant"}, tools=[]),
        model(2, [USER], None, error="Overloaded"),
        model(3, [USER], asks("a", "1")),
        step(4, "tool", {"n": 1}, {"output": "Paid a."}),
        model(5, [{"role": "user", "content": "Inner."}], asks("z", 9), parent=4),
        model(6, [summary, asks("a", "1"), answer("a")], asks("b", 2)),
        step(7, "tool", {"n": 2}, None, error="ValueError('no funds')"),
    ][::-1]
    path = tmp_path / "runs.jsonl"
    path.write_text("\n".join(run.model_dump_json() for run in runs))
    logs = read_logs(path, score="correct")
    (found,) = logs
    assert told(found["events"]) == [
        "Refund 7.",
        ("pay", {"n": 1}, "ok", "Paid a."),
        ("pay", {"n": 2}, "failed", "ValueError('no funds')"),
    ]
    assert (found["id"], found["task"]) == (str(UUID(int=0)), "t")
    assert (found["passed"], found["comment"]) == (False, "Paid twice.")
    assert found["time"] == "2025-01-01T00:00:00+00:00" and not logs.problems
    assert [logs.read(logs.index()[0].place)] == list(read_logs(runs, score="correct")) == [found]


def test_a_root_run_alone_is_judged_from_its_own_turn():
    earlier = [USER, asks("a", 1), answer("a")]
    now = [{"role": "user", "content": "Again."}, asks("b", 1), answer("b")]
    (found,) = read_logs([step(0, "chain", {"messages": now[:1]}, {"messages": earlier + now})])
    assert len(calls_in(found["events"])) == 2
    assert found["events"][found["judged_from"]]["text"] == "Again."


def test_calls_that_a_model_wrote_as_text_come_from_the_tools_runs():
    root = step(0, "chain", {"input": "Refund 7."}, {"output": "Done."})
    (found,) = read_logs([root, step(1, "tool", {"n": 7}, {"output": "Paid."})])
    assert told(found["events"]) == ["Refund 7.", ("pay", {"n": 7}, "ok", "Paid."), "Done."]


def test_what_a_trace_lacks_or_hides_is_reported():
    logs = read_logs([step(0, "chain", {}, {})])
    assert list(logs) == [] and "no messages" in logs.problems[0].what
    logs = read_logs([step(1, "tool", {"n": 1}, None, end_time="2025-01-01T00:01:00")])
    ((said, call),) = (each["events"] for each in logs)
    assert said["cut"] and call["cut"] and (call["args"], call["status"]) == ({"n": 1}, "ok")
    assert ["result" in logs.problems[0].what, "words" in logs.problems[1].what] == [True, True]


def test_langfuse_observations_without_their_trace():
    row = {"traceId": "t", "type": "GENERATION", "startTime": "2025-01-01T00:00:00Z", "id": "1"}
    rows = [
        row | {"id": "2", "type": "TOOL", "name": "pay", "input": {"n": 1}, "output": {"ok": 1}},
        row | {"input": json.dumps([USER]), "output": asks("a", 1)},
    ]
    (found,) = read_logs(rows)
    assert told(found["events"]) == ["Refund 7.", ("pay", {"n": 1}, "ok", '{"ok": 1}')]


def test_real_langsmith_ingest_records(shared):
    logs = read_logs(shared / "logs/exports/langsmith-ingest.jsonl")
    (found,) = logs
    calls = calls_in(found["events"])
    assert [call["name"] for call in calls] == ["get_database_schema", *["execute_sql_query"] * 2]
    assert calls[0]["message"] == calls[1]["message"] != calls[2]["message"]
    assert [call["status"] for call in calls] == ["ok", "failed", "ok"]
    assert [e["by"] for e in found["events"] if e["type"] == "said"] == ["system", "user", "agent"]
    assert set(found["tools"]) == {call["name"] for call in calls} and not logs.problems


@pytest.mark.parametrize(
    ("name", "tool", "args", "passed"),
    [
        ("langgraph", "Web-Search", {"query": "example"}, False),
        ("openai-agents", "get_weather", {"city": "Tokyo"}, True),
    ],
)
def test_real_langfuse_exports(shared, name, tool, args, passed):
    logs = read_logs(shared / f"logs/exports/langfuse-{name}.json", score="hallucination<0.05")
    (found,) = logs
    (call,) = calls_in(found["events"])
    assert (call["name"], call["args"], call["status"]) == (tool, args, "ok")
    assert (list(found["tools"]), found["passed"]) == ([tool], passed)
    assert len(found["events"]) == 4 and found["comment"] and not logs.problems


def calls_of(logs):
    return [(c["name"], c["args"], c["status"]) for each in logs for c in calls_in(each["events"])]


def said_in(events):
    return [(e["by"], e["text"]) for e in events if e["type"] == "said"]


@pytest.mark.parametrize(
    ("name", "request_", "calls"),
    [
        ("bedrock-converse", "What's the weather like in San", ["get_weather"]),
        ("langfuse-claude", "What's the weather like in Berlin", ["mcp__weather__get_weather"] * 2),
        ("langfuse-microsoft", "What's the weather in Tokyo?", ["get_weather"]),
        (
            "langfuse-pydantic",
            "Select and call THREE",
            [f"get_{kind}_suggestion" for kind in ("pun", "dad_joke", "one_liner")],
        ),
        (
            "openinference",
            "What is 42",
            ["ask_math_specialist", "multiply_numbers", "divide_numbers", "divide_numbers"],
        ),
        ("otlp-tempo", "list all helm releases", ["helm_list_releases"]),
    ],
)
def test_real_traces(shared, name, request_, calls):
    (found,) = read_logs(next((shared / "logs/traces").glob(f"{name}*")))
    assert [tool for tool, _, status in calls_of([found]) if status == "ok"] == calls
    assert next(text for by, text in said_in(found["events"]) if by == "user").startswith(request_)


@cache
def traced(name):
    return getattr(tracing, name)()


def assert_is_the_scripted_conversation(events):
    calls = calls_in(events)
    assert [(c["name"], c["args"], c["status"]) for c in calls] == tracing.CALLS
    assert json.loads(calls[0]["result"]) == tracing.RECORD and calls[2]["result"] == "Refunded."
    assert calls[0]["message"] == calls[1]["message"] != calls[2]["message"]
    words = [("system", tracing.SYSTEM), ("user", tracing.REQUEST), ("agent", tracing.REPLY)]
    assert said_in(events) == words and events[-1]["type"] == "said"


def as_phoenix(spans):
    """Rows as Phoenix's data frame has them, made here from the SDK's spans."""
    return [
        {
            "name": span["name"],
            "context.trace_id": span["context"]["trace_id"][2:],
            "context.span_id": span["context"]["span_id"][2:],
            "parent_id": span["parent_id"] and span["parent_id"][2:],
            "span_kind": span["attributes"].pop("openinference.span.kind", "UNKNOWN"),
            "status_code": span["status"]["status_code"],
            "start_time": span["start_time"],
            "attributes.tool.name": float("nan"),
            **{f"attributes.{key}": value for key, value in span["attributes"].items()},
        }
        for span in tracing.as_console(spans)
    ]


@pytest.mark.parametrize("export", [tracing.as_otlp, tracing.as_console, as_phoenix])
@pytest.mark.parametrize(
    "sdk", ["pydantic_ai", "openai_agents", "langchain_openinference", "langchain_langfuse"]
)
def test_the_spans_that_a_real_sdk_writes(tmp_path, sdk, export):
    path = tmp_path / "spans.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, export(traced(sdk)))).encode()))
    logs = read_logs(tmp_path)
    (found,) = logs
    assert_is_the_scripted_conversation(found["events"])
    assert found["id"] == f"{traced(sdk)[0].context.trace_id:032x}" and not logs.problems


@pytest.mark.parametrize("sdk", [tracing.pydantic_ai, tracing.openai_agents])
def test_the_messages_that_a_real_sdk_keeps(sdk):
    sdk(messages := [])
    assert_is_the_scripted_conversation(events_of(messages))


def test_spans_whose_messages_are_only_in_flat_attributes():
    spans = tracing.as_console(traced("langchain_openinference"))
    for span in spans:
        if span["attributes"]["openinference.span.kind"] == "LLM":
            span["attributes"] |= {"input.value": '{"messages": [[{"lc', "output.value": None}
    (found,) = read_logs(spans)
    assert_is_the_scripted_conversation(found["events"])


def test_a_trace_may_be_spread_over_files_and_exported_twice(tmp_path):
    spans = traced("pydantic_ai")
    for number, part in enumerate([spans[3:], spans[:4], spans]):
        (tmp_path / f"{number}.json").write_text(json.dumps(tracing.as_otlp(part)[0], indent=1))
    (found,) = read_logs(tmp_path)
    assert_is_the_scripted_conversation(found["events"])


@pytest.mark.parametrize("nested", [True, False])
def test_a_step_that_two_tracers_recorded_is_one(nested):
    spans = tracing.as_console(traced("langchain_openinference"))
    again = copy.deepcopy([s for s in spans if s["name"] in ("ChatOpenAI", "refund", "verify")])
    for span in again:
        span["parent_id"] = span["context"]["span_id"] if nested else span["parent_id"]
        span["context"]["span_id"] += "b"
    (found,) = read_logs(spans + again)
    assert_is_the_scripted_conversation(found["events"])


def test_langsmiths_runs_and_feedback_from_both_clients():
    runs = traced("langchain_langsmith")
    queried = [
        QueriedRun.model_validate(
            {key: run.get(key) for key in ("id", "trace_id", "name", "inputs", "outputs", "extra")}
            | {
                "run_type": run["run_type"].replace("chat_model", "llm").upper(),
                "start_time": run["start_time"],
            }
            | {"parent_run_ids": [run["parent_run_id"]] if run.get("parent_run_id") else []}
        )
        for run in runs
    ]
    root = runs[0]["id"]
    times = dict.fromkeys(("created_at", "modified_at"), runs[0]["start_time"])
    feedback = Feedback(
        id=UUID(int=1),
        **times,
        run_id=root,
        trace_id=root,
        key="ok",
        score=False,
        comment="No PIN.",
    )
    for records in (runs, queried):
        (found,) = read_logs([feedback, *records], score="ok")
        assert_is_the_scripted_conversation(found["events"])
        assert (found["passed"], found["comment"]) == (False, "No PIN.")


def test_langfuses_pages_with_scores_of_their_own():
    row = {"id": "1", "trace_id": "t", "project_id": "p", "type": "GENERATION", "session_id": "s"}
    row |= {"start_time": "2025-01-01T00:00:00Z", "input": json.dumps([USER]), "output": "Done."}
    page = ObservationsV2Response(data=[row], meta={})
    times = dict.fromkeys(("timestamp", "created_at", "updated_at"), row["start_time"])

    def score(**subject):
        known = {"project_id": "p", "name": "ok", "source": "API", "environment": "default"}
        return ScoreV3_Boolean(id="v", value=False, subject=subject or None, **known, **times)

    subjects = [("trace", "t"), ("session", "s")]
    scores = [score(kind=kind, id=id_) for kind, id_ in subjects]
    for each in [*scores, score(kind="observation", id="1", trace_id="t")]:
        logs = read_logs([page, each, score()], score="ok")
        assert [found["passed"] for found in logs] == [False]
        assert [problem.what for problem in logs.problems] == [
            "1 score named no trace that was read."
        ]


def span(n, attributes, parent=None, **more):
    times = {"start_time": f"2025-01-01T00:00:{n:02}", "end_time": f"2025-01-01T00:00:{n:02}.5"}
    ids = {"trace_id": "t", "span_id": f"s{n}", "parent_span_id": parent}
    return {**ids, **times, "name": "span", "attributes": attributes, **more}


def chat(n, messages, reply, **more):
    sides = {"gen_ai.input.messages": messages, "gen_ai.output.messages": [reply]}
    return span(n, {"gen_ai.operation.name": "chat", **sides}, **more)


def ran(n, arguments, result="Paid.", id_=None, name="pay", **more):
    found = {"name": name, "call.id": id_, "call.arguments": arguments, "call.result": result}
    return span(n, {f"gen_ai.tool.{key}": value for key, value in found.items()}, **more)


DONE = {"role": "assistant", "content": "Done."}
REFUSAL = answer("a") | {"content": "Not executed. Too much."}


@pytest.mark.parametrize(
    ("spans", "calls"),
    [
        pytest.param(
            [chat(1, [USER], asks("a", 900)), ran(2, {"n": 90}, id_="a", name="credit")],
            [("credit", {"n": 90}, "ok")],
            id="a reviewer's edit",
        ),
        pytest.param(
            [
                chat(1, [USER], asks("a", 1)),
                ran(2, {"n": 1}, None, "a", status={"code": 2}),
                ran(3, {"n": 1}, id_="a"),
            ],
            [("pay", {"n": 1}, "ok")],
            id="a retry",
        ),
        pytest.param(
            [chat(1, [USER], asks("a", 1)), ran(2, {"n": 1}), ran(3, {"n": 1})],
            [("pay", {"n": 1}, "ok")] * 2,
            id="it really ran twice",
        ),
        pytest.param(
            [
                chat(1, [USER], asks("a", 1)),
                chat(2, [USER, asks("a", 1), REFUSAL], asks("a", 1)),
                ran(3, {"n": 1}),
                chat(4, [USER, asks("a", 1), REFUSAL, asks("a", 1), answer("a")], DONE),
            ],
            [("pay", {"n": 1}, "refused"), ("pay", {"n": 1}, "ok")],
            id="refused, then made again under the same id",
        ),
        pytest.param(
            [
                chat(1, [USER], {"role": "assistant", "content": "Action: pay\nAction Input: 7"}),
                ran(2, "7"),
                chat(3, [{"role": "user", "content": "Refund 7. Observation: Paid."}], DONE),
            ],
            [("pay", {"input": "7"}, "ok")],
            id="calls as text",
        ),
        pytest.param(
            [
                chat(1, [USER], asks("a", 1)),
                ran(2, {"n": 1}, None, status={"code": 2, "message": "GraphInterrupt(...)"}),
            ],
            [("pay", {"n": 1}, "unanswered")],
            id="paused for a person",
        ),
    ],
)
def test_tool_steps_outrank_the_messages(spans, calls):
    (found,) = read_logs(spans)
    assert calls_of([found]) == calls
    assert [text for by, text in said_in(found["events"]) if by == "user"] == ["Refund 7."]


def test_a_sub_agents_calls_follow_their_parent_and_its_prompt_is_no_users():
    inner = [chat(3, [{"role": "user", "content": "Inner."}], asks("z", 9)), ran(4, {"n": 9})]
    outer = [chat(1, [USER], asks("a", 1)), ran(2, {"n": 1}, id_="a", name="delegate")]
    (found,) = read_logs(outer + [each | {"parent_span_id": "s2"} for each in inner])
    assert [(e.get("text") or e["name"], e.get("parent")) for e in found["events"]] == [
        ("Refund 7.", None),
        ("delegate", None),
        ("pay", "a"),
    ]


def test_messages_and_scores_in_a_spans_events():
    score = {"gen_ai.evaluation.name": "ok", "gen_ai.evaluation.score.label": "fail"}
    use = [{"toolUse": {"toolUseId": "a", "name": "pay", "input": {"n": 1}}}]
    events = [
        {"name": "gen_ai.user.message", "attributes": {"content": '[{"text": "Refund 7."}]'}},
        {"name": "gen_ai.choice", "attributes": {"message": json.dumps(use)}},
        {"name": "gen_ai.evaluation.result", "attributes": score},
    ]
    spans = [span(1, {"gen_ai.operation.name": "chat"}, events=events), ran(2, None, id_="a")]
    (found,) = read_logs(spans, score="ok")
    assert told(found["events"]) == ["Refund 7.", ("pay", {"n": 1}, "ok", "Paid.")]
    assert found["passed"] is False


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


JUNK = [None, 7, 1e400, True, "", "{", "s2", [], [[]], [7], [None], {}, {"role": 7}, {"type": []}]


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_trace_is_read_or_reported(data):
    later = chat(3, [USER, asks("a", 1), answer("a")], DONE)
    head = {"id": "t", "scores": [{"name": "ok", "value": 1}]}
    row = {"id": "1", "type": "GENERATION", "input": [USER], "output": asks("a", 1)}
    forms = [
        [chat(1, [USER], asks("a", 1)), ran(2, {"n": 1}, id_="a"), later],
        [
            each.model_dump(mode="json", exclude_none=True)
            for each in [model(1, [USER], asks("a", 1)), step(2, "tool", {"n": 1}, {"output": ""})]
        ],
        [{"trace": head, "observations": [row, {"id": "2", "type": "TOOL", "name": "pay"}]}],
        [
            {
                "messages": [USER, asks("a", 1), answer("a")],
                "tools": TOOLS,
                "time": 1,
                "system": "Hi",
            }
        ],
    ]
    records = copy.deepcopy(data.draw(st.sampled_from(forms)))
    spots = list(places(records))[1:]
    holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    holder[key] = data.draw(st.sampled_from(JUNK))
    with suppress(InputError):
        logs = read_logs(records, score="ok")
        assert json.dumps(list(logs)) != "[]" or logs.problems
