"""The graphs that langgraph.json serves.

The server drops a run's context on resume and may restart at any time. So the form is copied
into the state as a run begins, and every live object is found again from the state.
"""

import asyncio
import threading
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

from langgraph.runtime import get_runtime

from mpr.config import Config, load_config
from mpr.environment import tasks_of
from mpr.graphs.agent import agent_graph
from mpr.graphs.training import training_graph
from mpr.graphs.unbounded import Graph
from mpr.models.budget import Budget
from mpr.nodes.kit import Kit
from mpr.nodes.state import AgentOutput, AgentState, Update
from mpr.nodes.training.course import Course, TrainingState
from mpr.rule import digest
from mpr.runs.journal import RunJournal
from mpr.runs.players import LocalPlayer
from mpr.runs.recording import Recording, agent_header
from mpr.runs.request import environment_from
from mpr.runs.runner import run_header, training_schedule
from mpr.runs.selection import select_tasks
from mpr.runs.setup import MemorySpec, Setup, models_from
from mpr.settings import Settings, preset_settings
from mpr.studio_forms import (
    DEFAULT_PROFILE,
    AgentForm,
    Form,
    TrainingInput,
    read_size,
    with_profiles,
)

DEFAULT_MEMORY = ".mpr/memory"
RUNS = Path("runs")


async def agent() -> Graph:
    """Play one task, with retries, and learn from it."""
    # The server calls this on its event loop, where reading a file is an error.
    return (await asyncio.to_thread(_studio)).agent


async def training() -> Graph:
    """Play a few tasks in rounds, and learn rules from them."""
    return (await asyncio.to_thread(_studio)).training


@cache
def _studio() -> "Studio":
    return Studio(load_config())


class Studio:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._lock = threading.RLock()
        self._opened = cache(self._open)
        self._kits = lru_cache(maxsize=64)(self._kit)
        self._courses: dict[str, Course] = {}
        self.agent = agent_graph(
            self._kit_for,
            output_schema=AgentOutput,
            context_schema=with_profiles(AgentForm, list(config.profiles)),
            configure=self._begin_agent,
        )
        self.training = training_graph(
            self._course_for,
            input_schema=TrainingInput,
            context_schema=with_profiles(Form, list(config.profiles)),
            configure=self._begin_training,
            finish=self._finish_training,
        )

    def _begin_agent(self) -> Update:
        settings = self._from_form()
        with self._lock:
            folder = _agent_folder(*self._opened(settings.profile))
        return {"settings": settings.as_json(), "folder": str(folder)}

    def _kit_for(self, state: AgentState) -> Kit:
        with self._lock:
            return self._kits(Settings().but(**state["settings"]))

    def _kit(self, settings: Settings) -> Kit:
        setup, kit = self._opened(settings.profile)
        record = Recording(_agent_folder(setup, kit), agent_header(setup, kit))
        own = replace(kit, settings=settings, record=record)
        # An episode whose settings are edited at a stop goes on in the same session.
        own.sessions = kit.sessions
        return own

    def _begin_training(self, given: TrainingInput) -> Update:
        size = read_size(given).model_dump(exclude_unset=True)
        return {"options": {"size": size, "settings": self._from_form().as_json()}}

    def _course_for(self, state: TrainingState) -> Course:
        with self._lock:
            if state["run"] not in self._courses:
                self._courses[state["run"]] = self._course(state)
            return self._courses[state["run"]]

    def _course(self, state: TrainingState) -> Course:
        settings = Settings().but(**state["options"]["settings"])
        size = read_size(state["options"]["size"])
        setup, shared = self._opened(settings.profile)
        kit, limits = replace(shared, settings=settings), {}
        if kit.traits.replay_safe:
            # Trials cost a model's tokens, so a model plays them only when asked to.
            wanted = isinstance(kit.actor, str) or "trials" in size.model_fields_set
            limits = {"rounds": size.rounds, "trials": size.trials if wanted else 0}
        schedule = training_schedule(kit, **limits)
        tasks = select_tasks(tasks_of(kit.environment), size.tasks, seed=settings.seed)
        # A client can edit the state, so no part of it is used as a path.
        folder = RUNS / f"studio-training-{digest(state['run'])[:8]}"
        journal = RunJournal(folder, run_header(setup, kit, tasks, schedule))
        course = Course(kit, LocalPlayer(kit), journal, [task.id for task in tasks], schedule)
        _recover_experience(course, journal)
        return course

    def _finish_training(self, state: TrainingState) -> Update:
        course = self._course_for(state)
        errors = len(state["errors"])
        stop = state["stop"] or (f"An error ended {errors} episodes." if errors else "")
        with self._lock, cast(RunJournal, course.journal) as journal:
            del self._courses[state["run"]]
            journal.note_rules(course.kit.snapshot())
            journal.append({"type": "end", "stop": stop})
        return {"stop": stop}

    def _from_form(self) -> Settings:
        form: Any = get_runtime().context
        given = form.model_dump(exclude_unset=True, exclude_none=True) if form else {}
        config = self._profile(given.setdefault("profile", DEFAULT_PROFILE))
        configured = config.model_dump(include={"max_steps", "seed"}, exclude_none=True)
        return preset_settings(config.preset, training=True).but(**configured | given)

    def _profile(self, name: str | None) -> Config:
        plain = name is None or (name == DEFAULT_PROFILE and name not in self._config.profiles)
        return self._config if plain else self._config.profile(name or "")

    def _open(self, profile: str | None) -> tuple[Setup, Kit]:
        config = self._profile(profile)
        environment = environment_from(config, training=True)
        if not (config.env or config.data or config.split):
            environment = environment.model_copy(update={"env": "practice"})
        models = models_from(config)
        models["actor"] = models["actor"] or "lexical"
        place = config.memory or DEFAULT_MEMORY
        memory = MemorySpec(place, config.namespace or "default", config.embedder)
        setup = Setup(environment, models, memory, reply_cache=config.reply_cache)
        return setup, setup.open(Budget(config.max_tokens, config.max_cost))


def _agent_folder(setup: Setup, kit: Kit) -> Path:
    return RUNS / f"studio-agent-{agent_header(setup, kit)['id']}"


def _recover_experience(course: Course, journal: RunJournal) -> None:
    """After a restart: what the rounds so far had gathered in the server's memory."""
    for key, commit in journal.run.commits.items():
        if key in journal.run.rows:
            course.experience.note(journal.episode(key))
        for plan in commit.get("plans", ()):
            course.experience.add_plan(plan)
        course.experience.trials.update(commit.get("trials", ()))
