"""What the commands print. Results go to stdout; progress and errors go to stderr."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mpr.text import printable

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(message: str) -> None:
    out.print(printable(message), soft_wrap=True)


def note(message: str) -> None:
    err.print(printable(message), soft_wrap=True)


def print_lines(lines: Iterable[str]) -> None:
    # The views have already spelled out control characters, and Rich is slow on long output.
    for each in lines:
        print(each)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[Text(printable(str(cell))) for cell in row] for row in rows]
    heading = Text(printable(title), "bold") if title else None
    table = Table(title=heading, title_justify="left", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    # A short name is of no use once it is broken over two lines.
    table.columns[0].no_wrap = all(row[0].cell_len <= out.width // 4 for row in cells)
    for row in cells:
        table.add_row(*row)
    out.print(table)
