"""Wrapped models, names as Runnables and native tool calls, against a scripted server."""

import asyncio

import pytest
from langchain_core.callbacks import get_usage_metadata_callback
from langchain_core.language_models import FakeListChatModel
from langchain_core.output_parsers import StrOutputParser
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_openai import ChatOpenAI
from scripted import Fault, ScriptedServer, in_turn

from mpr.errors import BudgetSpent, InputError, ModelError
from mpr.models.budget import Budget
from mpr.models.chat import ask, bind_model, open_chat
from mpr.models.faults import NoToolCalling
from mpr.models.spec import ModelConfig
from mpr.models.wrapped import model_name

HELLO = [{"role": "user", "content": "Refund order 7."}]
CALL = Fault(calls=(("refund", {"order": 7}),))


def refund(order: int) -> str:
    """Refund an order."""
    return "done"


TOOLS = [convert_to_openai_tool(refund)]


def nested(server):
    first, second = (
        ChatOpenAI(model=name, base_url=server.url, api_key="unused", max_retries=0)
        for name in ("first", "second")
    )
    retrying = first.bind(top_p=0.9).with_retry(stop_after_attempt=2, wait_exponential_jitter=False)
    return retrying.with_fallbacks([second]).bind(temperature=0.2)


@pytest.mark.parametrize("through", ["chat", "runnable"])
def test_every_wrapper_still_works_once_tools_are_bound(through):
    with ScriptedServer(lambda body: Fault(500) if body["model"] == "first" else CALL) as server:
        model = nested(server)
        if through == "chat":
            reply = open_chat(model).ask(HELLO, tools=TOOLS)
        else:
            reply = bind_model(model, [refund]).invoke(HELLO)
    assert model_name(model) == "first"
    assert [call["args"] for call in reply.tool_calls] == [{"order": 7}]
    sent = [(body["model"], body.get("top_p"), body["temperature"]) for body in server.requests]
    assert sent == [("first", 0.9, 0.2), ("first", 0.9, 0.2), ("second", None, 0.2)]
    assert all(body["tools"] == TOOLS for body in server.requests)


def test_sampling_beats_a_bound_temperature_and_bound_settings_key_the_cache(tmp_path):
    with ScriptedServer(in_turn("ok")) as server:
        model = nested(server)
        open_chat(model, cache=tmp_path).ask(HELLO, temperature=0.8, seed=1)
        for other, cached in ((model, True), (model.bind(top_p=0.1), False)):
            reply = open_chat(other, cache=tmp_path).ask(HELLO, temperature=0.8, seed=1)
            assert reply.cached == cached
    assert server.requests[0]["temperature"] == 0.8


@pytest.mark.parametrize("model", [7, None, FakeListChatModel(responses=["a"]) | StrOutputParser()])
def test_what_is_no_chat_model_is_refused(model):
    for use in (open_chat, bind_model):
        with pytest.raises(InputError, match="not a chat model"):
            use(model)


def test_a_named_model_retries_and_streams_sync_and_async():
    async def both(model):
        return [await model.ainvoke(HELLO), *[chunk async for chunk in model.astream(HELLO)][:1]]

    with ScriptedServer(in_turn(Fault(429, retry_after="0"), CALL)) as server:
        config = ModelConfig(model="m", base_url=server.url, extra_body={"top_k": 3})
        model = bind_model(config, [refund], tool_choice="any")
        replies = [next(model.stream(HELLO)), model.invoke(HELLO)]
        replies += asyncio.run(both(model)) + asyncio.run(both(model))
    assert [reply.tool_calls[0]["args"] for reply in replies] == [{"order": 7}] * 6
    assert [body["stream"] for body in server.requests] == [
        True,
        *[True, False],
        *[False, True] * 2,
    ]
    assert {body["tool_choice"] for body in server.requests} == {"required"}
    assert all(body["top_k"] == 3 and body["tools"] == TOOLS for body in server.requests)


def test_a_named_model_explains_its_faults():
    with ScriptedServer(in_turn(Fault(401))) as server, pytest.raises(ModelError, match="the key"):
        list(bind_model(ModelConfig(model="m", base_url=server.url)).stream(HELLO))


def test_calls_and_results_go_back_in_the_prompt_and_into_the_cache(tmp_path):
    with ScriptedServer(in_turn(CALL, Fault(calls=(("refund", "{order"),)))) as server:
        chat = open_chat(ModelConfig(model="m", base_url=server.url), cache=tmp_path)
        (call,) = chat.ask(HELLO, tools=TOOLS).tool_calls
        assert chat.ask(HELLO, tools=TOOLS).tool_calls == (call,)
        asked = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "done", "tool_call_id": call["id"]}
        broken = chat.ask([*HELLO, asked, result], tools=TOOLS)
    _, asked, result = server.requests[1]["messages"]
    assert asked["tool_calls"][0]["id"] == result["tool_call_id"] == call["id"]
    assert (broken.text.strip(), broken.tool_calls) == ("refund {order", ())


def test_a_model_or_server_without_tool_calling_says_so():
    plain = FakeListChatModel(responses=["a"])
    assert not open_chat(plain.with_retry()).calls_tools
    assert not open_chat("local").calls_tools
    with pytest.raises(NoToolCalling):
        bind_model(plain, [refund])
    with ScriptedServer(in_turn(Fault(400, "m does not support tools"), "ok")) as server:
        chat = open_chat(ModelConfig(model="m", base_url=server.url))
        assert chat.calls_tools
        with pytest.raises(NoToolCalling):
            chat.ask(HELLO, tools=TOOLS)
        assert not chat.calls_tools
        assert chat.ask(HELLO).text == "ok"


@pytest.mark.parametrize("way", ["invoke", "stream"])
def test_a_budget_covers_an_agents_calls_and_callbacks_see_each_once(way):
    budget = Budget(max_tokens=5)
    with ScriptedServer(in_turn("Done.")) as server:
        chat = open_chat(ModelConfig(model="m", base_url=server.url), budget=budget)
        call = getattr(bind_model(chat, [refund]), way)
        with get_usage_metadata_callback() as counted:
            list(call(HELLO))
        with pytest.raises(BudgetSpent):
            list(call(HELLO))
    assert len(server.requests) == 1
    assert budget.tokens == counted.usage_metadata["m"]["total_tokens"] == 6


@pytest.mark.parametrize("way", ["invoke", "stream"])
def test_an_agent_gets_no_filtered_reply(way):
    with ScriptedServer(in_turn(Fault(text="Never", finish="content_filter"))) as server:
        model = bind_model(ModelConfig(model="m", base_url=server.url, retries=0))
        with pytest.raises(ModelError, match="filtered"):
            list(getattr(model, way)(HELLO))


def test_a_stream_that_ends_with_no_ending_is_an_error():
    with ScriptedServer(in_turn(Fault(text="Never", finish=None))) as server:
        model = bind_model(ModelConfig(model="m", base_url=server.url, retries=0))
        with pytest.raises(ModelError, match="cut off"):
            list(model.stream(HELLO))


def test_a_recorded_call_has_no_reply_to_read_if_it_was_cut_short():
    half = Fault(text="Action: go to shelf 1", finish="length", calls=CALL.calls * 2)
    with ScriptedServer(in_turn(half)) as server:
        chat = open_chat(ModelConfig(model="m", base_url=server.url))
        call = ask(chat, "actor", HELLO, [], tools=TOOLS)
    assert (call["reply"], call["partial"]) == ("", half.text) and "tool_calls" not in call
