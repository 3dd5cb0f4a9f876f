"""The command that runs the server, which is a script and never an import of the SDK's."""

import sys
from pathlib import Path

from toolcell._errors import ToolcellError


def server_command() -> list[str]:
    if sys.platform != "linux":
        raise ToolcellError(
            "toolcell's server runs on Linux only: use Sandbox.container(IMAGE) or "
            "`toolcell run --image IMAGE`, or connect to a server's URL"
        )
    package = Path(__file__).parent
    installed = package / "_server" / "server.py"
    return [sys.executable, str(installed if installed.exists() else package.parent / "server.py")]
