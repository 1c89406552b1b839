"""An actor that does as its prompt says gives evidence too."""

import pytest
from playing import STAY, WIN, learned, new_memory, play, scripted
from vault import Vault, Visit

from mpr.memory.learning.outcomes import needs
from mpr.rule import Evidence, Record

GRAB = {"text": "Grab the gem.", "effect": "prefer", "action": "grab"}


class Unlisted(Vault):
    def open(self, task):
        return UnlistedVisit(task, self.executed)


class UnlistedVisit(Visit):
    def see(self, text, **fields):
        return super().see(text, **fields).model_copy(update={"actions": None})


def after_wins(rule, world=None, first=(), **settings):
    """The rule, and what it needs, after three tasks were won at the first attempt."""
    stored = learned("advisory", **rule)
    memory = new_memory(stored)
    for shift in range(3):
        moves = [*(first if shift == 0 else ()), f"enter room {shift + 1}", *WIN[1:]]
        episode, _ = play(scripted(moves), memory, f"ruby-{shift}", world, **settings)
        assert episode["outcome"] == "won"
    stored = memory.get(stored.id)
    return stored, " ".join(needs(stored, memory.snapshot().evidence(stored.id)))


@pytest.mark.parametrize(("rule", "world"), [(STAY, Vault), (GRAB, Vault), (STAY, Unlisted)])
def test_a_rule_that_is_obeyed_in_three_wins_is_enforced(rule, world):
    stored, _ = after_wins(rule, world())
    assert stored.status == "enforced" and "won 3 of 3 tasks" in stored.reason


@pytest.mark.parametrize("world", [Vault, Unlisted])
@pytest.mark.parametrize(
    "rule",
    [
        STAY | {"when": "step > 900"},
        STAY | {"when": "'opal' in words"},
        {"effect": "forbid", "action": "grab", "when": "action.kinds.object != 'ruby'"},
        {"effect": "prefer", "when": "step >= 0"},
    ],
)
def test_a_rule_that_never_had_a_say_is_not(rule, world):
    stored, missing = after_wins(rule, world())
    assert (stored.status, stored.wins) == ("advisory", 3) and "in 3 more tasks" in missing


def test_with_no_list_of_actions_one_that_is_never_taken_says_nothing():
    assert after_wins({"effect": "forbid", "action": "jump"}, Unlisted())[0].status == "advisory"


def test_a_rule_that_the_actor_never_read_was_not_obeyed():
    assert after_wins(STAY, guidance=False)[0].status == "advisory"


def test_a_forbid_that_a_win_had_to_break_is_retired():
    stored, _ = after_wins({"effect": "forbid", "action": "enter", "when": "step == 0"})
    assert stored.status == "retired" and "`enter room 1`" in stored.reason


def test_a_prefer_that_the_actor_overruled_and_won_must_fire():
    stored, missing = after_wins(GRAB, first=["enter room 2"])
    assert stored.status == "advisory" and "Obedience does not count" in missing


def test_obedience_enforces_nothing_without_replay_or_under_review():
    real = Vault()
    real.replay_safe = False
    for stored, missing in (after_wins(STAY, real), after_wins(STAY, review=True)):
        assert stored.status == "advisory" and f"mpr rules approve {stored.id}" in missing


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"status": "candidate"}, "An episode in which it applies"),
        ({}, "in 4 more tasks in which it fires or is obeyed. So far: 1 won, 1 lost"),
        ({"environment": "middleware"}, "A person's approval"),
        ({"record": Record()}, "A person's approval"),
        ({"earned": True}, "It has passed its trial"),
        ({"effect": "advise"}, "Nothing, as advice"),
        ({"status": "enforced"}, "On real tools and under --review"),
        ({"status": "enforced", "effect": "prefer", "actor": "a"}, "--trust-rules"),
        ({"status": "enforced", "approved": True}, "Nothing."),
        ({"status": "retired"}, "to be used again"),
    ],
)
def test_every_rule_says_what_it_needs(changes, words):
    rule = learned("advisory", **STAY).model_copy(update=changes)
    evidence = [
        Evidence(episode=str(won), task=str(won), actor="a", won=won, obeyed=True)
        for won in (True, False)
    ]
    assert words in " ".join(needs(rule, evidence))
