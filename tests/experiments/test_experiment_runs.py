"""Whole experiments through the command line, with a scripted stand-in for the model."""

import csv
import json
import re
from itertools import count

import pytest
from fake_embeddings import WordEmbeddings
from scripted import Fault, ScriptedServer
from typer.testing import CliRunner

from mpr.cli import app
from mpr.errors import InputError
from mpr.experiments.play import rule_tokens
from mpr.experiments.protocol import METHODS
from mpr.records import calls_of, prompts_of
from mpr.runs.folder import Run

RULE = "Search the rooms in turn, and grab only the gem that the task names."
SMALL = "--env vault:Vault --train-tasks 3 --test-tasks 3 --max-steps 6 --seeds 1"
NOTES = count()


def reply(body):
    """It tries to fly, which is never on offer, and plays well only with a rule or a note."""
    system, *turns = (message["content"] for message in body["messages"])
    text = "\n".join(turns)
    if system.startswith("An agent lost"):
        return json.dumps({"step": 1, "cause": f"note{next(NOTES)}x", "lesson": "Do search."})
    if system.startswith("You maintain"):
        return json.dumps({"edits": [{"op": "add", "text": RULE, "effect": "advise"}]})
    if "Action:" not in text:
        return "Action: fly"
    if RULE not in text and "Your notes" not in text:
        return "Action: leave"
    gem = re.search(r"Fetch the (\w+)", text)[1]
    if "You grab" in text:
        return "Action: leave"
    if f"you see {gem}" in text:
        return f"Action: grab {gem} 1"
    return f"Action: enter room {text.count('you see') + 1}"


def mpr(line, *more):
    return CliRunner().invoke(app, [*line.split(), *map(str, more)], catch_exceptions=False)


def experiment(server, out, flags, protocol="paper"):
    model = f"--model scripted --base-url {server.url}"
    return mpr(f"experiment {protocol} {SMALL} {model} {flags} --json --out", out)


def prompts(episode):
    calls = calls_of(episode)
    pairs = zip(calls, prompts_of(calls), strict=True)
    return [json.dumps(prompt) for call, prompt in pairs if call["role"] == "actor"]


@pytest.fixture(scope="module", autouse=True)
def word_embeddings():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mpr.memory.recall.embedding.default_embeddings", WordEmbeddings)
        yield


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("mpr.experiments.report.plots", lambda results: ())


@pytest.fixture(scope="module")
def server():
    with ScriptedServer(reply) as server:
        yield server


@pytest.fixture(scope="module")
def paper(server, tmp_path_factory, word_embeddings):
    out = tmp_path_factory.mktemp("paper")
    result = experiment(server, out, "--rounds 2 --attempts 3")
    assert result.exit_code == 0, result.output
    return out, json.loads(result.stdout)


def arm(paper, name):
    return Run(paper[0] / "seed-0" / "test" / name)


def scores(results):
    return {each["method"]: each for each in results["methods"]}


def test_every_method_runs_and_trainings_are_shared(paper):
    out, results = paper
    assert list(scores(results)) == list(METHODS)
    assert [each["method"] for each in results["training"]] == [
        "reflexion",
        "mpr",
        "ours",
        "ours-plans",
    ]
    assert results["errors"] == 0 and results["model_calls"] > 0
    for name in ("attempts", "cost", "types", "training"):
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    page = (out / "results.md").read_text()
    assert "the paper's figure" in page and "our reading" in page and "127.0.0.1" not in page


def test_only_the_hard_check_keeps_an_inadmissible_action_from_the_environment(paper):
    def executed(name):
        return [step["action"] for each in arm(paper, name).episodes() for step in each["steps"]]

    for name in ("react", "reflexion", "mpr"):
        assert "fly" in executed(name)
    assert "fly" not in executed("mpr-hac")
    for episode in arm(paper, "mpr-hac").episodes():
        assert episode["steps"][0]["tries"][0]["action"] == "fly"
    assert not any("Allowed" in p for each in arm(paper, "mpr").episodes() for p in prompts(each))


def test_only_the_arms_that_should_see_the_rules_do(paper):
    def sees(name):
        return any(RULE in p for each in arm(paper, name).episodes() for p in prompts(each))

    expected = ["mpr", "mpr-hac", "ours-prompt", "ours", "ours-plans"]
    assert [name for name in METHODS if sees(name)] == expected
    with_plans = [
        name for name in METHODS if any("plans" in e for e in arm(paper, name).episodes())
    ]
    assert with_plans == ["ours-plans"]
    episodes = (each for name in METHODS for each in arm(paper, name).episodes())
    assert len({json.loads(p)[0]["content"] for each in episodes for p in prompts(each)}) == 1
    for name in ("react", "retry", "critique", "reflexion", "guard"):
        assert arm(paper, name).header["memory_version"] is None


def test_a_lesson_stays_with_its_task(paper):
    read = 0
    for name in METHODS:
        own = {}
        for episode in arm(paper, name).episodes():
            notes = set(re.findall(r"note\d+x", " ".join(prompts(episode))))
            assert notes == own.setdefault(episode["task"], set())
            read += len(notes)
            if episode["lesson"]:
                own[episode["task"]].add(episode["lesson"]["reflection"].split()[0])
    assert read == 3


