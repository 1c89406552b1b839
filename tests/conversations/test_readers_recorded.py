"""Our own folders as logs. The models are scripted."""

import zipfile
from pathlib import Path

import pytest
from middleware_shop import LIMIT, Shop, refund
from postgres import shared_server
from scripted import ScriptedModel

import mpr
from mpr.conversations.model import calls_in
from mpr.conversations.readers import read_logs
from mpr.errors import InputError

SAMPLES = Path(__file__).parent.parent / "samples"


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_recorded_turns_and_one_turn_are_logs(tmp_path, database):
    place = tmp_path / "conversations" if database == "sqlite" else shared_server().new_database()
    shop = Shop(tmp_path, LIMIT, conversations=place)
    kept = shop.run(refund(900), refund(9))["mpr_run_id"]
    shop.run(refund(1))
    shop.rules.feedback(kept, passed=True)
    assert len(list(read_logs(place))) == 2
    logs = read_logs(shop.rules.conversation(kept), redact=str.upper, conversations=place)
    (found,) = logs
    assert (found["id"], found["passed"]) == (kept, True)
    assert [call["status"] for call in calls_in(found["events"])] == ["refused", "ok"]
    (entry,) = logs.index()
    assert entry.request == "REFUND MY ORDER." and logs.read(entry.place) == found


def test_turns_that_the_first_release_recorded(tmp_path):
    zipfile.ZipFile(SAMPLES / "conversations-v1.zip").extractall(tmp_path)
    logs = read_logs(tmp_path)
    assert len(list(logs)) == 3 and not logs.problems


def test_a_run_of_tool_calls_is_a_log_and_a_run_of_games_is_not(tmp_path):
    def pay(amount: int) -> str:
        """Pay."""
        return "Paid."

    replies = iter(['Action: pay {"amount": "5"}', "Action: finish"])
    environment = mpr.ToolEnvironment([pay], ["Pay five."], lambda *_: True)
    model = ScriptedModel(reply=lambda _: next(replies))
    mpr.evaluate(environment, model, None, out=tmp_path / "run")
    logs = read_logs(tmp_path / "run")
    (found,) = logs
    assert found["passed"] and calls_in(found["events"])[0]["args"] == {"amount": 5}
    assert logs.read(logs.index()[0].place) == found
    with pytest.raises(InputError, match="holds no conversation"):
        list(read_logs(SAMPLES / "run-v1"))
