"""The broker's end of an executor's socket, with the test in the executor's place."""

import asyncio
import os
import socket

import pytest
import uvloop

from broker.executors.channel import Channel


def with_channel(test):
    def run():
        async def main():
            loop = asyncio.get_running_loop()
            ours, theirs = socket.socketpair()
            theirs.setblocking(False)
            channel = Channel(ours, loop)
            try:
                with theirs:
                    await asyncio.wait_for(test(channel, theirs), 20)
            finally:
                channel.close()

        uvloop.run(main())

    return run


@with_channel
async def test_writes_never_wait_and_arrive_in_order(channel, theirs):
    frames = [os.urandom(2**20), b"small", os.urandom(2**20)]
    for frame in frames:
        channel.write(frame)
    assert channel.unread_bytes() > 2**20
    received = b""
    while len(received) < sum(map(len, frames)):
        received += await asyncio.get_running_loop().sock_recv(theirs, 2**20)
    assert received == b"".join(frames) and channel.unread_bytes() == 0


@with_channel
async def test_what_was_sent_before_the_end_is_read_even_after_a_failed_write(channel, theirs):
    theirs.send(b"outcome")
    theirs.close()
    channel.write(b"a late reply")
    assert channel.is_closing() and channel.unread_bytes() == 0
    assert [await channel.read(), await channel.read()] == [b"outcome", b""]


@with_channel
async def test_executor_that_shuts_its_reading_side_has_ended_the_socket(channel, theirs):
    theirs.shutdown(socket.SHUT_RD)
    channel.write(b"a reply")
    assert await channel.read() == b""


@with_channel
async def test_end_with_a_job_unread_is_a_reset(channel, theirs):
    channel.write(b"job")
    theirs.close()
    with pytest.raises(ConnectionResetError):
        await channel.read()


@with_channel
async def test_end_with_most_of_a_job_unsent_is_a_reset(channel, theirs):
    channel.write(bytes(2**22))
    theirs.close()
    with pytest.raises(ConnectionError):
        await channel.read()
    assert channel.unread_bytes() == 0


@with_channel
async def test_discarded_bytes_and_a_cancelled_read_leave_no_trace(channel, theirs):
    reading = asyncio.create_task(channel.read())
    await asyncio.sleep(0)
    reading.cancel()
    theirs.send(b"stale" * 20_000)
    channel.discard()
    theirs.send(b"fresh")
    assert await channel.read() == b"fresh"


@with_channel
async def test_closing_wakes_the_reader_with_the_error(channel, _):
    asyncio.get_running_loop().call_soon(channel.close, TimeoutError())
    with pytest.raises(TimeoutError):
        await channel.read()
