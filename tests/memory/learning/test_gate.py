"""The life of a rule, from a scripted distiller's proposal onwards."""

import json
from itertools import product

import pytest
from playing import STAY, WIN, edits, learned, new_memory, play, scripted
from scipy.stats import beta
from vault import Vault

from mpr import Rule, RuleMemory, build_agent
from mpr.memory.learning.audit import audit
from mpr.memory.learning.gate import Gate
from mpr.memory.learning.ledger import Ledger
from mpr.memory.rules.game_facts import Trail
from mpr.memory.rules.power import chance_above
from mpr.memory.rules.vocabulary import Vocabulary
from mpr.records import calls_of, prompts_of
from mpr.text import estimate_tokens


def lose(memory, distilled, **options):
    return play(scripted(["leave"], distilled=distilled), memory, **options)


@pytest.mark.parametrize(
    ("reflection", "problem"),
    [
        ('{"step": 9, "cause": "It left.", "lesson": "Stay."}', "step 9"),
        ("At step 4 it should have stayed.", "step 4"),
        ("It should have searched room 7 first.", "room 7"),
        ("It forgot to unlock the chest 1 before leaving.", "chest 1"),
        ("At step 1 it left, with 3 rooms unseen. It should enter room 2.", None),
    ],
)
def test_only_a_grounded_reflection_yields_a_rule(reflection, problem):
    memory = new_memory()
    episode, _ = play(scripted(["leave"], reflection, edits(STAY)), memory)
    assert problem in episode["lesson"]["ungrounded"] if problem else memory.rules()
    assert len(memory.rules()) == (0 if problem else 1)


def test_an_unknown_name_goes_back_for_one_repair():
    def distil(messages):
        repairing = "Unknown key of state `hands`" in messages[-1].content
        return edits(STAY if repairing else STAY | {"when": "state.hands == ''"})

    memory = new_memory()
    lose(memory, distil)
    assert [rule.when for rule in memory.rules()] == [STAY["when"]]


@pytest.mark.parametrize("rubbish", ["Sure!", '{"edits": 3}', '{"edits": [{"text": 7}, null]}'])
def test_rubbish_is_rejected_with_a_reason(rubbish):
    memory = new_memory()
    episode, decisions = lose(memory, rubbish)
    assert episode["outcome"] == "lost" and len(episode["lesson"]["calls"]) == 3
    assert {each["verdict"] for each in decisions} == {"rejected"} and not memory.rules()


def test_a_rule_that_applies_nowhere_waits_outside_the_prompt():
    memory = new_memory()
    lose(memory, edits({"text": "Grab the ruby.", "effect": "prefer", "action": "grab"}))
    assert memory.rules()[0].status == "candidate"
    episode, _ = play(scripted(WIN), memory)
    assert "Grab the ruby" not in str(calls_of(episode))
    assert memory.rules()[0].status == "advisory"


def test_a_rule_that_behaves_like_an_old_one_adds_to_it():
    memory = new_memory()
    lose(memory, edits(STAY))
    _, decisions = lose(memory, edits(STAY | {"text": "Other words.", "when": "'' == state.held"}))
    [rule] = memory.rules()
    assert [each["verdict"] for each in decisions] == ["merged"] and len(rule.origin) == 2


def test_the_back_test_spares_only_the_steps_that_a_win_needed():
    forbid = [{"text": f"No {n}.", "effect": "forbid", "action": n} for n in ("grab", "jump")]
    memory = new_memory()
    model = scripted(["jump", *WIN, "leave"], distilled=edits(*forbid))
    agent = build_agent(Vault(), model, memory, attempts=1)
    assert agent.invoke({"task": "ruby-0"})["won"]
    rejected, admitted = agent.invoke({"task": "opal-0"})["decisions"]
    assert rejected["verdict"] == "rejected" and "`grab ruby 1`" in rejected["reason"]
    assert [rule.action for rule in memory.rules()] == ["jump"] and admitted["rule"]


def test_wins_on_retries_promote_a_rule_and_losses_demote_it():
    memory, [rule] = new_memory(), [learned(**STAY)]
    for shift in range(3):
        moves = ["leave", f"enter room {shift + 1}", *WIN[1:]]
        model = scripted(moves, distilled=edits(STAY))
        play(model, memory, f"ruby-{shift}", attempts=2, compare=False)
        assert memory.get(rule.id).status == ("enforced" if shift == 2 else "advisory")
    promoted = memory.get(rule.id)
    assert (promoted.wins, promoted.losses, promoted.confidence) == (3, 0, 0.8)
    assert len(promoted.episodes) == 3 and promoted.actor in promoted.reason

    memory = new_memory(rule)
    for task in Vault(4).tasks():
        play(scripted(["jump"]), memory, task.id, environment=Vault(4))
    assert memory.get(rule.id).status == "advisory"
    assert "won 0 of 10 tasks" in memory.get(rule.id).reason


