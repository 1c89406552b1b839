"""The nodes of the learning graph, in the order in which they run."""

import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import cast

from typing_extensions import TypedDict

from mpr.conversations.model import searched
from mpr.memory.learning.backtest import Backtest, CallTrail, Standing, worst_first
from mpr.memory.learning.calls.corpus import in_turn, without_examples
from mpr.memory.learning.calls.distil import (
    Answer,
    Distiller,
    Draft,
    Drafts,
    Review,
    Task,
    disputed_calls,
    no_drafts,
    rules_in,
    with_answers,
)
from mpr.memory.learning.calls.judge import COLUMNS, Judge, agreement, sure, write_rows
from mpr.memory.learning.calls.policy import parts_of, quotes, uncovered
from mpr.memory.learning.calls.prompting import ROOMS, Prompt
from mpr.memory.learning.calls.reflect import Finding, Reflector, read_survey, survey_prompt
from mpr.memory.learning.gate import Gate, History, admit_best_first, from_a_person
from mpr.memory.learning.ledger import Commit, Ledger
from mpr.memory.mining.logs import mine_logs
from mpr.nodes.learning.context import (
    COMMIT,
    Advice,
    Learned,
    LearningContext,
    LearningState,
    Rejected,
)
from mpr.records import Json
from mpr.rule import Rule, StoredRule
from mpr.text import estimate_tokens

READING = 0.55
"""The share of the calls that may go to judging and reflecting. The rest is for writing rules."""
MAX_ADVICE = 3
"""Besides a policy's. Advice cannot be back-tested, and it takes room in the agent's prompt."""
BLOCKS_KEPT = 5
RULES_ROOM = 6000
"""About how many characters of a prompt the rules so far take."""


class Estimate(TypedDict):
    calls: int
    """Tool calls in the conversations."""
    failed: int
    passed: int
    unjudged: int
    min_calls: int
    max_calls: int
    max_input_tokens: int


def survey(state: LearningState, context: LearningContext) -> LearningState:
    """Which tools change something, and so may get rules."""
    corpus, tools, calls = context.corpus, context.named_tools, 0
    if context.chats and not context.committed and _needs_survey(context):
        [tools] = context.asker.each(
            "Asking which tools write", "reflector", [corpus], survey_prompt, read_survey
        )
        calls = 1
    elif context.chats and tools is None:
        tools = list(corpus.tools)
    start: LearningState = {"judgements": {}, "findings": {}, "drafts": no_drafts(), "reviews": 0}
    return {**start, "tools": tools, "due": [], "calls": calls}


def policy(state: LearningState, context: LearningContext) -> LearningState:
    """Rules from the policy alone. They come first, so that only what they miss need be read.

    A model may skip a section or stop halfway, so it is then shown what no rule quotes.
    """
    task: Task = "sentence" if context.sentence else "policy"

    def ask(what: str, drafts: Drafts, parts: dict[str, Json]) -> Drafts:
        distiller = _distiller({**state, "drafts": drafts}, context)

        def prompt(part: str, room: int) -> Prompt:
            return distiller.prompt(task, distiller.acting, (), room, policy=part, **parts[part])

        def read(part: str, reply: str, shown: list[str]) -> Answer:
            return distiller.read(reply, task)

        return with_answers(drafts, context.asker.each(what, "distiller", [*parts], prompt, read))

    parts = parts_of(context.policy)[: _calls_left(state, context)]
    drafts = ask("Reading the policy", state["drafts"], {part: {} for part in parts})
    passages = [rule.passage for rule in rules_in(drafts).values()]
    left = {part: uncovered(part, passages) for part in parts if not context.sentence}
    spare = (_calls_left(state, context) - len(parts)) // 3
    if again := sorted(filter(left.get, left), key=lambda part: -len(left[part]))[:spare]:
        asked: dict[str, Json] = {part: {"left": left[part]} for part in again}
        asked[again[0]]["problems"] = [each["text"] for each in drafts["problems"]]
        drafts = ask("Reading what no rule covers", {**drafts, "problems": []}, asked)
    return {"drafts": drafts, "calls": state["calls"] + len(parts) + len(again)}


