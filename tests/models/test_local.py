"""A real model, SmolLM2-135M-Instruct, on the real llama.cpp server."""

import json
import subprocess
import sys

import httpx
import psutil
import pytest

from mpr.errors import ContextOverflow, InputError, ModelError
from mpr.models import local
from mpr.models.chat import open_chat
from mpr.models.local import call_grammar, read_calls, schema_grammar
from mpr.models.weights import check_convertible

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def chat():
    yield open_chat(f"local:{SMALL}")
    local.server_for(SMALL).stop()


def test_the_converted_model_answers_freely_or_by_grammar(chat):
    reply = chat.ask(QUESTION, max_tokens=10)
    assert "Paris" in reply.text + reply.partial
    assert reply.usage["cost"] == 0
    for choices in (['say "né" \\ 1', "a\tb"], ["x", "x y"]):
        assert chat.ask(QUESTION, choices=choices, max_tokens=1).text in choices
    schema = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"]}
    reply = chat.ask(QUESTION, schema=schema | {"additionalProperties": False})
    assert json.loads(reply.text) == {"n": 7}
    with pytest.raises(ContextOverflow):
        chat.ask([{"role": "user", "content": "1" * 9000}])


def test_a_prompt_is_read_once_even_if_another_role_speaks_between(chat):
    server = local.server_for(SMALL)

    def post(text, key=server.key):
        body = {"messages": [{"role": "system", "content": text}, *QUESTION], "max_tokens": 1}
        headers = {"Authorization": f"Bearer {key}"}
        url = f"{server.url}/chat/completions"
        return httpx.post(url, json=body, headers=headers, timeout=60, trust_env=False)

    post("one two " * 40)
    post("three four " * 20)
    assert post("one two " * 40 + "five").json()["timings"]["cache_n"] >= 80
    assert post("hello", key="wrong").status_code == 401


def test_a_dead_server_is_started_again(chat):
    process = local.server_for(SMALL).process
    process.kill()
    process.wait()
    assert chat.ask(QUESTION, choices=["Paris"]).text == "Paris"


def test_the_server_ends_when_its_parent_is_killed(chat):
    code = (
        "from mpr.models.local import server_for;"
        f"print(server_for({SMALL!r}).process.pid, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as parent:
        server = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    _, alive = psutil.wait_procs([server], timeout=3)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_a_file_that_is_no_model_names_the_fix(tmp_path):
    file = tmp_path / "model.gguf"
    file.write_text("<html>")
    with pytest.raises(InputError, match="not a GGUF file"):
        open_chat(f"local:{file}").warm()
    file.write_text("GGUF, cut short")
    with pytest.raises(ModelError, match="could not load") as caught:
        open_chat(f"local:{file}").warm()
    assert caught.value.final


def test_another_architecture_is_not_converted(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    with pytest.raises(InputError, match="GGUF build"):
        check_convertible(tmp_path, "someone/model")


def test_a_schemas_grammar_admits_no_other_keys():
    inner = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    outer = {"type": "object", "properties": {"b": inner}, "required": ["b"]}
    assert schema_grammar(outer).replace(" ", "").count('"additionalProperties":false') == 2


def test_a_model_that_never_learned_tools_is_held_to_a_tools_schema(chat):
    ids = {"type": "array", "items": {"$ref": "#/$defs/id"}, "maxItems": 1, "uniqueItems": True}
    schema = {"properties": {"ids": ids}, "required": ["ids"], "$defs": {"id": {"enum": [7]}}}
    tools = [{"type": "function", "function": {"name": "refund", "parameters": schema}}]
    model = chat.endpoint.model()

    def reply(choice, limit):
        body = {"grammar": call_grammar(tools, choice), "max_tokens": limit, "temperature": 0}
        return model.invoke(QUESTION, extra_body=body).text

    assert "Paris" in reply(None, 10)
    _, (call, *_) = read_calls(reply("any", 60), ["refund"])
    assert call["name"] == "refund" and call["args"] in ({"ids": [7]}, {"ids": []})
