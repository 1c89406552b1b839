"""Each provider's real LangChain package, against a scripted server on loopback."""

import json
from typing import Any, NamedTuple

import provider_server as wire
import pytest
from langchain_openai import ChatOpenAI
from provider_server import ProviderServer
from scripted import Fault, ScriptedServer, in_turn

from mpr.errors import ContextOverflow, InputError, ModelError
from mpr.models import chat as chat_module
from mpr.models.chat import REMOTE_REPLY_TOKENS, bind_model, open_chat
from mpr.models.spec import ModelConfig
from tests.models.test_wrapped import HELLO, TOOLS, refund

pytestmark = pytest.mark.filterwarnings("ignore:.*uses fixed sampling defaults")

KEY = "hunter2-0123456789"


def error(status, message, /, **more):
    return status, {"error": {"code": status, "message": message, **more}}


class Provider(NamedTuple):
    model: str
    reply: Any
    extra_body: dict
    bad_key: tuple
    no_credit: tuple
    overflow: tuple
    fail: Any = error


def ollama_error(status, message):
    return status, {"error": message}


PROVIDERS = [
    Provider(
        "openai:gpt-4.1",
        wire.openai,
        {"top_k": 37},
        error(401, f"Incorrect API key provided: {KEY}"),
        error(429, "You exceeded your current quota.", type="insufficient_quota"),
        error(400, "This model's maximum context length is 8192 tokens."),
    ),
    Provider(
        "anthropic:claude-opus-5-5",
        wire.anthropic,
        {"metadata": {"user_id": "37"}},
        error(401, "invalid x-api-key"),
        error(400, "Your credit balance is too low to access the Anthropic API."),
        error(400, "input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000"),
    ),
    Provider(
        "google_genai:gemini-2.5-flash",
        wire.gemini,
        {"generationConfig": {"topK": 37}},
        error(400, "API key not valid. Please pass a valid API key.", status="INVALID_ARGUMENT"),
        error(429, "Your prepayment credits are depleted.", status="RESOURCE_EXHAUSTED"),
        error(400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
    ),
    Provider(
        "openrouter:qwen/qwen3-32b",
        wire.openai,
        {"provider": {"only": ["37"]}, "reasoning": {"effort": "low"}},
        error(401, "No auth credentials found"),
        error(402, "Insufficient credits."),
        error(400, "This endpoint's maximum context length is 8192 tokens."),
    ),
    Provider(
        "ollama:qwen3:32b",
        wire.ollama,
        {"think": False, "options": {"top_k": 37}},
        ollama_error(401, "unauthorized"),
        ollama_error(402, "payment required"),
        ollama_error(400, "the input length exceeds the context length"),
        ollama_error,
    ),
]


@pytest.fixture(autouse=True)
def surroundings(monkeypatch):
    monkeypatch.setattr(chat_module, "FIRST_WAIT", 0.001)
    monkeypatch.setenv("MINE", KEY)


@pytest.fixture(params=PROVIDERS, ids=lambda each: each.model.partition(":")[0])
def provider(request):
    return request.param


def config_for(server, model, **settings):
    return ModelConfig(model=model, base_url=server.root, api_key_env="MINE", **settings)


def test_a_reply_comes_with_its_counts_and_every_setting_is_sent(provider):
    with ProviderServer(in_turn((200, provider.reply()))) as server:
        chat = open_chat(config_for(server, provider.model, extra_body=provider.extra_body))
        reply = chat.ask(HELLO, seed=2**40 + 5)
    assert reply.text == wire.TEXT
    assert (reply.usage["input_tokens"], reply.usage["output_tokens"]) == (11, 3)
    (sent,) = map(json.dumps, server.requests)
    assert str(REMOTE_REPLY_TOKENS) in sent and "37" in sent and str(2**40 + 5) not in sent
    assert KEY in str(server.headers[0])


def test_a_tool_is_called_and_its_result_goes_back(provider):
    with ProviderServer(in_turn((200, provider.reply(call=True)))) as server:
        config = config_for(server, provider.model)
        chat = open_chat(config)
        (call,) = chat.ask(HELLO, tools=TOOLS).tool_calls
        asked = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "Paid back.", "tool_call_id": call["id"]}
        chat.ask([*HELLO, asked, result], tools=TOOLS)
        (again,) = bind_model(config, [refund]).invoke(HELLO).tool_calls
    assert (call["name"], call["args"], again["args"]) == ("refund", *[wire.ARGUMENTS] * 2)
    assert all("Refund an order." in json.dumps(body["tools"]) for body in server.requests)
    assert "Paid back." in json.dumps(server.requests[1])


