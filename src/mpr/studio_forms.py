"""Studio's forms. The server stores their values in clear and takes them from any web page, so
they hold no key, URL or path: a profile's name stands for those."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, create_model
from typing_extensions import TypedDict

from mpr.errors import InputError
from mpr.settings import MAX_PLANS

DEFAULT_PROFILE = "default"


class ProfileForm(BaseModel):
    """The settings come from mpr.toml and the MPR_* variables."""

    profile: str = DEFAULT_PROFILE


class Form(ProfileForm):
    """How to play. What is left out comes from mpr.toml and the MPR_* variables."""

    max_steps: int | None = Field(None, ge=1, le=1000, description="This many steps is a loss.")
    seed: int | None = Field(None, description="Seeds the actor's choices.")
    guidance: bool = Field(True, description="Recall rules into the prompt.")
    plans: int | None = Field(
        None,
        ge=0,
        le=MAX_PLANS,
        description="Keep winning plans, and recall this many as examples.",
    )
    guard: bool = Field(True, description="Check each action before it runs.")
    review: bool = Field(False, description="Stop and ask before a learned rule is enforced.")


class AgentForm(Form):
    """How to play one task."""

    attempts: int = Field(3, ge=1, le=100, description="Tries at the task, if it is replay-safe.")
    learn: Literal["rules", "off"] = Field("rules", description="`off` only reads the memory.")


Tasks = Annotated[int, Field(ge=1, le=1000, description="How many tasks to train on.")]
Rounds = Annotated[int, Field(ge=1, le=100, description="Attempts at each unsolved task.")]
Trials = Annotated[int, Field(ge=0, le=10_000, description="Cap on extra episodes to test rules.")]


class TrainingInput(TypedDict, total=False):
    """Left out: 6 tasks, 2 rounds, and 18 trials if the actor is model-free, else none."""

    tasks: Tasks
    rounds: Rounds
    trials: Trials


class Size(BaseModel):
    """A `TrainingInput`, checked."""

    tasks: Tasks = 6
    rounds: Rounds = 2
    trials: Trials = 18


def read_size(values: Any) -> Size:
    try:
        return Size.model_validate({k: v for k, v in values.items() if v is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"Input `{problem['loc'][0]}`: {problem['msg']}.") from error


def with_profiles(form: type[ProfileForm], profiles: Sequence[str]) -> type[ProfileForm]:
    names: Any = tuple(dict.fromkeys([DEFAULT_PROFILE, *profiles]))
    field = Field(DEFAULT_PROFILE, description="Models, tasks and memory: a profile of mpr.toml.")
    choice: Any = Literal[names]
    return create_model(form.__name__, __base__=form, __doc__=form.__doc__, profile=(choice, field))
