"""What a finished episode changes in the memory: its evidence, the gate's decisions on its
lesson, and the rules that its outcome moves up or down."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from math import log, sqrt
from typing import Protocol

from mpr.memory.learning.backtest import AnyTrail, blocked_win, fires_in, trail_of
from mpr.memory.learning.gate import Gate
from mpr.memory.learning.ledger import Commit, Ledger, SavedCommit
from mpr.memory.recall.retrieval import cue_at
from mpr.memory.rules.conditions import matching, outcome
from mpr.memory.rules.game_facts import Moment, Trail
from mpr.memory.rules.power import SURE, benched, chance_above, is_poor
from mpr.memory.rules.vocabulary import vocabulary_of
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.snapshot import Snapshot
from mpr.records import Episode, Json, Step
from mpr.rule import Evidence, Plan, Rule, StoredRule
from mpr.text import words_of


class CommitLog(Protocol):
    def commit(self, key: str) -> Json | None: ...

    def add_commit(self, key: str, commit: SavedCommit) -> None: ...


def learn_from(
    episode: Episode,
    memory: RuleMemory,
    wins: Sequence[AnyTrail],
    *,
    replay_safe: bool,
    log: CommitLog | None = None,
    state_facts: Mapping[str, str] | None = None,
    loss: Episode | None = None,
    all_won: bool = False,
) -> Commit:
    """The decisions reach the `log` before the memory. So a step that is repeated after a crash
    decides nothing anew, and only writes again, which is harmless."""
    if log is not None and (recorded := log.commit(episode["id"])) is not None:
        commit = Commit.from_json(recorded)
    else:
        commit = judge(episode, memory.snapshot(), wins, replay_safe, state_facts, loss, all_won)
        if log is not None:
            log.add_commit(episode["id"], commit.as_json())
    memory.write(commit.revisions, commit.evidence, commit.plans)
    return commit


def judge(
    episode: Episode,
    snapshot: Snapshot,
    wins: Sequence[AnyTrail],
    replay_safe: bool,
    state_facts: Mapping[str, str] | None = None,
    loss: Episode | None = None,
    all_won: bool = False,
) -> Commit:
    """Everything that one finished episode changes in the memory. `loss` is the episode that it
    was compared with. `all_won`: each of the environment's tasks has now been won."""
    ledger, settings, trail = Ledger(snapshot), episode["settings"], trail_of(episode)
    obeyed = obeyed_in(episode) if replay_safe and settings["gate"] else ()
    ledger.commit.evidence += [e for e in evidence_of(episode, obeyed) if e[0] in ledger.rules]
    own_win = [trail] if episode["outcome"] == "won" and not replay_safe else []
    if "shortened" in episode:
        own_win = [needed_steps(episode)]
        ledger.commit.replay_steps = episode["shortened"]["replay_steps"]
        if settings.get("plans"):
            ledger.commit.plans.append(plan_of(needed_steps(episode), episode["environment"]))
    if settings["gate"]:
        recheck(ledger, [trail], own_win)
        if replay_safe:
            for id_, _ in ledger.commit.evidence:
                _weigh(ledger, ledger.rules[id_], episode["actor"], settings["review"])
            if all_won:
                weigh_obedience(ledger, (), episode["actor"], settings["review"])
    if lesson := episode["lesson"]:
        vocabulary = vocabulary_of(episode, state_facts)
        where = (episode["environment"], episode["actor"])
        # A cue quotes its episode. Real conversations expire, so a rule must not keep a part.
        cue = cue_at(Trail.of(episode), lesson["blamed"] or 0) if replay_safe else ()
        seen_in = [trail]
        if loss is not None:
            seen_in, wins = [trail_of(loss), trail], [*wins, needed_steps(episode)]
        gate = Gate(ledger, vocabulary, "model", *where, seen_in, wins, settings["gate"], cue)
        for edit in lesson["edits"]:
            gate.apply(edit)
        for problem in lesson["problems"]:
            ledger.note(None, "", "rejected", f"Not well-formed: {problem}")
    return ledger.commit


