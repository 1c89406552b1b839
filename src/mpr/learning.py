"""`mpr.learn`: rules from logs."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

from mpr.backtesting import reading_of, require_conversations
from mpr.conversations.feedback import Feedback
from mpr.conversations.model import FailureTest, begins_with_error
from mpr.conversations.readers import Logs, Source, read_logs
from mpr.errors import EpisodeError, InputError
from mpr.graphs.learning import learning_graph
from mpr.memory.learning.logs.casebook import Casebook
from mpr.memory.learning.reports import Learned
from mpr.memory.store.memory import RuleMemory
from mpr.models.budget import Budget
from mpr.models.chat import Chat, open_chat
from mpr.models.lexical import CHOOSERS
from mpr.models.wrapped import Model, model_name
from mpr.nodes.learning.context import LearningContext, Options
from mpr.records import Role
from mpr.rule import digest
from mpr.runs.journal import RunJournal, new_header
from mpr.text import read_user_file

MAX_POLICY = 200_000
ROLES: tuple[Role, ...] = ("reflector", "distiller")


def learn(
    logs: Source,
    model: Model | None = None,
    memory: RuleMemory | str | Path | None = None,
    *,
    policy: str | Path | None = None,
    tools: str | re.Pattern[str] | None = None,
    max_false_blocks: float | None = None,
    hold_out: float | None = None,
    repairs: int | None = None,
    max_calls: int | None = None,
    max_tokens: int | None = None,
    max_cost: float | None = None,
    out: str | Path | None = None,
    verdicts: str | Path | None = None,
    score: str | None = None,
    redact: Callable[[str], str] | None = None,
    failed: FailureTest = begins_with_error,
) -> Learned:
    """Learn rules from judged logs, and add them to the memory, where they await approval.

    With no model it only mines. `policy` is a text or a `Path`; left out, it is the logs' system
    prompt, and "" shows the model none. The rest are the flags of `mpr learn` and `read_logs`.
    """
    if memory is None:
        raise InputError('Name the memory, as in mpr.learn(logs, model, memory="rules").')
    if isinstance(policy, str) and re.fullmatch(r"\S+\.(md|txt)", policy):
        raise InputError(f"policy= is the policy's text. For a file, pass Path({policy!r}).")
    options = Options.of(
        tools=tools,
        max_false_blocks=max_false_blocks,
        hold_out=hold_out,
        repairs=repairs,
        max_calls=max_calls,
    )
    chats = open_chats(dict.fromkeys(ROLES, model), Budget(max_tokens, max_cost))
    store = memory if isinstance(memory, RuleMemory) else RuleMemory(memory)
    read = read_logs(
        logs,
        verdicts=verdicts,
        score=score,
        redact=redact,
        failed=failed,
        feedback=Feedback.of(store),
    )
    return run(prepare(read, store, options, policy, chats), None if out is None else Path(out))


def writers(models: Mapping[Role, Model | None]) -> dict[Role, Model]:
    """A model that is named for one of the two roles fills both."""
    given = {role: models.get(role) for role in ROLES}
    able = {r: m for r, m in given.items() if m is not None and model_name(m) not in CHOOSERS}
    return {role: able.get(role, next(iter(able.values()))) for role in ROLES} if able else {}


def open_chats(
    models: Mapping[Role, Model | None], budget: Budget, cache: Path | None = None
) -> dict[Role, Chat]:
    return {r: open_chat(model, budget=budget, cache=cache) for r, model in writers(models).items()}


def prepare(
    logs: Logs,
    memory: RuleMemory,
    options: Options,
    policy: str | Path | None,
    chats: dict[Role, Chat],
) -> LearningContext:
    """Read the logs, and refuse what cannot work. Nothing is asked or written yet."""
    if memory.frozen:
        raise InputError("A frozen memory cannot learn. Open it without frozen=True.")
    if isinstance(policy, Path):
        path, policy = policy, read_user_file(policy.expanduser(), MAX_POLICY, "policy").strip()
        if not policy:
            raise InputError(f"The policy {path} is empty. To show none, use --no-policy.")
    casebook = Casebook(logs, options.hold_out)
    require_conversations(logs)
    if not casebook.trails:
        raise InputError(
            f"None of the {logs.count:,} conversations is whole and has a verdict. Give each a "
            "`passed`, or name a feedback score (--score) or a CSV file (--verdicts). "
            + "".join(map(str, logs.problems[:1]))
        )
    text = casebook.system_prompt if policy is None else policy
    context = LearningContext(casebook, reading_of(logs), memory, options, text, chats)
    # A wrong pattern or a broken memory must show before a folder is made or a call is paid for.
    _ = context.named_tools
    context.snapshot.check_embedder()
    return context


def with_journal(context: LearningContext, folder: Path) -> LearningContext:
    """Opening a folder that holds the same run resumes it."""
    identity = {
        "logs": digest([digest(each) for each in context.casebook.conversations.values()])[:16],
        "policy": digest(context.policy)[:16],
        "models": {role: context.chats[role].name if context.chats else None for role in ROLES},
        **context.options.model_dump(mode="json"),
    }
    header = new_header("learn", identity, memory_version=context.snapshot.version)
    return replace(context, journal=RunJournal(folder, header))


def run(context: LearningContext, out: Path | None) -> Learned:
    context = context if out is None else with_journal(context, out)
    try:
        return cast(Learned, learning_graph(lambda _: context).invoke({})["report"])
    except EpisodeError as error:
        if out is None:
            raise
        resume = f"The replies so far are kept. To go on from them, add --out {out}."
        raise type(error)(f"{error} {resume}", error.final) from error
    finally:
        if context.journal:
            context.journal.close()
