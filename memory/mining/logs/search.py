"""Choosing the rules that best explain the verdicts.

A rule's evidence is how much better the verdicts are explained with it than without it, as a log
of odds, and its price is that of its clauses. A beam search finds each table's best rules. They
are taken one at a time, and then each is fitted and weighed again beside all the others.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mpr.conversations.model import REPLY, Conversation
from mpr.errors import InputError
from mpr.memory.mining.logs.clauses import PRICES
from mpr.memory.mining.logs.columns import MIN_TASKS, Flags, Indexes, Numbers
from mpr.memory.mining.logs.tables import Table, is_valid, tables_of
from mpr.memory.rules.vocabulary import Vocabulary
from mpr.rule import MAX_TEXT, Rule, digest

MIN_SCORE = 1.5
"""What a rule's evidence must come to, once its clauses are paid for."""
MIN_BEST_SCORE = 4.0
"""Among so many tools and clauses, chance alone lifts one over MIN_SCORE now and then. So no rule
is returned unless one comes to this, which shows that the verdicts follow the calls at all."""
MIN_FAILURES = 4
ON_CREDIT = 0.5
"""The share of its price that a rule pays at first. While the failures of a tool's other rules are
unexplained, its own stand out less than they will."""
NARROWING = 0.5
"""The price of each further clause, beyond its own."""
PLAINNESS = 3.0
"""Rules are ranked by their evidence over their price plus this. Less favours plainer rules."""
PRECEDENT = 0.5
"""A clause costs this share of its price once a rule for another tool has the same test."""
AUXILIARY = 4.0
"""The price of blaming a tool that is only ever called along with others, as a notice is."""
DEFAULT_LIMIT = 0.05
RESERVE = 0.8
"""The share of the limit that is spent, since rules block a little more on new runs."""
MAX_RULES = 60
MAX_CLAUSES = 3
MAX_TOOLS = 5
ENOUGH_RUNS = 3000
"""Of one tool. This bounds the search's time and memory. The gate still tests on all the runs."""
BEAM = 16
WEIGHED = 24

PRECISIONS = np.array([0.98, 0.93, 0.85])
"""How often the runs that a true rule blocks may fail. Verdicts are noisy, so never always."""
TASK_WEIGHT = 4.0
"""A task's rate of failure is drawn to the tool's as if by this many runs."""
TOOL_WEIGHT = 4.0
"""Likewise, a tool's rate is drawn to that of all the runs."""
_RATES = np.linspace(0.025, 0.975, 20)

Clauses = tuple[int, ...]
"""Places in a table's clauses, in order."""


def mine_logs(
    conversations: Sequence[Conversation],
    tools: Collection[str] | None = None,
    max_false_blocks: float | None = None,
) -> list[Rule]:
    """`forbid` rules that explain the failed conversations, best first; none if nothing holds.

    `tools` names the tools that may get rules. With None, any may that does not look like a
    look-up. Together, the rules block at most `max_false_blocks` of the passed conversations. With
    None that is 5%, and as many more as wrong verdicts seem to account for.
    """
    if max_false_blocks is not None and not 0 <= max_false_blocks <= 1:
        raise InputError(f"max_false_blocks is a share from 0 to 1, not {max_false_blocks}.")
    judged = [each for each in conversations if "passed" in each and not each.get("partial")]
    judged = sorted(_sample(judged), key=lambda each: (each.get("task", each["id"]), each["id"]))
    failed = np.array([not each["passed"] for each in judged], dtype=np.bool_)
    if failed.all() or not failed.any():
        return []
    tasks = np.unique([each.get("task", each["id"]) for each in judged], return_inverse=True)[1]
    schemas = {name: tool for each in judged for name, tool in each.get("tools", {}).items()}
    vocabulary = Vocabulary.of_tools(schemas)
    runs = Runs(failed, tasks, max_false_blocks)
    cover = Cover(tables_of(judged, tools, vocabulary), runs, vocabulary)
    for share in (ON_CREDIT, 1.0):
        cover.extend(share)
        cover.refit()
        cover.prune()
    if all(cover.reweighed(found).score < MIN_BEST_SCORE for found in cover.chosen):
        return []
    return _merged(
        found.table.strictest_rule(found.clauses, failed, schemas.get(found.table.action))
        for found in cover.chosen
    )


