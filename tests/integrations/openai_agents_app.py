"""A scripted model for the tests, and an application that is killed at each of its pauses.

    python -m tests.integrations.openai_agents_app FOLDER

It starts its own server, approves what the run saved in FOLDER waits for, and goes on.
"""

import asyncio
import json
import os
import secrets
import signal
import sys
from pathlib import Path

from agents import Agent, Runner, RunState, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

from toolcell.integrations.openai_agents import code_mode

set_tracing_disabled(True)


def program(code):
    return function_call("run_python", {"code": code}, call_id=secrets.token_hex(8))


def scripted(*steps):
    """Each step is a program, or the calls of one response."""
    responses = [[program(step)] if isinstance(step, str) else step for step in steps]
    return ScriptedModel([*responses, [assistant_message("Done.")]])


def answers(model):
    """Return what the model was told of each call, without the key of its variables."""
    outputs = [it["output"] for it in model.last_call.input if "output" in it]
    return [it.rsplit("\n[variables: ", 1)[0] if isinstance(it, str) else it for it in outputs]


async def is_large(context, args, call_id):
    return args["amount"] > 100


async def main(folder):
    @function_tool(needs_approval=is_large)
    def pay(amount: int) -> int:
        with (folder / "ledger").open("a") as ledger:
            print(amount, file=ledger)
        return amount

    @function_tool(needs_approval=True)
    def sign() -> str:
        return "signed"

    saved = folder / "state"
    agent = Agent("Clerk", tools=code_mode([pay, sign], select=["pay"]))
    if saved.exists():
        start = await RunState.from_string(agent, saved.read_text())
        (waiting,) = start.get_interruptions()
        start.approve(waiting)
        signing = [function_call("sign", {}, call_id="sign")]
        agent.model = scripted(signing if waiting.name == "pay" else "before, paid")
    else:
        start = "Pay."
        agent.model = scripted("before = 7", "paid = [pay(20), pay(900), pay(30)]")
    result = await Runner.run(agent, start)
    if not result.interruptions:
        print(json.dumps(answers(agent.model)))
        return
    saved.write_text(result.to_state().to_string())
    print(json.dumps([[it.name, it.arguments] for it in result.interruptions]), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
