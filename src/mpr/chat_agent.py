# MOVED
from mpr.integrations.agent import create_agent as create_agent
