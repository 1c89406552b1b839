# MOVED
from mpr.memory.learning.reflection import Background as Background
from mpr.memory.learning.reflection import render as render
