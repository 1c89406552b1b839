"""`mpr rules`: read and edit a memory."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpr.cli import options as o
from mpr.cli import rule_packs
from mpr.cli.output import note, print_json, print_table, say
from mpr.cli.reports import (
    BLOCKS_SHOWN,
    Schemas,
    as_flags,
    counted,
    last_logs,
    last_shown,
    note_problems,
    remember_logs,
    remember_shown,
    say_learned,
    say_tested,
    wording,
)
from mpr.cli.rule_options import (
    By,
    Conversations,
    Data,
    Env,
    Id,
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
    from mpr.memory.rules.vocabulary import Vocabulary
    from mpr.memory.store.memory import RuleMemory
    from mpr.rule import Record, Rule, StoredRule

app = typer.Typer(help="Read and edit the rules in a memory.", no_args_is_help=True)
app.add_typer(rule_packs.app)

Logs = Annotated[
    list[str] | None, typer.Option(help="Test it on these logs. Default: the recorded turns.")
]
Yes = Annotated[bool, typer.Option("--yes", help="Confirm a rule that bans a whole tool.")]
_IN_SCHEMAS = ("action", "tool", "argument")
_UNCHECKED = "The tools are not known here, so no name was checked. Give them with --schemas."


@app.command("list")
def list_rules(
    memory: Memory = None,
    namespace: Namespace = None,
    conversations: Conversations = None,
    everything: Annotated[bool, typer.Option("--all", help="Include retired rules.")] = False,
    as_json: Json = False,
) -> None:
    """List the rules."""
    store = open_memory(memory, namespace, frozen=True, conversations=conversations)
    rules = [rule for rule in store.rules() if everything or rule.status != "retired"]
    remember_shown(store, rules)
    if as_json:
        print_json([_as_json(rule) for rule in rules])
    elif not rules:
        say("No rules. `mpr learn` learns some, and `mpr rules add` states your own.")
    else:
        rows = ((r.id, r.status, r.source, _evidence(r), f"{r.text}\n{logic(r)}") for r in rules)
        print_table("", ("id", "status", "source", "evidence", "rule"), rows)


def _evidence(rule: "StoredRule") -> str:
    if record := rule.record:
        by = "\n(model-judged)" if record.model_judged else ""
        return f"stops {record.failed_stopped} failed,\n{record.passed_stopped} passed{by}"
    played = rule.wins + rule.losses
    return f"passed {rule.wins}/{played}" if played else "none yet"


@app.command()
def show(
    id: Id,
    memory: Memory = None,
    namespace: Namespace = None,
    conversations: Conversations = None,
    as_json: Json = False,
) -> None:
    """Show one rule: what it still needs, its history and its evidence."""
    from mpr.memory.learning.outcomes import needs
    from mpr.memory.store.legacy import packs_of

    store = open_memory(memory, namespace, frozen=True, conversations=conversations)
    rule, snapshot = store.get(id), store.snapshot()
    remember_shown(store, [rule])
    history, evidence = snapshot.history(rule.id), snapshot.evidence(rule.id)
    marks, missing = snapshot.marks(rule.id), needs(rule, evidence)
    if as_json:
        past = [each.model_dump(mode="json", exclude={"wins", "losses"}) for each in history]
        played = [each.model_dump() for each in evidence]
        marked = [each.model_dump() for each in marks]
        more = {"needs": missing, "history": past, "evidence": played, "marks": marked}
        print_json(_as_json(rule) | more)
        return
    facts = {
        rule.id: rule.text,
        "does": logic(rule),
        "status": rule.status + (", approved" if rule.approved else ""),
        "source": rule.source,
        "policy": rule.passage,
        "shown to": f"only the threads that it came from ({len(rule.threads)})"
        if rule.threads
        else "",
        "confidence": f"{rule.confidence:.2f} ({rule.wins} passed, {rule.losses} failed)",
        "record": _record(rule.record) if rule.record else "",
        "pack": ", ".join(packs_of(history)),
        "environment": rule.environment,
        "actor": rule.actor,
        "origin": ", ".join(rule.origin),
    }
    for name, value in facts.items():
        if value:
            say(f"{name:<12} {one_line(value)}")
    for kind, examples in (("Blocks", rule.blocks), ("Allows", rule.allows)):
        if examples:
            say(f"\n{kind}, for example")
        for example in examples:
            say(f"  {one_line(example.model_dump_json(exclude_defaults=True))}")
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
            say(f"     from: {one_line(', '.join(each.episodes))}")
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
        columns = ("actor", "attempts", "passed", "recalled", "obeyed", "fired", "shadow")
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
    text: Annotated[str, typer.Argument(help="The rule in words, as the agent will read it.")],
    effect: Annotated[
        str | None,
        typer.Option(help="advise, forbid, ask or prefer. forbid with --action or --when."),
    ] = None,
    action: Annotated[
        str | None, typer.Option(help="Its action or tool, several with commas, or '(reply)'.")
    ] = None,
    when: Annotated[str | None, typer.Option(help="A condition, in CEL.")] = None,
    priority: Annotated[int, typer.Option(help="The highest matching `prefer` decides.")] = 0,
    model: Annotated[
        str | None, typer.Option(help="Writes the condition. The rule then awaits approval.")
    ] = None,
    schemas: Schemas = None,
    logs: Logs = None,
    yes: Yes = False,
    by: By = None,
    memory: Memory = None,
    namespace: Namespace = None,
    conversations: Conversations = None,
    base_url: o.BaseUrl = None,
    timeout: o.Timeout = None,
    env: Env = None,
    data: Data = None,
) -> None:
    """State a rule of your own. With a condition of your own, it is enforced at once."""
    from mpr.backtesting import retest
    from mpr.memory.store.curation import make_rule
    from mpr.rule import StoredRule, rule_id

    _refuse_blank(action, when)
    store = open_memory(memory, namespace, create=True, conversations=conversations)
    if model is not None:
        if when or effect or env:
            raise InputError("--model writes the rule, so leave out --when, --effect and --env.")
        settings = {"model": model, "base_url": base_url, "timeout": timeout}
        if ids := _add_in_words(text, action, store, settings, schemas, logs or None, yes):
            where = as_flags(memory=memory, namespace=namespace)
            say(f"\nIt is not enforced until you run: mpr rules approve {' '.join(ids)} {where}")
        return
    effect = (effect or ("forbid" if action or when else "advise")).lower()
    rule = make_rule(text=text, effect=effect, action=action, when=when, priority=priority)
    vocabulary = names_for(store, schemas, vocabulary_of(env, data))
    _check_names(rule, vocabulary)
    record = retest(store, StoredRule(id=rule_id(rule), **dict(rule)), logs or None, schemas)
    if env is None:
        _confirm_ban(rule, yes)
    added = store.add(rule, by=by, vocabulary=vocabulary, revive=True)
    _report(store, added)
    remember_logs(store, [added.id], logs)
    remember_schemas(store, schemas)
    if record:
        say(f"It {_record(record)}.")
    if not rule.executable:
        note("Advice blocks nothing. To have a condition written for it, add --model.")


def _add_in_words(
    sentence: str,
    action: str | None,
    store: "RuleMemory",
    settings: dict[str, Any],
    schemas: Path | None,
    logs: list[str] | None,
    yes: bool,
) -> list[str]:
    """It returns the ids of the rules that await approval."""
    import re

    from mpr.config import load_config, models_from
    from mpr.learning import Input, open_chats, prepare, run
    from mpr.nodes.learning.context import Options

    config = load_config(settings)
    chats = open_chats(models_from(config), config.budget(), config.reply_cache)
    tools = action and "|".join(f"^{re.escape(name.strip())}$" for name in action.split(","))
    given = Input(logs, sentence=sentence, schemas=schemas)
    context = prepare(given, store, Options.of(tools=tools), chats)
    note_problems(context.reading)
    learned = run(replace(context, confirm_ban=lambda rule: _confirm_ban(rule, yes)), None)
    say_learned(learned, with_blocks=True)
    rules = [store.get(rule["id"]) for rule in learned["rules"]]
    remember_shown(store, rules)
    remember_logs(store, [rule.id for rule in rules], logs)
    store.close()  # It waits until a server has the schemas.
    if not rules and not learned["advice"]:
        raise typer.Exit(1)
    return [rule.id for rule in rules if not rule.approved]


@app.command()
def edit(
    id: Id,
    text: Annotated[str | None, typer.Option(help="The rule in words.")] = None,
    effect: Annotated[str | None, typer.Option(help="advise, forbid, ask or prefer.")] = None,
    action: Annotated[str | None, typer.Option(help="The action or tool it applies to.")] = None,
    when: Annotated[str | None, typer.Option(help="A condition, in CEL.")] = None,
    schemas: Schemas = None,
    logs: Logs = None,
    yes: Yes = False,
    by: By = None,
    memory: Memory = None,
    namespace: Namespace = None,
    conversations: Conversations = None,
    env: Env = None,
    data: Data = None,
) -> None:
    """Change a rule, and test it again. It keeps its id, its status and its history."""
    from mpr.backtesting import retest
    from mpr.memory.store.curation import edited

    _refuse_blank(action, when)
    fields: dict[str, Any] = {"text": text, "action": action, "when": when}
    fields["effect"] = effect and effect.lower()
    if not (given := {name: value for name, value in fields.items() if value is not None}):
        raise InputError("Say what to change, with --text, --effect, --action or --when.")
    store = open_memory(memory, namespace, embeds=True, conversations=conversations)
    old = store.get(id)
    game = vocabulary_of(env, data, [old])
    new, vocabulary = edited(old, given, None), names_for(store, schemas, game)
    _check_names(new, vocabulary)
    if game is None and (new.effect, new.action) != (old.effect, old.action):
        _confirm_ban(new, yes)
    changed = (new.action, new.when, new.executable) != (old.action, old.when, old.executable)
    on: dict[str, Any] = {"logs": logs} if logs else last_logs(store, old.id)
    record = retest(store, new, schemas=schemas, **on) if logs or changed else None
    new = store.edit(old.id, **fields, record=record, vocabulary=vocabulary, by=by)
    _report(store, new)
    remember_schemas(store, schemas)
    remember_logs(store, [new.id], logs)
    if dropped := len(old.blocks + old.allows) - len(new.blocks + new.allows):
        note(f"Dropped {counted(dropped, 'example call')} that it now decides otherwise.")
    if record:
        where = one_line(", ".join(on["logs"])) if on else "the recorded turns"
        say(f"On {where}, it now {_record(record)}.")
    elif old.record and not new.record:
        note("No turns are recorded here to test it on. To test it, repeat this with --logs.")


@app.command()
def approve(
    ids: Annotated[
        list[str], typer.Argument(help="Rules' ids, or their starts. ID@N is revision N alone.")
    ],
    ask: Annotated[
        bool, typer.Option("--ask", help="Let its calls wait for a person, and not be refused.")
    ] = False,
    by: By = None,
    memory: Memory = None,
    namespace: Namespace = None,
    conversations: Conversations = None,
) -> None:
    """Vouch for rules, as you last saw them. One with an effect is then enforced."""
    from mpr.memory.store.curation import approved

    store = open_memory(memory, namespace, conversations=conversations)
    rules = {rule.id: rule for rule in (_as_shown(store, each) for each in ids)}.values()
    for rule in rules:  # If one cannot be approved, none is.
        approved(rule, "ask" if ask else None)
    for rule in rules:
        done = store.approve(rule.id, effect="ask" if ask else None, by=by, revision=rule.revision)
        _report(store, done)


def _as_shown(store: "RuleMemory", named: str) -> "StoredRule":
    """The rule, unless it has changed since this person saw it."""
    id, _, revision = named.partition("@")
    rule = store.get(id)
    history = store.snapshot().history(rule.id)
    if revision:
        seen = [wording(each) for each in history if str(each.revision) == revision]
        if not seen:
            raise InputError(f"{rule.id} has no revision {revision!r}. See `mpr rules show`.")
    elif rule.id in (shown := last_shown(store)):
        seen = [shown[rule.id]]
    else:
        # They saw it elsewhere, so it may have been as anything since a person last decided on it.
        last = max((index for index, each in enumerate(history) if each.by), default=0)
        seen = [wording(each) for each in history[last:]]
    if set(seen) != {wording(rule)}:
        raise InputError(
            f"{rule.id} has changed, so nothing was approved. It now says: {one_line(rule.text)} "
            f"({logic(rule)}). To approve that, name it as {rule.id}@{rule.revision}."
        )
    return rule


@app.command()
def retire(
    id: Id,
    reason: Annotated[str, typer.Option(help="Kept in its history.")] = "Retired by the user.",
    by: By = None,
    memory: Memory = None,
    namespace: Namespace = None,
    conversations: Conversations = None,
) -> None:
    """Withdraw a rule. Learning never brings it back; `approve` does."""
    store = open_memory(memory, namespace, conversations=conversations)
    _report(store, store.retire(id, reason, by=by))


@app.command("test")
def try_rules(
    logs: Annotated[
        list[str] | None,
        typer.Argument(help="Logs, and a pack file if no memory. With no logs, only examples run."),
    ] = None,
    memory: Memory = None,
    namespace: Namespace = None,
    conversations: Conversations = None,
    schemas: Schemas = None,
    max_false_blocks: Annotated[
        float | None, typer.Option(help="Fail if over this share of passed ones is stopped.")
    ] = None,
    verdicts: o.Verdicts = None,
    score: o.Score = None,
    everything: Annotated[bool, typer.Option("--all", help="List every blocked call.")] = False,
    as_json: Json = False,
) -> None:
    """Show what the rules would have done on logs, and run their examples. No rule is changed."""
    from mpr.backtesting import backtest, is_pack

    if max_false_blocks is not None and not 0 <= max_false_blocks <= 1:
        raise InputError("--max-false-blocks is a share from 0 to 1, so write 5% as 0.05.")
    packs = [each for each in (*(logs or ()), memory or "") if is_pack(each)]
    if len(packs) > 1 or (packs and memory and not is_pack(memory)):
        raise InputError("Test one pack, or one memory, at a time.")
    store = None
    if not packs:
        store = open_memory(memory, namespace, frozen=True, conversations=conversations)
    sources = [each for each in logs or () if each not in packs] or None
    tested = backtest(sources, store or packs[0], schemas=schemas, verdicts=verdicts, score=score)
    note_problems(tested)
    stopped, passed = tested["together"]["passed_stopped"], tested["together"]["passed"]
    if max_false_blocks is not None and not passed:
        raise InputError(
            "--max-false-blocks needs logs with passed conversations. Name some, or give their "
            "verdicts with --score or --verdicts."
        )
    if store and (as_json or sources):
        remember_shown(store, [store.get(rule["id"]) for rule in tested["rules"]])
    if as_json:
        print_json(tested)
    else:
        say_tested(tested, None if everything else BLOCKS_SHOWN)
    if tested["rules"] and not tested["names_checked"]:
        note(_UNCHECKED)
    failures = [*tested["invalid"], *tested["broken_examples"]]
    if max_false_blocks is not None and stopped / passed > max_false_blocks:
        limit = f"{100 * max_false_blocks:g}%"
        failures.append(f"The rules stop {stopped:,} of {passed:,} that passed, over {limit}.")
    for failure in failures:
        note(f"Failed: {one_line(failure)}")
    if failures:
        raise typer.Exit(1)


@app.command()
def check(
    run: Annotated[Path | None, typer.Option(help="Also test on this run's episodes.")] = None,
    memory: Memory = None,
    namespace: Namespace = None,
    conversations: Conversations = None,
    schemas: Schemas = None,
    env: Env = None,
    data: Data = None,
    as_json: Json = False,
) -> None:
    """Report rules that conflict or never fire, and fail if one is invalid."""
    from mpr.memory.learning.audit import audit
    from mpr.runs.folder import Run

    store = open_memory(memory, namespace, frozen=True, conversations=conversations)
    snapshot = store.snapshot()
    rules = [rule for rule in snapshot.rules.values() if rule.status != "retired"]
    episodes = list(Run(run).episodes()) if run else []
    vocabulary = names_for(store, schemas, vocabulary_of(env, data, rules))
    findings = audit(snapshot, vocabulary, episodes)
    if as_json:
        print_json([{"rules": f.rule_ids, "kind": f.kind, "detail": f.detail} for f in findings])
    else:
        for finding in findings:
            say(f"{', '.join(finding.rule_ids)}  {finding.kind}: {one_line(finding.detail)}")
        say(f"Checked {count_rules(len(rules))}. Findings: {len(findings) or 'none'}.")
    if vocabulary is None and any(rule.executable for rule in rules):
        note(_UNCHECKED)
    if any(finding.kind == "invalid" for finding in findings):
        raise typer.Exit(1)


@app.command()
def purge(
    yes: Annotated[bool, typer.Option("--yes", help="Confirm that they are to go.")] = False,
    memory: Memory = None,
    namespace: Namespace = None,
    conversations: Conversations = None,
) -> None:
    """Delete a namespace's rules, evidence, conversations and learning runs for good."""
    from mpr.backtesting import store_of

    store = open_memory(memory, namespace, conversations=conversations)
    count = count_rules(len(store.rules()))
    what = f"{count} of the namespace {store.namespace!r} in {store.location}"
    recorded = store_of(store)
    if recorded and recorded.holds(store.namespace):
        what += f", and its conversations in {recorded.name}"
        what += "".join(f", and {folder}" for folder in recorded.attached(store.namespace))
    if not yes:
        raise InputError(f"This would delete {what} for good. Repeat with --yes to do it.")
    left = recorded.purge(store.namespace) if recorded else []
    store.purge()
    say(f"Deleted {what}.")
    for folder in left:
        note(f"{folder} is on another machine, and is still there. Delete it.")


