"""What earlier releases recorded. Scripted models made the samples, and `as-read.json` is what
the release that made its sample read from it."""

import json
import os
import signal
import zipfile

import pytest
from places import SAMPLES

from mpr.conversations import legacy, search
from mpr.conversations.model import calls_in
from mpr.conversations.redaction import MASK
from mpr.conversations.store import ConversationStore, locate
from mpr.conversations.tables import feedback_key
from mpr.rule import key_of

CARD = "4111111111111111"


def run_id(number):
    return f"00000000-0000-0000-0000-{number:012}"


def unpacked(folder, sample="conversations-v1-indexed.zip"):
    zipfile.ZipFile(SAMPLES / sample).extractall(folder)
    return folder / "conversations"


def assert_whole(folder):
    store = ConversationStore(folder / "conversations")
    expected = json.loads((folder / "as-read.json").read_text())
    found = json.loads(MASK.sub(CARD, json.dumps(list(store.conversations()))))
    assert len(found) == len(expected) == 4
    for new, old in zip(found, expected, strict=True):
        for event in new["events"]:
            for added in ("cut", "cut_args", "shadow"):
                event.pop(added, None)
        assert {name: new.get(name, "") for name in old} == old
    assert store.log_verdicts("logs only").on("c1", "Hello")[:3] == (False, "Rude.", "operator")
    assert not legacy.old_folders(store.folder)
    assert not (store.folder / legacy.DONE).exists()
    return store


def test_turns_verdicts_threads_and_lessons_are_taken_in(tmp_path):
    unpacked(tmp_path)
    store = assert_whole(tmp_path)
    assert store.latest_of("default", "sam") == run_id(4)
    assert search.totals(store, "default")[:2] == (3, 6)
    assert [store.verdict("default", run_id(n))["judged_by"] for n in (1, 5)] == [
        "person",
        "evaluator",
    ]
    learned = store.learned("default", run_id(1))[feedback_key(False, "Too much.", whole=False)]
    assert learned["decisions"][0]["verdict"] == "admitted"
    assert "It paid too much." in learned["lesson"]["reflection"]
    note, paid = calls_in(store.get("default", run_id(4))["events"])
    assert (note["cut"], note["cut_args"]) == (True, ["text"])
    assert paid["shadow"] == [learned["decisions"][0]["rule"]]
    assert not any(CARD.encode() in file.read_bytes() for file in store.folder.iterdir())


def test_the_first_releases_turns_are_taken_in(tmp_path):
    store = ConversationStore(unpacked(tmp_path, "conversations-v1.zip"))
    verdicts = {each["id"]: each.get("passed") for each in store.conversations()}
    assert verdicts == {run_id(1): True, run_id(2): None, run_id(3): False}
    assert feedback_key(False, "Too much.", whole=False) in store.learned("default", run_id(3))


def test_a_turns_old_folder_still_names_it(tmp_path):
    (old,) = unpacked(tmp_path).glob(f"*/*/{run_id(3)}")
    for _ in range(2):
        assert locate(old)[1:] == ("default", run_id(3))


@pytest.mark.parametrize(
    ("owner", "step", "after"),
    [
        (legacy.tables, "put_turn", 3),
        (legacy.tables, "put_verdict", 2),
        (legacy.shutil, "rmtree", 2),
    ],
)
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_migration_that_is_killed_loses_nothing(tmp_path, owner, step, after):
    folder = unpacked(tmp_path)
    if not (child := os.fork()):
        real, count = getattr(owner, step), iter(range(1, 100))

        def deadly(*arguments, **options):
            if next(count) == after:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **options)

        try:
            setattr(owner, step, deadly)
            ConversationStore(folder).namespaces()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert_whole(tmp_path)


def test_what_cannot_be_read_is_reported_and_kept_until_a_purge(tmp_path, caplog):
    folder = unpacked(tmp_path)
    next(folder.rglob(f"{run_id(5)}/conversation.json")).write_text("{")
    with next(folder.rglob("feedback.jsonl")).open("a") as file:
        file.write('{"id": "c2"}\n')
    store = ConversationStore(folder)
    assert store.get("default", run_id(6))["partial"]
    assert store.log_verdicts("logs only").on("c1", "Hello")
    assert run_id(5) in caplog.text and "feedback.jsonl" in caplog.text
    kept = folder / "damaged" / key_of("default")
    assert list(kept.glob(f"*/{run_id(5)}/run.json"))
    store.purge("default")
    assert not kept.exists()


def test_the_format_2_sample_opens(tmp_path):
    store = ConversationStore(unpacked(tmp_path, "conversations-v2.zip"))
    assert [each.get("passed") for each in store.conversations()] == [False, False, True, None]
    assert len(store.get("default", run_id(4))["events"]) == 9
    assert store.log_verdicts("logs only").on("c1", "Hello").comment == "Rude."
