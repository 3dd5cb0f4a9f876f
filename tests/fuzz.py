"""Feeds atheris's bytes to the parsers, and plays them as scenarios against the relay.

`scripts/fuzz` runs it.
"""

import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["framing", "jsonrpc", "broker", "toolcell"]):
    from tests.broker.relay_scenario import play
    from tests.properties import check_frames, check_message

# msgspec is C and gives no coverage to steer by, so the fuzzer starts from every kind of message.
SEEDS = (
    b"Content-Length: 2\r\n\r\n{}Content-Length: 0\r\n\r\n",
    b'{"id":1,"method":"execute","params":{"code":"1","policy":"strict","tool_style":"sync",'
    b'"tools":[{"name":"a-b","input_schema":{}}],"inputs":{"x":[1.5]},"limits":{"cpu_s":1}}}',
    b'{"id":"a","method":"execute","params":{"code":"","chunks":true,"keep_state":true,'
    b'"files_blob":{"id":1,"size":9},"state_blob":{"id":2,"size":0}}}',
    b'{"jsonrpc":"2.0","id":2,"method":"call_tool","params":{"tool":"t","args":{"a":"\\u00e9"}}}',
    b'{"id":3,"method":"read","params":{"blob":1,"offset":0,"length":9}}',
    b'{"id":4,"method":"deliver","params":{"value":{"id":1,"size":2},"state_dropped":["f"]}}',
    b'{"id":0,"result":{"value":[],"error":{"type":"E","message":"","line":1,"traceback":""}}}',
    b'{"id":5,"result":"AAEC"}',
    b"BLOB\0\0\0\0\0\0\0\5data",
    b'{"id":8,"method":"execute","params":{"code":"","session":"save","chunks":true,"binary":true}}',
    b'{"id":6,"result":null,"result_blob":{"id":1,"size":2}}',
    b'{"id":7,"error":{"code":-32001,"message":"no"}}',
)
SCENARIO_SEEDS = [random.Random(seed).randbytes(1000) for seed in range(100)]


def check(data):
    check_frames(data, [byte % 32 + 1 for byte in data[-8:]])
    check_message(data)
    play(data)


with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate([*SEEDS, *SCENARIO_SEEDS]):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([*sys.argv, "-timeout=5", corpus], check)
    atheris.Fuzz()
