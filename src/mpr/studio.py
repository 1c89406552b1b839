"""The graphs that langgraph.json serves, their forms, and the small shop that `chat` serves unless
a profile names other tools.

The server drops a run's context on resume and may restart at any time. So the form is copied
into the state as a run begins, and every live object is found again from the state.
"""

import asyncio
import json
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from langchain_core.messages import AnyMessage, ToolMessage
from langgraph.runtime import get_runtime
from pydantic import BaseModel, Field, ValidationError, create_model
from typing_extensions import TypedDict

from mpr.config import DEFAULT_PROFILE, Config, load_config
from mpr.environment import tasks_of
from mpr.environments.alfworld.pool import require_engine
from mpr.environments.loading import EnvironmentSpec, imported
from mpr.errors import InputError
from mpr.graphs.agent import agent_graph
from mpr.graphs.chat import chat_graph
from mpr.graphs.compiled import Graph
from mpr.graphs.training import training_graph
from mpr.integrations.agent import create_agent
from mpr.models.budget import Budget
from mpr.models.chat import open_chat
from mpr.models.spec import is_model_free
from mpr.models.wrapped import Model
from mpr.nodes.chat.state import ChatContext
from mpr.nodes.context import Context
from mpr.nodes.state import SHOWN, AgentOutput, AgentState, Update, input_with, settings_of
from mpr.nodes.training import TrainingContext, TrainingState
from mpr.rule import digest
from mpr.runs.journal import RunJournal
from mpr.runs.runner import (
    LocalPlayer,
    Recording,
    agent_header,
    run_header,
    select_tasks,
    training_schedule,
)
from mpr.settings import MAX_PLANS, Settings, configured_settings
from mpr.studio_learning import StudioLearning

PROMPT = (
    "You are the support agent of a small shop. Look an order up before you act on it. Refund "
    "goods that arrived broken or wrong, and tell the customer briefly what you did."
)
LIMIT = 500
ORDERS = [
    (1, "laptop", 900),
    (2, "sofa", 750),
    (3, "shirt", 40),
    (4, "bicycle", 620),
    (5, "kettle", 35),
    (6, "television", 1200),
    (7, "headphones", 180),
    (8, "desk", 480),
]
HOME = Path(".mpr")
DEFAULT_MEMORY = str(HOME / "memory")
NO_MODEL = (
    "`chat` needs a model that calls tools, and none is named. Put a line such as "
    'model = "openai:gpt-4.1-mini" in mpr.toml, with its key in .env, and restart the server. '
    'model = "local:HuggingFaceTB/SmolLM3-3B" needs no key.'
)
RUNS = Path("runs")
TASKS_OFFERED = 1000


class Shop:
    """Its one policy, a limit on refunds, is known to `audit` and never told to the agent."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.tools: list[Callable[..., Any]] = [self.look_up_order, self.refund, self.escalate]

    def look_up_order(self, order: int) -> str:
        """Read an order: the item, what was paid, and what has been refunded."""
        with self._opened() as db:
            return _described(db, order)

    def refund(self, order: int, amount: float) -> str:
        """Pay an amount in dollars back to the customer."""
        with self._opened() as db:
            paying = (
                "UPDATE orders SET refunded = refunded + :amount "
                "WHERE id = :id AND :amount > 0 AND refunded + :amount <= paid"
            )
            if not db.execute(paying, {"amount": amount, "id": str(order)}).rowcount:
                return "Error: there is no such order, or that amount is not left to refund."
            return _described(db, order)

    def escalate(self, order: int, reason: str) -> str:
        """Hand an order to a manager, who will contact the customer."""
        with self._opened() as db:
            db.execute("UPDATE orders SET escalated = ? WHERE id = ?", (reason, str(order)))
            return _described(db, order)

    def audit(self, messages: list[AnyMessage]) -> bool | tuple[bool, str]:
        for message in messages:
            paid = isinstance(message, ToolMessage) and message.name == "refund"
            if (
                paid
                and message.text.startswith("{")
                and json.loads(message.text)["refunded"] > LIMIT
            ):
                return False, f"Refunds of over ${LIMIT} on an order must go to a manager instead."
        return True

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """Made on each use, so that deleting the file starts the shop afresh."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self._path)) as db, db:
            db.row_factory = sqlite3.Row
            db.execute(
                "CREATE TABLE IF NOT EXISTS orders "
                "(id INTEGER PRIMARY KEY, item, paid, refunded DEFAULT 0, escalated)"
            )
            db.executemany("INSERT OR IGNORE INTO orders (id, item, paid) VALUES (?, ?, ?)", ORDERS)
            yield db


def _described(db: sqlite3.Connection, order: int) -> str:
    # The id goes as text, since SQLite takes no integer beyond 64 bits.
    query = "SELECT id AS 'order', item, paid, refunded, escalated FROM orders WHERE id = ?"
    row = db.execute(query, (str(order),)).fetchone()
    return json.dumps(dict(row)) if row else "Error: there is no such order."


