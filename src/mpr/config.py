"""Where things are: models, memory, conversations, tasks and the cache.

Flags come first, then `MPR_*` variables, then `mpr.toml`. How the agent plays is in `settings`.
"""

import difflib
import os
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from platformdirs import user_cache_path
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mpr.errors import InputError
from mpr.models.budget import Budget
from mpr.models.spec import IN_PROCESS, BaseUrl, ModelConfig, ModelOptions, Name, provider_of
from mpr.records import Role
from mpr.text import one_line, read_user_file

if TYPE_CHECKING:
    from mpr.memory.store.memory import RuleMemory


MAX_FILE_BYTES = 256 * 1024
NOT_SETTINGS = ("MPR_CACHE_DIR", "MPR_CHROMA_TOKEN", "MPR_CONFIG")
ROLES: tuple[Role, ...] = get_args(Role)
TABLES = (*ROLES, "embedder")
DEFAULT_PROFILE = "default"

M = TypeVar("M", bound=BaseModel)


class _Keys(BaseModel):
    """The top-level keys. None means not given."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
    )

    model: Name | None = None
    actor_model: Name | None = None
    base_url: BaseUrl | None = Field(None, repr=False)
    timeout: float | None = Field(None, gt=0)
    memory: str | None = Field(None, repr=False)
    namespace: str | None = None
    conversations: str | None = Field(None, repr=False)
    env: str | None = None
    data: Path | None = None
    split: str | None = None
    tasks: int | None = Field(None, ge=1)
    rounds: int | None = Field(None, ge=1)
    max_steps: int | None = Field(None, ge=1)
    plans: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0)
    max_cost: float | None = Field(None, ge=0)
    seed: int | None = None
    workers: int | None = Field(None, ge=1)
    preset: str | None = None
    reply_cache: Path | None = None
    ray: str | None = None
    chat_tools: str | None = None
    chat_evaluator: str | None = None
    chat_prompt: str | None = None
    logs: Path | None = None


class _RoleTable(ModelOptions):
    """A role's table, in which even the model may be left out."""

    model: Name | None = None


class _Layer(_Keys):
    """What one place says: the flags, the variables, the file or one of its profiles."""

    actor: _RoleTable = _RoleTable()
    reflector: _RoleTable = _RoleTable()
    distiller: _RoleTable = _RoleTable()
    embedder: _RoleTable = _RoleTable()


class Config(_Keys):
    """The settings in force. `sources` holds where they came from, strongest first."""

    sources: tuple[_Layer, ...] = Field((), repr=False, exclude=True)
    profiles: dict[str, _Layer] = Field({}, repr=False, exclude=True)

    def role(self, role: Role) -> ModelConfig | None:
        """The model for a role, or None if nothing names one."""
        return _resolve(self.sources or [_Layer(**_given(self, _Keys))], role)

    @property
    def embedder(self) -> ModelConfig | None:
        return _resolve(self.sources, "embedder")

    def budget(self) -> Budget:
        return Budget(self.max_tokens, self.max_cost)

    def open_memory(self, frozen: bool = False) -> "RuleMemory":
        """The memory that is named, or else one that lasts as long as the process."""
        from mpr.memory.recall.embedding import open_embeddings
        from mpr.memory.store.memory import RuleMemory

        namespace, embeddings = self.namespace or "default", open_embeddings(self.embedder)
        return RuleMemory(
            self.memory,
            namespace=namespace,
            embeddings=embeddings,
            frozen=frozen,
            database=self.conversations,
        )

    def but(self, **changes: Any) -> "Config":
        """A copy with other top-level keys, as if flags had given them."""
        flags, *weaker = self.sources or [_Layer(**_given(self, _Keys))]
        return _merge([flags.model_copy(update=changes), *weaker], self.profiles)

    def profile(self, name: str | None) -> "Config":
        """These settings under a `[profiles.NAME]` table, which only flags override."""
        if name is None or (name == DEFAULT_PROFILE and name not in self.profiles):
            return self
        if name not in self.profiles:
            known = ", ".join(self.profiles) or "none; add a [profiles.NAME] table to mpr.toml"
            raise InputError(f"There is no profile {one_line(name, 60)!r}. Profiles: {known}.")
        return _merge([*self.sources[:1], self.profiles[name], *self.sources[1:]], self.profiles)


