import json
import re
import shlex
import shutil
import zipfile

import pytest
from debugged import SHOWN, cli, files_in, logged, served
from fake_embeddings import WordEmbeddings
from middleware_shop import LIMIT, lesson
from places import ROOT
from postgres import PASSWORD, shared_server
from scripted import ScriptedServer

from mpr.conversations.store import address_of, store_for
from mpr.debugger.sources import open_conversations
from mpr.debugger.views import Filter
from mpr.errors import InputError


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return logged(tmp_path_factory.mktemp("log"))


@pytest.fixture(scope="module")
def memory(tmp_path_factory):
    return served(tmp_path_factory.mktemp("served"))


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
        ("--search 'finally paid'", "fair"),
        ("""--search '"finally paid"'""", ""),
        ("""--search '"PAID.  finally" order'""", "fair"),
        ("--rule r", "big fair"),
    ],
)
def test_a_log_is_filtered_and_searched(log, flags, expected):
    assert list(rows(log[0], "--memory", log[1], *shlex.split(flags))) == expected.split()


def test_a_logs_verdicts_may_come_from_a_file_or_a_score(log, memory, tmp_path):
    (verdicts := tmp_path / "verdicts.csv").write_text("id,passed\nsmall,no\nbig,yes\n")
    assert list(rows(log[0], "--verdicts", verdicts, "--only", "failed")) == ["small"]
    tested = json.loads(
        show(log[0], "--verdicts", verdicts, "--memory", log[1], "--rules", "--json")
    )
    assert tested["rules"][0]["record"]["passed_stopped"] == 2

    scored = {"id": "a", "stars": 2, "messages": [{"role": "user", "content": "Hi."}]}
    (path := tmp_path / "scored.jsonl").write_text(json.dumps(scored))
    assert rows(path, "--score", "stars>=4") == {"a": "failed"}
    with pytest.raises(InputError, match="--score applies only to a log"):
        show(memory, "--score", "stars>=4")


def test_a_log_is_listed_before_it_is_all_read_and_is_read_once(log, tmp_path):
    view, read = open_conversations(shutil.copy(log[0], tmp_path / "log.jsonl"), {}), []
    assert next(view.rows(Filter(search="finally"), read.append)).id == "fair" and read == [1, 2]
    assert view.totals().threads == 3
    (tmp_path / "log.jsonl").unlink()
    assert [row.id for row in view.rows(Filter(search="josé"))] == ["big"]


def test_what_is_not_known_is_said_so(log):
    text = show(log[0], "sma")
    assert "verdict unjudged" in text and "result not recorded" in text


def test_each_command_says_what_it_read(log, memory, tmp_path):
    for command in (["show"], ["show", "--json"], ["report", "--out", tmp_path / "out.html"]):
        assert "3 conversations, 3 calls and 2 verdicts" in cli(*command, log[0]).stderr
    assert "1 conversation, 4 calls and 1 verdict." in cli("show", memory, "first").stderr
    assert "2 conversations, 4 calls and 1 verdict." in cli("show", memory).stderr
    assert not cli("impact", memory).stderr


def test_a_mistyped_memory_and_a_broken_line_are_reported(log, tmp_path):
    (copy := tmp_path / "log.jsonl").write_text(log[0].read_text() + "\n{")
    result = cli("show", copy, "--memory", tmp_path / "typo", "--json")
    missing, broken = json.loads(result.stdout)["problems"]
    assert "no memory at" in missing and "line 4" in broken


def test_a_long_result_folds(log):
    assert "Finally." not in show(log[0], "fair") and "Finally." in show(log[0], "fair", "--unfold")


def test_a_thread_reads_as_a_chat_that_says_what_is_cut_masked_and_held(memory):
    text = show(memory, "chat-7")
    assert "hunter2" not in text
    parts = ["Turn 1 of 2", "Refund only once.", "user Refund my order.", "amount=900", "refused"]
    parts += ["result Refunded 100", "agent Done.", "Turn 2 of 2", "passed, judged by a model"]
    parts += [
        "cut The result",
        "masked 1 secret",
        SHOWN[:30],
        "sub-agent Its own call, inside helper",
    ]
    for part in [*parts, "cut text:", "held reply It is all refunded.", "agent Noted."]:
        assert part in text
        text = text.partition(part)[2]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "other second"),
        ("--namespace acme", "other"),
        ("--only held", "second"),
        ("--only failed", ""),
        ("--tool note", "second"),
        ("--search 'gift card'", "other second"),
        ("""--search '"Gift card"'""", "second"),
        ("--search chat-7", "second"),
        ("--rule r0123abcd", "second"),
        ("--until 2020-01-01", ""),
    ],
)
def test_recorded_turns_are_filtered_and_searched(memory, flags, expected):
    assert list(rows(memory, *shlex.split(flags))) == expected.split()


