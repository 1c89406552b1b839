import gzip
import json
import re
import tracemalloc

import pytest

from mpr.conversations.model import calls_in
from mpr.conversations.readers import files, read_logs, read_schemas, read_verdicts
from mpr.errors import InputError


def run(id_="a", amount="7", **more):
    call = {"id": "c1", "function": {"name": "refund", "arguments": json.dumps({"amount": amount})}}
    messages = [
        {"role": "user", "content": "Refund café card 4111."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Paid to 4111."},
    ]
    return {"id": id_, "messages": messages, **more}


def lines(*records):
    return "".join(
        (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)) + "\n"
        for each in records
    )


@pytest.fixture
def save(tmp_path):
    def write(text, name="log.jsonl"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def verdicts(logs):
    return {each["id"]: each.get("passed") for each in logs}


def test_the_plain_format():
    tool = {"name": "refund", "parameters": {"properties": {"amount": {"type": "integer"}}}}
    more = {"passed": False, "comment": "Too much.", "task": 3, "time": 1715803200, "model": "m"}
    (found,) = read_logs([run(7, tools=[tool], system="Be brief.", **more)])
    system, _, call = found.pop("events")
    assert (system["by"], system["text"]) == ("system", "Be brief.")
    assert (call["id"], call["args"], call["status"]) == ("c1", {"amount": 7}, "ok")
    assert list(found.pop("tools")["refund"]["parameters"]["properties"]) == ["amount"]
    assert found == {
        "id": "7",
        "passed": False,
        "comment": "Too much.",
        "task": "3",
        "time": "2024-05-15T20:00:00+00:00",
        "actor": "m",
    }


RUNS = [run("a", passed=True), run("b", passed=False)]
SAVED = {
    "lines": lines(*RUNS),
    "Windows": "\ufeff" + lines(RUNS[0], "", RUNS[1]).replace("\n", "\r\n"),
    "joined": "\ufeff" + lines(RUNS[0]) + "\ufeff" + lines(RUNS[1]).strip(),
    "gzip": gzip.compress(lines(*RUNS).encode()),
    "gzipped list": gzip.compress(json.dumps(RUNS, indent=2).encode()),
    "UTF-16": lines(*RUNS).encode("utf-16"),
    "list": json.dumps(RUNS, indent=2),
    "jq": "\n".join(json.dumps(each, indent=2) for each in RUNS),
    "pages": lines(*({"data": [each], "meta": {"page": [1]}} for each in RUNS)),
    "conversations": lines(*read_logs(RUNS)),
}


@pytest.mark.parametrize("way", SAVED)
def test_however_it_was_saved_it_is_read_listed_and_read_again(save, way):
    logs = read_logs(save(SAVED[way]))
    assert list(logs) == list(logs) == list(read_logs(RUNS)) and not logs.problems
    index = logs.index()
    assert index[1][:5] == ("b", False, None, "Refund café card 4111.", ("refund",))
    assert [logs.read(entry.place) for entry in index] == list(logs)


def test_a_generator_can_be_read_twice_and_by_place():
    logs = read_logs(each for each in RUNS)
    assert [logs.read(entry.place) for entry in logs.index()] == list(logs) != []


def test_each_broken_conversation_is_counted_with_its_line(save, monkeypatch):
    monkeypatch.setattr(files, "MAX_RECORD", 9000)
    broken = [
        'tent": "cut short"}]}',
        run("a"),
        {"id": "x", "messages": []},
        {"id": "y", "messages": [{"role": "robot"}]},
        {"id": "z"},
        run("a"),
        run("long", "7" * 20_000),
        "[" * 4000,
        {"id": "e", "events": [{"type": "call"}]},
    ]
    path = save(lines(*broken).encode() + b'{"id": "\xe9"}\n' + lines(run("b")).encode())
    logs = read_logs(path)
    assert [each["id"] for each in logs] == ["a", "b"]
    assert [problem.line for problem in logs.problems] == [1, *range(3, 11)]
    assert (logs.count, logs.skipped) == (2, 9)
    assert str(logs.problems[2]).startswith(f"{path}, line 4: Message 1: A message has the role")
    assert logs.read(logs.index()[-1].place)["id"] == "b"


def test_a_list_that_was_cut_short_gives_what_it_holds(save):
    logs = read_logs(save(json.dumps(RUNS, indent=1)[:-40]))
    assert list(verdicts(logs)) == ["a"] and "rest of the file" in logs.problems[0].what


def test_a_result_too_deep_to_write_out_is_a_problem(save):
    deep = '{"messages": [{"role": "tool", "content": ' + "[" * 1000 + "]" * 1000 + "}]}"
    logs = read_logs(save(lines(run(), deep.replace("{", '{"id": "deep", ', 1))))
    assert list(logs)[1]["events"][0]["cut"] and logs.problem_count == 1


def test_problems_are_bounded_and_all_counted():
    logs = read_logs([run(), *[{}] * 500])
    assert (len(list(logs)), len(logs.problems), logs.problem_count) == (1, 100, 500)


def test_values_that_json_cannot_hold(save):
    odd = [run("a", "\ud800", passed=float("nan")), run("b", 10**400), run("c", float("nan"))]
    logs = read_logs(save("\n".join(map(json.dumps, odd))))
    first, second, third = (calls_in(each["events"])[0]["args"] for each in logs)
    assert (first, third) == ({"amount": "\ufffd"}, {}) and second["amount"] > 1e300
    assert [(each.line, "NaN" in each.fix) for each in logs.problems] == [(3, True)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no conversation"),
        ("id,passed\n1,true\n", "not valid JSON"),
        ('{"name": "package"}', "not a conversation"),
        (b"\x1f\x8b\x08", "compressed"),
        (b"\x89PNG\0", "UTF-8"),
    ],
)
def test_a_file_that_is_no_log(save, text, cause):
    with pytest.raises(InputError, match=cause):
        list(read_logs(save(text)))


