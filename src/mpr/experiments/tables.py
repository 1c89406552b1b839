"""Results as tables of text, for the terminal and for Markdown alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from mpr.experiments.estimate import Estimate
from mpr.experiments.results import Pair, Results
from mpr.experiments.scores import Score
from mpr.experiments.stats import Interval
from mpr.records import Usage, add_usage

# As printed in Tables 2 and 3 of the Meta-Policy Reflexion paper, for Qwen3-32B.
PAPER_TRAINING = {
    "reflexion": (70.0, 84.4, 87.2, 87.8, 88.3),
    "mpr": (83.9, 98.3, 100.0, 100.0, 100.0),
}
PAPER_TEST = {"reflexion": 86.9, "mpr": 87.8, "mpr-hac": 91.4}
THEIRS = "the paper's figure (Qwen3-32B, its own split)"
UNITS = {"tokens": "tokens", "calls": "model calls", "steps": "environment steps"}

_READING = (
    "The paper does not publish its split: this seeded, stratified one is our reading. ALFWorld's "
    "unseen games cover only four rooms, so most test games have a near twin in training."
)
_INTERVALS = (
    "Brackets are 95% intervals over clusters of tasks, with seeds averaged within each task. "
    "A task that an error ended is in neither wins nor n."
)


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


def tables(results: Results) -> list[Table]:
    scores, paper = results.methods, results.protocol == "paper"
    every = [
        _arms(scores),
        _success(scores),
        _beside_paper(scores if paper else []),
        _rounds("Training tasks solved by round, %", results.training, paper),
        _rounds("Solved by attempt, %", [each for each in scores if len(each.by_attempt) > 1]),
        _types(scores),
        _costs(scores),
        Table(
            "Paired tests, on tasks solved at any attempt",
            ["method", "against", "better/worse/tied", "lead, points", "p (Holm)"],
            [[pair.method, pair.against, *_verdict(pair)] for pair in results.pairs],
        ),
        _equal_budget(results),
    ]
    return [table for table in every if table.rows]


def notes(results: Results) -> list[str]:
    return [_INTERVALS, *[_READING] * (results.protocol == "paper"), *results.notes]


def commands(results: Results) -> list[str]:
    scores = results.methods + results.training
    return list(dict.fromkeys(command for each in scores for command in each.commands))


def estimate_table(estimates: Sequence[Estimate]) -> Table:
    def cells(low: Usage, high: Usage) -> list[str]:
        tokens = [
            (each["input_tokens"] or 0) + (each["output_tokens"] or 0) for each in (low, high)
        ]
        ranges = [(low["calls"], high["calls"]), tokens, (low["cost"], high["cost"])]
        return ["unknown" if b is None else f"{_number(a)} to {_number(b)}" for a, b in ranges]

    rows = [[e.phase, e.method, e.tasks, *cells(e.low, e.high)] for e in estimates]
    low, high = add_usage(*(e.low for e in estimates)), add_usage(*(e.high for e in estimates))
    rows.append(["total", "", sum(each.tasks for each in estimates), *cells(low, high)])
    return Table(
        "Estimate, over all seeds", ["", "method", "tasks", "calls", "tokens", "cost"], rows
    )


def _arms(scores: Sequence[Score]) -> Table:
    rows = [[s.method, s.actor, s.rules, s.split, f"{s.tasks} ({s.clusters})"] for s in scores]
    return Table("What was played", ["method", "actor", "rules", "split", "n (clusters)"], rows)


def _success(scores: Sequence[Score]) -> Table:
    rows = [
        [
            each.method,
            _share(each.by_attempt[0]),
            f"{_share(each.by_attempt[-1])}, k={k}" if (k := len(each.by_attempt)) > 1 else "",
            " ".join(f"{won}/{scored}" for won, scored in each.by_seed.values()),
            each.errors,
        ]
        for each in scores
    ]
    columns = ["method", "first attempt", "by attempt k", "each seed", "errors"]
    return Table("Test tasks solved, %", columns, rows)


def _beside_paper(scores: Sequence[Score]) -> Table:
    ours = {each.method: f"{_share(each.by_attempt[-1])}, {each.actor}" for each in scores}
    rows = [[name, ours.get(name, "not run"), theirs] for name, theirs in PAPER_TEST.items()]
    return Table("The paper's Table 3, %", ["method", "here", THEIRS], rows if scores else [])


def _rounds(title: str, scores: Sequence[Score], paper: bool = False) -> Table:
    rows = [
        [f"{each.method} ({each.actor}, n={each.tasks})"]
        + [f"{100 * share.value:.1f}" for share in each.by_attempt]
        for each in scores
    ]
    if paper and scores:
        rows += [[f"{name}: {THEIRS}", *map(str, each)] for name, each in PAPER_TRAINING.items()]
    width = max(map(len, rows), default=1)
    padded = [row + [""] * (width - len(row)) for row in rows]
    return Table(title, ["method", *map(str, range(1, width))], padded)


def _types(scores: Sequence[Score]) -> Table:
    sizes: dict[str, int] = {}
    for each in scores:
        sizes |= {name: max(n, sizes.get(name, 0)) for name, n in each.type_sizes.items()}
    rows = [
        [each.method]
        + [
            f"{100 * each.by_type[name].value:.0f}" if name in each.by_type else ""
            for name in sizes
        ]
        for each in scores
    ]
    columns = ["method", *(f"{name.replace('_', ' ')} (n={n})" for name, n in sizes.items())]
    return Table("Solved by task type, %", columns, rows if len(sizes) > 1 else [])


def _costs(scores: Sequence[Score]) -> Table:
    rows = []
    for each in scores:
        per = each.per_solved
        cells = [_number(v) for v in (per.tokens, per.calls, per.steps, per.cost)] if per else []
        test = [_number(each.spent_in_test.calls), f"{each.forced_share:.0%}"]
        rows.append([each.method, *(cells or ["none solved", "", "", ""]), *test])
    columns = ["tokens", "calls", "steps", "price", "all test calls", "test steps with no choice"]
    return Table("Cost per solved task, with any training done here", ["method", *columns], rows)


def _equal_budget(results: Results) -> Table:
    spent = {each.method: each.per_task_by_attempt for each in results.methods}
    rows = [
        [
            each.method,
            _number(getattr(spent[each.method][-1], results.unit)),
            _number(getattr(spent["retry"][each.attempts - 1], results.unit)),
            f"{each.attempts}{'' if each.matched else ' (ran out first)'}",
            _share(each.retry),
            *_verdict(each.pair)[1:],
        ]
        for each in results.equal_budget
    ]
    columns = ["method", "it spent", "retry spent", "retry's attempts", "retry solved, %"]
    title = f"Against plain retry at an equal budget, in {UNITS[results.unit]} a task"
    return Table(title, [*columns, "lead, points", "p (Holm)"], rows)


def _verdict(pair: Pair) -> list[str]:
    return [
        f"{pair.better}/{pair.worse}/{pair.tasks - pair.better - pair.worse}",
        _share(pair.difference, "+"),
        f"{pair.p_holm:.2g}",
    ]


def _share(share: Interval, sign: str = "") -> str:
    return f"{100 * share.value:{sign}.1f} [{100 * share.low:.1f}, {100 * share.high:.1f}]"


def _number(value: float | None) -> str:
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