@pytest.mark.parametrize("op", ["retire", "revise"])
def test_a_distiller_cannot_undo_a_constraint_or_an_earned_rule(op):
    memory = new_memory(learned(effect="forbid", action="wait"))
    memory.add(Rule(text="Never jump.", effect="forbid", action="jump"))
    before = memory.rules()
    lose(memory, json.dumps({"edits": [{"op": op, "id": rule.id} | STAY for rule in before]}))
    assert [(r.action, r.status) for r in map(memory.get, (r.id for r in before))] == [
        (rule.action, "enforced") for rule in before
    ]


def test_conflicts_and_dead_rules_are_reported():
    forbid, prefer = (
        learned(effect="forbid", action="jump"),
        learned(effect="prefer", action="jump"),
    )
    never = learned(effect="forbid", action="wait", when="step > 900")
    invalid = learned(effect="forbid", action="fly")
    episode, _ = play(scripted(WIN))
    memory = new_memory(forbid, prefer, never, invalid)
    findings = audit(memory.snapshot(), Vocabulary.of(episode["start"]), [episode])
    assert {(finding.kind, finding.rule_ids) for finding in findings} == {
        ("conflict", (forbid.id, prefer.id)),
        ("never fires", (never.id,)),
        ("invalid", (invalid.id,)),
    }


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (3, 0), (4, 9), (120, 130)])
def test_the_posterior_is_the_beta_distribution(wins, losses):
    assert chance_above(0.4, wins, losses) == pytest.approx(beta.sf(0.4, wins + 1, losses + 1))


def advise(memory, text, same="yes"):
    """One loss whose distiller proposes `text`, and gives `same` when asked about a near rule."""
    lose(memory, lambda messages: edits({"text": text}) if messages[1:] else same, guidance=False)


def test_300_paraphrases_become_a_few_rules():
    openings = ["Always open", "First open", "Be sure to open", "Remember to open", "You must open"]
    things = ["a closed container", "any shut container", "the closed receptacle", "a shut box",
              "a closed cupboard", "each closed container"]  # fmt: skip
    endings = ["before taking from it", "before reaching inside", "before you take things out",
               "to get what is inside", "prior to taking an item", "so you can take from it",
               "and then take the item", "when you need its contents", "to see inside",
               "ahead of picking from it"]  # fmt: skip
    memory = RuleMemory()
    for parts in product(openings, things, endings):
        advise(memory, " ".join(parts) + ".")
    assert 1 <= len(memory.rules()) <= 5


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("Open the drawer first.", "Do not open the drawer first.", "yes"),
        ("Never take the first thing you see.", "Take the first thing you see.", "yes"),
        ("Don't revisit a room.", "Revisit a room.", "yes"),
        ("Wash the cup before you fill it.", "Wash the cup after you fill it.", "no"),
    ],
)
def test_opposites_are_never_merged(first, second, same):
    memory = RuleMemory()
    assert memory.similarity(first, second) > 0.7
    for text in (first, second):
        advise(memory, text, same)
    assert len(memory.rules()) == 2


def test_200_real_reflections_leave_the_prompt_within_its_budget(shared):
    [path] = (shared / "cases" / "reflexion").glob("*.json")
    texts = [text for task in json.loads(path.read_text()) for text in task["memory"]]
    assert len(texts) == 200
    memory, trail = RuleMemory(), Trail.of(play(scripted(WIN))[0])
    ledger = Ledger(memory.snapshot())
    gate = Gate(ledger, Vocabulary(), "model", "vault", "scripted", [trail])
    for text in texts:
        gate.admit(Rule(text=text[:600]))
    memory.write(ledger.commit.revisions)
    moves = ["enter room 2", "jump", "enter room 3", "wait", *WIN]
    last = prompts_of(calls_of(play(scripted(moves), memory, learn="off")[0]))[-1]
    lines = [line for each in last for line in each["content"].split("\n") if line[:2] == "- "]
    assert len(memory.rules()) > 100 and 0 < sum(map(estimate_tokens, lines)) <= 600
