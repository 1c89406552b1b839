"""An episode as pages: one for each step, and a last one that says why it ended as it did."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

from mpr.debugger.steps import StepView, exchange, spent
from mpr.debugger.views import (
    TONES,
    Document,
    Line,
    Section,
    columns,
    count,
    decision_lines,
    filled,
    folded,
    line,
    logic,
    section,
    sections_text,
    stand_in,
)
from mpr.errors import InputError
from mpr.memory.rules.game_facts import Situation, goal_of
from mpr.records import (
    Call,
    Decision,
    Edit,
    Episode,
    Json,
    Message,
    Signal,
    Try,
    calls_of,
    prompts_of,
)
from mpr.runs.folder import LossCause, Run, WhyFinding, read_finding, row_of
from mpr.text import one_line

ROUTINE_FIRINGS, SIGNALS_SHOWN = 5, 2
TROUBLES = {
    "loop": "loop",
    "no_effect": "no effect",
    "rejected": "rejection",
    "unreadable": "unreadable reply",
}


class Block(NamedTuple):
    """An action that the agent asked for, or that involves what the task names, and never took."""

    action: str
    rule: str
    steps: list[int]


class EpisodeView(Document):
    """A step's page is its number."""

    def __init__(self, run: Run, id_: str) -> None:
        self.run, self.id = run, id_
        self.episode = run.episode(id_)
        self.steps = self.episode["steps"]
        self.end = len(self.steps) + bool(self.episode["unfinished"]) + 1
        self.title = one_line(goal_of(self.episode["start"]), 300)
        self.outcome = self.episode["outcome"]
        self.ending = ending(self.episode["outcome"], self.episode["stop"])
        self.name = one_line(f"{self.episode['kind']} {self.episode['attempt']} ({id_})")
        self._situations = [Situation.at_start(self.episode["start"])]

    def heading(self, page: int) -> str:
        return "Outcome" if page == self.end else f"Step {page} of {self.end - 1}"

    def entry(self, page: int) -> Line:
        """A page in a list of them. Its label names its troubles."""
        if page == self.end:
            return line("", self.ending, TONES[self.outcome])
        troubles = self.troubles.get(page, [])
        action = self.steps[page - 1]["action"] if page <= len(self.steps) else "(not executed)"
        return line(", ".join(troubles), one_line(action), "warn" if troubles else "")

    def page(self, page: int) -> list[Section]:
        return self._outcome() if page == self.end else self.step(page).sections()

    def step(self, page: int) -> StepView:
        for past in self.steps[len(self._situations) - 1 : page - 1]:
            self._situations.append(self._situations[-1].after(past["action"], past["result"]))
        step = self.steps[page - 1] if page <= len(self.steps) else None
        situation = self._situations[min(page - 1, len(self.steps))]
        recall = step["recall"] if step else None
        rules = self.episode["rules"]
        cause = self._cause["rule"] if self._cause else None
        return StepView(situation, rules, recall, self._tries(page), step, self._routine, cause)

    def prompts(self, page: int) -> list[Section]:
        return [exchange(call, prompt) for call, prompt in self.calls(page)]

    def calls(self, page: int) -> list[tuple[Call, list[Message]]]:
        """The page's model calls: a step's by the actor, the outcome's by the other roles."""
        lesson = self.episode["lesson"]
        calls: Sequence[Call] = [call for each in self._tries(page) for call in each["calls"]]
        if page == self.end:
            calls = lesson["calls"] if lesson else []
        return [(call, self._prompts[id(call)]) for call in calls]

    def json(self, pages: Sequence[int], prompts: bool) -> Json:
        result: Json = {**self.episode, "decisions": self.decisions}
        result["steps"] = [{"step": n, **self.steps[n - 1]} for n in pages if n <= len(self.steps)]
        result |= {"blocked": [each._asdict() for each in self.blocks], "why": self.finding}
        if prompts:
            result["prompts"] = [
                {"step": page, "role": call["role"], "messages": messages, "reply": call["reply"]}
                for page in pages
                for call, messages in self.calls(page)
            ]
        return result

    @property
    def decisions(self) -> list[Decision]:
        return list(self.run.commits.get(self.id, {}).get("decisions", ()))

    @cached_property
    def finding(self) -> WhyFinding | None:
        return read_finding(self.run, self.episode) if self.outcome == "lost" else None

    @cached_property
    def blocks(self) -> list[Block]:
        if self.outcome != "lost":
            return []
        return blocks_in(self.episode, [self.step(page) for page in range(1, self.end)])

    @property
    def blamed(self) -> int | None:
        """The step that the experiment or the reflection singles out, if either does."""
        return cause["step"] if (cause := self._cause) else self._reflected_on

    def reread(self) -> None:
        """After an experiment."""
        for name in ("finding", "_routine"):
            self.__dict__.pop(name, None)

    @cached_property
    def troubles(self) -> dict[int, list[str]]:
        """By page. Read from the steps too, since not every recorder extracts signals."""
        found = [(signal["step"], signal["kind"]) for signal in self.episode["signals"]]
        for page in range(1, self.end):
            layers = [each["rejection"]["layer"] for each in self._tries(page) if each["rejection"]]
            found += [(page, "unreadable" if layer == "reply" else "rejected") for layer in layers]
        idle = (n for n, step in enumerate(self.steps, 1) if step["result"].get("no_effect"))
        found += [(page, "no_effect") for page in idle]
        troubles: dict[int, list[str]] = {}
        for page, kind in sorted(set(found)):
            if kind in TROUBLES:
                troubles.setdefault(page, []).append(TROUBLES[kind])
        return troubles

    def first_difference(self, other: "EpisodeView") -> int | None:
        """The first page on which the two act differently or get different results."""
        moves = ([(s["action"], s["result"]["text"]) for s in v.steps] for v in (self, other))
        return next((n for n, (a, b) in enumerate(zip_longest(*moves), 1) if a != b), None)

    @cached_property
    def _routine(self) -> set[str]:
        rules = self.episode["rules"]
        fired = Counter(id_ for step in self.steps for id_ in step["fired"] if id_ in rules)
        often = max(ROUTINE_FIRINGS, len(self.steps) / 3)
        ids = {id_ for id_, n in fired.items() if n >= often and rules[id_]["effect"] == "forbid"}
        return ids - {self._cause["rule"]} if self._cause else ids

    @property
    def _cause(self) -> LossCause | None:
        with suppress(InputError):
            return next(iter(self.finding["causes"]), None) if self.finding else None
        return None

    @property
    def _reflected_on(self) -> int | None:
        lesson = self.episode["lesson"]
        step = lesson["blamed"] if lesson and not lesson["ungrounded"] else None
        return step if step and 1 <= step < self.end else None

    @cached_property
    def _prompts(self) -> dict[int, list[Message]]:
        calls = calls_of(self.episode)
        return dict(zip(map(id, calls), prompts_of(calls), strict=True))

    def _tries(self, page: int) -> list[Try]:
        if page <= len(self.steps):
            return self.steps[page - 1]["tries"]
        return self.episode["unfinished"] if page < self.end else []

    def _outcome(self) -> list[Section]:
        lesson = self.episode["lesson"]
        proposals = [each for edit in lesson["edits"] for each in _edit(edit)] if lesson else []
        proposals += (
            [line("malformed", each, "bad") for each in lesson["problems"]] if lesson else []
        )
        return filled(
            section("Why", self.why()),
            section("Reflection", self._reflection()),
            section("Blocked", block_lines(self.episode, self.blocks, self._cause)),
            section("Signals", signal_lines(self.episode, self.blocks)),
            section("Proposal", proposals),
            section("Gate", decision_lines(self.decisions)),
            section("Episode", self._facts()),
        )

    def why(self) -> Iterator[Line]:
        try:
            finding = self.finding
        except InputError as error:
            yield line("experiment", error, "warn")
            return
        episode = self.episode
        untold = not episode["lesson"] and self.run.header["source"].get("environment")
        if finding:
            yield from finding_lines(episode, finding)
        elif episode["outcome"] == "lost" and episode["rules"] and untold:
            untested = "Not tested yet. `mpr why`, or x in the app, forks it without each rule."
            yield line("experiment", untested, "dim")

    def _facts(self) -> Iterator[Line]:
        episode = self.episode
        row = row_of(episode)
        yield line("outcome", self.ending, TONES[self.outcome])
        yield line("task", episode["task"])
        if not self.steps:
            yield line("saw", episode["start"]["text"])
        yield line("actor", episode["actor"])
        forced = f"{row['forced']} left no choice, {count(row['rejections'], 'rejection')}"
        yield line("steps", f"{row['steps']} ({forced}), {episode['seconds']:.2f} s")
        for role, usage in row["usage"].items():
            yield line(f"{role} use", spent(usage), "dim")

    def _reflection(self) -> Iterator[Line]:
        if (lesson := self.episode["lesson"]) is None:
            return
        if blamed := self._reflected_on:
            yield line("blamed", f"step {blamed}: {self.entry(blamed).text}", "strong")
        elif not lesson["ungrounded"]:
            yield line("blamed", "no single step", "dim")
        yield line("reflection", lesson["reflection"])
        if lesson["ungrounded"]:
            yield line("ungrounded", f"{lesson['ungrounded']} So it yields no rule.", "bad")
        elif not lesson["edits"] and not lesson["problems"]:
            yield line("", "No change to the rules was proposed.", "dim")


