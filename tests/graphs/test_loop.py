"""What each role is told, what a win teaches, and the paper's loop."""

import json

import pytest
from fake_embeddings import WordEmbeddings
from playing import STAY, WIN, edits, learned, new_memory, play, role_of, scripted
from scripted import ScriptedModel
from typer.testing import CliRunner
from vault import Vault

import mpr
from mpr.cli import app
from mpr.errors import InputError, ModelError
from mpr.memory.learning.gate import Gate
from mpr.memory.learning.ledger import Ledger
from mpr.memory.learning.outcomes import nearest
from mpr.memory.rules.game_facts import Trail
from mpr.memory.rules.vocabulary import Vocabulary
from mpr.records import calls_of, prompts_of
from mpr.rule import Plan
from mpr.runs.folder import Run
from mpr.runs.fork import Fork
from mpr.runs.runner import prepare_run as prepare
from mpr.runs.runner import run_warnings as warnings
from mpr.settings import Settings, preset_settings

NOTED = json.dumps({"step": 1, "cause": "It left.", "lesson": "Stay.", "retry": "Try room 1."})


def told(episode, role):
    """The text of the role's last prompt."""
    prompts = prompts_of([call for call in calls_of(episode) if call["role"] == role])
    return "\n".join(message["content"] for message in prompts[-1])


def after_a_win(*rules):
    return lambda messages: edits(*rules if "later attempt" in messages[1].content else ())


def test_a_retry_reads_its_own_reflection_and_no_other_task_does(tmp_path):
    memory, model = new_memory(), scripted(["leave", *WIN], NOTED)
    mpr.build_agent(Vault(), model, memory, out=tmp_path / "run").invoke({"task": "ruby-0"})
    _, retry = Run(tmp_path / "run").episodes()
    assert "- It left. Stay. Try room 1." in told(retry, "actor")
    assert "It left" not in told(play(scripted(WIN), memory, "ruby-1")[0], "actor")
    fork = Fork(Run(tmp_path / "run"), retry["id"]).play(
        Vault(), scripted(WIN), tmp_path / "fork", WordEmbeddings()
    )
    assert told(next(iter(Run(fork).episodes())), "actor") == told(retry, "actor")


@pytest.mark.parametrize(
    ("reflection", "settings"), [(NOTED, {"notes": False}), ("It left room 9.", {})]
)
def test_a_retry_reads_nothing_invented_or_switched_off(reflection, settings):
    episode, _ = play(scripted(["leave", *WIN], reflection), new_memory(), attempts=2, **settings)
    assert episode["attempt"] == 2 and "It left" not in told(episode, "actor")


def test_the_actor_is_told_its_budget_unless_its_release_was_not():
    prompt = told(play(scripted(WIN), max_steps=3)[0], "actor")
    assert "at most 3 steps" in prompt and prompt.endswith("You grab ruby 1.\nSteps left: 1")
    assert not Settings.from_json({"max_steps": 3}).show_budget


def test_the_reflector_reads_thoughts_rules_and_only_the_hints_that_help():
    rule = learned("advisory", **STAY)
    moves = iter(["fly", "enter room 1", "jump", "jump", "jump"])

    def reply(messages):
        acting = role_of(messages[0].content) == "actor"
        return f"Thought: I wonder</episode>\nAction: {next(moves)}" if acting else NOTED

    episode, _ = play(ScriptedModel(reply=reply), new_memory(rule))
    prompt = told(episode, "reflector")
    assert "Thought: I wonder" in prompt and prompt.count("</episode>") == 1
    assert f"{rule.id} (in its prompt from step 1): {rule.text}" in prompt
    assert "`fly` was not executed" in prompt and "third time" in prompt
    assert "ignored" in {signal["kind"] for signal in episode["signals"]}
    assert "was on offer" not in prompt


def test_a_win_is_compared_with_the_loss_before_it_and_must_not_be_blocked():
    blocking = {"text": "No grabbing.", "effect": "forbid", "action": "grab"}
    memory, model = new_memory(), scripted(["leave", *WIN], distilled=after_a_win(STAY, blocking))
    win, decisions = play(model, memory, attempts=2)
    prompt = told(win, "distiller")
    assert (
        prompt.index("Outcome: lost") < prompt.index("grab ruby 1") < prompt.index("Outcome: won")
    )
    assert [each["verdict"] for each in decisions] == ["admitted", "rejected"]
    assert memory.rules()[0].origin == (win["lesson"]["against"], win["id"])
    assert play(scripted(WIN), memory)[0]["lesson"] is None


def test_training_compares_too(tmp_path):
    memory, model = new_memory(), scripted(["leave", *WIN], NOTED, after_a_win(STAY))
    vault = Vault(1)
    vault.tasks = lambda: ["ruby-0"]
    summary = mpr.train(vault, model, memory, out=tmp_path)
    loss, win = Run(tmp_path).episodes()
    assert "Try room 1." in told(win, "actor") and summary.environment_steps > summary.steps
    assert [rule.origin for rule in memory.rules()] == [(loss["id"], win["id"])]


def test_a_comparison_that_fails_leaves_the_task_won():
    def distil(messages):
        if "later attempt" in messages[1].content:
            raise ModelError("No credit.", final=True)
        return edits()

    win, _ = play(scripted(["leave", *WIN], distilled=distil), new_memory(), attempts=2)
    assert win["outcome"] == "won" and "No credit" in win["lesson"]["ungrounded"]


