"""A smolagents CodeAgent whose code runs in toolcell, while its tool runs here.

    python examples/smolagents_agent.py

The model's replies are scripted, so this needs no API key. Put any smolagents model in its place.
"""

from smolagents import ChatMessage, CodeAgent, LogLevel, MessageRole, Model, tool

from toolcell.integrations.smolagents import ToolcellExecutor

STEPS = [
    "amounts = get_orders(customer='acme')\nprint(amounts)",
    "import statistics\nfinal_answer(statistics.median(amounts))",
]


class ScriptedModel(Model):
    def generate(self, messages: list[ChatMessage], **options: object) -> ChatMessage:
        return ChatMessage(MessageRole.ASSISTANT, f"<code>\n{STEPS.pop(0)}\n</code>")


@tool
def get_orders(customer: str) -> list[int]:
    """Return the amount of each of a customer's orders.

    Args:
        customer: The customer's id.
    """
    return {"acme": [120, 80, 310]}[customer]


if __name__ == "__main__":
    with CodeAgent(
        [get_orders], ScriptedModel(), executor=ToolcellExecutor(), verbosity_level=LogLevel.OFF
    ) as agent:
        print("Median order:", agent.run("What is acme's median order?"))
