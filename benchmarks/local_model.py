"""Seconds a step for the local model, on a made-up prompt that grows only at its end.

python benchmarks/local_model.py [--model local] [--prefix 1000] [--steps 8]
"""

import argparse
import os

from mpr.models.chat import open_chat

CHOICES = [f"{verb} door {n}" for verb in ("open", "close", "go to", "knock on") for n in range(10)]


def scene(tokens: int) -> str:
    return "You see " + ", ".join(f"a book {n % 9}" for n in range(tokens // 5)) + "."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="local")
    parser.add_argument("--prefix", type=int, default=1000, help="tokens in the first prompt")
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    chat = open_chat(options.model)
    chat.warm()
    messages = [{"role": "user", "content": scene(options.prefix)}]
    print("step  prompt tokens  seconds")
    for step in range(options.steps + 1):
        reply = chat.ask(messages, choices=CHOICES)
        print(f"{step:4}  {reply.usage['input_tokens']:13}  {reply.seconds:7.2f}")
        messages.append({"role": "assistant", "content": reply.text})
        messages.append({"role": "user", "content": scene(115 if step % 2 else 35)})
    print(f"load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
