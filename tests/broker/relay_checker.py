"""Watches a relay from outside, and asserts what must hold whatever either side sends.

It keeps its own account from the messages alone, and shares no code with the relay.
"""

import base64
import binascii
import collections
import itertools
import json

import jsonrpc
from broker.runs.actions import EndRun, FlushOutput, RecordCall, SendToClient, SendToExecutor
from broker.runs.relay import Relay
from toolcell._shared.limits import MAX_CALLS_IN_FLIGHT
from toolcell._shared.protocol import WINDOW, Code


def as_chunk(id, data):
    return b"BLOB" + id.to_bytes(8) + data


def decode(message):
    """Return a JSON message as it is, and a binary one as its `id` and its `chunk`."""
    if message.startswith(b"BLOB"):
        assert len(message) >= 12
        return {"id": int.from_bytes(message[4:12]), "chunk": message[12:]}
    return json.loads(message.decode(errors="replace"))


def chunk_of(reply):
    """Return no bytes for a result that is not base64."""
    try:
        return reply["chunk"] if "chunk" in reply else base64.b64decode(reply["result"], None, True)
    except binascii.Error:
        return b""


class Blobs:
    """What one side has offered, and the reads of it that the relay has passed on."""

    def __init__(self, chunk_bytes):
        self.chunk_bytes = chunk_bytes
        self.unread = {}  # By blob id: the offsets that remain.
        self.withdrawn = {}  # The same, for offers that have ended.

    def offer(self, blob):
        assert blob["id"] not in self.unread
        if blob["size"]:
            self.unread[blob["id"]] = range(blob["size"])

    def withdraw(self, blob):
        if left := self.unread.pop(blob["id"], None):
            self.withdrawn[blob["id"]] = left

    def allow(self, params):
        left = self.unread.get(params["blob"], range(0))
        max_length = min(len(left), self.chunk_bytes)
        return params["offset"] == left.start and 0 < params["length"] <= max_length

    def read(self, params):
        assert self.allow(params)
        if rest := self.unread.pop(params["blob"])[params["length"] :]:
            self.unread[params["blob"]] = rest


