"""The generated worlds, and the score of what is mined from them. A scripted actor plays."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def worlds(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("worlds")


@pytest.mark.parametrize("domain", ["billing", "helpdesk", "rentals"])
def test_a_seed_fixes_a_world_whose_tickets_can_all_be_passed(worlds, domain):
    world, again = worlds.World(domain, 0), worlds.World(domain, 0)
    assert worlds.scripted_run(world, "a")[0] == worlds.scripted_run(again, "a")[0]
    tickets = [world.ticket(str(n)) for n in range(100)]
    assert 30 < sum(map(world.touches, tickets)) < 70
    for ticket in tickets:
        desk = worlds.Desk(world, ticket, worlds.LOGGED_AT)
        for call in worlds.scripted_calls(desk, worlds.random.Random(0), care=1):
            desk.call(*call)
        assert desk.passed, ticket.text


def test_the_rules_of_a_small_world_are_learned_from_its_logs(worlds):
    mined_worlds = importlib.import_module("mined_worlds")
    result = mined_worlds.measure(worlds.World("billing", 0, 2), 200, 0.05, 100)
    assert result["missed"] == [] and result["passed_blocked"] == 0
    assert result["breaches_stopped"] == result["breaches"] > 10
