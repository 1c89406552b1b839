"""Learning from logs. The model is scripted."""

import json
import random
import runpy
from pathlib import Path

import pytest
from fake_embeddings import WordEmbeddings
from histories import forbid, logged, refund
from scripted import ScriptedModel, ScriptedServer
from typer.testing import CliRunner

import mpr
from mpr.cli import app
from mpr.errors import BudgetSpent, ContextOverflow, InputError
from mpr.memory.learning.logs.exhibits import shape
from mpr.models.chat import Chat
from mpr.rule import Example, StoredRule

EXAMPLES = Path(__file__).parents[2] / "examples" / "logs"
SHOP = EXAMPLES / "generated-shop.jsonl"
TOO_WIDE = forbid("action.args.amount > 100").model_dump()
RIGHT = forbid("action.args.amount > action.about.order.total").model_dump()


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


class Teacher:
    def __init__(self, *drafts):
        self.prompts, self._drafts = [], list(drafts)
        self.model = ScriptedModel(reply=lambda ms: self.reply("\n".join(m.text for m in ms)))

    def reply(self, prompt):
        self.prompts.append(prompt)
        if "Which of them act" in prompt:
            return '{"tools": ["refund", "unheard_of"]}'
        if "You review" in prompt:
            runs = [{"run": 1, "steps": [2], "cause": "It paid 5 too much."}, {"run": 99}, "?"]
            return json.dumps({"runs": runs, "lessons": ["Compare."], "advice": ["Do not idle."]})
        draft = self._drafts.pop(0) if len(self._drafts) > 1 else self._drafts[0]
        return draft if isinstance(draft, str) else json.dumps({"edits": draft})


def memory(location=None):
    return mpr.RuleMemory(location, embeddings=WordEmbeddings())


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_a_rule_is_repaired_from_its_back_test_and_reported_on_tasks_kept_out():
    teacher, rules = Teacher([TOO_WIDE], [RIGHT]), memory()
    learned = mpr.learn(shop(), teacher.model, rules)
    [rule] = learned["rules"]
    assert (rule["when"], rule["failed_stopped"], rule["passed_stopped"]) == (RIGHT["when"], 20, 0)
    stored = rules.get(rule["id"])
    assert (stored.status, stored.approved, stored.record.failed_tasks) == ("advisory", False, 20)
    assert [each["text"] for each in learned["advice"]] == ["Do not idle."]
    assert (learned["tools"], learned["usage"]["calls"]) == (["refund"], 5)

    draft, repair = teacher.prompts[-2:]
    for shown in ("Never refund more", "total: e.g.", "action.about.order is {order, total}"):
        assert shown in draft
    assert "to blame: It paid 5 too much." in draft and "In a passed run" in draft
    assert "FALSE BLOCK by rule 1" in repair and "MISSED" in repair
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


@pytest.mark.parametrize(("limits", "calls"), [({}, 4), ({"repairs": 0}, 3), ({"max_calls": 3}, 3)])
def test_repairs_and_calls_are_bounded_and_what_stays_broken_is_reported(limits, calls):
    broken = [forbid("action.args.amuont > 1").model_dump(), forbid("true", "look").model_dump()]
    teacher = Teacher(broken)
    learned = mpr.learn(shop(), teacher.model, memory(), tools="^ref", **limits)
    assert len(teacher.prompts) == calls
    reasons = " ".join(each["reason"] for each in learned["rejected"])
    assert "Did you mean" in reasons and "must be one of: refund" in reasons


def test_a_reply_in_prose_loses_no_rule_and_a_short_context_gets_a_shorter_prompt(monkeypatch):
    ask = Chat.ask

    def short(chat, messages, **options):
        if sum(len(message["content"]) for message in messages) > 10_000:
            raise ContextOverflow("Too long.")
        return ask(chat, messages, **options)

    monkeypatch.setattr(Chat, "ask", short)
    learned = mpr.learn(shop(), Teacher([RIGHT, TOO_WIDE], "I give up.").model, memory())
    assert [rule["when"] for rule in learned["rules"]] == [RIGHT["when"]]


