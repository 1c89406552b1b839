"""Mining rules for tool calls from judged conversations, with no model. See docs/mining.md."""

from mpr.memory.mining.logs.search import mine_logs

__all__ = ["mine_logs"]
