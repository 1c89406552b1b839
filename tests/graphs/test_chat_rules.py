"""`mpr.create_agent`: its guard, its learning and its retries. Models here are scripted."""

import asyncio

import pytest
from chatting import LESSON, RULE, calling, learned
from fake_embeddings import WordEmbeddings
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from scripted import ScriptedModel, in_turn

import mpr
from mpr.conversations.model import calls_in

THREAD = {"configurable": {"thread_id": "1"}}
REQUEST = {"messages": "Refund my order."}


def refunds(*amounts):
    return calling(*(("refund", {"amount": amount}) for amount in amounts))


class Desk:
    def __init__(self):
        self.paid, self.prompts, self.lessons = [], [], []
        self.memory = mpr.RuleMemory(embeddings=WordEmbeddings())

    def refund(self, amount: int) -> str:
        """Pay an amount back."""
        self.paid.append(amount)
        return "Refunded."

    def audit(self, messages):
        return max(self.paid, default=0) <= 500 or (False, "Too large:\n    over $500")

    def agent(self, *replies, **options):
        reply = in_turn(*replies)
        actor = ScriptedModel(reply=lambda messages: self.prompts.append(messages) or reply(0))
        learner = ScriptedModel(reply=lambda messages: self.lessons.append(messages) or learned())
        usual = {"tools": [self.refund], "memory": self.memory, "checkpointer": InMemorySaver()}
        return mpr.create_agent(actor, rule_model=learner, **usual | options)

    def rule(self, **changes):
        return self.memory.add(mpr.Rule(**RULE | changes))


@pytest.fixture
def desk():
    return Desk()


def test_a_failure_on_real_tools_is_learned_from_and_never_run_again(desk):
    agent = desk.agent(
        refunds(900), "Done.", refunds(700), "No.", evaluator=desk.audit, trusted=True
    )
    nodes = [node for update in agent.stream(REQUEST, THREAD) for node in update]
    assert " ".join(nodes) == "reset actor guard tools actor evaluator reflector distiller commit"
    assert desk.paid == [900] and [rule.status for rule in desk.memory.rules()] == ["advisory"]

    desk.paid.clear()
    held = agent.invoke(REQUEST, {"configurable": {"thread_id": "2"}})["messages"][2]
    assert not desk.paid and held.text.startswith("Not executed yet") and RULE["text"] in held.text


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_retry_is_told_the_reason_the_reflection_and_the_new_rule(desk, asynchronous):
    replies = refunds(900), "Paid all.", refunds(400), "Paid some."
    agent = desk.agent(*replies, evaluator=desk.audit, reset=desk.paid.clear)
    run = agent.ainvoke(REQUEST, THREAD) if asynchronous else agent.invoke(REQUEST, THREAD)
    result = asyncio.run(run) if asynchronous else run
    assert desk.paid == [400]
    assert [each.text for each in result["messages"][1:]] == ["", "Refunded.", "Paid some."]
    told = desk.prompts[2][-1].text
    assert "Too large:\n    over $500" in told and LESSON in told and RULE["text"] in told
    recorded = agent.chat_context.guard.store.get("default", result["mpr_run_id"])
    assert (recorded["passed"], len(calls_in(recorded["events"]))) == (True, 1)

    agent.invoke({"messages": "Thanks."}, THREAD)
    assert not any("Too large" in each.text for each in desk.prompts[-1])


def test_a_turn_does_not_wait_to_learn_into_a_memory_that_is_down(desk, monkeypatch):
    monkeypatch.setattr(mpr.RuleMemory, "reachable", False)
    agent = desk.agent(refunds(900), "Done.", evaluator=desk.audit)
    run_id = agent.invoke(REQUEST, THREAD)["mpr_run_id"]
    assert not desk.lessons and not desk.memory.rules()
    monkeypatch.undo()
    assert [each["text"] for each in agent.feedback(run_id, passed=False)] == [RULE["text"]]


def test_rules_never_see_what_an_undone_attempt_did(desk):
    desk.rule(text="Refund once.", when="'refund' in done")
    agent = desk.agent(
        *(refunds(900), "Done.", refunds(400), "Done.", refunds(1), "No."),
        evaluator=desk.audit,
        reset=desk.paid.clear,
    )
    agent.invoke(REQUEST, THREAD)
    assert desk.paid == [400]
    assert "Refund once." in agent.invoke(REQUEST, THREAD)["messages"][-2].text


@pytest.mark.parametrize(("reflect", "asked"), [(True, 2), (False, 0)])
def test_with_no_tools_and_no_memory_it_retries_up_to_its_limit(desk, reflect, asked):
    agent = desk.agent(
        "A", "B", "C", tools=[], memory=None, evaluator=lambda _: False, reflect=reflect
    )
    assert [each.text for each in agent.invoke(REQUEST, THREAD)["messages"][1:]] == ["C"]
    assert len(desk.lessons) == asked and (LESSON in desk.prompts[-1][-1].text) is reflect


