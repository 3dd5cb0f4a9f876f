"""Agents with a scripted model. As a script, one step of an agent that pays refunds.

Its arguments are a folder, a server's URL, and as JSON the programs, a resume value or null.
"""

import asyncio
import json
import os
import signal
import sys
import uuid
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from tests.harness import TOKEN
from toolcell import Sandbox
from toolcell.integrations.langchain import ToolcellMiddleware

os.environ["LANGSMITH_TRACING"] = os.environ["LANGSMITH_TRACING_V2"] = "false"

APPROVE = {"type": "approve"}
REJECT = {"type": "reject", "message": "Too large"}


class ScriptedModel(BaseChatModel):
    """The user's message is a JSON list of steps, each a program or a list of programs."""

    _llm_type = "scripted"
    tools: dict = {}  # noqa: RUF012 (pydantic copies it)
    seen: list = []  # noqa: RUF012

    def bind_tools(self, tools, **options):
        shown = [convert_to_openai_tool(tool)["function"] for tool in tools]
        self.tools = {tool["name"]: tool for tool in shown}
        return self

    def _generate(self, messages, *args, **options):
        self.seen = messages
        start = max(i for i, it in enumerate(messages) if isinstance(it, HumanMessage))
        done = sum(isinstance(it, AIMessage) for it in messages[start:])
        step = [*json.loads(messages[start].text), []][done]
        calls = [
            {"name": "run_python", "args": {"code": code}, "id": f"call-{index}"}
            for index, code in enumerate([step] if isinstance(step, str) else step)
        ]
        reply = AIMessage("" if calls else "Done", tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=reply)])


class Chat:
    """One thread of an agent, driven through `invoke` or `ainvoke`."""

    def __init__(self, tools, middleware, method="invoke", **options):
        self.model, self.method = ScriptedModel(), method
        options.setdefault("checkpointer", InMemorySaver())
        self.agent = create_agent(self.model, tools, middleware=middleware, **options)
        self.config = thread()

    def send(self, given, **options):
        self.output = getattr(self.agent, self.method)(given, self.config, **options)
        if self.method == "ainvoke":
            self.output = asyncio.run(self.output)
        return self

    def run(self, *steps, **options):
        return self.send(script(*steps), **options)

    def resume(self, value):
        return self.send(Command(resume=value))

    def decide(self, *decisions):
        return self.resume({"decisions": list(decisions)})

    @property
    def interrupts(self):
        return self.output.get("__interrupt__", [])

    @property
    def asked(self):
        (interrupt,) = self.interrupts
        return [request["args"] for request in interrupt.value["action_requests"]]

    @property
    def text(self):
        assert not self.interrupts
        return replies(self.output)[-1]


def thread():
    return {"configurable": {"thread_id": uuid.uuid4().hex}}


def script(*steps):
    return {"messages": [HumanMessage(json.dumps(steps))]}


def replies(output):
    return [it.text for it in output["messages"] if isinstance(it, ToolMessage)]


def main(folder, url, given):
    """Print what is asked or answered, and then die. Paying order 666 dies at once."""

    def refund(order: int, amount: int) -> int:
        """Refund an order."""
        with Path(folder, "ledger").open("a") as ledger:
            print(order, file=ledger)
        if order == 666:
            os.kill(os.getpid(), signal.SIGKILL)
        return amount

    large = {
        "allowed_decisions": ["approve", "reject"],
        "when": lambda request: request.tool_call["args"]["amount"] > 100,
    }
    with SqliteSaver.from_conn_string(f"{folder}/threads.db") as saver:
        box = Sandbox(url, token=TOKEN)
        middleware = [ToolcellMiddleware(box), HumanInTheLoopMiddleware({"refund": large})]
        chat = Chat([refund], middleware, checkpointer=saver)
        chat.config = {"configurable": {"thread_id": "refunds"}}
        if isinstance(given, list):
            chat.run(*given)
        else:
            chat.send(given and Command(resume=given))
        print(json.dumps(chat.asked if chat.interrupts else chat.text), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
