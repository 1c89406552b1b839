"""The training graph's nodes."""
