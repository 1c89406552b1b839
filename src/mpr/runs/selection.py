# MOVED
from mpr.runs.runner import select_tasks as select_tasks
