import json

import pytest
from debugged import BAD_RULE, blocked, cli, files_in, memory_with, searcher
from fake_embeddings import WordEmbeddings
from piloted import drive
from scripted import ScriptedModel, ScriptedServer
from vault import Vault

import mpr
from mpr import Rule
from mpr.debugger.runs import RunView
from mpr.errors import InputError
from mpr.runs.fork import Replayer
from mpr.runs.why import RuleAblation

GOOD = [
    Rule(text="Do not jump.", effect="forbid", action="jump"),
    Rule(text="Do not wait.", effect="forbid", action="wait"),
    Rule(text="Leave with the gem.", effect="forbid", action="leave", when="state.held == ''"),
    Rule(text="Grab no other.", effect="forbid", action="grab", when="size(action.named) == 0"),
]


@pytest.fixture
def lost(tmp_path):
    memory = memory_with(*GOOD, BAD_RULE)
    mpr.evaluate(Vault(1), "lexical", memory, tasks=1, max_steps=20, out=tmp_path / "run")
    return tmp_path / "run", next(rule.id for rule in memory.rules() if rule.text == BAD_RULE.text)


def why(run, *flags):
    return cli("why", run, "001-1", "--env", "vault:Vault", *flags)


def page(run, *flags):
    return " ".join(cli("show", run, "001-1", *flags).stdout.split()).partition("== Outcome")[2]


def test_the_rule_and_the_step_are_named_and_a_plain_fork_agrees(lost):
    run, bad = lost
    before = files_in(run)
    finding = json.loads(why(run, "--json").stdout)
    (cause,) = finding["causes"]
    assert (cause["rule"], cause["blocked"]) == (bad, True) and cause["instead"].startswith("grab")
    assert cause["replays_won"] > finding["replays_won"] == 0
    assert len(finding["cleared"]) == 4 and not finding["untried"]
    flags = ["--step", cause["step"], "--without", bad, "--env", "vault:Vault", "--json"]
    fork = json.loads(cli("fork", run, "001-1", *flags).stdout)
    assert (fork["won"], fork["first_difference"]) == (1, cause["step"])
    assert page(run).startswith(f" Why lost to {bad} {BAD_RULE.text}")
    assert RunView(finding["fork"]).summary.won == 1 and files_in(run) == before


def test_the_app_asks_first_and_then_opens_on_the_finding(lost):
    run, bad = lost
    header = json.loads((run / "run.json").read_text())
    header["source"]["environment"] = {"env": "vault:Vault"}
    (run / "run.json").write_text(json.dumps(header))

    async def script(user):
        assert "Not tested yet" in await user.press("w")
        assert "run the environment vault:Vault" in await user.press("x")
        assert not run.with_name("run-why").exists()
        assert f"lost to {bad}" in await user.press("enter")
        assert f"fired {bad}" in await user.press("B")
        assert "Do not jump." in await user.press("u")
        assert "won · fork" in await user.press("c")

    drive(run, script, episode="001-1")


def test_a_blocked_action_is_not_called_ignored(lost):
    run, bad = lost
    episode = json.loads(cli("show", run, "001-1", "--json").stdout)
    assert "ignored" in {signal["kind"] for signal in episode["signals"]}
    assert [each["rule"] for each in episode["blocked"]] == [bad]
    assert "blocked `grab" in page(run) and f"by rule {bad}" in page(run)
    assert "ignored" not in page(run, "--unfold")


def test_routine_firings_fold_away(lost):
    step = cli("show", lost[0], "001-1", "--step", 1).stdout
    assert "3 routine rules fired" in step and "Do not jump." not in step
    assert "Do not jump." in cli("show", lost[0], "001-1", "--step", 1, "--unfold").stdout


def test_under_a_cap_the_likeliest_rule_goes_first_and_the_rest_are_listed(lost):
    run, bad = lost
    finding = json.loads(why(run, "--max-forks", 1, "--json").stdout)
    assert [each["without"] for each in finding["forks"]] == [[bad]]
    assert "not tried 4 rules that acted. Raise --max-forks." in page(run)


def test_two_rules_that_each_suffice_are_no_single_cause(tmp_path):
    twin = Rule(text="Grab nothing.", effect="forbid", action="grab")
    model, out = ScriptedModel(reply=searcher), tmp_path / "run"
    mpr.evaluate(Vault(1), model, memory_with(BAD_RULE, twin), tasks=1, out=out)
    view = RunView(out)
    episode = view.episode("001-1").episode
    replayer = Replayer(episode, Vault(1), model, WordEmbeddings())
    finding = RuleAblation(view.run, episode["id"]).conduct(replayer)
    assert (finding["causes"], finding["won_without_all"]) == ([], True)
    assert "It is won without all of them." in page(out)


def test_a_model_is_called_only_once_the_user_agrees(tmp_path):
    blocked(tmp_path / "run")
    with ScriptedServer(reply=lambda messages: "Action: leave") as server:
        flags = ["--model", "openai:scripted", "--base-url", server.url, "--max-forks", 1]
        with pytest.raises(
            InputError, match=r"have openai:scripted play forks .* at most 1 .*--yes"
        ):
            why(tmp_path / "run", *flags)
        assert not server.requests and not (tmp_path / "run-why").exists()
        assert "still lost" in why(tmp_path / "run", *flags, "--yes").stdout
        assert server.requests


def test_a_win_needs_no_explaining_and_a_damaged_finding_is_reported(lost, tmp_path):
    mpr.evaluate(Vault(1), ScriptedModel(reply=searcher), None, tasks=1, out=tmp_path / "won")
    with pytest.raises(InputError, match="no loss to explain"):
        why(tmp_path / "won")
    why(lost[0], "--max-forks", 1)
    next((tmp_path / "run-why").glob("*/finding.json")).write_text("{")
    assert "is damaged" in page(lost[0])
