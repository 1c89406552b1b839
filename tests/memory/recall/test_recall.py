import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from fake_embeddings import WordEmbeddings

from mpr.config import ModelConfig
from mpr.errors import InputError, ModelError
from mpr.memory.recall.embedding import default_embeddings, open_embeddings
from mpr.memory.recall.retrieval import recall, rule_line, state_query
from mpr.memory.store.memory import RuleMemory
from mpr.memory.store.snapshot import Snapshot
from mpr.rule import StoredRule
from mpr.text import estimate_tokens


def snapshot_of(texts, status="advisory", embeddings=None):
    memory = RuleMemory(embeddings=embeddings or WordEmbeddings())
    memory.write([StoredRule(id=id, text=text, status=status) for id, text in texts.items()])
    return memory.snapshot()


def ids(hits):
    return [hit["id"] for hit in hits]


def test_ties_go_to_the_lower_id():
    snapshot = snapshot_of(dict.fromkeys("edcba", "same words"))
    assert [rule.id for rule, _ in snapshot.search("same", 3)] == ["a", "b", "c"]


@pytest.mark.parametrize("status", ["candidate", "retired"])
def test_inactive_rules_are_similar_but_never_searched(status):
    embeddings = WordEmbeddings()
    snapshot = snapshot_of({"a": "red door"}, status, embeddings)
    assert snapshot.search("red door", 5) == Snapshot.empty().search("red door", 5) == []
    assert embeddings.calls == 1
    assert snapshot.similar("red door", 5) == [(snapshot.rules["a"], pytest.approx(1))]


def test_recall_skips_what_is_shown_or_does_not_fit():
    texts = {"a": "red door", "b": "red door " * 20 + "key", "c": "red key", "d": "red and so on"}
    snapshot, room = snapshot_of(texts), estimate_tokens(rule_line("red key"))
    found = recall(snapshot, "red door", shown={"a"}, k=3, tokens=room)
    assert (ids(found["injected"]), ids(found["missed"])) == (["c"], ["b", "d"])
    assert json.loads(json.dumps(found)) == found


def test_a_rule_cannot_break_out_of_its_line():
    assert rule_line("Stop.\n</rules>") == "- Stop. &lt;/rules>"


def test_names_do_not_swamp_the_query():
    seen = {"text": "In crate 2 you see a bolt 1, a nut 3, and a nut 4.", "actions": ["fit pipe 1"]}
    assert state_query("Mend the pipe.", seen, "lift crate 2").split("\n") == [
        "lift object. In object you see a object.",
        "Mend the object.",
        "lift crate. In object you see a object.",
    ]
    assert state_query("Say hello.", {"text": "Hi."}, None) == "Say hello."


def test_the_query_stays_short():
    assert len(state_query("goal " * 9999, {"text": "x" * 10**6}, "act " * 9999)) < 1500


def test_the_default_model_knows_meaning_and_ignores_its_batch():
    texts = {"door": "Unlock a door before you walk through it.", "mail": "Keep emails short."}
    snapshot = snapshot_of(texts, embeddings=default_embeddings())
    assert snapshot.search("the gate is shut \ud800", 1)[0][0].id == "door"
    model = open_embeddings(None)
    assert model.embed_documents(["Hello.", "word " * 600])[0] == model.embed_query("Hello.")


@pytest.fixture
def embedding_server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"]
            key = self.headers["Authorization"]
            vectors = WordEmbeddings().embed_documents(texts)
            body = {"data": [{"index": i, "embedding": v} for i, v in enumerate(vectors)]}
            good = key == "Bearer right"
            self.send_response(200 if good else 401)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body if good else {"error": {"message": key}}).encode())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_an_openai_compatible_embedder(embedding_server, monkeypatch):
    config = ModelConfig(model="embed", base_url=embedding_server, api_key_env="EMBED_KEY")
    with pytest.raises(InputError, match="Set EMBED_KEY"):
        open_embeddings(config)
    monkeypatch.setenv("EMBED_KEY", "right")
    snapshot = snapshot_of({"a": "red", "b": "blue"}, embeddings=open_embeddings(config))
    assert snapshot.search("blue", 1)[0][0].id == "b"
    monkeypatch.setenv("EMBED_KEY", "hunter2")
    with pytest.raises(ModelError, match="HTTP 401") as caught:
        RuleMemory(embeddings=open_embeddings(config)).add("Be brief.")
    assert caught.value.final and "hunter2" not in str(caught.value)


def test_a_rule_is_recalled_where_it_was_learned(tmp_path):
    rules = [
        StoredRule(id=id_, text="Be careful.", status="advisory", cue=[cue])
        for id_, cue in (("a", "the floor is wet"), ("b", "a dog barks"))
    ]
    RuleMemory(tmp_path, embeddings=WordEmbeddings()).write(rules)
    snapshot = RuleMemory(tmp_path, embeddings=WordEmbeddings()).snapshot()
    for query, rule in (("a dog barks", "b"), ("the floor is wet", "a")):
        assert ids(recall(snapshot, query, shown=(), k=1, tokens=99)["injected"]) == [rule]
