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
from mpr.nodes.review import ask_person
from mpr.nodes.state import Job, Update
from mpr.nodes.training.course import Course, TrainingState
from mpr.records import Decision, Episode

ERRORS_IN_A_ROW = 5
GOALS_SHOWN, WINS_SHOWN = 14, 6


def begin(state: TrainingState) -> Update:
    """Start afresh, since a thread keeps the state of its last run."""
    return {"run": uuid4().hex, "round": 0, "solved": [], "errors": [], "lessons": {}, "stop": ""}


def line_up(state: TrainingState, course: Course) -> Update:
    """Begin the next round, with each task that is still unsolved."""
    number, out = state["round"] + 1, {*state["solved"], *state["errors"]}
    queue = [task for task in course.tasks if task not in out]
    if course.schedule.reflections is not None:
        # Only the first losses are reflected on, so they must not be the same ones each round.
        Random(f"{course.settings.seed} {number}").shuffle(queue)
    course.report(f"round {number}")
    fresh: Update = {"played": [], "committed": 0, "reflections": 0, "decisions": []}
    return {"round": number, "queue": queue, **fresh}


def play(state: TrainingState, course: Course) -> Update:
    """Play one wave. Its episodes all see the memory as it was before the first of them began."""
    size = course.schedule.wave if course.learns_rules else len(state["queue"])
    wave, snapshot = state["queue"][:size], course.kit.snapshot()
    index = {task: number for number, task in enumerate(course.tasks, 1)}
    ids = {task: f"{course.journal.id}-{index[task]:03}-{state['round']}" for task in wave}
    course.journal.note_rules(snapshot)
    jobs = (_job(ids[task], task, place, state, course) for place, task in enumerate(wave))
    won, lessons, reflections = {}, dict(state["lessons"]), state["reflections"]
    stops: list[str] = []
    for episode in play_jobs(jobs, course, stops):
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


def play_jobs(jobs: Iterator[Job], course: Course, stops: list[str]) -> Iterator[Episode]:
    """The jobs' finished episodes, from the journal where it has them. A reason to end the run
    is added to `stops`; episodes in flight still finish."""
    journal, known = course.journal, list[str]()

    def unplayed() -> Iterator[Job]:
        for job in jobs:
            if journal.has(job["id"]):
                known.append(job["id"])
            elif stops:
                continue
            elif course.kit.traits.replay_safe:
                yield job
            elif not journal.may_have_acted(job["id"]):
                journal.began(job["id"])
                yield job

    for episode in course.player(unplayed()):
        journal.add_episode(episode)
        course.errors = course.errors + 1 if episode["outcome"] == "error" else 0
        if episode["outcome"] != "error":
            yield episode
        elif episode["fatal"] or course.errors >= ERRORS_IN_A_ROW:
            stops.append(episode["stop"])
    yield from map(journal.episode, known)


def commit(state: TrainingState, course: Course) -> Update:
    """Pass the wave's episodes through the gate one by one, in the order of their tasks."""
    decisions = list(state["decisions"])
    # An unfinished wave is not committed: on resume, its other episodes must see the same memory.
    waiting = [] if state["stop"] else state["played"][state["committed"] :]
    for id_ in waiting if course.learns_rules else ():
        episode = course.journal.episode(id_)
        assert course.kit.memory is not None
        decisions += learn_from(
            episode,
            course.kit.memory,
            course.experience.plans,
            replay_safe=course.kit.traits.replay_safe,
            log=course.journal,
        ).decisions
        course.experience.note(episode)
    return {"committed": len(state["played"]), "decisions": decisions}


def review(state: TrainingState, course: Course) -> Update:
    assert course.kit.memory is not None
    return {"decisions": state["decisions"] + ask_person(course.kit.memory, state["decisions"])}


def write(changes: Commit, course: Course) -> Sequence[Decision]:
    assert course.kit.memory is not None
    course.kit.memory.write(changes.revisions, changes.evidence)
    return changes.decisions


def _job(id_: str, task: str, place: int, state: TrainingState, course: Course) -> Job:
    schedule, settings, experience = course.schedule, course.settings, course.experience
    attempt = state["round"]
    if schedule.reflections is not None and state["reflections"] + place >= schedule.reflections:
        settings = settings.but(reflect=False)
    if attempt > 1 and schedule.retry_temperature is not None:
        settings = settings.but(temperature=schedule.retry_temperature)
    if attempt == schedule.rounds and settings.learn == "lessons":
        settings = settings.but(reflect=False)  # No later attempt would read it.
    random = Random(f"{settings.seed} {task} {attempt}")
    if attempt > 1 and schedule.mine and settings.guard and not settings.review:
        rules = policy_for(
            course.kit.snapshot().executable, settings, course.kit.actor_name, True
        ).enforced
        goal = experience.goals.get(task, "")
        settings = settings.but(
            only=explore(rules, experience.plans, experience.habits, goal, random)
        )
    job = Job(id=id_, task=task, attempt=attempt, settings=settings.as_json())
    job["lessons"] = state["lessons"].get(task, [])
    if course.learns_rules and settings.reflect and course.kit.reflector:
        goals = sorted(set(experience.goals.values()) - {experience.goals.get(task)})
        goals = random.sample(goals, min(GOALS_SHOWN, len(goals)))
        job["background"] = Background(goals=goals, wins=experience.examples(WINS_SHOWN))
    return job
