"""The live mode's conversation: show the step in hand, and ask what to do."""

from collections.abc import Callable, Iterator

from mpr.debugger.lines import Line, Section, filled, line, section
from mpr.debugger.plain import sections_text
from mpr.debugger.step_view import StepView, exchange, listing
from mpr.records import prompts_of
from mpr.rule import shown
from mpr.runs.live import Answer, Pause
from mpr.text import one_line

KEYS = "Enter runs it. Or type another action, p for the prompt, c to play on, q to stop."


def converse(pause: Pause, say: Callable[[str], None], read: Callable[[str], str]) -> Answer:
    state = pause.state
    say(f"\n== Step {len(state['steps']) + 1}: {one_line(pause.position.situation.task, 200)}")
    say("\n".join([*sections_text(_sections(pause)), KEYS]))
    while True:
        try:
            typed = read(f"{one_line(state['proposal'] or '')} > ").strip()
        except (EOFError, KeyboardInterrupt):
            return Answer("quit")
        if typed in ("", "c", "q"):
            return Answer("finish" if typed == "c" else "quit" if typed else "step")
        if typed == "p":
            say("\n".join(sections_text(_prompts(pause))) or "No model was called at this step.")
            continue
        action = pause.position.situation.syntax.parse(typed).text
        if (refusal := pause.refusal(action)) is None:
            return Answer(action=action)
        say(f"{refusal} {KEYS}")


def _sections(pause: Pause) -> list[Section]:
    state, position = pause.state, pause.position
    rules = {id_: shown(rule) for id_, rule in position.rules.items()} | state["rules"]
    view = StepView(position.situation, rules, state["recall"], state["tries"])
    return [*view.sections(), *filled(section("Rules", _rules(pause, view)))]


def _rules(pause: Pause, view: StepView) -> Iterator[Line]:
    guard = pause.position.guard
    for id_ in guard.fired:
        yield from view.explained("fired", id_, "warn")
    for id_ in guard.yielded:
        yield from view.explained("overridden", id_, "warn")
    for id_ in guard.shadowed(pause.state["proposal"] or ""):
        yield from view.explained("advised", id_, "")
    if guard.fired and guard.allowed is not None:
        yield line("allowed", listing(guard.allowed))


def _prompts(pause: Pause) -> list[Section]:
    past = [each for step in pause.state["steps"] for each in step["tries"]]
    earlier = [call for each in past for call in each["calls"]]
    calls = [call for each in pause.state["tries"] for call in each["calls"]]
    return list(map(exchange, calls, prompts_of(earlier + calls)[len(earlier) :]))
