# MOVED
from mpr.memory.rules.call_facts import CallFacts as Scene
from mpr.memory.rules.call_facts import calls_of as scenes_of
