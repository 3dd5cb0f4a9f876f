"""The part of the smolagents executor that runs inside the sandbox, where it is sent as source.

It shares its globals with the model's code, which may rebind builtins such as `list` or `type`. So
it uses pattern matching in place of `isinstance`, and takes what else it needs from `__builtins__`.
"""

# mypy: disable-error-code="attr-defined, name-defined"


async def _toolcell_mark_leftovers() -> None:
    """Mark the threads and tasks of earlier steps, so that they cannot answer for a later one."""
    import asyncio

    others: list[object] = [*asyncio.all_tasks()]
    try:
        import threading
    except __builtins__.ImportError:  # The policy allows no threads.
        pass
    else:
        others += [it for it in threading.enumerate() if it is not threading.main_thread()]
    for other in others:
        other._toolcell_is_leftover = True


def _toolcell_wrap(name: str, is_final: bool) -> object:
    """Wrap a tool to pass Pillow images as PNG and, if it `is_final`, to end the step."""

    def is_leftover() -> bool:
        import asyncio

        callers: list[object] = [asyncio._get_running_loop() and asyncio.current_task()]
        try:
            import threading
        except __builtins__.ImportError:
            pass
        else:
            callers.append(threading.current_thread())
        return __builtins__.any(
            __builtins__.hasattr(caller, "_toolcell_is_leftover") for caller in callers
        )

    def pack(value: object) -> object:
        match value:
            case {**members}:
                return {key: pack(member) for key, member in members.items()}
            case [*items]:
                return [pack(item) for item in items]
        if __builtins__.hasattr(value, "getbands"):
            import io

            png = io.BytesIO()
            value.save(png, "PNG")
            return {"__png__": png.getvalue()}
        return value

    def unpack(value: object) -> object:
        match value:
            case {"__png__": png}:
                import base64
                import io

                import PIL.Image

                return PIL.Image.open(io.BytesIO(base64.b64decode(png)))
        return value

    def call(*args: object, **keywords: object) -> object:
        try:
            if is_final and is_leftover():
                raise __builtins__.RuntimeError(
                    "a thread or task from an earlier step cannot give the final answer. "
                    "Call final_answer in the step's own code."
                )
            # Looked up at each call: a save can outlive the tools that it was made with.
            tool = __builtins__.__dict__[name]
            result = tool(*[pack(arg) for arg in args], **{k: pack(v) for k, v in keywords.items()})
        except __builtins__.Exception as error:
            error.__traceback__ = None  # Show the model its own lines, and none of this file.
            raise
        if is_final:
            # `except Exception` does not catch this, and it counts as a clean end of the step.
            raise __builtins__.SystemExit
        return unpack(result)

    return call
