"""Each ablation still takes away what it names."""

import importlib

from places import ROOT
from playing import new_memory
from vault import Vault

import mpr


def test_without_everything_no_rule_reads_a_designed_fact(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    ablations, vault = importlib.import_module("ablations"), Vault(4)
    vault.label = "vault"

    def conditions(name):
        ablation, memory = ablations.ABLATIONS[name], new_memory()
        games = ablations.Reduced(vault, vault.tasks(), ablation.hidden)
        with ablation.applied():
            mpr.train(
                games, "lexical", memory, max_steps=8, rounds=3, trials=0, out=tmp_path / name
            )
        return " ".join(rule.when or "" for rule in memory.rules() if rule.active)

    whole = conditions("none")
    assert "recent" in whole and "state." in whole
    left = conditions("all")
    assert not any(fact in left for fact in ("recent", "state.", "repeats"))
