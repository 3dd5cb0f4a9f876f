"""The examples, each run as a user runs it."""

import contextlib
import datetime
import http.server
import json
import os
import re
import runpy
import subprocess
import sys
import threading

import pytest

from tests.harness import ROOT

EXAMPLES = ROOT / "examples"


def run_example(name, *args, env=None):
    command = [sys.executable, EXAMPLES / name, *args]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_demo_makes_dozens_of_calls_and_prints_the_right_answer():
    shop = runpy.run_path(str(EXAMPLES / "demo.py"))

    def owed(customer):
        return sum(
            invoice.amount * shop["RATES"][invoice.currency]
            for invoice in shop["get_invoices"](customer)
            if not invoice.paid and invoice.due < datetime.date(2026, 7, 1)
        )

    worst = sorted(shop["CUSTOMERS"], key=owed, reverse=True)[:3]
    printed = run_example("demo.py")
    assert "".join(f"{name} owes ${owed(name):,.2f}\n" for name in worst) in printed
    assert int(re.search(r"(\d+) tool calls", printed)[1]) >= 36


@contextlib.contextmanager
def stand_in(programs):
    """Serve the Messages API: a model that sends each turn's programs, then says what it read."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request)
            turn, content = len(requests), [{"type": "text", "text": "Let me see."}]
            if calling := turn <= len(programs):
                use = {"type": "tool_use", "name": request["tools"][0]["name"]}
                for n, code in enumerate(programs[turn - 1]):
                    content.append({**use, "id": f"toolu_{turn}_{n}", "input": {"code": code}})
            else:
                content[0]["text"] = request["messages"][-1]["content"][-1]["content"]
            reply = {
                "id": f"msg_{turn}",
                "type": "message",
                "role": "assistant",
                "model": request["model"],
                "content": content,
                "stop_reason": "tool_use" if calling else "end_turn",
                "usage": {"input_tokens": 1, "output_tokens": 1},
            }
            self.send_response(200 if self.path == "/v1/messages" else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.mark.slow
def test_anthropic_loop_recovers_from_an_error_and_keeps_state():
    programs = [
        ["get_orders('March', '2026-03-31')"],
        [
            "orders = get_orders('2026-03-01', '2026-03-31')",
            "round(sum(it['amount'] * get_rate(it['currency']) for it in orders), 2)",
        ],
    ]
    with stand_in(programs) as (url, requests):
        # No account, proxy or other setting of this machine's reaches the example.
        env = {"PATH": os.environ["PATH"], "ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "test"}
        assert run_example("anthropic_loop.py", "How much?", env=env) == "270.0\n"
    (tool,) = requests[0]["tools"]
    assert "def get_orders(first: str, last: str) -> list[Order]:" in tool["description"]
    question, _, (failure,), _, results = (turn["content"] for turn in requests[-1]["messages"])
    assert question == "How much?"
    assert failure["is_error"] and "bad argument 'first'" in failure["content"]
    assert [(it["tool_use_id"], it["is_error"]) for it in results] == [
        ("toolu_2_0", False),
        ("toolu_2_1", False),
    ]
