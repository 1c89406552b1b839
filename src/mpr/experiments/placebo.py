"""Irrelevant rules, to tell what rules say from the mere presence of text in the prompt."""

from itertools import count
from statistics import fmean

from mpr.memory.recall.retrieval import rule_line
from mpr.records import Episode
from mpr.runs.folder import Run
from mpr.text import estimate_tokens

# Model-written. They sound like lessons, and are about crafts that no task here calls for.
_LESSONS = (
    "When a melody leaps upward, let it return by small intervals in the other direction.",
    "Reef the mainsail before the wind rises, since it is harder to do so afterwards.",
    "If a sonnet's rhyme feels forced, change the earlier line and not the later one.",
    "Knit a small swatch first, and count its stitches before casting on the sleeve.",
    "Tune the lowest string first, because its tension shifts the pitch of the others.",
    "In an endgame with few pawns, bring the king toward the centre without delay.",
    "When two meanings of a word both fit, translate the one that the author used earlier.",
    "Prune roses just above an outward bud, so that the new shoot grows into free air.",
    "On a long climb, shift to a lower gear before the slope forces you to do so.",
    "Let a wash of watercolour dry fully before painting a darker shade across it.",
    "If a star is faint, gaze slightly beside it, where the eye is more sensitive.",
    "Breathe out under the water, so that each turn of the head is only for breathing in.",
)


def rule_tokens(run: Run) -> int:
    """The mean length of the rules that reached an episode's prompt."""
    return round(fmean(_injected(each) for each in run.episodes() if each["outcome"] != "error"))


def placebo_rules(tokens: int) -> list[str]:
    """Rules that take up this many tokens of a prompt, to within one word."""
    rules: list[str] = []
    for index in count():
        lap, place = divmod(index, len(_LESSONS))
        # A repeat is numbered, or the memory would merge it with its first use.
        words = (f"{lap + 1}. " * bool(lap) + _LESSONS[place]).split()
        fitting = [n for n in range(1, len(words) + 1) if _length(" ".join(words[:n])) <= tokens]
        if not fitting:
            break
        rules.append(" ".join(words[: fitting[-1]]))
        tokens -= _length(rules[-1])
    return rules


def _injected(episode: Episode) -> int:
    hits = [
        hit for step in episode["steps"] if step["recall"] for hit in step["recall"]["injected"]
    ]
    return sum(_length(episode["rules"][hit["id"]]["text"]) for hit in hits)


def _length(text: str) -> int:
    return estimate_tokens(rule_line(text))
