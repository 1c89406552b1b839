"""What an evaluator or a check says of an attempt."""

from typing import NamedTuple

import numpy as np

from mpr.errors import InputError
from mpr.text import with_article


class Verdict(NamedTuple):
    passed: bool
    comment: str = ""


def read_verdict(value: object, who: str) -> Verdict | None:
    """None is no verdict. `who` begins the error's sentence, as in "The evaluator"."""
    match value:
        case None:
            return None
        case bool() | np.bool_():
            return Verdict(bool(value))
        case (bool() | np.bool_() as passed, str() | None as comment):
            return Verdict(bool(passed), comment or "")
    raise InputError(
        f"{who} returned {with_article(type(value).__name__)}, which is not a verdict. "
        'Return True, False or (False, "what went wrong").'
    )
