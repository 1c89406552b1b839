"""What a model is told in place of a result. The first words also let us tell, in any log, which
calls never ran."""

from typing import Literal

REFUSED = "Not executed."
POSTPONED = (
    "Not executed yet. A rule depends on the order of these calls, so they cannot run side by "
    "side. Read the other results, then make this call again if it is still needed."
)
CHALLENGED = (
    "Not executed yet. Calls like this one have gone wrong before, so check it against the lesson "
    "below. If it is right after all, make the same call again, and it will run."
)
REMINDER = "What your earlier call lacked has now been done. If it is still needed, make it again:"
"""It follows the result of the call that cleared the way."""


def held_by_text(result: str) -> Literal["refused", "challenged", "postponed"] | None:
    if result.startswith(CHALLENGED):
        return "challenged"
    if result.startswith(POSTPONED):
        return "postponed"
    return "refused" if result.startswith(REFUSED) else None
