"""How the agent plays. Baselines, presets, trials and forks are all settings of one graph."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from mpr.config import Config
from mpr.errors import InputError
from mpr.rule import StoredRule

SavedSettings = dict[str, JsonValue]
"""`Settings` as a checkpoint holds them. `Settings.from_json` reads and checks them."""
MAX_PLANS = 10
_BEFORE_THEY_EXISTED: SavedSettings = {"show_budget": False, "notes": False, "compare": False}
"""How episodes were played by a release that saved no such settings."""


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    max_steps: int = Field(50, ge=1, le=1000, description="Reaching this many steps is a loss.")
    attempts: int = Field(3, ge=1, le=100, description="Tries at a task, if it is replay-safe.")
    seed: int = 0
    temperature: float | None = Field(None, ge=0, description="Overrides the actor's.")
    stop_when_stuck: bool = Field(True, description="A step or cycle seen three times is a loss.")
    critique: bool = Field(False, description="The actor reviews each proposal before it acts.")

    show_budget: bool = Field(True, description="Tell the actor how many steps it has.")
    notes: bool = Field(True, description="A retry reads the reflections on its own task.")
    plans: int = Field(
        0, ge=0, le=MAX_PLANS, description="Keep winning plans, and recall this many as examples."
    )

    guidance: bool = Field(True, description="Recall rules into the prompt.")
    recall_rules: int = Field(5, ge=1, description="Rules retrieved at each step.")
    recall_tokens: int = Field(600, ge=0, description="Cap on rule text in an episode's prompt.")

    guard: bool = Field(True, description="Check each action before it runs.")
    enforce: Literal["all", "forbid", "none"] = Field(
        "all", description="Which learned rules the guard applies."
    )
    trust_rules: bool = Field(False, description="Enforce `prefer` rules tried on another actor.")
    resamples: int = Field(2, ge=0, le=10, description="New proposals before the fallback.")
    show_actions: bool | None = Field(None, description="List the allowed actions in the prompt.")
    constrain: bool | None = Field(None, description="Constrain decoding to the allowed actions.")
    only: tuple[StoredRule, ...] | None = Field(
        None, description="Enforce exactly these, in place of the memory's learned rules."
    )

    learn: Literal["rules", "lessons", "off"] = Field(
        "rules", description="What a loss becomes: rules, a note for this task alone, or nothing."
    )
    reflect: bool = Field(True, description="Ask the reflector and the distiller after a loss.")
    compare: bool = Field(True, description="The distiller compares a win with the loss before it.")
    loop: Literal["ours", "paper"] = Field("ours", description="Whose reflector and distiller.")
    gate: bool = Field(True, description="Rules must earn their place. Off, all are admitted.")
    review: bool = Field(False, description="Enforce no learned rule until a person approves it.")
    profile: str | None = Field(None, description="In Studio: the profile from mpr.toml.")

    def but(self, **changes: Any) -> "Settings":
        """A checked copy with some fields changed."""
        try:
            changed = Settings.model_validate(dict(self) | changes)
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden":
                known = ", ".join(Settings.model_fields)
                raise InputError(f"Unknown setting `{name}`. Known: {known}.") from error
            raise InputError(f"Setting `{name}`: {first['msg']}.") from error
        if changed.loop == "paper" and changed.plans:
            raise InputError("The paper's loop has no plans. Set plans to 0, or drop the preset.")
        return changed

    @staticmethod
    def from_json(saved: SavedSettings) -> "Settings":
        return Settings().but(**_BEFORE_THEY_EXISTED | saved)

    def as_json(self) -> SavedSettings:
        return self.model_dump(mode="json")


def preset_settings(preset: str | None, training: bool) -> Settings:
    """`paper` is Algorithm 1 as written: rules go untried into the prompt, and only at test time
    is an action checked, against the environment's set and the user's constraints."""
    if preset is None:
        return Settings()
    if preset != "paper":
        raise InputError(f"Unknown preset `{preset}`. The only preset is `paper`.")
    return Settings(
        loop="paper",
        gate=False,
        guard=not training,
        enforce="none",
        notes=False,
        compare=False,
        show_budget=False,
        show_actions=False,
        constrain=False,
        stop_when_stuck=False,
    )


def configured_settings(config: Config, training: bool, **given: Any) -> Settings:
    """The preset, under what the flags and mpr.toml say, under what is `given` and not None."""
    named = config.model_dump(include={"max_steps", "seed", "plans"}, exclude_none=True)
    given = {name: value for name, value in given.items() if value is not None}
    return preset_settings(config.preset, training).but(**named | given)


class Schedule(BaseModel):
    """How a run goes through its tasks."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    rounds: int = Field(1, ge=1, description="Attempts at each task. A solved one is left out.")
    wave: int = Field(1, ge=1, description="Training episodes that all see the same memory.")
    mine: bool = Field(False, description="Mine rules from the episodes, between rounds.")
    trials: int = Field(0, ge=0, description="Cap on extra episodes played to test rules.")
    reflections: int | None = Field(None, ge=0, description="Cap on losses reflected on a round.")
    retry_temperature: float | None = Field(None, ge=0, description="The actor's, from round two.")
