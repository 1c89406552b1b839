"""ALFWorld's text games, played on the official engine in worker processes."""

from mpr.environments.alfworld.games import find_data
from mpr.environments.alfworld.world import AlfWorld

__all__ = ["AlfWorld", "find_data"]
