# MOVED
from mpr.conversations.readers.files import SUFFIXES as SUFFIXES
