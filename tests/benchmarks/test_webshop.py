"""WebShop behaves as the original does, on its real catalogue."""

import importlib

import pytest
from places import ROOT

import mpr


@pytest.fixture(scope="module")
def webshop():
    for library in ("bm25s", "Stemmer", "rapidfuzz"):
        pytest.importorskip(library)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        return importlib.import_module("webshop")


@pytest.fixture(scope="module")
def catalogue(webshop, shared):
    if not (shared / "webshop").is_dir():
        pytest.skip("needs WebShop's catalogue in ../shared/webshop")
    return webshop.Catalogue(shared / "webshop")


@pytest.fixture(scope="module")
def shop(webshop, catalogue):
    return webshop.WebShop(catalogue, "train")


def at_its_product(shop):
    """A goal with two options whose product is the first hit, and a visit to its page."""
    goals = (goal for goal in shop.goals.values() if len(goal.options) == 2)
    goal = next(g for g in goals if shop.catalogue.search(g.text)[0] == g.product)
    visit = shop.open(goal.id)
    visit.step(visit.reset().actions[0])
    return goal, visit, visit.step(f"open[{goal.product}]")


def test_no_training_goal_shares_a_product_with_the_test(webshop, catalogue, shop):
    test = webshop.WebShop(catalogue, "test").tasks()
    assert (len(catalogue.goals), len(test), len(shop.tasks())) == (6910, 500, 745)
    assert not {task.cluster for task in test} & {task.cluster for task in shop.tasks()}


@pytest.mark.parametrize("chosen", [0, 1, 2])
def test_a_purchase_scores_the_share_of_the_goal_that_it_meets(shop, chosen):
    goal, visit, _ = at_its_product(shop)
    for value in list(goal.options.values())[:chosen]:
        visit.step(f"choose[{value}]")
    end, parts = visit.step("buy"), len(goal.attributes) + 3
    assert (end.done, end.won, visit.score) == (True, chosen == 2, (parts - 2 + chosen) / parts)


def test_pages_lead_back_and_give_no_fact_but_text_and_actions(shop):
    _, visit, page = at_its_product(shop)
    assert page.model_dump(exclude_defaults=True).keys() == {"text", "actions"}
    assert visit.step("features") != page and visit.step("previous") == page
    results = visit.step("previous")
    assert visit.step("next") != results and visit.step("previous") == results
    assert visit.step("buy").no_effect and visit.step("search[hat]").no_effect
    visit.step("restart")
    assert visit.step("search[]").actions == ["restart"]


def test_a_product_of_another_kind_scores_little(webshop, catalogue, shop):
    pytest.importorskip("en_core_web_sm")
    mpr.check_environment(shop)
    goal, *_ = at_its_product(shop)
    assert catalogue.reward(goal, catalogue.search("hdmi cable")[0], goal.options) < 0.1
