# MOVED
from mpr.runs.folder import FINDING_FORMAT as FORMAT
from mpr.runs.folder import FINDING as FINDING
from mpr.runs.folder import WINNER as WINNER
from mpr.runs.folder import LossCause as Cause
from mpr.runs.folder import Tried as Tried
from mpr.runs.folder import WhyFinding as Finding
from mpr.runs.folder import home_of as home_of
from mpr.runs.folder import fingerprint as fingerprint
from mpr.runs.folder import write_finding as write_finding
from mpr.runs.folder import read_finding as read_finding
