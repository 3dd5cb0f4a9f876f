"""Plays both sides of one run against a relay. Any string of bytes is a scenario.

Each choice takes one byte, so a fuzzer's small changes to the bytes are small changes to the run.
The property tests and `scripts/fuzz` both use this.
"""

import base64
import itertools
import json

from broker import settings
from broker.identity import Identity
from broker.runs import request
from jsonrpc import EXECUTE_ID, RpcError, Sizes
from tests.broker.relay_checker import Checker, as_chunk
from toolcell._shared.limits import MAX_CALLS_IN_FLIGHT
from toolcell._shared.protocol import WINDOW, Code

# Small, so that short scenarios reach every limit.
SIZES = Sizes(
    message_bytes=2048,
    chunk_bytes=16,
    binary_chunk_bytes=16,
    value_bytes=100,
    state_bytes=120,
    workspace_bytes=150,
    archive_bytes=200,
)
_IDENTITY = Identity(settings.parse([]).limits, "standard")
_FAULT_ODDS = (0, 8, 32)  # Out of 256, for each choice that a side could get wrong.


def play(data):
    """Return the checker, which has asserted its way through the run."""
    return _Scenario(data).play()


def _compact(message):
    return json.dumps(message, separators=(",", ":")).encode()


def _in_base64(message):
    rest = {name: value for name, value in message.items() if name != "chunk"}
    if "chunk" in message:
        rest.setdefault("result", base64.b64encode(message["chunk"]).decode())
    return rest


