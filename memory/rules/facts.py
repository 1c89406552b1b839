# MOVED
from mpr.memory.rules.game_facts import Command as Command
from mpr.memory.rules.game_facts import Facts as Facts
from mpr.memory.rules.game_facts import Moment as Moment
from mpr.memory.rules.game_facts import Situation as Situation
from mpr.memory.rules.game_facts import Trail as Trail
from mpr.memory.rules.game_facts import goal_of as goal_of
