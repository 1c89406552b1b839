"""The local model: one llama.cpp server for each model, in a child process that dies with ours."""

import atexit
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path

import httpx

from mpr.errors import InputError, ModelError
from mpr.records import Json
from mpr.text import one_line

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_servers: dict[str, "Server"] = {}
_starting = threading.Lock()


class Server:
    """A child process, so that a crash or a long prompt inside llama.cpp cannot hold ours."""

    def __init__(self, weights: Path) -> None:
        for name in ("LLAMA_ARG_THREADS", "LLAMA_ARG_N_PARALLEL"):
            if not re.fullmatch("[1-9][0-9]?[0-9]?|", os.environ.get(name, "")):
                raise InputError(f"Set {name} to a whole number from 1 to 999, or unset it.")
        # Any web page can reach loopback, so the server demands a key.
        self.key = secrets.token_hex(16)
        with tempfile.TemporaryFile() as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("serve.py")), str(weights)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                # OpenMP threads that spin slow to a crawl beside any other busy process.
                env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "LLAMA_API_KEY": self.key},
                start_new_session=True,
            )
            atexit.register(self.stop)
            assert self.process.stdout is not None
            address = self.process.stdout.readline().decode().strip()
            if not address:
                self.stop()
                log.seek(0)
                said = one_line(log.read().decode(errors="replace"), 400)
                fix = "Check that it is a whole GGUF chat model that fits in memory."
                raise ModelError(f"llama.cpp could not load {weights}. {fix} ({said})", True)
        self.url = f"{address}/v1"
        headers = {"Authorization": f"Bearer {self.key}"}
        described = httpx.get(f"{address}/props", headers=headers, timeout=60, trust_env=False)
        template = described.json().get("chat_template", "")
        self.takes_tools = "tools" in template
        self.leaves_calls_as_text = "<tool_call>" in template and "tool_calls" not in template
        # SmolLM3, whose thinking would use up the reply limit.
        self.thinks = "/no_think" in template

    def stop(self) -> None:
        with self.process:
            self.process.kill()
        atexit.unregister(self.stop)


def source_of(model: str) -> str:
    """The hub repository, or the absolute path, that `local` or `local:...` names."""
    if not all(find_spec(name) for name in ("xllamacpp", "gguf")):
        raise InputError("The local model needs: pip install 'meta-policy-reflexion[local]'")
    source = model.partition(":")[2] or DEFAULT_MODEL
    path = Path(source).expanduser()
    if path.is_file():
        return str(path.resolve())
    is_path = source.startswith((".", "/", "~")) or path.is_dir()
    # One slash is owner/name, two is owner/name/file.gguf.
    if is_path or source.count("/") != (2 if source.lower().endswith(".gguf") else 1):
        raise InputError(
            f"There is no model file {one_line(source, 200)}. Write local:PATH.gguf, "
            "local:OWNER/REPOSITORY or local:OWNER/REPOSITORY/FILE.gguf."
        )
    return source


def fingerprint(source: str) -> str:
    """Changes when a model file is replaced."""
    if not Path(source).is_file():
        return source
    stat = Path(source).stat()
    return f"{source} {stat.st_size} {stat.st_mtime_ns}"


def server_for(source: str) -> Server:
    """The running server, started now if there is none or it has died."""
    with _starting:
        server = _servers.get(source)
        if server is not None and server.process.poll() is not None:
            _servers.pop(source).stop()
        if source not in _servers:
            from mpr.models.weights import fetch

            _servers[source] = Server(fetch(source))
        return _servers[source]


def schema_grammar(schema: Json) -> str:
    from xllamacpp import json_schema_to_grammar

    # Left open, an object lets a small model add keys until the reply limit cuts it off.
    def closed(part: Json) -> Json:
        return {"additionalProperties": False, **part} if part.get("type") == "object" else part

    strict = json.loads(json.dumps(schema), object_hook=closed)
    return str(json_schema_to_grammar(json.dumps(strict)))
