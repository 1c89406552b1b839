"""The training graph's nodes for a round: line up the tasks, play them, commit what they gave."""

from collections.abc import Iterator, Sequence
from random import Random
from uuid import uuid4

from mpr.memory.learning.ledger import Commit
from mpr.memory.learning.reflection import Background
from mpr.memory.learning.step import learn_from
from mpr.memory.mining.exploration import explore
from mpr.memory.rules.power import policy_for
from mpr.nodes.commit import with_lesson
from mpr.nodes.distiller import compares
from mpr.nodes.review import ask_person
from mpr.nodes.state import Job
from mpr.nodes.training.context import TrainingContext, TrainingState
from mpr.records import Decision, Episode
from mpr.settings import Settings

ERRORS_IN_A_ROW = 5
GOALS_SHOWN, WINS_SHOWN = 14, 6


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
