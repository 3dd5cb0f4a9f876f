"""Many runs and sessions at once, for the tests of admission. Each has its own connection."""

import concurrent.futures
import contextlib
import resource

from tests.harness import PATIENCE_S, TOKEN, Client, SessionClient, patched, session_alive

WAIT = "call_tool('wait', {})"


def allocate(megabytes):
    return f"held = [b'x' * 2**20 for _ in range({megabytes})]"


def was_told_that_the_server_is_full(response):
    error = response.get("error", {})
    return (
        (error.get("code"), error.get("data", {}).get("limit")) == (-32004, "server_memory")
        and "server was full" in error["message"]
        and "not at fault" in error["message"]
    )


def in_cgroup(folder, membership, files):
    """Return a launcher under which the server takes these files for its cgroups."""
    for name, content in {"membership": membership, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")
    return patched(f"""
from pathlib import Path
from broker import cgroups
cgroups._ROOT = Path({str(folder)!r})
cgroups._MEMBERSHIP = cgroups._ROOT / "membership"
""")


class Crowd(contextlib.ExitStack):
    def __init__(self, url, token=TOKEN):
        super().__init__()
        self._url, self._token = url, token
        self.waiting = {}  # The call that each client has yet to answer.
        self.sessions = []
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def connect(self, kind=Client):
        return self.enter_context(kind(self._url, self._token, ping_interval=None))

    def park_runs(self, count, code, **params):
        """Start programs, each as far as its first tool call."""
        for _ in range(count):
            client = self.connect()
            self.waiting[client] = client.pause(code, **params)

    def park_sessions(self, count, code="x = 1"):
        for _ in range(count):
            self.sessions.append(session := self.connect(SessionClient))
            assert session_alive(session.execute(code))

    def wake(self, result=None):
        """Answer every call at once. Return each run's response, or None if it waits again."""
        clients, self.waiting = self.waiting, {}
        for client, call in clients.items():
            client.send(id=call["id"], result=result)

        def next_message(client):
            message = client.receive(10 * PATIENCE_S)
            if message.get("method") != "call_tool":
                return message
            self.waiting[client] = message
            return None

        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            return list(threads.map(next_message, clients))
