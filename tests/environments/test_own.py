"""The checker, tools as an environment, and `--env package.module:factory`. Models are scripted."""

import asyncio
import itertools
import json
import re
import sys
from datetime import datetime

import pytest
from fake_embeddings import WordEmbeddings
from langchain_core.tools import ToolException, tool
from scripted import Fault, ScriptedModel, ScriptedServer, in_turn
from vault import Vault, Visit

import mpr
from mpr.environments.loading import EnvironmentSpec
from mpr.errors import EnvironmentFault, InputError
from mpr.models.spec import ModelConfig


def vault_with(**changes):
    """A vault whose observations have these fields changed. A function is called for each."""

    class Changed(Visit):
        def see(self, text, **fields):
            update = {k: v() if callable(v) else v for k, v in changes.items()}
            return super().see(text, **fields).model_copy(update=update)

    return altered(open=lambda task: Changed(task, []))


def altered(**attributes):
    vault = Vault()
    vars(vault).update(attributes)
    return vault


def test_the_checker_passes_a_sound_environment_and_never_steps_an_unsafe_one_unasked():
    safe, unsafe = Vault(), altered(replay_safe=False)
    mpr.check_environment(safe)
    mpr.check_environment(unsafe)
    assert safe.executed and not unsafe.executed
    mpr.check_environment(unsafe, ["wait"])
    assert unsafe.executed == ["wait"]


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        (altered(tasks=list), "at least one task"),
        (altered(tasks=lambda: [1]), "ids that are text"),
        (altered(tasks=lambda: ["a", "a"]), "Two tasks"),
        (altered(fallback=3), "wrong `fallback`"),
        (altered(open=lambda task: None), "an object with reset"),
        (altered(open=lambda task: 1 / 0), "raised ZeroDivisionError"),
        (altered(open=lambda task, one=Visit("ruby-0", []): one), "same session"),  # noqa: B008
        (vault_with(state={"x": {1}}), "plain JSON"),
        (vault_with(done=True), "over at reset"),
        (vault_with(actions=[]), "offers no action"),
        (vault_with(actions=["Enter room 1"]), "first form"),
        (vault_with(text=map(str, itertools.count()).__next__), "another `text`"),
    ],
)
def test_the_checker_names_the_fault(environment, message):
    with pytest.raises(InputError, match=message):
        mpr.check_environment(environment)


class Till:
    def __init__(self, resettable=True):
        self.paid = []

        @tool
        def pay(amount: int) -> str:
            """Pay out an amount."""
            if amount < 0:
                raise ToolException("Amounts are positive.")
            self.paid.append(100 // amount and amount)
            return f"Paid so far: {sum(self.paid)}"

        async def balance() -> int:
            """The total paid."""
            return sum(self.paid)

        self.environment = mpr.ToolEnvironment(
            [pay, balance],
            {"5": "Pay out five.", "7": "Pay out seven."},
            lambda task, answer: sum(self.paid) == int(task),
            reset=(lambda task: self.paid.clear()) if resettable else None,
        )

    def begin(self, task):
        session = self.environment.open(task)
        session.reset()
        return session


def test_sessions_side_by_side_each_see_their_own_calls():
    till = Till()
    five, seven = till.begin("5"), till.begin("7")
    five.step('pay {"amount": 2}')
    seven.step('pay {"amount": 7}')
    assert five.step('pay {"amount": 3}').text == "Paid so far: 5"
    assert seven.step("balance").text == "7"
    assert five.step("finish").won and seven.step('finish {"answer": "ok"}').won
    mpr.check_environment(till.environment, ['pay {"amount": 2}', "balance {}"])


def test_a_reset_that_restores_too_little_is_an_error():
    count = itertools.count()
    ticket = tool("ticket", description="Draw a number.")(lambda: next(count))
    environment = mpr.ToolEnvironment([ticket], ["Draw."], lambda *_: True, reset=lambda task: None)
    first, second = environment.open("Draw."), environment.open("Draw.")
    first.step("ticket")
    second.step("ticket")
    with pytest.raises(EnvironmentFault, match="Make reset"):
        first.step("ticket")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("steal {}", "no such tool"),
        ("pay five", "not one JSON object"),
        ('pay {"sum": 5}', "Unknown argument `sum`"),
        ('pay {"amount": "lots"}', "amount: Input should be"),
        ('pay {"amount": -1}', "Amounts are positive"),
    ],
)
def test_a_wrong_call_is_told_to_the_agent(action, message):
    till = Till()
    seen = till.begin("5").step(action)
    assert seen.no_effect and message in seen.text and not till.paid


