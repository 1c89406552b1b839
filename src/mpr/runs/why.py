"""Why was an episode lost? Fork it without each rule that acted, and see which fork wins."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from mpr.errors import InputError
from mpr.memory.rules.action_filter import ActionFilter
from mpr.memory.rules.game_facts import Situation
from mpr.memory.rules.power import Policy, policy_for
from mpr.models.spec import MODEL_FREE
from mpr.records import Episode, Usage, add_usage, calls_of
from mpr.rule import StoredRule
from mpr.runs.folder import (
    FINDING_FORMAT,
    WINNER,
    LossCause,
    Run,
    Tried,
    WhyFinding,
    fingerprint,
    home_of,
    write_finding,
)
from mpr.runs.fork import Branch, Fork, ForkSpec, Replayer, require_writable
from mpr.settings import Settings

# How directly a rule stood in the way. Under a cap, the most direct are tried first.
RECALLED, NARROWED, REDIRECTED = range(3)
MAX_FORKS = 60
REPLAYS = 3
OTHER_STEPS = 5


@dataclass
class Suspect:
    rule: StoredRule
    weight: int = RECALLED
    steps: dict[frozenset[str], int] = field(default_factory=dict)
    """For each set of actions that it kept from the actor, the first step at which it did."""

    @property
    def first(self) -> int:
        return min(self.steps.values())


def suspects_in(run: Run, episode: Episode) -> list[Suspect]:
    """The rules that may have lost an episode. Nothing is played: the guard is asked again, on
    the recorded observations, without each rule."""
    settings = Settings.from_json(episode["settings"])
    rules = run.rules(before=episode["id"])
    executable = [rule for rule in rules.values() if rule.executable]
    policy = policy_for(executable, settings, episode["actor"], episode["attempt"] > 1)
    in_play = {id_: rule for id_, rule in rules.items() if rule.active}
    in_play |= {rule.id: rule for rule in settings.only or ()}
    found: dict[str, Suspect] = {}
    for id_, step, kept, weight in _differences(episode, policy):
        if id_ in in_play:
            suspect = found.setdefault(id_, Suspect(in_play[id_]))
            suspect.steps.setdefault(frozenset(kept), step)
            suspect.weight = max(suspect.weight, weight)
    return sorted(found.values(), key=lambda each: (-each.weight, each.first))


def _differences(episode: Episode, policy: Policy) -> Iterator[tuple[str, int, set[str], int]]:
    situation = Situation.at_start(episode["start"])
    for number, step in enumerate([*episode["steps"], None], 1):
        for each in step["tries"] if step else episode["unfinished"]:
            if each["rejection"] and (rule := each["rejection"]["rule"]):
                yield rule, number, {each["action"] or ""}, REDIRECTED
        if step or episode["stop"] == "no action":
            guard = ActionFilter(policy, situation)
            for rule in guard.fired:
                freed = set(ActionFilter(_without(policy, rule), situation).allowed or ())
                if kept := freed - set(guard.allowed or ()):
                    named = any(situation.about(action)["named"] for action in kept)
                    turned = step is None or step["action"] not in freed
                    yield rule, number, kept, REDIRECTED if named or turned else NARROWED
        if step:
            for hit in step["recall"]["injected"] if step["recall"] else ():
                yield hit["id"], number, set(), RECALLED
            situation = situation.after(step["action"], step["result"])


def _without(policy: Policy, id_: str) -> Policy:
    return replace(
        policy,
        constraints=[rule for rule in policy.constraints if rule.id != id_],
        enforced=[rule for rule in policy.enforced if rule.id != id_],
    )


class _Over(Exception):
    """The cap is reached, or a fork broke off."""


class RuleAblation:
    """Making one plays nothing, so that the user can be asked first."""

    def __init__(self, run: Run, episode: str, max_forks: int = MAX_FORKS) -> None:
        self.run, self.original, self.max_forks = run, run.episode(episode), max_forks
        if (outcome := self.original["outcome"]) != "lost":
            raise InputError(
                f"The outcome of {episode} is `{outcome}`, so there is no loss to explain. "
                "`mpr show RUN --only lost` lists the losses."
            )
        self.suspects = suspects_in(run, self.original)
        self.home = home_of(run, episode)
        require_writable(self.home, "Copy the run to a folder that you can write to.")
        self._forks: list[Tried] = []
        self._usage: Usage = add_usage()
        self._stop = ""

    def deeds(self, fork_spec: ForkSpec) -> list[str]:
        """What the user must agree to, as the end of "This would ..."."""
        if fork_spec.actor.model in MODEL_FREE or not self.suspects:
            return fork_spec.unvouched
        steps = self.original["settings"]["max_steps"]
        size = f"forks of up to {steps} steps, at most {self.max_forks} of them"
        return [*fork_spec.unvouched, f"have {fork_spec.actor.model} play {size}"]

    def conduct(
        self, replayer: Replayer, on_fork: Callable[[int], None] | None = None
    ) -> WhyFinding:
        """Play the forks, and keep the finding and the winning fork beside the run."""
        self._replayer, self._on_fork = replayer, on_fork
        finding = WhyFinding(
            format=FINDING_FORMAT,
            episode=self.original["id"],
            fingerprint=fingerprint(self.original),
            actor=replayer.actor,
            causes=[],
            cleared=[],
            untried=[each.rule.id for each in self.suspects],
            won_without_all=None,
            replays=0,
            replays_won=0,
            forks=self._forks,
            usage=self._usage,
            stop="",
            fork=None,
        )
        winners: dict[str, Branch] = {}
        with suppress(_Over):
            self._try_each(finding, winners)
            if winners:
                self._replay(finding)
                self._find_step(finding, winners)
            elif len(self.suspects) > 1:
                everything = self._play(finding["cleared"], min(s.first for s in self.suspects))
                finding["won_without_all"] = _won(everything)
        finding["usage"], finding["stop"] = self._usage, self._stop
        shutil.rmtree(self.home / WINNER, ignore_errors=True)
        if finding["causes"]:
            finding["fork"] = str(winners[finding["causes"][0]["rule"]].save(self.home / WINNER))
        write_finding(self.home, finding)
        return finding

    def _try_each(self, finding: WhyFinding, winners: dict[str, Branch]) -> None:
        for suspect in self.suspects:
            id_ = suspect.rule.id
            branch = self._play([id_], suspect.first)
            finding["untried"].remove(id_)
            if _won(branch):
                winners[id_] = branch
                finding["causes"].append(self._cause(suspect, branch.episode))
            else:
                finding["cleared"].append(id_)

    def _replay(self, finding: WhyFinding) -> None:
        """Any change sends an actor down another path, where it may win by luck. A true cause
        also makes the difference under other seeds, so each winner plays the whole task again."""
        causes = finding["causes"]
        for seed in range(1, REPLAYS + 1):
            # A round counts only whole, so that the rules are compared on the same seeds.
            control, *wins = [
                _won(self._play(without, 1, seed))
                for without in ([], *([cause["rule"]] for cause in causes))
            ]
            finding["replays"] += 1
            finding["replays_won"] += control
            for cause, won in zip(causes, wins, strict=True):
                cause["replays"] += 1
                cause["replays_won"] += won
            causes.sort(key=lambda cause: (-cause["replays_won"], cause["steps"]))

    def _find_step(self, finding: WhyFinding, winners: dict[str, Branch]) -> None:
        """A rule's first effect may be an idle one. The step that matters is the one from which
        the win is nearest."""
        best = finding["causes"][0]
        suspect = next(each for each in self.suspects if each.rule.id == best["rule"])
        later = [step for step in suspect.steps.values() if step > best["step"]]
        for step in later[:OTHER_STEPS]:
            branch = self._play([best["rule"]], step)
            cause = self._cause(suspect, branch.episode) if _won(branch) else best
            if cause["steps"] - cause["step"] < best["steps"] - best["step"]:
                cause["replays"], cause["replays_won"] = best["replays"], best["replays_won"]
                best = finding["causes"][0] = cause
                winners[best["rule"]] = branch

    def _cause(self, suspect: Suspect, fork: Episode) -> LossCause:
        before, after = self.original["steps"], fork["steps"]
        pairs = enumerate(zip(before, after, strict=False))
        at = next((n for n, (a, b) in pairs if a["action"] != b["action"]), len(before))
        at = min(at, len(after) - 1)
        instead, step = after[at]["action"], before[at] if at < len(before) else None
        tries = step["tries"] if step else self.original["unfinished"]
        rejected = any(each["rejection"] and each["action"] == instead for each in tries)
        left_out = step is None or (step["allowed"] is not None and instead not in step["allowed"])
        return LossCause(
            rule=suspect.rule.id,
            text=suspect.rule.text,
            step=at + 1,
            instead=instead,
            blocked=suspect.rule.effect == "forbid" and (rejected or left_out),
            steps=len(after),
            replays=0,
            replays_won=0,
        )

    def _play(self, without: Sequence[str], step: int, seed: int = 0) -> Branch:
        """`seed` is added to the original's."""
        if len(self._forks) >= self.max_forks:
            raise _Over
        if self._on_fork:
            self._on_fork(len(self._forks) + 1)
        seed += self.original["settings"]["seed"]
        fork = Fork(self.run, self.original["id"], step, without=without, seed=seed)
        branch = fork.branch(self._replayer)
        played = branch.episode
        outcome, steps = played["outcome"], len(played["steps"])
        self._forks.append(
            Tried(without=list(without), step=step, seed=seed, outcome=outcome, steps=steps)
        )
        self._usage = add_usage(self._usage, *(call["usage"] for call in calls_of(played)))
        if outcome == "error":
            self._stop = played["stop"]
            raise _Over
        return branch


def _won(branch: Branch) -> bool:
    return branch.episode["outcome"] == "won"
