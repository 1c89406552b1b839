"""Learning from a policy, a sentence and logs. The model is scripted."""

import csv
import json
import random
import re
import runpy
from pathlib import Path

import pytest
from fake_embeddings import WordEmbeddings
from histories import conversation, forbid, logged, refund
from scripted import ScriptedModel, ScriptedServer
from typer.testing import CliRunner
from typing_extensions import TypedDict

import mpr
from mpr.cli import app
from mpr.config import Config
from mpr.conversations.readers.tools import read_schemas
from mpr.errors import BudgetSpent, ContextOverflow, InputError
from mpr.learning import judge
from mpr.memory.learning.calls.corpus import without_examples
from mpr.memory.learning.calls.policy import parts_of, quotes, uncovered
from mpr.memory.learning.calls.transcripts import describe_conversation, shape
from mpr.models.chat import Chat
from mpr.rule import Example, StoredRule
from mpr.studio import ProfileForm
from mpr.studio_learning import StudioLearning

EXAMPLES = Path(__file__).parents[2] / "examples" / "logs"
SHOP = EXAMPLES / "generated-shop.jsonl"
TOO_WIDE = forbid("action.args.amount > 100").model_dump()
RIGHT = forbid("action.args.amount > action.about.order.total").model_dump()
MENDED = {"op": "revise", "id": "n1", "when": RIGHT["when"]}
POLICY = "# Refunds\nNever refund more\nthan the total. Always be polite to customers."
LOOKED = [{"name": "look", "result": {"order": 1, "total": 10}}]
OVER, WITHIN = ({"args": {"order": 1, "amount": n}, "history": LOOKED} for n in (11, 10))
QUOTING = RIGHT | {
    "passage": "never refund more than the total",
    "blocks": [OVER],
    "allows": [WITHIN],
}
NUMBER = {"type": "number"}
LOOK = {"name": "look", "input_schema": {"type": "object", "properties": {"order": NUMBER}}}
PAY = {"type": "object", "properties": {"order": NUMBER, "amount": NUMBER}}
REFUND = {"type": "function", "function": {"name": "refund", "parameters": PAY}}
SCHEMAS = [LOOK | {"example": {"order": 4321, "total": 5}}, REFUND]


def shop(system="Never refund more than the total."):
    """Twenty tasks. In one run of each too much is refunded, and in a few nothing is done."""
    lines = []
    for task in range(20):
        look = "look", {"order": task}, {"order": task, "total": (total := 10 * task + 10)}
        options = {"task": f"t{task}", "say": f"I am <user-{task}>.", "system": system}
        lines.append(logged(f"p{task}", look, refund(total, task), passed=True, **options))
        lines.append(logged(f"f{task}", look, refund(total + 5, task), passed=False, **options))
        if task % 5 == 0:
            lines.append(logged(f"idle{task}", look, passed=False, **options))
    return lines


def unjudged(lines):
    return [{**line, "passed": None} for line in lines]


class Teacher:
    """Answers the policy with `policy` and then `missed`, and the rest with the next draft."""

    def __init__(self, *drafts, policy=(), missed=(), lesson="Compare."):
        self._missed = missed
        self.prompts, self._drafts, self._policy, self._lesson = [], list(drafts), policy, lesson
        self.model = ScriptedModel(reply=lambda ms: self.reply("\n".join(m.text for m in ms)))

    def serve(self):
        return ScriptedServer(lambda b: self.reply("\n".join(m["content"] for m in b["messages"])))

    def reply(self, prompt):
        self.prompts.append(prompt)
        if "Which of them act" in prompt:
            return '{"tools": ["refund", "unheard_of"]}'
        if "Find out why" in prompt or "You judge" in prompt:
            episodes = re.findall("(?s)\n<episode>.*?</episode>", prompt)
            views = [self._view(number, text) for number, text in enumerate(episodes, 1)]
            return json.dumps({"conversations": [*views, {"number": 99}, "?"]})
        if "No rule quotes these" in prompt:
            mended = self._drafts.pop(0) if "Give it again" in prompt else []
            return json.dumps({"edits": [*mended, *self._missed]})
        if "sentence by sentence" in prompt or "Write that as one rule" in prompt:
            return json.dumps({"edits": self._policy})
        if '"forbid", "action": "refund"' not in prompt and "for (reply)." in prompt:
            return '{"edits": [{"text": "Do not idle."}]}'
        draft = self._drafts.pop(0) if len(self._drafts) > 1 else self._drafts[0]
        return draft if isinstance(draft, str) else json.dumps({"edits": draft})

    def _view(self, number, text):
        view = {"number": number, "lesson": self._lesson, "confidence": 0.9, "passed": False}
        if not (paid := re.search(r'"amount":(\d+)', text)):
            return view | {"cause": "=It idled.", "undone": "The refund.", "confidence": 0.5}
        if int(paid[1]) % 10:
            return view | {"steps": [2], "cause": "It paid 5 too much."}
        return view | {"passed": True}


