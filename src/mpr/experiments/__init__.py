"""Experiments: methods played over seeds under one protocol, and the statistics of their runs."""
