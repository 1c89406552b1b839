"""`mpr demo`, made small, on the real engine. The model is scripted."""

import json

import pytest
from debugged import cli
from playing import REFLECTION, edits, role_of
from scripted import ScriptedServer

from mpr.errors import InputError
from mpr.experiments import demo


def reply(body):
    replies = {"actor": "Action: look", "reflector": REFLECTION}
    return replies.get(
        role_of(body["messages"][0]["content"]), edits({"text": "Find the book and the desklamp."})
    )


def test_the_demo_plays_its_stages_and_resumes(tmp_path, monkeypatch):
    for name, size in {"MODEL_GAMES": 1, "LEXICAL_GAMES": 2, "TEST_GAMES": 1}.items():
        monkeypatch.setattr(demo, name, size)
    with ScriptedServer(reply) as server:
        flags = ["demo", "--model", "scripted", "--base-url", server.url, "--out", tmp_path / "run"]
        result = json.loads(cli(*flags, "--json").stdout)
        assert list(result["stages"]) == ["reflect", "mine", "without_rules", "with_rules"]
        assert result["model_calls"] == len(server.requests) and result["errors"] == 0
        assert "Find the book and the desklamp." in json.dumps(server.requests[-1])
        shown = cli(*flags).stdout
        assert result["model_calls"] == len(server.requests)
    assert (
        "without rules" in shown
        and "The model's proposal was admitted: Find the book and the desklamp." in shown
    )


def test_the_demo_leaves_other_folders_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("Mine.")
    with pytest.raises(InputError, match="not a demo's run"):
        cli("demo", "--model", "lexical", "--out", tmp_path)
