"""`mpr rules` as code: packs, versions and rollbacks."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mpr.cli.output import print_json, print_table, say
from mpr.cli.reports import Schemas
from mpr.cli.rule_options import (
    By,
    Conversations,
    Data,
    Env,
    Json,
    Memory,
    Namespace,
    count_rules,
    logic,
    names_for,
    open_memory,
    remember_schemas,
    vocabulary_of,
)
from mpr.errors import InputError
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.memory.store.curation import Change
    from mpr.rule import StoredRule

app = typer.Typer()

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the difference, and change nothing.")]
_LISTED = 3


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="The YAML pack to write.")],
    description: Annotated[str, typer.Option(help="What the pack is, and how it was made.")] = "",
    memory: Memory = None,
    namespace: Namespace = None,
) -> None:
    """Write the rules that are not retired to a pack."""
    store = open_memory(memory, namespace, frozen=True)
    say(f"Wrote {count_rules(store.export_pack(file, description))} to {file}.")
    if private := sum(bool(rule.threads) for rule in store.rules() if rule.status != "retired"):
        say(f"Left out {count_rules(private)} that only some threads see. Approve one to share it.")


@app.command("import")
def import_pack(
    file: Annotated[Path, typer.Argument(help="The YAML pack to read.")],
    enforce: Annotated[
        bool, typer.Option("--enforce", help="Enforce and approve the pack's enforced rules.")
    ] = False,
    sync: Annotated[
        bool, typer.Option("--sync", help="Also revise and retire this pack's earlier rules.")
    ] = False,
    dry_run: DryRun = False,
    schemas: Schemas = None,
    by: By = None,
    memory: Memory = None,
    namespace: Namespace = None,
    conversations: Conversations = None,
    env: Env = None,
    data: Data = None,
) -> None:
    """Add a pack's rules, all or none. Without --enforce they only advise."""
    from mpr.memory.store.curation import outdated
    from mpr.memory.store.packs import read_pack

    if dry_run and not sync:
        raise InputError("--dry-run shows what --sync would change. Give both.")
    store = open_memory(memory, namespace, create=True, conversations=conversations)
    pack = read_pack(file)
    vocabulary = vocabulary_of(env, data, pack.rules)
    if schemas is not None:
        vocabulary = names_for(store, schemas, vocabulary)
    if sync:
        changes = store.sync_pack(
            pack, enforce=enforce, vocabulary=vocabulary, dry_run=dry_run, by=by
        )
        _show(changes, dry_run)
        added = [change.after for change in changes if change.before is None]
        if not dry_run:
            others = outdated(store.snapshot(), pack.rules, pack.name)
            _warn(others, f"is not from {pack.name}, which has its words. Retire it if it is old")
    else:
        result = store.import_pack(pack, enforce=enforce, vocabulary=vocabulary, by=by)
        added = result.added
        enforced = sum(rule.status == "enforced" for rule in added) + len(result.enforced)
        say(f"Added {count_rules(len(added))}, enforced {enforced}, left {len(result.kept)} as is.")
        _warn(result.outdated, f"differs from {pack.name}. To follow the pack, repeat with --sync")
    if not dry_run:
        remember_schemas(store, schemas)
    if not enforce and any(rule.executable and rule.status == "advisory" for rule in added):
        say("They only advise. To enforce them, repeat with --enforce or use `mpr rules approve`.")


@app.command()
def versions(memory: Memory = None, namespace: Namespace = None, as_json: Json = False) -> None:
    """List each change to the rules, with its version, who made it and when."""
    found = open_memory(memory, namespace, frozen=True).versions()
    if as_json:
        print_json(
            [
                {"version": v.version, "by": v.by, "at": v.at, "rules": [r.id for r in v.revisions]}
                for v in found
            ]
        )
        return
    rows = ((v.version, _time(v.at), one_line(v.by) or "-", _summary(v.revisions)) for v in found)
    print_table("", ("version", "when (UTC)", "who", "what"), rows)


@app.command()
def rollback(
    version: Annotated[str, typer.Argument(help="From `mpr rules versions`, or its start.")],
    dry_run: DryRun = False,
    by: By = None,
    memory: Memory = None,
    namespace: Namespace = None,
    conversations: Conversations = None,
) -> None:
    """Make the rules what they were at an earlier version. Their history stays."""
    store = open_memory(memory, namespace, conversations=conversations)
    _show(store.rollback(version, dry_run=dry_run, by=by), dry_run)


def _show(changes: Sequence["Change"], dry_run: bool) -> None:
    for change in changes:
        old, new = change.before, change.after
        sign = "+" if old is None else "-" if new.status == "retired" else "~"
        say(f"{sign} {new.id}  {one_line(new.text)}")
        if old is None or sign == "-":
            say(f"    {new.status}: {logic(new)}")
            continue
        before, after = _aspects(old), _aspects(new)
        for name in (name for name in after if before[name] != after[name]):
            say(f"    {name} was: {before[name]}\n    {name} now: {after[name]}")
        if (old.blocks, old.allows) != (new.blocks, new.allows):
            say("    Its examples changed.")
        elif before == after:
            say(f"    It does the same. {one_line(new.reason)}")
    verb = "Would change" if dry_run else "Changed"
    say(f"{verb} {count_rules(len(changes))}." if changes else "Nothing differs.")


def _aspects(rule: "StoredRule") -> dict[str, str]:
    status = rule.status + (", approved" if rule.approved else "")
    return {"text": one_line(rule.text), "does": logic(rule), "status": status}


def _warn(rules: Sequence["StoredRule"], problem: str) -> None:
    for rule in rules:
        say(f"Warning: {rule.id} is still {rule.status} ({logic(rule)}), and {problem}.")


def _time(at: str) -> str:
    return one_line(at)[:16].replace("T", " ") or "-"


def _summary(revisions: Sequence["StoredRule"]) -> str:
    ids = ", ".join(rule.id for rule in revisions)
    which = ids if len(revisions) <= _LISTED else count_rules(len(revisions))
    return one_line(f"{which}: {revisions[0].reason}", 120)
