# MOVED
from mpr.text import mentions as mentions
from mpr.text import words_of as words_of