def needed_steps(win: Episode) -> Trail:
    """All of its steps, unless it was shortened."""
    if "shortened" not in win:
        return Trail.of(win)
    return Trail.walk(win["id"], win["task"], win["start"], win["shortened"]["moves"])


def evidence_of(episode: Episode, obeyed: Collection[str] = ()) -> list[tuple[str, Evidence]]:
    steps = episode["steps"]
    recalled = {hit["id"] for step in steps if step["recall"] for hit in step["recall"]["injected"]}
    fired = Counter(id_ for step in steps for id_ in step["fired"])
    shadow = Counter(id_ for step in steps for id_ in step["shadow"])
    return [
        (
            id_,
            Evidence(
                episode=episode["id"],
                task=episode["task"],
                actor=episode["actor"],
                won=None if episode["outcome"] == "unjudged" else episode["outcome"] == "won",
                recalled=id_ in recalled,
                fired=fired[id_],
                shadow=shadow[id_],
                obeyed=id_ in obeyed,
            ),
        )
        for id_ in sorted(recalled | fired.keys() | shadow.keys())
    ]


def recheck(ledger: Ledger, episodes: Iterable[AnyTrail], wins: Sequence[AnyTrail]) -> None:
    """Hold the rules against new episodes: retire what blocks a win, wake what now applies."""
    for rule in ledger.executable:
        if not rule.approved and (blocked := blocked_win(rule, wins)):
            ledger.revise(rule, "retired", blocked[1], status="retired", episodes=(blocked[0],))
    waiting = [rule for rule in ledger.executable if rule.status == "candidate"]
    for trail in episodes if waiting else ():
        for rule in [rule for rule in waiting if fires_in(rule, [trail])]:
            waiting.remove(rule)
            reason = "It has now been seen to apply."
            ledger.revise(rule, "promoted", reason, status="advisory", episodes=(trail.episode,))


def promote(
    ledger: Ledger, rule: StoredRule, reason: str, episodes: Sequence[str], actor: str, review: bool
) -> None:
    """Enforce a rule that passed its trial, or in review mode, leave that to a person."""
    changes = {"episodes": tuple(episodes[:20]), "actor": actor}
    if review:
        if not ledger.rules[rule.id].earned:
            ledger.revise(rule, "revised", f"{reason} It awaits approval.", earned=True, **changes)
        return
    ledger.revise(rule, "promoted", reason, status="enforced", **changes)
    old = ledger.rules.get(rule.replaces or "")
    if old is not None and old.status != "retired" and not old.approved:
        ledger.revise(old, "retired", f"Replaced by {rule.id}.", status="retired", **changes)


def _weigh(ledger: Ledger, rule: StoredRule, actor: str, review: bool) -> None:
    if rule.approved or not rule.active or not rule.executable:
        return
    tally = Tally.of(rule, ledger.evidence(rule.id), actor)
    won, lost = tally.won, tally.lost
    record = tally.record(actor)
    if rule.status == "advisory" and tally.confirmed and not tally.rests_on_obedience:
        promote(ledger, rule, record, list(won.values()), actor, review)
    elif rule.status == "enforced" and is_poor(len(won), len(lost)):
        behind = tuple(lost.values())[:20]
        ledger.revise(rule, "demoted", record, status="advisory", episodes=behind)


def weigh_obedience(ledger: Ledger, unsolved: Sequence[Trail], actor: str, review: bool) -> None:
    """Enforce the `forbid` rules that the actor obeyed and won. Call it only once every task has
    been played, with the last loss of each that is `unsolved`.

    Obedience shows that the tasks so far could do without an action. Another kind of task may need
    it, and once the rule is enforced, no win of that kind could refute it.
    """
    for rule in ledger.executable:
        if rule.effect == "forbid" and rule.status == "advisory" and not rule.approved:
            tally = Tally.of(rule, ledger.evidence(rule.id), actor)
            suspect = any(loss.task in tally.lost or fires_in(rule, [loss]) for loss in unsolved)
            if tally.confirmed and tally.rests_on_obedience and not suspect:
                promote(ledger, rule, tally.record(actor), list(tally.won.values()), actor, review)


