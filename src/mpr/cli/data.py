"""`mpr data`: fetch and check ALFWorld's games."""

from pathlib import Path
from typing import Annotated

import typer

from mpr.cli.output import err, print_json, print_table, say

app = typer.Typer(help="Fetch and check ALFWorld's games.", no_args_is_help=True)

Data = Annotated[
    Path | None,
    typer.Option(help="The games' folder. Default: ALFWORLD_DATA, else the cache folder."),
]


@app.command()
def download(
    data: Data = None,
    url: Annotated[str | None, typer.Option(help="A mirror of the official archive.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace games already there.")] = False,
) -> None:
    """Download the official text games. Run it again to resume."""
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    from mpr.environments.alfworld import download as fetching
    from mpr.environments.alfworld.games import splits_in

    root = fetching.destination(data)
    if not force and fetching.is_complete(root):
        say(f"{root} already holds {', '.join(splits_in(root))}. Use --force to download again.")
        return
    columns = "Downloading", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=err, transient=True) as progress:
        bar = progress.add_task("", total=None)
        count = fetching.download(
            root,
            url or fetching.GAMES_URL,
            lambda done, total: progress.update(bar, completed=done, total=total),
        )
    say(f"Saved {count:,} game files in {root}.")


@app.command()
def check(
    data: Data = None,
    json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Read every game file, and count the playable games of each split."""
    from mpr.environments.alfworld import games

    root, splits = games.root_and_splits(data)
    counts = {split: len(games.playable_tasks(root / split)) for split in splits}
    if json:
        print_json({"folder": str(root), "splits": counts})
    else:
        say(f"Games in {root}")
        print_table("", ["split", "playable games"], counts.items())
