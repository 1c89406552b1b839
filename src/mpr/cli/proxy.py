"""`mpr proxy`."""

import shutil
from importlib.util import find_spec
from typing import Annotated

from typer import Argument, Option

from mpr.cli import options as o
from mpr.cli.output import note
from mpr.errors import InputError


def proxy(
    command: Annotated[
        list[str] | None, Argument(help="After `--`: the command that starts the server.")
    ] = None,
    memory: o.Memory = None,
    url: Annotated[str | None, Option(help="The server's URL, in place of a command.")] = None,
    header: Annotated[
        list[str] | None, Option(help="For --url, as in 'Authorization: Bearer KEY'.")
    ] = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="Serve HTTP here, and not stdio. 0 picks a port.")
    ] = None,
    host: Annotated[str | None, Option(help="Where --port listens. [default: 127.0.0.1]")] = None,
    namespace: o.Namespace = None,
    conversations: Annotated[
        str | None, Option(help="Where to record: a folder or a PostgreSQL URL.")
    ] = None,
) -> None:
    """Put the guard in front of an MCP server."""
    if bool(command) == bool(url):
        raise InputError("Name one server: `-- COMMAND...` or `--url URL`.")
    if command and not shutil.which(command[0]):
        raise InputError(f"There is no program {command[0]!r}. Put each word after `--` apart.")
    if url and not url.startswith(("http://", "https://")):
        raise InputError("--url begins with http:// or https://. A command goes after `--`.")
    if header and not (url and all(":" in each for each in header)):
        raise InputError("--header goes with --url, and is written as in 'Name: value'.")
    if host and port is None:
        raise InputError("--host goes with --port.")
    if find_spec("fastmcp") is None:
        raise InputError(
            "The proxy needs the `proxy` extra: pip install 'meta-policy-reflexion[proxy]'."
        )

    from mpr import proxy as mcp
    from mpr.config import load_config
    from mpr.guard.guard import Guard

    config = load_config({"memory": memory, "namespace": namespace, "conversations": conversations})
    if config.memory is None:
        raise InputError("Say where the rules are, with --memory.")
    guard = Guard(
        None, config.memory, namespace=config.namespace, conversations=config.conversations
    )
    rules = guard.memory()
    rules.require()
    for line in mcp.out_of_reach(rule for rule in rules.rules() if rule.active and rule.executable):
        note(line)
    pairs = (each.split(":", 1) for each in header or ())
    headers = {name.strip(): value.strip() for name, value in pairs}
    server = mcp.url_server(url, headers) if url else mcp.command_server(command or ())
    if port is None:
        mcp.serve_stdio(mcp.build_proxy(guard, server))
        return
    host = host or "127.0.0.1"
    listener = mcp.listen(host, port)
    address = f"[{host}]" if ":" in host else host
    note(f"Listening on http://{address}:{listener.getsockname()[1]}/mcp")
    mcp.serve_http(mcp.build_proxy(guard, server), listener)
