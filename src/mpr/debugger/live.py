# MOVED
from mpr.debugger.steps import converse as converse
