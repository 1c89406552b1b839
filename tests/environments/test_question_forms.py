"""Made-up questions in the forms of SQuAD, HotpotQA and GSM8K, and questions with a context."""

import json

import pytest
from scripted import ScriptedModel

import mpr
from mpr.errors import InputError

STORY = "The Velm ferry opened in 1902."
ASK = "What opened in 1902?"
SPANS = ["The Velm ferry", "ferry"]
HOTPOT = {"question": ASK, "answer": SPANS[0], "type": "bridge", "level": "easy"}


def squad(*questions):
    article = {"title": "Velm", "paragraphs": [{"context": STORY, "qas": questions}]}
    return {"version": "1.1", "data": [article]}


def hub_squad(id_, spans):
    answers = {"text": spans, "answer_start": [0] * len(spans)}
    return {"id": id_, "title": "Velm", "context": STORY, "question": ASK, "answers": answers}


ANSWERED = {"id": "a", "question": ASK, "answers": [{"text": s, "answer_start": 0} for s in SPANS]}
OWN_HOTPOT = HOTPOT | {
    "_id": "a",
    "supporting_facts": [["Velm", 0]],
    "context": [["Orr", ["Orr is a hill.", " It is low."]], ["Velm", [STORY]]],
}
HUB_HOTPOT = HOTPOT | {
    "id": "a",
    "supporting_facts": {"title": ["Velm"], "sent_id": [0]},
    "context": {"title": ["Orr", "Velm"], "sentences": [["Orr is a hill."], [STORY]]},
}


def quiz(folder, *values, indent=None, **options):
    path = folder / "quiz.json"
    path.write_text("\n".join(json.dumps(value, indent=indent) for value in values))
    return mpr.QuestionFile(path, **options)


def wins(questions, answer, task=None):
    return questions.open(task or questions.tasks()[0].id).step(answer).won


@pytest.mark.parametrize(
    ("value", "indent"),
    [
        (squad(ANSWERED), None),
        (squad(ANSWERED), 2),
        (hub_squad("a", SPANS), None),
        ([OWN_HOTPOT], None),
        ([OWN_HOTPOT], 2),
        (HUB_HOTPOT, None),
    ],
)
def test_a_published_form_gives_its_context_and_is_scored_by_words(tmp_path, value, indent):
    questions = quiz(tmp_path, value, indent=indent)
    mpr.check_environment(questions)
    start = questions.open("a").reset()
    assert STORY in start.text and start.task == ASK and "supporting" not in start.text
    assert wins(questions, "a Velm  ferry.") and not wins(questions, "Velm")
    assert "unanswerable" not in questions.instructions


def test_a_question_with_no_answer_looks_like_the_others(tmp_path):
    trap = ANSWERED | {"id": "b", "answers": [], "is_impossible": True}
    own = [squad(ANSWERED, trap | {"plausible_answers": ANSWERED["answers"]})]
    for values in (own, [hub_squad("a", SPANS), hub_squad("b", [])]):
        questions = quiz(tmp_path, *values)
        assert "unanswerable" in questions.instructions
        assert questions.open("a").reset() == questions.open("b").reset()
        assert [wins(questions, "Unanswerable.", task) for task in "ab"] == [False, True]
        assert [wins(questions, "ferry", task) for task in "ab"] == [True, False]


def test_a_worked_solution_is_scored_by_its_final_number(tmp_path):
    row = {"question": "Six crates of 300?", "answer": "6*300=<<6*300=1800>>1800\n#### 1,800"}
    questions = quiz(tmp_path, row)
    for answer in ("1800", "$1,800.00", "6 * 300 = 1800.", "#### 1800", "1800 pears"):
        assert wins(questions, answer)
    for answer in ("180", "-1800", "1800.5", "1800 or 6", "many", "1,8000"):
        assert not wins(questions, answer)
    assert wins(quiz(tmp_path, row, score=lambda _, expected: expected == row["answer"]), "x")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps([OWN_HOTPOT | {"answer": None}]), "entry 1 has no `answer`.*dev set"),
        (json.dumps(squad(ANSWERED | {"answers": []})), "entry 1 has no `answer`"),
        (json.dumps(squad(ANSWERED))[:-9], "cut short"),
        (json.dumps({"data": [{"paragraphs": [{}]}]}), "as in SQuAD"),
        ("[1]", "entry 1 is not"),
        (json.dumps(HOTPOT | {"context": "x" * 200_001}), "context is over 200,000"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_scored_names_the_cause(tmp_path, text, message):
    (tmp_path / "quiz.json").write_text(text)
    with pytest.raises(InputError, match=message):
        mpr.QuestionFile(tmp_path / "quiz.json")
    with pytest.raises(InputError, match="JSON Lines"):
        mpr.QuestionFile(tmp_path / "quiz.parquet")


def test_long_cells_load_and_the_context_reaches_the_model(tmp_path):
    long = "word " * 30_000
    rows = [f"{ASK},ferry,{long}{STORY},{long}", f"{ASK},mill,A mill did.,"]
    (tmp_path / "quiz.csv").write_text("\n".join(["question,answer,Context,notes", *rows]))
    questions = mpr.QuestionFile(tmp_path / "quiz.csv")
    model = ScriptedModel(reply=lambda said: f"Action: {'ferry' if STORY in said[1].text else '?'}")
    agent = mpr.build_agent(questions, model, None)
    assert agent.invoke({"task": questions.tasks()[0].id})["won"]


def test_a_plain_file_keeps_the_ids_and_label_that_stored_runs_hold(tmp_path):
    questions = quiz(tmp_path, {"question": "Why?", "answer": "So"})
    assert (questions.tasks()[0].id, questions.label) == ("q-499f097cf704", "quiz (9d39de)")
