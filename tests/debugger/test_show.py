import json
import shutil
import subprocess
import sys

import pytest
from debugged import LEARNED, SHOWN, HostileVault, cli, recorded, trained

from mpr.debugger.runs import RunView
from mpr.errors import InputError


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("show") / "run")


def show(*arguments):
    return " ".join(cli("show", *arguments).stdout.split())


def test_a_run_lists_its_attempts_and_filters_them(run):
    assert "3 of 3 tasks, 0 at the first attempt" in show(run)
    rows = json.loads(show(run, "--only", "lost", "--search", "OPAL fetch", "--json"))["rows"]
    assert [(row["task"], row["attempt"]) for row in rows] == [("opal-0", 1)]


def test_an_episode_leads_from_failure_to_rule(run):
    text = show(run, "001-1")
    for part in (
        "unreadable: the reply held no action",
        "blamed step 2: leave",
        "It left with nothing in hand.",
        f"add {LEARNED['text']} forbid leave when state.held == ''",
        "Gate admitted",
    ):
        assert part in text


def test_a_step_explains_its_rejection_and_its_recall(run):
    text = show(run, "jade-0", "--step", 2)
    assert "proposed leave (rejected)" in text and "executed enter room 1" in text
    assert "layer rule: a learned rule" in text and 'because state.held = ""' in text
    first = show(run, "jade-0", "--step", 1, "--unfold")
    assert "injected 0." in first and "near miss 0." in first
    assert 'matched: leave because state.held = ""' in first


def test_prompts_are_whole_though_stored_as_changes(run):
    prompts = json.loads(show(run, "001-1", "--step", 2, "--prompts", "--json"))["prompts"]
    (prompt,) = prompts
    assert [each["role"] for each in prompt["messages"]] == [
        "system",
        *["user", "assistant"] * 2,
        "user",
    ]
    assert prompt["reply"] == "Thought: Out.\nAction: leave"


def test_a_rule_has_its_history_and_its_uses(run):
    rules = json.loads(show(run, "--rules", "--json"))["rules"]
    (id_,) = [rule["id"] for rule in rules if rule["text"] == LEARNED["text"]]
    rule = json.loads(show(run, "--rule", id_[:5], "--json"))
    assert rule["revisions"][0]["status"] == "advisory" and rule["status"] == "enforced"
    assert rule["confidence_over_time"][0] == 0.5
    assert len(rule["confidence_over_time"]) == 1 + rule["wins"] + rule["losses"] > 3
    assert {use["episode"][-5:] for use in rule["uses"] if use["how"] == "fired"} == {
        "001-2",
        "002-2",
        "003-2",
    }
    assert "written by a model, from" in show(run, "--rule", id_)


def test_markup_and_escapes_are_printed_as_text(tmp_path):
    run = trained(tmp_path / "run", HostileVault(1))
    for arguments in ([], ["001-1", "--prompts"]):
        printed = cli("show", run, *arguments).stdout
        assert SHOWN in printed and "\x1b" not in printed and "\x07" not in printed


def test_a_recorded_run_needs_no_tasks_and_no_steps(tmp_path):
    run = recorded(tmp_path / "run")
    assert "0 of 1 task" in show(run)
    assert "The action had no effect." in show(run, "one")
    assert "saw Find x." in show(run, "two")


def test_a_half_written_last_line_is_left_for_later(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    with (copy / "events.jsonl").open("ab") as file:
        file.write(b'{"type":"episode","id":"cut')
    assert len(RunView(copy).played()) == 6


def test_other_folders_and_newer_formats_get_a_clear_message(run, tmp_path):
    with pytest.raises(InputError, match="is not a run folder"):
        show(tmp_path)
    header = json.loads((run / "run.json").read_text()) | {"format": 99}
    (tmp_path / "run.json").write_text(json.dumps(header))
    for command in ("show", "debug", "report"):
        with pytest.raises(InputError, match="Upgrade"):
            cli(command, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nope"], "has no episode"),
        (["001"], "2 episodes match"),
        (["001-1", "--step", 9], "from 1 to 3"),
        (["--step", 1], "about one episode"),
        (["--only", "nice"], "Unknown filter"),
        (["--rule", "r"], "No single rule"),
    ],
)
def test_bad_input_names_the_fix(run, arguments, message):
    with pytest.raises(InputError, match=message):
        show(run, *arguments)


def test_reading_imports_neither_langgraph_nor_chroma():
    code = (
        "import sys, mpr.cli, mpr.debugger.app, mpr.debugger.report\n"
        "print([m for m in ('langgraph', 'langchain_core', 'chromadb') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("changes", [{"blamed": None}, {"ungrounded": "It cites step 9."}])
def test_a_reflection_that_blames_no_step_singles_out_none(run, changes):
    episode = RunView(run).episode("001-1")
    assert episode.blamed == 2
    episode.episode["lesson"].update(changes)
    assert episode.blamed is None
    assert not any(
        each.text.startswith("step 2:") for _, lines in episode.page(3) for each in lines
    )
