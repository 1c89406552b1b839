"""The run folder: its format, damage to it, and what may be resumed."""

import json
import shutil

import pytest
from faulty import played
from places import SAMPLES
from vault import Vault

from mpr import evaluate
from mpr.errors import InputError
from mpr.records import calls_of, prompts_of
from mpr.runs.folder import FORMAT, Run, summarize
from mpr.runs.journal import RunJournal

SAMPLE = SAMPLES / "run-v1"


def play(out, **settings):
    return evaluate(Vault(), "lexical", None, tasks=3, out=out, **{"max_steps": 4} | settings)


def test_the_format_1_sample_opens():
    """A scripted model wrote its replies."""
    run = Run(SAMPLE)
    summary = summarize(run)
    assert (run.header["format"], summary.complete, summary.tasks) == (1, True, 2)
    assert summary.rules and summary.usage.keys() == {"actor", "reflector", "distiller"}
    episodes = list(run.episodes())
    assert sum(len(episode["steps"]) for episode in episodes) == summary.steps
    prompts = [prompt for episode in episodes for prompt in prompts_of(calls_of(episode))]
    assert len(prompts) == summary.model_calls
    assert all(prompt[0]["role"] == "system" for prompt in prompts)


def test_the_format_2_sample_opens():
    """A turn of a scripted agent, in which an `ask` rule refused a call."""
    run = Run(SAMPLES / "run-v2")
    [episode] = run.episodes()
    assert (run.header["format"], [rule.effect for rule in run.rules().values()]) == (2, ["ask"])
    assert episode["steps"][0]["fired"] == list(run.rules())


def test_the_format_3_sample_opens():
    """A scripted model, whose first reply was cut short, under a rule that quotes a policy."""
    run = Run(SAMPLES / "run-v3")
    [episode], [rule] = run.episodes(), run.rules().values()
    assert (run.header["format"], rule.passage) == (3, "Nobody leaves empty-handed.")
    assert [call.get("partial") for call in calls_of(episode)] == ["Action: op", None]


def test_adding_to_a_format_1_folder_raises_its_format(tmp_path):
    old = Run(shutil.copytree(SAMPLE, tmp_path / "run"))
    with RunJournal(old.path, old.header) as journal:
        assert Run(old.path).header["format"] == 1
        journal.append({"type": "end", "stop": ""})
    assert Run(old.path).header == old.header | {"format": 3}
    assert list(Run(old.path).episodes()) == list(old.episodes())


def test_a_finished_run_plays_nothing_again(tmp_path):
    first, environment = play(tmp_path), Vault()
    assert evaluate(environment, "lexical", None, tasks=3, max_steps=4, out=tmp_path) == first
    assert first.steps and not environment.executed


def test_changed_settings_are_refused_with_the_difference(tmp_path):
    first = play(tmp_path)
    with pytest.raises(InputError, match="max_steps was 4, now 5"):
        play(tmp_path, max_steps=5)
    assert play(tmp_path) == first


@pytest.mark.parametrize("kept", [0, 0.2, 0.5, 0.99])
def test_a_log_cut_anywhere_resumes(tmp_path, kept):
    first, episodes, log = play(tmp_path), played(tmp_path), tmp_path / "events.jsonl"
    log.write_bytes(log.read_bytes()[: int(kept * log.stat().st_size)])
    assert not summarize(Run(tmp_path)).complete
    assert play(tmp_path) == first and played(tmp_path) == episodes


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="is not a run"):
            play(out)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def later_format(text):
    return json.dumps(json.loads(text) | {"format": FORMAT + 1})


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("run.json", later_format, "Upgrade"),
        ("run.json", lambda text: text[:50], "no readable run.json"),
        ("run.json", lambda _: '{"kind": "mpr-run", "format": 1}', "run.json is damaged"),
        ("events.jsonl", lambda text: "junk\n" + text, "line 1, is damaged"),
        ("events.jsonl", lambda text: '{"type": "episode"}\n' + text, "line 1, is damaged"),
        ("events.jsonl", lambda text: "[" * 100_000 + "\n" + text, "line 1, is damaged"),
        ("episodes/*", lambda text: text.partition("\n")[0], "cut short"),
    ],
)
def test_damage_is_named(tmp_path, name, damage, message):
    run = shutil.copytree(SAMPLE, tmp_path / "run")
    file = next(run.glob(name))
    file.write_text(damage(file.read_text()))
    with pytest.raises(InputError, match=message):
        list(Run(run).episodes())