def finding_text(view: EpisodeView) -> Iterator[str]:
    return sections_text([section(f"{view.name}: {view.title}", view.why())])


def comparison_text(original: EpisodeView, fork: EpisodeView) -> Iterator[str]:
    """Both episodes' actions, from their first difference on."""
    first = original.first_difference(fork)
    outcomes = [
        line(name, f"{view.ending}, after {count(len(view.steps), 'step')}")
        for name, view in (("original", original), ("fork", fork))
    ]
    yield from sections_text([section(original.title, outcomes)])
    if first is None:
        yield "\nThe fork repeats the original, step for step."
        return
    actions = ([step["action"] for step in view.steps[first - 1 :]] for view in (original, fork))
    pairs = enumerate(zip_longest(*actions, fillvalue=""), first)
    yield ""
    yield from columns([("step", "original", "fork"), *((n, a, b) for n, (a, b) in pairs)])


def steps_named(steps: list[int]) -> str:
    listed = ", ".join(map(str, steps[:6])) + (", …" if len(steps) > 6 else "")
    return f"{'steps' if len(steps) > 1 else 'step'} {listed}"


def ending(outcome: str, stop: str) -> str:
    plain = stop in (outcome, "") or outcome == "unjudged"
    return one_line(outcome if plain else f"{outcome}: {stop}")


