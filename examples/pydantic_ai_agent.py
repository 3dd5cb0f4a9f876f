"""A pydantic-ai agent whose program pauses at a refund that needs approval.

python examples/pydantic_ai_agent.py

The model is scripted, so this needs no key and no network.
"""

from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessagesTypeAdapter,
    RunContext,
)
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from toolcell.integrations.pydantic_ai import ToolcellCodeMode

PROGRAM = """
total = sum(refund(order, amount) for order, amount in damaged_orders())
print(f"Refunded {total} USD in all")
"""


def damaged_orders() -> list[tuple[int, int]]:
    """Return the number and the amount of each order that arrived damaged."""
    return [(1, 20), (2, 900)]


def refund(ctx: RunContext, order: int, amount: int) -> int:
    """Pay an amount back, and return it."""
    if amount > 100 and not ctx.tool_call_approved:
        raise ApprovalRequired
    print(f"Paid {amount} USD for order {order}")
    return amount


def scripted_model(messages, info):
    if len(messages) == 1:
        return ModelResponse([ToolCallPart("run_python", {"code": PROGRAM})])
    return ModelResponse([TextPart(messages[-1].parts[0].content)])


agent = Agent(
    FunctionModel(scripted_model),
    tools=[damaged_orders, refund],
    capabilities=[ToolcellCodeMode()],
    output_type=[str, DeferredToolRequests],
)

if __name__ == "__main__":
    paused = agent.run_sync("Refund the damaged orders.")
    (call,) = paused.output.approvals
    print(f"Approving {call.tool_name} {call.args}")
    stored = paused.all_messages_json()  # The rest could run days later, in another process.

    done = agent.run_sync(
        message_history=ModelMessagesTypeAdapter.validate_json(stored),
        deferred_tool_results=DeferredToolResults(approvals={call.tool_call_id: True}),
    )
    print(done.output)
