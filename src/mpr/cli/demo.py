# MOVED
from mpr.cli.play import TOTALS as TOTALS
from mpr.cli.play import demo as demo