def judge(state: LearningState, context: LearningContext) -> LearningState:
    """Verdicts for conversations that have none, above all for those that a rule stops."""
    history, model = context.history(state), Judge(context.corpus, context.policy, _acting(state))
    verdicts = Counter(run.passed for run in history.runs.values())
    if context.sentence or not verdicts[None]:
        return {}
    # Failures that are known already need reading too.
    share = verdicts[None] / (verdicts[None] + 2 * verdicts[False])
    count = min(ceil(share * _reading_calls(context)), _calls_left(state, context) - 1)
    stopped = [history.test(rule).stopped_unjudged("") for rule in _blocking(state, context)]
    batches = model.batches(count, stopped, only_unjudged=True)
    found = context.asker.each("Judging", "reflector", batches, model.prompt, model.read)
    judgements = {id: judgement for batch in found for id, judgement in batch.items()}
    # A resumed run finds the file there, and a person may have corrected it.
    if (path := _verdicts_file({"judgements": judgements}, context)) and not path.exists():
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            csv.writer(file).writerow(COLUMNS)
            write_rows(file, judgements, context.corpus)
    findings = {
        id: Finding(events=each["events"], cause=each["cause"], lesson=each["lesson"])
        for id, each in judgements.items()
        if id in sure(judgements) and not each["passed"] and not history.runs[id].passed
    }
    return {"judgements": judgements, "findings": findings, "calls": state["calls"] + len(batches)}


def reflector(state: LearningState, context: LearningContext) -> LearningState:
    """Why the conversations that no rule stops have failed. Each is read once."""
    history, corpus, acting = context.history(state), context.corpus, _acting(state)
    done = history.stopped(_blocking(state, context)) | state["findings"].keys()
    failed = [t for t in corpus.open if t.passed is False and t.episode not in done]
    failed = [] if context.sentence else corpus.varied(failed, acting)
    # A failure with a call to block is likelier to yield a rule than one without.
    suspect = iter([trail.episode for trail in failed if corpus.suspects(trail, acting)])
    idle = [trail.episode for trail in failed if not corpus.suspects(trail, acting)]
    count = max(1, _reading_calls(context) - state["calls"])
    model = Reflector(corpus, context.policy, acting)
    order = in_turn([*[suspect] * 5, idle])
    batches = model.batches(order, min(count, _calls_left(state, context) - 1))
    found = context.asker.each("Reflecting", "reflector", batches, model.prompt, model.read)
    findings = {id: finding for batch in found for id, finding in batch.items()}
    return {"findings": state["findings"] | findings, "calls": state["calls"] + len(batches)}


def backtest(state: LearningState, context: LearningContext) -> LearningState:
    """Which tools have failures that the drafts miss, or rules that need a repair."""
    # Without conversations, the first review is a repair already.
    if state["reviews"] >= context.options.repairs + bool(context.corpus.trails):
        return {"due": []}
    return {"due": _review(state, context).groups()[: _calls_left(state, context)]}


def distiller(state: LearningState, context: LearningContext) -> LearningState:
    """Edits of the drafts, from their back-test."""
    review, due = _review(state, context), state["due"]

    def read(tools: list[str], reply: str, shown: list[str]) -> Answer:
        task: Task = "sentence" if context.sentence else "logs"
        return review.distiller.read(reply, task)._replace(shown=shown)

    what = "Writing rules" if review.first else "Repairing rules"
    drafts = review.after(due, context.asker.each(what, "distiller", due, review.prompt, read))
    return {"drafts": drafts, "reviews": state["reviews"] + 1, "calls": state["calls"] + len(due)}


def miner(state: LearningState, context: LearningContext) -> LearningState:
    """Rules that need no model."""
    corpus = context.corpus
    context.history(state)

    def mine(trails: Iterable[CallTrail]) -> list[Json]:
        conversations = [corpus.conversations[trail.episode] for trail in trails]
        rules = mine_logs(conversations, state["tools"], context.options.max_false_blocks)
        return [rule.model_dump() for rule in rules]

    if context.sentence or not corpus.trails:
        return {"mined": [], "mined_without_held_out": []}
    context.progress("Mining", 0, 1)
    without = mine(corpus.open) if corpus.held_tasks else []
    mined = mine(corpus.trails.values())
    context.progress("Mining", 1, 1)
    return {"mined": mined, "mined_without_held_out": without}


def gate(state: LearningState, context: LearningContext) -> LearningState:
    """The decisions reach the journal before the memory, so a resumed run only writes again."""
    saved = context.committed
    if saved is None:
        context.history(state)
        decided = _decide(state, context, list(context.corpus.trails.values()), state["mined"])
        saved = {**decided.ledger.commit.as_json(), "report": _report(state, context, decided)}
        if context.journal:
            context.journal.add_commit(COMMIT, saved)
    context.memory.write(Commit.from_json(saved).revisions)
    if context.schemas:
        context.memory.remember_tools(without_examples(context.corpus.tools))
    if context.journal:
        context.journal.append({"type": "end", "stop": ""})
    return {"report": cast(Learned, saved["report"])}


