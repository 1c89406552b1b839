import shutil
import sqlite3
import stat
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from postgres import PASSWORD, shared_server

from mpr import sql
from mpr.conversations import search, tables
from mpr.conversations.redaction import MASK
from mpr.conversations.store import (
    SAMPLE_PER_THREAD,
    ConversationStore,
    Given,
    address_of,
    locate,
)
from mpr.errors import InputError, StorageError


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "rules-conversations"
    return shared_server().new_database()


@pytest.fixture
def store(location):
    store = ConversationStore(location)
    yield store
    store.close()


def said(text, by="user"):
    return {"type": "said", "by": by, "text": text}


def call(name="refund", result="Done.", status="ok", id="c1", **args):
    return {
        "type": "call",
        "id": id,
        "name": name,
        "args": args,
        "status": status,
        "result": result,
    }


def thread(store, *turns, name="t", namespace="default", linked=True, **fields):
    """Saves each list of events as the turn t1, t2 and so on."""
    events = []
    for number, own in enumerate(turns, 1):
        turn = {"id": f"{name}{number}", "events": events + own, "judged_from": len(events)}
        if linked:
            turn |= {"task": name, "thread": f"host-{name}"}
        previous = f"{name}{number - 1}" if linked and events else None
        store.save(namespace, turn | fields, previous)
        events = turn["events"]
    return events


def stored(store):
    return str([store.rows(sa.select(table)) for table in tables.metadata.sorted_tables])


