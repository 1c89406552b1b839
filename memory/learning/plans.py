# MOVED
from mpr.memory.learning.outcomes import nearest as nearest
