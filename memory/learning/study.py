# MOVED
from mpr.memory.learning.trials import Study as Study
