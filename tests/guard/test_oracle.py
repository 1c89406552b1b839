"""Every way in decides as an independent oracle does. benchmarks/oracle.py plays many more."""

from agreement import Desk, oracle, plan


def test_random_conversations(tmp_path):
    desk, seeds = Desk(tmp_path), range(200)
    assert [line for seed in seeds for line in desk.disagreements(seed)] == []
    decisions = [each for seed in seeds for each in oracle(*plan(seed)[:2]).values()]
    assert 0.15 < sum(decisions) / len(decisions) < 0.85
