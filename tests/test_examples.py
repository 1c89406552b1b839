import re
import subprocess
import sys

from places import ROOT

EXAMPLES = ROOT / "examples"


def run(name, folder):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert not list(folder.iterdir()), "an example leaves nothing behind"
    return done.stdout


def test_the_subgraph_example_ships_a_wrapped_parcel(tmp_path):
    actions, reply = run("subgraph.py", tmp_path).splitlines()
    assert "wrap lamp" in actions and actions.endswith("ship lamp")
    assert reply == "Corner Shop: your lamp is on its way."


def test_the_custom_environment_gains_from_its_rules(tmp_path):
    printed = run("custom_environment.py", tmp_path)
    before, after = map(int, re.findall(r"rules: (\d+) of 8", printed))
    assert "Learned:" in printed and after > before
