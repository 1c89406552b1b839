# MOVED
from mpr.debugger.episodes import comparison_text as comparison_text
from mpr.debugger.episodes import finding_text as finding_text
