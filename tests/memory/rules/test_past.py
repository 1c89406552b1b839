from random import Random

import pytest

from mpr.memory.rules import past
from mpr.memory.rules.past import Entry, Past


def any_entry(random):
    if random.random() < 0.4:
        return Entry(
            {"type": "said", "by": random.choice(["user", "agent", "system"]), "text": "a"}
        )
    status = random.choice(["ok", "ok", "failed", "refused"])
    result = random.choice([None, "x" * random.randrange(40), "x" * 150])
    return Entry({"type": "call", "name": "look", "args": {}, "status": status, "result": result})


@pytest.mark.parametrize("seed", range(20))
def test_a_past_made_in_parts_is_the_past_made_at_once(seed, monkeypatch):
    monkeypatch.setattr(past, "KEPT_CHARS", 100)
    random, entries, grown = Random(seed), [], Past()
    for _ in range(12):
        new = [any_entry(random) for _ in range(random.randrange(4))]
        entries, grown = entries + new, Past(new, grown)
        assert grown == entries and vars(grown) == vars(Past(entries))
