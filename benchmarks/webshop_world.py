"""WebShop (Yao et al., 2022) as an environment, on its catalogue of 1,000 products.

It gives each page's text and the actions on offer, and no other fact: no `state`, `progress` or
`sightings`. docs/results.md says how it differs from the original, and where the data is.

It needs `bm25s`, `PyStemmer`, `rapidfuzz`, and spaCy with `en_core_web_sm`.
"""

import json
import re
import threading
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product as combinations
from pathlib import Path
from random import Random

import bm25s
import Stemmer
from rapidfuzz import fuzz, utils

import mpr
from mpr.environment import Task

PRODUCTS, ATTRIBUTES = "documents.jsonl", "items_ins_v2_1000.json"
MAX_STEPS, TEST_GOALS, HITS, PER_PAGE = 15, 500, 50, 10
SHUFFLE_SEED = 233
"""The original's, whose first 500 goals are the test."""
SAME_PHRASE = 85
DETAILS = ("description", "features")
SYNTAX = {
    "search": ["search[{query}]"],
    "open": ["open[{product}]"],
    "choose": ["choose[{option}]"],
    **{name: [name] for name in (*DETAILS, "buy", "next", "previous", "restart")},
}
INSTRUCTIONS = (
    "You are in a web shop. Buy one product that meets all of the request: its kind, attributes, "
    "options and price. `open` takes a product's id from the results, and `choose` takes one "
    "option's value from the product's page. `next` turns the page of results, `previous` goes "
    "back one page, and `restart` returns to the search box. `buy` ends the task."
)


@dataclass(frozen=True)
class Goal:
    id: str
    text: str
    product: str
    attributes: list[str]
    options: dict[str, str]
    budget: float


class Catalogue:
    """The products, their search engine, the goals and the reward."""

    def __init__(self, folder: Path) -> None:
        if missing := [name for name in (PRODUCTS, ATTRIBUTES) if not (folder / name).is_file()]:
            raise ValueError(f"{folder} lacks {missing[0]}. docs/results.md says where to get it.")
        with (folder / PRODUCTS).open(encoding="utf-8") as file:
            documents = [json.loads(line) for line in file]
        self.products = {each["id"]: each["product"] for each in documents}
        self.prices = {
            id_: round(Random(id_).uniform(each["pricing"][0], each["pricing"][:2][-1]), 2)
            for id_, each in self.products.items()
        }
        requests = json.loads((folder / ATTRIBUTES).read_bytes())
        self.goals = [goal for id_ in self.products for goal in self._goals(id_, requests[id_])]
        Random(SHUFFLE_SEED).shuffle(self.goals)
        # Neither the stemmer nor the tagger may be shared by threads.
        self._lock, self._stemmer = threading.Lock(), Stemmer.Stemmer("porter")
        self._index = bm25s.BM25(k1=0.9, b=0.4)
        self._index.index(self._terms([d["contents"] for d in documents]), show_progress=False)
        self.search, self._nouns = cache(self._search), cache(self._tag)

    def _goals(self, id_: str, request: dict) -> list[Goal]:
        """One for each combination of the product's options, under a price a little above it."""
        if not request.get("instruction_attributes"):
            return []
        above = [limit for limit in range(10, 1000, 10) if limit > self.prices[id_]][:4]
        budget = max(Random(f"{id_} budget").sample(above, 2)) if above[1:] else float("inf")
        price = f", and price lower than {budget:.2f} dollars" if above[1:] else ""
        offered, goals = dict(sorted(self.products[id_]["options"].items())), []
        for number, values in enumerate(combinations(*offered.values())):
            options = dict(zip(offered, values, strict=True))
            wanted = ", and ".join(f"{name}: {value}" for name, value in options.items())
            text = request["instruction"] + (f" with {wanted}" if wanted else "") + price
            attributes = request["instruction_attributes"]
            goals.append(Goal(f"{id_}-{number}", text, id_, attributes, options, budget))
        return goals

    def _terms(self, texts: list[str]) -> list[list[str]]:
        texts = [re.sub(r"['\u2019]s\b", "", text.lower()) for text in texts]
        word = r"\w+(?:\.\w+)*"
        with self._lock:
            return bm25s.tokenize(
                texts,
                token_pattern=word,
                stemmer=self._stemmer,
                return_ids=False,
                show_progress=False,
            )

    def _search(self, query: str) -> list[str]:
        if not (terms := self._terms([query])[0]):
            return []
        scores = dict(zip(self.products, self._index.get_scores(terms).tolist(), strict=True))
        return sorted(filter(scores.get, scores), key=lambda id_: -scores[id_])[:HITS]

    def reward(self, goal: Goal, id_: str, chosen: dict[str, str]) -> float:
        """The share of the goal's attributes, options and price that are met, times how far the
        product is of the right kind."""
        bought = self.products[id_]
        text = " ".join([bought["Title"], *bought["BulletPoints"], bought["Description"]]).lower()
        met = [
            *(each in text or _among(each, bought["Attributes"]) for each in goal.attributes),
            *(chosen.get(name) == value for name, value in goal.options.items()),
            self.prices[id_] <= goal.budget,
        ]
        return sum(met) / len(met) * self._kind_match(goal.product, id_)

    def _kind_match(self, wanted: str, bought: str) -> float:
        if wanted == bought:
            return 1.0
        nouns = self._nouns(wanted)
        shared = len(set(nouns) & set(self._nouns(bought))) / len(nouns) if nouns else 0.2
        if shared < 0.1:
            return 0.1 if shared else 0.0
        a, b = self.products[wanted], self.products[bought]
        paths = [set(map(str.strip, each["product_category"].split("\u203a"))) for each in (a, b)]
        related = a["query"] == b["query"] or len(paths[0] & paths[1]) >= 2
        return 1.0 if related or shared > 0.2 else 0.5

    def _tag(self, id_: str) -> list[str]:
        with self._lock:
            words = self._tagger(self.products[id_]["name"])
        return [word.text.lower() for word in words if word.pos_ in ("NOUN", "PROPN")]

    @cached_property
    def _tagger(self):
        import spacy  # It takes seconds, and only a purchase of another product needs it.

        return spacy.load("en_core_web_sm", exclude=["parser", "ner", "lemmatizer"])


