"""What the app's forms share: a status line, fields, and slow work that Esc cancels."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

from rich.text import Text
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.screen import ModalScreen
from textual.suggester import SuggestFromList
from textual.widget import Widget
from textual.widgets import Input, Label, Static
from textual.worker import get_current_worker

from mpr.debugger.widgets import STYLES
from mpr.errors import MprError
from mpr.text import printable

T = TypeVar("T")
Report = Callable[[str], None]


class Cancelled(Exception):
    """The form was closed, so the work stops where it next reports its progress."""


class Dialog(ModalScreen[T | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "cancel", "cancel")]
    busy = writing = False

    def action_cancel(self) -> None:
        if not (self.busy and self.writing):
            self.dismiss(None)

    def say(self, message: str, tone: str = "") -> None:
        for status in self.query("#status").results(Static):
            status.update(Text(printable(message), STYLES[tone]))

    def work(self, job: Callable[[Report], T | None], cancellable: bool = True) -> None:
        """Run `job(progress)` in a thread. A result closes the form, and an error is shown."""
        app = self.app

        def progress(message: str) -> None:
            if get_current_worker().is_cancelled:
                raise Cancelled
            app.call_from_thread(self.say, message)

        def run() -> None:
            try:
                result = job(progress)
            except Cancelled:
                return
            except (MprError, OSError) as error:
                app.call_from_thread(self.say, str(error), "bad")
            else:
                app.call_from_thread(self._done, result)
            finally:
                self.busy = False

        if not self.busy:
            self.busy, self.writing = True, not cancellable
            self.run_worker(run, thread=True)

    def _done(self, result: T | None) -> None:
        if result is not None and self.is_current:
            self.dismiss(result)


def field(
    label: str, id_: str, hint: str, options: list[str] | None = None, value: str = ""
) -> Widget:
    suggester = SuggestFromList(options, case_sensitive=False) if options else None
    return Horizontal(
        Label(label), Input(value, placeholder=hint, id=id_, suggester=suggester, compact=True)
    )