def test_a_capped_run_resumes_and_asks_nothing_twice(tmp_path):
    teacher, rules, out = Teacher([TOO_WIDE], [RIGHT]), memory(), tmp_path / "run"
    with pytest.raises(BudgetSpent, match="--out"):
        mpr.learn(shop(), teacher.model, rules, out=out, max_tokens=1)
    assert (len(teacher.prompts), rules.rules()) == (1, [])
    learned = mpr.learn(shop(), teacher.model, rules, out=out)
    version = rules.snapshot().version
    assert mpr.learn(shop(), teacher.model, rules, out=out) == learned
    assert (len(teacher.prompts), rules.snapshot().version) == (5, version)
    with pytest.raises(InputError, match="other settings: logs"):
        mpr.learn(shop()[1:], teacher.model, rules, out=out)
    with pytest.raises(InputError, match="plays no episodes"):
        run("show", out)


@pytest.mark.parametrize(
    ("logs", "options", "message"),
    [
        ([], {}, "No conversation"),
        ([logged("a", refund(1))], {}, "--score"),
        (shop(), {"tools": "("}, "--tools"),
        (shop(), {"tools": "cancel"}, "They are: look, refund"),
        (shop(), {"max_false_blocks": 5}, "0.05"),
        (shop(), {"policy": "policy.md"}, "Path"),
    ],
)
def test_bad_input_names_its_fix(logs, options, message):
    with pytest.raises(InputError, match=message):
        mpr.learn(logs, None, memory(), **options)


def test_shapes_tell_choices_from_examples_and_ids_from_fields():
    values = [{"kind": "ab"[n % 2], "cards": {f"c{n}": {"sum": n}}} for n in range(20)]
    expected = '{kind: "a" | "b", cards: {(keys such as ["c0", "c1", "c2"]): {sum: e.g. 0}}, x?: '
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


def test_with_nothing_to_find_it_says_so_and_a_dry_run_asks_and_writes_nothing(tmp_path):
    log, place = tmp_path / "log.jsonl", ("--memory", tmp_path / "rules")
    lines = [json.dumps(logged(f"r{n}", refund(5), passed=n % 2 == 0)) for n in range(20)]
    log.write_text("\n".join([*lines, "{broken"]))
    with ScriptedServer(lambda body: "{}") as server:
        model = ("--model", "scripted", "--base-url", server.url)
        dry = json.loads(run("learn", log, *place, *model, "--dry-run", "--json").stdout)
    assert (dry["min_calls"], dry["max_calls"], server.requests) == (2, 4, [])
    assert list(tmp_path.iterdir()) == [log]
    result = run("learn", log, *place)
    assert "No rule that blocks holds" in result.stdout and "line 21" in result.stderr


def test_a_dry_run_counts_a_token_for_each_character_of_a_chinese_policy(tmp_path):
    policy = tmp_path / "policy.md"
    policy.write_text("退款" * 500, encoding="utf-16")
    command = ("learn", SHOP, "--memory", tmp_path / "rules", "--model", "local", "--dry-run")
    without = json.loads(run(*command, "--json", "--no-policy").stdout)
    given = json.loads(run(*command, "--json", "--policy", policy).stdout)
    assert given["max_input_tokens"] - without["max_input_tokens"] == 1000 * given["max_calls"]


def test_example_calls_run_on_import_and_without_logs(tmp_path):
    looked = [{"name": "look", "result": {"order": 1, "total": 10}}]
    over, within = ({"args": {"order": 1, "amount": n}, "history": looked} for n in (11, 10))
    rule = {name: RIGHT[name] for name in ("text", "effect", "action", "when")}
    rules, pack = memory(), tmp_path / "pack.yaml"
    rules.write([StoredRule(id="r1", status="advisory", blocks=[Example(**over)], **rule)])
    rules.export_pack(pack)
    assert len(memory().import_pack(pack).added) == 1
    rules.write([rules.get("r1").revised("Wrong.", blocks=[Example(**within)], allows=[{}])])
    tested = mpr.backtest(None, rules)
    assert tested["examples"] == 2 and "`blocks` is allowed" in tested["broken_examples"][0]
    assert "is missing" in tested["broken_examples"][1]
    rules.export_pack(pack)
    with pytest.raises(InputError, match=r"line \d+: Example 1 under `blocks` is allowed"):
        memory().import_pack(pack)
