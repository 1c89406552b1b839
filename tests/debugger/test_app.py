import shutil

import pytest
from debugged import LEARNED, HostileVault, cli, recorded, trained
from piloted import drive

from mpr.errors import InputError


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("app") / "run")


def test_the_run_is_filtered_searched_and_summed_up(run):
    async def script(user):
        assert "Fetch the jade, then go. ✗ ✓ lost" in await user.press()
        assert "attempt 2 · won" in await user.press("right")
        assert "lost: 3 episodes" in await user.press("f")
        found = await user.press("slash", *"opal", "enter")
        assert "lost, search opal: 1 episode" in found and "jade" not in found
        assert "3 episodes" in await user.press("escape")
        assert "Solved by task type" in await user.press("o")
        keys = await user.press("escape", "question_mark")
        assert "Everywhere" in keys and "filter by tool" not in keys

    drive(run, script, size=(80, 24))


def test_an_episode_is_walked_from_failure_to_rule_and_back(run):
    async def script(user):
        first = await user.press("enter")
        assert "Step 1 of 2" in first and "near miss" in first and "unreadable reply" in first
        assert "raw reply Hmm." in await user.press("p")
        why = await user.press("escape", "w")
        assert "blamed step 2: leave" in why and "admitted" in why
        assert "Step 2 of 2" in await user.press("B")
        assert "Step 1 of 2" in await user.press("h")
        guard = await user.press("L", "n")
        assert "attempt 2" in guard and "Step 2 of" in guard and 'state.held = ""' in guard
        rule = await user.press("r")
        assert f"says {LEARNED['text']}" in rule and "over time" in rule and "fired at" in rule
        assert "001-2 (won), steps 1, 2" in await user.press("enter")
        assert "Step 1 of" in await user.press("enter")
        both = await user.press("c")
        assert "first differ at step 2" in both
        assert "executed leave" in both and "(rejected)" in both

    drive(run, script)


def test_a_fork_from_the_app_opens_beside_its_original(tmp_path):
    flags = ["--model", "lexical", "--env", "vault:Vault", "--tasks", 1, "--seed", 1]
    cli("eval", *flags, "--no-memory", "--out", tmp_path / "run")

    async def script(user):
        assert "Fork at step 1" in await user.press("f")
        assert "run the environment vault:Vault" in await user.press("x", "enter")
        assert "not on offer" in await user.press("enter")
        both = await user.press("backspace", *"wait", "enter")
        assert "first differ at step 1" in both and "chosen by you" in both

    async def reopened(user):
        assert "first differ at step 1" in await user.press()

    drive(tmp_path / "run", script, episode="001-1")
    drive(tmp_path / "run-fork-1", reopened)


def test_a_running_run_grows_and_a_damaged_episode_is_reported(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    events = (run / "events.jsonl").read_bytes()
    (copy / "events.jsonl").write_bytes(events[: events.index(b'{"type":"episode"') + 30])

    async def script(user):
        assert "No episode to list" in await user.press("down", "right", "enter")
        (copy / "events.jsonl").write_bytes(events)
        await user.wait_for("all: 6 episodes")
        shutil.rmtree(copy / "episodes")
        assert "all: 6 episodes" in await user.press("enter")
        assert "Cannot read" in next(iter(user.app._notifications)).message

    drive(copy, script)


def test_markup_and_escapes_are_shown_as_text(tmp_path):
    async def script(user):
        assert "<img src=x" in await user.press()
        for keys in (["enter"], ["p"], ["escape", "c"]):
            shown = await user.press(*keys)
            assert "</script>" in shown or "&lt;/script>" in shown
            assert "[bold red]x[/]" in shown
            assert "\x1b" not in shown and "\x07" not in shown

    drive(trained(tmp_path / "run", HostileVault(1)), script)


def test_a_recorded_run_opens_in_every_view(tmp_path):
    async def script(user):
        assert "The action had no effect." in await user.press("enter", "p", "B", "n")
        assert "This run had no rules." in await user.press("r")
        assert "saw Find x." in await user.press("escape", "L")
        assert "first differ at step 1" in await user.press("c")
        # The message begins with a path, so on the screen it may wrap anywhere.
        assert "rebuild" in await user.press("escape", "f", "enter")
        assert "does not say how to rebuild" in str(user.app.screen.query_one("#status").render())

    drive(recorded(tmp_path / "run"), script)


def test_without_a_terminal_the_command_points_to_show(run):
    with pytest.raises(InputError, match="mpr show"):
        cli("debug", run)
