"""Question files, from their bytes to `mpr train` and `mpr eval`. The model is scripted."""

import json
import subprocess
import sys

import pytest
from scripted import ScriptedServer

import mpr
from mpr.environments import questions
from mpr.errors import InputError

CLEAN = 'question,answer\n"Half of 5, exactly?",2.50\nCapital of Perú?,Lima\n'
SEMICOLONS = "question;answer\nHalf of 5, exactly?;2.50\nCapital of Perú?;Lima\n"
JSON_LINES = (
    '{"Question": "Half of 5, exactly?", "answer": 2.50, "notes": {}}\r\n\r\n'
    '{"question": "Capital of Perú?", "answers": ["Lima"]}'
)


def saved(folder, content, name="quiz.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        SEMICOLONS.replace(";", "\t").encode("utf-16"),
        "sep=;\n" + SEMICOLONS,
        'My "quiz, week 1,\n\n' + CLEAN,
        CLEAN.replace("question,answer", " Question , ANSWER "),
        CLEAN.replace("\n", ",\n\n,,\n"),
        CLEAN + "question,answer\n",
        JSON_LINES,
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    rows = questions.read_questions(saved(tmp_path, content))
    assert [(row.text, row.answers) for row in rows] == [
        ("Half of 5, exactly?", ("2.50",)),
        ("Capital of Perú?", ("Lima",)),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("q,a\nWhy?,So\n", "no header row"),
        ("question,answer\n", "no question"),
        ("question,answer,Answer\n", "`answer` is there twice"),
        (CLEAN + "One, two?,3\n", "line 4 has more cells"),
        (CLEAN + '"Open?,yes\nShut?,no\n', "line 4: .*Close each quoted cell"),
        (CLEAN + "Why?,\n", "line 4 has no `answer`"),
        (CLEAN + "Capital of Perú?,Cusco\n", "line 4: the same question as on line 3"),
        (CLEAN + "x" * 20_001 + ",y\n", "over 20,000 characters"),
        (CLEAN.encode("cp1252"), "line 3: not UTF-8"),
        ("question,answer,split\nA?,a,train\nB?,b,\n", "line 3: no split"),
        ('{"question": "A?",\n"answer": "a"}', "line 1 is not one JSON object"),
        ('{"question": "A?", "answer": {"a": 1}}', "must be text or a number"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        mpr.QuestionFile(saved(tmp_path, content))


def test_too_many_questions_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(questions, "MAX_QUESTIONS", 1)
    with pytest.raises(InputError, match="Split it"):
        mpr.QuestionFile(saved(tmp_path, CLEAN))


def test_scoring_is_exact_unless_a_callable_says_otherwise(tmp_path):
    def wins(answer, *score):
        quiz = mpr.QuestionFile(saved(tmp_path, CLEAN), *score)
        mpr.check_environment(quiz)
        return quiz.open(quiz.tasks()[1].id).step(answer).won

    assert wins(" LIMA ") and not wins("It is Lima")
    assert wins("It is Lima", lambda answer, expected: expected in answer)
    with pytest.raises(InputError, match="True or False"):
        wins("Quito", lambda answer, expected: 0.1)


def spelling_model(body):
    """It answers in digits until a rule in its prompt says otherwise."""
    system, prompt = body["messages"][0]["content"], json.dumps(body["messages"][1:])
    if "You maintain the rules" in system:
        rule = {"op": "add", "text": "Write each sum in words.", "effect": "advise"}
        return json.dumps({"edits": [rule]})
    if "An agent lost" in system:
        return json.dumps({"step": 1, "cause": "It used digits.", "lesson": "Try words."})
    digits, words = ("11", "eleven") if "5 + 6" in prompt else ("12", "twelve")
    return f"Thought: I add them.\nAction: {words if 'in words' in prompt else digits}"


def test_the_command_line_trains_and_evaluates_and_never_shows_the_answer(tmp_path):
    rows = ["The sum 5 + 6?,ELEVEN,train", "The sum 6 + 6?,TWELVE,test"]
    saved(tmp_path, "\n".join(["question,answer,split", *rows]))

    def run(command):
        flags = f"--env quiz.csv --model scripted --base-url {server.url} --memory m --json"
        arguments = [sys.executable, "-m", "mpr", command, "--out", command, *flags.split()]
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    with ScriptedServer(spelling_model) as server:
        trained, scored = run("train"), run("eval")
    assert (trained["tasks"], trained["won_first"], trained["won"]) == (1, 0, 1)
    assert (scored["tasks"], scored["won"]) == (1, 1) and " test " in scored["label"]
    written = json.dumps(server.requests) + "".join(
        p.read_text() for p in tmp_path.rglob("*.jsonl")
    )
    assert "ELEVEN" not in written and "TWELVE" not in written


def test_a_question_has_one_id_however_its_accents_are_stored(tmp_path):
    found = []
    for accented in ("\u00e9", "e\u0301"):
        (tmp_path / "q.csv").write_text(f"question,answer\nCaf{accented}?,yes\n", encoding="utf-8")
        found.append(mpr.QuestionFile(tmp_path / "q.csv").tasks())
    assert found[0] == found[1]
