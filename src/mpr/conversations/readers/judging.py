# MOVED
from mpr.conversations.readers.verdicts import read_verdicts as read_verdicts
