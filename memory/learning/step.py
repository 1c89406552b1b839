# MOVED
from mpr.memory.learning.outcomes import learn_from as learn_from