def _edit(edit: Edit) -> Iterator[Line]:
    rule = edit["rule"] or {}
    yield line(edit["op"], f"{edit['id'] or ''}  {rule.get('text', '')}".strip(), "", edit["id"])
    if rule:
        does = logic(rule.get("effect", "advise"), rule.get("action"), rule.get("when"))
        yield line("", does, "code")


def blocks_in(episode: Episode, steps: Sequence[StepView]) -> list[Block]:
    """Those of `forbid` rules first: a `prefer` only ever puts an action off."""
    taken = {step["action"] for step in episode["steps"]}
    untaken = {action for signal in episode["signals"] if (action := _untaken(signal))}
    found: dict[tuple[str, str], set[int]] = {}
    for number, view in enumerate(steps, 1):
        for each in view.tries:
            if each["rejection"] and (rule := each["rejection"]["rule"]):
                found.setdefault((each["action"] or "", rule), set()).add(number)
        for action in untaken.intersection(view.situation.offered or ()):
            if rule := view.blocker(action):
                found.setdefault((action, rule), set()).add(number)
    blocks = [Block(*key, sorted(at)) for key, at in found.items() if key[0] not in taken]
    return sorted(blocks, key=lambda each: (_prefers(episode, each.rule), each.steps, each.action))


def block_lines(episode: Episode, blocks: list[Block], cause: LossCause | None) -> Iterator[Line]:
    by_rule: dict[str, list[Block]] = {}
    for each in blocks:
        by_rule.setdefault(each.rule, []).append(each)
    minor = [id_ for id_ in by_rule if _prefers(episode, id_)]
    minor = minor if len(minor) < len(by_rule) else []
    if cause:
        minor = [id_ for id_ in by_rule if id_ != cause["rule"]]
    for id_ in sorted(by_rule, key=minor.__contains__):
        lines = [
            line("blocked", f"`{each.action}` at {steps_named(each.steps)}", "bad")
            for each in by_rule[id_]
        ]
        text = episode["rules"][id_]["text"] if id_ in episode["rules"] else ""
        lines.append(line("by rule", f"{id_}  {text}", "", id_))
        yield from folded(lines) if id_ in minor else lines
    if minor:
        actions = count(sum(len(by_rule[id_]) for id_ in minor), "other action")
        yield stand_in("folded", f"{actions}, blocked by {count(len(minor), 'rule')}")


