"""Learning rules about tool calls and replies. docs/learning.md describes the steps."""
