"""A scripted server on loopback that speaks each provider's protocol. No real model answers."""

import json
from http.server import BaseHTTPRequestHandler

from scripted import ScriptedServer

TEXT, ARGUMENTS = "It is done.", {"order": 7}


def openai(call=False, finish="stop"):
    function = {"name": "refund", "arguments": json.dumps(ARGUMENTS)}
    calls = {"tool_calls": [{"id": "c1", "type": "function", "function": function}]}
    message = {"role": "assistant", "content": None if call else TEXT} | (calls if call else {})
    return {
        "id": "r1",
        "object": "chat.completion",
        "created": 0,
        "model": "m",
        "system_fingerprint": "f",
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": 11, "completion_tokens": 3, "total_tokens": 14},
    }


def anthropic(call=False):
    use = {"type": "tool_use", "id": "c1", "name": "refund", "input": ARGUMENTS}
    return {
        "id": "r1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [use if call else {"type": "text", "text": TEXT}],
        "stop_reason": "tool_use" if call else "end_turn",
        "usage": {"input_tokens": 11, "output_tokens": 3},
    }


def gemini(call=False, finish="STOP"):
    part = {"functionCall": {"name": "refund", "args": ARGUMENTS}} if call else {"text": TEXT}
    return {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": finish}],
        "usageMetadata": {"promptTokenCount": 11, "candidatesTokenCount": 3, "totalTokenCount": 14},
    }


def ollama(call=False):
    calls = [{"function": {"name": "refund", "arguments": ARGUMENTS}}] if call else None
    message = {"role": "assistant", "content": "" if call else TEXT, "tool_calls": calls}
    counts = {"prompt_eval_count": 11, "eval_count": 3}
    return {"model": "m", "message": message, "done": True, "done_reason": "stop", **counts}


class ProviderServer(ScriptedServer):
    """`reply(body)` gives a status and a JSON body, or None to hang."""

    def __init__(self, reply):
        super().__init__(reply)
        self.RequestHandlerClass = _Handler
        self.root = self.url.removesuffix("/v1")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.headers.append(self.headers)
        reply = self.server.reply(body)
        if reply is None:
            self.server.closing.wait()
            return
        data = json.dumps(reply[1]).encode()
        self.send_response(reply[0])
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
