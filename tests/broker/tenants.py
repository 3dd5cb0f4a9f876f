"""A `--tenants` file for tests."""

import hashlib
import signal

from tests.harness import until

TOKENS = {name: f"token-of-{name}-7c1e" for name in "abc"}


def sha256(token):
    return hashlib.sha256(token.encode()).hexdigest()


def write_tenants(folder, **more):
    """Each keyword gives a tenant further lines, or leaves it out if it is None."""
    tables = [
        f'[{name}]\ntoken_sha256 = "{sha256(token)}"\n{more.get(name, "")}\n'
        for name, token in TOKENS.items()
        if more.get(name, "") is not None
    ]
    (path := folder / "tenants.toml").write_text("\n".join(tables))
    return path


def reload(server):
    """Send SIGHUP, and return the event that answers it."""
    names = ("tenants_reloaded", "tenants_not_reloaded")
    before = {name: len(server.events(name)) for name in names}
    server.process.send_signal(signal.SIGHUP)
    return until(lambda: [it for name in names for it in server.events(name)[before[name] :]])[0]
