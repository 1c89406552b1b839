"""Wiring only: `agent` plays a task, `training` many in rounds, and `chat` a conversation."""
