import pytest
from fake_embeddings import WordEmbeddings
from hypothesis import given
from hypothesis import strategies as st
from places import SAMPLES

from mpr.errors import InputError
from mpr.memory.rules.vocabulary import Vocabulary
from mpr.memory.store import packs
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.packs import FIELDS, read_pack
from mpr.rule import Example, StoredRule, rule_id

SAMPLE = SAMPLES / "pack-v1.yaml"
TEXT = SAMPLE.read_text()
HEAD = "format: 1\nrules:\n  - text: Fine.\n  - text: Second.\n"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("packs") / "pack.yaml"


def empty():
    return RuleMemory(embeddings=WordEmbeddings())


def carried(memory):
    return [rule.model_dump(include=set(FIELDS)) for rule in memory.rules()]


def test_the_format_1_sample_only_advises_until_asked():
    memory = empty()
    assert len(memory.import_pack(SAMPLE).added) == 3
    assert {(rule.status, rule.approved) for rule in memory.rules()} == {("advisory", False)}
    assert len(memory.import_pack(SAMPLE, enforce=True).enforced) == 2
    enforced = {(r.action, r.priority, r.actor, r.approved) for r in memory.rules("enforced")}
    assert enforced == {("refund", 0, "", True), ("lookup", 5, "lexical", True)}
    assert len(memory.import_pack(SAMPLE, enforce=True).kept) == 3


def test_an_import_does_not_revive_what_a_person_retired():
    memory = empty()
    for rule in memory.import_pack(SAMPLE).added:
        memory.retire(rule.id)
    memory.import_pack(SAMPLE, enforce=True)
    assert len(memory.rules("retired")) == 3


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("text:", "Text:").replace("rules:", "RULES:").encode(),
        TEXT.replace("forbid", "Forbid").replace("format: 1", 'format: "1"').encode(),
        f"---\n# Ours\n{TEXT}\n\n...\n".encode(),
    ],
)
def test_a_pack_as_people_save_it(file, data):
    file.write_bytes(data)
    assert read_pack(file).rules == read_pack(SAMPLE).rules


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: A pack starts"),
        (f"```yaml\n{HEAD}```", "line 1: .*code fence"),
        ("rules: []", "line 1: .*format: 3"),
        ("format: 4\nnew: x", "line 1: .*Upgrade"),
        ("format: 1\nrules: x", "line 2: Put the rules"),
        (HEAD + "    efect: forbid", "line 5: .*Did you mean `effect`"),
        (HEAD + "    effect: ban", "line 5: `effect` is not valid"),
        (HEAD + "    priority: high", "line 5: `priority`"),
        (HEAD + "    text: Third.", "line 5: .*twice"),
        (HEAD + "    action: refund", "line 4: .*needs an `effect:`"),
        (HEAD + "    effect: forbid", "line 4: .*needs an action"),
        (HEAD + "    when: !('a' in done)", "line 5: .*double quotes"),
        (HEAD + "    when: !action.recent", "line 5: .*double quotes"),
        (HEAD + "    when: ! action.recent", "line 5: .*double quotes"),
        (HEAD + "    when: 'a' in done", "line 5: .*double quotes"),
        (HEAD + "  - text: Note: this.", "line 5: .*double quotes"),
        (HEAD + "\teffect: forbid", "line 5: .*tab"),
        (HEAD + "    effect: forbid\n    when: stpe > 1", "line 6: Unknown fact"),
        (
            HEAD + "    effect: forbid\n    action: fly\n    when: step > 1",
            "line 6: Unknown action",
        ),
        (HEAD + "  - text: " + "x" * 601, "line 5: `text`"),
        (HEAD + "  - text: \x07", "line 5: .*control character"),
        (HEAD + "---\n" + HEAD, "line 5: A second document"),
        ("a: &a [x, x]\nb: [*a, *a]", "line 1: Anchors"),
        ("a: !!python/object:os.getcwd []", "line 1: .*tag"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("#" * (packs.MAX_BYTES + 1), "over the limit", id="large"),
    ],
)
def test_a_fault_names_its_line_and_imports_nothing(file, text, message):
    file.write_text(text)
    memory = empty()
    with pytest.raises(InputError, match=message):
        memory.import_pack(file, vocabulary=Vocabulary({"refund": []}))
    assert memory.rules() == []


def test_too_many_rules(monkeypatch):
    monkeypatch.setattr(packs, "MAX_RULES", 2)
    with pytest.raises(InputError, match="line 14: Over 2 rules"):
        read_pack(SAMPLE)


def test_export_to_a_missing_folder(tmp_path):
    with pytest.raises(InputError, match="folder that exists"):
        empty().export_pack(tmp_path / "no" / "pack.yaml")