class Checker:
    def __init__(self, request, sizes):
        self.relay = Relay(request, sizes, itertools.count(101), lambda: self.now)
        self.now = 0  # The scenario moves it on.
        self.job, self.limits, self.sizes = request.job, request.limits, sizes
        self.binary = request.job.binary
        self.verdict = None
        self.interrupted = False
        self.abandoned_reads = {}  # What the executor owed when it was interrupted.
        self.seen = collections.Counter()  # What has happened, for tests of the tests.
        self.client_blobs, self.executor_blobs = Blobs(sizes.chunk_bytes), Blobs(sizes.chunk_bytes)
        self.client_owes = {}  # By the broker's id: the executor's id, the method, the params.
        self.executor_owes = {}  # By the broker's id: the client's id, the length.
        self._asked_at = {}  # By the broker's id, for every request that it has sent.
        self.held_calls = self.recorded_bytes = 0
        self._unrecorded_calls = 0
        self._unparsed = b""  # What the executor has sent beyond its last whole frame.
        for blob in (self.job.inputs_blob, self.job.files_blob, self.job.state_blob):
            if blob:
                self.client_blobs.offer({"id": blob.id, "size": blob.size})

    def from_executor(self, data, unread_bytes=0):
        was_closed = self.relay.closed
        self._unparsed += data
        self.relay.feed(data)
        while (actions := self.relay.next_message(unread_bytes)) is not None:
            assert not was_closed
            if actions and isinstance(actions[-1], EndRun):
                self._ended(actions.pop().verdict, actions)
                was_closed = True
                continue
            assert unread_bytes < 100 * self.sizes.message_bytes
            if self.interrupted:
                self._refused(self._take_message(), actions)
            elif actions and isinstance(actions[0], EndRun):
                self._reached_call_limit(actions.pop(0).verdict, actions)
            else:
                self._accepted(self._take_message(), actions)

    def client_reads(self, id, params):
        to_client, to_executor, _ = self._sort(self.relay.client_read(id, jsonrpc.Read(**params)))
        is_open = not self.relay.closed and not self.interrupted
        if to_client:
            (refusal,) = to_client
            has_room = is_open and len(self.executor_owes) < WINDOW
            assert not to_executor and not (has_room and self.executor_blobs.allow(params))
            assert (refusal["id"], refusal["error"]["code"]) == (id, Code.INVALID_PARAMS)
            self.seen["client's read refused"] += 1
            return
        (read,) = to_executor
        assert is_open and (read["method"], read["params"]) == ("read", params)
        assert read["id"] not in (jsonrpc.EXECUTE_ID, *self.executor_owes)
        self.executor_blobs.read(params)
        self.executor_owes[read["id"]] = id, params["length"]
        assert len(self.executor_owes) <= WINDOW

    def client_replies(self, reply):
        assert self.relay.expects_reply(reply["id"]) == (reply["id"] in self.client_owes)
        owed = self.client_owes.pop(reply["id"], None)
        is_chunk = "chunk" in reply
        message = as_chunk(reply["id"], reply["chunk"]) if is_chunk else json.dumps(reply).encode()
        actions = self.relay.client_reply(jsonrpc.parse(message))
        if owed is None:
            assert not actions
            self.seen["reply dropped"] += 1
            return
        executor_id, method, params = owed
        to_client, (answer,), records = self._sort(actions)
        assert not to_client and answer["id"] == executor_id
        failed = "error" in answer
        self.seen[f"{method} {'failed' if failed else 'answered'}"] += 1
        if blob := reply.get("result_blob"):
            is_valid = (
                self.job.chunks
                and method == "call_tool"
                and blob["size"] <= self.sizes.value_bytes
                and blob["id"] not in self.client_blobs.unread
            )
            assert failed != is_valid
            if is_valid:
                assert answer["result_blob"] == blob
                self.client_blobs.offer(blob)
        elif "error" in reply:
            assert answer["error"] == reply["error"]
        elif method == "read":
            assert failed == (len(chunk_of(reply)) != params["length"])
            assert failed or answer["chunk"] == chunk_of(reply)
            self.seen[f"{'binary' if is_chunk else 'base64'} to the executor"] += not failed
        elif is_chunk:
            assert failed
            self.seen["chunk in place of a result"] += 1
        elif not failed:
            assert answer["result"] == reply["result"]
        if method == "call_tool":
            (record,) = records
            is_held = self.job.pausable and failed and answer["error"]["code"] == Code.HELD
            self.held_calls += is_held and "held" not in params
            assert (record.tool, record.outcome) == (
                params["tool"],
                "held" if is_held else "failed" if failed else "succeeded",
            )
            assert record.wait_s == self.now - self._asked_at[reply["id"]]
            self._unrecorded_calls -= 1
            if blob := params.get("args_blob"):
                assert record.args_bytes == blob["size"]
                self.executor_blobs.withdraw(blob)
            else:
                assert record.args_bytes > len("{}")
        else:
            assert not records

    def interrupt(self):
        self._interrupted(self.relay.interrupt())

    def close(self):
        self._closed(self.relay.close())

    def _take_message(self):
        """The relay has accepted a frame, so there must be a whole, valid one."""
        header, _, rest = self._unparsed.partition(b"\r\n\r\n")
        length = int(header.removeprefix(b"Content-Length: "))
        assert length <= min(len(rest), self.sizes.message_bytes)
        self._unparsed = rest[length:]
        message = decode(rest[:length])
        assert type(message["id"]) is int and 0 <= message["id"] < 2**53
        return message

    def _accepted(self, sent, actions):
        if sent.get("method") is None:
            assert sent.get("error") is None and sent.get("result_blob") is None
            client_id, length = self.executor_owes.pop(sent["id"])
            (answer,), to_executor, records = self._sort(actions)
            assert not to_executor and not records and answer["id"] == client_id
            assert len(sent["chunk"]) == length and chunk_of(answer) == sent["chunk"]
            fits_header = isinstance(client_id, int) and 0 <= client_id < 2**53
            assert ("chunk" in answer) == (self.binary and fits_header)
            self.seen[f"{'binary' if 'chunk' in answer else 'base64'} to the client"] += 1
            return
        if sent["method"] == "record":
            self._recorded(sent, *actions)
            assert not sent.get("params", {}).get("blocked")
            return
        is_repeat = sent["method"] == "call_tool" and "held" in sent["params"]
        self.held_calls -= is_repeat
        self.seen["held call asked for again"] += is_repeat
        assert self.held_calls >= 0
        messages = [json.loads(a.message) for a in actions if isinstance(a, SendToClient)]
        if messages:
            (request,) = messages
            self._asked_client(sent, request)
            if request["method"] == "call_tool":
                assert isinstance(actions[0], FlushOutput) == self.job.stream
        _, to_executor, records = self._sort(actions)
        if messages:
            assert not to_executor and not records
        else:
            (refusal,), (record,) = to_executor, records
            assert sent["method"] == "call_tool" and refusal["id"] == sent["id"]
            assert refusal["error"]["code"] == Code.TOOL_FAILED
            assert record.outcome == "failed" or (record.outcome, record.tool) == ("unlisted", "")
            self.seen[f"call refused: {record.outcome}"] += 1
        self.seen["calls"] += sent["method"] == "call_tool" and not is_repeat
        assert self.seen["calls"] == self.relay.tool_calls <= self.limits.tool_calls

    def _recorded(self, sent, action):
        notification = json.loads(action.message)
        assert self.job.pausable and "id" not in notification
        assert (notification["method"], notification["params"]) == (
            "record",
            sent.get("params", {}),
        )
        self.recorded_bytes += len(action.message)
        assert self.recorded_bytes <= self.sizes.value_bytes
        self.seen["recorded"] += 1

    def _refused(self, sent, actions):
        """After an interrupt each request fails, each chunk is dropped, and nothing passes."""
        to_client, to_executor, records = self._sort(actions)
        assert not to_client and not records and self.seen["calls"] == self.relay.tool_calls
        is_request = sent.get("method") is not None
        failures = [(message["id"], message["error"]["code"]) for message in to_executor]
        assert failures == [(sent["id"], Code.TOOL_FAILED)] * is_request
        self.seen[f"{'request' if is_request else 'reply'} after an interrupt"] += 1

    def _asked_client(self, sent, request):
        method, params = request["method"], request["params"]
        assert method == sent["method"] and request["id"] not in self._asked_at
        self._asked_at[request["id"]] = self.now
        # Only defaults are left out.
        assert params == {k: v for k, v in sent.get("params", {}).items() if v not in (None, [])}
        self.client_owes[request["id"]] = sent["id"], method, params
        pending = [params for _, other, params in self.client_owes.values() if other == method]
        if method == "call_tool":
            self._unrecorded_calls += 1
            assert self.job.session not in ("save", "end")
            assert self.job.tools is None or params["tool"] in [t.name for t in self.job.tools]
            assert len(params.keys() & {"args", "args_blob", "held"}) == 1
            assert len(pending) <= MAX_CALLS_IN_FLIGHT
            blob_bytes = sum(call["args_blob"]["size"] for call in pending if "args_blob" in call)
            assert blob_bytes <= self.sizes.value_bytes
            self._offered(params.get("args_blob"), self.sizes.value_bytes)
        elif method == "read":
            assert len(pending) <= WINDOW
            self.client_blobs.read(params)
        else:
            self.seen["deliveries"] += 1
            assert method == "deliver" and self.job.chunks and self.seen["deliveries"] == 1
            assert self.job.keep_state or "state" not in params
            self._offered(params.get("files"), self.sizes.archive_bytes)
            self._offered(params.get("state"), self.job.max_state_bytes)
            for name in ("value", "images"):
                self._offered(params.get(name), self.sizes.value_bytes)

    def _offered(self, blob, max_bytes):
        if blob:
            assert self.job.chunks and blob["size"] <= max_bytes
            self.executor_blobs.offer(blob)

    def _ended(self, verdict, actions):
        self.verdict = verdict
        if isinstance(verdict, jsonrpc.RpcError) and verdict.code == Code.PAUSED:
            self._recorded(sent := self._take_message(), actions.pop(0))
            assert sent["params"]["blocked"] is True and not self.interrupted
            self.seen["paused"] += 1
        elif isinstance(verdict, jsonrpc.RpcError):
            assert verdict.code in (Code.VIOLATION, Code.TOOL_LIMIT) and len(verdict.message) < 1000
            if verdict.code == Code.TOOL_LIMIT:
                assert self.seen["calls"] == self.limits.tool_calls and not self.job.session
            self.seen[verdict.code.name] += 1
            self.seen["delivery too large"] += "delivery is too large" in verdict.message
        else:
            sent = self._take_message()
            assert sent["id"] == jsonrpc.EXECUTE_ID and sent.get("method") is None
            assert "chunk" not in sent
            self.seen["finished after an interrupt" if self.interrupted else "finished"] += 1
        self._closed(actions)

    def _reached_call_limit(self, verdict, actions):
        """A session's step is interrupted where a run would end."""
        sent = self._take_message()
        assert self.job.session and sent["method"] == "call_tool" and not self.relay.closed
        assert verdict.code == Code.TOOL_LIMIT and self.seen["calls"] == self.limits.tool_calls
        self.seen["interrupted at the limit on calls"] += 1
        self._interrupted(actions, sent["id"])

    def _interrupted(self, actions, *also_failed):
        """Each request that the executor waits for fails once, so that it can go on."""
        waiting = [*also_failed, *(id for id, _, _ in self.client_owes.values())]
        self.interrupted = True
        self.abandoned_reads |= self.executor_owes
        failures = [(each["id"], each["error"]["code"]) for each in self._settled(actions)]
        assert failures == [(id, Code.TOOL_FAILED) for id in waiting]
        self.seen["request failed by an interrupt"] += len(failures)

    def _closed(self, actions):
        assert not self._settled(actions) and self.relay.closed

    def _settled(self, actions):
        """Each pending read of the client's is refused once, and each pending call is recorded.

        Return the messages to the executor.
        """
        self.client_owes.clear()
        to_client, to_executor, records = self._sort(actions)
        assert all("error" in message for message in to_client)
        assert [m["id"] for m in to_client] == [id for id, _ in self.executor_owes.values()]
        assert [record.outcome for record in records] == ["unanswered"] * self._unrecorded_calls
        self.executor_owes.clear()
        self._unrecorded_calls = 0
        return to_executor

    def _sort(self, actions):
        """Return the messages to the client, those to the executor, and the records of calls."""
        assert self.relay.waits_for_client == bool(self.client_owes)
        to_client, to_executor, records = [], [], []
        for action in actions:
            assert not isinstance(action, EndRun)  # Only the executor's last message ends a run.
            if isinstance(action, SendToClient):
                assert len(action.message) <= self.sizes.message_bytes
                to_client.append(decode(action.message))
            elif isinstance(action, SendToExecutor):
                header, _, body = action.frame.partition(b"\r\n\r\n")
                assert header == b"Content-Length: %d" % len(body)
                assert len(body) <= self.sizes.message_bytes
                to_executor.append(decode(body))
            elif isinstance(action, RecordCall):
                records.append(action)
        return to_client, to_executor, records
