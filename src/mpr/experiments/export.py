"""Results as files: Markdown, CSV, JSON and plots."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from mpr.experiments.folder import write_file
from mpr.experiments.plots import plots
from mpr.experiments.results import Results
from mpr.experiments.scores import Score
from mpr.experiments.tables import commands, notes, tables
from mpr.records import Json
from mpr.text import one_line

_CSV_COLUMNS = ("phase", "method", "actor", "rules", "split", "n", "measure", "of", "value")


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


def _figures(score: Score) -> Iterator[Json]:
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


def _tests(score: Score, results: Results) -> Iterator[Json]:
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
