"""Studio's `learning`. Its logs are named in mpr.toml, since a form must carry no path."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from langgraph.runtime import get_runtime

from mpr.config import Config
from mpr.conversations.feedback import Feedback
from mpr.conversations.readers import read_logs
from mpr.conversations.store import Conversations, beside
from mpr.errors import InputError
from mpr.graphs.learning import LearningInput, learning_graph
from mpr.learning import open_chats, prepare, with_journal
from mpr.models.budget import Budget
from mpr.nodes.learning.context import LearningContext, LearningState, Options
from mpr.rule import digest
from mpr.spec import MemorySpec, models_from
from mpr.studio_chat import DEFAULT_MEMORY, HOME
from mpr.studio_forms import DEFAULT_PROFILE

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
        limits = {name: given.get(name) for name in LearningInput.__annotations__}
        profile = getattr(get_runtime().context, "profile", DEFAULT_PROFILE)
        return {"options": {"profile": profile, "limits": limits}}

    def _context_for(self, state: LearningState) -> LearningContext:
        with self._lock:
            if state["run"] not in self._open:
                if len(self._open) >= RUNS_OPEN:
                    self._close(next(iter(self._open)))
                config = self._profile(state["options"]["profile"])
                context = _prepare(config, Options.of(**state["options"]["limits"]))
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


def _prepare(config: Config, options: Options) -> LearningContext:
    """It shares its memory with `chat`, whose conversations are the default logs."""
    place = config.memory or DEFAULT_MEMORY
    namespace = config.namespace or ("chat" if config.chat_tools or config.logs else "shop")
    recorded = Conversations(beside(place) or HOME / "conversations").recorded(namespace)
    if config.logs is None and not recorded.days:
        raise InputError(
            "`learning` has no logs. Talk to `chat` first, or put a line such as "
            'logs = "examples/logs/generated-shop.jsonl" in mpr.toml and restart the server.'
        )
    budget = Budget(config.max_tokens, config.max_cost)
    chats = open_chats(models_from(config), budget, config.reply_cache)
    memory = MemorySpec(place, namespace, config.embedder).open()
    logs = read_logs(
        config.logs.expanduser() if config.logs else recorded.folder, feedback=Feedback.of(memory)
    )
    return prepare(logs, memory, options, None, chats)
