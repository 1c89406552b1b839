import asyncio
import threading
from decimal import Decimal
from itertools import repeat

import pytest
from fake_embeddings import WordEmbeddings
from langchain.agents.middleware import HumanInTheLoopMiddleware, before_model
from langchain.tools import ToolRuntime
from langchain_core.messages import RemoveMessage, SystemMessage, ToolMessage
from langchain_core.tools import StructuredTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from middleware_shop import LIMIT, Shop, answers, forbid, refund
from pydantic import BaseModel, ConfigDict, Field, field_validator

from mpr.conversations.holds import POSTPONED
from mpr.errors import InputError
from mpr.guard.guard import GIVING_UP
from mpr.memory.store.memory import RuleMemory
from mpr.middleware import RuleMiddleware
from mpr.rule import StoredRule

both = pytest.mark.parametrize("mode", ["sync", "async"])
ONCE = forbid("history.exists(h, h.name == 'refund' && h.args.order == action.args.order)")
NOTE = ("note", {"text": "hello"})
THREAD = {"configurable": {"thread_id": "1"}}


@both
def test_a_refused_call_does_not_run_and_the_model_hears_why(tmp_path, mode):
    shop = Shop(tmp_path, LIMIT)
    result = shop.run(refund(900), refund(500), mode=mode)
    assert shop.ran == [500]
    assert shop.prompts[1][-1].text.startswith(f"Not executed. {LIMIT.text} Here amount (900)")
    assert shop.prompts[0][0].text.startswith("Be brief.\n\n")
    assert shop.prompts[2][0].text.endswith(f"<rules>\n- {LIMIT.text}\n</rules>")
    assert set(result) == {"messages", "mpr_run_id"}


def test_a_system_message_keeps_its_blocks(tmp_path):
    block = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    shop = Shop(tmp_path, LIMIT, host={"system_prompt": SystemMessage([block])})
    shop.run()
    first, second = shop.prompts[0][0].content
    assert first == block and LIMIT.text in second["text"]


@pytest.mark.parametrize("amount", ["600", " 6e2 ", "nan", "inf", 10**30, "lots", None, [600]])
def test_no_spelling_of_an_amount_slips_past(tmp_path, amount):
    shop = Shop(tmp_path, LIMIT)
    assert answers(shop.run(refund(amount)))[0].startswith("Not executed.")
    assert shop.ran == []


def test_arguments_are_converted_and_defaulted_before_the_check(tmp_path):
    shop = Shop(tmp_path, LIMIT, forbid("action.args.order == 13"))
    shop.run(("refund", {"order": 1}), refund(5, order="13"), refund("40"))
    assert shop.ran == [40]