def test_a_tool_that_breaks_is_an_error_and_not_a_loss():
    model = ScriptedModel(reply=in_turn('Action: pay {"amount": 0}'))
    result = mpr.build_agent(Till().environment, model).invoke({})
    assert result["outcome"] == "error" and "ZeroDivisionError" in result["stop"]


def played(environment, *replies, memory=None):
    with ScriptedServer(in_turn(*replies)) as server:
        model = ModelConfig(model="scripted", base_url=server.url)
        return mpr.build_agent(environment, model, memory, learn="off").invoke({}), server.requests


def paying(amount):
    return Fault(calls=(("pay", {"amount": amount}),))


def test_tools_are_called_natively_and_a_plain_reply_is_the_answer():
    broken = Fault(calls=(("pay", '{"amount": '),))
    result, requests = played(Till().environment, broken, paying(5), "pay is done.")
    assert (result["won"], result["answer"]) == (True, "pay is done.")
    assert [each["function"]["name"] for each in requests[0]["tools"]] == [
        "pay",
        "balance",
        "finish",
    ]
    assert "amount" not in requests[0]["messages"][0]["content"]
    *_, call, answer = requests[-1]["messages"]
    assert (
        answer["tool_call_id"] == call["tool_calls"][0]["id"] and "so far: 5" in answer["content"]
    )


def test_a_server_that_takes_no_tools_is_told_of_them_in_text():
    refusal = Fault(400, "This model does not support tools.")
    result, requests = played(Till().environment, refusal, 'Action: pay {"amount": 5}', "finish")
    assert result["won"] and "tools" not in requests[-1]
    assert "Pay out an amount." in requests[-1]["messages"][0]["content"]


def test_the_guard_checks_arguments_as_the_tool_receives_them():
    till, memory = Till(), mpr.RuleMemory(embeddings=WordEmbeddings())
    when = "action.args.amount > 10"
    memory.add(mpr.Rule(text="Pay at most 10.", effect="forbid", action="pay", when=when))
    result, requests = played(till.environment, paying("50"), paying("5"), "Done.", memory=memory)
    assert result["won"] and till.paid == [5]
    assert requests[1]["messages"][-1]["content"] == "Not executed. Pay at most 10."


def test_rules_see_the_instructions_the_time_and_earlier_calls_as_they_were_received():
    paid, memory = [], mpr.RuleMemory(embeddings=WordEmbeddings())
    when = (
        "now.getFullYear() == 2001 && 'system' in action.sources.amount"
        " && history.exists(h, h.args.amount == 35)"
    )
    memory.add(mpr.Rule(text="Not that.", effect="forbid", action="pay", when=when))

    def pay(amount: int) -> None:
        """Pay."""
        paid.append(amount)

    environment = mpr.ToolEnvironment(
        [pay], ["Go."], lambda *_: True, instructions="Pay 770.", clock=lambda: datetime(2001, 5, 1)
    )
    played(environment, paying("35"), paying(770), paying(88), "Done.", memory=memory)
    assert paid == [35, 88]


def test_a_call_in_text_or_a_reply_that_was_cut_short_is_not_the_answer():
    in_text, half = "{'name': 'pay', 'arguments': {'amount': 5}}", Fault(text="I", finish="length")
    result, requests = played(Till().environment, in_text, half, paying(5), "Paid.")
    assert (result["won"], result["answer"]) == (True, "Paid.")
    assert "cut short" in requests[2]["messages"][-1]["content"]


def test_a_long_result_is_marked_as_cut():
    look = tool("look", description="Look.")(lambda: {"order": 7, "notes": "x" * 9000})
    assert mpr.ToolEnvironment([look], ["Go."], lambda *_: True).open("Go.").step("look").cut


@pytest.mark.parametrize("returned", ["Error: no such order", {"success": False}])
def test_a_result_that_reports_failure_is_a_failed_call(returned):
    look = tool("look", description="Look.")(lambda: returned)
    for options, failed in (({}, True), ({"failed": lambda name, result: False}, False)):
        environment = mpr.ToolEnvironment([look], ["Go."], lambda *_: True, **options)
        assert environment.open("Go.").step("look").no_effect is failed


def test_async_tools_checks_and_resets_share_one_loop():
    loops = []

    async def note(task: str = "", answer: str = "") -> bool:
        """Note the loop."""
        loops.append(asyncio.get_running_loop())
        return True

    session = mpr.ToolEnvironment([note], ["Go."], note, reset=note).open("Go.")
    session.step("note")
    assert session.step("finish").won and len(loops) == 3 and len(set(loops)) == 1


