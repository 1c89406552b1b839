"""Distillation: a policy, a sentence or failures become rules about calls and replies.

The model always answers with edits, so mending one rule never makes it repeat the others.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple

from pydantic import ValidationError
from typing_extensions import TypedDict

from mpr.conversations.model import REPLY, Conversation
from mpr.errors import InputError
from mpr.memory.learning.backtest import BlockedCall, CallTrail
from mpr.memory.learning.calls.corpus import Corpus, in_turn
from mpr.memory.learning.calls.policy import quotes
from mpr.memory.learning.calls.prompting import Case, Prompt, fill, render, within_context
from mpr.memory.learning.calls.reflect import Finding, instructions_in, text_of
from mpr.memory.learning.calls.transcripts import (
    describe_about,
    describe_call,
    describe_conversation,
    describe_tool,
    describe_verdict,
    known,
    steps_of,
)
from mpr.memory.learning.gate import CHARS_A_TASK, CLOSE, History, opposed, summary
from mpr.memory.rules.call_facts import CallFacts, calls_of
from mpr.memory.rules.cel import condition
from mpr.memory.rules.conditions import blocks, concerns
from mpr.memory.rules.examples import broken_examples
from mpr.memory.rules.vocabulary import CALL_FACTS, check_rule, fields_read
from mpr.memory.store.snapshot import Snapshot
from mpr.models.chat import Chat, ask
from mpr.models.replies import read_json
from mpr.records import Call, Edit, Json, Lesson, Message
from mpr.rule import Proposal, Rule, StoredRule
from mpr.text import one_line, quoted, words_of

MAX_EDITS = 40
DISPUTES_SHOWN = 4
OWN_GROUP = 6
"""Tools with fewer cases than this share a prompt."""
_UNREADABLE = 'The reply is not a JSON object with a list named "edits". If it was cut, say less.'

Task = Literal["policy", "sentence", "logs", "repair", "live"]


class Draft(Proposal):
    lacks: str = ""
    """For advice: what would have to be known for it to be a rule that blocks."""

    @property
    def proposal(self) -> Proposal:
        return Proposal(**{name: value for name, value in self if name != "lacks"})


class Problem(TypedDict):
    tool: str
    text: str


class Drafts(TypedDict):
    """What the distiller has written so far. It is plain JSON."""

    rules: dict[str, Json]
    """Each `Draft` that stands, by the name that the model knows it by."""
    first: list[Json]
    """Each rule as it was first written, before any repair fitted it to the verdicts."""
    versions: int
    """How many rules were tried, revisions included."""
    problems: list[Problem]
    """What could not be used, and has not been asked about again."""
    reviewed: list[str]
    """The conditions whose back-test the model has seen."""
    seen: list[str]
    """The conversations that it saw before it wrote its first rules."""


def no_drafts() -> Drafts:
    return Drafts(rules={}, first=[], versions=0, problems=[], reviewed=[], seen=[])


def rules_in(drafts: Drafts) -> dict[str, Draft]:
    return {name: Draft.model_validate(rule) for name, rule in drafts["rules"].items()}


class Answer(NamedTuple):
    edits: list[Edit]
    problems: list[Problem]
    shown: Sequence[str] = ()


def with_answers(drafts: Drafts, answers: Iterable[Answer]) -> Drafts:
    rules, first, versions = dict(drafts["rules"]), list(drafts["first"]), drafts["versions"]
    problems = list(drafts["problems"])
    for answer in answers:
        problems += answer.problems
        for edit in answer.edits:
            name, rule = edit["id"], edit["rule"]
            if rule is None:
                rules.pop(name or "", None)
                continue
            versions += 1
            if name is None and _logic(rule) not in map(_logic, rules.values()):
                first.append(rule)
                rules[f"n{len(first)}"] = rule
            elif name is not None:
                rules[name] = rule
    return {**drafts, "rules": rules, "first": first, "versions": versions, "problems": problems}


@dataclass(frozen=True)
class Distiller:
    """Writes the prompts for rules, and reads the replies."""

    corpus: Corpus
    policy: str
    acting: Sequence[str]
    """The tools that may get rules."""
    stored: Sequence[StoredRule] = ()
    """The rules that the memory has already."""
    drafts: Mapping[str, Draft] = field(default_factory=dict)
    live: bool = False

    def prompt(
        self, task: Task, tools: Sequence[str], cases: Iterable[Case], room: int, **values: Any
    ) -> Prompt:
        corpus = self.corpus
        calls = {name: corpus.worked.get(name, []) for name in tools}
        sample = [call for each in calls.values() for call in each]
        # Logs often lack these two, and only the application can say what is in `context`.
        absent = [n for n in ("now", "context") if sample and not _any_has(sample, n)]
        names = [name for name in dict.fromkeys([*tools, *corpus.tools]) if name != REPLY][:80]
        width = max(room // (3 * max(1, len(names))), 150)
        defaults = dict.fromkeys(("tested", "problems", "lessons", "left", "own", "local"), ())
        values = {"policy": self.policy, **defaults, **values}
        return fill(
            "distiller",
            cases,
            room,
            task=task,
            tools=tools,
            facts={name: text for name, text in CALL_FACTS.items() if name not in absent},
            described=[self._describe(name, name in tools, width) for name in names],
            about=[line for name in tools for line in describe_about(name, calls[name])],
            logged=bool(corpus.trails),
            stored=[_line(rule, rule.id if self.live else None) for rule in self.stored],
            drafts={name: _line(rule, name) for name, rule in self.drafts.items()},
            chars_a_task=CHARS_A_TASK,
            **values,
        )

    def read(self, reply: str, task: Task, strict: bool = True) -> Answer:
        """The usable edits, and what is wrong with the others, in words that allow a repair.

        Unless `strict`, a rule whose condition is broken is kept as advice.
        """
        items = (read_json(reply) or {}).get("edits")
        if not isinstance(items, list):
            return Answer([], [Problem(tool="", text=_UNREADABLE)])
        edits, problems = [], []
        for item in items[:MAX_EDITS]:
            try:
                edits.append(self._edit(item, task, strict))
            except InputError as error:
                fields = item if isinstance(item, dict) else {}
                tool = next((n for n in self.acting if n in str(fields.get("action"))), "")
                written = one_line(json.dumps(item, ensure_ascii=False), 3000)
                problems.append(Problem(tool=tool, text=f"{one_line(str(error))} In: {written}"))
        if len(items) > MAX_EDITS:
            text = f"Only the first {MAX_EDITS} of {len(items)} edits were read."
            problems.append(Problem(tool="", text=text))
        return Answer(edits, problems)

    def _describe(self, name: str, in_full: bool, width: int) -> str:
        corpus, tool = self.corpus, self.corpus.tools[name]
        calls, results = corpus.worked.get(name, []), corpus.results[name]
        if not in_full and calls:
            tool = {**tool, "parameters": {}}
        if not in_full and calls and name in self.acting:
            width = min(width, 300)
        return describe_tool(name, tool, calls, results, width)

    def _edit(self, item: Any, task: Task, strict: bool) -> Edit:
        if not isinstance(item, dict):
            raise InputError("It is not a JSON object.")
        op, name = item.get("op", "add"), item.get("id")
        if op not in ("add", "revise", "retire"):
            raise InputError("`op` must be add, revise or retire.")
        if op == "add":
            name = None
        elif not isinstance(name, str) or not (self.live or name in self.drafts):
            raise InputError(f"`{op}` needs the `id` of one of your rules.")
        if op == "retire":
            return Edit(op=op, id=one_line(name or "", 40), rule=None)
        # A revision need only give the fields that change.
        rules: Mapping[str, Rule] = {**{rule.id: rule for rule in self.stored}, **self.drafts}
        old = rules.get(name or "")
        draft = _draft({**(dict(old) if old else {}), **item})
        try:
            draft = self._checked(draft, task, item)
        except InputError:
            if strict:
                raise
            draft = Draft(text=draft.text)
        fields = set(Rule.model_fields) if self.live else None
        rule = draft.model_dump(mode="json", include=fields)
        return Edit(op=op, id=name and one_line(name, 40), rule=rule)

    def _checked(self, draft: Draft, task: Task, given: Collection[str]) -> Draft:
        if task == "sentence" or not quotes(draft.passage, self.policy):
            if task == "policy":
                raise InputError("`passage` must be the policy's own words, copied exactly.")
            draft = draft.model_copy(update={"passage": ""})
        if why := self._quoted(f"{draft.text}\n{draft.when or ''}\n{draft.passage}", task):
            raise InputError(why)
        # Tools are not listed for a choice, so a `prefer` can only advise.
        if draft.effect in ("advise", "prefer"):
            return Draft(text=draft.text, passage=draft.passage, lacks=draft.lacks)
        if not self.live and (guessed := self._guessed_fields(draft)):
            lacks = f"No tool is known to return {', '.join(f'`{n}`' for n in guessed)}."
            if close := get_close_matches(guessed[0], self.corpus.result_fields, 1, 0.8):
                raise InputError(f"{lacks} Did you mean `{close[0]}`?")
            return Draft(text=draft.text, passage=draft.passage, lacks=lacks)
        check_rule(draft, self.corpus.vocabulary)
        if not self.live and not (draft.actions and {*draft.actions} <= {*self.acting, REPLY}):
            raise InputError(f"`action` must be one of: {', '.join([*self.acting, REPLY])}.")
        self._check_it_runs(draft)
        draft = _with_sound_examples(draft, task, given)
        # Examples that were copied from the logs have done their job, and may not be stored.
        if self._quoted(draft.model_dump_json(include={"blocks", "allows"}), task):
            draft = draft.model_copy(update={"blocks": (), "allows": ()})
        return draft.model_copy(update={"lacks": ""})

    def _quoted(self, text: str, task: Task) -> str | None:
        """What a person wrote is no customer's, and a live learner has a check of its own."""
        if task in ("sentence", "live"):
            return None
        return self.corpus.quotes_a_customer(text, self.policy)

    def _guessed_fields(self, rule: Rule) -> list[str]:
        """The fields of results that it reads, and that no schema, example or log has."""
        return sorted(fields_read(rule) - self.corpus.result_fields)

    def _check_it_runs(self, rule: Rule) -> None:
        """A record that was never looked up is a finding. A field that none has is a mistake."""
        worked = self.corpus.worked
        found = [blocks(rule, c) for n in worked if concerns(rule, n) for c in worked[n]]
        unknown = [b.unknown for b in found if b and b.unknown is not None and not b.cannot_tell]
        unread = any((u.missing or "").split(".")[:-1] == ["action", "about"] for u in unknown)
        if unknown and len(unknown) == len(found) and not unread:
            raise InputError(f"It cannot be evaluated on any logged call. {unknown[0].reason}")


