"""What a model is told in place of a result. The first words also let us tell, in any log, which
calls never ran."""

from typing import Literal

REFUSED = "Not executed."
UNSENT = "One more thing from the rules, before you answer."
"""For a reply. Told that something was not executed, a small model repeats its last action."""
POSTPONED = (
    "Not executed yet. A rule depends on the order of these calls, so they cannot run side by "
    "side. Read the other results, then make this call again if it is still needed."
)
CHALLENGED = (
    "Not executed yet. Calls like this one have gone wrong before, so check it against the lesson "
    "below. If it is right after all, make the same call again, and it will run."
)
REMINDER = "Your earlier call is not executed yet."
"""It follows a result that has changed what the rules say of that call."""


def held_by_text(result: str) -> Literal["refused", "challenged", "postponed"] | None:
    if result.startswith(CHALLENGED):
        return "challenged"
    if result.startswith(POSTPONED):
        return "postponed"
    return "refused" if result.startswith((REFUSED, UNSENT)) else None
