# MOVED
from mpr.studio import PROMPT as PROMPT
from mpr.studio import LIMIT as LIMIT
from mpr.studio import ORDERS as ORDERS
from mpr.studio import Shop as Shop
