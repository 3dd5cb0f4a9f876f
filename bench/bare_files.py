"""A bare `websockets` server, the baseline for moving a file. It prints its URL.

A file is a series of binary messages, and then a text message. To "in", which ends a file from the
client, it answers with the file's size and last bytes. To "out", it answers with a file.
On the path /discard it only counts what it receives. On any other it gathers the file, as a server
that has a use for it must.
"""

import asyncio
import io
import random
import sys

from websockets.asyncio.server import ServerConnection, serve

BLOCKS = 50
BLOCK_BYTES = 2**20  # The largest message that `websockets` accepts by default.
BLOCK = random.Random(0).randbytes(BLOCK_BYTES)
TAIL_BYTES = 16


async def handle(connection: ServerConnection) -> None:
    assert connection.request
    gathers = connection.request.path != "/discard"
    size, tail, content = 0, b"", io.BytesIO()
    async for message in connection:
        if isinstance(message, bytes):
            size, tail = size + len(message), message[-TAIL_BYTES:]
            if gathers:
                content.write(message)
        elif message == "in":
            await connection.send(f"{size} {tail.hex()}\n")
            size, tail, content = 0, b"", io.BytesIO()
        else:
            for _ in range(BLOCKS):
                await connection.send(BLOCK)
            await connection.send("end")


async def main() -> None:
    async with serve(handle, "127.0.0.1", 0, compression=None) as server:
        print(f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