def _sample(conversations: Iterable[Conversation]) -> Iterator[Conversation]:
    """Enough runs of each tool, whatever their verdicts. A rare tool keeps all of its own."""
    kept = Counter[str]()
    for each in sorted(conversations, key=lambda each: digest(each["id"])):
        tools = {event["name"] for event in each["events"] if event["type"] == "call"} or {REPLY}
        if any(kept[tool] < ENOUGH_RUNS for tool in tools):
            kept.update(tools)
            yield each


def _merged(rules: Iterable[Rule]) -> list[Rule]:
    """Rules that differ only in their tool become one."""
    groups: dict[tuple[str | None, str], list[str]] = defaultdict(list)
    for rule in rules:
        groups[rule.when, rule.text.replace(f"`{rule.action}`", "\0")].extend(rule.actions)
    merged = []
    for (when, text), tools in groups.items():
        for some in (tools[at : at + MAX_TOOLS] for at in range(0, len(tools), MAX_TOOLS)):
            words = text.replace("\0", " or ".join(f"`{tool}`" for tool in some))[:MAX_TEXT]
            merged.append(Rule(text=words, effect="forbid", action=", ".join(some), when=when))
    return merged


@dataclass(frozen=True)
class Runs:
    """The judged conversations, ordered by task."""

    failed: Flags
    tasks: Indexes
    max_false_blocks: float | None

    def allowance(self, caught: Indexes | int, noise: float) -> Numbers:
        """How many passed runs may be blocked by rules that catch so many failed ones. A wrong
        verdict makes a catch look like a false block, and `noise` is how often."""
        limit, passed = self.max_false_blocks, np.count_nonzero(~self.failed)
        excused = caught * (min(noise, DEFAULT_LIMIT) if limit is None else 0.0)
        return np.asarray(RESERVE * (DEFAULT_LIMIT if limit is None else limit) * passed + excused)

    def unexplained(self, rules: Iterable["Found"]) -> Flags:
        left = np.ones_like(self.failed)
        for rule in rules:
            left &= ~rule.explains
        return left

    def rate(self, runs: Flags) -> float:
        """How often these runs fail."""
        return float((self.failed[runs].sum() + 1) / (runs.sum() + 2))

    def having(self, table: Table, calls: Flags) -> Flags:
        found = np.zeros_like(self.failed)
        found[table.runs[calls]] = True
        return found


@dataclass(frozen=True, eq=False)
class Found:
    table: Table
    clauses: Clauses
    gain: float
    price: float
    explains: Flags
    """The runs in which it blocks a call that had an effect."""
    wrongs: Flags
    """The passed runs in which it blocks any call."""

    @property
    def score(self) -> float:
        return self.gain - self.price

    @property
    def rank(self) -> float:
        return self.gain / (self.price + PLAINNESS)

    def earns(self, share: float) -> bool:
        return self.gain - share * self.price >= MIN_SCORE


