"""Workers change how long a run takes, and its result only through the size of a wave."""

import threading
import time
from random import Random

from fake_embeddings import WordEmbeddings
from faulty import played, teacher
from scripted import ScriptedModel
from vault import Vault

from mpr import RuleMemory, evaluate, train
from mpr.config import Config
from mpr.nodes.context import Context
from mpr.runs.folder import Run
from mpr.runs.runner import LocalPlayer
from mpr.settings import Settings


def model(seed=0, before=lambda: None):
    """The scripted teacher, whose seeded delays shuffle the order in which episodes end."""
    random = Random(seed)

    def reply(messages):
        before()
        time.sleep(random.uniform(0, 0.01))
        return teacher({"messages": [{"content": each.content} for each in messages]})

    return ScriptedModel(reply=reply)


def trained(out, workers, seed=0, memory=None, **options):
    memory = memory or RuleMemory(embeddings=WordEmbeddings())
    options |= {"rounds": 2, "max_steps": 6, "workers": workers, "out": out}
    return memory, train(Vault(), model(seed), memory, **options)


def test_frozen_evaluation_is_the_same_with_any_number_of_workers(tmp_path):
    memory, _ = trained(tmp_path / "train", 1)
    for workers in (1, 4, 32):
        options = {"max_steps": 6, "workers": workers, "out": tmp_path / str(workers)}
        evaluate(Vault(), model(workers), memory, **options)
    alone = played(tmp_path / "1")
    assert any(episode["rules"] for episode in alone.values())
    assert alone == played(tmp_path / "4") == played(tmp_path / "32")


def test_parallel_training_repeats_and_a_wave_sees_one_memory(tmp_path):
    first, second = (trained(tmp_path / name, 3, seed)[0] for seed, name in enumerate("ab"))
    assert first.rules() and first.snapshot().version == second.snapshot().version
    episodes = played(tmp_path / "a")
    assert episodes == played(tmp_path / "b")
    seen = [each["memory"] for _, each in sorted(episodes.items()) if each["attempt"] == 1]
    assert [len(set(seen[start : start + 3])) for start in (0, 3, 6)] == [1, 1, 1]
    assert len(set(seen)) > 1


def test_a_run_keeps_its_waves_when_it_goes_on_with_other_workers(tmp_path):
    whole, _ = trained(tmp_path / "whole", 3)
    memory, summary = trained(tmp_path / "parts", 3, max_tokens=3000)
    assert not summary.complete
    assert trained(tmp_path / "parts", 1, memory=memory)[1].complete
    assert played(tmp_path / "parts") == played(tmp_path / "whole")
    assert memory.snapshot().version == whole.snapshot().version


def test_workers_are_in_flight_together(tmp_path):
    together = threading.Barrier(9, timeout=60)
    actor = model(before=together.wait)
    assert evaluate(Vault(), actor, None, max_steps=1, workers=9, out=tmp_path).episodes == 9


def test_a_model_with_one_slot_gets_one_episode_at_a_time():
    context = Context.open(
        Config(), Settings(learn="off", max_steps=2), environment=Vault(), models={"actor": model()}
    )
    context.actor.endpoint.local = True
    jobs = ({"id": task, "task": task} for task in context.task_ids)
    next(LocalPlayer(context, workers=8)(jobs))
    assert next(jobs)["id"] == context.task_ids[1]


def test_the_log_grows_linearly_with_an_episodes_length(tmp_path):
    def size(steps):
        out, waits = tmp_path / str(steps), ScriptedModel(reply=lambda _: "Action: wait")
        evaluate(Vault(), waits, None, tasks=1, max_steps=steps, stop_when_stuck=False, out=out)
        assert [row["steps"] for row in Run(out).rows.values()] == [steps]
        return sum(file.stat().st_size for file in out.rglob("*.jsonl"))

    short, middle, long = map(size, (20, 40, 80))
    assert 1.9 < (long - middle) / (middle - short) < 2.1
