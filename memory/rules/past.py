# MOVED
from mpr.conversations.results import result_value as parsed
from mpr.memory.rules.call_facts import KEPT_CHARS as KEPT_CHARS
from mpr.memory.rules.call_facts import Past as Past
from mpr.memory.rules.lookups import Entry as Entry
from mpr.memory.rules.lookups import comparable as comparable
