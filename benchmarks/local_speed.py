"""Tokens a second that a local model reads, and writes for 1 to 8 callers at once.

python benchmarks/local_speed.py [--model local:HuggingFaceTB/SmolLM3-3B] [--callers 1 2 4 8]
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor

from mpr.models.chat import Chat, open_chat


def speed(chat: Chat, prompts: list[str], limit: int, counted: str) -> float:
    def ask(prompt: str) -> int:
        return chat.ask([{"role": "user", "content": prompt}], max_tokens=limit).usage[counted]

    started = time.monotonic()
    with ThreadPoolExecutor(len(prompts)) as pool:
        return sum(pool.map(ask, prompts)) / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="local:HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--callers", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--tokens", type=int, default=32, help="in each reply")
    options = parser.parse_args()
    os.environ["LLAMA_ARG_N_PARALLEL"] = str(max(options.callers))
    chat = open_chat(options.model)
    chat.warm()
    print(f"reads {speed(chat, ['a book, ' * 50], 1, 'input_tokens'):.1f}")
    stories = [f"Tell a long story about {n + 2} cats." for n in range(max(options.callers))]
    speed(chat, stories, 1, "input_tokens")  # So that reading them is not timed as writing.
    for callers in options.callers:
        written = speed(chat, stories[:callers], options.tokens, "output_tokens")
        print(f"writes {written:.1f} for {callers} at once")
    print(f"load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
