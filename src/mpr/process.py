"""Settings for processes that are ours alone. A host application's are never touched."""

import gc


def collect_less_often() -> None:
    """Python looks for cycles after every 700 new objects, and now and then through all that it
    has imported. That is much of the time of starting up, and most of a stall afterwards."""
    gc.set_threshold(50_000, 10, 10)
