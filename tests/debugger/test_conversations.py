import json
import shutil
import zipfile

import pytest
from debugged import HOSTILE, SHOWN, cli, files_in, logged
from fake_embeddings import WordEmbeddings
from langgraph.checkpoint.memory import InMemorySaver
from middleware_shop import LIMIT, Shop, lesson, refund
from places import ROOT
from scripted import ScriptedServer

from mpr import Rule
from mpr.debugger.conversations.listing import Filter
from mpr.debugger.opening import open_conversations
from mpr.errors import InputError

ADVICE = Rule(text="Refund my order only once.")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return logged(tmp_path_factory.mktemp("log"))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A thread of two turns, and a turn in another namespace."""
    folder = tmp_path_factory.mktemp("recorded")
    host = {"checkpointer": InMemorySaver()}
    shop = Shop(folder, LIMIT, ADVICE, memory=folder / "memory", host=host)
    thread = {"config": {"configurable": {"thread_id": "t1"}}}
    first = shop.run(refund(900), refund(100), **thread)["mpr_run_id"]
    second = shop.run(("note", {"text": HOSTILE}), say="And note this.", **thread)["mpr_run_id"]
    other = Shop(folder, memory=folder / "memory", namespace="acme").run(refund(7))["mpr_run_id"]
    shop.rules.memory().close()
    return folder, first, second, other


def show(*arguments):
    return " ".join(cli("show", *arguments).stdout.split())


def rows(*arguments):
    return {r["id"]: r["verdict"] for r in json.loads(show(*arguments, "--json"))["rows"]}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--only unjudged", "small"),
        ("--only lost", "big"),
        ("--since 2025-01-02 --until 2025-01-02", "fair"),
        ("--tool refund --search 900", "big"),
        ("--search FINALLY", "fair"),
        ("--search josé", "big"),
        ("--search brief", ""),
        ("--rule r", "big fair"),
    ],
)
def test_a_log_is_filtered_and_searched(log, flags, expected):
    assert list(rows(log[0], "--memory", log[1], *flags.split())) == expected.split()


def test_a_search_does_not_wait_for_the_rest_of_a_log(log, tmp_path):
    view = open_conversations(shutil.copy(log[0], tmp_path / "log.jsonl"), {})
    found = [[row.id for row in view.listed(Filter(search="finally"))] for _ in view.loading(True)]
    assert found[0] == [] and found[-1] == ["fair"]
    (tmp_path / "log.jsonl").unlink()
    assert [row.id for row in view.listed(Filter(search="josé"))] == ["big"]


def test_what_is_not_known_is_said_so(log, recorded):
    text = show(log[0], "sma")
    assert "verdict unjudged" in text and "result not recorded" in text
    (turn,) = recorded[0].glob(f"*/*/*/{recorded[1]}")
    assert "solved not judged yet" in show(turn) and "calls are not recorded" in show(turn)


def test_a_mistyped_memory_and_a_broken_line_are_reported(log, tmp_path):
    (copy := tmp_path / "log.jsonl").write_text(log[0].read_text() + "\n{")
    result = cli("show", copy, "--memory", tmp_path / "typo", "--json")
    missing, broken = json.loads(result.stdout)["problems"]
    assert "no memory at" in missing and "line 4" in broken


def test_a_long_result_folds(log):
    assert "Finally." not in show(log[0], "fair") and "Finally." in show(log[0], "fair", "--unfold")


def test_a_thread_reads_as_a_chat(recorded):
    folder, first, _, _ = recorded
    text = show(folder / "memory", first)
    parts = ["Turn 1 of 2", ADVICE.text, "user Refund my order.", "amount=900", "refused"]
    parts += [LIMIT.text, "result Refunded 100", "agent Done.", "Turn 2 of 2", SHOWN]
    for part in parts:
        assert part in text
        text = text.partition(part)[2]


def test_a_memory_a_namespace_and_a_day_open_and_nothing_changes(recorded):
    folder, _, second, other = recorded
    before, memory = files_in(folder), folder / "memory"
    assert list(rows(memory)) == list(rows("--memory", memory)) == [other, second]
    assert list(rows(memory, "--search", "refunded 100.0")) == [second]
    (turn,) = folder.glob(f"*/*/*/{other}")
    for place in ([memory, "--namespace", "acme"], [turn.parent], [turn.parents[1]]):
        assert list(rows(*place)) == [other]
    assert show(turn.parent).startswith("memory · acme · 20")
    assert "0 rules to decide on" in show(memory, "--rules") and files_in(folder) == before


def test_conversations_of_the_first_release_open(tmp_path):
    zipfile.ZipFile(ROOT / "tests/samples/conversations-v1.zip").extractall(tmp_path)
    root = next(tmp_path.rglob("run.json")).parents[3]
    assert (ids := rows(root)) and all("user" in show(root, id_) for id_ in ids)


def test_feedback_on_a_turn_and_on_a_thread_is_signed_and_learned_from(
    recorded, tmp_path, monkeypatch
):
    monkeypatch.setattr("mpr.memory.recall.embedding.open_embeddings", lambda _: WordEmbeddings())
    folder, first, second, other = recorded
    memory = shutil.copytree(folder, tmp_path / "copy") / "memory"
    (day,) = {turn.parent for turn in tmp_path.glob(f"copy/*/*/*/{first}")}
    old = shutil.copytree(day, day.with_name("2001-01-01"))
    cli("feedback", other, "--memory", memory, "--namespace", "acme", "--passed", "--by", "ana")
    assert "passed (by ana" in show(memory, other) and old.exists()
    shutil.rmtree(old)
    with ScriptedServer(lambda body: lesson()) as server:
        model = ["--model", "openai:scripted", "--base-url", server.url]
        cli(
            "feedback",
            "t1",
            "--thread",
            "--memory",
            memory,
            "--failed",
            "--comment",
            "Rude.",
            *model,
        )
    assert "Rude." in json.dumps(server.requests[0])
    assert rows(memory) == {other: "passed", second: "failed"}
    assert "for the whole thread" in (text := show(memory, first)) and "It paid too much." in text


def test_feedback_on_a_log_leaves_it_alone_and_outranks_it(tmp_path):
    log, memory = logged(tmp_path)
    before = log.read_bytes()
    cli("feedback", "fair", "--log", log, "--memory", memory, "--failed", "--comment", "Unfair.")
    assert log.read_bytes() == before and rows(log, "--memory", memory)["fair"] == "failed"
    assert (
        json.loads(cli("rules", "test", log, "--memory", memory, "--json").stdout)["together"][
            "failed"
        ]
        == 2
    )
    log.write_bytes(before.replace(b"Refund my", b"Another"))
    assert rows(log, "--memory", memory)["fair"] == "passed"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("show LOG nope", "No conversation matches"),
        ("show LOG --since yesterday", "not a date"),
        ("show LOG --tool refnud", "Called: refund"),
        ("show LOG --rules", "Name one with --memory"),
        ("show LOG big --step 1", "applies only to a run"),
        ("show --memory nowhere", "There is no memory"),
        ("show nowhere.jsonl", "does not exist"),
        ("show", "Name a run, a log or a memory"),
        ("feedback big --memory MEMORY", "Give one verdict"),
        ("feedback big --memory MEMORY --failed", "--log FILE"),
    ],
)
def test_bad_input_names_the_fix(log, command, message):
    words = [{"LOG": log[0], "MEMORY": log[1]}.get(word, word) for word in command.split()]
    with pytest.raises(InputError, match=message):
        cli(*words)


def test_a_search_reads_calls_and_results_that_are_content_blocks(tmp_path):
    use = {"type": "tool_use", "id": "c", "name": "find", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "Rain."}
    turns = [
        ("user", [{"type": "text", "text": "Weather?"}]),
        ("assistant", [use]),
        ("user", [result]),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    (tmp_path / "log.jsonl").write_text(json.dumps({"id": "one", "messages": messages}))
    assert list(rows(tmp_path / "log.jsonl", "--search", "weather oslo rain")) == ["one"]