def models_from(config: Config) -> dict[Role, ModelConfig | None]:
    return {role: config.role(role) for role in ROLES}


def cache_dir() -> Path:
    """The folder for what can be made again: translations, practice games, downloads, models."""
    named = os.environ.get("MPR_CACHE_DIR")
    return (Path(named).expanduser() if named else user_cache_path("mpr")).absolute()


def settings_file() -> Path | None:
    """The file that `MPR_CONFIG` names, else `./mpr.toml` if it exists."""
    if named := os.environ.get("MPR_CONFIG"):
        return Path(named).expanduser()
    return Path("mpr.toml") if Path("mpr.toml").exists() else None


def load_config(flags: Mapping[str, Any] = {}, path: Path | None = None) -> Config:
    """Read every source. A flag whose value is None was not given."""
    path = path or settings_file()
    table = tidy_keys(read_toml(path), str(path)) if path else {}
    named = table.pop("profiles", {})
    if not isinstance(named, dict) or not all(isinstance(each, dict) for each in named.values()):
        raise InputError(f"{path}: write each profile as a table, such as [profiles.fast].")
    profiles = {name: _source(each, f"{path}, profile {name}") for name, each in named.items()}
    file = _source(table, str(path))
    given = {
        key: str(value) if isinstance(value, Path) else value
        for key, value in flags.items()
        if value is not None
    }
    from_flags = _validate(_Layer, given, "--{}")
    return _merge([from_flags, _variables([file, *profiles.values()]), file], profiles)


def _merge(sources: Sequence[_Layer], profiles: dict[str, _Layer]) -> Config:
    values = {k: v for source in reversed(sources) for k, v in _given(source, _Keys).items()}
    for key in ("data", "reply_cache"):
        if values.get(key):
            values[key] = values[key].expanduser().absolute()
    return Config(**values, sources=tuple(sources), profiles=profiles)


def _given(values: BaseModel, kind: type[BaseModel]) -> dict[str, Any]:
    return {key: getattr(values, key) for key in values.model_fields_set & kind.model_fields.keys()}


def _resolve(sources: Sequence[_Layer], role: str) -> ModelConfig | None:
    """Lay the sources over each other, weakest first, dropping what was meant for another model."""
    model = _model(sources, role)
    if model is None:
        return None
    options: dict[str, Any] = {}
    for start in reversed(range(len(sources))):
        source, below = sources[start], sources[start:]
        if role != "embedder":
            options |= {"timeout": source.timeout} if source.timeout else {}
            if source.base_url and _shares_server(model, _served_by_base_url(below)):
                _move(options, source.base_url, model)
        table = _given(getattr(source, role), ModelOptions)
        meant_for = _model(below, role)
        if meant_for not in (None, model) or provider_of(model) in IN_PROCESS:
            table = _without(table, "input_price", "output_price")
        if meant_for not in (None, model):
            table = _without(table, "extra_body")
        if not _shares_server(model, meant_for):
            table = _without(table, "base_url", "api_key_env")
        if "base_url" in table:
            _move(options, table["base_url"], model)
        options |= table
    return ModelConfig(model=model, **options)


def _model(sources: Sequence[_Layer], role: str) -> str | None:
    for source in sources:
        names: list[str | None] = [
            source.actor_model if role == "actor" else None,
            getattr(source, role).model,
            source.model if role != "embedder" else None,
        ]
        if name := next(filter(None, names), None):
            return name
    return None


def _served_by_base_url(sources: Sequence[_Layer]) -> str | None:
    """The model that a top-level base URL is for: a bare name first, since that needs one."""
    named = [_model(sources, role) for role in reversed(ROLES)]
    remote = [name for name in named if name and provider_of(name) not in IN_PROCESS]
    return min(remote, key=lambda name: provider_of(name) != "", default=None)


def _shares_server(model: str, other: str | None) -> bool:
    provider = provider_of(model)
    if provider in IN_PROCESS:
        return False
    if other is None:
        return provider in ("", "openai")
    return provider == provider_of(other) or (provider, provider_of(other)) == ("", "openai")