def estimate(context: LearningContext, with_model: bool) -> Estimate:
    """How many calls it takes depends on the replies, so it gives the least and the most."""
    corpus, options = context.corpus, context.options
    verdicts = Counter(trail.passed for trail in corpus.trails.values())
    unread, parts = verdicts[False] + verdicts[None], len(parts_of(context.policy))
    least = _needs_survey(context) + (parts or bool(unread))
    reading = min(_reading_calls(context), ceil(unread / 4))
    writing = options.repairs if parts else 0
    if corpus.trails and (parts or unread):
        writing = (len(context.named_tools or corpus.tools) + 1) * (options.repairs + 1)
    most = min(options.max_calls, least + parts + reading + writing) if with_model else 0
    distiller = Distiller(corpus, context.policy, list(corpus.tools))
    bare = distiller.prompt("policy", distiller.acting, (), ROOMS[0]).messages if most else []
    # Beside the instructions and the tools, a prompt holds the rules so far, and conversations.
    texts = (searched(event) for c in corpus.conversations.values() for event in c["events"])
    more = min(ROOMS[0], RULES_ROOM + 2 * sum(map(len, texts)))
    each = sum(estimate_tokens(message["content"]) for message in bare) + more // 3
    return Estimate(
        calls=sum(len(trail.scenes) for trail in corpus.trails.values()),
        failed=verdicts[False],
        passed=verdicts[True],
        unjudged=verdicts[None],
        min_calls=min(least, most),
        max_calls=most,
        max_input_tokens=most * each,
    )


def _needs_survey(context: LearningContext) -> bool:
    """Only to read conversations does it matter which tools write."""
    to_read = not context.sentence and not all(trail.passed for trail in context.corpus.open)
    return to_read and context.options.tools is None and len(context.corpus.tools) > 1


def _verdicts_file(state: LearningState, context: LearningContext) -> Path | None:
    """The judge's verdicts are kept in the run's folder, for a person to correct."""
    journal = context.journal
    return journal.path / "verdicts.csv" if journal and state["judgements"] else None


def _acting(state: LearningState) -> list[str]:
    return state["tools"] or []


def _calls_left(state: LearningState, context: LearningContext) -> int:
    return max(0, context.options.max_calls - state["calls"])


def _reading_calls(context: LearningContext) -> int:
    return ceil(READING * context.options.max_calls)


def _blocking(state: LearningState, context: LearningContext) -> list[Rule]:
    drafts = [rule for rule in rules_in(state["drafts"]).values() if rule.executable]
    return [*Ledger(context.snapshot).stopping, *drafts]


def _distiller(state: LearningState, context: LearningContext) -> Distiller:
    stored = [] if context.sentence else Ledger(context.snapshot).stopping
    drafts = rules_in(state["drafts"])
    return Distiller(context.corpus, context.policy, _acting(state), stored, drafts)


def _review(state: LearningState, context: LearningContext) -> Review:
    history = context.history(state)
    if context.sentence:
        # It is written as the person meant it, whatever the verdicts say.
        history = History(list, context.snapshot)
    first = state["reviews"] == 0 and bool(history.runs)
    return Review(_distiller(state, context), state["drafts"], history, state["findings"], first)


def _decide(
    state: LearningState, context: LearningContext, trails: list[CallTrail], mined: list[Json]
) -> Gate:
    """The gate, once it has seen every proposal. Its ledger holds the decisions."""
    ledger, options, drafts = Ledger(context.snapshot), context.options, state["drafts"]
    history = History(lambda: trails, context.snapshot, options.max_false_blocks)
    gate = Gate(ledger, context.corpus.vocabulary, "model", "logs", "", (), history=history)
    rules = list(rules_in(drafts).values())
    if context.sentence:
        for rule in rules:
            if rule.executable and rule.when is None:
                context.confirm_ban(rule)
            words = {"text": context.policy} if len(rules) == 1 else {}
            replace(gate, source="user").admit(rule.proposal.model_copy(update=words))
    else:
        first = [Draft.model_validate(rule) for rule in drafts["first"]]
        # Repairs are fitted to the verdicts, so only first drafts show that the model knows better.
        trusted = history.bears_out([rule for rule in first if rule.executable], drafts["seen"])
        admit_best_first(
            replace(gate, tried=None if trusted else drafts["versions"]),
            [rule.proposal for rule in rules if rule.executable],
            [Rule.model_validate(rule) for rule in mined],
            options.max_rules,
        )
        advice = [rule for rule in rules if not rule.executable]
        lacking = [rule for rule in advice if rule.lacks]
        for rule in (*lacking, *[rule for rule in advice if not rule.lacks][:MAX_ADVICE]):
            gate.admit(rule.proposal)
        _retire_stand_ins(ledger)
    for problem in drafts["problems"]:
        ledger.note(None, "", "rejected", f"Not well-formed: {problem['text']}")
    return gate


