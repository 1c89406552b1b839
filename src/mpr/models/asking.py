# MOVED
from mpr.models.chat import Prompts as Prompts
from mpr.models.chat import ask as ask