class Cover:
    """The rules so far."""

    def __init__(self, tables: Sequence[Table], runs: Runs, vocabulary: Vocabulary) -> None:
        self.chosen: list[Found] = []
        self._tables, self._runs, self._vocabulary = tables, runs, vocabulary
        self._calling = {table: runs.having(table, table.acted) for table in tables}
        self._options: dict[tuple[Table, bytes, bytes], list[Found]] = {}

    def extend(self, share: float) -> None:
        """Add the best rule for the failures that are left, while one earns this share of its
        price."""
        options: dict[Table, list[Found]] = {}
        stale = list(self._tables)
        while len(self.chosen) < MAX_RULES:
            earning = [f for each in options.values() for f in each if f.earns(share)]
            earning.sort(key=lambda found: (not found.earns(1.0), -found.rank))
            best = next((found for found in earning if self._admits(found, self.chosen)), None)
            if best and best.table not in stale:
                self.chosen.append(best)
                stale = list(self._tables)
            elif not stale:
                return
            else:
                # A table is searched again only when its turn seems to have come.
                for table in [best.table] if best else list(stale):
                    options[table] = self._best_of(table, self.chosen)
                    stale.remove(table)

    def refit(self) -> None:
        """Fit each rule again, now that the others explain what they can."""
        for place, found in enumerate(self.chosen):
            others = self.chosen[:place] + self.chosen[place + 1 :]
            self.chosen[place] = self._reassigned(self._adjusted(found, others), others)

    def _adjusted(self, found: Found, others: Sequence[Found]) -> Found:
        """With a clause changed, added or dropped, for as long as that raises its score."""
        search = Search(found.table, self._runs, others)
        found = search.weigh([found.clauses])[0]
        for _ in range(MAX_CLAUSES):
            near = sorted(search.near(found.clauses), key=lambda each: -each.score)
            better = (each for each in near if each.score > found.score + 1e-6)
            if (
                best := next((each for each in better if self._admits(each, others)), None)
            ) is None:
                break
            found = best
        return found

    def _reassigned(self, found: Found, others: Sequence[Found]) -> Found:
        """The same failures may be put down to another call of those runs, or to their reply.
        Tables have their own rates of failure, so their rules are compared at that of all runs."""
        failed, left = self._runs.failed, self._runs.unexplained(others)
        caught, rate = found.explains & left & failed, self._runs.rate(left)
        calling = (runs for table, runs in self._calling.items() if table.action != REPLY)
        tools = sum(calling, np.zeros(len(failed), dtype=np.intp))

        def merit(rule: Found) -> float:
            fails, passes = ((rule.explains & left & each).sum() for each in (failed, ~failed))
            without = fails * math.log(rate) + passes * math.log(1 - rate)
            accompanied = (tools > 1)[self._calling[rule.table]].mean()
            fit = _fit_blocked(np.array([fails]), np.array([passes]))[0]
            return float(fit - without - rule.price - AUXILIARY * accompanied)

        def covers(runs: Flags) -> bool:
            return bool(runs[caught].sum() >= 0.8 * caught.sum() > 0)

        tables = [t for t in self._tables if t is not found.table and covers(self._calling[t])]
        rivals = [rule for table in tables for rule in self._best_of(table, others)]
        rivals = [rule for rule in rivals if covers(rule.explains) and rule.earns(ON_CREDIT)]
        ranked = sorted([found, *rivals], key=merit, reverse=True)
        return next(rule for rule in ranked if rule is found or self._admits(rule, others))

    def prune(self) -> None:
        """Drop the weakest rule until each earns its price, and each table's rules do together."""
        while self.chosen:
            scores = {found: self.reweighed(found).score for found in self.chosen}
            weak = [found for found in self.chosen if scores[found] < MIN_SCORE]
            weak = weak or [found for found in self.chosen if not self._pays(found.table)]
            if not weak:
                return
            self.chosen.remove(min(weak, key=scores.__getitem__))

    def reweighed(self, found: Found) -> Found:
        others = [other for other in self.chosen if other is not found]
        return Search(found.table, self._runs, others).weigh([found.clauses])[0]

    def _pays(self, table: Table) -> bool:
        """Two accidents that share a tool's failures each look good beside the other."""
        own = [found for found in self.chosen if found.table is table]
        search = Search(table, self._runs, [found for found in self.chosen if found not in own])
        gain = search.gain(np.any([found.explains for found in own], axis=0, keepdims=True))
        return bool(gain[0] >= sum(search.price(found.clauses) for found in own))

    def _best_of(self, table: Table, others: Sequence[Found]) -> list[Found]:
        search = Search(table, self._runs, others)
        key = (table, search.left.tobytes(), search.prices.tobytes())
        if key not in self._options:
            self._options[key] = search.best()
        return self._options[key]

    def _admits(self, found: Found, others: Sequence[Found]) -> bool:
        table, failed = found.table, self._runs.failed
        if found.wrongs.any() and not self._affordable([found, *others]):
            return False
        caught = np.flatnonzero(table.hits(found.clauses) & table.acted & failed[table.runs])
        # A clause that has no value to pick, such as "in the past", cannot single out a task.
        plain = all(PRICES[table.clauses[index].kind] <= PRICES["time"] for index in found.clauses)
        if len({table.calls[index].task for index in caught.tolist()}) < (
            2 if plain else MIN_TASKS
        ):
            return False
        if len(found.clauses) > 1 and not self._remedies_work(found, others):
            return False
        return is_valid(table.action, table.rule(found.clauses).when, self._vocabulary)

    def _remedies_work(self, found: Found, others: Sequence[Found]) -> bool:
        """A rule may ask for another call only if the runs that made it, in that case, passed."""
        table, left = found.table, self._runs.unexplained([found, *others])
        for clause, rest in zip(found.clauses, _one_less(found.clauses), strict=True):
            if table.clauses[clause].kind in ("skipped", "follow-up"):
                failed = self._runs.failed[left & self._runs.having(table, table.hits(rest))]
                if (~failed).sum() <= failed.sum() + 1:
                    return False
        return True

    def _affordable(self, rules: Sequence[Found]) -> bool:
        # Wrong verdicts touch every rule alike, so the middle rule shows how many there are.
        noise = statistics.median(each.wrongs.sum() / each.explains.sum() for each in rules)
        caught = np.any([each.explains for each in rules], axis=0) & self._runs.failed
        wronged = np.any([each.wrongs for each in rules], axis=0)
        return bool(wronged.sum() <= self._runs.allowance(caught.sum(), noise))


