"""Protocols: their splits, their files and what they refuse. Nothing is played here."""

import pytest
from places import ROOT

from mpr.errors import InputError
from mpr.experiments.plan import estimate, make_plan
from mpr.experiments.play import placebo_rules
from mpr.experiments.protocol import METHODS, read_protocol
from mpr.memory.recall.retrieval import rule_line
from mpr.text import estimate_tokens

EXAMPLES = ROOT / "examples" / "experiments"
VAULT = {"env": "vault:Vault", "train_tasks": 3, "seeds": 1}


def tasks(plan, phase, seed=0):
    part = next(p for p in plan.parts if p.phase == phase and p.settings.seed == seed)
    return {task.id for task in part.tasks}


def test_the_built_in_splits(shared):
    flags = {"model": "lexical", "data": shared / "alfworld"}
    paper, strict = make_plan("paper", flags), make_plan("strict", flags)
    unseen = tasks(strict, "test")
    assert len(unseen) == 134
    for seed in range(3):
        known, held_out = tasks(paper, "training", seed), tasks(paper, "test", seed)
        assert (len(known), len(held_out), known | held_out) == (60, 74, unseen)
        assert [id_.split("/")[0] for id_ in tasks(strict, "training", seed)] == [
            "valid_train"
        ] * 60
    assert tasks(paper, "test", 0) != tasks(paper, "test", 1)


def test_the_local_model_example_guards_and_helps_every_arm_alike(shared):
    flags = {"model": "local", "data": shared / "alfworld"}
    parts = make_plan(str(EXAMPLES / "local-model.toml"), flags).parts
    assert [len(part.tasks) for part in parts] == [60] * 4
    assert all(p.settings.guard and p.settings.constrain for p in parts)
    assert [p.settings.show_actions for p in parts] == [False] * 4
    assert [p.settings.stop_when_stuck for p in parts] == [False, True, True, True]


def test_overlap_is_refused():
    with pytest.raises(InputError, match="3 tasks are in both training and test"):
        make_plan("strict", VAULT | {"model": "lexical"})


def test_a_model_free_actor_skips_what_needs_a_prompt():
    plan = make_plan("paper", VAULT | {"model": "lexical"})
    played = [part.name for part in plan.parts if part.phase == "test"]
    assert played == ["retry", "guard", "ours-forbid", "ours-random", "ours"]
    assert set(plan.skipped) == METHODS.keys() - played


def test_the_local_model_gets_no_extra_help_in_any_built_in_arm():
    for part in make_plan("paper", VAULT | {"model": "local"}).parts:
        assert (part.settings.show_actions, part.settings.constrain) == (False, False)


def test_an_estimate_needs_no_key_and_invents_no_price():
    flags = {"model": "openai:gpt-4.1-mini", "methods": ["retry"], "attempts": 2, "max_steps": 20}
    (retry,) = estimate(make_plan("paper", VAULT | flags))
    assert (retry.low["calls"], retry.high["calls"]) == (6 * 15, 6 * 2 * 20)
    assert retry.high["cost"] is None


@pytest.mark.parametrize("tokens", [0, 9, 100, 600, 3000])
def test_the_placebo_has_the_length_asked_for(tokens):
    rules = placebo_rules(tokens)
    assert tokens - 4 <= sum(estimate_tokens(rule_line(rule)) for rule in rules) <= tokens
    assert len(set(rules)) == len(rules)


def test_a_file_as_windows_saves_it_reads_the_same(tmp_path):
    path, sample = tmp_path / "p.toml", EXAMPLES / "practice.toml"
    path.write_text(
        sample.read_text().replace("test_tasks", "Test-Tasks"), "utf-16", newline="\r\n"
    )
    assert read_protocol(str(path)) == read_protocol(str(sample))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("atempts = 3", "Did you mean attempts"),
        ("seeds = true", "seeds: Input should be a valid integer"),
        ('seeds = "3"', "without quotes"),
        ("max_steps = 3", r"belongs under \[settings\]"),
        ('methods = ["reflection"]', "Did you mean reflexion"),
        ('[arms."../up"]', "name an arm with"),
        ("[arms.ours]", "not as a built-in method"),
        ("[arms.a]\nguard = false", r"belongs under \[arms.a.settings\]"),
        ('[arms.a]\nrules = "pack"', "name the pack"),
        ('[arms.a]\npath = "x"', "path needs rules"),
        ("[arms.a.settings]\nconstrain = true", "must be equal in all arms"),
        ('[arms.a.settings]\nlearn = "rules"', "test tasks never teach rules"),
        ("[arms.a.settings]\ngard = true", "Unknown setting `gard`"),
        ('methods = ["mpr-hac"]\n[settings]\nshow_actions = true', "must not be shown"),
    ],
)
def test_a_wrong_file_gets_the_fix(tmp_path, text, message):
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_protocol(str(tmp_path / "p.toml")).chosen()
