"""A whole agent on the Anthropic SDK. The model gets one tool, run_python, and yours are inside it.

pip install anthropic
ANTHROPIC_API_KEY=... python examples/anthropic_loop.py "What did March's orders come to in USD?"
"""

import datetime
import sys
from typing import Literal, TypedDict

import anthropic

from toolcell import Sandbox

MODEL = "claude-sonnet-5-6"
MAX_TURNS = 10


class Order(TypedDict):
    day: datetime.date
    amount: float
    currency: Literal["EUR", "GBP"]


ORDERS = [
    Order(day=datetime.date(2026, 2, 27), amount=75.0, currency="EUR"),
    Order(day=datetime.date(2026, 3, 2), amount=200.0, currency="EUR"),
    Order(day=datetime.date(2026, 3, 19), amount=40.0, currency="GBP"),
]


def get_orders(first: datetime.date, last: datetime.date) -> list[Order]:
    """Return the orders of these days, both included. The shop opened in 2026."""
    return [order for order in ORDERS if first <= order["day"] <= last]


def get_rate(currency: Literal["EUR", "GBP"]) -> float:
    """Return what one unit of a currency is worth in USD."""
    return {"EUR": 1.1, "GBP": 1.25}[currency]


def answer(question: str) -> str:
    client, tools, state = anthropic.Anthropic(), [get_orders, get_rate], None
    messages = [{"role": "user", "content": question}]
    with Sandbox.local() as box:
        run_python = box.tool_definition(tools, keep_state=True)
        for _ in range(MAX_TURNS):
            reply = client.messages.create(
                model=MODEL, max_tokens=8192, tools=[run_python], messages=messages
            )
            if reply.stop_reason == "end_turn":
                return "".join(block.text for block in reply.content if block.type == "text")
            if reply.stop_reason != "tool_use":
                sys.exit(f"The model stopped early: {reply.stop_reason}")
            results = []
            for use in (block for block in reply.content if block.type == "tool_use"):
                result = box.run(use.input["code"], tools, state=state, keep_state=True)
                state = result.state
                outcome = {"content": result.text(), "is_error": not result.ok}
                results.append({"type": "tool_result", "tool_use_id": use.id, **outcome})
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})
    sys.exit(f"No answer after {MAX_TURNS} turns")


if __name__ == "__main__":
    print(answer(" ".join(sys.argv[1:]) or "What did March's orders come to in USD?"))
