# MOVED
from mpr.memory.store.memory import MAX_STALE as MAX_STALE
