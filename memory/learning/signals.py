# MOVED
from mpr.memory.learning.reflection import cycle_length as cycle_length
from mpr.memory.learning.reflection import signals_of as signals_of
from mpr.memory.learning.reflection import HINTS as HINTS
