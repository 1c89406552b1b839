# MOVED
from mpr.runs.folder import Summary as Summary
from mpr.runs.folder import summarize as summarize
