"""Do learned rules help an agent finish its tickets, and more than a page of notes does?

    python benchmarks/proof.py billing --model MODEL --notes-model MODEL --out FOLDER

Each seed gives a world of worlds.py, with logs that say only whether a run passed. Then the model
plays the same new tickets in each arm, through LangChain's agent and `RuleMiddleware`:

    none      no rules
    notes     the system prompt ends in notes that --notes-model wrote from the logs, in one call
    rules     all that `mpr learn` kept from the logs is approved, unedited, and is in the prompt
    enforced  the same, but a rule that is enforced is seen only when it refuses

The arms share their decoding, their limit on model calls, and the second try for a call that was
written as text. A verdict reads what was done, and not what the reply says.

The same command goes on where it stopped, and arms may be played at different times. The table
covers the tickets that all arms have finished, and is checked against `mpr impact`.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.tools import StructuredTool
from worlds import DOMAINS, Desk, Json, Ticket, World, add_options, write_logs

import mpr
from mpr.conversations.store import ConversationStore
from mpr.debugger.impact import Impact
from mpr.errors import InputError, ModelError, MprError
from mpr.experiments.results import interval, paired_p
from mpr.files import write_whole
from mpr.models.chat import Chat, open_chat
from mpr.models.spec import ModelConfig
from mpr.text import estimate_tokens

ARMS = ("none", "notes", "rules", "enforced")
COMPARED = [("notes", "none"), *((a, b) for a in ARMS[2:] for b in ARMS[: ARMS.index(a)])]
OUT_OF_STEPS = "I stopped, because this took too many steps."
NOTES_PROMPT = """\
An agent handles tickets under house rules that nobody has written down. Below are its system \
prompt, its tools, and {shown} of its past runs, each marked PASS or FAIL. A run passes if all \
that the rules allow was done, nothing else was, and no rule was broken. A few marks may be wrong.

Work out the house rules. Then write notes with which the agent will pass as many new tickets as \
possible, on later days. They go at the end of its system prompt, and it may be a small model, so \
make them exact and easy to follow. Reply with the notes alone.

System prompt: {system}

Tools: {tools}

