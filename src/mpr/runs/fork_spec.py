# MOVED
from mpr.runs.fork import BUILT_IN as BUILT_IN
from mpr.runs.fork import SAMPLING as SAMPLING
from mpr.runs.fork import ForkSpec as ForkSpec
from mpr.runs.fork import fork_spec_of as fork_spec_of
