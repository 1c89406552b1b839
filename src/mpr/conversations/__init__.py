"""Conversations with tool calls: their model, readers, store and redaction."""