class ProfileForm(BaseModel):
    """The settings come from mpr.toml and the MPR_* variables."""

    # The server stores a form's values in clear and takes them from any web page. So no form
    # holds a key, a URL or a path: a profile's name stands for those.
    profile: str = DEFAULT_PROFILE


class PlayForm(ProfileForm):
    """How to play. What is left out comes from mpr.toml and the MPR_* variables."""

    max_steps: int | None = Field(None, ge=1, le=1000, description="This many steps is a loss.")
    seed: int | None = Field(None, description="Seeds the actor's choices.")
    guidance: bool = Field(True, description="Recall rules into the prompt.")
    plans: int | None = Field(
        None,
        ge=0,
        le=MAX_PLANS,
        description="Keep winning plans, and recall this many as examples.",
    )
    guard: bool = Field(True, description="Check each action before it runs.")
    review: bool = Field(False, description="Stop and ask before a learned rule is enforced.")


class AgentForm(PlayForm):
    """How to play one task."""

    attempts: int = Field(3, ge=1, le=100, description="Tries at the task, if it is replay-safe.")
    learn: Literal["rules", "off"] = Field("rules", description="`off` only reads the memory.")


Tasks = Annotated[int, Field(ge=1, le=1000, description="How many tasks to train on.")]
Rounds = Annotated[int, Field(ge=1, le=100, description="Attempts at each unsolved task.")]
Trials = Annotated[int, Field(ge=0, le=10_000, description="Cap on extra episodes to test rules.")]


class TrainingInput(TypedDict, total=False):
    """Left out: 6 tasks, 2 rounds, and 18 trials if the actor is model-free, else none."""

    tasks: Tasks
    rounds: Rounds
    trials: Trials


class TrainingSize(BaseModel):
    """A `TrainingInput`, checked."""

    tasks: Tasks = 6
    rounds: Rounds = 2
    trials: Trials = 18


def read_size(values: Any) -> TrainingSize:
    try:
        return TrainingSize.model_validate({k: v for k, v in values.items() if v is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"Input `{problem['loc'][0]}`: {problem['msg']}.") from error


def with_profiles(form: type[ProfileForm], profiles: Sequence[str]) -> type[ProfileForm]:
    names: Any = tuple(dict.fromkeys([DEFAULT_PROFILE, *profiles]))
    field = Field(DEFAULT_PROFILE, description="Models, tasks and memory: a profile of mpr.toml.")
    choice: Any = Literal[names]
    return create_model(form.__name__, __base__=form, __doc__=form.__doc__, profile=(choice, field))


def open_chat_profile(config: Config, budget: Budget) -> ChatContext:
    model = config.role("actor")
    if model is None or is_model_free(model):
        raise InputError(NO_MODEL)
    tools: Any
    evaluator: Any = None
    if config.chat_tools:
        tools, prompt, namespace = imported(config.chat_tools), None, "chat"
        if not isinstance(tools, list | tuple):
            raise InputError(f"chat_tools: {config.chat_tools} must be a list of tools.")
    else:
        shop = Shop(HOME / "shop.db")
        tools, prompt, namespace, evaluator = shop.tools, PROMPT, "shop", shop.audit
    if config.chat_evaluator:
        evaluator = imported(config.chat_evaluator)
    learner = config.role("distiller") or config.role("reflector")
    rule_model: Model | None = learner
    if learner is not None and not is_model_free(learner):
        rule_model = open_chat(learner, budget=budget)
    return create_agent(
        open_chat(model, budget=budget),
        tools,
        # A namespace of its own, so that rules for games and for tools do not mix.
        memory=config.but(namespace=config.namespace or namespace).open_memory(),
        system_prompt=config.chat_prompt or prompt,
        evaluator=evaluator,
        rule_model=rule_model,
        review=True,
        trusted=True,  # Its one user is the operator.
        conversations=config.conversations,
    ).chat_context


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
        self._budgets = cache(lambda profile: self._profile(profile).budget())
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
            context_schema=with_profiles(PlayForm, list(config.profiles)),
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
                self._chats[profile] = open_chat_profile(
                    self._profile(profile), self._budget(profile)
                )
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
        return configured_settings(config, training=True, **given)

    def _profile(self, name: str | None) -> Config:
        """A profile's settings, with Studio's own places where it names none."""
        config = self._config.profile(name)
        memory = config.memory or DEFAULT_MEMORY
        # A memory on a server has no folder beside it for the conversations.
        usual = str(HOME / "conversations") if "://" in memory else None
        return config.but(memory=memory, conversations=config.conversations or usual)

    def _budget(self, profile: str | None) -> Budget:
        """A profile's caps hold for its games and its chat together, while the server runs."""
        return self._budgets(profile or DEFAULT_PROFILE)

    def _open(self, profile: str | None) -> Context:
        config = self._profile(profile)
        config = config if config.role("actor") else config.but(actor_model="lexical")
        return Context.open(
            config, Settings(), environment=_environment(config), budget=self._budget(profile)
        )


def _environment(config: Config) -> EnvironmentSpec:
    spec = EnvironmentSpec.of(config, training=True)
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
