# MOVED
from mpr.runs.fork import Replayer as Replayer
