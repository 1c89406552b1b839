"""Telling operators what happened: in the log, and in LangChain's callbacks, so in traces."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from langchain_core.callbacks import dispatch_custom_event
from langchain_core.runnables.config import var_child_runnable_config

from mpr.conversations.model import ToolCall
from mpr.errors import MprError
from mpr.records import Decision

log = logging.getLogger("mpr.middleware")


class logged:
    """For work whose failure must not fail the host's run."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        ours = isinstance(error, MprError)
        shown = error if ours else repr(error)
        log.warning("Could not %s: %s", self._what, shown, exc_info=not ours)
        return True


@contextmanager
def detached() -> Iterator[None]:
    """Model calls made in here do not inherit the host's callbacks, so none is streamed."""
    token = var_child_runnable_config.set(None)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


def report_held(call: ToolCall, namespace: str) -> None:
    if rejection := call.get("rejection"):
        event = "challenge" if call["status"] == "challenged" else "refusal"
        where = {"tool": call["name"], "call": call["id"], "namespace": namespace}
        _report(event, rule=rejection["rule"], layer=rejection["layer"], **where)


def report_learned(decisions: Sequence[Decision], namespace: str, run_id: str) -> None:
    for decision in decisions:
        _report("rule", **decision, namespace=namespace, run_id=run_id)


def _report(event: str, **fields: object) -> None:
    """The fields hold no argument and no message, since logs are not redacted."""
    data = {"event": event, **fields}
    log.info("%s: %r", event, fields, extra={"mpr": data})
    # It raises outside a LangChain run, where there is no trace to add to.
    with suppress(RuntimeError):
        dispatch_custom_event(f"mpr.{event}", data)