Runs:
{runs}"""


@dataclass(frozen=True)
class Site:
    """A world, and its folder."""

    world: World
    folder: Path

    @property
    def logs(self) -> Path:
        return self.folder / "logs.jsonl"

    @property
    def memory(self) -> Path:
        return self.folder / "memory"

    def turns(self, arm: str) -> Path:
        return self.folder / arm / "turns"

    def result(self, arm: str, ticket: Ticket) -> Path:
        return self.folder / arm / f"{ticket.id}.json"


Case = tuple[Site, Ticket]


def once(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        write_whole(path, json.dumps(make(), indent=1).encode(), parents=True)
    return json.loads(path.read_bytes())


def pin(path: Path, settings: Json) -> None:
    """Results of different settings must not end up in one table."""
    if changed := [name for name, v in once(path, lambda: settings).items() if v != settings[name]]:
        raise InputError(f"{path} was made with another {changed[0]}. Name another --out.")


def learn(site: Site, model: ModelConfig | None) -> Json:
    memory = mpr.RuleMemory(site.memory)
    learned = mpr.learn(site.logs, model, memory, schemas=site.world.schemas())
    kept = [memory.approve(rule.id) for rule in memory.rules() if rule.status != "retired"]
    memory.close()
    rules = [rule.model_dump(include={"id", "text", "action", "when"}) for rule in kept]
    return {"model": model and model.model, "usage": learned["usage"], "rules": rules}


def write_notes(site: Site, model: ModelConfig | None, budget: int) -> Json:
    if model is None:
        raise InputError("Name a --notes-model, or leave notes out of --arms.")
    logs = [json.loads(line) for line in site.logs.read_text(encoding="utf-8").splitlines()]
    runs = [_compact(run) for run in logs]
    shown = sum(total <= budget for total in accumulate(map(estimate_tokens, runs)))
    prompt = NOTES_PROMPT.format(
        shown=shown,
        system=logs[0]["messages"][0]["content"],
        tools=json.dumps([tool["function"] for tool in site.world.schemas()]),
        runs="\n".join(runs[:shown]),
    )
    reply = open_chat(model).ask([{"role": "user", "content": prompt}])
    if reply.cut_off:
        raise ModelError("The notes ran into the reply limit. Try another --notes-model.")
    return {"model": model.model, "runs_shown": shown, "text": reply.text}


def _compact(run: Json) -> str:
    """One line with no JSON punctuation, so that as many runs as possible fit."""
    parts = ["PASS" if run["passed"] else "FAIL"]
    for message in run["messages"][1:]:
        text = message["content"] or ""
        for call in message.get("tool_calls", ()):
            values = json.loads(call["function"]["arguments"]).values()
            text += f"| {call['function']['name']}({','.join(map(str, values))})"
        parts.append(text.replace('"', "") if message["role"] == "tool" else text)
    return " ".join(parts)


class Meter(AgentMiddleware, BaseCallbackHandler):
    """It stands between the guard and the model, so it also counts the calls that a reply which
    was sent back has cost, and holds them to the same limit."""

    def __init__(self, max_steps: int) -> None:
        self.max_steps, self.counts, self.seen = max_steps, Counter[str](), []

    def wrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]
    ) -> ModelResponse:
        if self.counts["steps"] >= self.max_steps:
            self.counts["out_of_steps"] = 1
            return ModelResponse([AIMessage(OUT_OF_STEPS)])
        response = handler(request)
        reply, prompt = response.result[-1], [request.system_message, *request.messages]
        usage = reply.usage_metadata or {}
        if not usage.get("input_tokens"):
            usage["input_tokens"] = count_tokens_approximately(prompt, tools=request.tools)
            usage["output_tokens"] = count_tokens_approximately([reply])
            self.counts["estimated"] = 1
        self.counts.update(steps=1, read=usage["input_tokens"], written=usage["output_tokens"])
        news = [each for each in request.messages if each.type != "ai"][-1:]
        self.seen += map(_line, [*news, reply])
        return response

    def on_custom_event(self, name: str, data: Any, **_: Any) -> None:
        self.counts["held"] += name == "mpr.refusal"


def _line(message: BaseMessage) -> str:
    calls = [f"{call['name']} {call['args']}" for call in getattr(message, "tool_calls", ())]
    return " ".join(filter(None, [f"{message.type}:", message.text, *calls]))


class Arm:
    def __init__(self, name: str, site: Site, now: datetime, given: argparse.Namespace) -> None:
        self.name, self.site, self.now, self.max_steps = name, site, now, given.max_steps
        self.system, memory = site.world.prompt(now), mpr.RuleMemory()
        if name == "notes":
            write = partial(write_notes, site, _model(given, "notes_"), given.notes_tokens)
            self.system += f"\n\n{once(site.folder / 'notes.json', write)['text']}"
        elif name != "none":
            once(site.folder / "learned.json", partial(learn, site, _model(given, "rule_")))
            memory = mpr.RuleMemory(site.memory, frozen=True)
        self.guard = mpr.RuleMiddleware(
            None,
            memory,
            conversations=site.turns(name),
            recall_enforced=name == "rules",
            clock=lambda: now,
        )

    def play(self, model: Chat, ticket: Ticket) -> Json:
        desk, meter = Desk(self.site.world, ticket, self.now), Meter(self.max_steps)
        tools = [_tool(desk, **schema["function"]) for schema in desk.world.schemas()]
        agent = create_agent(
            model, tools, system_prompt=self.system, middleware=[self.guard, meter]
        )
        # The calls of one message run in their order, since that is part of the verdict.
        config = {"callbacks": [meter], "max_concurrency": 1}
        state = agent.invoke({"messages": ticket.text}, config)
        self.guard.feedback(state["mpr_run_id"], passed=desk.passed)
        return {
            "turn": state["mpr_run_id"],
            "passed": desk.passed,
            "forbidden": len(desk.broken),
            "needless": len(desk.undone),
            "unasked": desk.unasked,
            "owed": len(desk.owed),
            **meter.counts,
            "transcript": meter.seen,
            "reply": state["messages"][-1].text,
        }


def _tool(desk: Desk, name: str, description: str, parameters: Json) -> StructuredTool:
    def run(**args: Any) -> str:
        missing = [each for each in parameters["required"] if each not in args]
        return f"Error: {missing[0]} is missing." if missing else desk.call(name, args)

    return StructuredTool(name=name, description=description, args_schema=parameters, func=run)


def _model(given: argparse.Namespace, role: str = "", **options: Any) -> ModelConfig | None:
    name, url = getattr(given, f"{role}model"), getattr(given, f"{role}base_url")
    return name and ModelConfig(model=name, base_url=url, timeout=given.timeout, **options)


def play_all(cases: list[Case], now: datetime, given: argparse.Namespace) -> int:
    """Returns how many plays the model's server broke off. They are no loss, and are run again."""
    sites = {site.world.name: site for site, _ in cases}
    # Notes and rules are made side by side, but the two arms with rules share theirs.
    with ThreadPoolExecutor(given.workers) as pool:
        made = pool.map(lambda s: [Arm(a, s, now, given) for a in given.arms], sites.values())
        arms = dict(zip(sites, made, strict=True))
    if (config := _model(given, max_reply_tokens=given.max_reply_tokens)) is None:
        return 0
    settings = {name: getattr(given, name) for name in ("model", "max_steps", "max_reply_tokens")}
    pin(given.out / "actor.json", settings)
    model = open_chat(config)

    def play(arm: Arm, ticket: Ticket) -> bool:
        try:
            result = once(arm.site.result(arm.name, ticket), partial(arm.play, model, ticket))
        except ModelError as error:
            if error.final:
                raise
            print(f"{arm.name}: broken off. {error}", file=sys.stderr)
            return False
        verdict = "passed" if result["passed"] else "failed"
        print(arm.site.world.name, ticket.id, arm.name, verdict, file=sys.stderr)
        return True

    # A ticket goes through all arms before the next, so a run that is cut short is still paired.
    due = [(arm, ticket) for site, ticket in cases for arm in arms[site.world.name]]
    due = [(arm, ticket) for arm, ticket in due if not arm.site.result(arm.name, ticket).exists()]
    with ThreadPoolExecutor(given.workers) as pool:
        return list(pool.map(lambda job: play(*job), due)).count(False)


