import json
from uuid import UUID

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langsmith._internal._serde import dumps_json
from langsmith.schemas import Run
from scripted import ScriptedModel

from mpr.conversations.model import calls_in
from mpr.conversations.readers import events_of, read_logs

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
    inner = [step(2, "tool", {}, {"output": ""}), step(3, "tool", {}, {}, parent=2)]
    logs = read_logs([model(1, [USER], asks("a", 1)), *inner])
    assert len(list(logs)) == 1 and "sub-agent" in logs.problems[0].what


def test_the_trace_of_a_real_agent_gives_its_own_messages():
    def pay(n: int) -> str:
        """Pay."""
        return f"Paid {n}."

    calls = [{"name": "pay", "args": {"n": n}, "id": f"c{n}"} for n in (1, 2)]
    replies = iter([AIMessage("", tool_calls=calls), AIMessage("Done.")])
    agent = create_agent(ScriptedModel(reply=lambda _: next(replies)), [pay])
    tracer = RunCollectorCallbackHandler(_schema_format="original+chat")
    result = agent.invoke({"messages": "Refund 7."}, {"callbacks": [tracer]})
    runs = list(tracer.traced_runs)
    for run in runs:
        runs += run.child_runs
    (found,) = read_logs([json.loads(dumps_json(run._get_dicts_safe())) for run in runs])
    assert told(found["events"]) == told(events_of(result["messages"]))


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
    assert calls[1]["result"] == "SQL Error: no such table: customers"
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
