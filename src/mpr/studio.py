"""The graphs that langgraph.json serves.

The server drops a run's context on resume and may restart at any time. So the form is copied
into the state as a run begins, and every live object is found again from the state.
"""

import asyncio
import threading
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

from langgraph.runtime import get_runtime

from mpr.config import Config, load_config
from mpr.environment import tasks_of
from mpr.environments.alfworld.pool import require_engine
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import InputError
from mpr.graphs.agent import agent_graph
from mpr.graphs.chat import chat_graph
from mpr.graphs.compiled import Graph
from mpr.graphs.training import training_graph
from mpr.models.budget import Budget
from mpr.nodes.chat.context import ChatContext
from mpr.nodes.context import Context
from mpr.nodes.state import SHOWN, AgentOutput, AgentState, Update, input_with, settings_of
from mpr.nodes.training.context import TrainingContext, TrainingState
from mpr.rule import digest
from mpr.runs.flags import environment_from
from mpr.runs.journal import RunJournal
from mpr.runs.players import LocalPlayer
from mpr.runs.recording import Recording, agent_header
from mpr.runs.runner import run_header, training_schedule
from mpr.runs.selection import select_tasks
from mpr.settings import Settings, preset_settings
from mpr.spec import AgentSpec, MemorySpec, models_from
from mpr.studio_chat import DEFAULT_MEMORY, open_chat_profile
from mpr.studio_forms import (
    DEFAULT_PROFILE,
    AgentForm,
    Form,
    ProfileForm,
    TrainingInput,
    read_size,
    with_profiles,
)
from mpr.studio_learning import StudioLearning

RUNS = Path("runs")
TASKS_OFFERED = 1000


async def agent() -> Graph:
    """Play one task, with retries, and learn from it."""
    # The server calls this on its event loop, where reading a file is an error.
    return (await asyncio.to_thread(_studio)).agent


async def training() -> Graph:
    """Play a few tasks in rounds, and learn rules from them."""
    return (await asyncio.to_thread(_studio)).training


async def chat() -> Graph:
    """Talk to an agent with tools, which learns rules from its failures."""
    return (await asyncio.to_thread(_studio)).chat


async def learning() -> Graph:
    """Learn rules from logs, and test them on those logs."""
    return (await asyncio.to_thread(_studio)).learning


@cache
def _studio() -> "Studio":
    return Studio(load_config())


