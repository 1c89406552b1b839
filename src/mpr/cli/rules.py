"""`mpr rules`: read and edit a memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mpr.cli.output import print_json, print_table, say
from mpr.errors import InputError
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.memory.rules.facts import Vocabulary
    from mpr.memory.store.memory import RuleMemory
    from mpr.rule import StoredRule

app = typer.Typer(help="Read and edit the rules in a memory.", no_args_is_help=True)

Memory = Annotated[str | None, typer.Option(help="The memory's folder, or a Chroma server's URL.")]
Namespace = Annotated[str | None, typer.Option(help="A separate set of rules in the memory.")]
Env = Annotated[str | None, typer.Option(help="Check names against this environment.")]
Data = Annotated[str | None, typer.Option(help="The environment's data.")]
Id = Annotated[str, typer.Argument(help="A rule's id, or its first characters.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command("list")
def list_rules(
    memory: Memory = None,
    namespace: Namespace = None,
    everything: Annotated[bool, typer.Option("--all", help="Include retired rules.")] = False,
    as_json: Json = False,
) -> None:
    """List the rules."""
    rules = _open(memory, namespace, frozen=True).rules()
    rules = [rule for rule in rules if everything or rule.status != "retired"]
    if as_json:
        print_json([_as_json(rule) for rule in rules])
    elif not rules:
        say("No rules. `mpr train` learns some, and `mpr rules add` states your own.")
    else:
        rows = (
            (r.id, r.status, r.source, f"{r.wins}/{r.wins + r.losses}", f"{r.text}\n{_logic(r)}")
            for r in rules
        )
        print_table("", ("id", "status", "source", "won", "rule"), rows)


@app.command()
def show(id: Id, memory: Memory = None, namespace: Namespace = None, as_json: Json = False) -> None:
    """Show one rule, with its history and evidence."""
    store = _open(memory, namespace, frozen=True)
    rule, snapshot = store.get(id), store.snapshot()
    history, evidence = snapshot.history(rule.id), snapshot.evidence(rule.id)
    if as_json:
        past = [each.model_dump(exclude={"wins", "losses"}) for each in history]
        played = [each.model_dump() for each in evidence]
        print_json(_as_json(rule) | {"history": past, "evidence": played})
        return
    facts = {
        rule.id: rule.text,
        "does": _logic(rule),
        "status": rule.status + (", approved" if rule.approved else ""),
        "source": rule.source,
        "confidence": f"{rule.confidence:.2f} ({rule.wins} won, {rule.losses} lost)",
        "environment": rule.environment,
        "actor": rule.actor,
        "origin": ", ".join(rule.origin),
    }
    for name, value in facts.items():
        if value:
            say(f"{name:<12} {one_line(value)}")
    say("\nHistory")
    for each in history:
        say(f"  {each.revision}. {each.status}: {one_line(each.reason)}")
        if (each.text, _logic(each)) != (rule.text, _logic(rule)):
            say(f"     was: {one_line(each.text)} ({_logic(each)})")
        if each.episodes:
            say(f"     episodes: {one_line(', '.join(each.episodes))}")
    rows = []
    for actor in sorted({each.actor for each in evidence}):
        own = [
            (1, bool(e.won), e.recalled, e.fired, e.shadow) for e in evidence if e.actor == actor
        ]
        rows.append((actor, *map(sum, zip(*own, strict=True))))
    if rows:
        print_table("Evidence", ("actor", "episodes", "won", "recalled", "fired", "shadow"), rows)


@app.command()
def add(
    text: Annotated[str, typer.Argument(help="The rule in words, as the actor will read it.")],
    effect: Annotated[
        str | None,
        typer.Option(help="advise, forbid, ask or prefer. forbid with --action or --when."),
    ] = None,
    action: Annotated[str | None, typer.Option(help="The action or tool it applies to.")] = None,
    when: Annotated[str | None, typer.Option(help="A condition, in CEL.")] = None,
    priority: Annotated[int, typer.Option(help="The highest matching `prefer` decides.")] = 0,
    memory: Memory = None,
    namespace: Namespace = None,
    env: Env = None,
    data: Data = None,
) -> None:
    """State a rule of your own. A `forbid` is a constraint that never yields."""
    from mpr.memory.rules.conditions import check_rule
    from mpr.memory.store.curation import make_rule

    # An unset shell variable must not turn a narrow rule into a broad one.
    if any(value is not None and not value.strip() for value in (action, when)):
        raise InputError("--action or --when is empty. Give it a value, or leave it out.")
    effect = (effect or ("forbid" if action or when else "advise")).lower()
    rule = make_rule(text=text, effect=effect, action=action, when=when, priority=priority)
    store = _open(memory, namespace, create=True)
    check_rule(rule, _vocabulary(env, data))
    _report(store.add(rule))


@app.command()
def approve(id: Id, memory: Memory = None, namespace: Namespace = None) -> None:
    """Vouch for a rule: enforce it if it has an effect, whatever the evidence says."""
    _report(_open(memory, namespace).approve(id))


@app.command()
def retire(
    id: Id,
    reason: Annotated[str, typer.Option(help="Kept in its history.")] = "Retired by the user.",
    memory: Memory = None,
    namespace: Namespace = None,
) -> None:
    """Withdraw a rule. Training never brings it back; `approve` does."""
    _report(_open(memory, namespace).retire(id, reason))


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="The YAML pack to write.")],
    description: Annotated[str, typer.Option(help="What the pack is, and how it was made.")] = "",
    memory: Memory = None,
    namespace: Namespace = None,
) -> None:
    """Write the rules that are not retired to a pack."""
    count = _open(memory, namespace, frozen=True).export_pack(file, description)
    say(f"Wrote {_rules(count)} to {file}.")


@app.command("import")
def import_pack(
    file: Annotated[Path, typer.Argument(help="The YAML pack to read.")],
    enforce: Annotated[
        bool, typer.Option("--enforce", help="Enforce and approve the pack's enforced rules.")
    ] = False,
    memory: Memory = None,
    namespace: Namespace = None,
    env: Env = None,
    data: Data = None,
) -> None:
    """Add a pack's rules, all or none. Without --enforce they only advise."""
    from mpr.memory.store.packs import read_pack

    store, pack = _open(memory, namespace, create=True), read_pack(file)
    vocabulary = _vocabulary(env, data, pack.rules)
    result = store.import_pack(pack, enforce=enforce, vocabulary=vocabulary)
    enforced = sum(rule.status == "enforced" for rule in result.added) + len(result.enforced)
    say(f"Added {_rules(len(result.added))}, enforced {enforced}, left {len(result.kept)} as is.")
    if not enforce and any(rule.executable for rule in result.added):
        say("They only advise. To enforce them, repeat with --enforce or use `mpr rules approve`.")