def memory(location=None):
    return mpr.RuleMemory(location, embeddings=WordEmbeddings())


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_a_rule_is_repaired_from_its_back_test_and_reported_on_tasks_kept_out():
    teacher, rules = Teacher([TOO_WIDE], [MENDED]), memory()
    learned = mpr.learn(shop(), teacher.model, rules)
    [rule] = learned["rules"]
    assert (rule["when"], rule["failed_stopped"], rule["passed_stopped"]) == (RIGHT["when"], 20, 0)
    stored = rules.get(rule["id"])
    assert (stored.status, stored.approved, stored.record.failed_tasks) == ("advisory", False, 20)
    assert [each["text"] for each in learned["advice"]] == ["Do not idle."]
    assert (learned["tools"], learned["usage"]["calls"]) == (["refund"], 8)

    draft, repair = [prompt for prompt in teacher.prompts if "here are for refund" in prompt]
    for shown in ("Never refund more", "total: e.g.", "action.about.order is {order, total}"):
        assert shown in draft
    assert "to blame: It paid 5 too much." in draft and "RIGHT. Verdict: passed" in draft
    assert "BLOCKED by n1" in repair and "It will be REJECTED" in repair
    reflections = "".join(prompt for prompt in teacher.prompts if "Find out why" in prompt)
    assert reflections.count("Verdict: failed") == reflections.count("</outline>") <= 20
    everything = "".join(teacher.prompts)
    unseen = [task for task in range(20) if f"user-{task}>" not in everything]
    assert len(unseen) == learned["held_out_tasks"] == learned["held_out"]["failed_stopped"] == 4
    assert "<user-" not in everything


def test_prompts_do_not_depend_on_the_order_of_the_logs_and_can_leave_the_policy_out():
    teachers = Teacher([RIGHT]), Teacher([RIGHT]), Teacher([RIGHT])
    mpr.learn(shop(), teachers[0].model, memory())
    mpr.learn(random.Random(0).sample(shop(), 44), teachers[1].model, memory())
    assert sorted(teachers[0].prompts) == sorted(teachers[1].prompts)
    mpr.learn(shop(), teachers[2].model, memory(), policy="")
    assert not any("Never refund" in prompt for prompt in teachers[2].prompts)


@pytest.mark.parametrize(("limits", "calls"), [({}, 7), ({"repairs": 0}, 6), ({"max_calls": 3}, 3)])
def test_repairs_and_calls_are_bounded_and_what_stays_broken_is_reported(limits, calls):
    broken = [forbid("action.args.amuont > 1").model_dump(), forbid("true", "look").model_dump()]
    teacher = Teacher(broken)
    learned = mpr.learn(shop(), teacher.model, memory(), tools="^ref", **limits)
    assert len(teacher.prompts) == calls
    reasons = " ".join(each["reason"] for each in learned["rejected"])
    assert "Did you mean" in reasons and "must be one of: refund" in reasons


def test_it_stops_early_and_says_why_when_the_failures_teach_nothing():
    lines = [logged(f"r{n}", refund(15), passed=n > 3) for n in range(9)]
    teacher = Teacher(lesson=None)
    learned = mpr.learn(lines, teacher.model, memory(), policy="")
    assert len(teacher.prompts) == 1 and "4 teach nothing" in learned["why_none"]


