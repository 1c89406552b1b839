"""One ticket in Studio's shop, played by a real model. It checks the prompts, and is no score.

python benchmarks/shop_ticket.py FOLDER "My laptop, order 1, came broken." --model NAME
"""

import argparse
from pathlib import Path

import mpr
from mpr.models.spec import ModelConfig
from mpr.studio import PROMPT, Shop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Holds the shop and its rules between tickets.")
    parser.add_argument("ticket")
    parser.add_argument("--model", required=True)
    parser.add_argument("--base-url")
    given = parser.parse_args()
    shop = Shop(given.folder / "shop.db")
    model = ModelConfig(model=given.model, base_url=given.base_url, timeout=1800)
    agent = mpr.create_agent(
        model, shop.tools, memory=given.folder / "rules", system_prompt=PROMPT, evaluator=shop.audit
    )
    for update in agent.stream({"messages": given.ticket}, stream_mode="updates"):
        for node, state in update.items():
            for message in (state or {}).get("messages", ()):
                print(f"{node}: {message.text} {getattr(message, 'tool_calls', '') or ''}")
            for key in ("mpr_recalled", "mpr_verdict", "mpr_reflection", "mpr_decisions"):
                if (state or {}).get(key):
                    print(f"{node}: {key} = {state[key]}")


if __name__ == "__main__":
    main()
