"""Results as tables for the terminal, and as files: Markdown, CSV, JSON and plots."""

import csv
import io
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mpr.experiments.plan import CostEstimate, write_file
from mpr.experiments.results import Interval, MethodScore, Pair, Results
from mpr.records import Json, Usage, add_usage
from mpr.text import one_line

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
_MARKERS = "osD^vP*X<>hp"
_CSV_COLUMNS = ("phase", "method", "actor", "rules", "split", "n", "measure", "of", "value")


@dataclass(frozen=True)
class ResultTable:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


def tables(results: Results) -> list[ResultTable]:
    scores, paper = results.methods, results.protocol == "paper"
    every = [
        _arms(scores),
        _success(scores),
        _beside_paper(scores if paper else []),
        _rounds("Training tasks solved by round, %", results.training, paper),
        _rounds("Solved by attempt, %", [each for each in scores if len(each.by_attempt) > 1]),
        _types(scores),
        _costs(scores),
        ResultTable(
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


def estimate_table(estimates: Sequence[CostEstimate]) -> ResultTable:
    def cells(low: Usage, high: Usage) -> list[str]:
        tokens = [
            (each["input_tokens"] or 0) + (each["output_tokens"] or 0) for each in (low, high)
        ]
        ranges = [(low["calls"], high["calls"]), tokens, (low["cost"], high["cost"])]
        return ["unknown" if b is None else f"{_number(a)} to {_number(b)}" for a, b in ranges]

    rows = [[e.phase, e.method, e.tasks, *cells(e.low, e.high)] for e in estimates]
    low, high = add_usage(*(e.low for e in estimates)), add_usage(*(e.high for e in estimates))
    rows.append(["total", "", sum(each.tasks for each in estimates), *cells(low, high)])
    return ResultTable(
        "Estimate, over all seeds", ["", "method", "tasks", "calls", "tokens", "cost"], rows
    )


def _arms(scores: Sequence[MethodScore]) -> ResultTable:
    rows = [[s.method, s.actor, s.rules, s.split, f"{s.tasks} ({s.clusters})"] for s in scores]
    return ResultTable(
        "What was played", ["method", "actor", "rules", "split", "n (clusters)"], rows
    )


def _success(scores: Sequence[MethodScore]) -> ResultTable:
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
    return ResultTable("Test tasks solved, %", columns, rows)


def _beside_paper(scores: Sequence[MethodScore]) -> ResultTable:
    ours = {each.method: f"{_share(each.by_attempt[-1])}, {each.actor}" for each in scores}
    rows = [[name, ours.get(name, "not run"), theirs] for name, theirs in PAPER_TEST.items()]
    return ResultTable("The paper's Table 3, %", ["method", "here", THEIRS], rows if scores else [])


def _rounds(title: str, scores: Sequence[MethodScore], paper: bool = False) -> ResultTable:
    rows = [
        [f"{each.method} ({each.actor}, n={each.tasks})"]
        + [f"{100 * share.value:.1f}" for share in each.by_attempt]
        for each in scores
    ]
    if paper and scores:
        rows += [[f"{name}: {THEIRS}", *map(str, each)] for name, each in PAPER_TRAINING.items()]
    width = max(map(len, rows), default=1)
    padded = [row + [""] * (width - len(row)) for row in rows]
    return ResultTable(title, ["method", *map(str, range(1, width))], padded)


def _types(scores: Sequence[MethodScore]) -> ResultTable:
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
    return ResultTable("Solved by task type, %", columns, rows if len(sizes) > 1 else [])


def _costs(scores: Sequence[MethodScore]) -> ResultTable:
    rows = []
    for each in scores:
        per = each.per_solved
        cells = [_number(v) for v in (per.tokens, per.calls, per.steps, per.cost)] if per else []
        test = [_number(each.spent_in_test.calls), f"{each.forced_share:.0%}"]
        rows.append([each.method, *(cells or ["none solved", "", "", ""]), *test])
    columns = ["tokens", "calls", "steps", "price", "all test calls", "test steps with no choice"]
    return ResultTable(
        "Cost per solved task, with any training done here", ["method", *columns], rows
    )


def _equal_budget(results: Results) -> ResultTable:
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
    return ResultTable(title, [*columns, "lead, points", "p (Holm)"], rows)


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


def plots(results: Results) -> Iterator[tuple[str, bytes]]:
    """Each plot's name and PNG."""
    scores = results.methods
    if scores:
        axes = _axes("Solved by attempt", "attempt")
        _curves(axes, scores)
        yield "attempts", _finish(axes, results)
        yield "cost", _finish(_cost(results), results)
    if any(each.by_type for each in scores):
        yield "types", _finish(_type_bars(scores), results)
    if results.training:
        axes = _axes("Training tasks solved by round", "round")
        _curves(axes, results.training)
        for name, figures in PAPER_TRAINING.items() if results.protocol == "paper" else ():
            label = f"{name}: the paper's own figures (Qwen3-32B)"
            style = ":" if name == "mpr" else "--"
            axes.plot(range(1, len(figures) + 1), figures, style, color="grey", label=label)
            axes.set_xlim(right=max(axes.get_xlim()[1], len(figures) + 0.5))
        yield "training", _finish(axes, results)


def _curves(axes: Axes, scores: Sequence[MethodScore]) -> None:
    for index, each in enumerate(scores):
        shift = 0.3 * (
            (index + 0.5) / len(scores) - 0.5
        )  # So that the bars do not hide each other.
        _draw(axes, [k + 1 + shift for k in range(len(each.by_attempt))], each, index)
    axes.set_xlim(0.5, max(len(each.by_attempt) for each in scores) + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _cost(results: Results) -> Axes:
    unit = f"{UNITS[results.unit]} a test task, with any training done here (a point an attempt)"
    axes, every = _axes("Success against cost", unit), []
    for index, each in enumerate(results.methods):
        costs = [getattr(spent, results.unit) for spent in each.per_task_by_attempt]
        _draw(axes, costs, each, index)
        every += costs
    if min(every) > 0 and max(every) > 20 * min(every):
        axes.set_xscale("log")
    else:
        axes.set_xlim(left=0)
    return axes


def _type_bars(scores: Sequence[MethodScore]) -> Axes:
    axes = _axes("Solved by task type, at any attempt", "")
    names = sorted({name for each in scores for name in each.by_type})
    for index, each in enumerate(scores):
        shift = 0.7 * ((index + 0.5) / len(scores) - 0.5)
        places = [names.index(name) + shift for name in each.by_type]
        _draw(axes, places, each, index, list(each.by_type.values()))
    labels = [textwrap.fill(_text(name.replace("_", " ")), 16) for name in names]
    axes.set_xticks(range(len(names)), labels, fontsize=8)
    return axes


def _draw(
    axes: Axes,
    places: Sequence[float],
    score: MethodScore,
    index: int,
    apart: Sequence[Interval] = (),
) -> None:
    """A method's curve over attempts, or its points `apart`."""
    shares = apart or score.by_attempt
    about = f"{score.actor} on {score.split}, n={score.tasks}; rules: {score.rules}"
    axes.errorbar(
        places,
        [100 * each.value for each in shares],
        [[100 * (e.value - e.low) for e in shares], [100 * (e.high - e.value) for e in shares]],
        marker=_MARKERS[index % len(_MARKERS)],
        color=colormaps["tab10"](index % 10),
        linestyle="" if apart else "-",
        elinewidth=0.8,
        label=_text(f" {score.method}: {about}"),
    )


def _axes(title: str, across: str) -> Axes:
    axes = Figure(figsize=(9, 4.5)).subplots()
    axes.set(title=title, xlabel=across, ylabel="solved, % (95% interval)", ylim=(-3, 103))
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _finish(axes: Axes, results: Results) -> bytes:
    title = "\n".join(textwrap.fill(_text(command), 130) for command in commands(results))
    axes.legend(
        loc="upper left",
        bbox_to_anchor=(0, -0.16),
        frameon=False,
        fontsize=8,
        title=title,
        title_fontsize=8,
        alignment="left",
    )
    figure, image = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    figure.savefig(image, format="png", dpi=120, bbox_inches="tight")
    return image.getvalue()


def _text(text: str) -> str:
    """Between dollar signs, matplotlib would read a formula."""
    return one_line(text, 400).replace("$", r"\$")


def write_results(results: Results, out: Path) -> None:
    write_file(out / "results.json", results.model_dump_json(indent=1))
    write_file(out / "results.md", markdown(results))
    write_file(out / "results.csv", spreadsheet(results))
    for name, image in plots(results):
        write_file(out / f"{name}.png", image)


def markdown(results: Results) -> str:
    blocks = ["\n".join(f"    {one_line(command)}" for command in commands(results))]
    for table in tables(results):
        lines = [_row(table.columns), "|" + " --- |" * len(table.columns), *map(_row, table.rows)]
        blocks += [f"**{_plain(table.title)}**", "\n".join(lines)]
    return "\n\n".join([*blocks, *map(_plain, notes(results))]) + "\n"


def spreadsheet(results: Results) -> str:
    """One figure a row. An unknown value is an empty cell."""
    text = io.StringIO()
    writer = csv.DictWriter(text, [*_CSV_COLUMNS, "low", "high", "command"])
    writer.writeheader()
    for phase, scores in (("test", results.methods), ("training", results.training)):
        for each in scores:
            about = each.model_dump(include={"method", "actor", "rules", "split"})
            about |= {"phase": phase, "n": each.tasks, "command": "; ".join(each.commands)}
            for row in (*_figures(each), *(_tests(each, results) if phase == "test" else ())):
                writer.writerow({key: _cell(value) for key, value in (about | row).items()})
    return text.getvalue()


def _figures(score: MethodScore) -> Iterator[Json]:
    for attempt, share in enumerate(score.by_attempt, 1):
        yield {"measure": "solved_by_attempt", "of": attempt, **dict(share)}
    for name, share in score.by_type.items():
        yield {"measure": "solved_by_type", "of": name, "n": score.type_sizes[name], **dict(share)}
    for seed, (won, scored) in score.by_seed.items():
        yield {"measure": "solved_by_seed", "of": seed, "n": scored, "value": won / scored}
    for measure in ("spent", "spent_in_test", "per_solved"):
        for name, value in getattr(score, measure) or ():
            yield {"measure": measure, "of": name, "value": value}
    yield {"measure": "forced_share", "value": score.forced_share}
    yield {"measure": "errors", "value": score.errors}


def _tests(score: MethodScore, results: Results) -> Iterator[Json]:
    budgeted = [("_at_equal_budget", each.pair) for each in results.equal_budget]
    for kind, pair in [("", pair) for pair in results.pairs] + budgeted:
        if pair.method == score.method:
            about = {"of": pair.against, "n": pair.tasks}
            yield {"measure": f"difference{kind}", **about, **dict(pair.difference)}
            yield {"measure": f"p_holm{kind}", **about, "value": pair.p_holm}


def _cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading quote."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(^|;\s*)(?=[=+\-@])", r"\1'", one_line(value))


def _row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(_plain(str(cell)) for cell in cells) + " |"


def _plain(text: str) -> str:
    """Text that Markdown shows as it is. An interval's brackets alone make no link."""
    return re.sub(
        r"[\\`*|<>&~$]|(?<=\])[(\[:]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text)
    )
