"""Environments by name."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

from mpr.environment import Environment, tasks_of, traits_of
from mpr.environments import alfworld
from mpr.environments.sessions import Sessions
from mpr.errors import InputError
from mpr.memory.facts import Vocabulary

DEFAULT_SPLITS = {True: "valid_train", False: "valid_unseen"}


class EnvironmentSpec(BaseModel):
    """What `--env`, `--data` and `--split` say."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    env: str | None = None
    data: Path | None = None
    split: str | None = None
    training: bool = False
    """Chooses the split when none is named."""

    def load(self) -> Environment:
        if self.env not in (None, "alfworld", "practice"):
            raise InputError(f"Unknown environment `{self.env}`. Use alfworld or practice.")
        practice_split = self.split in (None, "train", "test")
        if self.env == "practice" or (
            self.env is None and practice_split and alfworld.find_data(self.data) is None
        ):
            return alfworld.AlfWorld.practice(self.split or ("train" if self.training else "test"))
        return alfworld.AlfWorld(self.data, self.split or DEFAULT_SPLITS[self.training])


def vocabulary_for(env: str | None, data: str | Path | None) -> Vocabulary:
    """The action names and facts of an environment, read from its first task."""
    env = None if env == "alfworld" else env
    environment = EnvironmentSpec(env=env, data=Path(data) if data else None).load()
    traits = traits_of(environment)
    sessions = Sessions(environment, traits)
    start = sessions.start("", tasks_of(environment)[0].id)
    sessions.close("")
    return Vocabulary.of(start, traits.state_facts)
