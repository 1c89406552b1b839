"""`mpr rules`: read and edit a memory."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpr.cli import rule_packs, rule_tests
from mpr.cli.output import print_json, print_table, say
from mpr.cli.rule_options import (
    By,
    Data,
    Env,
    Id,
    Json,
    Memory,
    Namespace,
    count_rules,
    logic,
    open_memory,
    vocabulary_of,
)
from mpr.errors import InputError
from mpr.text import one_line

if TYPE_CHECKING:
    from mpr.rule import Record, StoredRule

app = typer.Typer(help="Read and edit the rules in a memory.", no_args_is_help=True)
app.add_typer(rule_packs.app)
app.add_typer(rule_tests.app)


@app.command("list")
def list_rules(
    memory: Memory = None,
    namespace: Namespace = None,
    everything: Annotated[bool, typer.Option("--all", help="Include retired rules.")] = False,
    as_json: Json = False,
) -> None:
    """List the rules."""
    rules = open_memory(memory, namespace, frozen=True).rules()
    rules = [rule for rule in rules if everything or rule.status != "retired"]
    if as_json:
        print_json([_as_json(rule) for rule in rules])
    elif not rules:
        say("No rules. `mpr train` learns some, and `mpr rules add` states your own.")
    else:
        rows = ((r.id, r.status, r.source, _evidence(r), f"{r.text}\n{logic(r)}") for r in rules)
        print_table("", ("id", "status", "source", "evidence", "rule"), rows)


def _evidence(rule: "StoredRule") -> str:
    if record := rule.record:
        return f"stops {record.failed_stopped} failed,\n{record.passed_stopped} passed"
    return f"won {rule.wins}/{rule.wins + rule.losses}"


@app.command()
def show(id: Id, memory: Memory = None, namespace: Namespace = None, as_json: Json = False) -> None:
    """Show one rule: what it still needs, its history and its evidence."""
    from mpr.memory.learning.promotion import needs
    from mpr.memory.store.curation import packs_of

    store = open_memory(memory, namespace, frozen=True)
    rule, snapshot = store.get(id), store.snapshot()
    history, evidence = snapshot.history(rule.id), snapshot.evidence(rule.id)
    marks, missing = snapshot.marks(rule.id), needs(rule, evidence)
    if as_json:
        past = [each.model_dump(mode="json", exclude={"wins", "losses"}) for each in history]
        played = [each.model_dump() for each in evidence]
        marked = [each.model_dump() for each in marks]
        more = {"needs": missing, "history": past, "evidence": played, "marks": marked}
        print_json(_as_json(rule) | more)
        return
    blocks, allows = len(rule.blocks), len(rule.allows)
    facts = {
        rule.id: rule.text,
        "does": logic(rule),
        "status": rule.status + (", approved" if rule.approved else ""),
        "source": rule.source,
        "confidence": f"{rule.confidence:.2f} ({rule.wins} won, {rule.losses} lost)",
        "record": _record(rule.record) if rule.record else "",
        "examples": f"{blocks} to block, {allows} to allow" if blocks or allows else "",
        "pack": ", ".join(packs_of(history)),
        "environment": rule.environment,
        "actor": rule.actor,
        "origin": ", ".join(rule.origin),
    }
    for name, value in facts.items():
        if value:
            say(f"{name:<12} {one_line(value)}")
    say("\nNeeds")
    for line in missing:
        say(f"  {one_line(line)}")
    say("\nHistory")
    for each in history:
        signature = _signature(each.by, each.at)
        say(f"  {each.revision}. {each.status}: {one_line(each.reason)}{signature}")
        if (each.text, logic(each)) != (rule.text, logic(rule)):
            say(f"     was: {one_line(each.text)} ({logic(each)})")
        if each.episodes:
            say(f"     episodes: {one_line(', '.join(each.episodes))}")
    if marks:
        say("\nMarked blocks")
    for mark in marks:
        call = one_line(f"{mark.call} in {mark.conversation}")
        say(f"  {'right' if mark.right else 'wrong'}: {call}{_signature(mark.by, mark.at)}")
    rows = []
    for actor in sorted({each.actor for each in evidence}):
        own = [
            (1, bool(e.won), e.recalled, e.obeyed, e.fired, e.shadow)
            for e in evidence
            if e.actor == actor
        ]
        rows.append((actor, *map(sum, zip(*own, strict=True))))
    if rows:
        columns = ("actor", "episodes", "won", "recalled", "obeyed", "fired", "shadow")
        print_table("Evidence", columns, rows)


@app.command()
def plans(memory: Memory = None, namespace: Namespace = None, as_json: Json = False) -> None:
    """List the winning plans that `mpr train --plans` kept."""
    kept = open_memory(memory, namespace, frozen=True).snapshot().plans
    if as_json:
        print_json([plan.model_dump() for plan in kept])
        return
    for plan in kept:
        say(f"{one_line(plan.task)}  {one_line(plan.goal, 200)}")
        say(f"  {one_line('; '.join(plan.actions))}")
    if not kept:
        say("No plans. `mpr train --plans 2` keeps the shortest win of each task.")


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
    by: By = None,
    memory: Memory = None,
    namespace: Namespace = None,
    env: Env = None,
    data: Data = None,
) -> None:
    """State a rule of your own. A `forbid` is a constraint that never yields."""
    from mpr.memory.rules.vocabulary import check_rule
    from mpr.memory.store.curation import make_rule

    _refuse_blank(action, when)
    effect = (effect or ("forbid" if action or when else "advise")).lower()
    rule = make_rule(text=text, effect=effect, action=action, when=when, priority=priority)
    store = open_memory(memory, namespace, create=True)
    check_rule(rule, vocabulary_of(env, data))
    _report(store.add(rule, by=by))


@app.command()
def edit(
    id: Id,
    text: Annotated[str | None, typer.Option(help="The rule in words.")] = None,
    effect: Annotated[str | None, typer.Option(help="advise, forbid, ask or prefer.")] = None,
    action: Annotated[str | None, typer.Option(help="The action or tool it applies to.")] = None,
    when: Annotated[str | None, typer.Option(help="A condition, in CEL.")] = None,
    by: By = None,
    memory: Memory = None,
    namespace: Namespace = None,
    env: Env = None,
    data: Data = None,
) -> None:
    """Change a rule. It keeps its id, its status and its history."""
    _refuse_blank(action, when)
    fields: dict[str, Any] = {"text": text, "action": action, "when": when}
    fields["effect"] = effect and effect.lower()
    if all(value is None for value in fields.values()):
        raise InputError("Say what to change, with --text, --effect, --action or --when.")
    store = open_memory(memory, namespace, embeds=True)
    vocabulary = vocabulary_of(env, data, [store.get(id)])
    _report(store.edit(id, **fields, vocabulary=vocabulary, by=by))


@app.command()
def approve(
    id: Id,
    ask: Annotated[
        bool, typer.Option("--ask", help="Let its calls wait for a person, and not be refused.")
    ] = False,
    by: By = None,
    memory: Memory = None,
    namespace: Namespace = None,
) -> None:
    """Vouch for a rule: enforce it if it has an effect, whatever the evidence says."""
    _report(open_memory(memory, namespace).approve(id, effect="ask" if ask else None, by=by))


@app.command()
def retire(
    id: Id,
    reason: Annotated[str, typer.Option(help="Kept in its history.")] = "Retired by the user.",
    by: By = None,
    memory: Memory = None,
    namespace: Namespace = None,
) -> None:
    """Withdraw a rule. Training never brings it back; `approve` does."""
    _report(open_memory(memory, namespace).retire(id, reason, by=by))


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

    snapshot = open_memory(memory, namespace, frozen=True).snapshot()
    rules = [rule for rule in snapshot.rules.values() if rule.status != "retired"]
    episodes = list(Run(run).episodes()) if run else []
    findings = audit(snapshot, vocabulary_of(env, data, rules), episodes)
    if as_json:
        print_json([{"rules": f.rule_ids, "kind": f.kind, "detail": f.detail} for f in findings])
        return
    for finding in findings:
        say(f"{', '.join(finding.rule_ids)}  {finding.kind}: {one_line(finding.detail)}")
    say(f"Checked {count_rules(len(rules))}. Findings: {len(findings) or 'none'}.")


@app.command()
def purge(
    yes: Annotated[bool, typer.Option("--yes", help="Confirm that they are to go.")] = False,
    memory: Memory = None,
    namespace: Namespace = None,
) -> None:
    """Delete a namespace's rules, history, evidence and recorded conversations for good."""
    from mpr.conversations.store import Conversations, beside

    store = open_memory(memory, namespace)
    count = count_rules(len(store.rules()))
    what = f"{count} of the namespace {store.namespace!r} in {store.location}"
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


def _as_json(rule: "StoredRule") -> dict[str, object]:
    return {"id": rule.id, **rule.model_dump(mode="json"), "confidence": rule.confidence}


def _report(rule: "StoredRule") -> None:
    say(f"{rule.id} is {rule.status}: {one_line(rule.text)}")


def _record(record: "Record") -> str:
    return (
        f"stops {record.failed_stopped} of {record.failed} failed runs (tasks: "
        f"{record.failed_tasks}) and {record.passed_stopped} of {record.passed} passed runs "
        f"(tasks: {record.passed_tasks}); calls not evaluated: {record.unevaluated}"
    )


def _signature(by: str, at: str) -> str:
    return f" ({one_line(by)}, {one_line(at)[:19].replace('T', ' ')} UTC)" if by else ""


def _refuse_blank(*values: str | None) -> None:
    """An unset shell variable must not turn a narrow rule into a broad one."""
    if any(value is not None and not value.strip() for value in values):
        raise InputError("--action or --when is empty. Give it a value, or leave it out.")
