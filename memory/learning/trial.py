# MOVED
from mpr.memory.learning.trials import OutOfTrials as OutOfTrials
from mpr.memory.learning.trials import Result as Result
from mpr.memory.learning.trials import Results as Results