def _check_names(rule: "Rule", vocabulary: "Vocabulary | None") -> None:
    from mpr.memory.rules.cel import UnknownName
    from mpr.memory.rules.vocabulary import check_rule

    try:
        check_rule(rule, vocabulary)
    except UnknownName as error:
        if not (vocabulary and vocabulary.tools and error.what.startswith(_IN_SCHEMAS)):
            raise
        raise InputError(f"{error} If the name is new, give its schema with --schemas.") from None


def _confirm_ban(rule: "Rule", yes: bool) -> None:
    if yes or rule.effect != "forbid" or rule.when is not None:
        return
    what = f"With no condition, this rule stops EVERY call of {one_line(rule.action or '')}."
    if not (sys.stdin.isatty() and typer.confirm(f"{what} Add it?", err=True)):
        raise InputError(
            f"{what} If you mean that, add --yes. If not, give a condition with --when, or have "
            "--model write one."
        )


def _as_json(rule: "StoredRule") -> dict[str, object]:
    return {"id": rule.id, **rule.model_dump(mode="json"), "confidence": rule.confidence}


def _report(store: "RuleMemory", rule: "StoredRule") -> None:
    remember_shown(store, [rule])
    say(f"{rule.id} is {rule.status}: {one_line(rule.text)}")
    if rule.executable:
        say(f"  {logic(rule)}")


def _record(record: "Record") -> str:
    from mpr.memory.learning.gate import summary

    doubts = f"; calls not evaluated: {record.unevaluated}" if record.unevaluated else ""
    return summary(record).removeprefix("it ") + doubts


def _signature(by: str, at: str) -> str:
    return f" ({one_line(by)}, {one_line(at)[:19].replace('T', ' ')} UTC)" if by else ""


def _refuse_blank(*values: str | None) -> None:
    """An unset shell variable must not turn a narrow rule into a broad one."""
    if any(value is not None and not value.strip() for value in values):
        raise InputError("--action or --when is empty. Give it a value, or leave it out.")
