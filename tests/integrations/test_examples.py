import subprocess
import sys

import pytest

from tests.harness import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("mcp_gateway", "Revenue: 1820.00 USD\nA year of that: 21840.00 USD\n"),
        ("smolagents_agent", "Median order: 120\n"),
        ("fastmcp_code_mode", "{'bolts': 100, 'nuts': 340, 'washers': 100}\n"),
        (
            "openai_agents_agent",
            'Paid 20 for order 1\nApproving refund {"order": 2, "amount": 900}\n'
            "Paid 900 for order 2\nBoth orders are refunded.\n",
        ),
    ],
    ids=["mcp", "smolagents", "fastmcp", "openai_agents"],
)
def test_example_finishes_its_task(name, output):
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, output, "")