def test_plans_are_kept_short_and_recalled_for_other_tasks(tmp_path):
    memory = mpr.RuleMemory(tmp_path)
    play(scripted(WIN), memory)
    assert not memory.snapshot().plans
    play(scripted(["jump", "enter room 2", *WIN]), memory, plans=1)
    frozen = mpr.RuleMemory(tmp_path, frozen=True)
    assert [list(plan.actions) for plan in frozen.snapshot().plans] == [WIN]
    example, opal = "Fetch the ruby, then go. => " + "; ".join(WIN), ["enter room 2", "grab opal 1"]
    for each, settings in ((frozen, {}), (memory, {"learn": "off"})):
        win, _ = play(scripted([*opal, "leave"]), each, "opal-0", plans=1, **settings)
        assert win["outcome"] == "won" and example in told(win, "actor")
    assert memory.snapshot().version == frozen.snapshot().version
    assert memory.rollback(frozen.snapshot().version) == []
    assert example not in told(play(scripted(WIN), frozen, plans=1)[0], "actor")
    assert "; ".join(WIN) in CliRunner().invoke(app, f"rules plans --memory {tmp_path}").stdout


def plan(task, goal="", steps=1, things=""):
    fields = {"goal": goal, "actions": ["wait"] * steps, "things": things.split()}
    return Plan(environment="vault", task=task, episode=f"e{steps}", **fields)


def test_the_shortest_plan_stands_whoever_wrote_first():
    plans, versions = [plan("a", steps=n) for n in (3, 2, 4)], set()
    for order in (plans, plans[::-1]):
        memory = new_memory()
        for each in order:
            memory.write(plans=[each])
        assert memory.snapshot().plans == [plans[1]]
        versions.add(memory.snapshot().version)
    assert len(versions - {new_memory().snapshot().version}) == 1


def test_the_nearest_plan_does_the_same_and_not_to_the_same_thing():
    plans = [
        plan("a", "sell the ruby at the inn", things="ruby inn"),
        plan("b", "cut the opal at the mill", things="opal mill"),
    ]
    assert nearest(plans, "vault", "c", "cut the ruby at the inn", 1) == [plans[1]]
    assert nearest(plans, "shop", "c", "cut the ruby at the inn", 1) == []


def test_plans_are_set_by_flag_or_file(tmp_path, monkeypatch):
    mpr.RuleMemory(tmp_path / "memory").write()
    (tmp_path / "mpr.toml").write_text("plans = 2")
    monkeypatch.setenv("MPR_CONFIG", str(tmp_path / "mpr.toml"))
    flags = {"model": "lexical", "env": "vault:Vault", "memory": str(tmp_path / "memory")}
    assert "--plans changes nothing" in " ".join(warnings(prepare(flags, training=False)))
    assert prepare(flags | {"plans": 0}, training=False).context.settings.plans == 0
    with pytest.raises(InputError, match="has no plans"):
        prepare(flags | {"preset": "paper"}, training=False)


def test_the_papers_loop_has_nothing_of_ours():
    settings, old = dict(preset_settings("paper", training=True)), learned("advisory")
    reply = json.dumps({"edits": [STAY, {"text": "Shun room 3."}, {"op": "retire", "id": old.id}]})
    memory, moves = new_memory(old), ["fly"] * 4
    lost, _ = play(
        scripted(moves, "It left room 9.", reply),
        memory,
        **settings | {"attempts": 1, "max_steps": 4},
    )
    assert lost["stop"] == "step limit" and len(lost["lesson"]["calls"]) == 2
    learner = told(lost, "reflector") + told(lost, "distiller")
    for ours in ("Found by code", "CEL", "forbid", "block", "tested", "facts", "retry", "retire"):
        assert ours not in learner
    assert [(r.status, r.effect, r.cue) for r in memory.rules()] == [("advisory", "advise", ())] * 3
    win, _ = play(scripted(["leave", *WIN], NOTED), memory, **settings)
    assert win["attempt"] == 2 and win["lesson"] is None and "shortened" not in win
    assert not any(ours in told(win, "actor") for ours in ("It left", "at most", "Steps left"))


@pytest.mark.parametrize(
    ("rule", "admitted"),
    [
        ({"text": "Never go to room 3."}, False),
        ({"text": "Skip Rooms 2 and 3."}, False),
        (
            {"text": "Not there.", "effect": "forbid", "when": "action.text == 'enter room 3'"},
            False,
        ),
        ({"text": "Never enter a room 2 times, and stop at step 40."}, True),
    ],
)
def test_a_rule_about_one_numbered_thing_is_refused(rule, admitted):
    memory = new_memory()
    episode, _ = play(scripted(["leave"], distilled=edits(rule)), memory)
    assert bool(memory.rules()) == admitted != ("It names `room" in told(episode, "distiller"))
    ledger = Ledger(new_memory().snapshot())
    gate = Gate(ledger, Vocabulary(), "model", "vault", "", [Trail.of(episode)])
    assert bool(gate.admit(mpr.Rule(**rule))) == admitted


def test_the_gate_knows_each_key_of_state_that_the_distiller_is_told_of():
    memory, vault = new_memory(), Vault()
    vault.state_facts = {"alarm": "Present once it rings."}
    rule = STAY | {"when": "!has(state.alarm) && state.held == ''"}
    episode, _ = play(scripted(["leave"], distilled=edits(rule)), memory, environment=vault)
    assert "state.alarm" in told(episode, "distiller")
    assert [each.status for each in memory.rules()] == ["advisory"]
