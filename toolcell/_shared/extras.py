"""Turns a missing library into a one-line error that says which extra to install."""


def missing_extra(subject: str, extra: str, error: ImportError) -> ImportError:
    return ImportError(
        f"{subject} needs toolcell's `{extra}` extra: run `pip install '.[{extra}]'` in a checkout "
        f"of toolcell ({error})",
        name=error.name,
    )