def test_a_wrong_source_is_refused_at_once(tmp_path):
    for source in (tmp_path / "missing", "", "x" * 5000, [tmp_path, "missing"], 7, None):
        with pytest.raises(InputError):
            read_logs(source)
    with pytest.raises(InputError, match="holds no conversation"):
        list(read_logs(tmp_path))


def test_a_folder_reports_the_files_that_are_no_logs(save, tmp_path):
    save(lines(run("b")), "2/b.JSONL"), save(lines(run("a")), "1.json")
    save("notes", "README.md"), save("{}", "settings.json")
    (tmp_path / "loop").symlink_to(tmp_path)
    logs = read_logs(tmp_path)
    assert list(verdicts(logs)) == ["a", "b"]
    assert ["settings.json" in str(problem) for problem in logs.problems] == [True]


def test_an_id_that_is_made_outlives_sorting_and_judging():
    first, second = run(None, "1"), run(None, "2")
    ids = list(verdicts(read_logs([first, second, first])))
    assert len(ids) == 3
    assert list(verdicts(read_logs([second, first | {"passed": True}]))) == [ids[1], ids[0]]


def test_a_place_in_a_log_that_has_changed(save):
    logs = read_logs(save(lines(*RUNS)))
    place = logs.index()[0].place
    assert read_logs(place.file).read(place)["id"] == "a"
    save(lines(run("z", passed=True)))
    assert logs.read(place)["id"] == "a"
    with pytest.raises(InputError, match="not in the logs"):
        read_logs(place.file).read(place)


def test_a_verdict_or_a_time_that_is_not_understood_is_a_problem():
    given = [" FALSE", 1, 0.0, None, "maybe", 0.5]
    logs = read_logs([*(run(n, passed=v) for n, v in enumerate(given)), run("t", time="5/1/24")])
    assert list(verdicts(logs).values()) == [False, True, False, None, None, None, None]
    assert [problem.line for problem in logs.problems] == [5, 6, 7] and logs.skipped == 0


def test_scores():
    scored = [run(n, scores={"good": value}) for n, value in enumerate([1, 0, 0.7, None])]
    logs = read_logs(scored, score="good")
    assert list(verdicts(logs).values()) == [True, False, None, None]
    assert "good>=0.5" in logs.problems[0].fix
    assert list(verdicts(read_logs(scored, score="good < 0.8")).values()) == [
        False,
        True,
        True,
        None,
    ]
    misspelt = read_logs(scored, score="god")
    assert set(verdicts(misspelt).values()) == {None} and "good" in misspelt.problems[0].fix
    with pytest.raises(InputError, match="numbers that pass"):
        read_logs(scored, score="good>high")


def test_a_csv_of_verdicts_as_a_spreadsheet_saves_it(save):
    rows = ["\ufeffReview", "", "ID;Passed ;Comment;", 'a;FALSE;"No; see', 'above";', ";;;", "b;;"]
    text = "\r\n".join([*rows, "7;yes"])
    logs = read_logs(RUNS, verdicts=save(text, "verdicts.csv"))
    assert verdicts(logs) == {"a": False, "b": False}
    assert [(problem.line, "'7'" in problem.what) for problem in logs.problems] == [(8, True)]
    assert next(iter(logs))["comment"] == "No; see\nabove"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,true", "header row"),
        ("id,passed", "holds no verdict"),
        ("id,passed\na,so-so", "line 2: 'so-so' is not a verdict"),
        ("id,passed\na,1\na,0", "line 3 contradicts line 2"),
        ("id,passed\n,1", "no id"),
        ("id,passed,comment\na,0,too much, too late", "more cells"),
        ('id,passed,comment\na,0,"open\nb,1,', "line 2"),
    ],
)
def test_a_faulty_csv(save, text, cause):
    with pytest.raises(InputError, match=cause):
        read_logs(RUNS, verdicts=save(text, "verdicts.csv"))


