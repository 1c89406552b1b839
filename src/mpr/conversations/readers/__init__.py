"""Reading conversations from messages, logs and traces. docs/logs.md describes the formats."""

from mpr.conversations.readers.files import Problem
from mpr.conversations.readers.logs import Entry, Logs, Source, read_logs, summary_of
from mpr.conversations.readers.messages import events_of
from mpr.conversations.readers.records import Place
from mpr.conversations.readers.tools import read_schemas
from mpr.conversations.readers.verdicts import read_verdicts

__all__ = [
    "Entry",
    "Logs",
    "Place",
    "Problem",
    "Source",
    "events_of",
    "read_logs",
    "read_schemas",
    "read_verdicts",
    "summary_of",
]
