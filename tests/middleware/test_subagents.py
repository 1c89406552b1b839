"""Agents that a guarded tool starts, and requests that overlap on one thread."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import StructuredTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from middleware_shop import LIMIT, Shop, answers, forbid, refund
from scripted import ScriptedModel

import mpr
from mpr.conversations.model import calls_in

THREAD = {"configurable": {"thread_id": "1"}}
TOTAL = forbid(
    "history.map(h, h.name == 'pay', h.args.amount).sum() + action.args.amount > 500", "pay"
)
LARGE = forbid("has(action.args.amount) && action.args.amount > 500", "pay")


class Clerk:
    """A sub-agent that pays each amount of its job in turn. Its calls all have one id."""

    def __init__(self, middleware=(), together=None):
        self.paid, self.told = [], []

        def pay(amount: int = 1000) -> str:
            """Pay."""
            self.paid.append(amount)
            return "Paid."

        def reply(messages):
            job = next(message for message in messages if message.type == "human").text.split()
            self.told += [message.text for message in messages[-1:] if message.type == "tool"]
            left = job[sum(message.type == "tool" for message in messages) :]
            if together and left:
                together.wait(20)
            args = {"amount": left[0]} if left and left[0] != "-" else {}
            return AIMessage(
                "", tool_calls=[{"name": "pay", "args": args, "id": "c"}] if left else []
            )

        self.pay = tool(pay)
        self.agent = create_agent(ScriptedModel(reply=reply), [self.pay], middleware=middleware)

    def tool(self, way="context"):
        def delegate(job: str, config: RunnableConfig) -> str:
            """Hand over."""
            if way == "thread":
                with ThreadPoolExecutor() as pool:
                    pool.submit(self.agent.invoke, {"messages": job}, config).result()
            else:
                self.agent.invoke({"messages": job}, {"callbacks": []})
            return "Over."

        async def adelegate(job: str) -> str:
            await self.agent.ainvoke({"messages": job})
            return "Over."

        return StructuredTool.from_function(delegate, adelegate)


def job(text):
    return "delegate", {"job": text}


@pytest.mark.parametrize("way", ["context", "thread", "async"])
def test_a_sub_agent_is_refused_on_its_tools_own_arguments_and_goes_on(tmp_path, way, caplog):
    clerk = Clerk()
    shop = Shop(tmp_path, LARGE, tools=[clerk.tool(way)])
    result = shop.run(job("901 - 40"), mode=way)
    assert clerk.paid == [40] and LARGE.text in clerk.told[0] and "901" not in caplog.text
    calls = calls_in(shop.rules.store.get("default", result["mpr_run_id"])["events"])
    assert [(call["status"], "parent" in call) for call in calls] == [
        ("ok", False),
        *[("refused", True)] * 2,
        ("ok", True),
    ]


@pytest.mark.parametrize("saved", [True, False])
@pytest.mark.parametrize("carries_it", [True, False])
def test_sub_agents_side_by_side_share_their_parents_limit_for_good(tmp_path, saved, carries_it):
    shop = Shop(tmp_path, TOTAL)
    clerk = Clerk([shop.rules] * carries_it, threading.Barrier(2))
    model, checkpointer = ScriptedModel(reply=shop._act), InMemorySaver() if saved else None
    tools = [clerk.pay, clerk.tool()]
    shop.agent = create_agent(model, tools, middleware=[shop.rules], checkpointer=checkpointer)
    first = shop.run([job("400"), job("400")], config=THREAD)["messages"]
    say = [*([] if saved else first), ("user", "More.")]
    shop.run(("pay", {"amount": 200}), ("pay", {"amount": 100}), say=say, config=THREAD)
    assert clerk.paid == [400, 100]


def test_a_sub_agent_that_keeps_trying_is_stopped_and_its_parent_goes_on(tmp_path):
    clerk = Clerk()
    result = Shop(tmp_path, LARGE, tools=[clerk.tool()]).run(job("900 " * 50))
    assert "was stopped" in answers(result)[0] and len(clerk.told) == 4 and not clerk.paid


@pytest.mark.parametrize(("answer", "paid"), [("approve", [5, 900]), ("reject", [5])])
def test_a_person_is_asked_about_a_sub_agents_call(tmp_path, answer, paid):
    clerk = Clerk()
    rules = LARGE.model_copy(update={"effect": "ask"}), forbid("size(done) < 2")
    shop = Shop(tmp_path, *rules, tools=[clerk.tool()], host={"checkpointer": InMemorySaver()})
    [question] = shop.run(job("5 900"), refund(1), config=THREAD)["__interrupt__"]
    assert question.value["action_requests"][0]["args"] == {"amount": 900}
    shop.agent.invoke(Command(resume=answer), THREAD)
    assert (clerk.paid, shop.ran) == (paid, [1])


def test_a_tool_that_calls_a_tool_is_guarded_and_a_wrapper_is_one_call(tmp_path):
    clerk = Clerk()

    def pay(amount: int) -> str:
        """Pay through the other."""
        return clerk.pay.invoke({"amount": amount})

    def settle(amount: int) -> str:
        """Pay as well."""
        return clerk.pay.invoke({"amount": amount})

    shop = Shop(tmp_path, TOTAL, tools=[pay, settle])
    result = shop.run(("pay", {"amount": 400}), ("settle", {"amount": 400}))
    assert clerk.paid == [400] and TOTAL.text in answers(result)[1]


@pytest.mark.parametrize("kind", ["middleware", "chat"])
def test_two_requests_at_once_share_a_limit_and_neither_is_forgotten(tmp_path, kind):
    clerk, together, saver = Clerk(), threading.Barrier(2), InMemorySaver()

    def reply(messages):
        if messages[-1].type != "human":
            return "Done."
        if messages[-1].text == "400":
            together.wait(20)
        call = {"name": "pay", "args": {"amount": messages[-1].text}, "id": "c"}
        return AIMessage("", tool_calls=[call])

    def ask(text):
        """Each request has a guard of its own, as it would in another process."""
        model, rules = ScriptedModel(reply=reply), Shop(tmp_path, TOTAL).rules
        options = {"memory": rules.memory(), "conversations": rules.store.folder}
        agent = (
            mpr.create_agent(model, [clerk.pay], checkpointer=saver, **options)
            if kind == "chat"
            else create_agent(model, [clerk.pay], middleware=[rules], checkpointer=saver)
        )
        agent.invoke({"messages": text}, THREAD)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(ask, ["400", "400"]))
    ask("200")
    ask("100")
    assert clerk.paid == [400, 100]


def test_a_thread_id_that_is_used_afresh_starts_afresh(tmp_path):
    clerk = Clerk()
    for _ in range(2):
        shop = Shop(tmp_path, TOTAL, tools=[clerk.pay], host={"checkpointer": InMemorySaver()})
        shop.run(("pay", {"amount": 400}), config=THREAD)
    assert clerk.paid == [400, 400]


def test_with_no_sight_of_other_requests_only_what_depends_on_them_is_refused(tmp_path):
    clerk = Clerk()
    shop = Shop(tmp_path, TOTAL, LIMIT, tools=[clerk.pay], host={"checkpointer": InMemorySaver()})
    (tmp_path / "conversations").write_text("")
    result = shop.run(("pay", {"amount": 5}), refund(900), refund(5), config=THREAD)
    assert (clerk.paid, shop.ran) == ([], [5]) and "other requests" in answers(result)[0]


def test_a_cancelled_call_is_recorded_and_may_have_run(tmp_path):
    started = []

    async def pay(amount: int) -> str:
        """Pay slowly."""
        started.append(amount)
        await asyncio.sleep(60 if amount == 400 else 0)
        return "Paid."

    shop = Shop(tmp_path, TOTAL, tools=[pay], host={"checkpointer": InMemorySaver()})

    async def cancelled():
        shop.script(("pay", {"amount": 400}))
        task = asyncio.create_task(shop.agent.ainvoke({"messages": "Go."}, THREAD))
        while not started:
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancelled())
    [turn] = shop.rules.store.conversations()
    assert [call["status"] for call in calls_in(turn["events"])] == ["unanswered"]
    shop.run(("pay", {"amount": 300}), ("pay", {"amount": 100}), mode="async", config=THREAD)
    assert started == [400, 100]
