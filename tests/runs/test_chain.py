"""The whole chain, on the real engine, real Chroma and the real client, with a scripted server."""

import hashlib
import json

import pytest
from playing import edits, role_of
from scripted import ScriptedServer

import mpr
from mpr.environments.alfworld import AlfWorld
from mpr.models.spec import ModelConfig
from mpr.records import calls_of, prompts_of
from mpr.runs.folder import Run

RULE = "Checking the inventory wastes a step."


def stubborn(body):
    return {
        "actor": "Thought: What do I have?\nAction: inventory",
        "reflector": json.dumps({"step": 1, "cause": "It only checked.", "lesson": "Search."}),
        "distiller": edits({"text": RULE, "effect": "forbid", "action": "inventory"}),
    }[role_of(body["messages"][0]["content"])]


def fingerprint(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


@pytest.fixture
def model():
    with ScriptedServer(stubborn) as server:
        yield ModelConfig(model="scripted", base_url=server.url), server


def test_a_failure_becomes_a_rule_that_guides_and_guards_another_task(model, tmp_path):
    config, server = model
    memory = tmp_path / "memory"
    trained = mpr.train(AlfWorld.practice("train", 1), config, memory, rounds=1, out=tmp_path / "t")
    assert (trained.won, trained.rules) == (0, 1)
    assert set(trained.usage) == {"actor", "reflector", "distiller"}
    [rule] = mpr.RuleMemory(memory).rules()
    assert (rule.text, rule.source, rule.status) == (RULE, "model", "advisory")
    assert rule.origin == tuple(Run(tmp_path / "t").rows)

    mpr.RuleMemory(memory).approve(rule.id)
    before, asked = fingerprint(memory), len(server.requests)
    mpr.evaluate(AlfWorld.practice("test", 1), config, memory, max_steps=2, out=tmp_path / "e")
    assert fingerprint(memory) == before

    [episode] = Run(tmp_path / "e").episodes()
    prompts = [request["messages"] for request in server.requests[asked:]]
    assert episode["task"] not in [task["id"] for task in Run(tmp_path / "t").header["tasks"]]
    assert RULE in prompts[0][1]["content"]
    assert RULE in prompts[1][-1]["content"] and "Allowed actions: " in prompts[1][-1]["content"]
    first = episode["steps"][0]
    assert [each["rejection"]["rule"] for each in first["tries"]] == [rule.id] * 3
    assert (first["by"], first["action"]) == ("fallback", "look")
    assert (episode["outcome"], episode["stop"]) == ("lost", "step limit")
    assert prompts_of(calls_of(episode)) == prompts


def test_the_paper_preset_admits_untried_rules_and_never_enforces_them(model, tmp_path):
    config, server = model
    memory, games = tmp_path / "memory", AlfWorld.practice("train", 1)
    mpr.train(games, config, memory, preset="paper", rounds=2, max_steps=5, out=tmp_path / "t")
    [rule] = mpr.RuleMemory(memory).rules()
    assert "without trial" in mpr.RuleMemory(memory).snapshot().history(rule.id)[0].reason
    mpr.evaluate(games, config, memory, preset="paper", max_steps=5, out=tmp_path / "e")
    for episode in [*Run(tmp_path / "t").episodes(), *Run(tmp_path / "e").episodes()]:
        assert [step["action"] for step in episode["steps"]] == ["inventory"] * 5
    assert RULE in server.requests[-1]["messages"][1]["content"]
    assert not any("Allowed actions" in json.dumps(request) for request in server.requests)