def test_a_fault_that_will_not_pass_is_named_and_not_retried(provider):
    cases = {
        "refused the key": provider.bad_key,
        "out of credit": provider.no_credit,
        "not found": provider.fail(404, "No such model."),
        "refused the request": provider.fail(400, "No such option."),
    }
    with ProviderServer(in_turn(*cases.values(), provider.overflow)) as server:
        chat = open_chat(config_for(server, provider.model))
        for message in cases:
            with pytest.raises(ModelError, match=message) as caught:
                chat.ask(HELLO)
            assert caught.value.final and KEY not in str(caught.value)
        with pytest.raises(ContextOverflow):
            chat.ask(HELLO, max_tokens=100)
    assert len(server.requests) == len(cases) + 1


def test_a_passing_fault_is_retried_in_one_layer(provider):
    busy, down = provider.fail(429, "Slow down."), provider.fail(503, "Later.")
    with ProviderServer(in_turn(busy, (200, provider.reply()), down)) as server:
        chat = open_chat(config_for(server, provider.model, retries=1))
        assert chat.ask(HELLO).text == wire.TEXT
        with pytest.raises(ModelError, match=r"answered 503.*Attempts: 2") as caught:
            chat.ask(HELLO)
    assert len(server.requests) == 4 and not caught.value.final


def test_a_silent_server_times_out(provider):
    with ProviderServer(in_turn(None)) as server, pytest.raises(ModelError, match="in time"):
        open_chat(config_for(server, provider.model, timeout=0.15, retries=0)).ask(HELLO)


@pytest.mark.parametrize(
    ("model", "failed", "good"),
    [
        ("openrouter:a/b", wire.openai(finish="error"), wire.openai()),
        ("openrouter:a/b", error(502, "The provider is down.")[1], wire.openai()),
        ("bare", wire.openai(finish="error"), wire.openai()),
        ("google_genai:gemini-2.5-flash", wire.gemini(finish="OTHER"), wire.gemini()),
    ],
    ids=["openrouter", "openrouter-body", "compatible", "gemini"],
)
def test_a_failed_generation_inside_a_200_is_no_answer(model, failed, good):
    with ProviderServer(in_turn((200, failed), (200, good), (200, failed))) as server:
        config = config_for(server, model, retries=1)
        assert open_chat(config).ask(HELLO).text == wire.TEXT
        with pytest.raises(ModelError, match="Attempts: 2"):
            bind_model(config).invoke(HELLO)
    assert len(server.requests) == 4


@pytest.mark.parametrize("model", ["openrouter:a/b", "bare"])
def test_a_final_fault_inside_a_200_is_final(model):
    with (
        ProviderServer(in_turn((200, error(402, "Pay.")[1]))) as server,
        pytest.raises(ModelError, match="out of credit"),
    ):
        open_chat(config_for(server, model)).ask(HELLO)


def test_the_default_limit_gives_way_to_a_lower_one_of_the_server():
    def reply(body):
        return Fault(400, "'max_tokens' is too large.") if "max_tokens" in body else "fine"

    with ScriptedServer(reply) as server:
        assert open_chat(ModelConfig(model="m", base_url=server.url)).ask(HELLO).text == "fine"
        with pytest.raises(ModelError, match="too large"):
            open_chat(ModelConfig(model="m", base_url=server.url, max_reply_tokens=9)).ask(HELLO)


def test_a_setting_that_ollamas_package_would_drop_is_refused():
    with pytest.raises(InputError, match="cannot send min_q"):
        open_chat(ModelConfig(model="ollama:m", extra_body={"options": {"min_q": 1}}))


@pytest.mark.parametrize("streaming", [False, True])
def test_a_users_chatopenai_is_read_when_it_answers_in_its_reasoning(streaming):
    with ScriptedServer(in_turn(Fault(reasoning="Action: 4"))) as server:
        model = ChatOpenAI(model="m", base_url=server.url, api_key=KEY, streaming=streaming)
        assert open_chat(model.with_retry()).ask(HELLO).text == "Action: 4"
    assert type(model) is ChatOpenAI


def test_a_call_that_was_cut_short_is_never_made():
    half = Fault(calls=(("refund", '{"order": 7'),), finish="length")
    with ScriptedServer(in_turn(half)) as server, pytest.raises(ModelError, match="cut a tool"):
        list(bind_model(ModelConfig(model="m", base_url=server.url), [refund]).stream(HELLO))


def test_a_stream_that_never_ends_times_out():
    with ScriptedServer(in_turn(Fault(kind="drip"))) as server:
        model = bind_model(ModelConfig(model="m", base_url=server.url, timeout=0.15, retries=0))
        with pytest.raises(ModelError, match="in time"):
            list(model.stream(HELLO))
