"""Mining from plans, on a tiny game of fetching and delivering."""

from random import Random

import pytest
from playing import new_memory

import mpr
from mpr.environment import traits_of
from mpr.environments.loading import Sessions
from mpr.memory.mining.exploration import explore
from mpr.memory.mining.habits import Habits
from mpr.memory.mining.miner import mine
from mpr.memory.mining.plans import shorten
from mpr.memory.rules.action_filter import ActionFilter
from mpr.memory.rules.game_facts import Situation, Trail
from mpr.memory.rules.power import Policy, in_order
from mpr.runs.folder import Run

STOCK = {"rack 1": "bolt", "bench 1": "gear", "hook 1": "rope"}
SYNTAX = {
    "walk": ["walk to {place}"],
    "lift": ["lift {object} off {place}"],
    "lay": ["lay {object} on {place}"],
    "unlock": ["unlock {place}"],
    "hum": ["hum"],
}


class Yard:
    """`2-bolt-0` asks for two bolts on one cart. The van takes nothing until it is unlocked."""

    replay_safe = True

    def __init__(self, task=None):
        if task:
            count, self.kind, _ = task.split("-")
            self.count, self.at, self.held, self.locked = int(count), "", "", True
            self.things = {place: [f"{kind} 1", f"{kind} 2"] for place, kind in STOCK.items()}
            self.things |= {"cart 1": [], "cart 2": [], "van 1": []}

    def tasks(self):
        return [f"1-{kind}-{n}" for n in range(4) for kind in STOCK.values()]

    def open(self, task):
        return Yard(task)

    def reset(self):
        return self.see(task=f"Load {self.count} {self.kind} on a cart.", syntax=SYNTAX)

    def step(self, action):
        name, *words = action.split()
        if name == "walk":
            self.at = " ".join(words[1:])
        elif name == "lift":
            self.things[self.at].remove(held := " ".join(words[:2]))
            self.held = held
        elif name == "lay":
            self.things[self.at].append(self.held)
            self.held = ""
        self.locked &= name != "unlock"
        loaded = [self.things[cart] for cart in ("cart 1", "cart 2", "van 1")]
        won = any(sum(self.kind in thing for thing in each) >= self.count for each in loaded)
        sightings = {self.at: list(self.things[self.at])} if self.at else {}
        return self.see(won=won, done=won, progress=name in ("lift", "lay"), sightings=sightings)

    def see(self, **fields):
        actions = ["hum", *(f"walk to {place}" for place in self.things if place != self.at)]
        if self.at == "van 1" and self.locked:
            actions.append("unlock van 1")
        elif self.held:
            actions.append(f"lay {self.held} on {self.at}")
        else:
            actions += [f"lift {thing} off {self.at}" for thing in self.things.get(self.at, ())]
        return mpr.Observation(text=self.at, actions=actions, state={"held": self.held}, **fields)


REPLAY = Sessions(Yard(), traits_of(Yard())).replay


def start_of(task):
    return Yard(task).reset().model_dump()


def trail(task, actions):
    return Trail.walk(task, task, start_of(task), REPLAY(task, actions))


def delivery(kind, number=1, cart="cart 1"):
    [place] = [place for place in STOCK if STOCK[place] == kind]
    thing = f"{kind} {number}"
    return [
        f"walk to {place}",
        f"lift {thing} off {place}",
        f"walk to {cart}",
        f"lay {thing} on {cart}",
    ]


def learned(*more):
    plans, habits = [*more], Habits()
    for task in Yard().tasks():
        kind = task.split("-")[1]
        plans.append(trail(task, delivery(kind)))
        habits.note(trail(task, [*(f"walk to {place}" for place in STOCK), "hum", "hum"]))
    for plan in plans:
        habits.note(plan)
    return mine(plans, habits), plans, habits


def allowed(rules, task, actions):
    situation = Situation.at_start(start_of(task))
    for move in REPLAY(task, actions):
        situation = situation.after(*move)
    return ActionFilter(Policy(enforced=in_order(rules)), situation).allowed


def shortened(actions):
    steps = [{"action": a, "result": seen} for a, seen in REPLAY("1-bolt-0", actions)]
    moves, spent = shorten(
        {"task": "1-bolt-0", "start": start_of("1-bolt-0"), "steps": steps}, REPLAY
    )
    return [action for action, _ in moves], spent


