"""Results as pictures. Each one names its actors, rules, tasks and command."""

import io
import textwrap
from collections.abc import Iterator, Sequence

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mpr.experiments.results import Results
from mpr.experiments.scores import Score
from mpr.experiments.stats import Interval
from mpr.experiments.tables import PAPER_TRAINING, UNITS, commands
from mpr.text import one_line

_MARKERS = "osD^vP*X<>hp"


def plots(results: Results) -> Iterator[tuple[str, bytes]]:
    """Each plot's name and PNG."""
    scores = results.methods
    if scores:
        axes = _axes("Solved by attempt", "attempt")
        _curves(axes, scores)
        yield "attempts", _finish(axes, results)
        yield "cost", _finish(_cost(results), results)
    if any(each.by_type for each in scores):
        yield "types", _finish(_types(scores), results)
    if results.training:
        axes = _axes("Training tasks solved by round", "round")
        _curves(axes, results.training)
        for name, figures in PAPER_TRAINING.items() if results.protocol == "paper" else ():
            label = f"{name}: the paper's own figures (Qwen3-32B)"
            style = ":" if name == "mpr" else "--"
            axes.plot(range(1, len(figures) + 1), figures, style, color="grey", label=label)
            axes.set_xlim(right=max(axes.get_xlim()[1], len(figures) + 0.5))
        yield "training", _finish(axes, results)


def _curves(axes: Axes, scores: Sequence[Score]) -> None:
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


def _types(scores: Sequence[Score]) -> Axes:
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
    axes: Axes, places: Sequence[float], score: Score, index: int, apart: Sequence[Interval] = ()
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
