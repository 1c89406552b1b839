"""The training graph's state, context and nodes.

A round lines up the tasks, plays them and commits what they gave. `study` does what needs many
episodes, and is the only place that plays extra ones.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Protocol
from uuid import uuid4

from typing_extensions import TypedDict

from mpr.errors import EpisodeError
from mpr.memory.learning.gate import Gate
from mpr.memory.learning.ledger import Commit, Ledger
from mpr.memory.learning.outcomes import evidence_of, learn_from, recheck, weigh_obedience
from mpr.memory.learning.reflection import Background
from mpr.memory.learning.trials import OutOfTrials, Result, Results, Study
from mpr.memory.mining.experience import Experience
from mpr.memory.mining.exploration import explore
from mpr.memory.mining.miner import mine
from mpr.memory.mining.plans import shorten
from mpr.memory.rules.game_facts import Trail
from mpr.memory.rules.power import in_order, policy_for
from mpr.memory.rules.vocabulary import Vocabulary
from mpr.memory.store.snapshot import Snapshot
from mpr.nodes.commit import with_lesson
from mpr.nodes.context import Context
from mpr.nodes.distiller import compares
from mpr.nodes.review import ask_person
from mpr.nodes.state import Job
from mpr.records import Decision, Episode, Json
from mpr.rule import StoredRule, digest
from mpr.settings import SavedSettings, Schedule, Settings

ERRORS_IN_A_ROW = 5
GOALS_SHOWN, WINS_SHOWN = 14, 6
BEHAVIOUR = {"id", "text", "effect", "action", "when", "priority", "source"}
TRIAL_TASKS = 60
MAX_CYCLES = 3
"""A trial's wins are new plans, which may mine a better list. This bounds that loop."""


Player = Callable[[Iterable[Job]], Iterator[Episode]]
"""Plays jobs, here or on other machines, and yields each episode as it ends."""


class Journal(Protocol):
    """Everything is written here before it takes effect. So a run resumes by starting again and
    taking from the journal whatever is in it."""

    id: str

    def has(self, episode: str) -> bool:
        """Whether the episode was played to its end, with no error."""

    def episode(self, episode: str) -> Episode: ...

    def task_of(self, episode: str) -> str: ...

    def may_have_acted(self, episode: str) -> bool:
        """Whether an unfinished episode may have touched its environment."""

    def began(self, episode: str) -> None: ...

    def add_episode(self, episode: Episode) -> None: ...

    def note_rules(self, snapshot: Snapshot) -> None:
        """Record the rules that the next episodes will see."""

    def commit(self, key: str) -> Json | None: ...

    def add_commit(self, key: str, commit: Mapping[str, Any]) -> None: ...


class TrainingOutput(TypedDict, total=False):
    round: int
    solved: list[str]
    errors: list[str]
    """Tasks that sit out the rest of the run, since an error ended their episode."""
    stop: str
    """Why the run ended early, if it did."""
    decisions: list[Decision]
    """The gate's decisions in the latest round."""


class TrainingOptions(TypedDict):
    size: dict[str, int]
    settings: SavedSettings


class TrainingState(TrainingOutput, total=False):
    run: str
    options: TrainingOptions
    """For whoever builds the `TrainingContext` from the state."""
    queue: list[str]
    played: list[str]
    """This round's finished episodes."""
    committed: int
    reflections: int
    lessons: dict[str, list[str]]


SHOWN = (*TrainingOutput.__annotations__, "queue", "played")
"""What Studio shows. Checkpoints hold the other keys too."""


@dataclass(eq=False)
class TrainingContext:
    agent: Context
    player: Player
    journal: Journal
    tasks: Sequence[str]
    schedule: Schedule
    report: Callable[[str], None] = lambda phase: None
    experience: Experience = field(default_factory=Experience)
    errors: int = 0
    """Episodes in a row that ended in an error."""

    @property
    def settings(self) -> Settings:
        return self.agent.settings

    @property
    def learns_rules(self) -> bool:
        return self.settings.learn == "rules" and self.agent.can_learn

    def goes_on(self, state: TrainingState) -> bool:
        """Whether another round follows the one that has just been played."""
        unsolved = len(self.tasks) - len(state["solved"]) - len(state["errors"])
        return unsolved > 0 and not state["stop"] and state["round"] < self.schedule.rounds


