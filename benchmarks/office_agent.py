"""Do rules from logs help a live agent? A model plays the office requests through create_agent.

    python benchmarks/office_agent.py WORLD --memory RULES --out FOLDER

WORLD is as in office_world.py. The rules are the active ones in RULES that concern these tools.

    none       no rules
    prompt     the rules are in the prompt
    challenge  they also hold a matching call once
    block      they also refuse it, as if a person had approved them all

Each request is tried once, and the agent sees no solution and no verdict. The same command goes
on where it stopped, and `--report` only prints. The table covers the requests that every arm with
results has finished, beside doing nothing at all.

Two things spare a model on a CPU. All the rules stand in a fixed system prompt, in place of those
that the agent recalls, so that the server can cache the prompt's start; `--recall` undoes that.
And a prompt that was answered before, in any arm, gets the same reply, whose tokens count again.
"""

import argparse
import json
import os
import random
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, SystemMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from office_world import NOW, Office, Request, World

import mpr
from mpr.conversations.holds import held_by_text
from mpr.errors import ContextOverflow, InputError, ModelError, MprError
from mpr.files import write_whole
from mpr.live.guidance import INTRODUCTION
from mpr.memory.recall.retrieval import rule_line
from mpr.models.chat import bind_model
from mpr.models.spec import ModelConfig
from mpr.records import Json
from mpr.rule import Rule, digest

ARMS = ("none", "prompt", "challenge", "block")
PROMPT = (
    f"Today is {NOW:%A, %Y-%m-%d}. Meetings must not start before 9am or end after 6pm. "
    "Carry out the request with the tools, one call at a time, and ask no questions. "
    "Write times as YYYY-MM-DD HH:MM:SS. When you are done, answer in one short sentence."
)
MAX_STEPS = 8
MAX_REPLY_TOKENS = 256
TOO_LONG = "I stopped, because the conversation grew too long."


class Thrifty(BaseChatModel):
    """A model whose replies are kept in `folder`. `system` replaces the agent's system message."""

    config: ModelConfig
    folder: Path
    system: str | None

    @property
    def _llm_type(self) -> str:
        return "thrifty"

    def bind_tools(self, tools: Sequence[Any], **options: Any) -> Any:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools])

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **given: Any
    ) -> ChatResult:
        if self.system is not None:
            messages = [SystemMessage(self.system), *messages[1:]]
        key = digest([self.config.model_dump(), given["tools"], [_shown(m) for m in messages]])
        path = self.folder / f"{key}.json"
        if not path.exists():
            try:
                reply = bind_model(self.config, given["tools"]).invoke(messages)
            except ContextOverflow:
                reply = AIMessage(TOO_LONG)
            write_whole(path, reply.model_dump_json(exclude={"id"}).encode(), parents=True)
        reply = AIMessage.model_validate_json(path.read_bytes())
        return ChatResult(generations=[ChatGeneration(message=reply)])


@dataclass
class Arm:
    name: str
    config: ModelConfig
    rules: list[Rule]
    recall: bool
    out: Path

    def __post_init__(self) -> None:
        lines = [INTRODUCTION, "<rules>", *(rule_line(r.text) for r in self.rules), "</rules>"]
        fixed = "\n".join([PROMPT, "", *lines]) if self.rules else PROMPT
        system = None if self.recall else fixed
        self.model = Thrifty(config=self.config, folder=self.out / "replies", system=system)
        self.memory = mpr.RuleMemory() if self.rules else None
        for rule in self.rules:
            self.memory.add(rule, enforce=self.name == "block")
        setup = {"model": self.config.model_dump(), "prompt": fixed, "recall": self.recall}
        setup["rules"] = [rule.model_dump() for rule in self.rules]
        path = self.out / f"{self.name}.json"
        if path.exists() and json.loads(path.read_bytes()) != setup:
            raise InputError(f"{path} has another model, prompt or rules. Name another --out.")
        write_whole(path, json.dumps(setup, indent=1).encode(), parents=True)

    def play(self, world: World, request: Request) -> Json:
        office = Office(world)
        agent = mpr.create_agent(
            self.model,
            [StructuredTool.from_function(tool, name=name) for name, tool in office.tools.items()],
            memory=self.memory,
            system_prompt=PROMPT,
            attempts=1,
            max_steps=MAX_STEPS,
            challenge=self.name == "challenge",
            clock=lambda: NOW,
        )
        # Calls of one message run in their order, since the data's order is part of the verdict.
        messages = agent.invoke({"messages": request.text}, {"max_concurrency": 1})["messages"]
        usage = [m.usage_metadata for m in messages if getattr(m, "usage_metadata", None)]
        return {
            "passed": world.passed(request, office),
            "wrong_writes": world.wrong_writes(request, office),
            "held": sum(bool(held_by_text(m.text)) for m in messages if isinstance(m, ToolMessage)),
            "tokens_in": sum(each["input_tokens"] for each in usage),
            "tokens_out": sum(each["output_tokens"] for each in usage),
            "messages": [_shown(message) for message in messages],
        }


