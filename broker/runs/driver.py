"""The relay's I/O: reads the executor's socket, and carries out the actions that come back."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from broker import metrics
from broker.executors.activity import Activity
from broker.executors.handle import Executor
from broker.executors.scheduler import Scheduler
from broker.logs import log
from broker.runs.actions import (
    Action,
    EndRun,
    FlushOutput,
    RecordCall,
    SendToClient,
    SendToExecutor,
    Verdict,
)
from broker.runs.clock import Clock
from broker.runs.output import Output
from broker.runs.relay import Relay
from jsonrpc import Id, Read, Response

# After a message that took longer than this to handle, its run pauses for nine times as long, so
# that it gets a tenth of the broker's time.
_SLOW_MESSAGE_S = 0.003
_PAUSE_FACTOR = 9


class Client(Protocol):
    """What a run needs of its client's socket."""

    request_ids: Iterator[int]
    caught_up: asyncio.Event  # Clear while the client is not reading fast enough.

    def post(self, message: bytes) -> None: ...


class RelayDriver:
    def __init__(
        self,
        relay: Relay,
        log_fields: Mapping[str, str],
        client: Client,
        executor: Executor,
        output: Output,
        end_run: Callable[[Verdict], object],
        scheduler: Scheduler,
        activity: Activity,
    ) -> None:
        self.relay = relay
        self.clock = Clock(activity, executor.stdout_buffer)
        self.drained = asyncio.Event()  # Set if the socket ends before the run does.
        self.job_was_never_read = executor.channel.is_closing()  # It was never sent.
        self._log_fields, self._client, self._executor = log_fields, client, executor
        self._output, self._end_run = output, end_run
        self._scheduler, self._activity = scheduler, activity

    async def listen(self) -> None:
        """Relay the executor's messages until the relay or the socket closes."""
        relay, channel = self.relay, self._executor.channel
        any_message = False
        try:
            while not relay.closed and (data := await channel.read()):
                relay.feed(data)
                while True:
                    started = time.thread_time()
                    if (actions := relay.next_message(channel.unread_bytes())) is None:
                        break
                    any_message = True
                    self._perform(actions)
                    spent_s = time.thread_time() - started
                    if relay.closed:
                        break
                    # Even a pause of zero lets other runs go first.
                    await asyncio.sleep(_PAUSE_FACTOR * spent_s if spent_s > _SLOW_MESSAGE_S else 0)
                    await self._client.caught_up.wait()
        except ConnectionError:  # The kernel reports a reset if it closed with bytes unread.
            self.job_was_never_read = not any_message
        if not relay.closed:
            self.drained.set()

    def client_read(self, id: Id, read: Read) -> None:
        self._perform(self.relay.client_read(id, read))

    def client_reply(self, response: Response) -> bool:
        """Return whether the reply was expected."""
        expected = self.relay.expects_reply(response.id)
        self._perform(self.relay.client_reply(response))
        return expected

    def interrupt(self) -> None:
        self._perform(self.relay.interrupt())

    def close(self) -> None:
        self._perform(self.relay.close())

    def _perform(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case SendToClient():
                    self._client.post(action.message)
                    self._scheduler.rest(self._activity)
                case SendToExecutor():
                    self._scheduler.wake(self._activity)
                    self._executor.channel.write(action.frame)
                case FlushOutput():
                    self._output.read_now()
                case RecordCall():
                    self._record(action)
                case EndRun():
                    self._end_run(action.verdict)
        self.clock.set_waiting(self.relay.waits_for_client)

    def _record(self, call: RecordCall) -> None:
        metrics.count(metrics.TOOL_CALLS, call.outcome)
        log.info(
            "tool_call",
            **self._log_fields,
            tool=call.tool,
            outcome=call.outcome,
            args_bytes=call.args_bytes,
            result_bytes=call.result_bytes,
            wait_ms=round(call.wait_s * 1000, 1),
        )
