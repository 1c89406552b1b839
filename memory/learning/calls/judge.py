"""Verdicts from a model, for conversations that have none."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TextIO

from typing_extensions import TypedDict

from mpr.conversations.model import REPLY, Conversation, calls_in
from mpr.memory.learning.backtest import CallTrail
from mpr.memory.learning.calls.corpus import Corpus, in_turn, texts_by
from mpr.memory.learning.calls.prompting import ROOMS, Case, Prompt, fill
from mpr.memory.learning.calls.reflect import (
    Finding,
    chars_for_one,
    finding_of,
    in_batches,
    numbered,
    text_of,
)
from mpr.memory.learning.calls.transcripts import describe_conversation
from mpr.rule import digest

SURE_ENOUGH = 0.6
"""A verdict of less confidence is not used."""
BY_SIGNS = 3
"""For each conversation that is chosen at random, this many are chosen by their signs."""
COLUMNS = ("id", "passed", "model_verdict", "confidence", "blamed", "comment", "undone")
_COMPLAINT = re.compile(
    r"(?i)\b(wrong|mistake|incorrect|not what i|already told|did(n't| not) ask|unacceptable"
    r"|ridiculous|complain\w*|frustrat\w*|disappoint\w*|manager|supervisor)\b"
)


class Judgement(Finding):
    passed: bool
    confidence: float
    undone: str


class Agreement(TypedDict):
    """Of a model's verdicts with those that the conversations had already."""

    compared: int
    agreed: int
    missed_failures: int
    false_alarms: int


@dataclass(frozen=True)
class Judge:
    corpus: Corpus
    policy: str
    acting: Sequence[str] = ()
    """The tools that change something."""

    def batches(
        self,
        count: int,
        stopped: Iterable[Collection[str]] = (),
        only_unjudged: bool = False,
    ) -> list[list[str]]:
        """What to read in `count` calls. `stopped` has, for each rule, those that it stops.
        With `only_unjudged`, it stops once all that lack a verdict have been read."""
        order = self._in_order(self.corpus.open, stopped)
        if only_unjudged:
            unjudged = [n for n, id in enumerate(order) if self.corpus.trails[id].passed is None]
            order = order[: max(unjudged, default=-1) + 1]
        return in_batches(order, lambda id: self._case(id, ROOMS[0])[1], self.policy, count)

    def prompt(self, ids: Sequence[str], room: int) -> Prompt:
        return fill("judge", (self._case(id, room) for id in ids), room, self.policy)

    def read(self, ids: Sequence[str], reply: str, shown: Sequence[str]) -> dict[str, Judgement]:
        """A conversation of which the reply gives no verdict and confidence is left out."""
        found = {}
        for id, item in numbered(reply, shown):
            passed, confidence = item.get("passed"), item.get("confidence")
            if isinstance(passed, bool) and isinstance(confidence, int | float):
                found[id] = Judgement(
                    **finding_of(item, self.corpus.conversations[id]),
                    passed=passed,
                    confidence=min(1.0, confidence / 100 if confidence > 1 else confidence),
                    undone=text_of(item, "undone"),
                )
        return found

    def _case(self, id: str, room: int) -> Case:
        conversation, chars = self.corpus.masked(id), chars_for_one(room)
        return id, describe_conversation(conversation, chars, self.acting, verdict=False)

    def _in_order(
        self, trails: Sequence[CallTrail], stopped: Iterable[Collection[str]]
    ) -> list[str]:
        """Every rule and every sign gets its turn. Every tenth has a verdict, to compare with."""
        unjudged = [trail for trail in trails if trail.passed is None]
        signs = {t.episode: _signs(self.corpus.conversations[t.episode]) for t in unjudged}
        piles = [[trail for trail in unjudged if trail.episode in ids] for ids in stopped]
        for sign in ("error", "complaint", "repeat"):
            piles.append([trail for trail in unjudged if sign in signs[trail.episode]])
        piles.append([trail for trail in unjudged if self.corpus.suspects(trail, self.acting)])
        signed = in_turn(self.corpus.varied(pile, self.acting) for pile in piles)
        by_chance = sorted(unjudged, key=lambda trail: digest(["judge", trail.episode]))
        first = iter(dict.fromkeys(trail.episode for trail in signed))
        mixed = in_turn([*[first] * BY_SIGNS, (trail.episode for trail in by_chance)])
        chosen = iter(dict.fromkeys(mixed))
        judged = (t.episode for t in trails if t.passed is not None and not t.model_judged)
        return in_turn([*[chosen] * 9, judged])


def sure(judgements: Mapping[str, Judgement]) -> dict[str, bool]:
    return {id: j["passed"] for id, j in judgements.items() if j["confidence"] >= SURE_ENOUGH}


def agreement(judgements: Mapping[str, Judgement], corpus: Corpus) -> Agreement:
    trails = ((corpus.trails[id], passed) for id, passed in sure(judgements).items())
    pairs = Counter((t.passed, p) for t, p in trails if t.passed is not None and not t.model_judged)
    return Agreement(
        compared=pairs.total(),
        agreed=pairs[True, True] + pairs[False, False],
        missed_failures=pairs[False, True],
        false_alarms=pairs[True, False],
    )


def write_rows(file: TextIO, judgements: Mapping[str, Judgement], corpus: Corpus) -> None:
    """`passed` is the cell for a person to correct, and is left empty where the model is unsure."""
    used = sure(judgements)
    for id, each in judgements.items():
        events, verdict = corpus.conversations[id]["events"], str(each["passed"]).lower()
        calls = calls_in([events[index] for index in each["events"]])
        blamed = "" if each["passed"] else calls[0]["id"] if calls else REPLY
        cells = [id, verdict if id in used else "", verdict, f"{each['confidence']:.2f}", blamed]
        csv.writer(file).writerow(map(_as_text, [*cells, each["cause"], each["undone"]]))
    file.flush()


def _as_text(cell: str) -> str:
    """A spreadsheet would run it as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _signs(conversation: Conversation) -> set[str]:
    """Cheap signs that it may have gone wrong."""
    calls = calls_in(conversation["events"])
    signs = {
        "error": "stop" in conversation or any(call["status"] != "ok" for call in calls),
        "complaint": any(map(_COMPLAINT.search, texts_by("user", conversation)[1:])),
        "repeat": len({digest([call["name"], call["args"]]) for call in calls}) < len(calls),
    }
    return {sign for sign, seen in signs.items() if seen}
