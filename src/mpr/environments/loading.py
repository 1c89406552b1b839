"""Environments by name: a built-in one, `package.module:factory`, or a question file."""

import inspect
import os
import pkgutil
import re
import sys
import traceback
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from mpr.environment import Environment, tasks_of, traits_of
from mpr.environments import alfworld
from mpr.environments.checker import require_environment
from mpr.environments.question_rows import read_questions
from mpr.environments.questions import QuestionFile
from mpr.environments.sessions import Sessions
from mpr.errors import InputError, MprError
from mpr.memory.rules.vocabulary import Vocabulary
from mpr.text import one_line

DEFAULT_SPLITS = {True: "valid_train", False: "valid_unseen"}
_FACTORY = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


class EnvironmentSpec(BaseModel):
    """What `--env`, `--data` and `--split` say."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    env: str | None = None
    data: Path | None = None
    split: str | None = None
    training: bool = False
    """Chooses the split when none is named."""

    def load(self) -> Environment:
        if self.env is None or self.env in ("alfworld", "practice"):
            return self._built_in()
        if ".py:" in self.env or self.env.endswith(".py"):
            raise InputError(
                "--env takes a module and a function in it, not a Python file. "
                "For `make` in my_app/tasks.py, write --env my_app.tasks:make."
            )
        if _FACTORY.fullmatch(self.env):
            return self._from_factory(self.env)
        path = Path(self.env).expanduser()
        if path.suffix or os.path.isfile(path):  # noqa: PTH113 (Path raises on a very long name)
            has_splits = any(question.split for question in read_questions(path))
            return QuestionFile(path, split=self._split if has_splits else self.split)
        raise InputError(
            f"Unknown environment `{one_line(self.env, 80)}`. Use alfworld, practice, "
            "package.module:factory, or a question file (CSV or JSON Lines)."
        )

    @property
    def _split(self) -> str:
        return self.split or ("train" if self.training else "test")

    def _from_factory(self, name: str) -> Environment:
        factory = imported(name)
        if not callable(factory):
            raise InputError(f"{name} is not callable. Name a function or class that makes one.")
        try:
            takes_split = "split" in inspect.signature(factory).parameters
            if self.split and not takes_split:
                raise InputError(f"{name} takes no `split`. Add that parameter, or drop --split.")
            environment = factory(split=self._split) if takes_split else factory()
        except MprError:
            raise
        except Exception as error:
            raise InputError(f"Calling {name} raised {_described(error)}") from error
        return require_environment(environment, f"What {name} returned")

    def _built_in(self) -> Environment:
        practice_split = self.split in (None, "train", "test")
        if self.env == "practice" or (
            self.env is None and practice_split and alfworld.find_data(self.data) is None
        ):
            return alfworld.AlfWorld.practice(self._split)
        return alfworld.AlfWorld(self.data, self.split or DEFAULT_SPLITS[self.training])


def imported(name: str) -> object:
    # A console script, unlike `python -m`, does not look in the working directory.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise InputError(
            f"Cannot import {name}: {_described(error)} Check the name, and run the command "
            "from the folder that holds the module."
        ) from error


def _described(error: Exception) -> str:
    """An error with its place in the user's code, since the command line shows no traceback."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = frame.filename in (__file__, pkgutil.__file__) or frame.filename.startswith("<")
    place = "" if ours else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {one_line(str(error), 300)}{place}."


def vocabulary_for(env: str | None, data: str | Path | None) -> Vocabulary:
    """The action names and facts of an environment, read from its first task."""
    env = None if env == "alfworld" else env
    environment = EnvironmentSpec(env=env, data=Path(data) if data else None).load()
    traits = traits_of(environment)
    sessions = Sessions(environment, traits)
    start = sessions.start("", tasks_of(environment)[0].id)
    sessions.close("")
    return Vocabulary.of(start, traits.state_facts)
