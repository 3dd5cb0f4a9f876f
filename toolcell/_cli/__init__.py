"""The `toolcell` command. Each subcommand is a module, and imports what is heavy when it runs."""

import click

from toolcell._cli.mcp import mcp
from toolcell._cli.microvm import microvm
from toolcell._cli.run import run
from toolcell._cli.serve import doctor, serve
from toolcell._shared import __version__


@click.group(
    commands=[serve, run, doctor, mcp, microvm],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="toolcell")
def main() -> None:
    """A sandbox for the Python that AI agents write."""