def obeyed_in(episode: Episode) -> set[str]:
    """The ids of the executable rules that the actor had read, and then obeyed at least once."""
    steps, read, obeyed = episode["steps"], dict[str, Rule](), set[str]()
    if not any(step["recall"] for step in steps):
        return obeyed
    taken = {step["action"] for step in steps}
    for step, moment in zip(steps, Trail.of(episode).moments, strict=True):
        for hit in step["recall"]["injected"] if step["recall"] else ():
            shown = episode["rules"].get(hit["id"])
            if shown and shown["effect"] in ("forbid", "prefer"):
                fields = {name: value for name, value in shown.items() if name in Rule.model_fields}
                read[hit["id"]] = Rule.model_validate(fields)
        if step["by"] == "actor":
            open_ = read.keys() - obeyed
            obeyed |= {id_ for id_ in open_ if _obeys(read[id_], step, moment, taken)}
    return obeyed


def _obeys(rule: Rule, step: Step, moment: Moment, taken: Collection[str]) -> bool:
    situation = moment.situation
    if situation.offered is not None:
        choices = set(step["allowed"] or situation.offered)
        matched = choices.intersection(matching(rule, situation))
        left = matched if rule.effect == "prefer" else choices - matched
        return moment.action in left and left != choices
    if rule.effect != "forbid":
        return False
    # With no list, the only choices known to matter are those that the actor made at other steps.
    ruled_out = {each for each in taken if outcome(rule, situation.candidate(each)) is True}
    return bool(ruled_out) and moment.action not in ruled_out


TASKS_TO_PROMOTE = 3
_REAL_TOOLS = ("middleware", "logs")
"""What live turns and imported logs record as their environment."""


@dataclass(frozen=True)
class Tally:
    """The tasks in which a rule had its way with one actor, each with an episode that shows it.
    A task counts once, or retries of one hard task would outvote all the others."""

    won: Mapping[str, str]
    lost: Mapping[str, str]
    overruled: bool
    """The actor read this `prefer`, chose otherwise and won, so obedience does not count. Else a
    rule that suits only some tasks would be judged on those alone. The back-test sees to that for
    a `forbid`."""
    rests_on_obedience: bool
    """It is a `forbid` with too few wins in which it was enforced."""

    @classmethod
    def of(cls, rule: StoredRule, evidence: Iterable[Evidence], actor: str) -> "Tally":
        own = [each for each in evidence if each.actor == actor]
        overruled = rule.effect == "prefer" and any(e.won and e.recalled and e.shadow for e in own)
        counted = [e for e in own if e.fired or (e.obeyed and e.followed and not overruled)]
        won = {each.task: each.episode for each in counted if each.won}
        lost = {each.task: each.episode for each in counted if each.task not in won}
        fired = {each.task for each in counted if each.won and each.fired}
        untested = rule.effect == "forbid" and not _enough(len(fired), len(lost))
        return cls(won, lost, overruled, untested)

    def record(self, actor: str) -> str:
        won, lost = len(self.won), len(self.lost)
        return f"With it enforced or obeyed, {actor} won {won} of {won + lost} tasks."

    @property
    def confirmed(self) -> bool:
        return _enough(len(self.won), len(self.lost))

    @property
    def wins_missing(self) -> int:
        return next(more for more in count() if _enough(len(self.won) + more, len(self.lost)))


def _enough(won: int, lost: int) -> bool:
    return won >= TASKS_TO_PROMOTE and chance_above(0.5, won, lost) >= SURE


