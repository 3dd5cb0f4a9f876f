"""An OpenAI Agents SDK agent whose program pauses for an approval, and goes on from a saved run.

    python examples/openai_agents_agent.py

The model's replies are scripted, so this needs no API key. Put any model in its place.
"""

import asyncio

from agents import Agent, Runner, RunState, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

from toolcell.integrations.openai_agents import code_mode

PROGRAM = """
for order in get_late_orders():
    refund(order["id"], order["amount"])
"""


@function_tool
def get_late_orders() -> list[dict[str, int]]:
    """Return the id and the amount of each order that arrived late."""
    return [{"id": 1, "amount": 20}, {"id": 2, "amount": 900}]


async def is_large(context: object, args: dict[str, int], call_id: str) -> bool:
    return args["amount"] > 100


@function_tool(needs_approval=is_large)
def refund(order: int, amount: int) -> None:
    """Pay an order back."""
    print(f"Paid {amount} for order {order}")


async def main() -> None:
    set_tracing_disabled(True)
    model = ScriptedModel(
        [
            [function_call("run_python", {"code": PROGRAM}, call_id="call_1")],
            [assistant_message("Both orders are refunded.")],
        ]
    )
    agent = Agent("Support", model=model, tools=code_mode([get_late_orders, refund]))
    result = await Runner.run(agent, "Refund the late orders.")
    saved = result.to_state().to_string()  # The rest could be days later, in another process.

    state = await RunState.from_string(agent, saved)
    for call in state.get_interruptions():
        print("Approving", call.name, call.arguments)
        state.approve(call)
    result = await Runner.run(agent, state)
    print(result.final_output)


if __name__ == "__main__":
    asyncio.run(main())