def _retire_stand_ins(ledger: Ledger) -> None:
    """An earlier run's advice for a passage, now that a rule that blocks could be written."""
    passages = [rule.passage for rule in _proposed(ledger)]
    proposed = {each["rule"] for each in ledger.commit.decisions}
    for rule in ledger.snapshot.rules.values():
        stale = rule.active and not rule.executable and rule.id not in proposed
        covered = stale and any(quotes(rule.passage, passage) for passage in passages)
        if covered and not from_a_person(rule, ledger.snapshot):
            ledger.revise(rule, "retired", "A rule that blocks now covers it.", status="retired")


def _report(state: LearningState, context: LearningContext, gate: Gate) -> Learned:
    corpus, ledger, history = context.corpus, gate.ledger, gate.history
    assert history is not None
    drafts = {rule.text: rule for rule in rules_in(state["drafts"]).values()}
    if context.sentence and len(drafts) == 1:
        drafts = {context.policy: drafts.popitem()[1]}
    advice, rejected = [], []
    for each in ledger.commit.decisions:
        draft = drafts.get(each["text"], Draft(text="unknown"))
        if each["verdict"] == "rejected":
            calls = disputed_calls(draft, history)[:BLOCKS_KEPT] if draft.executable else []
            rejected.append(
                Rejected(**each, passage=draft.passage, when=draft.when, disputed=calls)
            )
        elif each["verdict"] != "retired" and not ledger.rules[each["rule"] or ""].executable:
            advice.append(Advice(**each, passage=draft.passage, lacks=draft.lacks))
    tested, kept = _test(ledger.stopping, corpus.trails.values(), context), _proposed(ledger)
    together = tested.standing(*tested.rules)
    passages = [rule.passage for rule in ledger.rules.values() if rule.active]
    reads_policy = context.chats and not context.sentence
    return Learned(
        calls=tested.calls,
        failed=together["failed"],
        passed=together["passed"],
        unjudged=together["unjudged"],
        model_judged=together["model_judged"],
        agreement=agreement(state["judgements"], corpus),
        left_out=corpus.left_out,
        tools=state["tools"],
        rules=tested.with_standing(kept),
        blocks=[b for rule in kept for b in worst_first(tested.blocks[rule.id])[:BLOCKS_KEPT]],
        advice=advice,
        rejected=rejected,
        uncovered=uncovered(context.policy, passages) if reads_policy else [],
        why_none="" if kept else _why_none(state, context, together, bool(rejected)),
        together=together,
        held_out_tasks=len(corpus.held_tasks),
        held_out=_held_out(state, context),
        verdicts=str(path) if (path := _verdicts_file(state, context)) else None,
        usage=context.asker.usage,
        run=str(context.journal.path) if context.journal else None,
        **context.reading,
    )


def _why_none(
    state: LearningState, context: LearningContext, counts: Standing, rejected: bool
) -> str:
    findings = state["findings"].values()
    if rejected:
        return "All that was proposed was rejected."
    if any(rule.lacks for rule in rules_in(state["drafts"]).values()):
        return "The fields of the tools' results are not known."
    if context.sentence or not context.corpus.trails:
        return "The model found nothing in it that the facts of a call can check."
    if not counts["failed"] + counts["passed"]:
        return "The model gave no verdict that it was sure of, or none that could be read."
    if not counts["failed"]:
        return "No conversation failed."
    if not context.chats:
        return "Mining found no pattern. It cannot read a policy, so try --model."
    if not findings:
        return "The model gave no view of the failures that could be read."
    return (
        f"Of the {len(findings)} failures that the model read, "
        f"{sum(not each['events'] for each in findings)} have no call to blame, and "
        f"{sum(not each['lesson'] for each in findings)} teach nothing that holds for other users."
    )


def _held_out(state: LearningState, context: LearningContext) -> Standing | None:
    corpus = context.corpus
    if not corpus.held_tasks:
        return None
    ledger = _decide(state, context, corpus.open, state["mined_without_held_out"]).ledger
    held = (trail for trail in corpus.trails.values() if trail.task in corpus.held_tasks)
    tested = _test(_proposed(ledger), held, context)
    return tested.standing(*tested.rules)


def _proposed(ledger: Ledger) -> list[StoredRule]:
    """The blocking rules that stand for a proposal, in the order in which they were admitted."""
    stopping = {rule.id: rule for rule in ledger.stopping}
    kept = (each["rule"] for each in ledger.commit.decisions if each["verdict"] != "rejected")
    return [stopping[id] for id in dict.fromkeys(kept) if id in stopping]


def _test(
    rules: Sequence[StoredRule], trails: Iterable[CallTrail], context: LearningContext
) -> Backtest:
    tested = Backtest({rule.id: rule for rule in rules}, context.snapshot.marks)
    for trail in trails:
        tested.add_trail(trail)
    return tested
