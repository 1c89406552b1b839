"""Wiring only: `agent` plays one task, and `training` plays many, in rounds."""
