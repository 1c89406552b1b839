"""The `mpr` command. Its modules parse and print, and import the rest only when they run."""

import sys
from io import TextIOWrapper

import typer

from mpr.cli import data, demo, doctor, experiment, feedback, learn, play, replay, rules, view
from mpr.cli.output import note
from mpr.errors import InputError, MprError
from mpr.process import collect_less_often

app = typer.Typer(
    help="An agent that turns its failures into readable, executable, tested rules.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(play.train)
app.command("eval")(play.evaluate)
app.add_typer(learn.app)
app.add_typer(rules.app, name="rules")
app.command()(feedback.feedback)
app.add_typer(view.app)
app.add_typer(replay.app)
app.add_typer(experiment.app)
app.add_typer(data.app, name="data")
app.command()(doctor.doctor)


def main() -> None:
    """Exit with 0 if the run completed, 1 if errors stopped it, 2 on bad input, 130 on Ctrl-C."""
    collect_less_often()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not know Unicode.
    try:
        app()
    except MprError as error:
        note(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        note(f"Error: {error.strerror or error}{where}. Mend that, and repeat the command.")
        sys.exit(1)
    except MemoryError:
        note("Error: out of memory. Use fewer --workers, and repeat the command.")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
