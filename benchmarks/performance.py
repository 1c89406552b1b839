"""Throughput, the cost of a step, memory and start-up for games, as one Markdown table."""

import memory_use
import startup
import step_cost
import throughput
from measuring import main

if __name__ == "__main__":
    main(__doc__, throughput.measure, step_cost.measure, memory_use.measure, startup.measure)
