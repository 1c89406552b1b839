"""Reading conversations from logs. docs/logs.md describes the formats."""

from mpr.conversations.readers.messages import events_of

__all__ = ["events_of"]