def _move(options: dict[str, Any], base_url: str, model: str) -> None:
    """Point at a server. A key that was meant for another one stays behind."""
    before = options.get("base_url", provider_of(model) or base_url)
    if before != base_url:
        options.pop("api_key_env", None)
    options["base_url"] = base_url


def _without(table: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key not in keys}


def _variables(files: Sequence[_Layer]) -> _Layer:
    known = {f"MPR_{key.upper()}": key for key in _Keys.model_fields}
    keys = {getattr(file, table).api_key_env for file in files for table in TABLES}
    for name in os.environ:
        if name.startswith("MPR_") and name not in {*known, *NOT_SETTINGS, *keys}:
            hint = suggest(name, [*known, *NOT_SETTINGS])
            raise InputError(f"Unknown variable {one_line(name, 60)}. {hint}")
    values = {key: os.environ.get(name, "").strip() for name, key in known.items()}
    return _validate(_Layer, {key: value for key, value in values.items() if value}, "MPR_{}")


def read_toml(path: Path) -> dict[str, Any]:
    text = read_user_file(path, MAX_FILE_BYTES, "settings file")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a settings file.") from None
    except ValueError as error:
        found = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1 if found else -1]
        # The line itself is never shown, since someone may have pasted a key into it.
        raise InputError(f"{path} is not valid TOML: {error}. {_toml_fix(line)}") from None


def _toml_fix(line: str) -> str:
    if re.search("[\u2018\u2019\u201c-\u201e]", line):
        return 'The line has smart quotes: replace them with straight ones (").'
    if re.search("[\u00a0\u200b\u202f\ufeff]", line):
        return "The line has a non-breaking or invisible space: replace it with a plain one."
    if line.startswith("```"):
        return "Remove the Markdown fence (```) around the settings."
    if "\\" in line:
        return "Put a path with backslashes in single quotes."
    return 'Write each setting once, as key = "text" or key = 1.5.'


def tidy_keys(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Keys in any letter case, with dashes or underscores."""
    tidy: dict[str, Any] = {}
    for written, value in table.items():
        key = written.strip().lower().replace("-", "_")
        if key in tidy:
            raise InputError(f"{where}: {one_line(key, 60)} is set twice. Remove one.")
        tidy[key] = value
    return tidy


def _source(table: Mapping[str, Any], where: str) -> _Layer:
    values = tidy_keys(table, where)
    for name in [name for name in TABLES if name in values]:
        if not isinstance(values[name], dict):
            raise InputError(f'{where}: write a table, [{name}], with model = "..." below it.')
        place = f"{where}, [{name}]"
        values[name] = _validate(_RoleTable, tidy_keys(values[name], place), place + ": {}")
    return _validate(_Layer, values, where + ": {}")


def _validate(kind: type[M], values: Mapping[str, Any], label: str) -> M:
    """`label` shows how a key is spelled where it was written. Values are never echoed."""
    if switch := next((key for key, value in values.items() if isinstance(value, bool)), None):
        # Pydantic would read `true` as the number 1.
        place = label.removesuffix("{}") + one_line(switch, 60)
        raise InputError(f"{place}: no setting is true or false. Give a number or text.")
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    key = one_line(str(problem["loc"][0]), 60)
    spelled = {"--{}": key.replace("_", "-"), "MPR_{}": key.upper()}.get(label, key)
    place = label.removesuffix("{}") + spelled
    if problem["type"] != "extra_forbidden":
        raise InputError(f"{place}: {problem['msg'].removeprefix('Value error, ')}.")
    if key == "api_key":
        fix = 'Keep the key in a variable, and name that in a role\'s table: api_key_env = "NAME".'
    elif key in _RoleTable.model_fields:
        fix = "It belongs in a role's table, such as [actor]."
    elif key in _Keys.model_fields and key != "max_tokens":
        fix = "It belongs at the top, above the first table."
    else:
        fix = suggest(key, kind.model_fields)
    raise InputError(f"{place} is not a setting. {fix}")


def suggest(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    return f"Did you mean {close[0]}?" if close else f"Known: {', '.join(known)}."
