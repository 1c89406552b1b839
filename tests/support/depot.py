"""Generated logs of a parcel depot, with planted mistakes and noisy verdicts."""

import random

from histories import conversation

WRITES = {"reroute", "compensate", "book_pickup"}
MISTAKES = ("guessed", "shipped", "overpaid", "twice", "late", "unchecked")
NAMES = ("ines", "omar", "wei")


def run(number, rng, tasks, slips):
    """A conversation, and its wrong call's id by the kind of mistake. Ids are `c0`, `c1` and on."""
    mistake = rng.choice(MISTAKES) if rng.random() < slips else None
    job = {"guessed": 0, "shipped": 0, "overpaid": 1, "twice": 1, "late": 2, "unchecked": 2}
    kind = job.get(mistake, rng.randrange(3))
    parcel, value = f"P{rng.randrange(10**5)}", rng.randrange(20, 400)
    street, name = f"{rng.randrange(1, 999)} Elm Road", rng.choice(NAMES)
    status = "shipped" if mistake == "shipped" else rng.choice(["held", "sorted"])
    record = {"parcel_id": parcel, "status": status, "value": value, "owner": name}
    record |= {"size": rng.choice(["small", "large"]), "weight": rng.randrange(1, 30)}
    calls = [("get_parcel", {"parcel_id": parcel}, record)]
    if kind == 0:
        address = f"{rng.randrange(1, 999)} Main Street" if mistake == "guessed" else street
        calls.append(("reroute", {"parcel_id": parcel, "address": address}))
    elif kind == 1:
        amount = value + rng.randrange(1, 50) if mistake == "overpaid" else rng.randrange(value) + 1
        calls += [("compensate", {"parcel_id": parcel, "amount": amount})] * (
            1 + (mistake == "twice")
        )
    else:
        hour = rng.randrange(18, 23) if mistake == "late" else rng.randrange(9, 18)
        if mistake != "unchecked":
            calls.append(("check_van", {}, {"van": rng.randrange(100), "free": True}))
        calls.append(("book_pickup", {"parcel_id": parcel, "at": f"2025-03-04 {hour:02}:00"}))
    # Some failures have no wrong call, and some mistakes go unnoticed.
    passed = rng.random() < (0.05 if mistake else 0.85)
    say = f"I am {name}, of {street}. Please see to parcel {parcel}."
    task = f"t{rng.randrange(tasks)}" if tasks else None
    made = conversation(f"r{number}", *calls, passed=passed, task=task, say=say)
    return made | {"time": "2025-03-03T12:00:00"}, mistake and (mistake, f"c{len(calls) - 1}")


def history(count, seed=0, tasks=30, slips=0.35):
    rng = random.Random(seed)
    return [run(number, rng, tasks, slips) for number in range(count)]
