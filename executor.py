"""The executor: runs one program, or one session's, and turns tool calls into requests.

The broker starts this script as the zygote. `prepare` runs there once, and `run` in each fork,
after it is confined. The server's source cannot be read by then, so all of it is imported here.
This file only joins the zygote to the engine, which know nothing of each other.
"""

from engine import interpreter
from zygote import main as zygote
from zygote.context import ExecutorContext, PreloadContext, UnsupportedInterpreter


def prepare(context: PreloadContext) -> None:
    if reason := interpreter.why_unsupported():
        raise UnsupportedInterpreter(reason)
    interpreter.prepare(
        context.preload, context.package_lists, tmp_is_private=context.tmp_is_private
    )


def run(context: ExecutorContext) -> None:
    interpreter.serve(
        context.channel,
        context.stdout_buffer,
        context.sizes,
        context.mounts,
        rehearse=context.rehearse,
    )


if __name__ == "__main__":
    zygote.serve(prepare, run)
