"""`mpr doctor`: what is ready, what is not, and the fix. It never calls a model."""

from pathlib import Path
from typing import Annotated

import typer


def doctor(
    model: Annotated[str | None, typer.Option(help="The model for every role.")] = None,
    actor_model: Annotated[str | None, typer.Option(help="The actor's model.")] = None,
    base_url: Annotated[str | None, typer.Option(help="An OpenAI-compatible server.")] = None,
    memory: Annotated[str | None, typer.Option(help="A memory's folder or URL.")] = None,
    data: Annotated[Path | None, typer.Option(help="The folder of ALFWorld games.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check the installation, settings, data, keys and servers. Spends nothing."""
    from mpr.cli.checkup import check_all
    from mpr.cli.output import print_json, print_table

    findings = check_all(
        {
            "model": model,
            "actor_model": actor_model,
            "base_url": base_url,
            "memory": memory,
            "data": data,
        }
    )
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        print_table("", ["check", "status", "detail"], findings)
    if any(finding.status == "problem" for finding in findings):
        raise typer.Exit(1)