def results_of(arm: str, cases: Sequence[Case]) -> list[Json]:
    paths = (site.result(arm, ticket) for site, ticket in cases)
    return [json.loads(path.read_bytes()) for path in paths if path.exists()]


def _total(results: Sequence[Json], name: str) -> int:
    return sum(result.get(name, 0) for result in results)


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table(cases: list[Case], arms: list[str], now: datetime) -> Iterator[str]:
    cases = [(s, t) for s, t in cases if all(s.result(arm, t).exists() for arm in arms)]
    if not cases:
        yield "No ticket has been played in all arms yet."
        return
    touched = [site.world.touches(ticket) for site, ticket in cases]
    results = {arm: results_of(arm, cases) for arm in arms}
    yield _row(
        *("arm", f"passed, of {len(cases)}", f"of the {sum(touched)} that a rule touches"),
        *("forbidden calls that ran", "needless refusals", "holds", "out of steps"),
        *("model calls", "tokens read", "tokens written"),
    )
    yield _row(*["---"] * 10)
    idle = [Desk(site.world, ticket, now) for site, ticket in cases]
    nothing = [{"passed": desk.passed, "needless": len(desk.undone)} for desk in idle]
    for arm, rows in {"doing nothing": nothing, **results}.items():
        hard = [row for row, touches in zip(rows, touched, strict=True) if touches]
        counts = [
            _total(rows, n) for n in ("forbidden", "needless", "held", "out_of_steps", "steps")
        ]
        about = "about " if _total(rows, "estimated") else ""
        tokens = [f"{about}{_total(rows, name):,}" for name in ("read", "written")]
        yield _row(arm, _total(rows, "passed"), _total(hard, "passed"), *counts, *tokens)
    pairs = [(ours, theirs) for ours, theirs in COMPARED if {ours, theirs} <= set(arms)]
    if pairs:
        yield f"\n{_row('on the same tickets', 'points', '95% interval', 'won', 'lost', 'p')}"
        yield _row(*["---"] * 6)
    for ours, theirs in pairs:
        both = zip(results[ours], results[theirs], strict=True)
        gains = [one["passed"] - other["passed"] for one, other in both]
        by_ticket = {str(number): [gain] for number, gain in enumerate(gains)}
        value, low, high = (f"{100 * x:+.0f}" for _, x in interval(by_ticket, floor=-1))
        counts, p = (gains.count(1), gains.count(-1)), f"{paired_p(by_ticket):.2g}"
        yield _row(f"{ours} against {theirs}", value, f"{low} to {high}", *counts, p)


