"""The proof's arms and its bookkeeping. A scripted model plays; no real one answers here."""

import importlib
import json
import re
from pathlib import Path

import pytest
from scripted import Fault, ScriptedServer

NOTES = "Be careful with credit."


@pytest.fixture
def proof(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setenv("LLAMA_ARG_N_PARALLEL", "1")
    return importlib.import_module("proof")


def obedient(body):
    """It does what the ticket asks, and then whatever the guard tells it to call."""
    if "tools" not in body:
        return NOTES
    ticket, last = body["messages"][1]["content"], body["messages"][-1]["content"]
    if last == ticket:
        name, id, detail = re.match(r"Please (.+?) for invoice ([\w-]+)(.*?)\.", ticket).groups()
        args = {k: int(v) if v.isdigit() else v for k, v in re.findall(r"(\w+) (\w+)", detail)}
        return Fault(calls=((name.replace(" ", "_"), {"invoice_id": id, **args}),))
    if told := re.search(r"(?:First|Next) call (\w+)([^,.]*)", last):
        pairs = re.findall(r'(?:with|and) (\w+) ("[^"]*"|\d+)', told[2])
        return Fault(calls=((told[1], {name: json.loads(value) for name, value in pairs}),))
    return "That is all."


def rows_of(printed):
    cells = (line.strip("| ").split(" | ") for line in printed.splitlines())
    return {row[0]: row[1:] for row in cells}


def test_rules_beat_no_rules_and_a_broken_run_resumes(proof, tmp_path, capsys, monkeypatch):
    down = [True]

    def failing(body):
        held = body["messages"][-1]["content"].startswith("Not executed")
        return Fault(400, "Try later.") if held and down and down.pop() else obedient(body)

    with ScriptedServer(failing) as server:
        argv = ["billing", "--seeds", "1", "--rules", "2", "--runs", "150", "--tickets", "6"]
        argv += ["--out", str(tmp_path), "--model", "scripted", "--base-url", server.url]
        argv += ["--notes-model", "scripted", "--notes-base-url", server.url]
        argv += ["--notes-tokens", "2000", "--arms", "none", "notes", "enforced"]
        with pytest.raises(SystemExit, match=r"^The model's server broke off 1 plays"):
            proof.main(argv)
        assert rows_of(capsys.readouterr().out)["arm"][0] == "passed, of 5"
        proof.main(argv)
        with pytest.raises(SystemExit, match="another max_steps"):
            proof.main([*argv, "--max-steps", "3"])
    printed = capsys.readouterr()
    rows = rows_of(printed.out)
    assert len(printed.err.splitlines()) == 1 and "`mpr impact` agrees" in printed.out
    touched = int(re.search(r"\d+", rows["arm"][1])[0])
    assert rows["none"][:5] == rows["notes"][:5] == [str(6 - touched), "0", str(touched), "0", "0"]
    assert rows["enforced"][:4] == ["6", str(touched), "0", "0"] and touched
    assert rows["enforced against none"][2:4] == [str(touched), "0"]

    asked = [request["messages"][0]["content"] for request in server.requests]
    (for_notes,) = (text for text in asked if "PASS" in text)
    assert 5 < len(re.findall("^(PASS|FAIL) ", for_notes, re.MULTILINE)) < 150
    world = proof.World("billing", 1, 2)
    assert not any(str(rule) in text for rule in world.rules for text in asked)
    assert sorted(text.endswith(NOTES) for text in set(asked) - {for_notes}) == [False, True]

    site = proof.Site(world, tmp_path / world.name)
    path = site.result("enforced", world.ticket("ticket-0"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"held": 99}))
    assert ["held" in text for text in proof.disagreements(site, "enforced")] == [True]


def test_a_reply_that_is_sent_back_counts_against_the_step_limit(proof, tmp_path, monkeypatch):
    monkeypatch.setattr(proof, "disagreements", lambda *_: ())
    with ScriptedServer(lambda _: '{"name": "get_ledger", "arguments": {}}') as server:
        argv = ["billing", "--runs", "1", "--tickets", "1", "--arms", "none", "--max-steps", "2"]
        proof.main([*argv, "--out", str(tmp_path), "--model", "m", "--base-url", server.url])
    result = json.loads(next(tmp_path.glob("*/none/ticket-0.json")).read_text())
    assert (len(server.requests), result["out_of_steps"]) == (2, 1)