def test_a_rule_on_the_reply_is_learned_from_what_was_left_undone():
    calls = [refund(10), ("notify", {})]
    lines = [logged(f"p{n}", *calls, passed=True, reply="Bye.") for n in range(8)]
    lines += [logged(f"f{n}", calls[0], passed=False, reply="Bye.") for n in range(8)]
    after = forbid("'refund' in done && !('notify' in done)", "(reply)").model_dump()

    def reply(messages):
        blames = [{"number": n, "steps": [2], "lesson": "Notify."} for n in range(1, 9)]
        edits = [after] if "WRONG. Verdict: failed" in messages[-1].text else []
        return json.dumps({"conversations": blames, "edits": edits})

    learned = mpr.learn(lines, ScriptedModel(reply=reply), memory(), hold_out=0)
    [rule] = learned["rules"]
    assert (rule["action"], rule["source"], rule["failed_stopped"]) == ("(reply)", "model", 8)


def test_a_policy_needs_no_logs_and_says_what_it_does_not_cover():
    teacher, rules = Teacher(policy=[QUOTING]), memory()
    learned = mpr.learn(None, teacher.model, rules, policy=POLICY, schemas=SCHEMAS)
    [rule] = rules.rules()
    assert (rule.when, rule.approved, rule.record) == (RIGHT["when"], False, None)
    assert rule.passage == QUOTING["passage"] and len(teacher.prompts) == 2
    assert learned["uncovered"] == ["Always be polite to customers."]
    assert mpr.backtest(None, rules)["examples"] == 2
    assert list(rules.tools()) == ["look", "refund"] and "4321" not in str(rules.tools())
    # The example's fields are still known.
    said = mpr.learn(None, Teacher(policy=[QUOTING]).model, rules, sentence="Do not overpay.")
    assert said["rules"] and not said["advice"]


def test_what_needs_approval_becomes_a_rule_that_asks():
    teacher, rules = Teacher(policy=[QUOTING | {"effect": "ask"}]), memory()
    mpr.learn(None, teacher.model, rules, policy=POLICY, schemas=SCHEMAS)
    assert '"ask"' in teacher.prompts[0]
    [rule] = rules.rules()
    assert not rule.approved and rules.approve(rule.id).effect == "ask"


def test_a_slip_in_a_results_field_is_refused_once_every_look_up_is_described():
    def add(field, *tools):
        rules, get = memory(), SCHEMAS[0] | {"name": "get_order"}
        rules.remember_tools(without_examples(read_schemas([get, REFUND, *tools])))
        return rules.add(forbid(f"has(action.about.order.{field})"))

    with pytest.raises(InputError, match="Did you mean `total`"):
        add("totla")
    assert add("discount").approved and add("totals", LOOK | {"name": "get_user"}).approved


def test_what_a_first_reading_of_the_policy_missed_is_asked_about():
    teacher = Teacher(missed=[QUOTING])
    learned = mpr.learn(None, teacher.model, memory(), policy=POLICY, schemas=SCHEMAS)
    assert "- Never refund more than the total." in teacher.prompts[1]
    assert [rule["when"] for rule in learned["rules"]] == [RIGHT["when"]]


def test_a_memory_keeps_an_examples_fields_and_none_of_its_data():
    example = {"total": 5.5, "cards": {"card_9074831": {"brand": "visa"}}, "to": [{"a@b.org": 1}]}
    kept = str(
        without_examples({"look": {"description": "", "parameters": {}, "example": example}})
    )
    assert all(name in kept for name in ("total", "cards", "brand"))
    assert not re.search(r"5\.5|9074831|visa|a@b", kept)


