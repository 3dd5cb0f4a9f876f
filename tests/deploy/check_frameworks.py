"""toolcell installs beside the latest release of each framework. scripts/test-frameworks runs this.

These tests ask the package index, so a framework's new release can make them fail.
"""

import re
import subprocess
import sys

import pytest

from tests.harness import ROOT

pytestmark = pytest.mark.timeout(900)

# These three cap websockets or mcp below their latest releases, so the README's sample is also run
# beside them. The minimums keep an index that lags behind from passing the test with older ones.
CAPPING = ("google-adk>=2.17", "semantic-kernel>=1.45", "strands-agents>=1.70")
FRAMEWORKS = (
    *CAPPING,
    *("autogen-agentchat", "crewai", "langchain", "langgraph", "llama-index-core"),
    *("openai-agents", "pydantic-ai", "smolagents"),
)
# These require mcp 1, and the `mcp` extra is written for mcp 2. docs/deploy.md says so.
ON_MCP_1 = ("crewai", "semantic-kernel")


def run(*command, stdin="", cwd=ROOT):
    done = subprocess.run(
        command, cwd=cwd, input=stdin, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def resolve(*requirements):
    """Return the version of each package that installing `requirements` would choose."""
    command = ("pip", "compile", "-", "--python", sys.executable, "--no-annotate", "--no-header")
    pins = run("scripts/uv", *command, stdin="\n".join(requirements))
    return dict(re.findall(r"(?m)^(\S+)==(\S+)", pins))


def latest(framework):
    """Return the framework's name, a pin of its latest release, and all that it installs alone."""
    name = framework.partition(">=")[0]
    alone = resolve(framework)
    return name, f"{name}=={alone[name]}", alone


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_resolves_without_downgrading_the_framework(framework):
    name, pin, alone = latest(framework)
    assert "msgspec" in resolve(pin, "--editable .")
    assert "httpcore" in resolve(pin, "--editable .[http]")
    if name in ON_MCP_1:
        assert alone["mcp"].startswith("1."), f"{name} has left mcp 1: take it out of ON_MCP_1"
    else:
        assert resolve(pin, "--editable .[mcp]")["mcp"].startswith("2.")


@pytest.mark.parametrize("framework", CAPPING)
def test_readme_sample_runs_beside_the_framework(framework, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_COMPILE_BYTECODE", "0")  # Compiling takes longer than the one run.
    name, pin, _ = latest(framework)
    project = "." if name in ON_MCP_1 else ".[mcp]"
    run("scripts/uv", "venv", "--python", sys.executable, tmp_path / "venv")
    install = ("pip", "install", "--python", tmp_path / "venv")
    run("scripts/uv", *install, "--reinstall-package=toolcell", pin, project)
    sample = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    module = {"google-adk": "google.adk", "strands-agents": "strands"}.get(name, "semantic_kernel")
    program = f"import {module}\n{sample}"
    assert run(tmp_path / "venv/bin/python", "-c", program, cwd=tmp_path) == "42\n"
