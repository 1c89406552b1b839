"""The checks behind `mpr doctor`. Only servers that the user named are contacted."""

import os
import platform
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import httpx

from mpr.cache import cache_dir
from mpr.config import Config, ModelConfig, load_config, settings_file
from mpr.errors import InputError, MprError
from mpr.models.spec import key_variable, provider_of, public_url
from mpr.records import Role
from mpr.text import one_line

Status = Literal["ok", "note", "problem"]

WAIT_SECONDS = 5
EXTRAS = {
    "alfworld": ("alfworld", "textworld"),
    "local": ("xllamacpp", "gguf"),
    "studio": ("langgraph_api", "langgraph_cli"),
    "debug": ("textual",),
    "experiments": ("matplotlib", "scipy"),
    "ray": ("ray",),
}


class Finding(NamedTuple):
    check: str
    status: Status
    """`note`: absent, but optional."""
    detail: str


def check_all(flags: Mapping[str, Any]) -> list[Finding]:
    findings = [Finding("python", "ok", platform.python_version()), *_extras()]
    findings.append(_attempt("cache", _folder, cache_dir()))
    try:
        config = load_config(flags)
    except InputError as error:
        return [*findings, Finding("settings", "problem", str(error))]
    findings.append(Finding("settings", "ok", str(settings_file() or "no mpr.toml; none needed")))
    findings.append(_attempt("data", _data, config.data))
    findings += _models(config)
    if config.memory:
        findings.append(_attempt("memory", _memory, config.memory))
    if config.reply_cache:
        findings.append(_attempt("reply cache", _folder, config.reply_cache))
    return findings


def _attempt(name: str, check: Callable[[Any], tuple[Status, str]], subject: Any) -> Finding:
    try:
        return Finding(name, *check(subject))
    except (MprError, OSError) as error:
        return Finding(name, "problem", str(error))


def _extras() -> Iterator[Finding]:
    for extra, modules in EXTRAS.items():
        if all(find_spec(module) for module in modules):
            yield Finding(f"extra {extra}", "ok", "installed")
        else:
            fix = f"Optional: pip install 'meta-policy-reflexion[{extra}]'"
            yield Finding(f"extra {extra}", "note", fix)


def _data(named: Path | None) -> tuple[Status, str]:
    from mpr.environments.alfworld import find_data

    if folder := find_data(named):
        return "ok", str(folder)
    return "note", "No ALFWorld games. `mpr data download` fetches them; `mpr demo` needs none."


def _models(config: Config) -> Iterator[Finding]:
    for role in get_args(Role):
        model = config.role(role)
        if model is None:
            yield Finding(role, "note", "No model is named. Pass --model, such as local.")
        else:
            yield _attempt(role, _model, model)
    if config.embedder:
        yield _attempt("embedder", _server, config.embedder)


def _model(model: ModelConfig) -> tuple[Status, str]:
    from mpr.models.chat import open_chat

    if provider_of(model.model) != "lexical":
        open_chat(model)
    return _server(model)


def _server(model: ModelConfig) -> tuple[Status, str]:
    """Asks for the list of models, which is free."""
    from mpr.models.providers import read_key

    key = read_key(model)
    about = model.model + (f"; {key_variable(model)} is set" if key else "")
    if model.base_url is None or provider_of(model.model) not in ("", "openai"):
        return "ok", about
    url = public_url(model.base_url)
    answer = _get(f"{model.base_url}/models", key)
    if answer is None:
        return "problem", f"Cannot reach {url}. Start the server, or correct --base-url."
    if answer.status_code in (401, 403):
        return "problem", f"{url} refused the key. Name its variable with api_key_env in mpr.toml."
    try:
        served = [str(each["id"]) for each in answer.json()["data"]]
    except (ValueError, LookupError, TypeError):
        return "note", f"{url} answers but lists no models. A base URL usually ends in /v1."
    name = model.model.removeprefix("openai:")
    if name not in served and f"{name}:latest" not in served:
        return "note", f"{url} does not list {name}. Try: {one_line(', '.join(served), 200)}"
    return "ok", f"{about}; served at {url}"


def _memory(place: str) -> tuple[Status, str]:
    if "://" not in place:
        return _folder(Path(place).expanduser())
    url = public_url(place).partition("?")[0]
    if url != place:
        return "problem", "Take the password or query out of the URL, and set MPR_CHROMA_TOKEN."
    answer = _get(f"{url.rstrip('/')}/api/v2/auth/identity", os.environ.get("MPR_CHROMA_TOKEN"))
    if answer is not None and answer.status_code in (401, 403):
        return "problem", f"{url} refused the token. Set MPR_CHROMA_TOKEN."
    if answer is None or not answer.is_success:
        return "problem", f"No Chroma server answers at {url}. Start one with `chroma run`."
    return "ok", url


def _folder(path: Path) -> tuple[Status, str]:
    nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
    if not nearest.is_dir():
        return "problem", f"{nearest} is a file. Name a folder."
    if not os.access(nearest, os.W_OK):
        return "problem", f"{nearest} is read-only. Change that, or name another folder."
    if nearest != path:
        return "note", f"{path} does not exist yet. It is made when first written to."
    return "ok", str(path)


def _get(url: str, key: str | None) -> httpx.Response | None:
    headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
    try:
        return httpx.get(url, headers=headers, timeout=WAIT_SECONDS)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError):
        return None