def test_the_reflector_is_told_why_the_check_failed():
    prompts = []
    model = ScriptedModel(reply=lambda messages: prompts.append(messages[-1].content) or "Done.")
    environment = mpr.ToolEnvironment([], ["Go."], lambda *_: (False, "test 2 failed"))
    result = mpr.build_agent(environment, model, learn="lessons").invoke({})
    assert not result["won"] and "test 2 failed" in prompts[1]


@pytest.mark.parametrize("value", ["FAIL", None, 0.2])
def test_a_check_that_gives_no_verdict_is_an_error(value):
    with pytest.raises(InputError, match="The check returned"):
        mpr.ToolEnvironment([], ["Go."], lambda *_: value).open("Go.").step("finish")


def test_with_real_tools_a_part_of_an_id_is_not_guessed_at():
    environment = mpr.ToolEnvironment([], {"ticket-17": "Refund."}, lambda *_: True)
    with pytest.raises(InputError, match="Try one of: ticket-17"):
        mpr.build_agent(environment, "lexical").invoke({"task": "ticket-1"})
    agent = mpr.build_agent(environment, ScriptedModel(reply=lambda _: "Action: finish {}"))
    assert agent.invoke({"task": "17"})["task"] == "ticket-17"


def overpaying_model(distiller_prompts):
    rule = {"text": "Pay at most 10.", "action": "pay", "when": "action.args.amount > 10"}

    def reply(messages):
        system, latest = messages[0].content, messages[-1].content
        if "You maintain the rules" in system:
            distiller_prompts.append(latest)
            return json.dumps({"edits": [{"op": "add", "effect": "forbid", **rule}]})
        if "An agent lost" in system:
            return json.dumps({"step": 1, "cause": "It paid too much.", "lesson": "Pay less."})
        if "Paid" in latest:
            return "Action: finish {}"
        return f'Action: pay {{"amount": {5 if "Not executed" in latest else 50}}}'

    return ScriptedModel(reply=reply)


def test_with_a_reset_a_loss_becomes_a_rule_on_arguments_that_wins_the_retry():
    prompts, memory = [], mpr.RuleMemory(embeddings=WordEmbeddings())
    result = mpr.build_agent(Till().environment, overpaying_model(prompts), memory).invoke({})
    assert (result["won"], result["attempt"]) == (True, 2)
    assert re.search(r"- pay: .*amount", prompts[0])


def test_without_a_reset_no_call_is_ever_repeated():
    till, memory = Till(resettable=False), mpr.RuleMemory(embeddings=WordEmbeddings())
    result = mpr.build_agent(till.environment, overpaying_model([]), memory).invoke({})
    assert (result["won"], result["attempt"], till.paid) == (False, 1, [50])
    assert [rule.status for rule in memory.rules()] == ["advisory"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "own_tasks.py").write_text(
        "from vault import Vault\n"
        "def by_split(split): return Vault({'train': 1, 'test': 2, 'big': 3}[split])\n"
        "def nothing(): pass\n"
        "ready = Vault()\n"
    )
    (tmp_path / "own_broken.py").write_text("\nimport not_installed_here\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_tasks", None)


def test_a_factory_in_the_working_directory_gets_the_split(project):
    specs = [{"training": True}, {}, {"split": "big"}]
    made = [EnvironmentSpec(env="own_tasks:by_split", **spec).load() for spec in specs]
    assert [each.layouts for each in made] == [1, 2, 3]


@pytest.mark.parametrize(
    ("env", "split", "message"),
    [
        ("own_tasks", None, "Unknown environment"),
        ("own_tasks.py:by_split", None, "not a Python file"),
        ("own_absent:make", None, "No module named 'own_absent'"),
        ("own_tasks:absent", None, "no attribute 'absent'"),
        ("own_broken:make", None, "own_broken.py, line 2"),
        ("own_tasks:ready", None, "not callable"),
        ("own_tasks:nothing", None, "returned is a NoneType"),
        ("own_tasks:nothing", "test", "takes no `split`"),
        ("own_tasks:by_split", "odd", "KeyError.*own_tasks.py, line 2"),
        ("absent.csv", None, "Cannot read the question file"),
    ],
)
def test_a_wrong_env_names_its_fix(project, env, split, message):
    with pytest.raises(InputError, match=message):
        EnvironmentSpec(env=env, split=split).load()
