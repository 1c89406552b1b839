"""Cutting a win down to the steps that it needed, by replay."""

from collections.abc import Callable, Iterator, Sequence

from mpr.records import Episode, Move, Seen
from mpr.syntax import syntax_of

Replay = Callable[[str, Sequence[str]], list[Move]]
"""Plays a task's actions from the start, skipping those that are no longer on offer."""


def shorten(episode: Episode, replay: Replay) -> tuple[list[Move], int]:
    """A win without the steps that it can do without, and the steps spent on replays."""
    start = episode["start"]
    moves: list[Move] = [(step["action"], step["result"]) for step in episode["steps"]]
    asked: set[tuple[str, ...]] = set()
    spent = 0

    def wins(actions: Sequence[str]) -> bool:
        nonlocal moves, spent
        if not 0 < len(actions) < len(moves) or tuple(actions) in asked:
            return False
        asked.add(tuple(actions))
        played = replay(episode["task"], actions)
        spent += len(played)
        if won := bool(played and played[-1][1].get("won")):
            moves = played
        return won

    if not any(map(wins, _guesses(start, moves))):
        while any(map(wins, _without_stretches(moves))):
            pass
    before = None
    while before is not moves:
        before = moves
        for index in reversed(range(len(moves) - 1)):
            if index < len(moves) - 1 and not _opens_the_way(start, moves, index):
                wins([action for action, _ in moves[:index] + moves[index + 1 :]])
        if before is moves:
            any(map(wins, _without_round_trips(start, moves)))
    return moves, spent


def _offers(start: Seen, moves: Sequence[Move]) -> list[set[str]]:
    """What was on offer before each step, and after the last."""
    return [set(seen.get("actions", ())) for seen in (start, *(seen for _, seen in moves))]


def _guesses(start: Seen, moves: Sequence[Move]) -> Iterator[list[str]]:
    """The steps that made progress, each after the step that last put it on offer. Failing that,
    also after the earlier steps that changed something about its arguments."""
    if "actions" not in start:
        return
    actions, offers = [action for action, _ in moves], _offers(start, moves)
    kept = {len(moves) - 1} | {i for i, (_, seen) in enumerate(moves) if seen.get("progress")}
    for index in reversed(range(len(moves))):
        if index in kept and actions[index] not in offers[0]:
            kept.add(max((i for i in range(index) if actions[index] not in offers[i]), default=0))
    yield [actions[index] for index in sorted(kept)]

    parse = syntax_of(start.get("syntax", {})).parse
    args = [set(map(str, parse(action).args.values())) for action in actions]
    changing = [i for i in range(len(moves)) if i not in kept and offers[i] != offers[i + 1]]
    guess: list[str] = []
    for index in sorted(kept):
        if actions[index] not in offers[0]:
            related = [actions[i] for i in changing if i < index and args[i] & args[index]]
            guess += reversed(dict.fromkeys(reversed(related)))
        guess.append(actions[index])
    yield guess


def _without_stretches(moves: Sequence[Move]) -> Iterator[list[str]]:
    """Without most of one stretch between two progresses, the longest first."""
    ends = [index for index, (_, seen) in enumerate(moves) if seen.get("progress")]
    stretches = zip([0, *(end + 1 for end in ends)], [*ends, len(moves) - 1], strict=True)
    spans = [(start, end - kept) for start, end in stretches for kept in (2, 4)]
    for start, end in sorted(spans, key=lambda span: span[0] - span[1]):
        if end - start > 1:
            yield [action for action, _ in (*moves[:start], *moves[end:])]


def _without_round_trips(start: Seen, moves: Sequence[Move]) -> Iterator[list[str]]:
    """Without two steps that lead away and back again. Neither can be dropped alone if the second
    would then do something else, as "back" does."""
    offers = _offers(start, moves)
    for index in range(len(moves) - 2):
        idle = not any(seen.get("progress") for _, seen in moves[index : index + 2])
        if idle and offers[index] == offers[index + 2] != offers[index + 1]:
            yield [action for action, _ in (*moves[:index], *moves[index + 2 :])]


def _opens_the_way(start: Seen, moves: Sequence[Move], index: int) -> bool:
    """Whether the next action was first on offer after this step. Dropping this one would drop
    that one too, which has just been found to be needed."""
    (_, result), (following, then) = moves[index : index + 2]
    *earlier, offers, later = _offers(start, moves[: index + 2])
    first = following in offers and not any(following in each for each in earlier)
    # The next step may be needed only to undo this one: this one's progress, or its effect on
    # what is on offer.
    undone = result.get("progress") or (later == earlier[-1] and not then.get("progress"))
    return first and not undone
