import mpr


def refund(order: int, amount: float) -> str:
    """Pay an amount back to the customer."""
    return f"Refunded ${amount:g} on order {order}."


agent = mpr.create_agent("openai:gpt-4.1-mini", [refund], memory="rules")
run = agent.invoke({"messages": "Order 7 came broken. Please refund my $900."})
agent.feedback(run["mpr_run_id"], passed=False, comment="Refunds over $500 need a manager.")
