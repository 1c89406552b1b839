"""Choosing the rules that enter a prompt."""