def begin(state: TrainingState) -> TrainingState:
    """Start afresh, since a thread keeps the state of its last run."""
    return {"run": uuid4().hex, "round": 0, "solved": [], "errors": [], "lessons": {}, "stop": ""}


def line_up(state: TrainingState, context: TrainingContext) -> TrainingState:
    """Begin the next round, with each task that is still unsolved."""
    number, out = state["round"] + 1, {*state["solved"], *state["errors"]}
    queue = [task for task in context.tasks if task not in out]
    if context.schedule.reflections is not None:
        # Only the first losses are reflected on, so they must not be the same ones each round.
        Random(f"{context.settings.seed} {number}").shuffle(queue)
    context.report(f"round {number}")
    fresh: TrainingState = {"played": [], "committed": 0, "reflections": 0, "decisions": []}
    return {"round": number, "queue": queue, **fresh}


def play(state: TrainingState, context: TrainingContext) -> TrainingState:
    """Play one wave. Its episodes all see the memory as it was before the first of them began."""
    size = context.schedule.wave if context.learns_rules else len(state["queue"])
    wave, snapshot = state["queue"][:size], context.agent.snapshot()
    index = {task: number for number, task in enumerate(context.tasks, 1)}
    ids = {task: f"{context.journal.id}-{index[task]:03}-{state['round']}" for task in wave}
    context.journal.note_rules(snapshot)
    jobs = (_job(ids[task], task, place, state, context) for place, task in enumerate(wave))
    won, lessons, reflections = {}, dict(state["lessons"]), state["reflections"]
    stops: list[str] = []
    for episode in play_jobs(jobs, context, stops):
        task = episode["task"]
        won[task] = episode["outcome"] == "won"
        reflections += episode["lesson"] is not None
        if notes := with_lesson(lessons.get(task, []), episode):
            lessons[task] = notes
    return {
        "queue": state["queue"][size:],
        "solved": state["solved"] + [task for task in wave if won.get(task)],
        "errors": state["errors"] + [task for task in wave if task not in won],
        "played": state["played"] + [ids[task] for task in wave if task in won],
        "reflections": reflections,
        "lessons": lessons,
        "stop": stops[0] if stops else "",
    }


def play_jobs(jobs: Iterator[Job], context: TrainingContext, stops: list[str]) -> Iterator[Episode]:
    """The jobs' finished episodes, from the journal where it has them. A reason to end the run
    is added to `stops`; episodes in flight still finish."""
    journal, known = context.journal, list[str]()

    def unplayed() -> Iterator[Job]:
        for job in jobs:
            if journal.has(job["id"]):
                known.append(job["id"])
            elif stops:
                continue
            elif context.agent.traits.replay_safe:
                yield job
            elif not journal.may_have_acted(job["id"]):
                journal.began(job["id"])
                yield job

    for episode in context.player(unplayed()):
        journal.add_episode(episode)
        context.errors = context.errors + 1 if episode["outcome"] == "error" else 0
        if episode["outcome"] != "error":
            yield episode
        elif episode["fatal"] or context.errors >= ERRORS_IN_A_ROW:
            stops.append(episode["stop"])
    yield from map(journal.episode, known)


def commit(state: TrainingState, context: TrainingContext) -> TrainingState:
    """Pass the wave's episodes through the gate one by one, in the order of their tasks."""
    decisions = list(state["decisions"])
    # An unfinished wave is not committed: on resume, its other episodes must see the same memory.
    waiting = [] if state["stop"] else state["played"][state["committed"] :]
    for id_ in waiting if context.learns_rules else ():
        episode = context.journal.episode(id_)
        against = episode["lesson"] and episode["lesson"].get("against")
        assert context.agent.memory is not None
        decisions += learn_from(
            episode,
            context.agent.memory,
            context.experience.plans,
            replay_safe=context.agent.traits.replay_safe,
            log=context.journal,
            state_facts=context.agent.traits.state_facts,
            loss=context.journal.episode(against) if against else None,
        ).decisions
        context.experience.note(episode)
    return {"committed": len(state["played"]), "decisions": decisions}


def review(state: TrainingState, context: TrainingContext) -> TrainingState:
    assert context.agent.memory is not None
    return {"decisions": state["decisions"] + ask_person(context.agent.memory, state["decisions"])}


