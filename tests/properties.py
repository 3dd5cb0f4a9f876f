"""What must hold for any bytes. The property tests and `scripts/fuzz` both check these."""

import contextlib
import itertools
import json

import framing
import jsonrpc
from broker import settings
from broker.identity import Identity
from broker.runs import request

MAX_BYTES = 64
_SETTINGS = settings.parse([])
_PAYLOADS = (jsonrpc.CallParams, jsonrpc.Read, jsonrpc.Delivery, jsonrpc.Outcome, bytes)
_PAYLOADS += (jsonrpc.Record,)


def decode(stream, cuts):
    """Feed pieces of the sizes in `cuts`, then the rest. Return the bodies and the error."""
    decoder, bodies = framing.Decoder(MAX_BYTES), []
    edges = [0, *itertools.accumulate(cuts), len(stream)]
    try:
        for start, end in itertools.pairwise(edges):
            decoder.feed(stream[start:end])
            bodies.extend(iter(decoder.next_body, None))
    except framing.FrameError as error:
        return bodies, str(error)
    return bodies, None


def check_frames(stream, cuts):
    bodies, error = decode(stream, [])
    assert decode(stream, cuts) == (bodies, error)
    assert stream.startswith(b"".join(framing.encode(body, MAX_BYTES) for body in bodies))


def check_message(data):
    """Only `RpcError` escapes, and the answer that it makes is short, valid JSON."""
    try:
        message = jsonrpc.parse(data)
        if isinstance(message, jsonrpc.Response):
            raw = message.result
            if raw:  # The broker passes these bytes on as they are.
                assert bytes(jsonrpc.parse(jsonrpc.result(message.id, raw)).result) == bytes(raw)
        else:
            raw = message.params
        for kind in _PAYLOADS:
            with contextlib.suppress(jsonrpc.RpcError):
                jsonrpc.encode(jsonrpc.convert(raw, kind))
        request.check(raw, Identity(_SETTINGS.limits, _SETTINGS.policy), _SETTINGS.sizes)
    except jsonrpc.RpcError as error:
        answer = jsonrpc.error(error.id, error.code, error.message)
        assert len(answer) < 8192 and json.loads(answer)["error"]["code"] == error.code