def test_a_long_search_is_cut_for_fewer_steps_than_it_took():
    search = ["walk to hook 1", "hum", "walk to bench 1", "hum"] * 5
    plan, spent = shortened([*search, *delivery("bolt")])
    assert plan == delivery("bolt") and spent < len(search) / 2


def test_progress_that_was_undone_is_cut():
    detour = ["walk to hook 1", "lift rope 1 off hook 1", "lay rope 1 on hook 1"]
    assert shortened([*detour, *delivery("bolt")])[0] == delivery("bolt")


def test_a_step_and_its_undoing_are_cut_though_neither_is_progress():
    doors = {"bare": {"get": "held"}, "held": {"stow": "stowed", "use": "end"}, "end": {}}
    doors["stowed"] = {"unstow": "held"}

    def replay(task, actions):
        at, moves = "bare", []
        for action in actions:
            if action in doors[at]:
                at = doors[at][action]
                seen = {"text": at, "actions": list(doors[at]), "progress": action == "get"}
                moves.append((action, seen | {"won": at == "end"}))
        return moves

    steps = [{"action": a, "result": r} for a, r in replay("", ["get", "stow", "unstow", "use"])]
    win = {"task": "", "start": {"text": "bare", "actions": ["get"]}, "steps": steps}
    assert [action for action, _ in shorten(win, replay)[0]] == ["get", "use"]


def test_a_step_that_the_search_happened_to_take_moves_to_where_it_is_needed():
    *there, lay = delivery("bolt", cart="van 1")
    plan, _ = shortened(["walk to van 1", "unlock van 1", "walk to hook 1", *there, lay])
    assert plan == [*there, "unlock van 1", lay]


def test_a_rule_does_not_undo_a_delivery_though_no_plan_went_on_after_one():
    rules, *_ = learned()
    assert allowed(rules, "2-bolt-0", delivery("bolt")) == ["walk to rack 1"]


def test_one_plan_settles_which_of_two_like_places_to_return_to():
    first, second = delivery("gear", 1, "cart 2"), delivery("gear", 2, "cart 2")
    assert len(allowed(learned()[0], "2-gear-0", first + second[:2])) == 2
    rules, *_ = learned(trail("2-bolt-0", delivery("bolt", 1) + delivery("bolt", 2)))
    assert allowed(rules, "2-gear-0", first + second[:2]) == ["walk to cart 2"]


def test_one_plan_that_repeats_itself_teaches_no_order_and_leaves_no_loop():
    *there, lay = delivery("bolt")
    stray = trail("1-bolt-7", [*there, "walk to cart 2", "walk to cart 1", lay])
    rules, *_ = learned(stray)
    prefers = [rule for rule in rules if rule.effect == "prefer"]
    assert all("!action.recent" in r.when or "action.repeats == 0" in r.when for r in prefers)
    assert not any("action.recent" in (r.when or "") for r in learned()[0] if r.effect == "prefer")
    # The gate rejects the ban on repeats, since that plan breaks it.
    wandered = [*there, "walk to cart 2", "walk to hook 1"]
    assert not {"walk to cart 1", "walk to cart 2"} & set(allowed(prefers, "1-bolt-0", wandered))


@pytest.mark.parametrize(("place", "kind"), STOCK.items())
def test_a_thing_is_looked_for_where_any_task_saw_its_kind(place, kind):
    assert allowed(learned()[0], f"1-{kind}-9", []) == [f"walk to {place}"]


def test_a_retry_does_not_look_for_an_action_that_its_task_has_no_place_for():
    rules, plans, habits = learned()
    habits.note(trail("1-bolt-0", ["walk to van 1", "hum"]))

    def sought(task):
        retries = (explore(rules, plans, habits, task, "", Random(n)) for n in range(20))
        return {rule.action for each in retries for rule in each if rule.id == "explore-new"}

    assert sought("1-bolt-0") == {"unlock"}
    habits.met["1-bolt-0"].remove("van")
    assert not sought("1-bolt-0")


def test_a_retry_can_win_when_all_plans_end_with_what_its_own_task_begins_with():
    *_, habits = learned()
    lifts = [trail(task, delivery(task.split("-")[1])[:2]) for task in Yard().tasks()]
    rules, won = mine(lifts, habits), 0
    for seed in range(10):
        retry = explore(rules, lifts, habits, "1-bolt-0", "Lay a bolt on a cart.", Random(seed))
        actions = []
        for _ in range(4):
            actions.append(allowed(retry, "1-bolt-0", actions)[-1])
        won += REPLAY("1-bolt-0", actions)[-1][1].get("won", False)
    assert won >= 5


