"""The part of the smolagents executor that runs inside the sandbox. It is sent there as text.

It shares its globals with the model's code, which may rebind `list` or `type`. So it matches on
shapes, and reaches builtins through its closure.
"""


def _toolcell_wrap(tool: object, is_final: bool) -> object:
    """Return `tool` with Pillow images carried as PNG, and ending the step if it `is_final`."""
    assert callable(tool)
    has, stop, failure = hasattr, SystemExit, Exception

    def pack(value: object) -> object:
        match value:
            case {**members}:
                return {key: pack(member) for key, member in members.items()}
            case [*items]:
                return [pack(item) for item in items]
        if has(value, "getbands"):
            import io

            png = io.BytesIO()
            value.save(png, "PNG")  # type: ignore[attr-defined]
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
            result = tool(*[pack(arg) for arg in args], **{k: pack(v) for k, v in keywords.items()})
        except failure as error:
            error.__traceback__ = None  # The model is shown its own lines, and none of these.
            raise
        if is_final:
            raise stop  # Not an Exception, and a clean end: the step's variables are kept.
        return unpack(result)

    return call
