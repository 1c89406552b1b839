import json
import shutil

import pytest
from debugged import (
    BAD_RULE,
    blocked,
    cli,
    files_in,
    hasty,
    memory_with,
    recorded,
    searcher,
    trained,
)
from fake_embeddings import WordEmbeddings
from scripted import ScriptedModel, ScriptedServer
from vault import Vault

from mpr import Rule
from mpr.config import Config
from mpr.debugger.runs import RunView
from mpr.debugger.steps import converse
from mpr.errors import InputError
from mpr.graphs.agent import agent_graph
from mpr.nodes.context import Context
from mpr.records import calls_of, prompts_of
from mpr.runs.folder import Run
from mpr.runs.fork import Fork, fork_spec_of
from mpr.runs.live import UserChoice, play_live
from mpr.runs.runner import Recording, Runner, agent_header
from mpr.settings import Settings


@pytest.fixture
def lost(tmp_path):
    """A run that a bad rule loses, that rule, an episode, and the step at which it was blocked."""
    rule, view = blocked(tmp_path / "run"), RunView(tmp_path / "run")
    episode = view.episode("opal-0")
    return view.run, rule, episode.id, min(episode.troubles)


@pytest.fixture(scope="module")
def practice(tmp_path_factory):
    out = tmp_path_factory.mktemp("practice") / "run"
    flags = ["--model", "lexical", "--env", "practice", "--tasks", 1, "--max-steps", 6]
    cli("eval", *flags, "--no-memory", "--out", out)
    return out


def play(fork, reply=searcher, environment=None, **options):
    actor = reply if isinstance(reply, str) else ScriptedModel(reply=reply)
    run = Run(fork.play(environment or Vault(1), actor, embeddings=WordEmbeddings(), **options))
    return next(run.episodes())


def actions(episode):
    return [step["action"] for step in episode["steps"]]


def test_a_fork_with_nothing_changed_repeats_the_original(tmp_path):
    run = Run(trained(tmp_path / "run"))

    def course(episode):
        steps = [{**step, "tries": len(step["tries"])} for step in episode["steps"]]
        asked = [call for call in calls_of(episode) if call["role"] == "actor"]
        return steps, prompts_of(asked), episode["outcome"]

    for original in run.episodes():
        for step in (1, len(original["steps"])):
            forked = play(Fork(run, original["id"], step), hasty)
            assert course(forked) == course(original)
            assert forked["lesson"] is None


def test_without_the_rule_that_blocked_a_step_the_fork_wins(lost):
    run, rule, episode, step = lost
    before, original = files_in(run.path), run.episode(episode)
    assert original["outcome"] == "lost"
    assert original["steps"][step - 1]["tries"][0]["rejection"]["rule"] == rule

    forked = play(Fork(run, episode, step, without=[rule[:4]]))
    assert forked["outcome"] == "won"
    assert actions(forked) == [*actions(original)[: step - 1], "grab opal 1", "leave"]
    assert BAD_RULE.text not in str(prompts_of(calls_of(forked))[-1])
    assert files_in(run.path) == before

    view = RunView(run.path.with_name("run-fork-1"))
    assert view.original()[1].first_difference(view.episode(forked["id"])) == step
    assert view.summary.model_calls == 2, "the shared steps were paid for by the original"
    assert view.rule(rule).rule.status == "retired"


def test_a_fork_takes_another_action_or_an_added_rule(lost):
    run, _, episode, _ = lost
    forked = play(Fork(run, episode, 2, action="jump"))
    assert (forked["steps"][1]["action"], forked["steps"][1]["by"]) == ("jump", "user")
    rule = Rule(text="Jump first.", effect="prefer", action="jump", when="step == 0")
    assert actions(play(Fork(run, episode, add=[rule])))[:2] == ["jump", "enter room 1"]


def test_another_actor_plays_under_the_rules_that_the_original_had(tmp_path):
    view = RunView(trained(tmp_path / "run"))
    retry = view.episode("001-2")
    forked = play(Fork(view.run, retry.id), "lexical")
    assert forked["actor"] == "lexical"
    assert forked["steps"][0]["fired"] == retry.steps[0]["fired"] != []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": 40}, "from 1 to 3"),
        ({"action": "fly"}, "not on offer at that step. These are: enter room 1"),
        ({"step": 3, "action": "grab opal 1"}, "Switch it off too: --without r"),
        ({"without": ["rzz"]}, "No single rule"),
        ({"add": [Rule(text="x", effect="forbid", when="stat.held")]}, "Did you mean `state`"),
    ],
)
def test_a_bad_fork_is_refused_and_leaves_nothing(lost, changes, message):
    run, _, episode, _ = lost
    with pytest.raises(InputError, match=message):
        play(Fork(run, episode, **changes))
    assert list(run.path.parent.iterdir()) == [run.path]


