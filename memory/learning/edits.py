# MOVED
from mpr.memory.learning.distillation import MAX_EDITS as MAX_EDITS
