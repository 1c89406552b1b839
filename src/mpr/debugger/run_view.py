# MOVED
from mpr.debugger.runs import RunView as RunView