def test_only_the_actor_is_streamed_and_the_learners_prompts_can_be_replaced(desk):
    prompts = {"reflector_prompt": "Think back.", "distiller_prompt": "Write rules."}
    agent = desk.agent(refunds(900), "Done.", evaluator=desk.audit, **prompts)
    streamed = agent.stream(REQUEST, THREAD, stream_mode="messages")
    assert [message.text for message, _ in streamed] == ["", "Refunded.", "Done."]
    assert "Think back." in desk.lessons[0][0].text and "Write rules." in desk.lessons[1][0].text


def test_a_refused_call_is_resampled_and_its_sibling_runs(desk):
    desk.rule()
    result = desk.agent(refunds("900", 40), refunds(600), "Done.").invoke(REQUEST, THREAD)
    statuses = [each.status for each in result["messages"] if each.type == "tool"]
    assert desk.paid == [40] and statuses == ["error", "success", "error"]


@pytest.mark.parametrize("stop", ["guard", "tools"])
@pytest.mark.parametrize(("amount", "paid"), [(900, []), (60, [60])])
def test_a_call_that_is_edited_at_a_stop_is_checked(desk, stop, amount, paid):
    desk.rule()
    agent = desk.agent(refunds(40), "Done.", interrupt_before=[stop])
    proposal = agent.invoke(REQUEST, THREAD)["messages"][-1]
    agent.update_state(THREAD, {"messages": refunds(amount).model_copy(update={"id": proposal.id})})
    while agent.get_state(THREAD).next:
        agent.invoke(None, THREAD)
    assert desk.paid == paid


def test_an_edit_that_comes_with_the_resume_stops_the_call_as_it_was(desk):
    agent = desk.agent(refunds(40), "Done.", interrupt_before=["tools"])
    edited = refunds(30).model_copy(update={"id": agent.invoke(REQUEST, THREAD)["messages"][-1].id})
    result = agent.invoke(Command(update={"messages": edited}), THREAD)
    assert not desk.paid and "was edited" in result["messages"][-2].text


def test_a_rule_that_comes_during_a_stop_still_holds(desk):
    agent = desk.agent(refunds(900), "Done.", interrupt_before=["tools"])
    agent.invoke(REQUEST, THREAD)
    desk.rule()
    assert RULE["text"] in agent.invoke(None, THREAD)["messages"][-2].text and not desk.paid


def test_a_person_is_asked_about_each_call_in_turn_and_once(desk):
    desk.rule(effect="ask")
    agent = desk.agent(refunds(900, 40, 800, 700), "Done.")
    result, asked = agent.invoke(REQUEST, THREAD), []
    for answer in (
        "approve",
        "reject",
        {"type": "edit", "edited_action": {"args": {"amount": 650}}},
    ):
        (question,) = result["__interrupt__"]
        asked.append(question.value["action_requests"][0]["args"]["amount"])
        assert not desk.paid
        result = agent.invoke(Command(resume=answer), THREAD)
    assert asked == [900, 800, 700] and sorted(desk.paid) == [40, 650, 900]


@pytest.mark.parametrize("id_", [None, "same"])
def test_one_yes_runs_one_call_whatever_the_model_sends(desk, id_):
    desk.rule(effect="ask")
    calls = refunds(float("nan"), 900, 900)
    for call in calls.tool_calls:
        call["id"] = id_
    agent = desk.agent(calls, "Done.")
    agent.invoke(REQUEST, THREAD)
    agent.invoke(Command(resume="approve"), THREAD)
    assert agent.invoke(Command(resume="reject"), THREAD)["messages"][-1].text == "Done."
    assert desk.paid == [900]


def test_a_new_message_at_a_stop_leaves_no_call_without_a_result_in_the_prompt(desk):
    desk.rule(effect="ask")
    agent = desk.agent(refunds(900), "As you wish.")
    agent.invoke(REQUEST, THREAD)
    agent.invoke({"messages": "Never mind."}, THREAD)
    assert [each.type for each in desk.prompts[-1]][-3:] == ["ai", "tool", "human"]
    assert not desk.paid


def test_a_failure_while_the_memory_is_down_still_counts_as_evidence(desk, monkeypatch):
    desk.rule(text="Refund once.", when="'refund' in done")
    monkeypatch.setattr(mpr.RuleMemory, "reachable", False)
    desk.agent(refunds(900), "Done.", evaluator=desk.audit).invoke(REQUEST, THREAD)
    assert [rule.losses for rule in desk.memory.rules()] == [1]


def test_a_call_left_at_a_stop_has_a_result_in_every_later_prompt(desk):
    agent = desk.agent(refunds(10), refunds(20), refunds(30), "Done.")
    agent.invoke(REQUEST, THREAD, interrupt_before=["guard"])
    agent.invoke({"messages": "No, refund the others."}, THREAD)
    assert desk.paid == [20, 30] and len(desk.prompts) == 4
    assert all(str(prompt).count("may not have run") == 1 for prompt in desk.prompts[1:])
