"""Runs: setting them up, playing them, and the folders that record them."""
