"""Training: rounds, the miner, and trials."""

import re

import pytest
from places import ROOT
from playing import STAY, WIN, edits, learned, new_memory, play, scripted
from vault import Vault

import mpr
from mpr.environment import traits_of
from mpr.environments.loading import Sessions
from mpr.memory.learning.trials import Result, contend
from mpr.memory.mining.literals import action_literals
from mpr.memory.mining.plans import shorten
from mpr.memory.rules.game_facts import Trail
from mpr.runs.folder import Run

GOOD = [
    STAY,
    {"text": "Grab it.", "effect": "prefer", "action": "grab", "priority": 9},
    {"text": "No other.", "effect": "forbid", "action": "grab", "when": "size(action.named) == 0"},
    {"text": "Go.", "effect": "prefer", "action": "leave", "when": "step > 1", "priority": 8},
    {"text": "Search.", "effect": "prefer", "action": "enter", "when": "!action.recent"},
]
BAD = [
    {"text": "Inverted.", "effect": "forbid", "action": "grab", "when": "size(action.named) > 0"},
    {"text": "Too general.", "effect": "prefer", "action": "jump", "priority": 99},
    {"text": "Invented.", "effect": "forbid", "action": "enter", "when": "state.torch == ''"},
    {"text": "Never true.", "effect": "forbid", "action": "wait", "when": "step < 0"},
]


def score(memory, out):
    """On layouts that training did not have, with other seeds."""
    return mpr.evaluate(Vault(8), "lexical", memory, max_steps=8, seed=5, out=out).won


def test_a_win_is_cut_down_to_what_it_needed():
    episode, _ = play(scripted(["jump", "enter room 2", "wait", "enter room 3", *WIN]))
    moves, spent = shorten(episode, Sessions(Vault(), traits_of(Vault())).replay)
    assert [action for action, _ in moves] == WIN and spent > 0


def test_the_miner_lifts_the_lexical_actor_with_no_model(tmp_path):
    memory = new_memory()
    trained = mpr.train(Vault(5), "lexical", memory, max_steps=8, out=tmp_path / "train")
    assert trained.model_calls == 0 and trained.environment_steps > trained.steps
    assert score(None, tmp_path / "without") <= 12
    assert score(memory, tmp_path / "with") == 24
    for rule in memory.rules("enforced"):
        assert rule.from_miner and rule.actor == "lexical" and rule.episodes
        assert rule.text.startswith(("Prefer ", "Do not "))


@pytest.mark.parametrize(("gem", "room", "words"), [("ruby", 1, "a ruby"), ("opal", 2, "an opal")])
def test_a_mined_rule_gives_a_kind_its_article(gem, room, words):
    visit = Vault().open(f"{gem}-0")
    start = visit.reset().model_dump()
    moves = [(a, visit.step(a).model_dump()) for a in (f"enter room {room}", f"grab {gem} 1")]
    plans = [Trail.walk(task, task, start, moves) for task in ("one", "two")]
    assert f"the object is {words}" in [each.words for each in action_literals("grab", plans, ())]


def test_a_solved_task_is_not_played_again(tmp_path):
    mpr.train(Vault(), "lexical", new_memory(), max_steps=8, out=tmp_path)
    rows = [row for row in Run(tmp_path).rows.values() if row["kind"] == "attempt"]
    for win in (row for row in rows if row["outcome"] == "won"):
        assert win["attempt"] == max(row["attempt"] for row in rows if row["task"] == win["task"])


def test_trials_keep_a_bad_distillers_good_rules_and_drop_the_rest(tmp_path):
    memory, model = new_memory(), scripted(distilled=edits(*BAD, *GOOD))
    options = {"actor_model": "lexical", "mine": False, "max_steps": 8}
    mpr.train(Vault(5), model, memory, out=tmp_path / "train", **options)
    enforced = {rule.text for rule in memory.rules("enforced")}
    assert enforced and enforced <= {rule["text"] for rule in GOOD}
    assert score(memory, tmp_path / "test") == 24


@pytest.mark.parametrize(
    "twins",
    [
        [{"effect": "forbid", "when": when} for when in ("step > 0", "action.repeats == 0")],
        [{"effect": "prefer", "priority": priority} for priority in (45, 27)],
    ],
)
def test_two_wrong_rules_that_hide_each_other_are_both_dropped(twins):
    good = learned(effect="forbid", action="jump")
    wrong = [
        learned(action="grab", **each).model_copy(update={"id": f"wrong-{number}"})
        for number, each in enumerate(twins)
    ]

    def scripted_trial(rules, tasks):
        """Either wrong rule loses the first three tasks. Only the first in the list fires."""
        fired = [good.id, *[rule.id for rule in rules if rule in wrong][:1]]
        return {
            task: Result(task, int(task) > 2 or not fired[1:], 0.5, dict.fromkeys(fired))
            for task in tasks
        }

    best = contend([good, *wrong], [str(number) for number in range(12)], scripted_trial, [])
    assert (best.rules, best.wins) == ([good], 12)


def test_the_cap_on_trials_holds(tmp_path):
    trained = mpr.train(Vault(5), "lexical", new_memory(), max_steps=8, trials=12, out=tmp_path)
    assert 0 < trained.trial_episodes <= 12


def test_in_review_mode_nothing_is_enforced_until_it_is_approved(tmp_path):
    memory = new_memory()
    mpr.train(Vault(5), "lexical", memory, max_steps=8, rounds=3, review=True, out=tmp_path)
    attempts = [episode for episode in Run(tmp_path).episodes() if episode["kind"] == "attempt"]
    assert not memory.rules("enforced")
    assert not any(step["fired"] for episode in attempts for step in episode["steps"])
    assert any(rule.earned for rule in memory.rules("advisory"))


@pytest.mark.parametrize("folder", ["graphs", "nodes", "memory"])
def test_the_learner_knows_no_alfworld_word(folder):
    words = r"(?i)\b(fridge|microwave|sinkbasin|desklamp|countertop|receptacle|heat|cool|mug)\b"
    files = [p for p in (ROOT / folder).rglob("*.*") if p.suffix != ".pyc"]
    assert files and not [path for path in files if re.search(words, path.read_text())]


@pytest.mark.parametrize("replay_safe", [True, False])
def test_a_rule_keeps_its_situation_only_from_a_sandbox(replay_safe):
    memory, vault = new_memory(), Vault()
    vault.replay_safe = replay_safe
    play(scripted(["leave"], distilled=edits(STAY)), memory, environment=vault)
    [rule] = memory.rules()
    assert rule.cue == (("Fetch the ruby, then go.",) if replay_safe else ())
