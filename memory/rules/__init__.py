"""Facts, conditions, the guard, and which rules have which power."""
