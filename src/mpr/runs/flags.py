# MOVED
from mpr.runs.runner import run_warnings as warnings
from mpr.runs.runner import prepare_run as prepare
