"""A LangChain agent whose program pays one refund, and waits for approval of a larger one.

    python examples/langchain_agent.py

The model's replies are scripted, so this needs no API key. Put any chat model in its place.
"""

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from toolcell.integrations.langchain import ToolcellMiddleware

PROGRAM = "sum(refund(order['id'], order['amount']) for order in get_late_orders())"


class ScriptedModel(BaseChatModel):
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        if isinstance(messages[-1], ToolMessage):
            reply = AIMessage(f"Refunded {messages[-1].text} in all.")
        else:
            call = {"name": "run_python", "args": {"code": PROGRAM}, "id": "1"}
            reply = AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def get_late_orders() -> list[dict[str, int]]:
    """Return the id and the amount of each order that arrived late."""
    return [{"id": 1, "amount": 20}, {"id": 2, "amount": 900}]


def refund(order: int, amount: int) -> int:
    """Refund an order, and return the amount."""
    print(f"Paid {amount} for order {order}")
    return amount


if __name__ == "__main__":
    large = {
        "allowed_decisions": ["approve", "reject"],
        "when": lambda request: request.tool_call["args"]["amount"] > 100,
    }
    agent = create_agent(
        ScriptedModel(),
        [get_late_orders, refund],
        middleware=[HumanInTheLoopMiddleware({"refund": large}), ToolcellMiddleware()],
        checkpointer=InMemorySaver(),  # With a database, another process can resume.
    )
    config = {"configurable": {"thread_id": "1"}}
    paused = agent.invoke({"messages": "Refund the late orders."}, config)
    (request,) = paused["__interrupt__"][0].value["action_requests"]
    print("Approving", request["name"], request["args"])
    done = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), config)
    print(done["messages"][-1].text)
