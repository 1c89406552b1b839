"""An agent in a process of its own. For each line of input, its scripted model looks a booking up
and cancels it, and the answer to that is printed."""

import json
import sys
from pathlib import Path

from middleware_shop import Shop, answers


def get_reservation_details(reservation_id: str) -> str:
    """Look a booking up."""
    booking = {"insurance": "no", "cabin": reservation_id, "created_at": "2024-05-01T10:00:00"}
    return json.dumps({"reservation_id": reservation_id, **booking})


def cancel_reservation(reservation_id: str) -> str:
    """Cancel a booking."""
    return "Cancelled."


if __name__ == "__main__":
    tools = [get_reservation_details, cancel_reservation]
    desk = Shop(Path(sys.argv[1]).parent, memory=sys.argv[1], tools=tools)
    for cabin in sys.stdin:
        calls = [(tool.__name__, {"reservation_id": cabin.strip()}) for tool in tools]
        print(json.dumps(answers(desk.run(*calls))[-1]), flush=True)
