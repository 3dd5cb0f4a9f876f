import subprocess
import sys

import pytest

from tests.harness import ROOT

LIBRARIES = ("mcp", "fastmcp", "smolagents", "jsonschema", "pydantic_ai", "langchain", "agents")
LIBRARIES += ("httpx", "httpcore", "requests")


def python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)


def test_sdk_and_help_import_none_of_the_libraries():
    done = python(
        "import sys, toolcell.integrations\n"
        "from toolcell import *\n"
        "from toolcell._cli import main\n"
        "for args in ['--help'], ['mcp', '--help']: main(args, standalone_mode=False)\n"
        f"print(sys.modules.keys() & {LIBRARIES})"
    )
    assert "--config" in done.stdout
    assert done.stdout.endswith("set()\n")


@pytest.mark.parametrize(
    "extra", ["fastmcp", "smolagents", "pydantic-ai", "langchain", "openai-agents"]
)
def test_import_without_its_extra_says_what_to_install(extra):
    adapter = extra.replace("-", "_")
    library = adapter.removeprefix("openai_")
    done = python(
        f"import sys; sys.modules[{library!r}] = None; import toolcell.integrations.{adapter}"
    )
    assert f"pip install '.[{extra}]'" in done.stderr.splitlines()[-1]


def test_command_without_its_extra_is_one_line():
    done = python("import sys, toolcell._cli as c; sys.modules['mcp'] = None; c.main(['mcp'])")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "pip install '.[mcp]'" in line


def test_http_without_its_extra_says_what_to_install(tmp_path):
    hidden = "import sys; sys.modules['httpx'] = sys.modules['httpcore'] = None\n"
    done = python(f"{hidden}from toolcell import *\nprint('imported')\nHttp(['api.test'])")
    assert done.stdout == "imported\n" and "pip install '.[http]'" in done.stderr.splitlines()[-1]
    (file := tmp_path / "http.toml").write_text('allow = ["api.test"]')
    for command in ["run", "-c", "1"], ["mcp"]:
        done = python(
            f"{hidden}import toolcell._cli as c; c.main({[*command, '--http', str(file)]})"
        )
        (line,) = done.stderr.splitlines()
        assert done.returncode == 2 and "pip install '.[http]'" in line
