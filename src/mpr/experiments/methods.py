"""The methods that an experiment compares. Each is a setting of the one agent graph."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from mpr.settings import Settings, preset_settings

RETRY_TEMPERATURE = 0.7


class Arm(BaseModel):
    """One way to play the test tasks. A protocol file's [arms.NAME] table has these keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    rules: Literal["none", "mpr", "ours", "ours-plans", "memory", "pack"] = "none"
    """`mpr`, `ours` and `ours-plans` are trained by the experiment. The others exist already."""
    path: str | None = None
    enforce_pack: bool = False
    actor: str | None = Field(None, min_length=1)
    retries: bool = False
    settings: dict[str, Any] = {}


class Method(Arm):
    needs_model: bool = False
    placebo_for: str | None = None
    """Irrelevant rules take the place of this method's, at the same length."""

    @property
    def training(self) -> str | None:
        return self.rules if self.rules in TRAININGS and not self.placebo_for else None


def _paper(training: bool) -> dict[str, Any]:
    """What is left out is the same in all arms, and so is the protocol's to say."""
    own = {"loop", "gate", "guard", "enforce", "notes", "compare", "plans"}
    return preset_settings("paper", training).model_dump(include=own)


_PLANS = {"plans": 2}
TRAININGS: dict[str, dict[str, Any]] = {
    "mpr": _paper(training=True),
    "ours": {},
    "ours-plans": _PLANS,
}

_BARE = {"guard": False}
_SOFT = _paper(training=False) | _BARE
_PROMPT = {"enforce": "none"}
_REFLEXION = _BARE | {"learn": "lessons", "stop_when_stuck": True}

METHODS = {
    "react": Method(settings=_BARE, needs_model=True),
    "retry": Method(settings=_BARE, retries=True),
    "critique": Method(settings=_BARE | {"critique": True}, needs_model=True),
    "reflexion": Method(settings=_REFLEXION, retries=True, needs_model=True),
    "mpr": Method(rules="mpr", settings=_SOFT, needs_model=True),
    "mpr-hac": Method(rules="mpr", settings=_paper(training=False), needs_model=True),
    "guard": Method(),
    "ours-prompt": Method(rules="ours", settings=_PROMPT, needs_model=True),
    "placebo": Method(settings=_PROMPT, placebo_for="ours-prompt", needs_model=True),
    # Without a prompt, this is `ours` over again.
    "ours-guard": Method(rules="ours", settings={"guidance": False}, needs_model=True),
    "ours-forbid": Method(rules="ours", settings={"guidance": False, "enforce": "forbid"}),
    "ours-random": Method(rules="ours", settings={"trust_rules": True}, actor="random"),
    "ours": Method(rules="ours"),
    "ours-plans": Method(rules="ours-plans", settings=_PLANS, needs_model=True),
}

PAPER_ARMS = ("react", "reflexion", "mpr", "mpr-hac")


def settings_of(method: Method, shared: Settings) -> Settings:
    return shared.but(**{"learn": "off", **method.settings})
