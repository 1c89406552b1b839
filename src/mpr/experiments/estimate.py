"""What an experiment would cost, before any model is called."""

from collections.abc import Iterator

from pydantic import BaseModel

from mpr.config import ModelConfig
from mpr.experiments.plan import Part, Plan
from mpr.models.spec import IN_PROCESS, MODEL_FREE, provider_of
from mpr.records import Usage, add_usage
from mpr.runs.runner import MODEL_FREE_REFLECTIONS, MODEL_FREE_ROUNDS, MODEL_ROUNDS

# Round guesses, in tokens, for a text game and a model that does not think at length.
OPENING, TURN, REPLY, LEARNER_PROMPT, LEARNER_REPLY = 500, 70, 30, 1500, 200
SHORT_EPISODE, PLAN = 15, 80
ASSUMPTIONS = (
    f"Low: every task is won at once, in {SHORT_EPISODE} steps. High: every attempt is lost at the "
    f"step limit. Both guess {OPENING} tokens of opening prompt, {TURN} more a step and {REPLY} a "
    "reply. Rejected proposals, trials and a model's thinking come on top."
)


class Estimate(BaseModel):
    """One method or training, summed over seeds."""

    phase: str
    method: str
    tasks: int = 0
    low: Usage = add_usage()
    high: Usage = add_usage()


def estimate(plan: Plan) -> list[Estimate]:
    found: dict[tuple[str, str], Estimate] = {}
    for part in plan.parts:
        key = (part.phase, part.name)
        each = found.setdefault(key, Estimate(phase=part.phase, method=part.name))
        each.tasks += len(part.tasks)
        each.low = add_usage(each.low, *_usages(part, losing=False))
        each.high = add_usage(each.high, *_usages(part, losing=True))
    return list(found.values())


def _usages(part: Part, losing: bool) -> Iterator[Usage]:
    settings, free, tasks = part.settings, part.actor in MODEL_FREE, len(part.tasks)
    rounds = (part.rounds or (MODEL_FREE_ROUNDS if free else MODEL_ROUNDS)) if losing else 1
    steps = settings.max_steps if losing else min(SHORT_EPISODE, settings.max_steps)
    recalls = part.method.rules != "none" or part.method.placebo_for or settings.learn == "rules"
    rules = settings.recall_tokens if recalls and settings.guidance else 0
    rules += PLAN * settings.plans
    calls = tasks * rounds * steps * (2 if settings.critique else 1)
    yield _usage(part.models["actor"], calls, OPENING + rules + TURN * (steps - 1) // 2, REPLY)
    prompt = LEARNER_PROMPT + TURN * steps // 2
    if losing and settings.learn == "lessons":
        yield _usage(part.models["reflector"], tasks * (rounds - 1), prompt, LEARNER_REPLY)
    if losing and settings.learn == "rules":
        losses = rounds * (min(tasks, MODEL_FREE_REFLECTIONS) if free else tasks)
        yield _usage(part.models["reflector"], losses, prompt, LEARNER_REPLY)
        yield _usage(part.models["distiller"], losses, prompt, LEARNER_REPLY)


def _usage(model: ModelConfig | None, calls: int, read: int, written: int) -> Usage:
    if model is None or model.model in MODEL_FREE or not calls:
        return add_usage()
    cost = 0.0 if provider_of(model.model) in IN_PROCESS else None
    if model.input_price is not None and model.output_price is not None:
        cost = calls * (read * model.input_price + written * model.output_price) / 1e6
    return Usage(calls=calls, input_tokens=calls * read, output_tokens=calls * written, cost=cost)
