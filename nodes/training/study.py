"""The `study` node: what needs many episodes. It is the only place that plays extra ones."""

from collections.abc import Sequence

from mpr.errors import EpisodeError
from mpr.memory.learning.gate import Gate
from mpr.memory.learning.ledger import Commit, Ledger
from mpr.memory.learning.outcomes import evidence_of, recheck
from mpr.memory.learning.study import Study
from mpr.memory.learning.trial import OutOfTrials, Result, Results
from mpr.memory.mining.miner import mine
from mpr.memory.mining.plans import shorten
from mpr.memory.rules.facts import Trail
from mpr.memory.rules.power import in_order
from mpr.memory.rules.vocabulary import Vocabulary
from mpr.nodes.state import Job
from mpr.nodes.training.context import TrainingContext, TrainingState
from mpr.nodes.training.rounds import play_jobs, write
from mpr.records import Episode, Json
from mpr.rule import StoredRule, digest

BEHAVIOUR = {"id", "text", "effect", "action", "when", "priority", "source"}
TRIAL_TASKS = 60
MAX_CYCLES = 3
"""A trial's wins are new plans, which may mine a better list. This bounds that loop."""


def study(state: TrainingState, context: TrainingContext) -> TrainingState:
    key, experience = f"round {state['round']}", context.experience
    if recorded := context.journal.commit(key):
        for plan in recorded["plans"]:
            if plan["episode"] not in experience.examined:
                experience.add_plan(plan)
        experience.trials.update(recorded["trials"])
        experience.draft = [StoredRule.model_validate(each) for each in recorded.get("draft", ())]
    else:
        try:
            recorded = _Session(context, key).run(state["played"], not context.goes_on(state))
        except EpisodeError as error:
            return {"stop": str(error)}
        context.journal.add_commit(key, recorded)
    return {"decisions": [*state["decisions"], *write(Commit.from_json(recorded), context)]}


class _Session:
    """One study, with what it spent."""

    def __init__(self, context: TrainingContext, name: str) -> None:
        self.context, self.name, self.experience = context, name, context.experience
        self.ledger = Ledger(context.agent.snapshot())
        self.plans: list[Json] = []
        self.replay_steps = 0
        self.results: dict[str, Result] = {}

    def run(self, played: Sequence[str], last: bool) -> Json:
        context, plans = self.context, self.experience.plans
        spent = set(self.experience.trials)
        fresh = self._make_plans(played)
        recheck(self.ledger, (Trail.of(context.journal.episode(id_)) for id_ in played), fresh)
        for _ in range(MAX_CYCLES if context.agent.traits.replay_safe else 0):
            if context.schedule.mine and plans and (fresh or last):
                context.report(f"{self.name}: mining {len(plans)} plans")
                self.experience.draft = mine(plans, self.experience.habits)
            if not last and not self._needs_trial():
                break
            study, draft = self._study(), self.experience.draft
            mined = study.admit(draft) if draft else None
            context.report(f"{self.name}: trying rules")
            if context.settings.guard:
                study.try_rules(mined)
            fresh = self._make_plans([id_ for id_, result in self.results.items() if result.won])
            recheck(self.ledger, fresh, fresh)
            if not fresh:
                break
        return {
            **self.ledger.commit.as_json(),
            "plans": self.plans,
            "draft": [rule.model_dump(include=BEHAVIOUR) for rule in self.experience.draft],
            "trials": sorted(self.experience.trials - spent),
            "replay_steps": self.replay_steps,
        }

    def _needs_trial(self) -> bool:
        """Retries test a mined list for free, so its trial waits for the last round. It cannot
        where there are no trials, or where a person or another's rule waits for the outcome."""
        context = self.context
        if not context.schedule.mine or not context.schedule.trials or context.settings.review:
            return True
        waiting = (rule for rule in self.ledger.executable if rule.status == "advisory")
        return any(not rule.from_miner and not rule.approved for rule in waiting)

    def _study(self) -> Study:
        context, plans = self.context, self.experience.plans
        start = self.experience.start
        vocabulary = Vocabulary.of(start) if start else Vocabulary()
        where = (context.agent.traits.name, context.agent.actor_name)
        gate = Gate(
            self.ledger,
            vocabulary,
            "mined",
            *where,
            seen_in=[*plans, *self.experience.recent],
            wins=plans,
        )
        # A holder, a challenger and some pruning must all fit under the cap.
        tasks = context.tasks[: min(TRIAL_TASKS, max(1, context.schedule.trials // 3))]
        return Study(gate, tasks, self._play, context.settings.review)

    def _make_plans(self, episodes: Sequence[str]) -> list[Trail]:
        agent, fresh = self.context.agent, []
        for id_ in episodes:
            if not self.experience.wants(self.context.journal.task_of(id_)):
                continue
            episode = self.context.journal.episode(id_)
            if episode["outcome"] != "won":
                continue
            moves = [(step["action"], step["result"]) for step in episode["steps"]]
            if "shortened" in episode:
                moves = episode["shortened"]["moves"]
            elif agent.traits.replay_safe:
                moves, steps = shorten(episode, agent.sessions.replay)
                self.replay_steps += steps
            plan = {"episode": id_, "task": episode["task"], "start": episode["start"]}
            self.plans.append(plan | {"moves": moves})
            fresh.append(self.experience.add_plan(self.plans[-1]))
        return fresh

    def _play(self, rules: Sequence[StoredRule], tasks: Sequence[str]) -> Results:
        context, trials = self.context, self.experience.trials
        only = [rule.model_dump(include=BEHAVIOUR) for rule in in_order(rules)]
        settings = context.settings.but(only=only, learn="off").as_json()
        ids = {task: f"{context.journal.id}-t{digest([only, task])[:10]}" for task in tasks}
        if len(trials | set(ids.values())) > context.schedule.trials:
            raise OutOfTrials
        trials.update(ids.values())
        jobs = (
            Job(id=id_, kind="trial", task=task, settings=settings)
            for task, id_ in ids.items()
            if id_ not in self.results
        )
        stops: list[str] = []
        found = {each["id"]: self._result(each) for each in play_jobs(jobs, context, stops)}
        # In the order asked for, not the order of finishing, so that a run can be repeated.
        self.results |= {id_: found[id_] for id_ in ids.values() if id_ in found}
        if any(id_ not in self.results for id_ in ids.values()):
            raise EpisodeError(stops[0] if stops else "An error ended an episode of a trial.")
        return {task: self.results[id_] for task, id_ in ids.items()}

    def _result(self, episode: Episode) -> Result:
        fired = {id_: each for id_, each in evidence_of(episode) if each.fired}
        used = len(episode["steps"]) / self.context.settings.max_steps
        return Result(episode["id"], episode["outcome"] == "won", used, fired)
