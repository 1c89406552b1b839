"""Guarding, recording and learning from an agent that calls tools, whatever its framework."""
