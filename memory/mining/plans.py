"""Cutting a win down to the steps that it needed, by replay."""

from collections.abc import Callable, Iterator, Sequence

from mpr.records import Episode, Move

Replay = Callable[[str, Sequence[str]], list[Move]]
"""Plays a task's actions from the start, skipping those that are no longer on offer."""


def shorten(episode: Episode, replay: Replay) -> tuple[list[Move], int]:
    """A win from which no single step can be dropped, and the steps spent on replays."""
    moves: list[Move] = [(step["action"], step["result"]) for step in episode["steps"]]
    failed: set[tuple[str, ...]] = set()
    spent = 0
    while True:
        for start, end in _cuts(moves):
            actions = tuple(action for action, _ in moves[:start] + moves[end:])
            if not actions or actions in failed:
                continue
            played = replay(episode["task"], actions)
            spent += len(played)
            if played and played[-1][1].get("won"):
                moves = played
                break
            failed.add(actions)
        else:
            return moves, spent


def _cuts(moves: Sequence[Move]) -> Iterator[tuple[int, int]]:
    """Spans to drop, longest first: most of each stretch between two progresses, then each step."""
    ends = [index for index, (_, seen) in enumerate(moves) if seen.get("progress")]
    stretches = zip([0, *(end + 1 for end in ends)], [*ends, len(moves) - 1], strict=True)
    spans = [(start, end - kept) for start, end in stretches for kept in (2, 4)]
    yield from sorted((s for s in spans if s[1] - s[0] > 1), key=lambda span: span[0] - span[1])
    yield from ((index, index + 1) for index in range(len(moves) - 1))