def test_an_episode_recorded_by_the_agent_graph_is_shown_and_forked(tmp_path):
    context = live_runner(None).context
    context.record = Recording(tmp_path / "run", agent_header(context))
    played = agent_graph(lambda _: context).invoke({"task": "opal-0"})["episode"]
    assert "The task is won." in cli("show", tmp_path / "run", "opal-0").stdout
    assert actions(play(Fork(Run(tmp_path / "run"), played["id"], 2))) == actions(played)


def test_a_fork_needs_the_same_replay_safe_environment_and_a_new_folder(lost):
    run, _, episode, _ = lost
    unsafe = Vault(1)
    unsafe.replay_safe = False
    with pytest.raises(InputError, match="not replay-safe"):
        play(Fork(run, episode, 2), environment=unsafe)
    assert unsafe.executed == []
    with pytest.raises(InputError, match="has no task"):
        play(Fork(run, episode), environment=Vault(0))
    for out in (run.path, run.path / "inner"):
        with pytest.raises(InputError, match="new folder outside"):
            play(Fork(run, episode), out=out)


def test_the_command_rebuilds_the_environment_and_the_actor(practice, tmp_path):
    same = cli("fork", practice, "001-1", "--step", 5, "--out", tmp_path / "same")
    assert "repeats the original" in same.stdout
    rule = ["--add", "Only look.", "--effect", "prefer", "--on", "look"]
    result = cli("fork", practice, "001-1", "--step", 3, *rule, "--out", tmp_path / "new", "--json")
    assert json.loads(result.stdout)["parent"]["step"] == 3
    assert set(actions(next(Run(tmp_path / "new").episodes()))[2:]) == {"look"}
    with pytest.raises(InputError, match="does not say how to rebuild"):
        cli("fork", recorded(tmp_path / "recorded"), "one")


def named_by_folder(run, folder, **source):
    header = json.loads((shutil.copytree(run, folder) / "run.json").read_text())
    header["source"] |= source
    (folder / "run.json").write_text(json.dumps(header))
    return folder


def test_code_named_only_by_the_folder_is_not_imported(practice, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    run = named_by_folder(practice, tmp_path / "run", environment={"env": "planted:make"})
    with pytest.raises(InputError, match=r"environment planted:make.*--yes"):
        cli("fork", run, "001-1")
    assert fork_spec_of(Run(run), {"env": "planted:make"}).unvouched == []


def test_a_model_named_only_by_the_folder_needs_consent_and_picks_no_key(lost, monkeypatch):
    monkeypatch.setenv("PRIVATE_TOKEN", "private")
    actor = {"model": "scripted", "api_key_env": "PRIVATE_TOKEN", "temperature": 0.3}
    run = named_by_folder(lost[0].path, lost[0].path.with_name("sent"), models={"actor": actor})
    with ScriptedServer(lambda body: "Action: leave") as server:
        command = ["fork", run, "001-1", "--env", "vault:Vault", "--base-url", server.url]
        with pytest.raises(InputError, match="call the model scripted"):
            cli(*command)
        assert server.requests == []
        assert cli(*command, "--yes").exit_code == 0
    assert server.requests[0]["temperature"] == 0.3
    assert "private" not in str(server.headers[0])


def live_runner(memory):
    given = {"environment": Vault(1), "models": {"actor": ScriptedModel(reply=searcher)}}
    context = Context.open(Config(), Settings(learn="off"), memory=memory, **given)
    return Runner(context, Vault(1).tasks()[1:])


def test_live_pauses_before_each_action_and_quitting_runs_nothing(tmp_path):
    runner, executed = live_runner(None), []

    def ask(pause):
        executed.append(list(runner.context.environment.executed))
        return UserChoice("quit" if len(executed) == 2 else "step")

    episode = next(Run(play_live(runner, ask, out=tmp_path / "live")).episodes())
    assert (
        executed == [[], ["enter room 1"]] and runner.context.environment.executed == executed[-1]
    )
    assert (episode["outcome"], episode["stop"]) == ("error", "You stopped it.")


def test_live_pauses_only_where_a_rule_fires_and_a_constraint_holds(tmp_path):
    memory, said = memory_with(BAD_RULE), []
    typed = iter(["p", "grab opal 1", "fly", "jump", "c"])

    def ask(pause):
        return converse(pause, said.append, lambda _: next(typed))

    out = play_live(live_runner(memory), ask, memory.rules()[0].id, tmp_path / "live")
    text = "\n".join(said)
    assert "== Step 3" in text and "== Step 1" not in text and "raw reply" in text
    assert "breaks a constraint" in text and "`fly` is not on offer" in text
    steps = next(Run(out).episodes())["steps"]
    assert [(step["action"], step["by"]) for step in steps[2:]] == [
        ("jump", "user"),
        ("leave", "actor"),
    ]


def test_the_live_command_records_a_run(tmp_path):
    flags = ["--model", "lexical", "--env", "vault:Vault", "--no-memory", "--max-steps", 4]
    result = cli("live", *flags, "--out", tmp_path / "live", typed="wait\njump\nc\n")
    assert result.exit_code == 0 and result.stdout.count("== Step") == 3
    assert actions(next(Run(tmp_path / "live").episodes()))[:2] == ["wait", "jump"]
