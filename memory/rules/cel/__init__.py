"""The language of conditions: CEL, parsed once, checked against a schema and run within a budget.

docs/conditions.md describes the language, and says why no library runs it.
"""

from mpr.memory.rules.cel.program import Condition, condition
from mpr.memory.rules.cel.scanner import tokens
from mpr.memory.rules.cel.shapes import require
from mpr.memory.rules.cel.values import Unknown

__all__ = ["Condition", "Unknown", "condition", "require", "tokens"]
