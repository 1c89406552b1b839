"""The adapter on the real engine: equal output, recorded outcomes, practice and renamed games."""

import json
import re
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from places import ROOT

from mpr.environment import Environment, traits_of
from mpr.environments.alfworld import AlfWorld
from mpr.environments.alfworld.games import GAME_FILE, TASK_TYPES, read_game
from mpr.errors import EnvironmentFault, InputError
from mpr.syntax import Syntax

RENAMER = runpy.run_path(str(ROOT / "benchmarks" / "rename_games.py"))
HEAT = "practice/test/small/pick_heat_then_place_in_recep/seed0-003"

play_stock = runpy.run_path(str(ROOT / "benchmarks/stock_engine.py"))["play_stock"]


@pytest.fixture(scope="module")
def world():
    """Holds the workers open for the whole module."""
    practice = AlfWorld.practice("test")
    practice.open(HEAT)
    yield practice
    practice.close()


def copy_game(source, root, task="split/goal/trial"):
    (root / task).mkdir(parents=True)
    return shutil.copyfile(source, root / task / GAME_FILE)


def wander(session, steps, rng):
    """Draws a verb first, so that rare ones get played, and now and then an impossible command."""
    seen, commands = [session.reset()], []
    for _ in range(steps):
        offered = seen[-1].actions
        verbs = sorted({action.split()[0] for action in offered})
        verb = rng.choices(verbs, [1 if verb in offered else 4 for verb in verbs])[0]
        command = rng.choice([action for action in offered if action.split()[0] == verb])
        commands.append(command if rng.random() > 0.08 else rng.choice(["", "Look", "open sky 1"]))
        seen.append(session.step(commands[-1]))
    return commands, [[each.text, each.actions, each.won] for each in seen]


def heat_plan(session):
    """Searches the room and wins the heating task, from observations alone."""
    start = session.reset()
    kind, target = re.search(r"(?:hot|some) (\w+) .*in (\w+)", start.task).groups()
    steps = []

    def act(command):
        steps.append((command, session.step(command)))
        return steps[-1][1]

    def visit(place):
        seen = act(f"go to {place}")
        return act(f"open {place}") if f"open {place}" in seen.actions else seen

    for place in [action[6:] for action in start.actions if action.startswith("go to ")]:
        if f"{kind} 1" in visit(place).sightings.get(place, []):
            act(f"take {kind} 1 from {place}")
            break
    visit("microwave 1")
    act(f"heat {kind} 1 with microwave 1")
    visit(f"{target} 1")
    act(f"move {kind} 1 to {target} 1")
    return steps


def test_practice_games_play_as_on_the_stock_engine(world):
    tasks = [task.id for task in world.tasks()[:6]]
    played = [wander(world.open(task), 30, Random(task)) for task in tasks]
    plan = heat_plan(world.open(HEAT))
    episodes = [(world.game_file(task), run[0]) for task, run in zip(tasks, played, strict=True)]
    *stock, win = play_stock([*episodes, (world.game_file(HEAT), [step for step, _ in plan])])
    assert [run["turns"] for run in stock] == [turns for _, turns in played]
    assert win["turns"][1:] == [[seen.text, seen.actions, seen.won] for _, seen in plan]
    assert win["turns"][-1][2]


def test_real_games_play_as_on_the_stock_engine_in_both_wordings(world, shared, tmp_path):
    real = AlfWorld(shared / "alfworld", "valid_train")
    tasks = [
        real.tasks()[0].id,
        next(t.id for t in real.tasks() if re.search("clean.*-4\\d\\d/", t.id)),
    ]
    for task in tasks:
        copy = copy_game(real.game_file(task), tmp_path / "old", task)
        copy.with_name("traj_data.json").write_text("{}")
    regrammar = runpy.run_path(str(shared / "tools" / "regrammar.py"))["regrammar"]
    regrammar(tmp_path / "old", tmp_path / "new")
    episodes, ours = [], []
    for wording, first in [
        ("old", "put {object} in/on {place}"),
        ("new", "move {object} to {place}"),
    ]:
        games = AlfWorld(tmp_path / wording, "valid_train")
        assert games.open(tasks[0]).reset().syntax["put"][0] == first
        for task in tasks:
            commands, turns = wander(games.open(task), 25, Random(wording + task))
            episodes.append((games.game_file(task), commands))
            ours.append(turns)
    assert [run["turns"] for run in play_stock(episodes)] == ours


def test_recorded_action_lists_give_their_outcomes(world, shared):
    real = AlfWorld(shared / "alfworld")
    replays = json.loads((shared / "cases" / "adapt" / "replays.json").read_text())
    assert len(replays) == 128

    def check(replay):
        session = real.open(replay["game"])
        session.reset()
        seen = [session.step(action) for action in replay["actions"]]
        outcome = any(each.won for each in seen), sum(each.no_effect for each in seen)
        assert outcome == (replay["won"], replay["no_effect"]), replay["game"]

    with ThreadPoolExecutor(3) as threads:  # Translating the games is the cost; workers share it.
        list(threads.map(check, replays))


