"""`mpr demo`."""


def demo() -> None:
    """Learn rules on practice games, then play unseen ones with and without them."""
