"""A llama.cpp grammar that admits exactly the given strings."""

import json
from collections import defaultdict
from collections.abc import Iterable


def choice_grammar(choices: Iterable[str]) -> str:
    """Choices share their first word, so the sampler tracks a few branches and not all."""
    endings = defaultdict(list)
    for choice in sorted(set(choices)):
        first, space, rest = choice.partition(" ")
        endings[first + space].append(_literal(rest))
    branches = (f"{_literal(first)} ({' | '.join(rest)})" for first, rest in endings.items())
    return "root ::= " + " | ".join(branches)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
