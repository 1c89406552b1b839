"""The local model: one llama.cpp server for each model, in a child process that dies with ours.

llama.cpp constrains and parses the tool calls of most models itself. SmolLM3's `<tool_call>`
blocks it leaves as text, so those are constrained, read and written back here.
"""

import atexit
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import httpx
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolCall,
    ToolMessage,
)
from langchain_core.messages.tool import tool_call, tool_call_chunk
from langchain_core.runnables import RunnableGenerator, RunnableLambda

from mpr.errors import InputError, ModelError
from mpr.models.providers import Endpoint, Request, choice_grammar, openai_client
from mpr.models.replies import incomplete
from mpr.models.spec import ModelConfig
from mpr.models.wrapped import ChatModel
from mpr.records import Json
from mpr.text import one_line

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TIMEOUT = 1800.0
REPLY_TOKENS = 512
MAX_CALLS = 6
"""In one reply. A small model can repeat a call until its reply limit."""
OPEN, CLOSE = "<tool_call>", "</tool_call>"

_TAG = re.compile(r"<(?=/?tool_(call|response)>|\|\w+\|>)")
# A call up to its arguments: in its tag, or bare at the start of a line, in either kind of quotes.
_CALL_START = re.compile(
    rf"""(?:(?P<tag>{OPEN})\s*|^(?:```\w*\s*)?)\{{\s*["']name["']: ?["'](?P<name>[^"'\s]+)["']"""
    r"""(?:,\s*"arguments":\s*|(?P<none>(?=\})))""",
    re.MULTILINE,
)
_CALL_END = re.compile(rf"\s*\}}\s*({CLOSE}|```|(?={OPEN})|\Z)")

_servers: dict[str, "LlamaServer"] = {}
_starting = threading.Lock()


class LocalEndpoint(Endpoint):
    local = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._source = source_of(config.model)
        self._server: LlamaServer | None = None

    def model(self) -> ChatModel:
        server = server_for(self._source)
        if server is not self._server:
            timeout = self.config.timeout or TIMEOUT
            self._model = openai_client("local", server.url, server.key, timeout, proxies=False)
            self._server = server
        return super().model()

    def calls_tools(self) -> bool:
        # Known without starting it, so that `local` with tools is refused before any download.
        if self._source == DEFAULT_MODEL:
            return False
        return server_for(self._source).takes_tools and super().calls_tools()

    def identity(self) -> Any:
        """It changes when a model file is replaced."""
        stat = Path(self._source).stat() if Path(self._source).is_file() else None
        return [self._source, stat and [stat.st_size, stat.st_mtime_ns], self.config.extra_body]

    def options(self, request: Request) -> Json:
        # A token is at least a byte, so a choice is never cut short.
        longest = max((len(choice.encode()) + 1 for choice in request.choices), default=0)
        limit = longest or request.max_tokens or REPLY_TOKENS
        options = super().options(replace(request, max_tokens=limit))
        if server_for(self._source).thinks:
            switches = options["extra_body"].get("chat_template_kwargs", {})
            options["extra_body"]["chat_template_kwargs"] = {"enable_thinking": False, **switches}
        return options

    def constraints(self, request: Request) -> Json:
        if self._tagged(request):
            # With any other tool_choice, llama.cpp refuses a grammar beside tools.
            choice = request.keywords.get("tool_choice")
            return {"grammar": call_grammar(request.tools, choice), "tool_choice": "none"}
        if request.choices:
            return {"grammar": choice_grammar(request.choices)}
        return {"grammar": schema_grammar(request.schema)} if request.schema else {}

    def runnable(self, request: Request, options: Json) -> ChatModel:
        model = super().runnable(request, options)
        return with_tagged_calls(model, request.tools) if self._tagged(request) else model

    def _tagged(self, request: Request) -> bool:
        return bool(request.tools) and server_for(self._source).leaves_calls_as_text


class LlamaServer:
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


def server_for(source: str) -> LlamaServer:
    """The running server, started now if there is none or it has died."""
    with _starting:
        server = _servers.get(source)
        if server is not None and server.process.poll() is not None:
            _servers.pop(source).stop()
        if source not in _servers:
            from mpr.models.weights import fetch

            _servers[source] = LlamaServer(fetch(source))
        return _servers[source]


def schema_grammar(schema: Json) -> str:
    from xllamacpp import json_schema_to_grammar

    return str(json_schema_to_grammar(json.dumps(_closed(schema))))