def on_disk(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def age(store, run_id, days):
    then = (datetime.now(UTC) - timedelta(days=days)).isoformat()
    with sql.writing(store.engine) as db:
        db.execute(tables.turns.update().filter_by(id=run_id).values(time=then))


@pytest.mark.parametrize("linked", [True, False])
def test_a_turn_stores_only_what_is_new_and_reads_back_whole(store, location, linked):
    tools = {"refund": {"description": "Pays back.", "parameters": {}}}
    turns = [said("First \0 \U0001f600"), call(order=7)], [said("Second"), call()], [said("Third")]
    events = thread(store, *turns, linked=linked, tools=tools)

    read = ConversationStore(location).get("default", "t3")
    assert (read["events"], read["judged_from"], read["tools"]) == (events, 4, tools)
    assert not read["partial"]
    assert read["task"] == store.get("default", "t1")["task"]
    assert stored(store).count('"Second"') == stored(store).count("Pays back") == 1
    assert "host-t" not in stored(store)


def test_a_caller_that_knows_the_turn_before_may_give_only_the_new_events(store):
    thread(store, [said("Hi"), call(password="open sesame")])
    new = [said('It is "open sesame".')]
    store.save("default", {"id": "t2", "events": new}, "t1", whole=False)
    read = store.get("default", "t2")
    assert (len(read["events"]), read["judged_from"], read["partial"]) == (3, 2, False)
    assert "sesame" not in stored(store)
    store.save("default", {"id": "t3", "events": new}, "t2", whole=False, gap=True)
    store.save("default", {"id": "t4", "events": new}, "expired", whole=False)
    assert store.get("default", "t3")["partial"] and store.get("default", "t4")["partial"]


def test_a_thread_goes_on_when_its_system_prompt_changes(store):
    said = []
    for number, prompt in enumerate(["It is Monday.", "It is Monday.", "It is Tuesday."]):
        said += [{"type": "said", "by": by, "text": str(number)} for by in ("user", "agent")]
        events = [{"type": "said", "by": "system", "text": prompt}, *said]
        store.save("n", {"id": f"t{number}", "events": events, "judged_from": len(events) - 2})
    found = store.get("n", "t2")
    texts = [event["text"] for event in found["events"]]
    assert texts == ["It is Monday.", "0", "0", "1", "1", "It is Tuesday.", "2", "2"]
    assert (found["task"], found["judged_from"], found["partial"]) == ("t0", 6, False)


def test_customers_who_begin_alike_are_not_taken_for_one_thread(store):
    greeting = [said("Hi"), said("Hello", "agent")]
    for name in "ab":
        thread(store, greeting, name=name, linked=False)
    tasks = []
    for name in "xyz":
        events = [*greeting, said(name), said("Done", "agent")]
        tasks.append(store.task_of("default", events[:3]))
        store.save("default", {"id": name, "events": events, "judged_from": 2})
        assert store.get("default", name)["events"] == events
    assert tasks == ["b1", "a1", None]
    assert [store.get("default", name)["task"] for name in "xyz"] == ["b1", "a1", "z"]


def test_a_thread_whose_messages_were_rewritten_is_stored_as_the_guard_saw_it(store):
    thread(store, [said("Long story"), call()])
    events = [said("A summary"), said("Next")]
    store.save("default", {"id": "t2", "task": "t", "events": events, "judged_from": 1}, "t1")
    assert store.get("default", "t2")["events"] == events


def test_saving_an_id_again_replaces_it_but_keeps_a_persons_verdict(store):
    thread(store, [said("Hi")], stop="cancelled")
    store.judge("default", "t1", {"passed": False, "judged_by": "person"})
    thread(store, [said("Hi"), call()], passed=True)
    (read,) = store.conversations("default")
    assert (len(read["events"]), read["passed"], "stop" in read) == (2, False, False)
    assert store.new_id("default", "t1") != "t1"
    assert store.new_id("other", "t1") == "t1"


def test_a_verdict_on_a_whole_thread_replaces_those_on_its_turns(store):
    thread(store, [said("a"), call()], [said("b")], passed=True)
    store.judge("default", "t2", {"passed": False, "whole": True, "judged_by": "person"})
    (read,) = store.conversations("default")
    assert (read["id"], read["judged_from"], read["passed"]) == ("t2", 0, False)
    assert [each["id"] for each in store.sample("default", ["refund"])] == ["t2"]
    with pytest.raises(InputError, match="opposite"):
        store.judge("default", "t2", {"passed": True})


def test_a_sample_is_bounded_and_finds_a_rare_tool(store, monkeypatch):
    monkeypatch.setattr("mpr.conversations.store.SAMPLE_TURNS", 3)
    thread(store, [call("wire")], name="rare", passed=True)
    for number in range(8):
        thread(store, [call()], name=f"p{number}-", passed=True)
        thread(store, [call()], name=f"u{number}-")
    ids = {each["id"] for each in store.sample("default", ["wire"])}
    assert ids == {"rare1", *(f"{kind}{number}-1" for kind in "pu" for number in (5, 6, 7))}


def test_one_long_thread_does_not_fill_a_sample(tmp_path):
    store = ConversationStore(tmp_path)
    thread(store, *([said(str(number))] for number in range(SAMPLE_PER_THREAD + 5)))
    assert len(store.sample("default")) == SAMPLE_PER_THREAD


def test_listing_and_search(store):
    held = call(status="refused") | {"rejection": {"rule": "r1", "reason": "No.", "facts": {}}}
    system = said("House policy", "system")
    thread(store, [system, said("My  BLUE\nkettle"), held], [said("100% broken")], name="a")
    thread(
        store, [said("kettle blue"), call("find", '{"n": "\\u00c9mile"}')], name="b", passed=True
    )
    thread(store, [said("Elsewhere")], name="c", namespace="other", passed=False, comment="Rude")

    def listed(namespace="default", **filters):
        return [row.id for row in search.threads(store, namespace, **filters)]

    assert listed(None) == ["c1", "b1", "a2"]
    assert listed(limit=1, offset=1) == ["a2"]
    assert listed(search=["blue kettle", "100%"]) == ["a2"]
    assert listed(search=["blue", "kettle"]) == ["b1", "a2"]
    assert listed(search=["house policy"]) == listed(search=["1%n"]) == []
    assert listed(search=["émile"]) == listed(tool="find") == listed(verdict="passed") == ["b1"]
    assert listed(rule="r1") == listed(held=True) == listed(verdict="unjudged") == ["a2"]
    assert listed(None, search=["rude"]) == listed(None, verdict="failed") == ["c1"]
    assert listed(rule="r2", also=["b1", "'"]) == ["b1"]
    assert listed(until="2001-01-01") == []
    assert len(listed(since="2001-01-01")) == 2
    assert search.totals(store, None) == (3, 4, 2, 1, 1, 1, 2)
    assert search.tool_names(store, "default") == ["find", "refund"]
    for name in ("a1", "host-a", "a"):
        (row,) = search.find(store, None, name)
        assert (row.id, row.turns, row.held, row.tools) == ("a2", 2, 1, ["refund"])
    assert [turn[:2] for turn in search.turns_of(store, "default", "a2")] == [("a1", 0), ("a2", 3)]
    assert [len(each["events"]) for each in search.stream(store, "default")] == [3, 1, 2]


def test_a_retry_is_a_line_of_its_own(store):
    events = thread(store, [said("a")], [said("b"), call()])
    retry = {"id": "again", "task": "t", "events": events[:2], "judged_from": 1}
    store.save("default", retry, "t1")
    assert [row.id for row in search.threads(store, "default")] == ["again", "t2"]
    assert store.get("default", "again")["events"] == events[:2]


def test_calls_are_exclusive_between_stores(store, location):
    """Each thread has a store of its own, and may add a call only if there is none."""

    def request(number):
        with ConversationStore(location).calls("default", "t", since=0) as calls:
            if not calls.others:
                time.sleep(0.05)
                calls.put(f"run{number}", call())

    workers = [threading.Thread(target=request, args=(number,)) for number in range(5)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    with store.calls("default", "t", since=0) as calls:
        assert len(calls.others) == 1


def test_calls_are_replaced_masked_and_end_with_their_turn(store):
    with store.calls("default", "t", since=0) as calls:
        calls.put("t1", call(status="unanswered", result=None))
        calls.put("t1", call(password="hunter2", order=7))
    began = time.time()
    thread(store, [call()])
    with store.calls("default", "t", since=began) as calls:
        ((run_id, seen),) = calls.others
    assert (run_id, seen["status"], seen["cut_args"]) == ("t1", "ok", ["password"])
    assert "hunter2" not in stored(store)
    with store.calls("default", "t", since=time.time()) as calls:
        assert calls.others == []


def test_a_secret_is_masked_in_the_turns_before_and_after_the_one_that_shows_it(store):
    turns = [said("Use Tr0ub4dor")], [call(password="Tr0ub4dor")], [said("Tr0ub4dor!", "agent")]
    thread(store, *turns)
    assert "tr0ub4dor" not in stored(store).lower()
    masks = MASK.findall(str(store.get("default", "t3")["events"]))
    assert (len(masks), len(set(masks))) == (3, 1)
    if store.folder:
        assert b"tr0ub4dor" not in on_disk(store.folder).lower()


def test_expiry_and_purge_leave_no_words(store, tmp_path):
    for number in range(60):
        for namespace in ("gone", "kept"):
            words = f"{namespace}-words " * (1 + number * 7 % 40)
            thread(store, [said(words)], name=f"{namespace}{number}-", namespace=namespace)
            store.judge(namespace, f"{namespace}{number}-1", {"passed": False, "comment": words})
    events = thread(store, [said("old-words")], [said("Later")], namespace="kept")
    store.log_verdicts("gone").add({"id": "x", "events": []}, Given(False, "gone-words", "me", ""))
    with store.calls("gone", "t", since=0) as calls:
        calls.put("run", call(note="gone-words"))
    (run := tmp_path / "run").mkdir()
    (run / "prompt.txt").write_text("gone-words")
    store.attach("gone", run)
    age(store, "t1", 31)
    age(store, "t2", 30)

    store.expire(30)
    assert store.purge("gone") == []
    if store.folder:  # It was rewritten: in large ones, SQLite leaves copies of rows that it moved.
        assert store.rows(sa.text("PRAGMA freelist_count")) == [(0,)]

    assert store.get("kept", "t2")["partial"]
    assert not store.holds("gone")
    assert store.namespaces() == ["kept"]
    age(store, "t2", 31)
    store.expire(30)
    later = {"id": "t3", "task": "t", "events": [*events, said("Again")], "judged_from": 2}
    store.save("kept", later, "t2")
    assert store.get("kept", "t3")["partial"]
    left = stored(store).encode() + on_disk(tmp_path)
    assert (b"kept-words" in left, b"gone-words" in left, b"old-words" in left) == (
        True,
        False,
        False,
    )


def test_the_latest_verdict_on_a_log_counts(store, location):
    logged = {"id": "x", "events": [said("Hi")]}
    for passed in (True, False):
        store.log_verdicts("default").add(logged, Given(passed, "", "me", "today"))
    verdicts = ConversationStore(location).log_verdicts("default")
    assert verdicts.on("x", "Hi").passed is False
    assert verdicts.on("x", "Another log's request") is None


def test_a_turns_address_leads_back_to_it_and_has_no_password(store, location):
    thread(store, [said("Hi")], namespace="acme")
    address = address_of(store, "acme", "t1")
    found = locate(address, conversations=location)
    assert found[1:] == ("acme", "t1")
    assert found.store.has("acme", "t1")
    assert locate(location)[1:] == (None, None)
    with pytest.raises(InputError, match="has no turn") as missing:
        store.get("acme", "t2")
    assert PASSWORD not in f"{address}{missing.value}"


def test_reading_creates_nothing_and_writing_is_private(tmp_path):
    store = ConversationStore(tmp_path / "rules-conversations")
    assert search.threads(store, None) == list(search.stream(store, None)) == []
    store.expire(1)
    assert locate(tmp_path / "rules") is None
    assert not list(tmp_path.iterdir())
    thread(store, [said("Hi")])
    assert locate(tmp_path / "rules").store.name == store.name
    assert {stat.S_IMODE(each.stat().st_mode) & 0o77 for each in tmp_path.rglob("*")} == {0}


def test_recording_goes_on_after_the_folder_is_deleted(tmp_path):
    store = ConversationStore(tmp_path / "turns")
    thread(store, [said("Hi")])
    shutil.rmtree(store.folder)
    thread(store, [said("Hi")], name="u")
    assert [each["id"] for each in ConversationStore(store.folder).conversations()] == ["u1"]


@pytest.mark.parametrize("url", ["s3://bucket/turns", "mysql://me:secret@host/db", "https://host"])
def test_other_urls_are_refused(url):
    with pytest.raises(InputError, match="postgresql://") as refused:
        ConversationStore(url)
    assert "secret" not in str(refused.value)


def test_a_wrong_password_is_an_error_that_does_not_show_it():
    store = ConversationStore(shared_server().url().replace(PASSWORD, "not-this-one"))
    with pytest.raises(StorageError) as failed:
        store.namespaces()
    assert "not-this-one" not in str(failed.value)


def test_a_later_format_is_refused(tmp_path):
    thread(ConversationStore(tmp_path), [said("Hi")])
    with sqlite3.connect(tmp_path / tables.FILE) as db:
        db.execute("UPDATE mpr_turn_settings SET value = '3' WHERE name = 'format'")
    with pytest.raises(InputError, match="later release"):
        ConversationStore(tmp_path).namespaces()