def test_the_placebo_is_as_long_as_the_real_rules(paper):
    real = rule_tokens(arm(paper, "ours-prompt"))
    assert 0 < real - 4 <= rule_tokens(arm(paper, "placebo")) <= real


def test_first_attempts_and_costs_are_kept_honest(paper):
    found, trained = scores(paper[1]), {each["method"]: each for each in paper[1]["training"]}
    assert [each["value"] for each in found["reflexion"]["by_attempt"]] == [0, 1, 1]
    assert found["reflexion"]["spent"] == found["reflexion"]["spent_in_test"]
    calls = found["mpr"]["spent_in_test"]["calls"] + trained["mpr"]["spent"]["calls"]
    assert found["mpr"]["per_solved"]["calls"] == calls / 3
    assert found["mpr"]["per_solved"]["cost"] is None
    assert found["react"]["per_solved"] is None
    budgets = {e["method"]: (e["attempts"], e["matched"]) for e in paper[1]["equal_budget"]}
    assert (budgets["react"], budgets["mpr"]) == ((1, True), (3, False))
    temperatures = {
        e["attempt"]: e["settings"]["temperature"] for e in arm(paper, "retry").episodes()
    }
    assert temperatures == {1: None, 2: 0.7, 3: 0.7}


def test_a_repeat_plays_nothing_and_a_change_is_refused(paper, server, no_plots):
    before = len(server.requests)
    again = experiment(server, paper[0], "--rounds 2 --attempts 3 --workers 2")
    assert json.loads(again.stdout) == paper[1]
    assert len(server.requests) == before
    with pytest.raises(InputError, match="attempts was 3, now 4"):
        experiment(server, paper[0], "--rounds 2 --attempts 4")


def test_a_cap_spans_the_arms_and_the_experiment_goes_on_later(paper, server, tmp_path, no_plots):
    cap = int(scores(paper[1])["react"]["spent"]["tokens"]) + 1
    assert experiment(server, tmp_path, f"--methods react --max-tokens {cap}").exit_code == 0
    stopped = experiment(server, tmp_path, f"--methods mpr,guard --max-tokens {cap}")
    assert stopped.exit_code == 1 and "Raise --max-tokens" in stopped.stderr
    assert list(scores(json.loads(stopped.stdout))) == ["react"]
    assert not (tmp_path / "seed-0" / "test" / "guard").exists()
    done = json.loads(experiment(server, tmp_path, "--methods mpr,guard --workers 2").stdout)
    assert (list(scores(done)), done["errors"]) == (["react", "mpr", "guard"], 0)


def test_an_error_is_not_a_loss(tmp_path, no_plots):
    def failing(body):
        return Fault(text="", finish="length") if "the ruby" in json.dumps(body) else reply(body)

    with ScriptedServer(failing) as server:
        result = experiment(server, tmp_path, "--methods react,guard")
    assert result.exit_code == 1
    assert [(e["tasks"], e["errors"]) for e in json.loads(result.stdout)["methods"]] == [(2, 1)] * 2


def test_own_arms_and_text_that_stays_text(tmp_path, no_plots):
    rule = "- {text: Stay., effect: forbid, action: leave, source: model}"
    (tmp_path / "=1+1|<b>.yaml").write_text(f"format: 1\nrules:\n{rule}\n")
    pack = 'rules = "pack"\npath = "=1+1|<b>.yaml"\n'
    (tmp_path / "p.toml").write_text(f"[arms.soft]\n{pack}[arms.hard]\n{pack}enforce_pack = true\n")
    out, flags = tmp_path / "out", "--env vault:Vault --model lexical --max-steps 3 --seeds 2 --out"
    assert "Paired tests" in mpr(f"experiment {flags}", out, tmp_path / "p.toml").stdout
    for name, leaves in (("soft", True), ("hard", False)):
        episodes = Run(out / "seed-1" / "test" / name).episodes()
        assert any(step["action"] == "leave" for e in episodes for step in e["steps"]) == leaves
    with (out / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["rules"] for row in rows} == {"'=1+1|<b>.yaml (1 model-written)"}
    assert (rows[0]["method"], rows[0]["n"]) == ("soft", "9")
    assert r"=1+1\|\<b\>.yaml" in (out / "results.md").read_text()


def test_a_memory_that_saw_the_test_tasks_is_refused(paper, tmp_path):
    (tmp_path / "p.toml").write_text('env = "vault:Vault"\n[arms.old]\nrules = "memory"\n')
    memory = paper[0] / "seed-0" / "memory" / "mpr"
    with pytest.raises(InputError, match=r"was trained on \d of the test tasks"):
        mpr(
            "experiment --model lexical --memory",
            memory,
            "--out",
            tmp_path / "o",
            tmp_path / "p.toml",
        )
    assert not (tmp_path / "o").exists()


def test_compare(paper):
    react, learned = arm(paper, "react").path, arm(paper, "mpr").path
    (pair,) = json.loads(mpr("compare --json", react, learned).stdout)["pairs"]
    assert (pair["method"], pair["better"], pair["worse"], pair["p"]) == ("mpr", 3, 0, 0.25)
    with pytest.raises(InputError, match="no task in common"):
        mpr("compare", react, paper[0] / "seed-0" / "training" / "mpr")
