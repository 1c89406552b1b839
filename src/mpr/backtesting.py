"""`mpr.backtest`: what rules would have done on logs, or on the turns that were recorded."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mpr.conversations.model import REPLY, Conversation, FailureTest, Tool
from mpr.conversations.readers import Logs, Source, read_logs, read_schemas
from mpr.conversations.store import ConversationStore, store_for
from mpr.errors import InputError
from mpr.memory.learning.backtest import Backtest, BlockedCall, Reading, Standing, TestedRule
from mpr.memory.learning.ledger import Ledger
from mpr.memory.rules.conditions import STOPPING
from mpr.memory.rules.examples import broken_examples
from mpr.memory.rules.vocabulary import Vocabulary, check_rule
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.packs import read_pack
from mpr.rule import Record, StoredRule
from mpr.text import one_line

Schemas = str | Path | Sequence[Any]
"""A JSON file of tools, or the tools themselves, as schemas or functions."""


class Tested(Reading):
    """What `mpr rules test` gives back. It is plain JSON."""

    conversations: int
    calls: int
    unjudged: int
    rules: list[TestedRule]
    together: Standing
    blocks: list[BlockedCall]
    cannot_tell: list[BlockedCall]
    """Calls whose record lacks a fact that the rule reads."""
    examples: int
    broken_examples: list[str]
    invalid: list[str]
    """What is wrong with each rule that names a tool or an argument that does not exist."""
    names_checked: bool
    """False if no schema and no log says which tools there are."""
    never_called: list[str]
    """The tools that rules name and the logs never call."""


def backtest(
    logs: Source | None,
    memory: RuleMemory | str | Path,
    *,
    schemas: Schemas | None = None,
    verdicts: str | Path | None = None,
    score: str | None = None,
    redact: Callable[[str], str] | None = None,
    failed: FailureTest | None = None,
) -> Tested:
    """Try every active rule that can block, approved or not, on the logs and on its own examples.

    `memory` may be a pack's file. Names are checked by `schemas` and by those that the memory
    remembers. It calls no model and writes nothing. The other arguments are those of `read_logs`.
    """
    if not isinstance(memory, RuleMemory) and is_pack(memory):
        packed = read_pack(Path(memory).expanduser()).rules
        rules = [rule for rule in packed if rule.status != "retired" and rule.effect in STOPPING]
        store, tested = None, Backtest({rule.id: rule for rule in rules})
    else:
        store = memory if isinstance(memory, RuleMemory) else RuleMemory(memory, frozen=True)
        store.require()
        snapshot = store.snapshot()
        rules = Ledger(snapshot).stopping
        tested = Backtest({rule.id: rule for rule in rules}, snapshot.marks)
    tools, read = known_tools(store, schemas), None
    described: dict[str, Tool] = {}
    if logs is not None:
        options = {"verdicts": verdicts, "score": score, "redact": redact, "failed": failed}
        described = _add_all(tested, read := open_logs(logs, store, schemas, **options))
    vocabulary = _vocabulary(tools, described, tested.tried)
    named = {name for rule in rules for name in rule.actions}
    return Tested(
        conversations=len(tested.runs),
        calls=tested.calls,
        unjudged=sum(run.passed is None for run in tested.runs.values()),
        rules=tested.with_standing(rules),
        together=tested.standing(*tested.rules),
        blocks=[each for blocked in tested.blocks.values() for each in blocked],
        cannot_tell=[each for doubts in tested.cannot_tell.values() for each in doubts],
        examples=sum(len(rule.blocks) + len(rule.allows) for rule in rules),
        broken_examples=[_of(rule, each) for rule in rules for each in broken_examples(rule)],
        invalid=list(_invalid(rules, vocabulary)),
        names_checked=vocabulary is not None,
        never_called=sorted(named - tested.tried.keys()) if tested.runs else [],
        **reading_of(read),
    )


def retest(
    memory: RuleMemory,
    rule: StoredRule,
    logs: Source | None = None,
    schemas: Schemas | None = None,
    **options: Any,
) -> Record | None:
    """A rule's record on logs, or else on a sample of the recorded turns, if there are any.

    The `options` are those of `read_logs`. A name that the logs show to be misspelt is refused.
    """
    tested = Backtest({rule.id: rule}, memory.snapshot().marks)
    if logs is not None:
        described = _add_all(tested, read := open_logs(logs, memory, schemas, **options))
        reading_of(read)
        check_rule(rule, _vocabulary(known_tools(memory, schemas), described, tested.tried))
    elif (store := store_of(memory)) and store.exists:
        _add_all(tested, store.sample(memory.namespace, rule.actions))
    return tested.record(rule.id) if tested.runs and tested.rules else None


def is_pack(path: str | Path) -> bool:
    return Path(path).suffix.lower() in (".yaml", ".yml") and not Path(path).is_dir()


def store_of(memory: RuleMemory) -> ConversationStore | None:
    return store_for(memory.location, memory.database)


def open_logs(
    logs: Source, memory: RuleMemory | None, schemas: Schemas | None = None, **options: Any
) -> Logs:
    """With the verdicts that people gave them in this memory."""
    store = memory and store_of(memory)
    feedback = store.log_verdicts(memory.namespace) if memory and store else None
    if not isinstance(schemas, str | Path | None):
        schemas = [{"name": name, **tool} for name, tool in _tools_in(schemas).items()]
    database = memory.database if memory else None
    return read_logs(logs, schemas=schemas, feedback=feedback, conversations=database, **options)


def known_tools(memory: RuleMemory | None, schemas: Schemas | None) -> dict[str, Tool]:
    remembered = memory.tools() if memory else {}
    given = {} if schemas is None else _tools_in(schemas)
    return remembered | {name: remembered.get(name, tool) | tool for name, tool in given.items()}


def reading_of(logs: Logs | None) -> Reading:
    """Once they have been read. Logs that hold no conversation are refused."""
    if logs is None:
        return Reading(skipped=0, problem_count=0, problems=[])
    if not logs.count:
        why = str(logs.problems[0]) if logs.problems else "See docs/logs.md for their formats."
        raise InputError(f"No conversation could be read from the logs. {why}")
    problems = list(map(str, logs.problems))
    return Reading(skipped=logs.skipped, problem_count=logs.problem_count, problems=problems)


def _tools_in(schemas: Schemas) -> dict[str, Tool]:
    if isinstance(schemas, str | Path) or all(isinstance(each, dict) for each in schemas):
        return read_schemas(schemas)
    from mpr.guard.arguments import tools_of  # It imports LangChain, which takes a second.

    return tools_of(schemas)


def _add_all(tested: Backtest, conversations: Iterable[Conversation]) -> dict[str, Tool]:
    """It returns the tools that they describe. Where two differ, any argument fits."""
    tools: dict[str, Tool] = {}
    for conversation in conversations:
        tested.add(conversation)
        for name, tool in conversation.get("tools", {}).items():
            if tools.setdefault(name, tool)["parameters"] != tool["parameters"]:
                tools[name] = Tool(description="", parameters={})
    return tools


def _vocabulary(
    known: Mapping[str, Tool], described: Mapping[str, Tool], called: Iterable[str]
) -> Vocabulary | None:
    """A tool that the logs call exists, though nothing may describe it. Logs alone may not show
    every tool, so by them a tool's name is refused only if it looks like a slip."""
    others = {name: Tool(description="", parameters={}) for name in called if name != REPLY}
    tools = {**others, **described, **known}
    return Vocabulary.of_tools(tools, complete=bool(known)) if tools else None


def _invalid(rules: Iterable[StoredRule], vocabulary: Vocabulary | None) -> Iterator[str]:
    for rule in rules:
        try:
            check_rule(rule, vocabulary)
        except InputError as error:
            yield _of(rule, str(error))


def _of(rule: StoredRule, problem: str) -> str:
    """With the rule's words, since a pack's file has no ids."""
    return f'{rule.id}: {problem} The rule is "{one_line(rule.text, 80)}"'
