"""The second half of `agent` and of `chat`: from a judged attempt to the next one, or the end.

evaluator  -> reflector -> distiller -> commit -> review -> reset | END
Each of reflector, distiller and review is passed over when it has nothing to do.
"""

from collections.abc import Callable
from typing import Any

from langgraph.graph import END, StateGraph

Builder = StateGraph[Any, Any, Any, Any]
Test = Callable[[Any], bool]


def add_learning_edges(builder: Builder, *, distils: Test, reviews: Test, retries: Test) -> None:
    def after_reflector(state: Any) -> str:
        return "distiller" if distils(state) else "commit"

    def after_commit(state: Any) -> str:
        return "review" if reviews(state) else after_review(state)

    def after_review(state: Any) -> str:
        return "reset" if retries(state) else END

    route(builder, "reflector", after_reflector, "distiller", "commit")
    builder.add_edge("distiller", "commit")
    route(builder, "commit", after_commit, "review", "reset", END)
    route(builder, "review", after_review, "reset", END)


def route(builder: Builder, node: str, router: Callable[[Any], Any], *ends: str) -> None:
    builder.add_conditional_edges(node, router, list(ends))
