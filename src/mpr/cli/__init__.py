"""The `mpr` command. Its modules parse and print, and import the rest only when they run."""

import sys
from io import TextIOWrapper
from typing import Any

import typer
from typer.core import TyperGroup

from mpr.cli import doctor, experiment, feedback, learn, play, proxy, rules, view
from mpr.cli.output import note
from mpr.errors import InputError, MprError

RESEARCH = ("demo", "train", "eval", "fork", "why", "live", "experiment", "compare", "data")
FIRST = ("learn", "judge", "rules", "feedback", "impact", "proxy")


class _InTwoParts(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        shown = [name for name, command in self.commands.items() if not command.hidden]
        ordered = dict.fromkeys([*FIRST, *RESEARCH, *sorted(shown, key="doctor".__eq__)])
        width = max(map(len, shown))
        for title, research in (("For your own agent", False), ("For research on games", True)):
            names = [name for name in ordered if name in shown and (name in RESEARCH) == research]
            room = formatter.width - width - 6
            with formatter.section(title):
                formatter.write_dl(
                    [(n.ljust(width), self.commands[n].get_short_help_str(room)) for n in names]
                )


app = typer.Typer(
    cls=_InTwoParts,
    help="An agent that turns its failures into readable, executable, tested rules.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(learn.app)
app.add_typer(rules.app, name="rules")
app.command()(feedback.feedback)
app.command()(proxy.proxy)
app.add_typer(view.app)
app.command()(doctor.doctor)
app.command()(play.demo)
app.command()(play.train)
app.command("eval")(play.evaluate)
app.add_typer(play.app)
app.add_typer(experiment.app)
app.add_typer(doctor.data_app, name="data")


def main() -> None:
    """Exit with 0 if it completed, 1 if errors stopped it, 2 on bad input, 130 on Ctrl-C."""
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
