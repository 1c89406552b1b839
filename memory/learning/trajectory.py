# MOVED
from mpr.memory.learning.reflection import Background as Background
