"""The views as plain text, for pipes. Lines are never wrapped or cut, so `grep` finds them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from mpr.debugger.episode_view import EpisodeView
from mpr.debugger.lines import Section, count, ending, line, logic, section, visible
from mpr.debugger.rule_view import RuleView, use_line
from mpr.debugger.run_view import RunView
from mpr.runs.folder import Row
from mpr.text import one_line

LABEL = 14
MAX_COLUMN = 48


def sections_text(sections: Iterable[Section], unfolded: bool = False) -> Iterator[str]:
    for title, lines in sections:
        if title:
            yield title
        for each in visible(lines, unfolded):
            for index, part in enumerate(each.text.split("\n")):
                yield f"  {'' if index else each.label:<{LABEL - 1}} {part}".rstrip()


def run_text(view: RunView, rows: Sequence[Row]) -> Iterator[str]:
    yield from sections_text(view.overview())
    yield ""
    cells = [
        (r["id"], r["attempt"], r["steps"], ending(r["outcome"], r["stop"]), r["task"], r["goal"])
        for r in rows
    ]
    header = ("episode", "attempt", "steps", "outcome", "task", "goal")
    yield from columns([header, *cells]) if rows else ["No episode to list."]


def episode_text(
    view: EpisodeView, step: int | None, prompts: bool, unfolded: bool
) -> Iterator[str]:
    yield f"{view.name}: {view.goal}"
    for page in range(1, view.end + 1) if step is None else [view.check(step)]:
        yield f"\n== {view.title(page)}"
        # In a whole episode, what a step saw is the result just above it.
        repeated = "Saw" if step is None and page > 1 else None
        parts = (each for each in view.page(page) if each.title != repeated)
        yield from sections_text(parts, unfolded)
        if prompts:
            yield from sections_text(view.prompts(page))


def finding_text(view: EpisodeView) -> Iterator[str]:
    return sections_text([section(f"{view.name}: {view.goal}", view.why())])


def rules_text(view: RunView) -> Iterator[str]:
    for each in view.rules.values():
        rule = each.rule
        does = one_line(logic(rule.effect, rule.action, rule.when))
        standing = f"{rule.status:<9}  {each.confidence[-1]:.2f}"
        yield f"{one_line(rule.id)}  {standing}  {one_line(rule.text)}  [{does}]"
    if not view.rules:
        yield "This run had no rules."


def rule_text(view: RunView, rule: RuleView) -> Iterator[str]:
    uses = view.uses().get(rule.rule.id, [])
    places = [section("Where", [use_line(use, view.run) for use in uses])] if uses else []
    return sections_text([*rule.sections(uses), *places])


def comparison_text(original: EpisodeView, fork: EpisodeView) -> Iterator[str]:
    """Both episodes' actions, from their first difference on."""
    first = original.first_difference(fork)
    outcomes = [
        line(name, f"{view.ending}, after {count(len(view.steps), 'step')}")
        for name, view in (("original", original), ("fork", fork))
    ]
    yield from sections_text([section(original.goal, outcomes)])
    if first is None:
        yield "\nThe fork repeats the original, step for step."
        return
    actions = ([step["action"] for step in view.steps[first - 1 :]] for view in (original, fork))
    pairs = enumerate(zip_longest(*actions, fillvalue=""), first)
    yield ""
    yield from columns([("step", "original", "fork"), *((n, a, b) for n, (a, b) in pairs)])


def columns(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), MAX_COLUMN) for column in zip(*cells, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
