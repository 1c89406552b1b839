"""Caps on the tokens and the money that a run may spend."""

import threading

from mpr.errors import BudgetSpent, InputError
from mpr.records import Usage

# Stand-ins for a recorded call whose server reported no counts.
GUESSED_INPUT_TOKENS = 2000
GUESSED_OUTPUT_TOKENS = 200


class Budget:
    """Shared by every role and thread. Calls already in flight finish, so a cap can be overshot."""

    def __init__(self, max_tokens: int | None = None, max_cost: float | None = None) -> None:
        self.max_tokens = max_tokens
        self.max_cost = max_cost
        self.tokens = 0
        self._cost = 0.0
        self._unpriced_tokens = 0
        self._highest_price = 0.0
        self._lock = threading.Lock()

    @property
    def cost(self) -> float:
        """Usage without a cost counts at the highest price in use, never as free."""
        return self._cost + self._unpriced_tokens * self._highest_price / 1e6

    def admit(self, model: str, prices: tuple[float, float] | None) -> None:
        """Note a model's prices per million tokens. A cost cap cannot work without them."""
        if prices is None and self.max_cost is not None:
            raise InputError(
                f"A cost cap needs the price of {model}. Set input_price and output_price (per "
                "million tokens) in its role's table in mpr.toml, or use --max-tokens."
            )
        with self._lock:
            self._highest_price = max(self._highest_price, *(prices or (0, 0)))

    def spend(self, usage: Usage) -> None:
        read, written = usage["input_tokens"], usage["output_tokens"]
        tokens = usage["calls"] * GUESSED_INPUT_TOKENS if read is None else read
        tokens += usage["calls"] * GUESSED_OUTPUT_TOKENS if written is None else written
        with self._lock:
            self.tokens += tokens
            if usage["cost"] is None:
                self._unpriced_tokens += tokens
            else:
                self._cost += usage["cost"]

    def check(self) -> None:
        if self.max_tokens is not None and self.tokens >= self.max_tokens:
            raise BudgetSpent(
                f"The cap of {self.max_tokens:,} tokens is reached ({self.tokens:,} used). "
                "Raise --max-tokens (max_tokens in mpr.toml), and repeat the command to go on."
            )
        # A cap of zero still lets free models run.
        paid = self.cost > 0 or self._highest_price > 0
        if self.max_cost is not None and paid and self.cost >= self.max_cost:
            raise BudgetSpent(
                f"The cost cap of {self.max_cost:g} is reached ({self.cost:.4g} spent). "
                "Raise --max-cost (max_cost in mpr.toml), and repeat the command to go on."
            )
