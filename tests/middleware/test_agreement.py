"""A rule does live what a back-test says of the same history."""

import json
import tempfile

from fake_embeddings import WordEmbeddings
from hypothesis import given, settings
from hypothesis import strategies as st
from middleware_shop import forbid
from places import ROOT
from replaying import agrees, replay

from mpr import RuleMemory
from mpr.conversations.readers import events_of
from mpr.memory.rules.call_facts import calls_of
from mpr.memory.rules.cel import condition


def test_real_conversations_under_the_airline_pack(shared, tmp_path):
    memory = RuleMemory(embeddings=WordEmbeddings())
    assert len(memory.import_pack(ROOT / "examples/packs/airline.yaml", enforce=True).added) >= 18
    lines = (shared / "logs/airline/train.jsonl").read_text().splitlines()[::20]
    calls = [c for n, x in enumerate(lines) for c in replay(json.loads(x), memory, tmp_path, n % 2)]
    assert all(agrees(live, tested) for _, live, tested in calls)
    assert 0 < sum(bool(live) for _, live, _ in calls) < len(calls) / 2


TESTS = [
    "action.args.id == 1",
    "action.args.amount * 1.5 > 4",
    "has(action.args.amount)",
    "action.about.id.open",
    "has(action.about.id)",
    "'user' in action.sources.id",
    "size(action.sources.id) == 0",
    "'read' in done",
    "'read' in action.handled",
    "last == 'write'",
    "step > 1",
    "action.repeats > 0",
    "observation.contains('open')",
    "history.exists(h, h.result.id == action.args.id)",
    "said.exists(s, s.contains('yes'))",
    "size(replies) > 1",
    "now.getHours() == 15",
]
CONDITIONS = st.recursive(
    st.sampled_from(TESTS),
    lambda inner: st.builds(
        str.format, st.sampled_from(["{} && {}", "({} || {})", "!({}) && {}"]), inner, inner
    ),
    max_leaves=3,
)
NAMES, IDS = st.sampled_from(["read", "write"]), st.sampled_from([1, 2, "a7", None])
ARGUMENTS = st.fixed_dictionaries({"id": IDS}, optional={"amount": st.sampled_from([2, 3.5, "x"])})
RESULTS = st.one_of(
    st.builds(json.dumps, st.fixed_dictionaries({"id": IDS, "open": st.booleans()})),
    st.sampled_from(["Error: no 2", "a7 is open", ""]),
)
BATCHES = st.lists(
    st.lists(st.tuples(NAMES, ARGUMENTS, RESULTS), min_size=1, max_size=2), max_size=3
)
TURNS = st.lists(
    st.tuples(st.sampled_from(["yes", "Order 1.", "a7"]), BATCHES), min_size=1, max_size=3
)


def log_of(turns):
    messages = []
    for said, batches in turns:
        messages.append({"role": "user", "content": said})
        for batch in batches:
            ids = [f"{len(messages)}-{place}" for place in range(len(batch))]
            calls = [
                {"id": id, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
                for id, (n, a, _) in zip(ids, batch, strict=True)
            ]
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            for id, (*_, result) in zip(ids, batch, strict=True):
                messages.append({"role": "tool", "tool_call_id": id, "content": result})
        messages.append({"role": "assistant", "content": "Done."})
    return {"messages": messages, "time": "2024-05-15T15:00:00-05:00"}


@settings(max_examples=40)
@given(st.lists(st.tuples(CONDITIONS, NAMES), min_size=1, max_size=2), TURNS, st.booleans())
def test_generated_rules_and_conversations(rules, turns, checkpointed):
    memory = RuleMemory(embeddings=WordEmbeddings())
    for when, action in rules:
        memory.add(forbid(when, action))
    with tempfile.TemporaryDirectory() as folder:
        calls = replay(log_of(turns), memory, folder, checkpointed)
    assert len(calls) == sum(len(batch) for _, batches in turns for batch in batches)
    assert all(agrees(live, tested) for _, live, tested in calls)


@given(st.lists(CONDITIONS, min_size=1, max_size=4), TURNS)
def test_lazy_and_shared_facts_give_what_whole_fresh_ones_give(sources, turns):
    def conversation():
        log = log_of(turns)
        return {"id": "", "events": events_of(log["messages"]), "time": log["time"]}

    for number, shared in enumerate(calls_of(conversation())):
        fresh = list(calls_of(conversation()))[number].facts
        action = {k: dict(v) if hasattr(v, "keys") else v for k, v in fresh["action"].items()}
        whole = {**fresh, "action": action}
        for source in sources:
            assert condition(source).evaluate(shared.facts) == condition(source).evaluate(whole)
