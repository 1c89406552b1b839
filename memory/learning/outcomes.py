"""Moving rules up and down on the evidence that ordinary episodes give for free."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from mpr.memory.learning.backtest import Precedent, blocked_win, fires_in, precedent_of
from mpr.memory.learning.gate import Gate
from mpr.memory.learning.ledger import Commit, Ledger
from mpr.memory.learning.merit import History
from mpr.memory.learning.obedience import obeyed_in
from mpr.memory.learning.plans import plan_of
from mpr.memory.learning.promotion import Tally
from mpr.memory.recall.retrieval import cue_at
from mpr.memory.rules.facts import Trail
from mpr.memory.rules.odds import is_poor
from mpr.memory.rules.vocabulary import vocabulary_of
from mpr.memory.store.snapshot import Snapshot
from mpr.records import Episode
from mpr.rule import Evidence, StoredRule


def judge(
    episode: Episode,
    snapshot: Snapshot,
    wins: Sequence[Precedent],
    replay_safe: bool,
    history: History | None = None,
    state_facts: Mapping[str, str] | None = None,
    loss: Episode | None = None,
) -> Commit:
    """Everything that one finished episode changes in the memory. `loss` is the episode that it
    was compared with."""
    ledger, settings, trail = Ledger(snapshot), episode["settings"], precedent_of(episode)
    obeyed = obeyed_in(episode) if replay_safe and settings["gate"] else ()
    ledger.commit.evidence += [e for e in evidence_of(episode, obeyed) if e[0] in ledger.rules]
    own_win = [trail] if episode["outcome"] == "won" and not replay_safe else []
    if "shortened" in episode:
        own_win = [needed_steps(episode)]
        ledger.commit.replay_steps = episode["shortened"]["replay_steps"]
        if settings.get("plans"):
            ledger.commit.plans.append(plan_of(needed_steps(episode), episode["environment"]))
    if settings["gate"]:
        recheck(ledger, [trail], own_win, history)
        if replay_safe:
            for id_, _ in ledger.commit.evidence:
                _weigh(ledger, ledger.rules[id_], episode["actor"], settings["review"])
    if lesson := episode["lesson"]:
        vocabulary = vocabulary_of(episode, state_facts)
        where = (episode["environment"], episode["actor"])
        # A cue quotes its episode. Real conversations expire, so a rule must not keep a part.
        cue = cue_at(Trail.of(episode), lesson["blamed"] or 0) if replay_safe else ()
        seen_in = [trail]
        if loss is not None:
            seen_in, wins = [precedent_of(loss), trail], [*wins, needed_steps(episode)]
        gate = Gate(ledger, vocabulary, "model", *where, seen_in, wins, settings["gate"], cue)
        gate = replace(gate, history=history)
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


def recheck(
    ledger: Ledger,
    episodes: Iterable[Precedent],
    wins: Sequence[Precedent],
    history: History | None = None,
) -> None:
    """Hold the rules against new episodes: retire what blocks a win, wake what now applies. Given
    a `history`, a blocked win only reopens the question."""
    for rule in ledger.executable:
        if not rule.approved and (blocked := blocked_win(rule, wins)):
            reason = history.refutation(rule) if history else blocked[1]
            if reason:
                ledger.revise(rule, "retired", reason, status="retired", episodes=(blocked[0],))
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
    record = f"With it enforced or obeyed, {actor} won {len(won)} of {len(won) + len(lost)} tasks."
    if rule.status == "advisory" and tally.confirmed:
        promote(ledger, rule, record, list(won.values()), actor, review)
    elif rule.status == "enforced" and is_poor(len(won), len(lost)):
        behind = tuple(lost.values())[:20]
        ledger.revise(rule, "demoted", record, status="advisory", episodes=behind)
