"""Reading conversations from logs. docs/logs.md describes the formats."""

from mpr.conversations.readers.logs import Entry, Logs, Source, read_logs
from mpr.conversations.readers.messages import events_of
from mpr.conversations.readers.problems import Problem
from mpr.conversations.readers.sources import Place

__all__ = ["Entry", "Logs", "Place", "Problem", "Source", "events_of", "read_logs"]