class _Scenario:
    def __init__(self, data):
        self._data, self._position = data, 0
        self._ids = itertools.count(1)
        self._executor_odds, self._client_odds = self._pick(_FAULT_ODDS), self._pick(_FAULT_ODDS)
        params = {
            "code": "",
            "tools": self._pick([None, [], [{"name": "a"}, {"name": "b"}]]),
            "stream": self._pick([False, True]),
            "chunks": self._pick([True, True, False]),
            "binary": self._pick([False, True]),
            "pausable": self._pick([False, True]),
            "session": self._pick([None, None, None, "start", "continue", "continue", "end"]),
            "limits": {"tool_calls": self._pick([1000, 1000, 5, 0])},
        }
        if params["chunks"]:
            params["keep_state"] = self._pick([False, True])
            params["max_state_bytes"] = self._pick([None, 50, 1000])
            params["files_blob"] = self._pick([None, {"id": 0, "size": 200}])
            if self._byte() >= 240:
                params["session"] = "save"
        self._checker = Checker(request.check(json.dumps(params), _IDENTITY, SIZES), SIZES)
        self._job = self._checker.job
        self._delivered = False

    def play(self):
        checker = self._checker
        common = [self._call, self._executor_reads, self._executor_answers]
        common += [self._client_replies, self._client_replies, self._client_reads]
        rare = [self._deliver, self._deliver, self._many_calls, self._finish, checker.close]
        if self._job.pausable or self._executor_odds:
            rare += [self._record, self._record]
            common.append(self._repeat_call)
        if self._job.session:
            rare.append(checker.interrupt)
        moves_after_close = 4
        while self._position < len(self._data) and moves_after_close:
            self._pick(rare if self._byte() >= 240 else common)()
            moves_after_close -= checker.relay.closed
            checker.now += 1
        checker.close()
        if not self._executor_odds and isinstance(checker.verdict, RpcError):
            # Whatever the client does, an executor that keeps the rules is never blamed.
            assert checker.verdict.code in (Code.TOOL_LIMIT, Code.PAUSED), checker.verdict
        return checker

    def _bytes(self, count):
        self._position += count
        return self._data[self._position - count : self._position]

    def _byte(self):
        return sum(self._bytes(1))  # Zero once the bytes have run out.

    def _pick(self, options):
        return options[self._byte() % len(options)]

    def _executor_errs(self):
        return 255 - self._byte() < self._executor_odds

    def _client_errs(self):
        return 255 - self._byte() < self._client_odds

    def _pending(self, method):
        return [params for _, name, params in self._checker.client_owes.values() if name == method]

    def _blob(self, max_bytes, errs):
        if errs():
            id = max(0, next(self._ids) - self._byte() % 8)  # Perhaps that of an earlier blob.
            return {"id": id, "size": self._pick([1, max_bytes, max_bytes + 1])}
        return {"id": next(self._ids), "size": min(self._byte(), max_bytes)}

    def _next_read(self, blobs, errs):
        """Return the params of a valid read, unless `errs`, or None if there is nothing to read."""
        offers = blobs.withdrawn if errs() else blobs.unread
        id, left = self._pick([*offers.items()] or [(0, range(0))])
        length = min(len(left), 1 + self._byte() % SIZES.chunk_bytes)
        read = {"blob": id, "offset": left.start, "length": length or 1}
        if errs():
            read[self._pick([*read])] += self._pick([0, 1, SIZES.chunk_bytes])
        elif not left:
            return None
        return read

    def _chunk(self, length, errs):
        return bytes([self._byte()]) * (length + (self._pick([-1, 1]) if errs() else 0))

    def _send(self, **message):
        """Send as the executor, in two pieces, and perhaps damaged at any level."""
        faults = ["member", "error", "body", "frame", "unread"]
        fault = self._pick(faults) if self._executor_errs() else None
        if fault == "error":
            message["error"] = {"code": Code.TIMEOUT, "message": "a verdict that is the broker's"}
        if fault == "member":
            member = self._pick(["id", "id", "method", "params", "result", "result_blob"])
            message[member] = self._pick([None, -1, 0, 1, 2**53, "execute", "read", {}, []])
        if "chunk" in message and fault not in ("member", "error"):
            body = as_chunk(message["id"], message["chunk"])
        else:
            body = _compact(_in_base64(message))
        if fault == "body":
            body = self._damaged(body)
        frame = b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
        if fault == "frame":
            frame = self._damaged(frame)
        cut = self._byte()
        self._checker.from_executor(frame[:cut])
        self._checker.from_executor(frame[cut:], 2**30 if fault == "unread" else 0)

    def _damaged(self, data):
        start = self._byte() % len(data)
        return data[:start] + self._bytes(self._byte() % 8) + data[start + self._byte() % 4 :]

    def _call(self):
        calls = self._pending("call_tool")
        if len(calls) >= MAX_CALLS_IN_FLIGHT and not self._executor_odds:
            return
        params = {"tool": self._pick("aabc")}
        kind = self._pick(["small", "small", "small", "blob", "blob", "grows"])
        if kind == "blob" and (self._job.chunks or self._executor_errs()):
            used = sum(call["args_blob"]["size"] for call in calls if "args_blob" in call)
            params["args_blob"] = self._blob(SIZES.value_bytes - used, self._executor_errs)
        if kind == "grows":  # It fits a message, but not with the members that the broker adds.
            params["args"] = {"text": "x" * (SIZES.message_bytes - 80)}
        elif "args_blob" not in params or self._executor_errs():
            params["args"] = {"n": self._byte()}
        self._send(id=next(self._ids), method="call_tool", params=params)

    def _repeat_call(self):
        has_room = len(self._pending("call_tool")) < MAX_CALLS_IN_FLIGHT
        if (self._checker.held_calls and has_room) or self._executor_errs():
            self._send(id=next(self._ids), method="call_tool", params={"tool": "a", "held": "id"})

    def _record(self):
        if not self._checker.recorded_bytes or self._executor_odds:  # There is room for one.
            params = {"data": "x"} | self._pick([{}, {}, {"blocked": True}])
            self._send(id=next(self._ids), method="record", params=params)

    def _many_calls(self):
        room = MAX_CALLS_IN_FLIGHT - len(self._pending("call_tool")) + bool(self._executor_odds)
        for _ in range(room):
            params = {"tool": "a", "args": {}}
            body = json.dumps({"id": next(self._ids), "method": "call_tool", "params": params})
            self._checker.from_executor(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())

    def _executor_reads(self):
        read = self._next_read(self._checker.client_blobs, self._executor_errs)
        if read and (len(self._pending("read")) < WINDOW or self._executor_odds):
            self._send(id=next(self._ids), method="read", params=read)

    def _executor_answers(self):
        if owed := [*self._checker.executor_owes.items(), *self._checker.abandoned_reads.items()]:
            id, (_, length) = self._pick(owed)
            self._send(id=id, chunk=self._chunk(length, self._executor_errs))
        elif self._executor_errs():
            self._send(id=self._byte() % 8, chunk=self._pick([b"", b"{}"]))

    def _deliver(self):
        if (self._delivered or not self._job.chunks) and not self._executor_errs():
            return
        self._delivered = True
        limits = dict.fromkeys(["value", "images"], SIZES.value_bytes)
        limits["files"] = SIZES.archive_bytes
        if self._job.keep_state or self._executor_errs():
            limits["state"] = self._job.max_state_bytes or SIZES.value_bytes
        blobs = {name: self._blob(limit, self._executor_errs) for name, limit in limits.items()}
        message = {"id": next(self._ids), "method": "deliver", "params": blobs}
        blobs["state_dropped"] = [""]
        if self._executor_errs():  # It fits a message, but not with what the broker adds.
            blobs["state_dropped"] = ["x" * (SIZES.message_bytes - len(_compact(message)))]
        self._send(**message)

    def _finish(self):
        self._send(id=EXECUTE_ID, result={"value": self._byte()})

    def _client_reads(self):
        for _ in range(self._pick([1, 1, 1, WINDOW + 1])):
            if read := self._next_read(self._checker.executor_blobs, self._client_errs):
                n = next(self._ids)
                self._checker.client_reads(self._pick([n, n, n, f"read {n}", -n, 2**64 + n]), read)

    def _client_replies(self):
        owed = [*self._checker.client_owes.items()]
        if not owed or self._client_errs():
            self._checker.client_replies({"id": self._byte(), "result": "late or unasked"})
            return
        id, (_, method, params) = self._pick(owed)
        kind = self._pick(["result", "result", "result", "blob", "error"])
        if kind == "error":
            reply = {"error": {"code": self._pick([Code.TOOL_FAILED, Code.HELD]), "message": "no"}}
        elif kind == "blob" and (method == "call_tool" or self._client_errs()):
            reply = {
                "result": None,
                "result_blob": self._blob(SIZES.value_bytes, self._client_errs),
            }
        elif self._client_errs():
            reply = self._pick([{"result": "x" * SIZES.message_bytes}, {"chunk": b"null"}])
        elif method == "read":
            reply = {"chunk": self._chunk(params["length"], self._client_errs)}
            reply = self._pick([reply, _in_base64(reply)])
        else:
            reply = {"result": ["the answer to", id]}
        self._checker.client_replies({"id": id, **reply})
