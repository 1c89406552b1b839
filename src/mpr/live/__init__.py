"""Guarding, recording and learning from a running agent that calls real tools."""
