"""Protocols: which tasks, methods and seeds an experiment plays.

Each method is a setting of the one agent graph.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mpr.config import read_toml, suggest, tidy_keys
from mpr.errors import InputError
from mpr.settings import Settings, preset_settings
from mpr.text import one_line

RETRY_TEMPERATURE = 0.7
MAX_ARMS = 50
_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")
_FOR_ALL_ARMS = ("show_actions", "constrain", "show_budget", "max_steps")
_SET_ELSEWHERE = ("seed", "attempts", "only", "review", "profile")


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


class Protocol(BaseModel):
    """A protocol file has these keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    env: str | None = None
    train_split: str | None = None
    test_split: str | None = None
    one_pool: bool = Field(False, description="Training tasks are taken out of the test split.")
    train_tasks: int | None = Field(None, ge=1)
    test_tasks: int | None = Field(None, ge=1)
    rounds: int | None = Field(None, ge=1, le=100)
    trials: int | None = Field(None, ge=0)
    attempts: int = Field(6, ge=1, le=100)
    seed: int | None = None
    seeds: int = Field(1, ge=1, le=100)
    methods: list[str] = []
    settings: dict[str, Any] = {}
    arms: dict[str, Arm] = Field({}, max_length=MAX_ARMS)

    def but(self, **flags: Any) -> "Protocol":
        """A checked copy under the flags that were given."""
        given = {name: value for name, value in flags.items() if value is not None}
        return _validate(dict(self) | given, "The command line")

    def shared_settings(self) -> Settings:
        # Left open, the first two would follow the guard, and so differ between arms.
        # The paper's actor is told no budget, and all arms share one prompt.
        return Settings(show_actions=False, constrain=False, show_budget=False).but(**self.settings)

    def chosen(self) -> dict[str, Method]:
        """The methods to play, in order. A placebo follows the method that it is matched to."""
        known = METHODS | {name: Method(**dict(arm)) for name, arm in self.arms.items()}
        chosen: dict[str, Method] = {}
        for written in self.methods or self.arms or METHODS:
            name = written.strip().lower()
            if name not in known:
                raise InputError(
                    f"No method is named `{one_line(name, 60)}`. {suggest(name, known)}"
                )
            if real := known[name].placebo_for:
                chosen[real] = known[real]
            chosen[name] = known[name]
        shared = self.shared_settings()
        for name, method in chosen.items():
            unaided = name in PAPER_ARMS or not settings_of(method, shared).guard
            if unaided and (shared.show_actions or shared.constrain):
                raise InputError(
                    f"`{name}` must not be shown or held to the allowed actions, and all arms "
                    "share those settings. Leave it out, or turn off show_actions and constrain."
                )
        return chosen


BUILT_IN = {
    "paper": Protocol(one_pool=True, train_tasks=60, test_tasks=74, rounds=5, seeds=3),
    "strict": Protocol(train_tasks=60, seeds=3),
}


def read_protocol(name: str) -> Protocol:
    """A built-in protocol, or one from a TOML file. Its paths are relative to the file."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(f"There is no protocol `{name}`. Name paper, strict or a TOML file.")
    table = _table(read_toml(path), name)
    if not table:
        raise InputError(f'{name} is empty. Start with methods = ["guard", "ours"].')
    table["settings"] = _settings(table.get("settings", {}), f"{name}, [settings]")
    arms = table.get("arms", {})
    if not isinstance(arms, dict):
        raise InputError(f"{name}: write each arm as a table, such as [arms.my-arm].")
    table["arms"] = {key: _arm(key, value, path) for key, value in arms.items()}
    protocol = _validate(table, name)
    if protocol.env and (path.parent / protocol.env).is_file():
        return protocol.but(env=str((path.parent / protocol.env).resolve()))
    return protocol


def _arm(name: str, written: Any, file: Path) -> dict[str, Any]:
    where = f"{file}, [arms.{one_line(name, 60)}]"
    if not _NAME.fullmatch(name) or name in METHODS:
        raise InputError(
            f"{where}: name an arm with up to 40 small letters, digits and dashes, "
            "and not as a built-in method."
        )
    arm = _table(written, where)
    arm["settings"] = _settings(arm.get("settings", {}), where)
    if shared := next((key for key in _FOR_ALL_ARMS if key in arm["settings"]), None):
        raise InputError(f"{where}: {shared} must be equal in all arms. Move it to [settings].")
    rules, path = arm.get("rules"), arm.get("path")
    if rules == "pack" and not path:
        raise InputError(f'{where}: name the pack, as path = "rules.yaml".')
    if path and rules not in ("memory", "pack"):
        raise InputError(f'{where}: path needs rules = "memory" or rules = "pack".')
    if arm.get("enforce_pack") and rules != "pack":
        raise InputError(f'{where}: enforce_pack needs rules = "pack".')
    if path and isinstance(path, str) and "://" not in path:
        arm["path"] = str(file.parent / Path(path).expanduser())
    return arm


def _settings(written: Any, where: str) -> dict[str, Any]:
    settings = _table(written, where)
    if key := next((key for key in _SET_ELSEWHERE if key in settings), None):
        fix = "Move it above the first table." if key in Protocol.model_fields else "Remove it."
        raise InputError(f"{where}: {key} cannot be set here. {fix}")
    if settings.get("learn") == "rules":
        raise InputError(f'{where}: test tasks never teach rules. Use rules = "ours" in an arm.')
    try:
        Settings().but(**settings)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    return settings


def _table(written: Any, where: str) -> dict[str, Any]:
    if not isinstance(written, dict):
        raise InputError(f"{where} must be a table of key = value lines.")
    return tidy_keys(written, where)


def _validate(values: Mapping[str, Any], where: str) -> Protocol:
    try:
        return Protocol.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    place = [one_line(str(part), 60) for part in problem["loc"]]
    if problem["type"] != "extra_forbidden":
        quoted = problem["type"] in ("int_type", "bool_type") and isinstance(problem["input"], str)
        fix = " Write it without quotes." if quoted else ""
        raise InputError(f"{where}: {'.'.join(place)}: {problem['msg']}.{fix}")
    fix = suggest(place[-1], (Arm if len(place) > 1 else Protocol).model_fields)
    if place[-1] in Settings.model_fields:
        fix = f"It belongs under [{'.'.join([*place[:-1], 'settings'])}]."
    raise InputError(f"{where}: {'.'.join(place)} is not a key of a protocol. {fix}")
