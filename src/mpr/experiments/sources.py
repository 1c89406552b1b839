"""Rules that an arm brings with it: from an existing memory, or from a pack."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from mpr.config import Config
from mpr.errors import InputError
from mpr.experiments.plan import Part, Plan
from mpr.memory.recall.embedding import open_embeddings
from mpr.memory.store.memory import RuleMemory
from mpr.rule import StoredRule
from mpr.spec import MemorySpec

SOURCES = {
    "model": "model-written",
    "mined": "mined",
    "built-in": "built-in",
    "user": "stated by the user",
}


def given_memories(plan: Plan) -> dict[str, RuleMemory]:
    """By arm. All are opened at the start, so that a wrong path does not show hours later."""
    memories: dict[str, RuleMemory] = {}
    for part in plan.parts:
        if part.method.rules in ("memory", "pack"):
            if part.name not in memories:
                memories[part.name] = _open(part, plan.config)
            _refuse_overlap(part, memories[part.name])
    return memories


def blank_memory(config: Config) -> RuleMemory:
    return RuleMemory(embeddings=open_embeddings(config.embedder))


def describe_rules(origin: str, rules: Iterable[StoredRule]) -> str:
    sources = Counter(rule.source for rule in rules if rule.active)
    counts = ", ".join(f"{n} {SOURCES[source]}" for source, n in sorted(sources.items()))
    return f"{origin} ({counts or 'no rules'})"


def _open(part: Part, config: Config) -> RuleMemory:
    method = part.method
    if method.rules == "pack":
        memory = blank_memory(config)
        memory.import_pack(Path(method.path or ""), enforce=method.enforce_pack)
        return memory
    location = method.path or config.memory
    if location is None:
        raise InputError(f"The arm `{part.name}` needs a memory. Pass --memory, or give it a path.")
    return MemorySpec(location, config.namespace or "default", config.embedder, True).open()


def _refuse_overlap(part: Part, memory: RuleMemory) -> None:
    snapshot = memory.snapshot()
    trained_on = {each.task for id_ in snapshot.rules for each in snapshot.evidence(id_)}
    trained_on |= {plan.task for plan in snapshot.plans}
    if both := sorted(trained_on & {task.id for task in part.tasks}):
        raise InputError(
            f"The memory of `{part.name}` was trained on {len(both)} of the test tasks, such as "
            f"`{both[0]}`. Name a memory that was trained on other tasks."
        )
