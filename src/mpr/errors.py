"""The errors that reach users. Each message says what is wrong and names the fix.

They derive from ValueError or RuntimeError because LangGraph's server hides other kinds.
"""


class MprError(Exception):
    """Base of every error that the command line prints without a traceback."""


class InputError(MprError, ValueError):
    """A flag, a setting, a file or a rule is wrong. Exit code 2."""


class StorageError(MprError, RuntimeError):
    """The memory or the run folder could not be read or written. Exit code 1."""


class EpisodeError(MprError, RuntimeError):
    """An episode broke off through no fault of the actor: never a loss, and never a lesson.

    `final` means that other episodes would meet the same fault, so the run stops early.
    """

    def __init__(self, message: str, final: bool = False) -> None:
        super().__init__(message)
        self.final = final


class EnvironmentFault(EpisodeError):
    """The environment raised, or its process died."""


class ModelError(EpisodeError):
    """The model's server gave no usable answer, retries included."""


class ContextOverflow(ModelError):
    """The prompt is longer than the model's context."""


class BudgetSpent(EpisodeError):
    """The cap on tokens or cost was reached."""

    def __init__(self, message: str, final: bool = True) -> None:
        super().__init__(message, final)
