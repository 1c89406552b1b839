# MOVED
from mpr.memory.learning.gate import History as History
from mpr.memory.learning.gate import chance as chance
from mpr.memory.learning.gate import summary as summary
from mpr.memory.learning.gate import MAX_FALSE_BLOCKS as MAX_FALSE_BLOCKS
from mpr.memory.learning.gate import outweighs as outweighs
from mpr.memory.learning.gate import weight as weight
