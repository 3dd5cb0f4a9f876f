"""The rules for one run's messages between the executor and the client.

It does no I/O: the executor's bytes and the client's messages go in, and actions come out, which
`driver` carries out. So a test or a fuzzer can play both sides.

The executor is hostile. What it may ask is the table `_EXECUTOR_METHODS`; each of its messages is
decoded, checked and built anew under an id of the broker's. Anything else is a violation, and ends
the run. Nothing that the client sends ends the run: a bad reply fails only its own request.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar

from msgspec import Struct

import framing
import jsonrpc
from broker.runs.actions import (
    Action,
    CallOutcome,
    EndRun,
    FlushOutput,
    RecordCall,
    SendToClient,
    SendToExecutor,
    Verdict,
)
from broker.runs.offers import Offers
from broker.runs.request import CheckedRequest, check_blob_size
from jsonrpc import (
    Blob,
    CallParams,
    Delivery,
    Id,
    Outcome,
    Read,
    Record,
    Request,
    Response,
    RpcError,
    Sizes,
)
from toolcell._shared import json_cost
from toolcell._shared.limits import MAX_CALLS_IN_FLIGHT, MAX_COUNT, MB, max_decoded_bytes
from toolcell._shared.protocol import HTTP_TOOL, WINDOW, Code, pack_chunk

# An executor that keeps to its limits cannot have more messages than this unread.
_MAX_UNREAD_MESSAGES = MAX_CALLS_IN_FLIGHT + 2 * WINDOW
_MAX_TOOL_LIST_CHARS = 2000
_RUN_HAS_ENDED = "the run has ended"
_INTERRUPTED = "The step was interrupted."


class _ExecutorRequest(Struct, frozen=True):
    """A request of the executor's that the client has yet to answer."""

    id: int  # The executor's own.
    method: str
    sent_at: float
    read_bytes: int = 0
    tool: str = ""
    args_bytes: int = 0
    args_blob: Blob | None = None
    is_repeat: bool = False


class _ClientRead(Struct, frozen=True):
    """A `read` of the client's that the executor has yet to answer."""

    id: Id  # The client's own.
    length: int