def needs(rule: StoredRule, evidence: Sequence[Evidence]) -> list[str]:
    """What stands between the rule and its full power, in sentences."""
    approve = f"`mpr rules approve {rule.id}`"
    real = rule.record is not None or rule.environment in _REAL_TOOLS
    if rule.status == "retired":
        return [f"A person's approval, to be used again: {approve}."]
    if rule.status == "candidate":
        return [f"An episode in which it applies, to enter the prompt. {approve} skips the wait."]
    if not rule.executable:
        edit = f"`mpr rules edit {rule.id} --effect forbid --action NAME --when CONDITION`"
        return ["Nothing, as advice. Only a rule with an effect can be enforced:", f"{edit}."]
    if rule.status == "enforced":
        return _once_enforced(rule, approve)
    if real:
        return [f"A person's approval, since no record makes a rule block real tools: {approve}."]
    if rule.earned or rule.approved:
        why = "It has passed its trial" if rule.earned else "The gate leaves it alone"
        return [f"A person's approval. {why}: {approve}."]
    actors = sorted({each.actor for each in evidence}) or [rule.actor]
    lines = [_progress(Tally.of(rule, evidence, actor), actor) for actor in actors]
    if benched(rule):
        lines.append("So many episodes were lost under it that retries go without it.")
    return [*lines, f"Where tasks cannot be replayed, or to skip the wait: {approve}."]


def _once_enforced(rule: StoredRule, approve: str) -> list[str]:
    if rule.approved:
        return ["Nothing. It is enforced, and a person approved it."]
    where = "Nothing, in an environment."
    if rule.effect == "prefer" and rule.actor:
        where = f"Nothing, for {rule.actor}. Other actors need --trust-rules, or its approval."
    if rule.effect == "prefer":
        return [where]
    return [where, f"On real tools and under --review, it blocks only after {approve}."]


def _progress(tally: Tally, actor: str) -> str:
    if tally.confirmed and tally.rests_on_obedience:
        return (
            f"A training in which {actor} plays every task, and wins each in which it applies. "
            "So far it was only obeyed, and another kind of task may need what it forbids."
        )
    if tally.confirmed:
        return f"One more training episode in which {actor} meets it. Its record is good enough."
    more, how = tally.wins_missing, "fires" if tally.overruled else "fires or is obeyed"
    by, tasks = f" by {actor}" if actor else "", "tasks" if more > 1 else "task"
    line = (
        f"Training wins{by} in {more} more {tasks} in "
        f"which it {how}. So far: {len(tally.won)} won, {len(tally.lost)} lost."
    )
    if tally.overruled:
        line += " Obedience does not count, as it won by choosing otherwise."
    return line


def plan_of(win: Trail, environment: str) -> Plan:
    moments = win.moments
    kinds = (kind for m in moments for kind in m.situation.about(m.action)["kinds"].values())
    goal = moments[0].situation.task
    return Plan(
        environment=environment,
        task=win.task,
        episode=win.episode,
        goal=goal,
        actions=tuple(moment.action for moment in moments),
        things=tuple(sorted(set(words_of(" ".join(kinds))) & set(words_of(goal)))),
    )


def nearest(plans: Iterable[Plan], environment: str, task: str, goal: str, k: int) -> list[Plan]:
    """The plans whose goals are most like this one. A task's own plan would be its answer.

    What is to be done matters more than what it is done to, so the names of things only break ties.
    """
    others = [plan for plan in plans if plan.environment == environment and plan.task != task]
    things = {thing for plan in others for thing in plan.things}
    frames = [set(words_of(plan.goal)) - things for plan in others]
    counts = Counter(word for frame in frames for word in frame)
    weight = {word: log(1 + len(others) / count) ** 2 for word, count in counts.items()}
    words, ranked = set(words_of(goal)), []
    for plan, frame in zip(others, frames, strict=True):
        shared = sum(weight[word] for word in sorted(frame & words))
        fit = shared / sqrt(sum(weight[word] for word in sorted(frame)) or 1)
        named = len(words.intersection(plan.things))
        if fit or named:
            ranked.append(((-round(fit, 6), -named, len(plan.actions), plan.task), plan))
    return [plan for _, plan in sorted(ranked, key=lambda pair: pair[0])[:k]]
