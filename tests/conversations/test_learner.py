"""Learning from recorded turns, without an agent. The learning model is scripted."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from fake_embeddings import WordEmbeddings
from postgres import shared_server
from scripted import ScriptedModel

from mpr.conversations.store import ConversationStore
from mpr.errors import InputError
from mpr.guard.learner import Learner
from mpr.memory.learning.particulars import quoted_data
from mpr.memory.store.memory import RuleMemory
from mpr.models.chat import open_chat
from mpr.rule import Rule
from mpr.verdicts import Verdict

LIMIT = {
    "text": "Refunds over 500 need a manager.",
    "effect": "forbid",
    "action": "refund",
    "when": "action.args.amount > 500",
}
ADVICE = {"text": "Always refund in full."}
FAILED = Verdict(False, "Wrong.")
SCHEMA = {"type": "object", "properties": {"amount": {"type": "number"}}}


class Desk:
    def __init__(self, location, *edits):
        self.edits, self.prompts, self.turns = list(edits), [], 0
        self.memory, self.store = (
            RuleMemory(embeddings=WordEmbeddings()),
            ConversationStore(location),
        )
        self.learner = Learner(open_chat(ScriptedModel(reply=self._reply)), self.memory, self.store)

    def _reply(self, messages):
        self.prompts.append("\n".join(message.text for message in messages))
        return json.dumps({"step": 1, "cause": "It paid.", "lesson": "Ask.", "edits": self.edits})

    def turn(self, amount, task=None, result="Refunded.", shadow=(), **fields):
        self.turns += 1
        call = {"type": "call", "id": "1", "name": "refund", "args": {"amount": amount}}
        events = [
            {"type": "said", "by": "user", "text": "Refund me."},
            call | {"status": "ok", "result": result, "shadow": list(shadow)},
            {"type": "said", "by": "agent", "text": "It is refunded."},
        ]
        id_, tools = f"t{self.turns}", {"refund": {"description": "Pay.", "parameters": SCHEMA}}
        turn = {"id": id_, "task": task or id_, "events": events, "tools": tools, **fields}
        return self.store.save("default", turn)

    def complain(self, amount=900, task=None, **options):
        return self.learner.feedback(self.turn(amount, task), FAILED, **options)

    @property
    def rule(self):
        (rule,) = self.memory.rules()
        return rule


@pytest.mark.parametrize("edit", [LIMIT, ADVICE])
def test_a_rule_is_private_until_three_threads_bear_it_out(tmp_path, edit):
    desk, seen = Desk(tmp_path, edit), []
    for task in "aaabc":
        desk.complain(task=task)
        seen.append(desk.rule.threads)
    assert seen == [("a",), ("a",), ("a",), ("a", "b"), ()]
    assert (desk.rule.status, desk.rule.approved) == ("advisory", False)


def test_failures_that_a_rule_would_have_held_bear_it_out_too(tmp_path):
    desk = Desk(tmp_path, LIMIT)
    desk.complain(task="a")
    desk.edits, desk.prompts = [], []
    desk.complain(5, task="b")
    desk.complain(task="c")
    assert desk.rule.threads == ("a",)
    assert LIMIT["text"] not in str(desk.prompts)
    desk.complain(task="d")
    assert desk.rule.threads == ()


@pytest.mark.parametrize("how", ["feedback", "learner", "repeat", "another thread"])
def test_trusted_feedback_is_for_everyone(tmp_path, how):
    desk = Desk(tmp_path, ADVICE)
    if how == "learner":
        desk.learner = replace(desk.learner, trusted=True)
    desk.complain(trusted=how == "feedback")
    if how == "repeat":
        desk.learner.feedback("t1", FAILED, trusted=True)
        assert len(desk.prompts) == 2
    elif how == "another thread":
        desk.complain(trusted=True)
    assert desk.rule.threads == ()


def test_one_customer_changes_only_the_rules_of_their_own_thread(tmp_path):
    desk = Desk(tmp_path, ADVICE)
    desk.complain(trusted=True)
    shared = desk.rule
    desk.edits = [{"op": "retire", "id": shared.id}]
    desk.complain(task="a")
    desk.edits = [{"op": "revise", "id": shared.id, "text": "Pay twice the price."}]
    (own,) = desk.complain(task="a")
    assert desk.memory.get(shared.id) == shared
    assert desk.memory.get(own["rule"]).threads == ("a",)
    desk.edits = [{"op": "retire", "id": own["rule"]}]
    desk.complain(task="b")
    assert desk.memory.get(own["rule"]).active
    desk.complain(task="a")
    assert not desk.memory.get(own["rule"]).active


@pytest.mark.parametrize("how", ["stated", "imported"])
def test_learning_never_changes_a_persons_rule(tmp_path, how):
    desk = Desk(tmp_path)
    if how == "stated":
        desk.memory.add(Rule(**LIMIT), enforce=False)
    else:
        teacher = Desk(tmp_path / "other", LIMIT)
        teacher.complain(trusted=True)
        teacher.memory.export_pack(tmp_path / "pack.yaml")
        desk.memory.import_pack(tmp_path / "pack.yaml")
    before = desk.rule
    for _ in range(3):
        desk.learner.count(desk.turn(900, shadow=[before.id], passed=True))
    desk.edits = [{"op": "retire", "id": before.id}, {**LIMIT, "op": "revise", "id": before.id}]
    desk.complain(trusted=True)
    assert desk.rule.revision == before.revision


RECORD = {"email": "pat.jones@example.org", "first_name": "Will", "order": "W2378156", "paid": 60}


@pytest.mark.parametrize(
    ("text", "quotes"),
    [
        ("Ask a manager, as for pat.jones@example.org.", True),
        ("Never refund #W2378156 again.", True),
        ("Call 555 010 9999 first.", True),
        ("Do not refund Will twice.", True),
        ("action.about.order.first_name == 'will'", True),
        ("Be kind to Mina Okafor.", True),
        ("Use the card [secret_abcdefgh2345].", True),
        ("Will it be over 60, or over 1000000? Then it will need a Manager.", False),
        ("Send them to help@shop.example, with form RMA2024.", False),
    ],
)
def test_what_counts_as_a_customers_data(text, quotes):
    events = [
        {"type": "said", "by": "system", "text": "Returns use RMA2024, at help@shop.example."},
        {"type": "said", "by": "user", "text": "I am Mina Okafor, (555) 010-9999. Is it RMA2024?"},
        {"type": "call", "name": "find", "args": {"limit": 1000000}, "result": json.dumps(RECORD)},
    ]
    assert bool(quoted_data(text, [{"id": "c", "events": events}])) == quotes


def test_a_rule_that_quotes_a_customer_is_neither_kept_nor_reported(tmp_path):
    desk = Desk(tmp_path, LIMIT | {"text": f"Ask a manager, as for {RECORD['email']}."})
    decisions = desk.learner.feedback(desk.turn(900, result=json.dumps(RECORD)), FAILED)
    assert {each["verdict"] for each in decisions} == {"rejected"}
    assert not desk.memory.rules() and RECORD["email"] not in str(decisions)


def test_a_rule_that_would_stop_most_unrated_turns_is_rejected(tmp_path):
    desk = Desk(tmp_path, LIMIT)
    for _ in range(30):
        desk.turn(600)
    (decision,) = desk.complain()
    assert decision["verdict"] == "rejected" and "30 of 30" in decision["reason"]


def test_feedback_can_yield_a_rule_on_the_reply(tmp_path):
    when = "action.args.text.contains('refunded') && done == ['refund']"
    desk = Desk(tmp_path, LIMIT | {"action": "(reply)", "when": when})
    desk.complain()
    assert (desk.rule.action, desk.rule.record.failed_stopped) == ("(reply)", 1)


def test_passed_turns_retire_a_rule_without_reading_other_conversations(tmp_path, monkeypatch):
    desk = Desk(tmp_path, LIMIT)
    desk.complain(trusted=True)
    for _ in range(2):
        desk.learner.commit(desk.turn(900, shadow=[desk.rule.id], passed=False), None)
    monkeypatch.delattr(ConversationStore, "sample")
    statuses = []
    for _ in range(2):
        desk.learner.count(desk.turn(600, shadow=[desk.rule.id], passed=True))
        statuses.append(desk.rule.status)
    assert statuses == ["advisory", "retired"]
    assert "3 of 3 failed" in desk.rule.reason


def test_a_verdict_given_without_a_model_can_be_learned_from_later(tmp_path):
    desk = Desk(tmp_path, LIMIT)
    assert replace(desk.learner, chat=None).feedback(desk.turn(900), FAILED, by="Ada") == []
    assert desk.store.verdict("default", "t1")["by"] == "Ada"
    assert desk.learner.feedback("t1", FAILED)[0]["verdict"] == "admitted"


def test_own_prompts_replace_the_guidance(tmp_path):
    desk = Desk(tmp_path, LIMIT)
    own = replace(desk.learner, reflector_prompt="Find fault.", distiller_prompt="Write a rule.")
    own.feedback(desk.turn(900), FAILED)
    assert "Find fault." in desk.prompts[0] and "Write a rule." in desk.prompts[1]


def test_a_turn_recorded_on_one_machine_is_judged_once_on_others():
    url = shared_server().new_database()
    desk = Desk(url, LIMIT)
    run_id = desk.turn(900)
    others = [replace(desk.learner, store=ConversationStore(url)) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda other: other.feedback(run_id, FAILED), others))
    assert [result[0]["verdict"] for result in results] == ["admitted"] * 3
    assert (len(desk.prompts), desk.rule.revision) == (2, 1)
    assert desk.store.get("default", run_id)["comment"] == "Wrong."
    with pytest.raises(InputError, match="opposite"):
        desk.learner.feedback(run_id, Verdict(True))