def _among(phrase: str, others) -> bool:
    return any(
        phrase == other
        or fuzz.token_set_ratio(phrase, other, processor=utils.default_process) > SAME_PHRASE
        for other in others
    )


class WebShop:
    """`test` has 500 goals, and `train` all those whose product is in none of them.

    An actor that only picks from a list is offered one query: the request itself. With
    `own_queries`, the search page lists no action, and takes any query.
    """

    name = "webshop"
    replay_safe = True
    instructions = INSTRUCTIONS

    def __init__(self, catalogue: Catalogue, split: str, own_queries: bool = False) -> None:
        test = catalogue.goals[:TEST_GOALS]
        tested = {goal.product for goal in test}
        splits = {"test": test, "train": [g for g in catalogue.goals if g.product not in tested]}
        self.catalogue, self.own_queries, self.label = catalogue, own_queries, split
        self.goals = {goal.id: goal for goal in splits[split]}

    def tasks(self) -> list[Task]:
        return [
            Task(id=goal.id, group=f"{len(goal.options)} options", cluster=goal.product)
            for goal in self.goals.values()
        ]

    def open(self, task: str) -> "Visit":
        return Visit(self.catalogue, self.goals[task], self.own_queries)


class Visit:
    def __init__(self, catalogue: Catalogue, goal: Goal, own_queries: bool) -> None:
        self.catalogue, self.goal, self.own_queries = catalogue, goal, own_queries

    def reset(self) -> mpr.Observation:
        self.hits: list[str] | None = None
        self.page, self.product, self.detail, self.score = 0, "", "", 0.0
        self.chosen: dict[str, str] = {}
        return self._show(task=self.goal.text, syntax=SYNTAX)

    def step(self, action: str) -> mpr.Observation:
        name, _, argument = action.removesuffix("]").partition("[")
        offered = self._offered()
        if name == "search" and self.hits is None:
            self.hits, self.page = self.catalogue.search(argument), 0
        elif action not in offered:
            return self._show(f"This page has no `{action}`.", no_effect=True)
        elif name == "buy":
            self.score = self.catalogue.reward(self.goal, self.product, self.chosen)
            text = f"Thank you for your order. Your score, from 0 to 1: {self.score:.2f}"
            return mpr.Observation(text=text, actions=[], won=self.score == 1, done=True)
        elif name == "choose":
            return self._show(self._choose(argument))
        elif name == "open":
            self.product, self.chosen = argument, {}
        elif name in DETAILS:
            self.detail = name
        elif name == "restart":
            self.hits, self.product, self.detail = None, "", ""
        elif name == "next":
            self.page += 1
        elif self.detail:
            self.detail = ""
        elif self.product:
            self.product = ""
        else:
            self.page -= 1
        return self._show()

    @property
    def _item(self) -> dict:
        return self.catalogue.products[self.product]

    @property
    def _listed(self) -> list[str]:
        return self.hits[self.page * PER_PAGE :][:PER_PAGE]

    def _choose(self, value: str) -> str:
        names = [name for name, values in self._item["options"].items() if value in values]
        name = next((name for name in names if name not in self.chosen), names[0])
        self.chosen[name] = value
        return f"You have chosen {name}: {value}."

    def _offered(self) -> list[str]:
        if self.hits is None:
            return [f"search[{self.goal.text}]"]
        if self.detail:
            return ["restart", "previous"]
        if self.product:
            values = dict.fromkeys(v for each in self._item["options"].values() for v in each)
            return ["restart", "previous", *(f"choose[{v}]" for v in values), *DETAILS, "buy"]
        turns = ["previous"] if self.page else []
        turns += ["next"] if len(self.hits) > (self.page + 1) * PER_PAGE else []
        return ["restart", *turns, *(f"open[{id_}]" for id_ in self._listed)]

    def _text(self) -> str:
        if self.hits is None:
            return "The shop's search box."
        if self.detail == "description":
            return self._item["Description"] or "No description."
        if self.detail == "features":
            return "\n".join(self._item["BulletPoints"]) or "No features."
        if self.product:
            options = [f"{name}: {' | '.join(v)}" for name, v in self._item["options"].items()]
            return "\n".join([self._item["Title"], f"Price: {self._item['Price']}", *options])
        found = [self.catalogue.products[id_] for id_ in self._listed]
        lines = [f"[{each['asin']}] {each['Title']} ({each['Price']})" for each in found]
        return "\n".join([f"Page {self.page + 1} of {len(self.hits)} results", *lines])

    def _show(self, text: str = "", **fields) -> mpr.Observation:
        actions = None if self.hits is None and self.own_queries else self._offered()
        return mpr.Observation(text=text or self._text(), actions=actions, **fields)
