"""The samples in the manual print what it says that they print."""

import os
import re
import subprocess
import sysconfig

from tests.harness import ROOT


def test_samples_of_the_sdk_page_print_their_comments(python):
    page = (ROOT / "docs/sdk.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    expected = re.findall(r"^(?:print\(.*  )?# (.*)", code, re.MULTILINE)
    (stub,) = re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    describe = "print(box.tool_definition([get_orders])['description'])\nbox.close()"
    printed = python(code.replace("box.close()", describe))
    assert printed.splitlines()[: code.count("print(")] == expected
    assert stub in printed


def test_samples_of_the_command_line_page_print_what_follows_them(tmp_path):
    page = (ROOT / "docs/cli.md").read_text()
    samples = re.findall(r"```sh\n([^`]*)```\n\n```text\n([^`]*)```", page)
    env = {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    assert samples
    for script, expected in samples:
        command = ["sh", "-ec", f"exec 2>&1\n{script}"]
        assert subprocess.check_output(command, cwd=tmp_path, env=env, text=True) == expected
