"""What the `mpr rules` commands share: their flags, opening a memory, and a rule in one line."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mpr.errors import InputError
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.memory.rules.vocabulary import Vocabulary
    from mpr.memory.store.memory import RuleMemory
    from mpr.rule import StoredRule

Memory = Annotated[str | None, typer.Option(help="The memory's folder, or a Chroma server's URL.")]
Namespace = Annotated[str | None, typer.Option(help="A separate set of rules in the memory.")]
Conversations = Annotated[
    str | None,
    typer.Option(
        help="The agent's `conversations=`, if it gave one: a folder or a PostgreSQL URL."
    ),
]
Env = Annotated[str | None, typer.Option(help="Check names against this environment.")]
Data = Annotated[str | None, typer.Option(help="The environment's data.")]
Id = Annotated[str, typer.Argument(help="A rule's id, or its first characters.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
By = Annotated[str | None, typer.Option(help="Who decides. Default: your login name.")]


def open_memory(
    memory: str | None,
    namespace: str | None,
    *,
    frozen: bool = False,
    create: bool = False,
    embeds: bool = False,
    conversations: str | None = None,
) -> "RuleMemory":
    """Only a command that `embeds` new text, or may `create` a memory, needs an embedder."""
    from mpr.config import load_config
    from mpr.memory.recall.embedding import open_embeddings
    from mpr.memory.store.memory import RuleMemory

    config = load_config({"memory": memory, "namespace": namespace, "conversations": conversations})
    if config.memory is None:
        raise InputError("Name the memory: --memory FOLDER, MPR_MEMORY, or memory in mpr.toml.")
    store = RuleMemory(
        config.memory,
        namespace="default" if config.namespace is None else config.namespace,
        embeddings=open_embeddings(config.embedder) if create or embeds else None,
        frozen=frozen,
        database=config.conversations,
    )
    if not create:
        store.require()
    return store


def vocabulary_of(
    env: str | None, data: str | None, rules: Sequence["StoredRule"] = ()
) -> "Vocabulary | None":
    """The names of --env, or else of the built-in environment if the rules are all from it."""
    if env is None and {rule.environment for rule in rules} - {""} != {"alfworld"}:
        return None
    from mpr.config import load_config
    from mpr.environments.loading import vocabulary_for

    folder = load_config({"data": data}).data
    return vocabulary_for(env, str(folder) if folder else None)


def names_for(
    store: "RuleMemory", schemas: Path | None, game: "Vocabulary | None"
) -> "Vocabulary | None":
    """An environment's names, or else those of the tools that are given or remembered."""
    from mpr.backtesting import known_tools
    from mpr.memory.rules.vocabulary import Vocabulary

    tools = {} if game else known_tools(store, schemas)
    return Vocabulary.of_tools(tools) if tools else game


def remember_schemas(store: "RuleMemory", schemas: Path | None) -> None:
    from mpr.conversations.readers import read_schemas
    from mpr.memory.learning.calls.corpus import without_examples

    if schemas is not None:
        store.remember_tools(without_examples(read_schemas(schemas)))
        store.close()  # It waits until a server has them.


def logic(rule: "StoredRule") -> str:
    action = rule.action or ("any action" if rule.executable else "")
    when = f"when {rule.when}" if rule.when else ""
    priority = f"(priority {rule.priority})" if rule.priority else ""
    return one_line(f"{rule.effect} {action} {when} {priority}")


def count_rules(count: int) -> str:
    return f"{count} rule{'' if count == 1 else 's'}"