def test_a_tools_own_validators_aliases_and_injected_arguments(tmp_path):
    class Payment(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        cents: Decimal = Field(validation_alias="dollars")
        runtime: ToolRuntime

        @field_validator("cents")
        @classmethod
        def _in_cents(cls, value):
            return value * 100

    @tool(args_schema=Payment)
    def pay(cents, runtime: ToolRuntime):
        """Pay."""
        return f"Paid {cents}."

    shop = Shop(tmp_path, forbid("action.args.cents > 500", "pay"), tools=[pay])
    result = shop.run(("pay", {"dollars": "6"}), ("pay", {"dollars": "4"}))
    assert (
        "cents (600) is more than 500" in answers(result)[0] and answers(result)[1] == "Paid 400."
    )


def test_a_tool_with_a_json_schema(tmp_path):
    schema = {"type": "object", "properties": {"id": {"type": "integer", "default": 7}}}
    drop = StructuredTool(
        name="drop", description="Drop.", args_schema=schema, func=lambda id: "ok"
    )
    shop = Shop(tmp_path, forbid("action.args.id == 7", "drop"), tools=[drop])
    result = shop.run(("drop", {"id": "7"}), ("drop", {}), ("drop", {"id": "8"}))
    assert [text == "ok" for text in answers(result)] == [False, False, True]


def test_only_a_person_makes_a_rule_block(tmp_path):
    shop = Shop(tmp_path)
    trained = StoredRule(id="r1", source="model", status="enforced", **dict(LIMIT))
    shop.rules.memory().write([trained])
    shop.run(refund(900))
    shop.rules.memory().approve("r1")
    result = shop.run(refund(800), refund("lots"))
    assert shop.ran == [900]
    assert "cannot be evaluated" in answers(result)[1]


@both
def test_refusals_are_bounded_in_each_turn(tmp_path, mode):
    shop = Shop(tmp_path, LIMIT, max_refusals=2, host={"checkpointer": InMemorySaver()})
    result = shop.run(*repeat([refund(900)] * 3, 20), mode=mode, config=THREAD)
    assert (len(shop.prompts), result["messages"][-1].text) == (3, GIVING_UP)
    shop.run(refund(900), refund(9), mode=mode, config=THREAD)
    assert shop.ran == [9]


@both
def test_parallel_calls_cannot_repeat_what_may_happen_once(tmp_path, mode):
    shop = Shop(tmp_path, ONCE, max_refusals=0)
    result = shop.run([refund(1, order="7"), refund(2, order=7)], refund(2, order=7), mode=mode)
    assert shop.ran == [1]
    assert answers(result)[1] == POSTPONED and ONCE.text in answers(result)[2]


def test_a_call_waits_for_the_sibling_that_it_needs_and_so_do_later_ones(tmp_path):
    shop = Shop(tmp_path, forbid("!('note' in done)"))
    shop.run([NOTE, refund(1), ("note", {"text": "paid"})], refund(2))
    assert shop.ran == ["hello", 2]


def test_calls_that_share_an_id_cannot_pass_as_one(tmp_path):
    shop = Shop(tmp_path, ONCE)
    shop.run([(*refund(1), "same"), (*refund(2), "same")])
    assert shop.ran == []


def test_calls_under_no_order_dependent_rule_still_run_side_by_side(tmp_path):
    barrier = threading.Barrier(2, timeout=20)

    def meet(n: int) -> str:
        """Wait for the other call."""
        barrier.wait()
        return "met"

    shop = Shop(tmp_path, ONCE, forbid("action.args.n > 5", "meet"), tools=[meet])
    assert answers(shop.run([("meet", {"n": 1}), ("meet", {"n": 2})])) == ["met", "met"]


def test_a_failed_call_is_not_done_and_a_command_is(tmp_path):
    def verify(order: int, runtime: ToolRuntime) -> Command:
        """Verify."""
        return Command(update={"messages": [ToolMessage("ok", tool_call_id=runtime.tool_call_id)]})

    rule = forbid("!history.exists(h, h.name == 'verify' && h.args.order == action.args.order)")
    shop = Shop(tmp_path, rule, tools=[verify])
    shop.run(("verify", {"order": 1.5}), refund(1), ("verify", {"order": "1"}), refund(2))
    assert shop.ran == [2]


def test_history_spans_turns_and_outlives_trimmed_messages(tmp_path):
    @before_model
    def trim(state, runtime):
        return {"messages": [RemoveMessage(id=m.id) for m in state["messages"][:-2]]}

    shop = Shop(tmp_path, ONCE, host={"checkpointer": InMemorySaver(), "middleware": [trim]})
    shop.run(refund(1), NOTE, config=THREAD)
    shop.run(refund(2), config=THREAD)
    shop.run(refund(3), config={"configurable": {"thread_id": "2"}})
    assert shop.ran == [1, "hello", 3]


def test_history_comes_from_the_messages_without_a_checkpointer(tmp_path):
    shop = Shop(tmp_path, ONCE)
    first = shop.run(refund(1))
    shop.run(refund(2), say=[*first["messages"], ("user", "Again.")])
    assert shop.ran == [1]


def test_an_edit_at_a_pause_is_checked_in_the_namespace_that_the_turn_began_in(tmp_path):
    pause = HumanInTheLoopMiddleware({"refund": True})
    host = {"checkpointer": InMemorySaver(), "middleware": [pause]}
    shop = Shop(tmp_path, memory=tmp_path / "rules", namespace=lambda c: c["tenant"], host=host)
    shop.rules.memory("a").add(LIMIT)
    shop.run(refund(5), config=THREAD, context={"tenant": "a"})
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": refund(900)[1]}}
    result = shop.agent.invoke(Command(resume={"decisions": [edit]}), THREAD)
    assert shop.ran == [] and LIMIT.text in answers(result)[0]
    with pytest.raises(InputError, match="Pass the context"):
        shop.run(refund(900), config=THREAD)


def test_an_unreadable_memory_refuses_calls_and_the_run_goes_on(tmp_path, caplog):
    (tmp_path / "rules").write_text("not a folder")
    shop = Shop(tmp_path, memory=tmp_path / "rules")
    assert "cannot be read" in answers(shop.run(refund(1)))[0]
    assert shop.ran == [] and "is not a folder" in caplog.text


def test_async_hooks_keep_slow_work_off_the_event_loop(tmp_path):
    threads = set()

    def noted(value):
        threads.add(threading.current_thread())
        return value

    class Watched(RuleMemory):
        def current(self, *args):
            return noted(super().current(*args))

    memory = Watched(embeddings=WordEmbeddings())
    shop = Shop(tmp_path, memory=memory, redact=noted, evaluator=lambda _: noted(False))
    shop.teach = lambda teach=shop.teach: noted(teach())
    run_id = shop.run(refund(900), mode="async")["mpr_run_id"]
    asyncio.run(shop.rules.afeedback(run_id, passed=False))
    assert len(shop.studied) == 4
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_refusals": -1}, "max_refusals"),
        ({"retention_days": "30"}, "retention_days"),
        ({"namespace": " "}, "not empty"),
        ({"memory": ""}, "location is empty"),
        ({"memory": RuleMemory()}, "conversations="),
        ({"memory": RuleMemory(), "namespace": "a"}, "its own namespace"),
    ],
)
def test_bad_options_are_refused_at_once(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        RuleMiddleware(None, **{"memory": tmp_path, **options})
