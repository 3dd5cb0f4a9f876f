import random
import socket
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import framing
from tests.properties import MAX_BYTES, check_frames, decode

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
bodies = st.lists(st.binary(max_size=MAX_BYTES), max_size=5)
cuts = st.lists(st.integers(1, 40))
pieces = st.sampled_from([b"Content-Length: ", b"\r\n", b"\r\n\r\n", b"0", b"3", b"99", b"-", b" "])
frames = st.binary(max_size=9).map(lambda body: framing.encode(body, MAX_BYTES))
streams = st.lists(pieces | frames | st.binary(max_size=4)).map(b"".join)


@seeded
@given(bodies, cuts)
def test_what_is_encoded_is_decoded_however_it_is_split(bodies, cuts):
    stream = b"".join(framing.encode(body, MAX_BYTES) for body in bodies)
    assert decode(stream, cuts) == (bodies, None)


@seeded
@given(streams, cuts)
def test_any_split_of_any_bytes_gives_the_same_bodies_and_the_same_error(stream, cuts):
    check_frames(stream, cuts)


@pytest.mark.parametrize(
    "header", ["+1", "01", " 1", "1 ", "-1", "0x1", "1_0", "\u0661", "1\r\nOther: 1", "1\n", ""]
)
def test_grammar_is_strict(header):
    bodies, error = decode(f"Content-Length: {header}\r\n\r\n".encode() + bytes(40), [])
    assert not bodies and "Content-Length" in error


def test_length_is_refused_before_any_of_the_body():
    assert "over the limit" in decode(b"Content-Length: %d\r\n\r\n" % (MAX_BYTES + 1), [])[1]
    with pytest.raises(framing.FrameError, match="--max-message-bytes"):
        framing.encode(bytes(MAX_BYTES + 1), MAX_BYTES)


@pytest.mark.parametrize("frame_count", [1, 2000])
def test_work_is_linear(frame_count):
    """Counts the bytes that each step allocates. A decoder that copied its buffer would fail."""
    stream = framing.encode(bytes(200_000 // frame_count), 2**20) * frame_count
    step = 100 if frame_count == 1 else len(stream)
    decoder, copied, found = framing.Decoder(2**20), 0, 0
    tracemalloc.start()
    try:
        for start in range(0, len(stream), step):
            data, body = stream[start : start + step], b""
            while body is not None:
                tracemalloc.reset_peak()
                before, _ = tracemalloc.get_traced_memory()
                decoder.feed(data)
                data, body = b"", decoder.next_body()
                copied += tracemalloc.get_traced_memory()[1] - before
                found += body is not None
    finally:
        tracemalloc.stop()
    assert found == frame_count and copied < 40 * len(stream)


def test_blocking_reader_returns_none_at_an_end_in_mid_frame():
    body = random.Random(0).randbytes(100)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall((framing.encode(body, 100) * 2)[:-1])
        theirs.shutdown(socket.SHUT_WR)
        decoder = framing.Decoder(100)
        assert [framing.read_blocking(ours, decoder) for _ in range(2)] == [body, None]
