# MOVED
from mpr.studio import HOME as HOME
from mpr.studio import DEFAULT_MEMORY as DEFAULT_MEMORY
from mpr.studio import NO_MODEL as NO_MODEL
from mpr.studio import open_chat_profile as open_chat_profile
