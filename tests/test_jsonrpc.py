import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jsonrpc
from tests.properties import check_message
from toolcell._shared.protocol import pack_chunk

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
WORDS = "jsonrpc id method params result error result_blob code message tool args tools name limits"
names = st.sampled_from([*WORDS.split(), "inputs", "size", "value", "cpu_s"]) | st.text(max_size=3)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | names | st.just("\ud800")
values = st.recursive(
    leaves, lambda v: st.lists(v, max_size=3) | st.dictionaries(names, v, max_size=4), max_leaves=12
)
messages = st.dictionaries(names, values, max_size=4) | st.fixed_dictionaries(
    {"id": leaves, "method": names, "params": st.dictionaries(names, values, max_size=3)}
)


@seeded
@given(messages, st.integers(0, 80), st.binary(max_size=2))
def test_one_error_type_escapes_whatever_is_sent(message, position, damage):
    data = json.dumps(message).encode()
    check_message(data)
    check_message(data[:position] + damage + data[position + 1 :])


@seeded
@given(st.integers() | st.text(max_size=256), st.text(min_size=1), st.lists(st.text()))
def test_request_survives_a_round_trip(id, method, params):
    request = jsonrpc.parse(jsonrpc.request(id, method, params))
    assert (request.id, request.method, json.loads(bytes(request.params))) == (id, method, params)


@pytest.mark.parametrize(
    "params",
    [
        "[" * 2**19,
        '{"a":' * 2**17,
        '{"code": "", "limits": {"tool_calls": ' + "9" * 2**20 + "}}",
        "{" + '"code": "",' * 2**16 + '"' + "k" * 2**18 + '": 1}',
        '{"code": "", "tools": [' + '{"name": "a"},' * 2**16 + '{"name": "a"}]}',
    ],
    ids=["arrays", "objects", "digits", "members", "tools"],
)
def test_megabyte_built_to_be_slow_is_refused_briefly(params):
    """Each would take minutes, past the suite's time limit, in a parser that is quadratic."""
    check_message(f'{{"id": 1, "method": "execute", "params": {params}}}'.encode())


@pytest.mark.parametrize(
    ("data", "code", "id"),
    [
        (b'{"id": 4, "method": 5}', -32600, 4),
        (b'{"id": [], "method": "info"}', -32600, None),
        (b'{"id": 4, "method": 5', -32700, None),
    ],
)
def test_bad_message_keeps_its_id_where_that_is_sound(data, code, id):
    with pytest.raises(jsonrpc.RpcError) as caught:
        jsonrpc.parse(data)
    assert (caught.value.code, caught.value.id) == (code, id)


@seeded
@given(st.integers(0, 2**64 - 1), st.binary(max_size=20), st.integers(0, 11))
def test_chunk_is_a_mark_an_id_and_any_bytes(id, data, cut):
    message = b"BLOB" + id.to_bytes(8, "big") + data
    response = jsonrpc.parse(message)
    assert (response.id, bytes(response.chunk), response.error) == (id, data, None)
    assert pack_chunk(id, data) == message
    with pytest.raises(jsonrpc.RpcError):
        jsonrpc.parse(message[:cut])


def test_null_result_is_a_response():
    assert bytes(jsonrpc.parse(b'{"id": 1, "result": null}').result) == b"null"
