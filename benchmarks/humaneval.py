"""One try, plain retry and retry with reflection, on a seeded sample of OpenAI's HumanEval.

    python benchmarks/humaneval.py HumanEval.jsonl --out runs/humaneval

The evaluator runs the examples in the docstring. The hidden tests give only the final score. The
same `--out` resumes. It runs the model's code: read the warning in examples/write_code.py.
"""

import argparse
import ast
import json
import os
import random
import re
import runpy
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from scipy.stats import binomtest

import mpr
from mpr.files import write_whole
from mpr.models.budget import Budget
from mpr.models.chat import bind_model, open_chat
from mpr.models.spec import ModelConfig
from mpr.records import Json, Usage
from mpr.rule import digest

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "write_code.py"))
ARMS: dict[str, Json] = {
    "one try": {"attempts": 1},
    "plain retry": {"attempts": 3, "reflect": False},
    "retry with reflection": {"attempts": 3},
}
# How docstrings join a call to its value.
GIVES = re.compile(r"[\s#]*(?:=+>|==|=|->|➞|(?:should )?returns?)?\s*")


def examples_in(problem: Json) -> Iterator[tuple[str, str]]:
    """Each call with literal arguments that is followed by a literal, in the task's own text."""
    name, text = problem["entry_point"], problem["prompt"]
    for found in re.finditer(rf"(?<!def )\b{name}\(", text):
        call = _longest(text[found.start() :], _is_plain_call)
        rest = text[found.start() + len(call) :]
        value = _longest(rest[GIVES.match(rest).end() :], ast.literal_eval)  # type: ignore[union-attr]
        if call and value:
            yield call, value


def _longest(text: str, read: Any) -> str:
    line = text.partition("\n")[0]
    for end in reversed(range(1, len(line) + 1)):
        with suppress(SyntaxError, ValueError, TypeError):
            part = line[:end].partition(" #")[0].strip().rstrip(",")
            read(part)
            # Half of a sum, such as the 3 of `3 + 4`, is not the example's value.
            if read is _is_plain_call or not re.match(r"\s*[-+*/\w]", line[end:]):
                return part
    return ""


def _is_plain_call(text: str) -> None:
    call = ast.parse(text, mode="eval").body
    if not isinstance(call, ast.Call):
        raise ValueError(text)
    for argument in (*call.args, *(each.value for each in call.keywords)):
        ast.literal_eval(argument)


class Remembering(BaseChatModel):
    """Asks each prompt once, so that the arms share their first attempt. Each is charged for it."""

    model: Any
    folder: Path
    replies: list[Json]

    @property
    def _llm_type(self) -> str:
        return "remembering"

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        path = self.folder / f"{digest([message.text for message in messages])}.json"
        if not path.exists():
            reply = self.model.invoke(messages)
            kept = {"text": str(reply.text), **reply.usage_metadata}
            write_whole(path, json.dumps(kept).encode(), parents=True)
        self.replies.append(json.loads(path.read_bytes()))
        return ChatResult(generations=[ChatGeneration(message=AIMessage(self.replies[-1]["text"]))])


class Meter(Budget):
    """No cap. It keeps what each call used."""

    def __init__(self) -> None:
        super().__init__()
        self.usages: list[Usage] = []

    def spend(self, usage: Usage) -> None:
        self.usages.append(usage)


def play(problem: Json, arm: str, model: ModelConfig, out: Path) -> Json:
    home = out / arm.replace(" ", "-") / problem["task_id"].replace("/", "-")
    if (home / "result.json").exists():
        return dict(json.loads((home / "result.json").read_bytes()))
    shutil.rmtree(home, ignore_errors=True)
    task, tests = problem["prompt"], list(examples_in(problem))
    actor = Remembering(model=bind_model(model), folder=out / "replies", replies=[])
    meter = Meter()
    agent = mpr.create_agent(
        actor,
        system_prompt=EXAMPLE["PROMPT"],
        evaluator=EXAMPLE["judge_by"](task, tests),
        rule_model=open_chat(model, budget=meter),
        conversations=home / "conversations",
        **ARMS[arm],
    )
    answer = agent.invoke({"messages": task.strip()})["messages"][-1].text
    reflections = meter.usages
    if arm == "retry with reflection" and len(reflections) != len(actor.replies) - 1:
        raise RuntimeError(f"A reflection on {problem['task_id']} failed. Repeat the command.")
    code = f"{task}\n{EXAMPLE['code_in'](answer)}"
    hidden = [(f"check({problem['entry_point']})", "None")]
    result = {
        "examples": len(tests),
        "attempts": len(actor.replies),
        "accepted": EXAMPLE["first_failure"](code, tests) is None,
        "right": EXAMPLE["first_failure"](f"{code}\n{problem['test']}", hidden) is None,
        "read": sum(each["input_tokens"] for each in [*actor.replies, *reflections]),
        "written": sum(each["output_tokens"] for each in [*actor.replies, *reflections]),
    }
    write_whole(home / "result.json", json.dumps(result).encode(), parents=True)
    print(problem["task_id"], arm, result, flush=True)
    return result


def share(count: int, total: int) -> str:
    low, high = binomtest(count, total).proportion_ci(method="wilson") if total else (0, 1)
    return f"{count} of {total} [{100 * low:.0f}, {100 * high:.0f}]"


def report(played: list[dict[str, Json]]) -> None:
    print("| arm | right | gained, lost | attempts | tokens read | tokens written "
          "| wrong, of those accepted | right, of those rejected |")  # fmt: skip
    print("| --- " * 8 + "|")
    for arm in ARMS:
        rows = [each[arm] for each in played]
        change = [each[arm]["right"] - each["one try"]["right"] for each in played]
        accepted = [row["right"] for row in rows if row["accepted"]]
        rejected = [row["right"] for row in rows if not row["accepted"]]
        cells = [arm, share(sum(row["right"] for row in rows), len(rows))]
        cells += [f"{change.count(1)}, {change.count(-1)}"]
        cells += [f"{sum(row[key] for row in rows):,}" for key in ("attempts", "read", "written")]
        cells += [
            share(accepted.count(False), len(accepted)),
            f"{sum(rejected)} of {len(rejected)}",
        ]
        print(f"| {' | '.join(cells)} |")
    bare = sum(not each["one try"]["examples"] for each in played)
    print(f"{bare} problems had no example that could be read, so their code only had to load.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="local:HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--base-url")
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=4)
    given = parser.parse_args()
    os.environ.setdefault("LLAMA_ARG_N_PARALLEL", str(given.workers))
    model = ModelConfig(model=given.model, base_url=given.base_url, timeout=3600)
    problems = [json.loads(line) for line in given.problems.read_text().splitlines()]
    sample = random.Random(given.seed).sample(problems, given.count)

    def each_arm(problem: Json) -> dict[str, Json]:
        return {arm: play(problem, arm, model, given.out) for arm in ARMS}

    with ThreadPoolExecutor(given.workers) as pool:
        report(list(pool.map(each_arm, sample)))


if __name__ == "__main__":
    main()
