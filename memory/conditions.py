"""The path at which the first release had `condition`."""

from mpr.memory.rules.cel import condition

__all__ = ["condition"]