@pytest.mark.parametrize("given", [{"policy": POLICY}, {"sentence": "Never overpay."}, {}])
def test_studio_takes_a_policy_a_sentence_or_logs_with_no_verdicts(tmp_path, given):
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, unjudged(shop()))))
    with Teacher([], policy=[QUOTING]).serve() as server:
        place = {"memory": str(tmp_path / "rules"), "logs": None if given else log}
        config = Config(model="scripted", base_url=server.url, **place)
        graph = StudioLearning(lambda _: config, ProfileForm, tmp_path / "runs").graph
        report = graph.invoke(given | {"schemas": SCHEMAS} if given else {})["report"]
    assert [rule["when"] for rule in report["rules"]] == [RIGHT["when"]]
    assert bool(report["model_judged"]) == (not given)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"passage": "Refunds are always wrong."}, "the policy's own words"),
        ({"blocks": [WITHIN]}, "under `blocks` is allowed"),
        ({"allows": []}, "needs an example"),
        ({"when": "action.args.amount > action.about.order.totl"}, "Did you mean `total`"),
    ],
)
def test_a_policy_rule_that_is_not_borne_out_goes_back_for_repair(fault, message):
    teacher = Teacher([QUOTING], policy=[QUOTING | fault])
    learned = mpr.learn(None, teacher.model, memory(), policy=POLICY, schemas=SCHEMAS)
    assert message in teacher.prompts[1] and len(learned["rules"]) == 1
    assert learned["rejected"] == []


class Order(TypedDict):
    order: int
    total: float


def look(order: int) -> Order:
    """Read an order."""


@pytest.mark.parametrize(
    ("tool", "known"),
    [
        (LOOK, False),
        (LOOK | {"outputSchema": {"type": "object", "properties": {"total": NUMBER}}}, True),
        (look, True),
    ],
)
def test_a_results_fields_are_never_guessed(tool, known):
    model, rules = Teacher(policy=[QUOTING]).model, memory()
    learned = mpr.learn(None, model, rules, policy=POLICY, schemas=[tool, REFUND])
    assert [rule.executable for rule in rules.rules()] == [known]
    assert known or "known to return `total`" in learned["advice"][0]["lacks"]
    again = mpr.learn(None, model, rules, policy=POLICY, schemas=SCHEMAS)
    assert [rule.executable for rule in rules.rules("advisory")] == [True] and not again["advice"]


def test_a_policy_rule_that_passed_conversations_dispute_is_dropped_with_those_calls():
    wide = QUOTING | {"when": "action.args.amount > 10"}
    learned = mpr.learn(shop(), Teacher([], policy=[wide]).model, memory())
    [rejected] = [each for each in learned["rejected"] if each["passage"]]
    assert rejected["disputed"] and all(each["passed"] for each in rejected["disputed"])


def test_a_policy_is_cut_into_parts_and_quoted_in_any_layout():
    long = "\n\n".join(f"# Part {n}\n" + "A refund needs a reason. " * 100 for n in range(12))
    assert "".join("".join(parts_of(long)).split()) == "".join(long.split())
    assert len(parts_of(long)) == 3 and all(part[0] == "#" for part in parts_of(long))
    assert quotes("NEVER refund ... polite to customers", POLICY) and not quotes("", POLICY)
    assert uncovered("退款不得超过已付金额。退款必须说明理由。", ["不得超过已付金额"]) == [
        "退款必须说明理由。"
    ]


def test_a_sentence_becomes_an_unapproved_rule_and_a_ban_is_confirmed(tmp_path):
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, shop())))
    place = ("--memory", tmp_path / "rules")

    def add(rule, *more):
        with Teacher(policy=[rule]).serve() as server:
            model = ("--model", "scripted", "--base-url", server.url)
            return run("rules", "add", "Never overpay.", *place, *model, *more).stdout

    with pytest.raises(InputError, match="--schemas"):
        add(QUOTING)
    with pytest.raises(InputError, match="EVERY call of refund"):
        add(QUOTING | {"when": None, "allows": []}, "--logs", log)
    printed = add(QUOTING, "--logs", log)
    assert "20 of 24" in printed and "action.args.amount = " in printed
    [rule] = mpr.RuleMemory(tmp_path / "rules").rules()
    assert (rule.text, rule.when, rule.source) == ("Never overpay.", RIGHT["when"], "user")
    assert (rule.status, rule.approved, len(rule.blocks)) == ("advisory", False, 1)


