"""Setting up: `mpr doctor` says what is ready, and `mpr data` fetches ALFWorld's games.

The doctor calls no model, and contacts only servers that the user named.
"""

import os
import platform
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from typer import Exit, Option, Typer

from mpr.cli.output import err, print_json, print_table, say
from mpr.config import ROLES, Config, cache_dir, load_config, settings_file
from mpr.errors import InputError, MprError
from mpr.models.spec import ModelConfig, key_variable, provider_of, public_url
from mpr.text import one_line

if TYPE_CHECKING:
    import httpx


Status = Literal["ok", "note", "problem"]

WAIT_SECONDS = 5
EXTRAS = {
    "alfworld": ("alfworld", "textworld"),
    "local": ("xllamacpp", "gguf"),
    "studio": ("langgraph_api", "langgraph_cli"),
    "debug": ("textual",),
    "experiments": ("matplotlib", "scipy"),
    "postgres": ("psycopg",),
    "proxy": ("fastmcp",),
    "ray": ("ray",),
}


class CheckResult(NamedTuple):
    check: str
    status: Status
    """`note`: absent, but optional."""
    detail: str


def check_all(flags: Mapping[str, Any]) -> list[CheckResult]:
    findings = [CheckResult("python", "ok", platform.python_version()), *_extras()]
    findings.append(_attempt("cache", _folder, cache_dir()))
    try:
        config = load_config(flags)
    except InputError as error:
        return [*findings, CheckResult("settings", "problem", str(error))]
    findings.append(
        CheckResult("settings", "ok", str(settings_file() or "no mpr.toml; none needed"))
    )
    findings.append(_attempt("data", _data, config.data))
    findings += _models(config)
    if config.memory:
        findings.append(_attempt("memory", _memory, config.memory))
    if config.reply_cache:
        findings.append(_attempt("reply cache", _folder, config.reply_cache))
    return findings


def _attempt(name: str, check: Callable[[Any], tuple[Status, str]], subject: Any) -> CheckResult:
    try:
        return CheckResult(name, *check(subject))
    except (MprError, OSError) as error:
        return CheckResult(name, "problem", str(error))


def _extras() -> Iterator[CheckResult]:
    for extra, modules in EXTRAS.items():
        if all(find_spec(module) for module in modules):
            yield CheckResult(f"extra {extra}", "ok", "installed")
        else:
            fix = f"Optional: pip install 'meta-policy-reflexion[{extra}]'"
            yield CheckResult(f"extra {extra}", "note", fix)


def _data(named: Path | None) -> tuple[Status, str]:
    from mpr.environments.alfworld import find_data

    if folder := find_data(named):
        return "ok", str(folder)
    return "note", "No ALFWorld games. `mpr data download` fetches them; `mpr demo` needs none."


def _models(config: Config) -> Iterator[CheckResult]:
    for role in ROLES:
        model = config.role(role)
        if model is None:
            yield CheckResult(role, "note", "No model is named. Pass --model, such as local.")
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


def _get(url: str, key: str | None) -> "httpx.Response | None":
    import httpx

    headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
    try:
        return httpx.get(url, headers=headers, timeout=WAIT_SECONDS)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError):
        return None


def doctor(
    model: Annotated[str | None, Option(help="The model for every role.")] = None,
    actor_model: Annotated[str | None, Option(help="The actor's model.")] = None,
    base_url: Annotated[str | None, Option(help="An OpenAI-compatible server.")] = None,
    memory: Annotated[str | None, Option(help="A memory's folder or URL.")] = None,
    data: Annotated[Path | None, Option(help="The folder of ALFWorld games.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check the installation, settings, data, keys and servers. Spends nothing."""
    findings = check_all(
        {
            "model": model,
            "actor_model": actor_model,
            "base_url": base_url,
            "memory": memory,
            "data": data,
        }
    )
    if as_json:
        print_json([finding._asdict() for finding in findings])
    else:
        print_table("", ["check", "status", "detail"], findings)
    if any(finding.status == "problem" for finding in findings):
        raise Exit(1)


data_app = Typer(help="Fetch and check ALFWorld's games.", no_args_is_help=True)

Data = Annotated[
    Path | None,
    Option(help="The games' folder. Default: ALFWORLD_DATA, else the cache folder."),
]


@data_app.command()
def download(
    data: Data = None,
    url: Annotated[str | None, Option(help="A mirror of the official archive.")] = None,
    force: Annotated[bool, Option("--force", help="Replace games already there.")] = False,
) -> None:
    """Download the official text games. Run it again to resume."""
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    from mpr.environments.alfworld import download as fetching
    from mpr.environments.alfworld.games import splits_in

    root = fetching.destination(data)
    if not force and fetching.is_complete(root):
        say(f"{root} already holds {', '.join(splits_in(root))}. Use --force to download again.")
        return
    columns = "Downloading", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=err, transient=True) as progress:
        bar = progress.add_task("", total=None)
        count = fetching.download(
            root,
            url or fetching.GAMES_URL,
            lambda done, total: progress.update(bar, completed=done, total=total),
        )
    say(f"Saved {count:,} game files in {root}.")


@data_app.command()
def check(
    data: Data = None,
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Read every game file, and count the playable games of each split."""
    from mpr.environments.alfworld import games

    root, splits = games.root_and_splits(data)
    counts = {split: len(games.playable_tasks(root / split)) for split in splits}
    if json:
        print_json({"folder": str(root), "splits": counts})
    else:
        say(f"Games in {root}")
        print_table("", ["split", "playable games"], counts.items())