def _shown(message: BaseMessage) -> Json:
    calls = [*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())]
    made = [{"name": call["name"], "args": call["args"]} for call in calls]
    return {"role": message.type, "text": message.text, "calls": made}


def result_path(out: Path, arm: str, request: Request) -> Path:
    return out / arm / f"{digest(request.text)[:12]}.json"


def rules_in(location: str | None, world: World) -> list[Rule]:
    if location is None:
        raise InputError("The arms with rules need --memory. `mpr learn` makes one.")
    tools = {None, *Office(world).tools}
    stored = sorted(mpr.RuleMemory(location, frozen=True).rules(), key=lambda rule: rule.id)
    stated = set(Rule.model_fields)
    rules = [Rule(**r.model_dump(include=stated)) for r in stored if r.active and r.action in tools]
    if not rules:
        raise InputError(f"{location} has no active rule for these tools. Run `mpr learn` first.")
    return rules


def play_all(world: World, requests: list[Request], arms: list[Arm], workers: int) -> int:
    """Returns how many plays the model's server broke off. They are no loss, and are run again."""

    def play(arm: Arm, request: Request) -> bool:
        try:
            result = arm.play(world, request)
        except ModelError as error:
            if error.final:
                raise
            print(f"{arm.name}: broken off. {error}", file=sys.stderr)
            return False
        path = result_path(arm.out, arm.name, request)
        write_whole(path, json.dumps(result, indent=1).encode(), parents=True)
        print(
            f"{arm.name}: {'passed' if result['passed'] else 'failed'} {path.stem}", file=sys.stderr
        )
        return True

    due = [(a, r) for a in arms for r in requests if not result_path(a.out, a.name, r).exists()]
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(lambda job: play(*job), due)).count(False)


def report(world: World, requests: list[Request], out: Path) -> str:
    done = {arm: [r for r in requests if result_path(out, arm, r).exists()] for arm in ARMS}
    arms = [arm for arm in ARMS if done[arm]]
    common = [request for request in requests if all(request in done[arm] for arm in arms)]
    idle = sum(world.passed(request, Office(world)) for request in common)
    lines = [
        f"Finished, of {len(requests)}: " + ", ".join(f"{a} {len(done[a])}" for a in ARMS) + ".",
        "",
        "| arm | requests | passed | wrong writes | calls held | tokens in | tokens out |",
        "| --- | --- | --- | --- | --- | --- | --- |",
        f"| doing nothing | {len(common)} | {idle} | 0 | 0 | 0 | 0 |",
    ]
    for arm in arms:
        results = [json.loads(result_path(out, arm, request).read_bytes()) for request in common]
        columns = ("passed", "wrong_writes", "held", "tokens_in", "tokens_out")
        sums = " | ".join(str(sum(result[name] for result in results)) for name in columns)
        lines.append(f"| {arm} | {len(common)} | {sums} |")
    return "\n".join(lines)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("world", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--memory")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--model", default="local:HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--base-url")
    parser.add_argument("--part", choices=("train", "test"), default="test")
    parser.add_argument("--limit", type=positive, help="only this many requests, in a seeded order")
    parser.add_argument("--workers", type=positive, default=4)
    parser.add_argument("--recall", action="store_true")
    parser.add_argument("--report", action="store_true")
    given = parser.parse_args(argv)
    os.environ.setdefault("LLAMA_ARG_N_PARALLEL", str(given.workers))
    config = ModelConfig(
        model=given.model, base_url=given.base_url, max_reply_tokens=MAX_REPLY_TOKENS
    )
    try:
        world = World(given.world)
        requests = [request for request in world.requests if request.part == given.part]
        random.Random(0).shuffle(requests)
        requests = requests[: given.limit]
        names = [] if given.report else dict.fromkeys(given.arms)
        rules = rules_in(given.memory, world) if set(names) - {"none"} else []
        arms = [
            Arm(n, config, [] if n == "none" else rules, given.recall, given.out) for n in names
        ]
        broken = play_all(world, requests, arms, given.workers)
    except MprError as error:
        sys.exit(str(error))
    print(report(world, requests, given.out))
    if broken:
        sys.exit(f"The model's server broke off {broken} plays. Run this again to finish them.")


if __name__ == "__main__":
    main()
