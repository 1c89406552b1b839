# MOVED
from mpr.memory.rules.action_filter import ActionFilter as Guard
