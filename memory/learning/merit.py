# MOVED
from mpr.memory.learning.gate import History as History
from mpr.memory.learning.gate import chance as chance
from mpr.memory.learning.gate import summary as summary