@app.command()
def check(
    run: Annotated[Path | None, typer.Option(help="Also test on this run's episodes.")] = None,
    memory: Memory = None,
    namespace: Namespace = None,
    env: Env = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Report rules that are invalid, conflict, or never fire."""
    from mpr.memory.learning.audit import audit
    from mpr.runs.folder import Run

    snapshot = _open(memory, namespace, frozen=True).snapshot()
    rules = [rule for rule in snapshot.rules.values() if rule.status != "retired"]
    episodes = list(Run(run).episodes()) if run else []
    findings = audit(snapshot, _vocabulary(env, data, rules), episodes)
    if as_json:
        print_json([{"rules": f.rule_ids, "kind": f.kind, "detail": f.detail} for f in findings])
        return
    for finding in findings:
        say(f"{', '.join(finding.rule_ids)}  {finding.kind}: {one_line(finding.detail)}")
    say(f"Checked {_rules(len(rules))}. Findings: {len(findings) or 'none'}.")


@app.command()
def purge(
    yes: Annotated[bool, typer.Option("--yes", help="Confirm that they are to go.")] = False,
    memory: Memory = None,
    namespace: Namespace = None,
) -> None:
    """Delete a namespace's rules, history, evidence and recorded conversations for good."""
    from mpr.conversations.store import Conversations, beside

    store = _open(memory, namespace)
    what = f"{_rules(len(store.rules()))} of the namespace {store.namespace!r} in {store.location}"
    folder = beside(store.location)
    recorded = Conversations(folder) if folder else None
    if recorded and recorded.has(store.namespace):
        what += f", and its conversations in {folder}"
    if not yes:
        raise InputError(f"This would delete {what} for good. Repeat with --yes to do it.")
    if recorded:
        recorded.purge(store.namespace)
    store.purge()
    say(f"Deleted {what}.")


def _open(
    memory: str | None, namespace: str | None, *, frozen: bool = False, create: bool = False
) -> "RuleMemory":
    """Only the commands that may create a memory add text to it, so only they need an embedder."""
    from mpr.config import load_config
    from mpr.memory.recall.embedding import open_embeddings
    from mpr.memory.store.memory import RuleMemory

    config = load_config({"memory": memory, "namespace": namespace})
    if config.memory is None:
        raise InputError("Name the memory: --memory FOLDER, MPR_MEMORY, or memory in mpr.toml.")
    store = RuleMemory(
        config.memory,
        namespace="default" if config.namespace is None else config.namespace,
        embeddings=open_embeddings(config.embedder) if create else None,
        frozen=frozen,
    )
    if not create:
        store.require()
    return store


def _vocabulary(
    env: str | None, data: str | None, rules: Sequence["StoredRule"] = ()
) -> "Vocabulary | None":
    """The names of --env, or else of the built-in environment if the rules are all from it."""
    if env is None and {rule.environment for rule in rules} - {""} != {"alfworld"}:
        return None
    from mpr.config import load_config
    from mpr.environments.loading import vocabulary_for

    folder = load_config({"data": data}).data
    return vocabulary_for(env, str(folder) if folder else None)


def _as_json(rule: "StoredRule") -> dict[str, object]:
    return {"id": rule.id, **rule.model_dump(), "confidence": rule.confidence}


def _logic(rule: "StoredRule") -> str:
    action = rule.action or ("any action" if rule.executable else "")
    when = f"when {rule.when}" if rule.when else ""
    priority = f"(priority {rule.priority})" if rule.priority else ""
    return one_line(f"{rule.effect} {action} {when} {priority}")


def _report(rule: "StoredRule") -> None:
    say(f"{rule.id} is {rule.status}: {one_line(rule.text)}")


def _rules(count: int) -> str:
    return f"{count} rule{'' if count == 1 else 's'}"