def call_grammar(tools: Sequence[Json], tool_choice: Any = None) -> str:
    """Any words, and then perhaps calls, each held to its tool's schema. It is in the Lark dialect
    of llguidance, llama.cpp's grammar engine. Only decoding sees it, and never the prompt.

    A small model often starts a call without its tag, or as a Python dict. Once it has named a
    tool in that way, the rest is held to the schema too.
    """
    functions = [tool["function"] for tool in tools]
    chosen = tool_choice["function"]["name"] if isinstance(tool_choice, dict) else tool_choice
    functions = [each for each in functions if each["name"] == chosen] or functions
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    rules, named, untagged = [], [], []
    for n, function in enumerate(functions):
        schema = _closed({"type": "object", "properties": {}} | (function.get("parameters") or {}))
        # `lenient` passes over the keywords that llguidance lacks, such as `uniqueItems`.
        schema["x-guidance"] = spacing | {"lenient": True, "coerce_one_of": True}
        name = json.dumps(function["name"])
        rules += [
            f'arguments{n}: ", \\"arguments\\": " schema{n} "}}"',
            f"schema{n}: %json {json.dumps(schema)}",
            f'bare{n}[lazy]: (WORDS "\\n")? /\\{{\\s*/ QUOTE "name" QUOTE ": " QUOTE {name} QUOTE',
        ]
        named.append(f"{json.dumps(name)} arguments{n}")
        untagged.append(f"bare{n} arguments{n} /\\n```/?")
    more = f'("\\n{OPEN}" call){{0,{MAX_CALLS - 1}}}'
    start = f"WORDS | tag call {more} | {' | '.join(untagged)}"
    if chosen == "none":
        start = "WORDS"
    elif chosen not in (None, False, "auto"):
        start = f'"\\n"? "{OPEN}" call {more}'
    return "\n".join(
        [
            "%llguidance {}",
            f"start: {start}",
            f'tag[lazy]: WORDS "{OPEN}"',
            f'call: "\\n{{\\"name\\": " ({" | ".join(named)}) "\\n{CLOSE}"',
            r"WORDS: /(.|\n)*/",
            "QUOTE: /[\"']/",
            *rules,
        ]
    )


def _closed(schema: Json) -> Json:
    """Left open, an object lets a small model add keys until the reply limit cuts it off."""

    def close(part: Json) -> Json:
        listed = part.get("type") == "object" and "properties" in part
        return {"additionalProperties": False, **part} if listed else part

    return dict(json.loads(json.dumps(schema), object_hook=close))


def with_tagged_calls(model: ChatModel, tools: Sequence[Json]) -> ChatModel:
    """The model, with earlier calls written out for it and its own calls read from its text."""
    names = [tool["function"]["name"] for tool in tools]

    def write(messages: Any) -> list[BaseMessage]:
        return [_written(message, first=index == 0) for index, message in enumerate(messages)]

    def read(parts: Iterator[AIMessage]) -> Iterator[AIMessage]:
        yield from read_tagged(parts, names)

    return cast(ChatModel, RunnableLambda(write) | model | RunnableGenerator(read))


def read_tagged(parts: Iterator[AIMessage], names: Sequence[str]) -> Iterator[AIMessage]:
    """A whole reply, or its chunks. Their text passes as it comes, but from the first character
    that may start a call it is held, and read when the reply ends."""
    held, passed, whole = "", "", True
    for part in parts:
        if not isinstance(part, AIMessageChunk):
            text, calls = (part.text, []) if incomplete(part) else read_calls(part.text, names)
            yield part.model_copy(update={"content": text, "tool_calls": calls})
            return
        whole = whole and not incomplete(part)
        held += part.text if held or passed else part.text.lstrip()
        # The line break before it is held too, to tell whether it starts a line.
        free = re.split(r"(?s).?[<{`]|\n\Z", held, maxsplit=1)[0]
        held, passed = held[len(free) :], passed + free
        yield part.model_copy(update={"content": free, "chunk_position": None})
    text, calls = read_calls(passed + held, names) if whole else (passed + held, [])
    made = [
        tool_call_chunk(name=call["name"], args=json.dumps(call["args"]), id=call["id"], index=n)
        for n, call in enumerate(calls)
    ]
    yield AIMessageChunk(content=text[len(passed) :], tool_call_chunks=made, chunk_position="last")


def read_calls(text: str, names: Sequence[str]) -> tuple[str, list[ToolCall]]:
    """The remaining text, and the calls. A block that is not one whole call stays text."""
    kept, calls, done = [], [], 0
    for start in _CALL_START.finditer(text):
        if start.start() < done or not (start["tag"] or start["name"] in names):
            continue
        args: Any = {}
        end = start.end()
        if start["none"] is None:
            try:
                # Not strict, since a model often leaves a real line break inside a string.
                args, end = json.JSONDecoder(strict=False).raw_decode(text, end)
            except (ValueError, RecursionError):
                continue
        if isinstance(args, dict) and (closed := _CALL_END.match(text, end)):
            kept.append(text[done : start.start()])
            calls.append(
                tool_call(name=start["name"], args=args, id=f"call_{uuid.uuid4().hex[:16]}")
            )
            done = closed.end()
    rest = "".join(kept) + text[done:]
    return rest.strip() if calls else rest, calls


def _written(message: BaseMessage, first: bool) -> BaseMessage:
    """A message as the model knows it from training. Its chat template would drop earlier calls,
    and any system message but the first."""
    if isinstance(message, ToolMessage):
        result = _TAG.sub("&lt;", message.text)  # A result must not pose as a turn or a call.
        content = f"<tool_response>\n{result}\n</tool_response>"
        return ToolMessage(content, tool_call_id=message.tool_call_id)
    if isinstance(message, AIMessage) and message.tool_calls:
        calls = ({"name": call["name"], "arguments": call["args"]} for call in message.tool_calls)
        blocks = (f"{OPEN}\n{json.dumps(call, ensure_ascii=False)}\n{CLOSE}" for call in calls)
        return AIMessage("\n".join([message.text, *blocks]).strip())
    if isinstance(message, SystemMessage):
        return SystemMessage(message.text) if first else HumanMessage(message.text)
    return message
