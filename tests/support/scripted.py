"""Scripted stand-ins for a language model, for tests and benchmarks. No real model answers here.

with ScriptedServer(lambda body: "Action: wait") as server:
    open_chat(ModelConfig(model="scripted", base_url=server.url))
"""

import contextlib
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult


@dataclass(frozen=True)
class Fault:
    """Anything but a plain reply: `Fault(429, retry_after="1")`, `Fault(kind="hang")`.

    Kinds: hang, cut (half a body), drip (a byte at a time), endless (a body without end), html.
    With status 200 and no kind, `text`, `reasoning`, `finish` and `usage` shape the reply.
    """

    status: int = 200
    text: str = ""
    kind: str = ""
    retry_after: str | None = None
    reasoning: str | None = None
    finish: str = "stop"
    usage: bool = True
    calls: tuple = ()
    """Tool calls, each a name and its arguments: a dict, or text that is sent as it is."""


OVERFLOW = Fault(400, "This model's maximum context length is 4096 tokens.")


def in_turn(*replies):
    """A reply function that gives these in order, and then repeats the last."""
    waiting = iter(replies)
    return lambda _: next(waiting, replies[-1])


class ScriptedServer(ThreadingHTTPServer):
    """An OpenAI-compatible server on loopback. `reply(body)` returns text or a `Fault`."""

    request_queue_size = 256

    def __init__(self, reply, delay=0.0, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.reply = reply
        self.delay = delay
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.headers = []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        if self.path == "/v1/models":
            self._send(Fault(), b'{"data": [{"id": "scripted"}]}')
        else:
            self._send(Fault(404), b"{}")

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if server.closing.is_set():
            self.close_connection = True
            return
        server.requests.append(body)
        server.headers.append(self.headers)
        reply = server.reply(body)
        reply = Fault(text=reply) if isinstance(reply, str) else reply
        server.closing.wait(server.delay)
        if reply.kind:
            self.close_connection = True
            self._misbehave(reply, json.dumps(_completion(body, reply)).encode())
        elif reply.status != 200:
            self._send(reply, json.dumps({"error": {"message": reply.text}}).encode())
        elif body.get("stream"):
            chunk = json.dumps(_completion(body, reply, "delta"))
            self._send(reply, f"data: {chunk}\n\ndata: [DONE]\n\n".encode(), "text/event-stream")
        else:
            self._send(reply, json.dumps(_completion(body, reply)).encode())

    def _misbehave(self, reply, data):
        closing = self.server.closing
        match reply.kind:
            case "hang":
                closing.wait()
            case "cut":
                self._send(reply, data[: len(data) // 2], length=len(data))
            case "html":
                self._send(reply, b"<html>Sign in</html>", "text/html")
            case "drip" | "endless":
                self._send(reply, b"", length=2**40)
                pause, size = (0.02, 1) if reply.kind == "drip" else (0, 65536)
                while not closing.wait(pause):
                    self.wfile.write(b" " * size)
            case _:
                raise ValueError(f"unknown kind of fault: {reply.kind}")

    def _send(self, reply, data, content_type="application/json", length=None):
        self.send_response(reply.status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(length or len(data)))
        if reply.retry_after is not None:
            self.send_header("Retry-After", reply.retry_after)
        self.end_headers()
        self.wfile.write(data)


def _completion(body, reply, field="message"):
    """Tokens are counted as four characters each."""
    read = sum(len(str(message.get("content"))) for message in body["messages"]) // 4 + 1
    written = len(reply.text) // 4 + 1
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    message = {"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning}
    if reply.calls:
        message["tool_calls"] = [
            {
                "index": index,
                "id": f"call_{len(body['messages'])}_{index}",
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": args if isinstance(args, str) else json.dumps(args),
                },
            }
            for index, (name, args) in enumerate(reply.calls)
        ]
    return {
        "id": "scripted",
        "object": "chat.completion",
        "created": 0,
        "model": body["model"],
        "choices": [{"index": 0, field: message, "finish_reason": reply.finish}],
        "usage": usage if reply.usage else None,
    }


class ScriptedModel(BaseChatModel):
    """A LangChain chat model whose `reply(messages)` returns text or an `AIMessage`."""

    reply: Callable[[Any], Any]
    model_name: str = "scripted"

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        answer = self.reply(messages)
        message = AIMessage(answer) if isinstance(answer, str) else answer
        return ChatResult(generations=[ChatGeneration(message=message)])