class Studio:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._lock = threading.RLock()
        self._opened = cache(self._open)
        self._contexts = lru_cache(maxsize=64)(self._context)
        self._trainings: dict[str, TrainingContext] = {}
        self.agent = agent_graph(
            self._context_for,
            input_schema=input_with(self._task_ids(), TASKS_OFFERED),
            output_schema=AgentOutput,
            shown=SHOWN,
            context_schema=with_profiles(AgentForm, list(config.profiles)),
            configure=self._begin_agent,
        )
        self.training = training_graph(
            self._training_for,
            input_schema=TrainingInput,
            context_schema=with_profiles(Form, list(config.profiles)),
            configure=self._begin_training,
            finish=self._finish_training,
        )
        self._chats: dict[str | None, ChatContext] = {}
        self.chat = chat_graph(
            self._chat_for,
            context_schema=with_profiles(ProfileForm, list(config.profiles)),
            profile=lambda: getattr(get_runtime().context, "profile", DEFAULT_PROFILE),
            name="chat",
        )
        form = with_profiles(ProfileForm, list(config.profiles))
        self.learning = StudioLearning(self._profile, form, RUNS).graph

    def _chat_for(self, profile: str | None) -> ChatContext:
        with self._lock:
            if profile not in self._chats:
                self._chats[profile] = open_chat_profile(self._profile(profile))
            return self._chats[profile]

    def _task_ids(self) -> list[str]:
        ids: list[str] = []
        profiles = map(self._profile, [DEFAULT_PROFILE, *self._config.profiles])
        for spec in dict.fromkeys(map(_environment, profiles)):
            # A broken profile must not stop the others. It says what is wrong when it is run.
            with suppress(Exception):
                ids += [task.id for task in tasks_of(spec.load())]
        return list(dict.fromkeys(ids))

    def _begin_agent(self) -> Update:
        settings = self._from_form()
        with self._lock:
            folder = _agent_folder(self._opened(settings.profile))
        return {"settings": settings.as_json(), "folder": str(folder)}

    def _context_for(self, state: AgentState) -> Context:
        with self._lock:
            return self._contexts(settings_of(state))

    def _context(self, settings: Settings) -> Context:
        context = self._opened(settings.profile)
        record = Recording(_agent_folder(context), agent_header(context))
        own = replace(context, settings=settings, record=record)
        # An episode whose settings are edited at a stop goes on in the same session.
        own.sessions = context.sessions
        return own

    def _begin_training(self, given: TrainingInput) -> TrainingState:
        size = read_size(given).model_dump(exclude_unset=True)
        return {"options": {"size": size, "settings": self._from_form().as_json()}}

    def _training_for(self, state: TrainingState) -> TrainingContext:
        with self._lock:
            if state["run"] not in self._trainings:
                self._trainings[state["run"]] = self._open_training(state)
            return self._trainings[state["run"]]

    def _open_training(self, state: TrainingState) -> TrainingContext:
        settings = Settings.from_json(state["options"]["settings"])
        size = read_size(state["options"]["size"])
        shared = self._opened(settings.profile)
        context, limits = replace(shared, settings=settings), {}
        if context.traits.replay_safe:
            # Trials cost a model's tokens, so a model plays them only when asked to.
            wanted = isinstance(context.actor, str) or "trials" in size.model_fields_set
            limits = {"rounds": size.rounds, "trials": size.trials if wanted else 0}
        schedule = training_schedule(context, **limits)
        tasks = select_tasks(tasks_of(context.environment), size.tasks, seed=settings.seed)
        # A client can edit the state, so no part of it is used as a path.
        folder = RUNS / f"studio-training-{digest(state['run'])[:8]}"
        journal = RunJournal(folder, run_header(context, tasks, schedule))
        training = TrainingContext(
            context, LocalPlayer(context), journal, [task.id for task in tasks], schedule
        )
        _recover_experience(training, journal)
        return training

    def _finish_training(self, state: TrainingState) -> TrainingState:
        training = self._training_for(state)
        errors = len(state["errors"])
        stop = state["stop"] or (f"An error ended {errors} episodes." if errors else "")
        with self._lock, cast(RunJournal, training.journal) as journal:
            del self._trainings[state["run"]]
            journal.note_rules(training.agent.snapshot())
            journal.append({"type": "end", "stop": stop})
        return {"stop": stop}

    def _from_form(self) -> Settings:
        form: Any = get_runtime().context
        given = form.model_dump(exclude_unset=True, exclude_none=True) if form else {}
        config = self._profile(given.setdefault("profile", DEFAULT_PROFILE))
        configured = config.model_dump(include={"max_steps", "seed", "plans"}, exclude_none=True)
        return preset_settings(config.preset, training=True).but(**configured | given)

    def _profile(self, name: str | None) -> Config:
        plain = name is None or (name == DEFAULT_PROFILE and name not in self._config.profiles)
        return self._config if plain else self._config.profile(name or "")

    def _open(self, profile: str | None) -> Context:
        config = self._profile(profile)
        models = models_from(config)
        models["actor"] = models["actor"] or "lexical"
        place = config.memory or DEFAULT_MEMORY
        memory = MemorySpec(place, config.namespace or "default", config.embedder)
        spec = AgentSpec(_environment(config), models, memory, reply_cache=config.reply_cache)
        return Context.open(spec, Budget(config.max_tokens, config.max_cost))


def _environment(config: Config) -> EnvironmentSpec:
    spec = environment_from(config, training=True)
    if config.env or config.data or config.split:
        return spec
    try:
        require_engine()
    except InputError:
        return spec.model_copy(update={"env": "mpr.environments.mailroom:Mailroom"})
    return spec.model_copy(update={"env": "practice"})


def _agent_folder(context: Context) -> Path:
    return RUNS / f"studio-agent-{agent_header(context)['id']}"


def _recover_experience(training: TrainingContext, journal: RunJournal) -> None:
    """After a restart: what the rounds so far had gathered in the server's memory."""
    for key, commit in journal.run.commits.items():
        if key in journal.run.rows:
            training.experience.note(journal.episode(key))
        for plan in commit.get("plans", ()):
            training.experience.add_plan(plan)
        training.experience.trials.update(commit.get("trials", ()))