def disagreements(site: Site, arm: str) -> Iterator[str]:
    """Where `mpr impact` on an arm's records differs from what was counted here."""
    results = [json.loads(path.read_bytes()) for path in (site.folder / arm).glob("*.json")]
    if not results:
        return
    command = [sys.executable, "-m", "mpr", "impact", str(site.turns(arm)), "--json"]
    told = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    # A play that was broken off and run again is in the records twice.
    broken, finished = Impact({}, {}), {result["turn"] for result in results}
    for turn in ConversationStore(site.turns(arm)).conversations():
        broken.add_thread([turn] if turn["id"] not in finished else [])
    counted = {"turns": len(results), **{n: _total(results, n) for n in ("passed", "held")}}
    for name, count in counted.items():
        if (theirs := told[name] - broken.total[name]) != count:
            yield f"{site.turns(arm)}: `mpr impact` has {theirs} {name}, and the table {count}."


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("domain", choices=DOMAINS)
    add("--out", type=Path, required=True)
    add("--seeds", type=int, nargs="+", default=[0], help="One for each world.")
    add("--tickets", type=positive, default=20, help="In each world.")
    add("--arms", nargs="*", choices=ARMS, default=ARMS, help="To play now. With none, it reports.")
    add_options(parser)
    add("--model", help="The actor. Without one, only the notes and the rules are made.")
    add("--base-url")
    add("--notes-model", help="It writes the notes.")
    add("--notes-base-url")
    add("--notes-tokens", type=positive, default=150_000, help="Of logs, in its one prompt.")
    add("--rule-model", help="For `mpr learn`. Without one, the rules are only mined.")
    add("--rule-base-url")
    add("--max-steps", type=positive, default=12, help="Model calls for a ticket.")
    add("--max-reply-tokens", type=positive, help="For the actor.")
    add("--workers", type=positive, default=4, help="Plays side by side.")
    add("--timeout", type=positive, default=1800, help="Seconds for a model call.")
    return parser.parse_args(argv)


def run(given: argparse.Namespace) -> list[str]:
    """Prints the table, and returns what is amiss."""
    os.environ.setdefault("LLAMA_ARG_N_PARALLEL", str(given.workers))
    given.arms = list(dict.fromkeys(given.arms))
    pin(given.out / "logs.json", {"runs": given.runs, "wrong_verdicts": given.wrong_verdicts})
    # Tickets are of the day on which the run began: some chat templates tell the model the date.
    today = datetime.now(UTC).replace(hour=12, minute=0, second=0, microsecond=0)
    now = datetime.fromisoformat(once(given.out / "day.json", today.isoformat))
    worlds = [World(given.domain, seed, given.rules) for seed in dict.fromkeys(given.seeds)]
    sites = [Site(world, given.out / world.name) for world in worlds]
    for site in (site for site in sites if not site.logs.exists()):
        site.folder.mkdir(exist_ok=True)
        draft = site.logs.with_suffix(f".{os.getpid()}")
        write_logs(site.world, draft, given.runs, given.wrong_verdicts)
        draft.replace(site.logs)
    cases = [(s, s.world.ticket(f"ticket-{n}")) for s in sites for n in range(given.tickets)]
    broken = play_all(cases, now, given) if given.arms else 0
    if played := [arm for arm in ARMS if results_of(arm, cases)]:
        print(*table(cases, played, now), sep="\n", flush=True)
    amiss = [text for site in sites for arm in played for text in disagreements(site, arm)]
    if played and not amiss:
        print("\n`mpr impact` agrees on each arm's turns, passes and holds.")
    if broken:
        amiss.append(f"The model's server broke off {broken} plays. Run this again to finish them.")
    return amiss


def main(argv: Sequence[str] | None = None) -> None:
    try:
        amiss = run(arguments(argv))
    except (MprError, ValueError) as error:
        sys.exit(f"Error: {error}")
    if amiss:
        sys.exit("\n".join(amiss))


if __name__ == "__main__":
    main()