class Search:
    """For rules of one table, on the runs that the other rules leave unexplained.

    Without a rule, those runs fail at a rate of their task's own, which lies around the tool's
    rate. With it, the runs that it blocks nearly always fail, and the others as before. So a rule
    that only picks out a hard task gains little, however often that task was run, and one that
    tells a task's failed runs from its passed ones gains much.
    """

    def __init__(self, table: Table, runs: Runs, others: Sequence[Found]) -> None:
        self._table, self._runs = table, runs
        unexplained = runs.unexplained(others)
        self.left: Flags = unexplained & runs.having(table, table.acted)
        self._open = table.acted & self.left[table.runs]
        self._failed = runs.failed[self.left]
        self._fails, self._passes = int(self._failed.sum()), int((~self._failed).sum())
        self._overall = runs.rate(unexplained)
        self.prices = table.prices.copy()
        tests = {o.table.clauses[i].test for o in others if o.table is not table for i in o.clauses}
        self.prices[[table.places[test] for test in tests if test in table.places]] *= PRECEDENT
        self._rough: dict[Clauses, tuple[float, float]] = {}

    def price(self, clauses: Clauses) -> float:
        return float(self.prices[list(clauses)].sum()) + NARROWING * (len(clauses) - 1)

    def best(self) -> list[Found]:
        if self._fails < MIN_FAILURES:
            return []
        beam: list[Clauses] = [()]
        for _ in range(MAX_CLAUSES):
            promise = {rule: each for parent in beam for rule, each in self._narrow(parent).items()}
            beam = sorted(promise, key=lambda rule: -promise[rule])[:BEAM]
        # A limit that was best alone is seldom best beside the clauses that came after it.
        for rule in self._shortlist(2):
            for parent in _one_less(rule):
                self._narrow(parent)
        return self.weigh(self._shortlist(WEIGHED))

    def near(self, rule: Clauses) -> list[Found]:
        self._rough.clear()
        shorter = _one_less(rule)
        for parent in shorter if len(rule) == MAX_CLAUSES else (rule, *shorter):
            self._narrow(parent)
        whole = [each for each in shorter if self._table.leads[list(each)].any()]
        return self.weigh([*whole, *self._shortlist(WEIGHED)])

    def weigh(self, rules: Sequence[Clauses]) -> list[Found]:
        if not rules:
            return []
        table, runs = self._table, self._runs
        hits = [table.hits(rule) for rule in rules]
        explains = np.array([runs.having(table, each & table.acted) for each in hits])
        wrongs = [runs.having(table, each) & ~runs.failed for each in hits]
        return [
            Found(table, rule, float(gain), self.price(rule), *more)
            for rule, gain, *more in zip(rules, self.gain(explains), explains, wrongs, strict=True)
        ]

    def gain(self, explains: Flags) -> Numbers:
        """For each row, which marks the runs that one rule blocks."""
        if not self.left.any():
            return np.zeros(len(explains))
        # The first row blocks nothing.
        blocked = np.pad(explains[:, self.left], ((1, 0), (0, 0)))
        starts = np.flatnonzero(np.diff(self._runs.tasks[self.left], prepend=-1))
        fails, passes = (
            np.add.reduceat(~blocked & verdict, starts, axis=1, dtype=np.intp)
            for verdict in (self._failed, ~self._failed)
        )
        fit = _fit_by_task(fails, passes, self._overall)
        fit += _fit_blocked(self._fails - fails.sum(axis=1), self._passes - passes.sum(axis=1))
        return np.asarray(fit[1:] - fit[0])

    def _narrow(self, parent: Clauses) -> dict[Clauses, float]:
        """Try every clause beside these. Notes the best rules, and returns those that could be
        good with one more clause, with how well they tell failed runs from passed ones."""
        table = self._table
        rows = np.flatnonzero(table.hits(parent) & self._open)
        if not rows.size:
            return {}
        starts = np.flatnonzero(np.diff(table.runs[rows], prepend=-1))
        bits, failed = table.bits[rows], self._runs.failed[table.runs[rows[starts]]]
        bits = np.bitwise_or.reduceat(bits, starts) if len(starts) < len(rows) else bits
        fails, passes = (
            np.unpackbits(each, axis=1, count=len(table.clauses)).sum(axis=0, dtype=np.int32)
            for each in (bits[failed], bits[~failed])
        )
        fit = (fails >= MIN_FAILURES) & (fails * (~failed).sum() > passes * failed.sum())
        places = np.flatnonzero(fit if table.leads[list(parent)].any() else fit & table.leads)
        fails, passes = fails[places], passes[places]
        price = self.prices[places] + self.price(parent) + NARROWING
        # As if all tasks were alike. That is quick, and picks the rules that are worth weighing.
        rest = _fit(self._fails - fails, self._passes - passes) - _fit(self._fails, self._passes)
        gain = _fit_blocked(fails, passes) + rest
        affordable = passes <= self._runs.allowance(fails, noise=1)
        for merit in (gain - price, gain / (price + PLAINNESS)):
            for at in _top(np.where(affordable, merit, -np.inf), WEIGHED // (1 + 2 * len(parent))):
                self._rough[_with(parent, places[at])] = (gain[at], price[at])
        promise = _fit(fails, passes) + rest - ON_CREDIT * price
        best: dict[str, int] = {}
        for at in _top(np.where(passes > 0, promise, -np.inf), 20 * BEAM):
            clause = table.clauses[places[at]]
            best.setdefault(clause.about or clause.test, at)
            if len(best) == BEAM // (1 + 3 * len(parent)):
                break
        return {_with(parent, places[at]): promise[at] for at in best.values()}

    def _shortlist(self, count: int) -> list[Clauses]:
        rough = self._rough
        by_score = sorted(rough, key=lambda rule: rough[rule][1] - rough[rule][0])
        by_rank = sorted(rough, key=lambda rule: -rough[rule][0] / (rough[rule][1] + PLAINNESS))
        return list(dict.fromkeys(by_score[:count] + by_rank[:count]))


def _top(merits: Numbers, count: int) -> list[int]:
    best = np.argsort(-merits, kind="stable")[:count]
    return [int(at) for at in best[merits[best] > -np.inf]]


def _with(parent: Clauses, clause: int) -> Clauses:
    return tuple(sorted((*parent, int(clause))))


def _one_less(rule: Clauses) -> list[Clauses]:
    return [rule[:place] + rule[place + 1 :] for place in range(len(rule))]


def _fit(fails: Indexes | int, passes: Indexes | int) -> Numbers:
    """The log-likelihood of these verdicts at their own rate of failure."""
    rate = (fails + 1) / (fails + passes + 2)
    return np.asarray(fails * np.log(rate) + passes * np.log(1 - rate))


def _fit_blocked(fails: Indexes, passes: Indexes) -> Numbers:
    """The same, for runs that a true rule blocks."""
    each = np.outer(np.log(PRECISIONS), fails) + np.outer(np.log(1 - PRECISIONS), passes)
    return np.asarray(np.logaddexp.reduce(each, axis=0) - math.log(len(PRECISIONS)))


def _fit_by_task(fails: Indexes, passes: Indexes, overall: float) -> Numbers:
    """The same for each row of counts by task: beta-binomial in each task, summed over the rates
    that the tool may have. `overall` is how often any run fails."""
    longest = int((fails + passes).max())
    each = (
        _tally(fails, longest) @ _rising(TASK_WEIGHT * _RATES, longest).T
        + _tally(passes, longest) @ _rising(TASK_WEIGHT * (1 - _RATES), longest).T
        - _tally(fails + passes, longest) @ _rising(np.array([TASK_WEIGHT]), longest).T
    )
    prior = TOOL_WEIGHT * (overall * np.log(_RATES) + (1 - overall) * np.log(1 - _RATES))
    return np.asarray(np.logaddexp.reduce(each + prior, axis=1))


def _tally(counts: Iterable[Indexes], longest: int) -> Numbers:
    """For each row, how many tasks have each count."""
    return np.array([np.bincount(row, minlength=longest + 1) for row in counts], dtype=np.float64)


def _rising(starts: Numbers, longest: int) -> Numbers:
    """The logs of x, x(x+1), x(x+1)(x+2) and so on, after a 0 for the empty product."""
    logs = np.log(starts[:, None] + np.arange(longest))
    return np.pad(logs.cumsum(axis=1), ((0, 0), (1, 0)))