def test_a_sentence_can_be_held_to_the_reply():
    claim = {"args": {"text": "Refunded."}}
    rule = forbid("action.args.text.contains('Refunded') && !('refund' in done)", "(reply)")
    examples = {"blocks": [claim], "allows": [claim | {"history": [{"name": "refund"}]}]}
    teacher = Teacher(policy=[rule.model_dump() | examples])
    lines = [logged("lie", passed=False, reply="Refunded."), logged("a", refund(1), passed=True)]
    learned = mpr.learn(lines, teacher.model, memory(), sentence="No lies.", tools=r"\(reply\)")
    assert [each["call"] for each in learned["blocks"]] == ["(reply)"]
    assert "is on the reply. It" in teacher.prompts[0]


def test_a_judge_that_cannot_be_read_is_not_taken_for_a_clean_history():
    model = ScriptedModel(reply=lambda _: "I cannot say.")
    learned = mpr.learn(unjudged(shop()), model, memory(), policy="")
    assert "no verdict" in learned["why_none"]


def test_a_model_is_shown_the_time_the_context_and_the_blamed_step():
    talk = conversation("c", *shop_calls(15), passed=False) | {"time": "2024-05-15", "blamed": "c1"}
    talk["events"][-1]["context"] = {"role": "trainee"}
    text = describe_conversation(talk, 5000)
    assert "2024-05-15" in text and "trainee" in text and "It blames step 2." in text
    assert "blames" not in describe_conversation(talk, 5000, verdict=False)


def test_missing_verdicts_are_judged_and_never_replace_a_real_one(tmp_path):
    lines = [*unjudged(shop()), logged("real", refund(15), passed=True)]
    teacher, rules = Teacher([RIGHT]), memory()
    learned = mpr.learn(lines, teacher.model, rules, out=tmp_path / "run")
    assert (
        mpr.backtest(lines, rules, verdicts=learned["verdicts"])["together"] == learned["together"]
    )
    counts = [learned[name] for name in ("failed", "passed", "model_judged", "unjudged")]
    assert counts == [20, 21, 40, 4]
    assert (learned["agreement"]["compared"], learned["agreement"]["false_alarms"]) == (1, 1)
    assert "(40 model-judged)" in rules.get(learned["rules"][0]["id"]).reason
    assert not any("Verdict:" in each for each in teacher.prompts if "You judge" in each)


def test_when_few_can_be_judged_those_that_a_rule_stops_come_first():
    fine = [logged(f"fine{n}", *shop_calls(10)) for n in range(200)]
    lines = [*fine, *(logged(f"over{n}", *shop_calls(15)) for n in range(4))]
    teacher = Teacher(policy=[QUOTING])
    learned = mpr.learn(lines, teacher.model, memory(), policy=POLICY, max_calls=4)
    assert (learned["failed"], learned["passed"], len(teacher.prompts)) == (4, 8, 3)


def shop_calls(amount):
    return ("look", {"order": 1}, {"order": 1, "total": 10}), refund(amount)


def test_the_judge_writes_a_file_that_is_resumed_corrected_and_learned_from(tmp_path):
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, unjudged(shop()))))
    out, teacher = tmp_path / "verdicts.csv", Teacher()
    first = judge(log, teacher.model, out, max_calls=1)
    assert (first["left"], out.stat().st_mode & 0o777) == (32, 0o600)
    with teacher.serve() as server:
        command = ("judge", log, "--out", out, "--model", "scripted", "--base-url", server.url)
        assert "judge 32 in 3 model calls" in run(*command, "--dry-run").stdout
        assert "Model-judged" in run(*command).stdout
        run(*command)
    rows = {row["id"]: row for row in csv.DictReader(out.read_text().splitlines())}
    assert (len(rows), len(teacher.prompts)) == (44, 4)
    assert (rows["f1"]["passed"], rows["f1"]["blamed"]) == ("false", "c1")
    assert (rows["idle0"]["passed"], rows["idle0"]["comment"]) == ("", "'=It idled.")
    out.write_text(out.read_text().replace("p1,true", "p1,false"))
    learned = mpr.learn(log, None, memory(), verdicts=out)
    assert (learned["failed"], learned["model_judged"]) == (21, 39)
    with pytest.raises(InputError, match="another file"):
        judge(log, teacher.model, log)


