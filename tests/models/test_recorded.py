"""The settings that a run records of its models. The model is scripted."""

import json

import pytest
from langchain_openai import ChatOpenAI
from scripted import ScriptedServer, in_turn
from vault import Vault

from mpr import evaluate
from mpr.errors import InputError
from mpr.models.spec import ModelConfig
from mpr.models.wrapped import reply_settings

THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def play(out, model):
    return evaluate(Vault(), model, None, tasks=1, max_steps=1, out=out)


def test_settings_are_readable_and_secrets_are_not(monkeypatch):
    monkeypatch.setenv("MY_KEY", "from-the-environment")
    secrets = {
        "api_key": "hunter2",
        "routes": [{"Authorization": "hunter2", "url": "https://me:hunter2@host/?sig=hunter2"}],
        "user": "from-the-environment",
        "session": "hunter2hunter2hunter2",
    }
    body = THINKING | secrets | {"max_thinking_tokens": 5}
    lines = reply_settings(ModelConfig(model="m", extra_body=body))
    assert "extra_body.chat_template_kwargs.enable_thinking = false" in lines
    assert "extra_body.max_thinking_tokens = 5" in lines
    assert "hunter2" not in str(lines) and "environment" not in str(lines)


@pytest.mark.parametrize("kind", ["name", "object", "bound"])
def test_a_run_resumes_only_with_the_same_settings(kind, tmp_path):
    def model(body):
        if kind == "name":
            return ModelConfig(model="m", base_url=server.url, extra_body=body)
        own = ChatOpenAI(model="m", base_url=server.url, api_key="hunter2")
        if kind == "bound":
            return own.bind(extra_body=body).with_retry()
        return own.model_copy(update={"extra_body": body})

    with ScriptedServer(in_turn("Action: look")) as server:
        first = play(tmp_path, model(THINKING | {"api_key": "hunter2"}))
        assert play(tmp_path, model({"api_key": "replaced"} | THINKING)) == first
        for other in ({}, THINKING | {"api_key": "hunter2", "top_k": 1}):
            with pytest.raises(InputError, match=r"replies\.actor was .*enable_thinking = false"):
                play(tmp_path, model(other))
    assert "hunter2" not in (tmp_path / "run.json").read_text()


def test_a_folder_without_the_record_resumes_and_a_lexical_run_has_none(tmp_path):
    with ScriptedServer(in_turn("Action: look")) as server:
        model = ModelConfig(model="m", base_url=server.url, extra_body=THINKING)
        first = play(tmp_path / "old", model)
        header = json.loads((tmp_path / "old/run.json").read_text())
        del header["identity"]["replies"], header["source"]["replies"]
        (tmp_path / "old/run.json").write_text(json.dumps(header))
        assert play(tmp_path / "old", model) == first
    play(tmp_path / "lexical", "lexical")
    assert "replies" not in json.loads((tmp_path / "lexical/run.json").read_text())["identity"]