def write(changes: Commit, context: TrainingContext) -> Sequence[Decision]:
    assert context.agent.memory is not None
    context.agent.memory.write(changes.revisions, changes.evidence)
    return changes.decisions


def _job(id_: str, task: str, place: int, state: TrainingState, context: TrainingContext) -> Job:
    schedule, settings, experience = context.schedule, context.settings, context.experience
    attempt = state["round"]
    if schedule.reflections is not None and state["reflections"] + place >= schedule.reflections:
        settings = settings.but(reflect=False)
    if attempt > 1 and schedule.retry_temperature is not None:
        settings = settings.but(temperature=schedule.retry_temperature)
    if attempt == schedule.rounds and settings.learn == "lessons":
        settings = settings.but(reflect=False)  # No later attempt would read it.
    random = Random(f"{settings.seed} {task} {attempt}")
    if schedule.mine and settings.guard and not settings.review:
        settings = _exploring(settings, task, attempt, random, context)
    job = Job(id=id_, task=task, attempt=attempt, settings=settings.as_json())
    job["lessons"] = state["lessons"].get(task, [])
    before = f"{id_.rpartition('-')[0]}-{attempt - 1}"
    if compares(settings, context.agent) and context.journal.has(before):
        job["loss"] = context.journal.episode(before)
    if context.learns_rules and settings.reflect and context.agent.reflector:
        goals = sorted(set(experience.goals.values()) - {experience.goals.get(task)})
        goals = random.sample(goals, min(GOALS_SHOWN, len(goals)))
        job["background"] = Background(goals=goals, wins=experience.examples(WINS_SHOWN))
    return job


def _exploring(
    settings: Settings, task: str, attempt: int, random: Random, context: TrainingContext
) -> Settings:
    """A first attempt explores only once it is plain that the actor is getting nowhere."""
    agent, experience, retry = context.agent, context.experience, attempt > 1
    if not retry and not experience.floundering:
        return settings
    rules = policy_for(agent.snapshot().executable, settings, agent.actor_name, retry).enforced
    if experience.draft:
        own = [rule for rule in rules if rule.approved or not rule.from_miner]
        known = agent.snapshot().rules
        decided = {id_ for id_, rule in known.items() if rule.approved} | {r.id for r in own}
        rules = [*own, *(rule for rule in experience.draft if rule.id not in decided)]
    goal = experience.goals.get(task, "")
    only = explore(rules, experience.plans, experience.habits, task, goal, random)
    return settings.but(only=only)


def study(state: TrainingState, context: TrainingContext) -> TrainingState:
    key, experience = f"round {state['round']}", context.experience
    if recorded := context.journal.commit(key):
        for plan in recorded["plans"]:
            if plan["episode"] not in experience.examined:
                experience.add_plan(plan)
        experience.trials.update(recorded["trials"])
        experience.draft = [StoredRule.model_validate(each) for each in recorded.get("draft", ())]
    else:
        try:
            recorded = _Study(context, key).run(state)
        except EpisodeError as error:
            return {"stop": str(error)}
        context.journal.add_commit(key, recorded)
    return {"decisions": [*state["decisions"], *write(Commit.from_json(recorded), context)]}