def test_every_name_of_the_turns_opens_them_and_nothing_changes(memory):
    before, store = files_in(memory.parent), store_for(memory)
    for place in (["--memory", memory], [store.folder], ["--conversations", store.folder]):
        assert list(rows(*place)) == ["other", "second"]
    assert "user A card, as a gift." in show(address_of(store, "acme", "other"))
    assert LIMIT.text in show(
        store.folder, "--rule", "r" + show(memory, "first").split("refused r")[1][:6]
    )
    assert "0 rules to decide on" in show(memory, "--rules") and files_in(memory.parent) == before


def test_turns_in_postgresql_are_read_marked_and_reported_without_its_password(tmp_path):
    memory = served(tmp_path, url := shared_server().new_database())
    assert list(rows(url, "--search", '"gift card"')) == ["second"]
    chat = open_conversations(url, {"memory": str(memory)}).open("chat-7")
    chat.mark(chat.page_of(1), right=False)
    cli("feedback", "first", "--memory", memory, "--conversations", url, "--failed")
    found = json.loads(cli("impact", memory, "--conversations", url, "--json").stdout)
    assert (found["turns"], found["failed"], len(found["marked_wrong"])) == (3, 1, 1)
    cli("report", url, "--out", tmp_path / "out.html")
    assert PASSWORD not in (tmp_path / "out.html").read_text()


def test_a_mistyped_namespace_is_reported(memory):
    assert "These have: acme, default." in cli("impact", memory, "--namespace", "acne").stderr


def test_an_agent_with_tools_has_no_episodes_to_win_or_lose(memory, log):
    places = ([memory], [memory, "first"], [log[0], "--memory", log[1], "--rules"])
    printed = [show(*each) for each in places] + [cli("impact", memory).stdout]
    assert not re.search(r"\b(episodes?|won|lost|runs?)\b", " ".join(printed))


def test_conversations_of_the_first_release_open(tmp_path):
    zipfile.ZipFile(ROOT / "tests/samples/conversations-v1.zip").extractall(tmp_path)
    turn = next(tmp_path.rglob("run.json")).parent
    root = turn.parents[2]
    assert "Turn 1 of" in show(turn)
    assert (ids := rows(root)) and all("user" in show(root, id_) for id_ in ids)


def test_feedback_on_a_turn_and_on_a_thread_is_signed_and_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("mpr.memory.recall.embedding.open_embeddings", lambda _: WordEmbeddings())
    memory, advice = served(tmp_path), {"op": "add", "text": "Thank the customer at the end."}
    cli("feedback", "other", "--memory", memory, "--namespace", "acme", "--passed", "--by", "ana")
    assert "passed (by ana" in show(memory, "other")
    with ScriptedServer(lambda body: lesson(advice)) as server:
        model = ["--model", "openai:scripted", "--base-url", server.url]
        verdict = ["--thread", "--failed", "--comment", "Rude."]
        cli("feedback", "chat-7", "--memory", memory, *verdict, *model)
    assert "Rude." in json.dumps(server.requests[0])
    assert rows(memory) == {"other": "passed", "second": "failed"}
    assert "for the whole thread" in (text := show(memory, "first")) and "It paid too much." in text
    (rule,) = json.loads(show(memory, "--rules", "--json"))["rules"]
    assert rule["text"] == advice["text"] and not rule.get("threads")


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
        ("show mysql://localhost/turns", "postgresql"),
        ("show LOG --only error", "Use one of: all, failed"),
        ("impact MEMORY --since monday", "not a date"),
        ("impact nowhere", "does not exist"),
        ("show", "Name a log, a memory or a run folder"),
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