def signal_lines(episode: Episode, blocks: list[Block]) -> Iterator[Line]:
    """The learner's record calls an action that was never taken ignored, even if it was blocked."""
    blocked = {each.action for each in blocks}
    seen: Counter[str] = Counter()
    for each in episode["signals"]:
        if _untaken(each) not in blocked:
            kind = each["kind"].replace("_", " ")
            seen[kind] += 1
            shown = [line(f"step {each['step']}", f"{kind}: {each['detail']}")]
            yield from folded(shown) if seen[kind] > SIGNALS_SHOWN else shown
    if more := [f"{n - SIGNALS_SHOWN} more {k}" for k, n in seen.items() if n > SIGNALS_SHOWN]:
        yield stand_in("folded", ", ".join(more))


def finding_lines(episode: Episode, finding: WhyFinding) -> Iterator[Line]:
    if finding["causes"]:
        yield from _cause(episode, finding, finding["causes"][0])
    else:
        yield line("experiment", _no_cause(finding), "strong")
    for each in finding["causes"][1:]:
        again = f", and {each['replays_won']} of {each['replays']} replays"
        won = f"Without it this is won too{again if each['replays'] else ''}."
        yield line("less likely", f"{each['rule']}  {each['text']} {won}", "dim", each["rule"])
    if untried := finding["untried"]:
        why = finding["stop"] or "Raise --max-forks."
        yield line("not tried", f"{count(len(untried), 'rule')} that acted. {why}", "warn")
    elif finding["stop"]:
        yield line("cut short", finding["stop"], "warn")
    cleared = f"{count(len(finding['cleared']), 'rule')} cleared"
    cost = f"; {spent(finding['usage'])}" if finding["usage"]["calls"] else ""
    played = f"{count(len(finding['forks']), 'fork')} by {finding['actor']}"
    yield line("tried", f"{played}, {cleared}{cost}", "dim")


def _cause(episode: Episode, finding: WhyFinding, cause: LossCause) -> Iterator[Line]:
    id_, step = cause["rule"], cause["step"]
    yield line("lost to", f"{id_}  {cause['text']}", "strong", id_)
    if rule := episode["rules"].get(id_):
        yield line("", logic(rule["effect"], rule["action"], rule["when"]), "code")
    was = [f"`{each['action']}`" for each in episode["steps"][step - 1 : step]]
    did = f"The agent chose {was[0] if was else 'nothing'}"
    if cause["blocked"]:
        yield line(f"step {step}", f"It blocked `{cause['instead']}`. {did}.", "bad")
    else:
        yield line(f"step {step}", f"{did}, and without the rule `{cause['instead']}`.", "bad")
    won = f"Without it from that step on, the task is won in {count(cause['steps'], 'step')}."
    yield line("experiment", won, "good")
    if cause["replays"] and finding["replays"]:
        off, on = (f"{each['replays_won']} of {each['replays']}" for each in (cause, finding))
        luck = (
            cause["replays_won"] / cause["replays"] <= finding["replays_won"] / finding["replays"]
        )
        doubt = " So the fork's win may be luck." if luck else ""
        text = f"{off} won without it, and {on} with it.{doubt}"
        yield line("replays", text, "warn" if luck else "")


def _no_cause(finding: WhyFinding) -> str:
    if not finding["cleared"]:
        return "No fork was finished." if finding["untried"] else "No rule changed any choice."
    together = {
        True: " It is won without all of them.",
        False: " It is lost without all of them too.",
        None: "",
    }[finding["won_without_all"]]
    return f"It is still lost without any one of the rules that were tried.{together}"


def _prefers(episode: Episode, id_: str) -> bool:
    return id_ in episode["rules"] and episode["rules"][id_]["effect"] == "prefer"


def _untaken(signal: Signal) -> str | None:
    """A signal holds its action only inside its sentence."""
    return signal["detail"][1:].rpartition("`")[0] if signal["kind"] == "ignored" else None