awkward = st.sampled_from(
    ["no", "null", "~", "1.10", "a: b", "- x", "# c", "!x", "'", "a\n b", "="]
)
words = st.one_of(awkward, st.text(min_size=1, max_size=30)).filter(str.strip)


@st.composite
def stored_rules(draw):
    effect = draw(st.sampled_from(["advise", "forbid", "prefer"]))
    logic = effect != "advise"
    rule = StoredRule(
        id="",
        text=draw(words),
        effect=effect,
        action=draw(words) if logic else None,
        when=draw(st.sampled_from([None, "!('a' in done)", 'last == "x #y"'])) if logic else None,
        priority=draw(st.integers(-9, 9)),
        source=draw(st.sampled_from(["model", "mined", "user"])),
        status=draw(st.sampled_from(["candidate", "advisory", "enforced"][: 2 + logic])),
        environment=draw(words | st.just("")),
        actor=draw(words | st.just("")),
    )
    return rule.model_copy(update={"id": rule_id(rule)})


@given(st.lists(stored_rules(), max_size=4, unique_by=lambda r: r.action or r.effect), words)
def test_export_then_import_changes_nothing(file, rules, description):
    memory, other = empty(), empty()
    memory.write(rules)
    before = memory.snapshot()
    memory.export_pack(file, description)
    memory.import_pack(file)
    other.import_pack(file, enforce=True)
    assert memory.snapshot() is before
    assert carried(other) == carried(memory)
    assert read_pack(file).description == description


@given(
    st.integers(0, len(TEXT)), st.integers(0, 9), st.text("\n\t :-!&*[]{}'\"\\#%?|>Uué", max_size=6)
)
def test_any_damage_gives_rules_or_a_line(file, start, length, junk):
    file.write_text(TEXT[:start] + junk + TEXT[start + length :])
    try:
        assert len(read_pack(file).rules) <= 3
    except InputError as error:
        assert ", line " in str(error)


def test_the_format_2_sample_has_examples_with_json_types():
    pack = read_pack(SAMPLES / "pack-v2.yaml")
    [example] = pack.rules[0].blocks
    args = {"amount": 100.5, "orderId": "007", "rush": True, "coupon": None, "insured": "no"}
    assert (pack.name, pack.rules[0].effect, example.args) == ("shop", "ask", args)
    assert example.history[0].result == {"items": [{"price": 100.5}]}
    assert example.now.isoformat() == "2025-03-01T09:30:00+01:00"
    assert [each.tool for each in pack.rules[0].allows] == [None, "lookup"]


@pytest.mark.parametrize("number", [1, 2, 3])
def test_a_pack_of_any_format_is_exported_whole_in_the_newest(file, number):
    def stated(path):
        fields = {*FIELDS, "blocks", "allows"}
        return {rule.id: rule.model_dump(include=fields) for rule in read_pack(path).rules}

    memory, sample = empty(), SAMPLES / f"pack-v{number}.yaml"
    memory.import_pack(sample, enforce=True)
    memory.export_pack(file)
    assert file.read_text().startswith("format: 3\n") and stated(file) == stated(sample)


def test_the_format_3_sample_names_several_tools_and_the_reply():
    several, reply = read_pack(SAMPLES / "pack-v3.yaml").rules
    assert several.actions == ("refund", "cancel") and several.passage.startswith("Agents")
    assert reply.actions == ("(reply)",)


texts = awkward | st.sampled_from(["7", "true", "Null", "aB"]) | st.text(max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | texts,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=5,
)


@given(st.dictionaries(texts, values, max_size=3), st.none() | st.datetimes())
def test_examples_come_back_from_an_export_as_they_were(file, args, now):
    example = Example(args=args, now=now, history=[{"name": "a", "result": args}], said=["7"])
    rule = StoredRule(id="a", text="No.", effect="forbid", action="a", allows=[example])
    packs.write_pack(file, [rule])
    assert repr(read_pack(file).rules[0].allows) == repr((example,))


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ("{args: {}}", "is a list"),
        ("[refund]", "with the keys"),
        ("[{amount: 5}]", "Unknown key `amount`"),
        ("[{args: [5]}]", "`args` is not valid"),
        ("[{args: {zip: 007}}]", "a number or text"),
        ("[{args: {a: 1e999}}]", "a number or text"),
        ("['{args']", "one JSON object"),
        ("""['{"args": {"a": [NaN]}}']""", "is not valid"),
        ("[{now: 2025}]", "`now` is not valid"),
        ("[{said: hello}]", "`said` is not valid.*list"),
        ("[{history: [{args: {}}]}]", "`history.0.name`"),
        ("[{args: {}}]", "needs a `tool:`"),
    ],
)
def test_a_bad_example_names_its_line(file, examples, message):
    file.write_text(f"{HEAD}    effect: ask\n    when: step > 1\n    blocks: {examples}")
    with pytest.raises(InputError, match=f"line 7: .*{message}"):
        read_pack(file)
