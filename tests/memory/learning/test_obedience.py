"""An actor that does as its prompt says gives evidence too."""

import re

import pytest
from playing import REFLECTION, STAY, WIN, edits, learned, new_memory, play, role_of, scripted
from scripted import ScriptedModel
from vault import ROOMS, Vault, Visit

import mpr
from mpr.config import Config
from mpr.environment import tasks_of
from mpr.memory.learning.outcomes import needs
from mpr.nodes.context import Context
from mpr.rule import Evidence, Record
from mpr.runs.runner import Runner
from mpr.settings import Settings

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


def test_a_prefer_that_is_obeyed_in_three_wins_is_enforced():
    stored, _ = after_wins(GRAB)
    assert stored.status == "enforced" and "won 3 of 3 tasks" in stored.reason


@pytest.mark.parametrize("world", [Vault, Unlisted])
def test_an_obeyed_forbid_waits_for_the_other_tasks(world):
    stored, missing = after_wins(STAY, world())
    assert stored.status == "advisory" and "plays every task" in missing


def searcher(shuns=""):
    """A scripted actor that looks through the rooms, and never enters the one that it `shuns`."""

    def reply(messages):
        if role_of(messages[0].content) != "actor":
            return REFLECTION if role_of(messages[0].content) == "reflector" else edits()
        seen = " ".join(message.content for message in messages[1:])
        gem = re.search(r"Fetch the (\w+)", seen)[1]
        rooms = [room for room in ROOMS if room != shuns and f"In {room}" not in seen]
        if "You grab" not in seen and f"you see {gem}" in seen:
            return f"Action: grab {gem} 1"
        return f"Action: enter {rooms[0]}" if rooms and "You grab" not in seen else "Action: leave"

    return ScriptedModel(reply=reply)


def history_of(rule, model, way, world, tmp_path):
    """Each status that the rule had. Only the last task has its gem in room 3."""
    world.tasks = lambda: ["jade-1", "jade-2", "opal-0", "opal-2", "ruby-0", "ruby-1", "ruby-2"]
    stored = learned("advisory", **rule)
    memory = new_memory(stored)
    if way == "train":
        models = dict.fromkeys(("actor", "reflector", "distiller"), model)
        context = Context.open(
            Config(), Settings(), environment=world, models=models, memory=memory
        )
        assert Runner(context, tasks_of(world)).play(tmp_path / "run").complete
    else:
        agent = mpr.build_agent(world, model, memory, attempts=1)
        for task in world.tasks():
            agent.invoke({"task": task})
    return [revision.status for revision in memory.snapshot().history(stored.id)]


@pytest.mark.parametrize("way", ["train", "agent"])
@pytest.mark.parametrize("world", [Vault, Unlisted])
def test_an_obeyed_forbid_is_enforced_once_every_task_is_won(way, world, tmp_path):
    assert history_of(STAY, searcher(), way, world(), tmp_path)[-1] == "enforced"


@pytest.mark.parametrize("way", ["train", "agent"])
@pytest.mark.parametrize(("shuns", "end"), [("", "retired"), ("room 3", "advisory")])
def test_a_forbid_that_harms_a_later_task_is_never_enforced(way, shuns, end, tmp_path):
    rule = {"effect": "forbid", "action": "enter", "when": "action.args.place.endsWith('3')"}
    statuses = history_of(rule, searcher(shuns), way, Vault(), tmp_path)
    assert "enforced" not in statuses and statuses[-1] == end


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
