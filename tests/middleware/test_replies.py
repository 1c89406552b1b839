"""What becomes of the model's answer, and of a turn that has none, in both kinds of agent."""

import asyncio
from uuid import uuid4

import pytest
from chatting import calling
from fake_embeddings import WordEmbeddings
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.errors import GraphRecursionError
from middleware_shop import forbid
from scripted import ScriptedModel, in_turn

import mpr
from mpr.conversations.holds import REMINDER, UNSENT
from mpr.conversations.model import calls_in
from mpr.guard.guard import GIVING_UP
from mpr.integrations.model_calls import NO_VALID_CALL

CLAIM = forbid("action.args.text.contains('refunded') && !('refund' in done)", "(reply)")
AFTER = forbid("'refund' in done && !('notify' in done)", "(reply)")
REFUND, NOTIFY = calling(("refund", {"amount": 5})), calling(("notify", {}))
GO = {"messages": "Go."}


class Streaming(ScriptedModel):
    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        message = self._generate(messages).generations[0].message
        chunks = [AIMessageChunk(word) for word in message.text.partition(" ")]
        for chunk in [*chunks, AIMessageChunk("", tool_calls=message.tool_calls)]:
            yield ChatGenerationChunk(message=chunk)


class Desk:
    def __init__(self, kind, folder):
        self.kind, self.folder, self.prompts, self.ran = kind, folder, [], []

    def agent(self, rules, *replies, **options):
        def refund(amount: int) -> str:
            """Pay back."""
            return str(self.ran.append(amount))

        def notify() -> str:
            """Tell the manager."""
            return str(self.ran.append("told"))

        memory, reply = mpr.RuleMemory(embeddings=WordEmbeddings()), in_turn(*replies)
        for rule in rules:
            memory.add(rule)

        def answer(messages):
            self.prompts.append(messages)
            made = reply(messages)
            return made if isinstance(made, str) else made.model_copy(deep=True)

        model = (Streaming if rules else ScriptedModel)(reply=answer)
        options["conversations"] = self.folder
        self.guard = mpr.RuleMiddleware(None, memory, **options)
        if self.kind == "chat":
            return mpr.create_agent(model, [refund, notify], memory=memory, **options)
        return create_agent(model, [refund, notify], middleware=[self.guard])

    def calls(self, run_id):
        return calls_in(self.guard.store.get("default", str(run_id))["events"])


@pytest.fixture(params=["middleware", "chat"])
def desk(request, tmp_path):
    return Desk(request.param, tmp_path)


def test_a_held_answer_sends_the_agent_back_and_is_recorded(desk):
    result = desk.agent([AFTER], REFUND, "Too soon.", NOTIFY, "Done.").invoke(GO)
    assert desk.ran == [5, "told"] and "Too soon." not in str(result)
    assert AFTER.text in desk.prompts[2][-1].text
    held = desk.calls(result["mpr_run_id"])[1]
    assert (held["name"], held["args"], held["status"]) == (
        "(reply)",
        {"text": "Too soon."},
        "refused",
    )


def test_a_forbidden_answer_is_in_no_stream_and_tracers_still_see_it(desk):
    class Tracer(BaseCallbackHandler):
        def on_llm_end(self, response, **_):
            traced.append(response.generations[0][0].text)

    async def events():
        return [each async for each in agent.astream_events(GO, version="v2")]

    traced, agent = [], desk.agent([CLAIM], "Zelda was refunded.")
    modes = ["messages", "updates", "values", "debug"]
    streamed = list(agent.stream(GO, {"callbacks": [Tracer()]}, stream_mode=modes))
    assert "Zelda" not in str(streamed) + str(asyncio.run(events()))
    assert [chunk[0].text for mode, chunk in streamed if mode == "messages"] == [GIVING_UP]
    assert traced == ["Zelda was refunded."] * 4


@pytest.mark.parametrize(("replies", "pieces"), [([], 3), ([REFUND, NOTIFY], 3)])
def test_an_answer_that_no_rule_could_hold_streams_in_pieces(desk, replies, pieces):
    streamed = desk.agent([AFTER], *replies, "All done.").stream(GO, stream_mode="messages")
    texts = [message.text for message, _ in streamed if message.type != "tool" and message.text]
    assert "".join(texts) == "All done." and len(texts) == pieces


def test_the_agent_is_reminded_of_a_held_call_which_is_not_run_for_it(desk):
    agent = desk.agent([forbid("!('notify' in done)")], REFUND, NOTIFY, "Done.")
    result = agent.invoke(GO)
    assert [REMINDER in prompt[-1].text for prompt in desk.prompts] == [False, False, True]
    assert desk.ran == ["told"] and REMINDER not in str(result)


@pytest.mark.parametrize(
    ("when", "nudge", "steps"),
    [
        ("!('notify' in done)", True, ["notify", "refund with amount 5"]),
        ("!('notify' in done)", None, []),
        ("!('notify' in done) || action.args.amount > 1", False, []),
        ("action.args.amount > 1", True, []),
    ],
)
def test_a_nudge_asks_for_each_step_that_would_let_a_held_call_run(desk, when, nudge, steps):
    result = desk.agent([forbid(when)], REFUND, NOTIFY, "No.", nudge=nudge).invoke(GO)
    nudges = [prompt[-1].text for prompt in desk.prompts[1:] if prompt[-1].type == "human"]
    assert nudges == [f"{UNSENT} Call {step} now." for step in steps]
    assert desk.ran == ["told"] and UNSENT not in str(result)


def test_the_agent_is_reminded_of_a_call_that_was_put_off(desk):
    both = calling(("notify", {}), ("refund", {"amount": 5}))
    desk.agent([forbid("!('notify' in done)")], both, "Done.").invoke(GO)
    assert desk.prompts[1][-1].text.endswith(f"{REMINDER} Next call refund with amount 5.")
    assert desk.ran == ["told"]


def test_a_call_in_text_or_cut_short_is_sent_back_and_is_never_the_answer(desk):
    written = '{"name": "refund", "arguments": {"amount": 1}}'
    cut = REFUND.model_copy(update={"response_metadata": {"finish_reason": "length"}})
    assert desk.agent([], written, cut, REFUND, "Done.").invoke(GO)["messages"][-1].text == "Done."
    assert desk.ran == [5]
    assert desk.agent([], written).invoke(GO)["messages"][-1].text == NO_VALID_CALL


def test_an_answer_that_was_cut_short_is_marked(desk):
    cut = AIMessage("You may", response_metadata={"finish_reason": "length"})
    result = desk.agent([], cut).invoke(GO)
    assert desk.guard.store.get("default", result["mpr_run_id"])["stop"]
    assert ("not whole" in result["messages"][-1].text) == (desk.kind == "chat")


def test_a_turn_that_hits_the_recursion_limit_is_recorded(desk):
    run_id = uuid4()
    with pytest.raises(GraphRecursionError):
        desk.agent([], REFUND).invoke(GO, {"run_id": run_id, "recursion_limit": 10})
    assert len(desk.calls(run_id)) == len(desk.ran) > 1


def test_a_turn_whose_stream_is_abandoned_is_recorded(desk):
    run_id = uuid4()
    stream = desk.agent([], REFUND, "Done.").stream(GO, {"run_id": run_id})
    next(update for update in stream if "tools" in update)
    stream.close()
    assert [call["status"] for call in desk.calls(run_id)] == ["ok"]