def test_a_run_folder_is_private_masked_and_purged(tmp_path):
    card, out = "4111111111111111", tmp_path / "run"
    result = {"order": 1, "total": 10, "password": "hunter2-hunter2"}
    calls = ("look", {"order": 1}, result), refund(15)
    lines = [logged(f"r{n}", *calls, passed=n > 0, say=f"My card is {card}.") for n in range(3)]
    teacher = Teacher([{"text": "Write to pat@example.org."}])
    lines.append(logged("more", calls[0], refund(25), passed=False, say="I am pat@example.org."))
    learned = mpr.learn(lines, teacher.model, tmp_path / "rules", out=out)
    assert "My card is" in str(teacher.prompts) and learned["advice"] == []
    assert not re.search(f"{card}|hunter2", str(teacher.prompts))
    assert out.stat().st_mode & 0o777 == 0o700
    run("rules", "add", "Be brief.", "--memory", tmp_path / "rules")
    run("rules", "purge", "--yes", "--memory", tmp_path / "rules")
    assert not out.exists()


def test_what_decided_a_long_conversation_is_the_last_to_be_cut():
    def found(order):
        return "look", {"order": order}, {"order": order, "notes": "x" * 1500, "z": f"end{order}"}

    calls = [found(order) for order in range(1000, 1020)]
    talk = conversation("long", *calls, refund(5, 1007), passed=False)
    text = describe_conversation(talk, 12_000, ["refund"])
    assert len(text) < 15_000 and text.count("x" * 1500) == 1 and "events are left" not in text
    assert f'{"x" * 1500}","z":"end1007"' in text


def test_a_reply_in_prose_loses_no_rule_and_a_short_context_gets_a_shorter_prompt(monkeypatch):
    ask, overflows = Chat.ask, []

    def short(chat, messages, **options):
        if sum(len(message["content"]) for message in messages) > 12_000:
            overflows.append(messages)
            raise ContextOverflow("Too long.")
        return ask(chat, messages, **options)

    monkeypatch.setattr(Chat, "ask", short)
    learned = mpr.learn(shop(), Teacher([RIGHT, TOO_WIDE], "I give up.").model, memory())
    assert overflows and [rule["when"] for rule in learned["rules"]] == [RIGHT["when"]]


def test_a_capped_run_resumes_and_asks_nothing_twice(tmp_path):
    teacher, rules, out = Teacher([TOO_WIDE], [MENDED]), memory(), tmp_path / "run"
    with pytest.raises(BudgetSpent, match="--out"):
        mpr.learn(shop(), teacher.model, rules, out=out, max_tokens=1)
    assert (len(teacher.prompts), rules.rules()) == (1, [])
    learned = mpr.learn(shop(), teacher.model, rules, out=out)
    version = rules.snapshot().version
    assert mpr.learn(shop(), teacher.model, rules, out=out) == learned
    assert (len(teacher.prompts), rules.snapshot().version) == (8, version)
    with pytest.raises(InputError, match="other settings: logs"):
        mpr.learn(shop()[1:], teacher.model, rules, out=out)
    with pytest.raises(InputError, match="plays no episodes"):
        run("show", out)


@pytest.mark.parametrize(
    ("logs", "options", "message"),
    [
        ([], {}, "No conversation"),
        ([logged("a", refund(1))], {}, "mpr judge.*--score"),
        (None, {}, "--policy FILE --schemas"),
        (None, {"policy": POLICY}, "Add --model"),
        (shop(), {"schemas": "tools.py"}, "pass the functions"),
        (shop(), {"tools": "("}, "--tools"),
        (shop(), {"tools": "cancel"}, "They are: look, refund"),
        (shop(), {"max_false_blocks": 5}, "0.05"),
        (shop(), {"policy": "policy.md"}, "Path"),
        (shop(), {"policy": Path("policy.pdf")}, "Export it"),
    ],
)
def test_bad_input_names_its_fix(logs, options, message):
    with pytest.raises(InputError, match=message):
        mpr.learn(logs, None, memory(), **options)


def test_shapes_tell_choices_from_examples_and_ids_from_fields():
    values = [{"kind": "ab"[n % 2], "cards": {f"c{n}": {"sum": n}}} for n in range(20)]
    expected = '{kind: "a" | "b", cards: {(keys such as ["c0","c1","c2"]): {sum: e.g. 0}}, x?: '
    assert shape([*values, {**values[0], "x": None}]) == expected + "e.g. null}"


