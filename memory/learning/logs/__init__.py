"""Learning from many logged conversations at once. docs/learning.md describes the steps."""