@dataclass(frozen=True)
class Review:
    """What the back-test has to say of the drafts, and which failures they miss.

    The `first` review of logs brings the failures. Later ones only ask for repairs.
    """

    distiller: Distiller
    drafts: Drafts
    history: History
    findings: Mapping[str, Finding]
    first: bool

    def groups(self) -> list[list[str]]:
        """The tools that are asked about together, those with most to mend first."""
        cases: dict[str, int] = defaultdict(int)
        for tool in (*self.distiller.acting, REPLY):
            missed = self._missed([tool])
            # Failures that nobody has read are worth a call only if none has been read.
            cases[tool] = sum(t.episode in self.findings or not self.findings for t, _ in missed)
        for rule in self._disputed_rules().values():
            cases[rule.actions[0]] += 1
        for problem in self.drafts["problems"]:
            cases[problem["tool"] or self._catch_all] += 1
        due = sorted((tool for tool in cases if cases[tool]), key=lambda tool: -cases[tool])
        if not self.history.runs:
            return [due] if due else []
        rare = [tool for tool in due if cases[tool] < OWN_GROUP]
        own = [[tool] for tool in due if tool not in rare]
        return own + [rare[start : start + 8] for start in range(0, len(rare), 8)]

    def prompt(self, tools: Sequence[str], room: int) -> Prompt:
        """Disputed blocks, missed failures and passed calls take turns."""
        corpus, width = self.distiller.corpus, max(room // 60, 300)
        disputed = {n: r for n, r in self._disputed_rules().items() if r.actions[0] in tools}
        false = in_turn(self._disputes(name, rule, width) for name, rule in disputed.items())
        missed = self._missed(tools)
        passed = corpus.varied((trail for trail in corpus.open if trail.passed), tools)
        made = ((trail, self._calls(trail, tools)) for trail in passed)
        right = [(trail, calls[-1]) for trail, calls in made if calls][: len(missed) + 2]
        wrong = in_turn([false, (self._missed_case(t, call, width) for t, call in missed[:40])])
        others = (self._case("RIGHT", trail, call, width // 2) for trail, call in right)
        cases = in_turn([iter_wrong := iter(wrong), iter_wrong, others])
        tested = {
            name: self._back_test(rule)
            for name, rule in self.distiller.drafts.items()
            if rule.executable and self.history.runs and {*rule.actions} & {*tools}
        }
        problems = [each["text"] for each in self._problems(tools)]
        # Only some of the calls fit, so what was found in all of them is listed apart.
        found = (self.findings[t.episode] for t, _ in missed if t.episode in self.findings)
        lessons = [f"{each['lesson']} (Seen: {each['cause']})" for each in found][: room // 3000]
        values = {"tested": tested, "problems": problems, "lessons": lessons}
        return self.distiller.prompt("logs" if missed else "repair", tools, cases, room, **values)

    def after(self, groups: Sequence[Sequence[str]], answers: Sequence[Answer]) -> Drafts:
        """The drafts, once these groups have been asked about."""
        drafts, tools = self.drafts, [tool for group in groups for tool in group]
        shown = [_key(r) for r in self._disputed_rules().values() if r.actions[0] in tools]
        seen = [id for answer in answers for id in answer.shown] if self.first else []
        asked: Drafts = {
            **drafts,
            "problems": [each for each in drafts["problems"] if each not in self._problems(tools)],
            "reviewed": [*drafts["reviewed"], *shown],
            "seen": sorted({*drafts["seen"], *seen}),
        }
        return with_answers(asked, answers)

    @property
    def _catch_all(self) -> str:
        """The tool whose group is told of the problems that are about no tool."""
        return next(iter(self.distiller.acting), REPLY)

    def _problems(self, tools: Collection[str]) -> list[Problem]:
        return [p for p in self.drafts["problems"] if (p["tool"] or self._catch_all) in tools]

    def _calls(self, trail: CallTrail, tools: Collection[str]) -> list[CallFacts]:
        replies = trail.replies[-1:] if REPLY in tools and trail.passed else []
        return [*self.distiller.corpus.suspects(trail, tools), *replies]

    def _missed(self, tools: Collection[str]) -> list[tuple[CallTrail, CallFacts]]:
        """For each failure, a call that is to blame and that no rule blocks."""
        if not self.first:
            return []
        corpus = self.distiller.corpus
        rules = [*self.distiller.stored, *self.distiller.drafts.values()]
        tests = (self.history.test(rule).blocks[""] for rule in rules if rule.executable)
        blocked = {(each["conversation"], each["event"]) for test in tests for each in test}
        missed = []
        for trail in corpus.varied((t for t in corpus.open if t.passed is False), tools):
            calls = self._calls(trail, tools)
            if finding := self.findings.get(trail.episode):
                calls = [call for call in calls if call.index in finding["events"]]
                if REPLY in tools and not finding["events"]:
                    calls = trail.checked[-1:]
                calls = calls if finding["lesson"] else []
            if calls and not any((trail.episode, call.index) in blocked for call in calls):
                missed.append((trail, calls[0]))
        return sorted(missed, key=lambda pair: pair[0].episode not in self.findings)

    def _disputed_rules(self) -> dict[str, Draft]:
        return {
            name: rule
            for name, rule in self.distiller.drafts.items()
            if rule.executable
            and _key(rule) not in self.drafts["reviewed"]
            and (disputed_calls(rule, self.history) or self.history.objection(rule, (), None))
        }

    def _disputes(self, name: str, rule: Rule, width: int) -> Iterator[Case]:
        trails, by_task = self.history.trails, defaultdict(list)
        for each in disputed_calls(rule, self.history):
            by_task[trails[each["conversation"]].task].append(each)
        named = condition(rule.when).constants if rule.when else ()
        for each in in_turn(by_task.values())[:DISPUTES_SHOWN]:
            trail, label = trails[each["conversation"]], f"BLOCKED by {name}"
            note = (
                f"It could not be evaluated: {each['unevaluated']}" if each["unevaluated"] else ""
            )
            yield self._case(label, trail, trail.at(each["event"]), width, note, named)

    def _missed_case(self, trail: CallTrail, call: CallFacts, width: int) -> Case:
        if finding := self.findings.get(trail.episode):
            note = f"This is to blame: {finding['cause']}"
            return self._case("WRONG", trail, call, width, note)
        note = "Nobody has read it, so the mistake may lie elsewhere."
        return self._case("SUSPECT", trail, call, width, note)

    def _case(
        self,
        label: str,
        trail: CallTrail,
        call: CallFacts,
        width: int,
        note: str = "",
        results: Collection[str] = (),
    ) -> Case:
        corpus = self.distiller.corpus
        conversation, note = corpus.masked(trail.episode), corpus.redactor.text(note)
        call = corpus.masked_call(trail.episode, call.index)
        if comment := conversation.get("comment"):
            note += f" Comment: {one_line(comment, 300)}"
        head = quoted(f"{label}. Verdict: {describe_verdict(conversation)}. {note}")
        return trail.episode, f"{head}\n  {describe_call(call, conversation, width, results)}"

    def _back_test(self, rule: Rule) -> str:
        history, corpus = self.history, self.distiller.corpus
        record = history.record(rule)
        objection = history.objection(rule, (), None)
        notes = [f"It will be REJECTED. {objection}" if objection else f"So far {summary(record)}."]
        if memorised := history.memorised(rule):
            notes.append(f"The value is {memorised[1]!r}.")
        caught = [b for b in history.test(rule).blocks[""] if b["counts"] and not b["passed"]]
        calls = [(history.trails[each["conversation"]], each["event"]) for each in caught]
        real = {t.episode for t, event in calls if not corpus.is_cleared(t, t.at(event))}
        if idle := record.failed_stopped - len(real):
            notes.append(f"In {idle} of the failed, a passed one made the very call that it stops.")
        return quoted(" ".join(notes))


def disputed_calls(rule: Rule, history: History) -> list[BlockedCall]:
    """Its false blocks. If it has none and is still turned down, those that have no verdict."""
    blocked = history.test(rule).blocks[""]
    false = [each for each in blocked if each["counts"] and each["passed"]]
    unjudged = [each for each in blocked if (each["passed"], each["status"]) == (None, "ok")]
    return unjudged if unjudged and not false and history.objection(rule, (), None) else false


def distil(
    chat: Chat,
    conversation: Conversation,
    lesson: Lesson,
    snapshot: Snapshot,
    instructions: str | None = None,
) -> Lesson:
    """One conversation's lesson, with edits of the memory. An ungrounded reflection yields none.

    `instructions` replace our guidance. The facts and the format of a reply are still explained.
    """
    if lesson["ungrounded"]:
        return lesson
    corpus, calls = Corpus([{**conversation, "judged_from": 0}]), list(lesson["calls"])
    near = [rule for rule, _ in snapshot.similar(lesson["reflection"], 5)]
    related = {rule.id: rule for rule in (*near, *snapshot.executable)}.values()
    # What another thread taught may be that customer's wish, or quote them.
    shared = [r for r in related if not r.threads or conversation.get("task") in r.threads]
    steps = steps_of(conversation)
    blamed = steps[min(lesson.get("cited") or len(steps), len(steps)) - 1] if steps else 0
    call = next(calls_of(conversation, blamed, replies=True), None)
    schema = _schema_of_one_rule(list(corpus.tools))

    def attempt(room: int) -> Answer:
        stored = shared[: 8 if chat.local else room // 1500]
        policy = instructions_in(conversation)
        distiller = Distiller(corpus, policy, list(corpus.tools), stored, live=True)
        parts = [describe_conversation(conversation, room // 2, [call.name] if call else [])]
        if call:
            parts += [
                "The facts of the blamed step:",
                describe_call(call, conversation, room // 40),
            ]
        cases = [(conversation["id"], "\n".join(parts))]
        values = {"own": instructions, "local": chat.local, "reflection": lesson["reflection"]}
        messages = distiller.prompt("live", distiller.acting, cases, room, **values).messages
        first = _asked(chat, messages, calls, schema)
        if not (problems := distiller.read(first, "live").problems):
            return distiller.read(first, "live")
        messages.append(Message(role="assistant", content=first[:8000]))
        messages.append(Message(role="user", content=render("repair", problems=problems)))
        second = _asked(chat, messages, calls, schema)
        # No retry will bring this lesson back, so a rule that stays broken is kept as advice.
        readings = (distiller.read(each, "live", strict=False).edits for each in (second, first))
        return Answer(next(filter(None, readings), []), distiller.read(second, "live").problems)

    edits, problems, _ = within_context(attempt)
    edits = [with_twin(chat, snapshot, edit, calls) for edit in edits]
    return {**lesson, "edits": edits, "problems": [p["text"] for p in problems], "calls": calls}


def with_twin(chat: Chat, snapshot: Snapshot, edit: Edit, calls: list[Call]) -> Edit:
    """New advice that is close to old advice is shown beside it: are they the same?"""
    rule = edit["rule"]
    if edit["op"] != "add" or rule is None or rule["effect"] != "advise":
        return edit
    for old, score in snapshot.similar(rule["text"], 10):
        if score < CLOSE or words_of(old.text) == words_of(rule["text"]):
            break
        if old.status != "retired" and not opposed(old.text, rule["text"]):
            question = Message(role="user", content=render("same", a=old.text, b=rule["text"]))
            choices = ["yes", "no"] if chat.local else None
            calls.append(ask(chat, "distiller", [question], calls, choices=choices))
            answer = words_of(calls[-1]["reply"].rpartition("</think>")[2])
            return {**edit, "id": old.id if answer[:1] == ("yes",) else None}
    return edit


def _any_has(calls: Iterable[CallFacts], fact: str) -> bool:
    return any(known(call.facts, [fact]) for call in calls)


def _asked(chat: Chat, messages: list[Message], calls: list[Call], schema: Json) -> str:
    calls.append(ask(chat, "distiller", list(messages), calls, schema=schema))
    return calls[-1]["reply"]


def _schema_of_one_rule(tools: Sequence[str]) -> Json:
    """For a model too small to keep to the format unless its decoding is constrained."""
    fields = {
        "op": {"const": "add"},
        "text": {"type": "string", "minLength": 15, "maxLength": 140},
        "effect": {"enum": ["advise", "forbid"]},
        "action": {"enum": [*tools, None]},
        "when": {"type": ["string", "null"], "maxLength": 80},
    }
    edit = {"type": "object", "properties": fields, "required": list(fields)}
    edits = {"type": "array", "items": edit, "maxItems": 1}
    return {"type": "object", "properties": {"edits": edits}, "required": ["edits"]}


def _draft(item: Json) -> Draft:
    given = {name: item[name] for name in Draft.model_fields if item.get(name) is not None}
    given |= {name: text_of(item, name, 1500) for name in ("passage", "lacks")}
    given.setdefault("effect", "forbid" if "action" in given and "when" in given else "advise")
    try:
        return Draft.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"`{'.'.join(map(str, first['loc']))}`: {first['msg']}.") from error


def _with_sound_examples(draft: Draft, task: Task, given: Collection[str]) -> Draft:
    """New examples must hold. Of those that a revision inherits, only those that do are kept."""

    def broken(**examples: Any) -> list[str]:
        fields = {**dict(draft.proposal), "blocks": (), "allows": (), **examples}
        return list(broken_examples(StoredRule(id="", **fields)))

    kept = {}
    for kind in ("blocks", "allows"):
        examples = getattr(draft, kind)
        if kind in given and (problems := broken(**{kind: examples})):
            raise InputError(problems[0])
        kept[kind] = tuple(each for each in examples if not broken(**{kind: (each,)}))
    complete = kept["blocks"] and (kept["allows"] or draft.when is None)
    is_new = "id" not in given
    if is_new and not complete and (draft.passage or task == "sentence") and task != "live":
        raise InputError("It needs an example that it blocks under `blocks`, and one in `allows`.")
    return draft.model_copy(update=kept)


def _logic(rule: Json) -> tuple[Any, ...]:
    return rule["action"], rule["when"], rule["text"] if rule["effect"] == "advise" else None


def _key(rule: Rule) -> str:
    return f"{rule.action}: {rule.when}"


def _line(rule: Rule, id: str | None) -> str:
    fields = rule.model_dump(include={"text", "effect", "action", "when"}, exclude_none=True)
    if id and isinstance(rule, StoredRule):
        fields["standing"] = f"{rule.status}: {rule.reason}"
    return quoted(json.dumps({"id": id, **fields} if id else fields, ensure_ascii=False))