def test_reset_gives_the_goal_and_the_syntax(world):
    start = world.open(HEAT).reset()
    assert start.text.endswith(f"Your task is to: {start.task}")
    assert start.state == {"holding": "", "holding_id": "", "at": "", "at_id": "", "treated": []}
    assert isinstance(world, Environment)
    assert traits_of(world).state_facts.keys() == start.state.keys()
    assert traits_of(world).fallback in start.actions
    assert Syntax(start.syntax).roles == {
        **{name: ["place"] for name in ("go", "open", "close")},
        **{name: ["object", "place"] for name in ("take", "put", "heat", "clean", "cool")},
        **{name: [] for name in ("look", "inventory", "help")},
        "examine": ["thing"],
        "use": ["object"],
        "slice": ["object", "tool"],
    }


def test_state_progress_and_sightings_follow_the_play(world):
    steps = heat_plan(world.open(HEAT))
    take, heat, put = [(command, seen) for command, seen in steps if seen.progress]
    thing, source = re.fullmatch("take (.+) from (.+)", take[0]).groups()
    assert thing not in take[1].sightings[source]
    assert heat[1].state == {
        "holding": thing.split()[0],
        "holding_id": thing,
        "at": "microwave",
        "at_id": "microwave 1",
        "treated": ["heat"],
    }
    assert put[1].won and put[1].done
    assert thing in put[1].sightings[put[1].state["at_id"]]
    assert (put[1].state["holding"], put[1].state["treated"]) == ("", [])
    shut = [seen for _, seen in steps if seen.text.endswith("is closed.")]
    assert shut and not any(seen.sightings for seen in shut)


@pytest.mark.parametrize("word", ["in/on", "in", "on"])
def test_any_form_of_put_works_and_a_repeat_is_no_progress(world, word):
    session = world.open(HEAT)
    *before, (last, _) = heat_plan(session)
    thing, place = re.fullmatch("move (.+) to (.+)", last).groups()
    session.reset()
    for command, _ in before:
        held = session.step(command)
    refused = session.step(f"put {thing} {word} nowhere 1")
    assert refused.no_effect and refused.state == held.state
    assert session.step(f"put {thing} {word} {place}").won
    again = session.step(f"take {thing} from {place}")
    assert (again.no_effect, again.progress, again.state["treated"]) == (False, False, ["heat"])


def test_a_renamed_game_is_won_by_the_renamed_plan(world, tmp_path):
    steps = heat_plan(world.open(HEAT))
    copy_game(world.game_file(HEAT), tmp_path / "plain")
    assert RENAMER["rename_games"](tmp_path / "plain", tmp_path / "renamed") == 1
    words = RENAMER["vocabulary"](read_game(world.game_file(HEAT)))

    def rename(value):
        return json.loads(RENAMER["rename_text"](json.dumps(value), words))

    assert len({RENAMER["nonsense"](word) for word in words}) == len(words)
    session = AlfWorld(tmp_path / "renamed", "split").open("split/goal/trial")
    start = session.reset()
    assert start.task == rename(world.open(HEAT).reset().task)
    assert not words & set(re.findall("[a-z]+", start.text + session.step("help").text))
    for command, plain in steps:
        seen = session.step(rename(command))
        assert sorted(seen.actions) == sorted(rename(plain.actions))
        assert (seen.state, seen.progress) == (rename(plain.state), plain.progress)
    assert seen.won
    with pytest.raises(InputError, match="new or empty folder"):
        RENAMER["rename_games"](tmp_path / "plain", tmp_path / "renamed")


def test_practice_sets_cover_every_type_and_size_and_are_disjoint():
    train, test = AlfWorld.practice("train"), AlfWorld.practice("test")
    assert (len(train.tasks()), len(test.tasks()), test.label) == (60, 36, "practice test")
    assert not {task.id for task in train.tasks()} & {task.id for task in test.tasks()}
    for size in ("small", "medium", "full"):
        assert {task.group for task in test.tasks() if f"/{size}/" in task.id} == set(TASK_TYPES)


def test_practice_games_are_seeded_and_a_damaged_one_is_made_again(world, tmp_path, monkeypatch):
    monkeypatch.setenv("MPR_CACHE_DIR", str(tmp_path))
    full = AlfWorld.practice("train").tasks()[16].id
    assert len(world.open(full).reset().actions) > 10
    path = world.game_file(HEAT)
    first = path.read_bytes()
    assert json.loads(first).keys() == {"pddl_domain", "grammar", "pddl_problem", "solvable"}
    path.write_bytes(first[:100])
    assert world.game_file(HEAT).read_bytes() == first
    assert world.game_file(HEAT.replace("seed0", "seed1")).read_bytes() != first


@pytest.mark.parametrize("task", ["practice/test/full/x/seed0-003", "practice/../x", "a/b/c", ""])
def test_an_unknown_practice_id_is_refused(world, task):
    with pytest.raises(InputError, match="no practice game"):
        world.open(task)


@pytest.mark.parametrize(
    ("key", "cut"), [("pddl_problem", 900), ("grammar", -40), ("pddl_domain", 9)]
)
def test_a_game_that_the_engine_cannot_load_is_named(world, tmp_path, key, cut):
    path = copy_game(world.game_file(HEAT), tmp_path)
    game = json.loads(path.read_text())
    path.write_text(json.dumps(game | {key: game[key][:cut]}))
    with pytest.raises(InputError, match=f"{re.escape(str(path))} is corrupt.*mpr data download"):
        AlfWorld(tmp_path, "split").open("split/goal/trial").reset()
    assert world.open(HEAT).reset().actions


def test_a_step_before_reset_is_refused(world):
    with pytest.raises(EnvironmentFault, match="reset"):
        world.open(HEAT).step("look")
