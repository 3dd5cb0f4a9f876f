import subprocess
import sys

import pytest

from tests.harness import ROOT


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("mcp_gateway", "Revenue: 1820.00 USD\nA year of that: 21840.00 USD\n"),
        ("smolagents_agent", "Median order: 120\n"),
        ("fastmcp_code_mode", "{'bolts': 100, 'nuts': 340, 'washers': 100}\n"),
    ],
    ids=["mcp", "smolagents", "fastmcp"],
)
def test_example_finishes_its_task(name, output):
    command = [sys.executable, ROOT / "examples" / f"{name}.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, output, "")