def test_redaction_covers_every_way_to_read():
    logs = read_logs([run(amount=4111, comment="4111")], redact=lambda t: re.sub("4111", "#", t))
    shown = repr([list(logs), logs.index(), logs.read(logs.index()[0].place)])
    assert "4111" not in shown and "Paid to #." in shown
    with pytest.raises(InputError, match="redact"):
        list(read_logs(RUNS, redact=lambda text: None))


def test_json_lines_are_streamed(save):
    path = save(lines(*(run(n, "7" * 50_000) for n in range(200))))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_logs(path)) == 200
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["airline", "office"])
def test_real_logs_keep_every_call_under_its_own_id(shared, name):
    path = shared / "logs" / name / "train.jsonl"
    logs = read_logs(path)
    with path.open() as file:
        for found, raw in zip(logs, map(json.loads, file), strict=True):
            ids = [call["id"] for m in raw["messages"] for call in m.get("tool_calls", ())]
            assert [call["id"] for call in calls_in(found["events"])] == ids
            assert (found["id"], found["passed"]) == (raw["id"], raw["passed"])
    assert not logs.problems


def test_the_summary_counts_what_was_read():
    logs = read_logs([*RUNS, run("c"), {}])
    list(logs)
    assert logs.summary == (
        "Read 3 conversations, 3 calls and 2 verdicts, with 1 problem (1 left out)."
    )


def test_a_models_verdict_only_fills_a_gap(save):
    rows = [
        "id,passed,model_verdict,confidence,blamed,comment,undone",
        "a,false,false,high,c1,Too much.,",
        "b,true,false,high,c1,It was fine.,",
        "'-c,false,false,low,c1,'=Too much.,the email",
        "d,,,low,,Unsure.,",
    ]
    path = save("\n".join(rows), "verdicts.csv")
    logs = read_logs([*RUNS, run("-c"), run("d")], verdicts=path)
    fields = ("passed", "judged_by", "blamed", "comment")
    assert [tuple(map(each.get, fields)) for each in logs] == [
        (True, None, None, None),
        (True, "person", None, "It was fine."),
        (False, "model", "c1", "=Too much. Left undone: the email"),
        (None, None, None, None),
    ]
    assert list(read_verdicts(path)) == ["a", "b", "-c", "d"] and not logs.problems


SCHEMA = {"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]}
GEMINI = {"type": "OBJECT", "properties": {"amount": {"type": "INTEGER"}}, "required": ["amount"]}
REFUND = {"name": "refund", "example": {"paid": 7}, "outputSchema": {"type": "object"}}


@pytest.mark.parametrize(
    "given",
    [
        [{"type": "function", "function": REFUND | {"parameters": SCHEMA}}, {"type": "web_search"}],
        [{"type": "function", "function": {"name": "refund", "parameters": SCHEMA}} | REFUND],
        [REFUND | {"input_schema": SCHEMA}],
        {"jsonrpc": "2.0", "result": {"tools": [REFUND | {"inputSchema": SCHEMA}]}},
        {"tools": [{"toolSpec": REFUND | {"inputSchema": {"json": SCHEMA}}}]},
        [{"functionDeclarations": [REFUND | {"parameters": GEMINI}]}],
    ],
)
def test_schemas_in_every_form(save, given):
    path = save("\ufeff" + json.dumps(given), "tools.json")
    (tool,) = read_schemas(path).values()
    assert tool["parameters"]["properties"] == SCHEMA["properties"]
    assert (tool["example"], tool["returns"]["type"]) == ({"paid": 7}, "object")
    (found,) = read_logs([run()], schemas=path)
    assert calls_in(found["events"])[0]["args"] == {"amount": 7}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("- name: refund", "not valid JSON"), ("[]", "no tool"), ('[{"parameters": {}}]', "`name`")],
)
def test_faulty_schemas(save, text, cause):
    with pytest.raises(InputError, match=cause):
        read_schemas(save(text, "tools.json"))


def test_a_nameless_call_and_a_row_with_another_delimiter_are_reported(tmp_path):
    call = {"id": "c1", "function": {"name": "", "arguments": "{}"}}
    messages = [{"role": "user", "content": "Hi."}, {"role": "assistant", "tool_calls": [call]}]
    (verdicts := tmp_path / "verdicts.csv").write_text("id,passed\na1;no\n")
    logs = read_logs([{"id": "a1", "messages": messages}], verdicts=verdicts)
    assert len(list(logs)) == 1
    nameless, row = map(str, logs.problems)
    assert "empty `name`" in nameless and "line 2" in row and "'a1;no'" in row


def test_a_fault_in_the_schemas_is_quoted(tmp_path):
    (path := tmp_path / "tools.json").write_text('```json\n[{"name": "refund"}]\n```')
    with pytest.raises(InputError, match="at '```json"):
        read_schemas(path)