class Relay:
    """Each method that takes an event returns the actions that follow from it, in order."""

    def __init__(
        self, request: CheckedRequest, sizes: Sizes, ids: Iterator[int], now: Callable[[], float]
    ) -> None:
        """`ids` numbers the requests to the client, and outlives the run. `now` tells the time."""
        self.tool_calls = 0
        self.closed = self._interrupted = False
        self._job, self._limits, self._sizes = request.job, request.limits, sizes
        self._ids, self._now = ids, now
        self._decoder = framing.Decoder(sizes.message_bytes)
        self._max_decoded_bytes = max_decoded_bytes(sizes.value_bytes)
        self._actions: list[Action] = []
        self._tool_names = dict.fromkeys(tool.name for tool in self._job.tools or ())
        # Both by the id under which the broker passed the request on.
        self._executor_requests: dict[Id | None, _ExecutorRequest] = {}
        self._client_reads: dict[Id | None, _ClientRead] = {}
        self._last_read_id = jsonrpc.EXECUTE_ID
        self._calls_in_flight = self._args_blob_bytes = 0
        self._client_offers = Offers(sizes.chunk_limit(self._job))
        self._executor_offers = Offers(sizes.chunk_limit(self._job))
        self._delivered = False
        self._held_calls = self._recorded_bytes = 0
        for blob in self._job.blobs:
            self._client_offers.add(blob)

    @property
    def waits_for_client(self) -> bool:
        return bool(self._executor_requests)

    def expects_reply(self, id: Id | None) -> bool:
        return id in self._executor_requests

    def feed(self, data: bytes) -> None:
        """Take bytes from the executor. Call `next_message` until it returns None."""
        if not self.closed:
            self._decoder.feed(data)

    def next_message(self, unread_bytes: int) -> list[Action] | None:
        """Handle the executor's next message, or return None if there is no whole one.

        `unread_bytes` is how much of what was sent to the executor is still held in the broker.
        """
        try:
            if self.closed or (body := self._decoder.next_body()) is None:
                return None
            max_unread_bytes = _MAX_UNREAD_MESSAGES * self._sizes.message_bytes
            _require(unread_bytes <= max_unread_bytes, "it does not read")
            if json_cost.fits(body, self._max_decoded_bytes):
                verdict = self._on_executor_message(jsonrpc.parse(body))
            else:
                verdict = RpcError(
                    Code.VIOLATION,
                    "The program was stopped because its value or a call's arguments would take "
                    f"over {self._max_decoded_bytes // MB} MB to decode. Send fewer items.",
                )
        except (framing.FrameError, RpcError) as error:
            verdict = RpcError(
                Code.VIOLATION,
                f"The program was stopped because it broke the sandbox's protocol ({error}). "
                "Do not write to descriptors that the program did not open.",
            )
        if verdict is None:
            return self._take_actions()
        at_call_limit = isinstance(verdict, RpcError) and verdict.code == Code.TOOL_LIMIT
        if at_call_limit and self._job.session:
            # The verdict first, so that the program has its signal before its calls fail.
            return [EndRun(verdict), *self.interrupt()]
        return [*self.close(), EndRun(verdict)]

    def client_read(self, id: Id, read: Read) -> list[Action]:
        """Pass a client's `read` on to the executor, or refuse it."""
        try:
            if self.closed or self._interrupted:
                raise RpcError(Code.INVALID_PARAMS, _RUN_HAS_ENDED)
            self._executor_offers.begin_read(read)
        except RpcError as error:
            self._to_client(jsonrpc.error(id, error.code, error.message))
        else:
            self._last_read_id += 1
            self._client_reads[self._last_read_id] = _ClientRead(id, read.length)
            self._to_executor(jsonrpc.request(self._last_read_id, "read", read))
        return self._take_actions()

    def client_reply(self, response: Response) -> list[Action]:
        """Pass a client's reply on to the executor. One that nobody waits for is dropped."""
        if (request := self._executor_requests.pop(response.id, None)) is None:
            return []
        try:
            self._to_executor(self._rebuild_reply(request, response))
            failed = response.error is not None
        except (framing.FrameError, RpcError) as error:
            self._fail(request.id, f"The reply could not be passed on: {error}")
            failed = True
        if request.method == "read":
            self._client_offers.end_read()
        elif request.method == "call_tool":
            self._calls_in_flight -= 1
            if request.args_blob:
                self._args_blob_bytes -= request.args_blob.size
                self._executor_offers.withdraw(request.args_blob)
            size = response.result_blob.size if response.result_blob else len(response.result)
            if self._job.pausable and response.error and response.error.code == Code.HELD:
                self._held_calls += not request.is_repeat
                self._record(request, "held")
            else:
                self._record(request, "failed" if failed else "succeeded", size)
        return self._take_actions()

    def interrupt(self) -> list[Action]:
        """Relay nothing more, but fail what the executor asks, so that it can reach its outcome."""
        self._interrupted = True
        for request in self._executor_requests.values():
            self._fail(request.id, _INTERRUPTED)
        return self._settle()

    def close(self) -> list[Action]:
        """Relay nothing more, and settle all that is pending."""
        self.closed = True
        return self._settle()

    def _settle(self) -> list[Action]:
        for request in self._executor_requests.values():
            if request.method == "call_tool":
                self._record(request, "unanswered")
        for read in self._client_reads.values():
            self._to_client(jsonrpc.error(read.id, Code.INVALID_PARAMS, _RUN_HAS_ENDED))
        self._executor_requests.clear()
        self._client_reads.clear()
        return self._take_actions()

    def _on_executor_message(self, message: Request | Response) -> Verdict | None:
        if not isinstance(message.id, int) or not 0 <= message.id < MAX_COUNT:
            raise RpcError(Code.VIOLATION, "a message has no usable id")
        if isinstance(message, Request):
            _require(message.method in self._EXECUTOR_METHODS, "no such method")
            if self._interrupted:
                self._fail(message.id, _INTERRUPTED)
                return None
            return self._EXECUTOR_METHODS[message.method](self, message.id, message)
        _require(not message.error and not message.result_blob, "it may not send errors")
        if message.id == jsonrpc.EXECUTE_ID and message.chunk is None:
            return jsonrpc.convert(message.result, Outcome)
        if not self._interrupted:
            self._on_chunk(message.id, message.chunk or b"")
        return None

    def _on_chunk(self, id: int, chunk: bytes | memoryview) -> None:
        _require(id in self._client_reads, "it answered what nobody asked")
        _require(len(chunk) == self._client_reads[id].length, "a chunk has the wrong length")
        self._executor_offers.end_read()
        client_id = self._client_reads.pop(id).id
        if self._job.binary and isinstance(client_id, int) and 0 <= client_id < MAX_COUNT:
            self._to_client(pack_chunk(client_id, chunk))
        else:
            self._to_client(jsonrpc.result(client_id, chunk))

    def _on_call_tool(self, id: int, message: Request) -> RpcError | None:
        call = jsonrpc.convert(message.params, CallParams)
        forms = call.args, call.args_blob, call.held
        _require(forms.count(None) == len(forms) - 1, "a call needs its args, once")
        _require(self._calls_in_flight < MAX_CALLS_IN_FLIGHT, "too many calls are in flight")
        if call.held:  # Each may be asked for once more, and has been counted.
            _require(self._held_calls > 0, "no call is held")
            self._held_calls -= 1
        elif self.tool_calls >= self._limits.tool_calls:
            if self._job.session:
                self._fail(id, _INTERRUPTED)
            return RpcError(
                Code.TOOL_LIMIT,
                f"The program was stopped at its limit of {self._limits.tool_calls} tool calls "
                "(tool_calls). Ask for more in each call, or split the work over several runs.",
            )
        else:
            self.tool_calls += 1
        blob = call.args_blob
        args_bytes = blob.size if blob else len(message.params)
        is_listed = call.tool in self._tool_names or (self._job.http and call.tool == HTTP_TOOL)
        if self._job.tools is not None and not is_listed:
            listed = ", ".join(self._tool_names)[:_MAX_TOOL_LIST_CHARS] or "none"
            self._fail(id, f"There is no tool named {call.tool!r}. The tools are: {listed}.")
            # Without the name, which is the program's own text.
            self._actions.append(RecordCall("", "unlisted", args_bytes, 0, 0.0))
            return None
        if blob:
            self._accept_offer(blob, self._sizes.value_bytes - self._args_blob_bytes)
        if self._job.stream:
            self._actions.append(FlushOutput())
        request = _ExecutorRequest(
            id, "call_tool", self._now(), 0, call.tool, args_bytes, blob, is_repeat=bool(call.held)
        )
        if self._ask_client(request, call):
            self._calls_in_flight += 1
            self._args_blob_bytes += blob.size if blob else 0
        else:
            self._fail(id, "The arguments do not fit one message (--max-message-bytes).")
            self._record(request, "failed")
        return None

    def _on_read(self, id: int, message: Request) -> None:
        read = jsonrpc.convert(message.params, Read)
        self._client_offers.begin_read(read)
        self._ask_client(_ExecutorRequest(id, "read", self._now(), read_bytes=read.length), read)

    def _on_deliver(self, id: int, message: Request) -> None:
        delivery = jsonrpc.convert(message.params, Delivery)
        _require(self._job.chunks and not self._delivered, "no delivery is expected")
        _require(self._job.keep_state or not delivery.state, "no state was asked for")
        self._delivered = True
        for blob in (delivery.value, delivery.images):
            if blob:
                self._accept_offer(blob, self._sizes.value_bytes)
        if delivery.state:
            self._accept_offer(delivery.state, self._job.max_state_bytes or 0)
        if delivery.files:
            self._accept_offer(delivery.files, self._sizes.archive_bytes)
        request = _ExecutorRequest(id, "deliver", self._now())
        _require(self._ask_client(request, delivery), "the delivery is too large")

    def _on_record(self, _: int, message: Request) -> RpcError | None:
        """The client gets it as a notification, and nobody answers."""
        _require(self._job.pausable, "the run is not pausable")
        record = jsonrpc.convert(message.params, Record)
        notification = jsonrpc.notification("record", record)
        self._recorded_bytes += len(notification)
        _require(len(notification) <= self._sizes.message_bytes, "a record is too large")
        _require(self._recorded_bytes <= self._sizes.value_bytes, "the recording is too long")
        self._to_client(notification)
        if record.blocked:
            return RpcError(Code.PAUSED, "The program was stopped, since it waits for held calls.")
        return None

    _EXECUTOR_METHODS: ClassVar[
        Mapping[str, Callable[["Relay", int, Request], RpcError | None]]
    ] = {
        "call_tool": _on_call_tool,
        "read": _on_read,
        "deliver": _on_deliver,
        "record": _on_record,
    }

    def _accept_offer(self, blob: Blob, max_bytes: int) -> None:
        _require(self._job.chunks, "this client takes no blobs")
        _require(blob.size <= max_bytes, "a blob is over its limit")
        self._executor_offers.add(blob)

    def _ask_client(self, request: _ExecutorRequest, params: object) -> bool:
        """Pass a request on, unless it would be over the size limit. Return whether it went."""
        try:
            message = jsonrpc.request(id := next(self._ids), request.method, params)
        except RecursionError:
            raise RpcError(Code.VIOLATION, "a message is nested too deeply") from None
        if len(message) > self._sizes.message_bytes:
            return False
        self._executor_requests[id] = request
        self._to_client(message)
        return True

    def _rebuild_reply(self, request: _ExecutorRequest, response: Response) -> bytes:
        if error := response.error:
            return jsonrpc.error(request.id, error.code, error.message, jsonrpc.failure_data(error))
        if blob := response.result_blob:
            _require(self._job.chunks and request.method == "call_tool", "no blob is expected")
            check_blob_size("it", blob, self._sizes.value_bytes, "--max-value-mb")
            self._client_offers.add(blob)
            return jsonrpc.result_blob(request.id, blob)
        if request.method == "read":
            chunk: bytes | memoryview | None = response.chunk
            if chunk is None:
                chunk = jsonrpc.convert(response.result, bytes)
            _require(len(chunk) == request.read_bytes, "a chunk has the wrong length")
            return pack_chunk(request.id, chunk)
        _require(response.chunk is None, "only a `read` is answered with a chunk")
        return jsonrpc.result(request.id, response.result)

    def _fail(self, id: int, message: str) -> None:
        self._to_executor(jsonrpc.error(id, Code.TOOL_FAILED, message))

    def _record(self, call: _ExecutorRequest, outcome: CallOutcome, result_bytes: int = 0) -> None:
        wait_s = self._now() - call.sent_at
        self._actions.append(RecordCall(call.tool, outcome, call.args_bytes, result_bytes, wait_s))

    def _to_client(self, message: bytes) -> None:
        self._actions.append(SendToClient(message))

    def _to_executor(self, message: bytes) -> None:
        """Raises `FrameError` if the message is over the size limit."""
        self._actions.append(SendToExecutor(framing.encode(message, self._sizes.message_bytes)))

    def _take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise RpcError(Code.VIOLATION, otherwise)