def test_a_newcomer_mines_the_example_log_and_tests_the_rules(tmp_path):
    assert runpy.run_path(EXAMPLES / "generate.py")["generate"]() == SHOP.read_text()
    place = ("--memory", tmp_path / "rules")
    printed = run("learn", SHOP, *place).stdout
    assert "status" in printed and "action.repeats" in printed and "action.sources.to" in printed
    assert "mpr rules approve" in printed
    tested = json.loads(run("rules", "test", SHOP, *place, "--json").stdout)
    assert (tested["conversations"], len(tested["rules"])) == (180, 3)
    assert len(tested["blocks"]) == sum(rule["blocked_calls"] for rule in tested["rules"]) > 40
    assert "action.repeats = 1" in run("rules", "test", SHOP, *place).stdout
    run("rules", "test", SHOP, *place, "--max-false-blocks", 0.05)
    assert "over 0%" in run("rules", "test", SHOP, *place, "--max-false-blocks", 0, code=1).stderr
    edited = run("rules", "edit", tested["rules"][0]["id"], "--when", "action.repeats > 5", *place)
    assert f"On {SHOP}, it now stops 0 of" in edited.stdout


def test_with_nothing_to_find_it_says_so_and_a_dry_run_asks_and_writes_nothing(tmp_path):
    log, place = tmp_path / "log.jsonl", ("--memory", tmp_path / "rules")
    lines = [json.dumps(logged(f"r{n}", refund(5), passed=n % 2 == 0)) for n in range(20)]
    log.write_text("\n".join([*lines, "{broken"]))
    with ScriptedServer(lambda body: "{}") as server:
        model = ("--model", "scripted", "--base-url", server.url)
        dry = json.loads(run("learn", log, *place, *model, "--dry-run", "--json").stdout)
    assert (dry["min_calls"], dry["max_calls"], server.requests) == (1, 11, [])
    assert list(tmp_path.iterdir()) == [log]
    result = run("learn", log, *place)
    assert "No rule that blocks was kept" in result.stdout and "line 21" in result.stderr


def test_a_dry_run_counts_a_token_for_each_character_of_a_chinese_policy(tmp_path):
    policy = tmp_path / "policy.md"
    policy.write_text("退款" * 500, encoding="utf-16")
    command = ("learn", SHOP, "--memory", tmp_path / "rules", "--model", "local", "--dry-run")
    without = json.loads(run(*command, "--json", "--no-policy").stdout)
    given = json.loads(run(*command, "--json", "--policy", policy).stdout)
    each = [found["max_input_tokens"] / found["max_calls"] for found in (given, without)]
    assert each[0] - each[1] == pytest.approx(1000, abs=20)


def test_a_dry_run_on_a_short_policy_promises_few_tokens(tmp_path):
    shop = EXAMPLES.parent / "shop"
    given = ("--policy", shop / "policy.md", "--schemas", shop / "tools.json", "--model", "local")
    dry = json.loads(run("learn", *given, "--memory", tmp_path, "--dry-run", "--json").stdout)
    assert (dry["min_calls"], dry["max_calls"]) == (1, 4) and dry["max_input_tokens"] < 25_000


def test_example_calls_run_on_import_and_without_logs(tmp_path):
    rule = {name: RIGHT[name] for name in ("text", "effect", "action", "when")}
    rules, pack = memory(), tmp_path / "pack.yaml"
    rules.write([StoredRule(id="r1", status="advisory", blocks=[Example(**OVER)], **rule)])
    rules.export_pack(pack)
    assert len(memory().import_pack(pack).added) == 1
    rules.write([rules.get("r1").revised("Wrong.", blocks=[Example(**WITHIN)], allows=[{}])])
    tested = mpr.backtest(None, rules)
    assert tested["examples"] == 2 and "`blocks` is allowed" in tested["broken_examples"][0]
    assert "is missing" in tested["broken_examples"][1]
    rules.export_pack(pack)
    assert "`blocks` is allowed" in run("rules", "test", pack, code=1).stderr
    with pytest.raises(InputError, match=r"line \d+: Example 1 under `blocks` is allowed"):
        memory().import_pack(pack)
