"""Rules for any `create_agent` agent."""

from mpr.middleware.hooks import RuleMiddleware

__all__ = ["RuleMiddleware"]
