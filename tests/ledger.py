"""Tools that write down each call, and a caller that approves whatever it is shown."""

import time

from toolcell import Tool, current_call


class Ledger:
    def __init__(self, needs_approval=True):
        self.made = []  # Each call's id, tool and argument.
        self.shown = {}  # The arguments of pending calls, by id.
        self.pauses = 0
        self.tools = [
            Tool("pay", self._tool("pay"), needs_approval=needs_approval),
            Tool("look", self._tool("look")),
        ]

    def _tool(self, name):
        def tool(what, delay_s: float = 0):
            self.made.append((current_call().id, name, what))
            time.sleep(delay_s)
            return what

        return tool

    def of(self, tool):
        return [what for _, name, what in self.made if name == tool]

    def finish(self, result, *resumers, at_once=None):
        """Approve pending calls until the run ends. The resumers take turns."""
        while result.status == "paused":
            chosen = result.pending[:at_once]
            self.shown |= {call.id: call.args["what"] for call in chosen}
            resumer = resumers[self.pauses % len(resumers)]
            self.pauses += 1
            result = resumer.resume(result.checkpoint, self.tools, approve=[c.id for c in chosen])
        assert result.ok, result.text()
        ids = [id for id, _, _ in self.made]
        assert len(ids) == len(set(ids))
        assert {id: what for id, name, what in self.made if name == "pay"} == self.shown
        return result
