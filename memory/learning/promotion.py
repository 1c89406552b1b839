# MOVED
from mpr.memory.learning.outcomes import needs as needs
