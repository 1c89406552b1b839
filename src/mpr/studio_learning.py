"""Studio's `learning`. Its logs are named in mpr.toml, since a form must carry no path."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from langgraph.runtime import get_runtime

from mpr.backtesting import store_of
from mpr.config import DEFAULT_PROFILE, Config, models_from
from mpr.errors import InputError
from mpr.graphs.learning import LearningInput, learning_graph
from mpr.learning import Input, open_chats, prepare, with_journal
from mpr.nodes.learning.context import LearningContext, LearningState, Options
from mpr.records import Json
from mpr.rule import digest

RUNS_OPEN = 4
"""Each holds its logs in memory, and one that breaks off is never finished."""


class StudioLearning:
    def __init__(self, profile: Callable[[str], Config], form: type[Any], runs: Path) -> None:
        self._profile, self._runs = profile, runs
        self._lock = threading.Lock()
        self._open: dict[str, LearningContext] = {}
        self.graph = learning_graph(
            self._context_for, context_schema=form, configure=self._begin, finish=self._finish
        )

    def _begin(self, given: LearningInput) -> LearningState:
        profile = getattr(get_runtime().context, "profile", DEFAULT_PROFILE)
        return {"options": {"profile": profile, "given": dict(given)}}

    def _context_for(self, state: LearningState) -> LearningContext:
        with self._lock:
            if state["run"] not in self._open:
                if len(self._open) >= RUNS_OPEN:
                    self._close(next(iter(self._open)))
                config = self._profile(state["options"]["profile"])
                context = _prepare(config, state["options"]["given"])
                # A client can edit the state, so no part of it is used as a path.
                folder = self._runs / f"studio-learning-{digest(state['run'])[:8]}"
                self._open[state["run"]] = with_journal(context, folder)
            return self._open[state["run"]]

    def _finish(self, state: LearningState) -> LearningState:
        with self._lock:
            self._close(state["run"])
        return {}

    def _close(self, run: str) -> None:
        if (context := self._open.pop(run, None)) and context.journal:
            context.journal.close()


def _prepare(config: Config, given: Json) -> LearningContext:
    """It shares its memory with `chat`, whose conversations are the default logs."""
    namespace = config.namespace or ("chat" if config.chat_tools or config.logs else "shop")
    policy, sentence, schemas = (given.get(n) or None for n in ("policy", "sentence", "schemas"))
    # Text in their place would be taken for a path.
    if not isinstance(schemas, list | None) or any(isinstance(s, str) for s in schemas or ()):
        raise InputError("`schemas` is a list of the tools' JSON schemas.")
    if not isinstance(policy, str | None) or not isinstance(sentence, str | None):
        raise InputError("`policy` and `sentence` are texts.")
    options = Options.of(**{name: given.get(name) for name in ("max_false_blocks", "max_calls")})
    chats = open_chats(models_from(config), config.budget(), config.reply_cache)
    memory = config.but(namespace=namespace).open_memory()
    recorded = store_of(memory)
    if not (config.logs or policy or sentence or (recorded and recorded.holds(namespace))):
        raise InputError(
            "`learning` has no logs. Give it a `policy` or a `sentence`, talk to `chat` first, or "
            'put logs = "examples/logs/generated-shop.jsonl" in mpr.toml and restart the server.'
        )
    logs = config.logs.expanduser() if config.logs else None
    return prepare(Input(logs, policy, sentence, schemas), memory, options, chats)
