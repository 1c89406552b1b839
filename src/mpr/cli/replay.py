# MOVED
from mpr.cli.play import app as app
from mpr.cli.play import RunFolder as Run
from mpr.cli.play import EPISODE as EPISODE
from mpr.cli.play import NewRun as NewRun
from mpr.cli.play import fork as fork
from mpr.cli.play import why as why
from mpr.cli.play import live as live
