# MOVED
from mpr.cli.doctor import data_app as app
from mpr.cli.doctor import Data as Data
from mpr.cli.doctor import download as download
from mpr.cli.doctor import check as check
