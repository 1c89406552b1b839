# MOVED
from mpr.environments.loading import MAX_OPEN as MAX_OPEN
from mpr.environments.loading import T as T
from mpr.environments.loading import Sessions as Sessions
