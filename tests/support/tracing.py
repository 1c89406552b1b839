"""One conversation, played by real agent SDKs around a scripted model and traced in the process.

Each function returns the records that its tracer wrote. Nothing leaves loopback.
"""

import asyncio
import json
from datetime import date

from google.protobuf.json_format import MessageToDict
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool, ToolException
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_openai import ChatOpenAI
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from scripted import Fault, ScriptedServer, in_turn

SYSTEM, REQUEST, REPLY = "Be careful.", "Refund order 7.", "Done."
CALLS = [
    ("lookup", {"order": 7}, "ok"),
    ("verify", {"pin": "1111"}, "failed"),
    ("refund", {"order": 7, "amount": 90}, "ok"),
]
RECORD = {"order": 7, "sent": "2026-03-02"}


def server():
    calls = [call[:2] for call in CALLS]
    return ScriptedServer(in_turn(Fault(calls=calls[:2]), Fault(calls=calls[2:]), REPLY))


def tools(error):
    def lookup(order: int) -> dict:
        """Show an order."""
        return {"order": order, "sent": date(2026, 3, 2)}

    def verify(pin: str) -> str:
        """Check a PIN."""
        raise error("Wrong PIN.")

    def refund(order: int, amount: int) -> str:
        """Pay back."""
        return "Refunded."

    return [lookup, verify, refund]


def tracer():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


def as_otlp(spans):
    return [MessageToDict(encode_spans(spans))]


def as_console(spans):
    return [json.loads(span.to_json()) for span in spans]


def pydantic_ai(messages=None):
    from pydantic_ai import Agent, ModelRetry
    from pydantic_ai.models.instrumented import InstrumentationSettings
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider, exporter = tracer()
    with server() as scripted:
        model = OpenAIChatModel("m", provider=OpenAIProvider(scripted.url, api_key="none"))
        agent = Agent(model, system_prompt=SYSTEM, tools=tools(ModelRetry))
        agent.instrument = InstrumentationSettings(tracer_provider=provider)
        result = asyncio.run(agent.run(REQUEST))
    if messages is not None:
        messages += result.all_messages()
    return exporter.get_finished_spans()


def openai_agents(messages=None):
    import agents
    from openai import AsyncOpenAI
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    provider, exporter = tracer()
    # It replaces the SDK's own exporter.
    OpenAIAgentsInstrumentor().instrument(tracer_provider=provider, exclusive_processor=True)
    try:
        with server() as scripted:
            client = AsyncOpenAI(base_url=scripted.url, api_key="none")
            agent = agents.Agent(
                "desk",
                instructions=SYSTEM,
                model=agents.OpenAIChatCompletionsModel("m", client),
                tools=list(map(agents.function_tool, tools(ValueError))),
            )
            result = asyncio.run(agents.Runner.run(agent, REQUEST))
    finally:
        OpenAIAgentsInstrumentor().uninstrument()
        agents.set_trace_processors([])
    if messages is not None:
        messages += [("system", SYSTEM), *result.to_input_list()]
    return exporter.get_finished_spans()


def _langchain(*callbacks):
    with server() as scripted:
        model = ChatOpenAI(model="m", base_url=scripted.url, api_key="none")
        made = [
            StructuredTool.from_function(f, handle_tool_error=True) for f in tools(ToolException)
        ]
        agent = create_agent(model, made, system_prompt=SYSTEM)
        agent.invoke({"messages": REQUEST}, {"callbacks": list(callbacks)})


def langchain_openinference():
    from openinference.instrumentation.langchain import LangChainInstrumentor

    provider, exporter = tracer()
    LangChainInstrumentor().instrument(tracer_provider=provider)
    try:
        _langchain()
    finally:
        LangChainInstrumentor().uninstrument()
    return exporter.get_finished_spans()


def langchain_langfuse():
    from langfuse import Langfuse
    from langfuse.langchain import CallbackHandler

    exporter = InMemorySpanExporter()
    with server() as unused:
        client = Langfuse(
            public_key="test",
            secret_key="none",
            base_url=unused.url,
            tracer_provider=TracerProvider(),
            span_exporter=exporter,
        )
        _langchain(CallbackHandler(public_key="test"))
        client.shutdown()
    return exporter.get_finished_spans()


def langchain_langsmith():
    from langsmith._internal._serde import dumps_json

    collector = RunCollectorCallbackHandler(_schema_format="original+chat")
    _langchain(collector)
    runs = list(collector.traced_runs)
    for run in runs:
        runs += run.child_runs
    return [json.loads(dumps_json(run._get_dicts_safe())) for run in runs]