class _Study:
    """One study, with what it spent."""

    def __init__(self, context: TrainingContext, name: str) -> None:
        self.context, self.name, self.experience = context, name, context.experience
        self.ledger = Ledger(context.agent.snapshot())
        self.plans: list[Json] = []
        self.replay_steps = 0
        self.results: dict[str, Result] = {}

    def run(self, state: TrainingState) -> Json:
        context, plans = self.context, self.experience.plans
        played, last = state["played"], not context.goes_on(state)
        spent = set(self.experience.trials)
        fresh = self._make_plans(played)
        recheck(self.ledger, (Trail.of(context.journal.episode(id_)) for id_ in played), fresh)
        for _ in range(MAX_CYCLES if context.agent.traits.replay_safe else 0):
            if context.schedule.mine and plans and (fresh or last):
                context.report(f"{self.name}: mining {len(plans)} plans")
                self.experience.draft = mine(plans, self.experience.habits)
            if not last and not self._needs_trial():
                break
            study, draft = self._study(), self.experience.draft
            mined = study.admit(draft) if draft else None
            context.report(f"{self.name}: trying rules")
            if context.settings.guard:
                study.try_rules(mined)
            fresh = self._make_plans([id_ for id_, result in self.results.items() if result.won])
            recheck(self.ledger, fresh, fresh)
            if not fresh:
                break
        if context.agent.traits.replay_safe and not state["errors"]:
            self._weigh_obedience(played, set(state["solved"]))
        return {
            **self.ledger.commit.as_json(),
            "plans": self.plans,
            "draft": [rule.model_dump(include=BEHAVIOUR) for rule in self.experience.draft],
            "trials": sorted(self.experience.trials - spent),
            "replay_steps": self.replay_steps,
        }

    def _weigh_obedience(self, played: Sequence[str], solved: set[str]) -> None:
        agent, journal = self.context.agent, self.context.journal
        if not isinstance(agent.actor, str):  # A model-free actor reads no rule.
            lost = [id_ for id_ in played if journal.task_of(id_) not in solved]
            unsolved = [Trail.of(journal.episode(id_)) for id_ in lost]
            weigh_obedience(self.ledger, unsolved, agent.actor_name, agent.settings.review)

    def _needs_trial(self) -> bool:
        """Retries test a mined list for free, so its trial waits for the last round. It cannot
        where there are no trials, or where a person or another's rule waits for the outcome."""
        context = self.context
        if not context.schedule.mine or not context.schedule.trials or context.settings.review:
            return True
        waiting = (rule for rule in self.ledger.executable if rule.status == "advisory")
        return any(not rule.from_miner and not rule.approved for rule in waiting)

    def _study(self) -> Study:
        context, plans = self.context, self.experience.plans
        start = self.experience.start
        vocabulary = Vocabulary.of(start) if start else Vocabulary()
        where = (context.agent.traits.name, context.agent.actor_name)
        gate = Gate(
            self.ledger,
            vocabulary,
            "mined",
            *where,
            seen_in=[*plans, *self.experience.recent],
            wins=plans,
        )
        # A holder, a challenger and some pruning must all fit under the cap.
        tasks = context.tasks[: min(TRIAL_TASKS, max(1, context.schedule.trials // 3))]
        return Study(gate, tasks, self._play, context.settings.review)

    def _make_plans(self, episodes: Sequence[str]) -> list[Trail]:
        agent, fresh = self.context.agent, []
        for id_ in episodes:
            if not self.experience.wants(self.context.journal.task_of(id_)):
                continue
            episode = self.context.journal.episode(id_)
            if episode["outcome"] != "won":
                continue
            moves = [(step["action"], step["result"]) for step in episode["steps"]]
            if "shortened" in episode:
                moves = episode["shortened"]["moves"]
            elif agent.traits.replay_safe:
                moves, steps = shorten(episode, agent.sessions.replay)
                self.replay_steps += steps
            plan = {"episode": id_, "task": episode["task"], "start": episode["start"]}
            self.plans.append(plan | {"moves": moves})
            fresh.append(self.experience.add_plan(self.plans[-1]))
        return fresh

    def _play(self, rules: Sequence[StoredRule], tasks: Sequence[str]) -> Results:
        context, trials = self.context, self.experience.trials
        only = [rule.model_dump(include=BEHAVIOUR) for rule in in_order(rules)]
        settings = context.settings.but(only=only, learn="off").as_json()
        ids = {task: f"{context.journal.id}-t{digest([only, task])[:10]}" for task in tasks}
        if len(trials | set(ids.values())) > context.schedule.trials:
            raise OutOfTrials
        trials.update(ids.values())
        jobs = (
            Job(id=id_, kind="trial", task=task, settings=settings)
            for task, id_ in ids.items()
            if id_ not in self.results
        )
        stops: list[str] = []
        found = {each["id"]: self._result(each) for each in play_jobs(jobs, context, stops)}
        # In the order asked for, not the order of finishing, so that a run can be repeated.
        self.results |= {id_: found[id_] for id_ in ids.values() if id_ in found}
        if any(id_ not in self.results for id_ in ids.values()):
            raise EpisodeError(stops[0] if stops else "An error ended an episode of a trial.")
        return {task: self.results[id_] for task, id_ in ids.items()}

    def _result(self, episode: Episode) -> Result:
        fired = {id_: each for id_, each in evidence_of(episode) if each.fired}
        used = len(episode["steps"]) / self.context.settings.max_steps
        return Result(episode["id"], episode["outcome"] == "won", used, fired)
