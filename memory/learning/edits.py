# MOVED
from mpr.memory.learning.distillation import MAX_EDITS as MAX_EDITS
from mpr.memory.learning.distillation import read_edits as read_edits
