"""A real server as it runs in a MicroVM, and the hooks as the platform calls them."""

import contextlib
import hashlib
import http.client
import json

from tests.harness import PATIENCE_S, TOKEN, Server, until

HOOKS = "/aws/lambda-microvms/runtime/v1"
NO_TOKEN = ("env", "-u", "TOOLCELL_TOKEN")


def post(port, path, body=b"", method="POST"):
    """Return the status and the text of the response."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, PATIENCE_S)) as link:
        link.request(method, path, body)
        response = link.getresponse()
        return response.status, response.read().decode()


def launch_body(token=TOKEN):
    payload = json.dumps({"token_sha256": hashlib.sha256(token.encode()).hexdigest()})
    return json.dumps({"microvmId": "microvm-1", "runHookPayload": payload})


class Guest(Server):
    def __init__(self, *flags, env=None):
        super().__init__("--microvm-hooks-port", 0, *flags, env=env, launcher=NO_TOKEN)
        self.app_port = int(self.url.rpartition(":")[2])
        self.hooks_port = until(lambda: self.events("hooks_listening"))[0]["port"]

    def hook(self, name, body=b""):
        return post(self.hooks_port, f"{HOOKS}/{name}", body)[0]
