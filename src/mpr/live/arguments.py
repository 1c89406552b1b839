# MOVED
from mpr.conversations.values import Uncheckable as Uncheckable
from mpr.guard.arguments import describe as describe
from mpr.guard.arguments import received as received
from mpr.guard.arguments import tools_of as tools_of
