# MOVED
from mpr.memory.rules.power import POOR_RATE as POOR_RATE
from mpr.memory.rules.power import SURE as SURE
from mpr.memory.rules.power import benched as benched
from mpr.memory.rules.power import chance_above as chance_above
from mpr.memory.rules.power import is_poor as is_poor
