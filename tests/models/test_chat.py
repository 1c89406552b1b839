"""The real ChatOpenAI against a scripted server."""

import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from typing import TypedDict

import pytest
from langchain_core.messages import AIMessage
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph
from scripted import OVERFLOW, Fault, ScriptedModel, ScriptedServer, in_turn

from mpr.errors import BudgetSpent, ContextOverflow, InputError, ModelError, StorageError
from mpr.models import chat as chat_module
from mpr.models.budget import Budget
from mpr.models.chat import open_chat
from mpr.models.spec import ModelConfig

HELLO = [{"role": "user", "content": "x" * 396}]  # 100 tokens on the scripted server
KEY = "hunter2-0123456789"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(chat_module, "FIRST_WAIT", 0.001)


def chat_for(server, budget=None, cache=None, model="qwen3:32b", **settings):
    config = ModelConfig(**{"model": model, "base_url": server.url, **settings})
    return open_chat(config, budget=budget, cache=cache)


def test_a_bare_name_needs_no_key_and_is_not_sent_openais(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ScriptedServer(in_turn("yes")) as server:
        chat = chat_for(server, extra_body={"top_k": 3}, input_price=2, output_price=10)
        reply = chat.ask(HELLO, choices=["yes", "no"], seed=7, max_tokens=9)
    assert reply.text == "yes"
    assert reply.usage == {"calls": 1, "input_tokens": 100, "output_tokens": 1, "cost": 0.00021}
    expected = {"model": "qwen3:32b", "temperature": 0, "seed": 7, "max_tokens": 9, "top_k": 3}
    assert expected.items() <= server.requests[0].items()
    assert server.requests[0]["structured_outputs"] == {"choice": ["yes", "no"]}
    assert KEY not in str(server.headers[0])


def test_a_model_of_the_responses_api_gets_a_request_that_its_sdk_takes(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ScriptedServer(in_turn(Fault(401, "Wrong key."))) as server:
        monkeypatch.setenv("OPENAI_API_BASE", server.url)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        with pytest.raises(ModelError):
            open_chat("openai:gpt-5-pro").ask(HELLO, seed=7, max_tokens=9)
    (request,) = server.requests
    assert request["max_output_tokens"] == 9 and "seed" not in request


def test_the_openai_prefix_sends_its_key_and_the_configured_limit(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    with ScriptedServer(in_turn("yes")) as server:
        chat_for(server, model="openai:big", max_reply_tokens=500).ask(HELLO, max_tokens=9)
    assert server.headers[0]["Authorization"] == f"Bearer {KEY}"
    assert server.requests[0]["max_completion_tokens"] == 500


@pytest.mark.parametrize(
    ("model", "fix"),
    [
        ("openai:gpt-4.1", "OPENAI_API_KEY"),
        ("qwen3:32b", "--base-url"),
        ("cohere:command", "langchain-cohere"),
        ("local:missing.gguf", "no model file"),
        ("", "Name a model"),
    ],
)
def test_a_model_that_cannot_work_is_refused_on_opening(model, fix):
    with pytest.raises(InputError, match=fix):
        open_chat(model)


@pytest.mark.parametrize(
    "fault",
    [Fault(429), Fault(500), Fault(text=" "), *(Fault(kind=k) for k in ("cut", "html"))],
    ids=["429", "500", "empty", "cut", "html"],
)
def test_a_passing_fault_is_retried_in_one_layer(fault):
    with ScriptedServer(in_turn(fault, "fine", fault)) as server:
        chat = chat_for(server, retries=2)
        assert chat.ask(HELLO).text == "fine"
        with pytest.raises(ModelError) as caught:
            chat.ask(HELLO)
    assert not caught.value.final
    assert len(server.requests) == 2 + 3


@pytest.mark.parametrize("kind", ["hang", "drip"])
def test_a_slow_answer_times_out(kind):
    with (
        ScriptedServer(in_turn(Fault(kind=kind))) as server,
        pytest.raises(ModelError, match=r"in time.*Attempts: 2"),
    ):
        chat_for(server, timeout=0.2, retries=1).ask(HELLO)


def test_retry_after_is_obeyed_as_seconds_or_a_date():
    past = formatdate(0, usegmt=True)
    faults = [Fault(429, retry_after=value) for value in ("0.3", past, "soon")]
    with ScriptedServer(in_turn(*faults, "fine")) as server:
        started = time.monotonic()
        assert chat_for(server).ask(HELLO).text == "fine"
        assert time.monotonic() - started >= 0.3


@pytest.mark.parametrize(
    ("fault", "fix"),
    [
        (Fault(401), "api_key_env"),
        (Fault(403), "api_key_env"),
        (Fault(404), "/v1"),
        (Fault(429, "insufficient_quota"), "out of credit"),
        (Fault(400, "no such option"), "no such option"),
    ],
)
def test_a_final_fault_is_not_retried(fault, fix):
    with ScriptedServer(in_turn(fault)) as server, pytest.raises(ModelError, match=fix) as caught:
        chat_for(server).ask(HELLO)
    assert caught.value.final
    assert len(server.requests) == 1


def test_a_server_that_has_gone_is_final():
    with ScriptedServer(in_turn("fine")) as server:
        chat = chat_for(server)
        chat.ask(HELLO)
    for each in (chat, chat_for(server)):
        with pytest.raises(ModelError, match="Cannot reach") as caught:
            each.ask(HELLO)
        assert caught.value.final


@pytest.mark.parametrize(
    "fault", [OVERFLOW, Fault(400, "request (9000 tokens) exceeds the available context size")]
)
def test_an_overflow_is_told_apart(fault):
    with ScriptedServer(in_turn(fault)) as server, pytest.raises(ContextOverflow):
        chat_for(server).ask(HELLO)
    assert len(server.requests) == 1


def test_reasoning_is_the_answer_only_when_it_is_whole_and_alone():
    replies = in_turn(
        Fault(reasoning="Action: wait"),
        Fault(text="half", reasoning="hmm", finish="length"),
        Fault(reasoning="Maybe Action: wait, or", finish="length"),
    )
    with ScriptedServer(replies) as server:
        chat = chat_for(server)
        assert chat.ask(HELLO).text == "Action: wait"
        reply = chat.ask(HELLO)
        assert (reply.text, reply.partial, reply.cut_off) == ("", "half", True)
        with pytest.raises(ModelError, match="max_reply_tokens"):
            chat.ask(HELLO)


def test_a_refused_parameter_is_left_out_from_then_on():
    def reply(body):
        refused = [name for name in ("temperature", "grammar") if name in body]
        return Fault(400, f"Unsupported parameter: '{refused[0]}'") if refused else "fine"

    with ScriptedServer(reply) as server:
        chat = chat_for(server, retries=0)
        assert [chat.ask(HELLO, choices=["fine"]).text for _ in range(2)] == ["fine", "fine"]
    assert len(server.requests) == 4


@pytest.mark.parametrize("fault", [Fault(kind="endless"), Fault(text="x" * 200_001)])
def test_an_oversized_reply_is_refused_at_once(fault):
    with ScriptedServer(in_turn(fault)) as server, pytest.raises(ModelError, match="limit"):
        chat_for(server).ask(HELLO)
    assert len(server.requests) == 1


@pytest.mark.parametrize("status", [400, 401, 500])
def test_no_secret_reaches_an_error_a_repr_or_the_cache(status, monkeypatch, tmp_path):
    monkeypatch.setenv("MINE", KEY)
    echo = f"bad {KEY} and p@ssword-in-the-url"
    with ScriptedServer(in_turn(echo, Fault(status, echo))) as server:
        url = server.url.replace("//", "//me:p%40ssword-in-the-url@")
        config = ModelConfig(model="m", base_url=url, api_key_env="MINE", retries=0)
        chat = open_chat(config, cache=tmp_path)
        shown = [repr(chat.ask(HELLO)), repr(chat), repr(config), config.model_dump_json()]
        with pytest.raises(ModelError) as caught:
            chat.ask(HELLO, seed=1)
    shown += traceback.format_exception(caught.value)
    shown += [file.read_text() for file in tmp_path.rglob("*.json")]
    assert server.headers[0]["Authorization"].startswith("Basic ")
    assert KEY not in str(shown)
    assert "ssword-in" not in str(shown)


def test_64_calls_are_in_flight_at_once_and_all_are_counted():
    together, budget = threading.Barrier(64, timeout=30), Budget()

    def reply(body):
        together.wait()
        return str(body["seed"])

    with ScriptedServer(reply) as server, ThreadPoolExecutor(64) as pool:
        chat = chat_for(server, budget)
        texts = list(pool.map(lambda seed: chat.ask(HELLO, seed=seed).text, range(64)))
    assert texts == [str(seed) for seed in range(64)]
    assert budget.tokens == 64 * 101


@pytest.mark.parametrize("usage", [True, False])
@pytest.mark.parametrize("cap", [{"max_tokens": 150}, {"max_cost": 0.00015}])
def test_a_cap_stops_calls_even_when_the_server_counts_nothing(cap, usage):
    with ScriptedServer(in_turn(Fault(text="ok", usage=usage))) as server:
        chat = chat_for(server, Budget(**cap), input_price=1, output_price=1)
        assert chat.ask(HELLO).usage["input_tokens"] == (100 if usage else None)
        chat.ask(HELLO)
        with pytest.raises(BudgetSpent, match="--max-"):
            chat.ask(HELLO)
    assert len(server.requests) == 2


def test_a_cost_cap_needs_a_price_unless_the_model_is_local():
    with ScriptedServer(in_turn("ok")) as server, pytest.raises(InputError, match="input_price"):
        chat_for(server, Budget(max_cost=1))
    free = Budget(max_cost=0)
    assert open_chat("local", budget=free).local
    free.check()


def test_resumed_usage_of_unknown_size_is_not_free():
    budget = Budget(max_cost=1)
    budget.spend({"calls": 1000, "input_tokens": None, "output_tokens": None, "cost": None})
    budget.admit("m", (1, 2))
    with pytest.raises(BudgetSpent):
        budget.check()


def test_a_cached_reply_is_free_and_damage_is_a_miss(tmp_path):
    with ScriptedServer(in_turn("first", "second")) as server:
        chat_for(server, cache=tmp_path).ask(HELLO)
        hit = chat_for(server, Budget(max_tokens=0), tmp_path).ask(HELLO)
        assert (hit.text, hit.cached, hit.usage["cost"]) == ("first", True, 0)
        [entry] = tmp_path.rglob("*.json")
        entry.write_text('{"text": "fir')
        assert chat_for(server, cache=tmp_path).ask(HELLO).text == "second"


def test_the_cache_tells_apart_everything_that_shapes_a_reply(tmp_path):
    calls = [{}, {"seed": 1}, {"seed": 1, "temperature": 1}, {"max_tokens": 5}, {"choices": ["a"]}]
    with ScriptedServer(in_turn("a")) as server:
        chat = chat_for(server, cache=tmp_path)
        assert not any(chat.ask(HELLO, **options).cached for options in calls)
        assert all(chat.ask(HELLO, **options).cached for options in calls)
        assert not any(chat.ask(HELLO, temperature=1).cached for _ in range(2))
        assert not chat.ask(HELLO * 2).cached
        for other in ({"model": "other"}, {"extra_body": {"top_k": 1}}):
            assert not chat_for(server, cache=tmp_path, **other).ask(HELLO).cached


def test_a_cache_that_cannot_be_written_names_the_fix(tmp_path):
    chat = open_chat(ScriptedModel(reply=in_turn("ok")), cache=tmp_path / "cache")
    (tmp_path / "cache").rmdir()
    (tmp_path / "cache").touch()
    with pytest.raises(StorageError, match="reply cache"):
        chat.ask(HELLO)


def test_any_langchain_model_works_and_keeps_its_own_settings(tmp_path):
    blocks = AIMessage([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "ok"}])
    reply = open_chat(ScriptedModel(reply=in_turn(blocks))).ask(HELLO, seed=1)
    assert (reply.text, reply.usage["input_tokens"]) == ("ok", None)
    with ScriptedServer(in_turn("ok")) as server:
        chat = open_chat(
            ChatOpenAI(model="m", base_url=server.url, api_key=KEY, temperature=0.3), cache=tmp_path
        )
        chat.ask(HELLO)
        chat.ask(HELLO, temperature=0.9, seed=4)
    assert [body["temperature"] for body in server.requests] == [0.3, 0.9]


def test_calls_stay_out_of_a_graphs_message_stream():
    class State(TypedDict):
        text: str

    with ScriptedServer(in_turn("private")) as server:
        chat = chat_for(server)
        graph = StateGraph(State).add_node("ask", lambda _: {"text": chat.ask(HELLO).text})
        graph = graph.add_edge(START, "ask").compile()
        events = list(graph.stream({"text": ""}, stream_mode=["messages", "updates"]))
    assert events == [("updates", {"ask": {"text": "private"}})]