def test_a_guess_that_won_nothing_in_a_round_is_mostly_given_up():
    *_, habits = learned()

    def guessed(task):
        attempts = (explore([], [], habits, task, "", Random(n)) for n in range(40))
        return sum(any(rule.id == "explore-named-lift" for rule in each) for each in attempts)

    assert guessed("1-bolt-9") > 20 > 2 * guessed("1-bolt-0")


def test_fixed_templates_are_built_in_and_the_list_has_its_trial_at_the_end(tmp_path):
    memory = new_memory()
    mpr.train(Yard(), "lexical", memory, max_steps=10, out=tmp_path / "run")
    sources = {rule.when: rule.source for rule in memory.rules()}
    built_in = {when for when, source in sources.items() if source == "built-in"}
    assert built_in == {"action.recent", "action.repeats == 0", "size(action.leads) > 0"}
    assert set(sources.values()) == {"built-in", "mined"}
    memory.export_pack(tmp_path / "pack.yaml")
    assert "source: built-in" in (tmp_path / "pack.yaml").read_text()
    new_memory().import_pack(tmp_path / "pack.yaml")

    rows = list(Run(tmp_path / "run").rows.values())
    kinds = [row["kind"] for row in rows]
    assert max(row["attempt"] for row in rows) > 1 and "trial" in kinds and kinds == sorted(kinds)


class Kiosk:
    """Order a drink from the first of four stalls. Nothing but the verdict shows what a `pick` did,
    and `back` leads to wherever one came from."""

    replay_safe = True
    DRINKS = ("tea", "green tea", "milk", "oat milk", "juice 2", "juice 3")

    def __init__(self, task=None, count=24):
        self.task, self.count, self.path, self.picked = task, count, [], ""

    def tasks(self):
        return [f"{self.DRINKS[n % 6]}/{self.count}-{n}" for n in range(self.count)]

    def open(self, task):
        return Kiosk(task)

    def reset(self):
        syntax = {"visit": ["visit {stall}"], "pick": ["pick {drink}"]}
        syntax |= {name: [name] for name in ("back", "menu", "order")}
        return self.see(task=f"Get me some {self.task.split('/')[0]}.", syntax=syntax)

    def step(self, action):
        name, _, argument = action.partition(" ")
        if name == "order":
            won = self.path == [self.stalls[0]] and self.picked == self.task.split("/")[0]
            return mpr.Observation(text="Ordered.", actions=[], done=True, won=won)
        if name == "pick":
            self.picked = argument
        else:
            self.path = self.path[:-1] if name == "back" else [*self.path, action]
        return self.see()

    @property
    def stalls(self):
        return [f"visit s{n}" for n in Random(self.task).sample(range(1000), 4)]

    def see(self, **fields):
        counter = ["back", "menu", "order", *(f"pick {drink}" for drink in self.DRINKS)]
        actions = [self.stalls, counter, ["back"]][len(self.path)]
        return mpr.Observation(text=" > ".join(self.path), actions=actions, **fields)


@pytest.mark.parametrize("drink", Kiosk.DRINKS)
def test_a_task_quotes_only_the_whole_and_longest_argument(drink):
    kiosk = Kiosk(f"{drink}/0")
    situation = Situation.at_start(kiosk.reset().model_dump())
    assert [situation.about(action)["position"] for action in kiosk.stalls] == [0, 1, 2, 3]
    situation = situation.after(kiosk.stalls[0], kiosk.step(kiosk.stalls[0]).model_dump())
    assert [a for a in situation.offered if situation.about(a)["quoted"]] == [f"pick {drink}"]


def test_a_round_trip_is_cut_though_its_second_step_would_work_alone():
    replay, task = Sessions(Kiosk(), traits_of(Kiosk())).replay, "tea/0"
    visit = Kiosk(task).stalls[0]
    moves = replay(task, [visit, "menu", "back", "pick tea", "order"])
    steps = [{"action": action, "result": seen} for action, seen in moves]
    win = {"task": task, "start": Kiosk(task).reset().model_dump(), "steps": steps}
    assert [action for action, _ in shorten(win, replay)[0]] == [visit, "pick tea", "order"]


def test_rules_are_mined_where_only_the_verdict_shows_an_effect(tmp_path):
    memory = new_memory()
    mpr.train(Kiosk(), "lexical", memory, max_steps=8, trials=30, out=tmp_path / "train")
    assert mpr.evaluate(Kiosk(count=12), "lexical", memory, out=tmp_path / "test").won == 12
