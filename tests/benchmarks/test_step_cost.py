"""The benchmark's stand-in for a model still fits the actor."""

import importlib

from places import ROOT
from vault import Vault

import mpr
from mpr.environment import Task


def test_a_step_is_measured(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    step_cost, vault = importlib.import_module("step_cost"), Vault(1)
    vault.instructions = vault.examples = ""
    mpr.RuleMemory(tmp_path / "rules").add(mpr.Rule(text="Look before you act."))
    tasks = [Task(id=each) if isinstance(each, str) else each for each in vault.tasks()]
    cost = step_cost.play(vault, tasks, tmp_path / "rules", tmp_path / "run", max_steps=3)
    assert cost.ms > 0 and cost.log_bytes > 0
