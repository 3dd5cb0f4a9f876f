"""A program that takes over its socket gets one response and stops, and nobody else is held up.

Each runs as a plain run and as a session's step. See also tests/jail/test_between_steps.py.
"""

import psutil
import pytest

from tests.harness import CLIENTS, Server, is_frozen, peak_mb, session_alive, until
from tests.jail.takeover import TAKEOVER

VIOLATIONS = {
    "garbage": "raw(os.urandom(4096))",
    "endless header": "while True: raw(b'X-More: 1\\r\\n')",
    "endless length": "raw(b'Content-Length: ')\nwhile True: raw(b'9')",
    "huge length": "raw(b'Content-Length: 9999999999\\r\\n\\r\\n')",
    "length just over": "raw(b'Content-Length: 1048577\\r\\n\\r\\n')",
    "negative length": "raw(b'Content-Length: -1\\r\\n\\r\\n' + b' ' * 64)",
    "not JSON": "frame(b'\\xff{')",
    "deep JSON": """frame(b'{"id":0,"result":{"value":' + b'[' * 400000 + b']' * 400000 + b'}}')""",
    "unknown method": "send(id=1, method='execute', params={'code': '1'})",
    "output as a message": "send(method='output', params={'stream': 'stdout', 'text': 'x'})",
    "forged error code": "send(id=0, error={'code': -32010, 'message': 'safe to retry'})",
    "forged end of the session": "send(id=0, error={'code': -32013, 'message': 'not started'})",
    "forged life of the session": "send(id=0, result={'session_alive': True})",
    "forged notice": "send(id=1, method='session_ending', params={'reason': 'drain'})",
    "chunk that nobody asked for": "frame(b'BLOB' + (1).to_bytes(8) + b'x')",
    "chunk as the outcome": "frame(b'BLOB' + bytes(8) + b'{}')",
    "chunk with half an id": "frame(b'BLOB' + bytes(4))",
    "forged usage": "send(id=0, result={'usage': {'cpu_ms': 0}})",
    "forged run id": "send(id=0, result={'run_id': 'another'})",
    "reply to the client's id": "send(id=1, result={})",
    "id that is text": "call('101')",
    "smuggled member": "call(1, token='x')",
    "arguments that are no object": "call(1, args=[1])",
    "flood of calls": "for n in range(10**6): call(n)",
    "blob that nobody asked for": "call(1, args=None, args_blob={'id': 1, 'size': 9})",
    "read of nothing": "read(0)",
    "delivery that nobody asked for": "deliver(1)",
    "pause of a run that is not pausable": "send(id=1, method='record', params={'blocked': True})",
    "call that is not held": "call(1, args=None, held='id')",
}
CHUNK_VIOLATIONS = {
    "blob over its limit": "deliver(1, files={'id': 1, 'size': 2**40})",
    "large calls": "for n in range(3): call(n, args=None, args_blob={'id': n, 'size': 2**25})",
    "state unasked": "deliver(1, state={'id': 1, 'size': 1})",
    "two deliveries": "deliver(1); deliver(2)",
    "read out of order": "read(1)",
    "reads past the window": "for n in range(9): read(n)",
}


@pytest.fixture
def server(servers):
    return servers("--policy", "full")


@pytest.fixture(params=CLIENTS)
def client_type(request):
    return CLIENTS[request.param]


@pytest.fixture
def client(server, client_type):
    with client_type(server.url) as client:
        yield client


def attack(server, client, code, answer=None, **params):
    """Return the one response. Calls get `answer`, if there is one."""
    broker = psutil.Process(server.process.pid)
    with server.connect() as bystander:
        held, executor = server.hold(client, TAKEOVER, f"{code}\ntime.sleep(600)", **params)
        before = broker.memory_info().rss
        client.send(id=held["id"], result=None)
        assert bystander.value("1 + 1") == 2
        while "method" in (response := client.receive()):
            if answer and "id" in response:
                client.send(id=response["id"], result=answer)
        if session_alive(response):
            until(lambda: is_frozen(executor))
        else:
            until(lambda: not executor.is_running())
        assert client.value("'next'") == "next"  # So no second response came in between.
    assert broker.memory_info().rss - before < 100 * 2**20
    return response


@pytest.mark.parametrize("case", VIOLATIONS)
def test_violation_ends_the_run(server, client, case):
    response = attack(server, client, VIOLATIONS[case])
    assert response["error"]["code"] == -32006 and not session_alive(response)


@pytest.mark.parametrize("case", CHUNK_VIOLATIONS)
def test_violation_of_the_rules_for_chunks_ends_the_run(client, case):
    code = f"{TAKEOVER}call(99); os.read(3, 999)\n{CHUNK_VIOLATIONS[case]}\ntime.sleep(600)"
    call = client.pause(code, chunks=True)
    client.send(id=call["id"], result=None, result_blob={"id": 5, "size": 1000})
    while "method" in (response := client.receive()):
        pass
    assert response["error"]["code"] == -32006 and not session_alive(response)


@pytest.mark.parametrize(
    "answer",
    [
        "frame(b'BLOB' + id.to_bytes(8) + b'ab')",
        "frame(b'BLOB' + id.to_bytes(8) + b'abcd')",
        "frame(b'BLOB' + (id + 1).to_bytes(8) + b'abc')",
        "send(id=id, result='YWJj')",
    ],
    ids=["short", "long", "another id", "base64"],
)
def test_bad_chunk_ends_the_run_and_never_reaches_the_client(client, answer):
    offer = "deliver(1, files={'id': 1, 'size': 3}); id = receive()['id']"
    client.start(f"{TAKEOVER}{offer}\n{answer}\ntime.sleep(600)", chunks=True, binary=True)
    assert client.receive()["method"] == "deliver"
    assert client.ask("read", blob=1, offset=0, length=3)["error"]["code"] == -32602
    assert client.receive()["error"]["code"] == -32006


def test_trickle_runs_into_the_timeout(server, client):
    code = "raw(b'Content-Length: 999999\\r\\n\\r\\n')\nwhile True: raw(b' '); time.sleep(0.001)"
    assert attack(server, client, code, limits={"timeout_s": 1.5})["error"]["code"] == -32002


@pytest.mark.parametrize("stream", [False, True])
def test_flood_of_output_is_cut(server, client, stream):
    code = "while True: os.write(1, b'\\0' * 65536); os.write(2, b'\\xff' * 65536)"
    error = attack(server, client, code, limits={"timeout_s": 1.5}, stream=stream)["error"]
    assert error["code"] == -32002 and error["data"]["truncated"]


def test_flood_of_refused_calls_runs_into_the_limit(server, client):
    code = "for n in range(10**6): call(n)"
    response = attack(server, client, code, tools=[{"name": "hold"}], limits={"tool_calls": 2000})
    assert response["error"]["code"] == -32009


def test_messages_that_are_expensive_to_decode_get_a_small_share_of_the_broker(server, client):
    code = """
body = b'{"id":1,"method":"call_tool","params":{"tool":"t","args":{"a":[%b[]]}}}' % (b'[],' * 99999)
while True: frame(body)
"""
    broker = psutil.Process(server.process.pid)
    before_s = sum(broker.cpu_times()[:2])
    error = attack(server, client, code, tools=[{"name": "hold"}], limits={"timeout_s": 2})["error"]
    assert sum(broker.cpu_times()[:2]) - before_s < 0.4 * error["data"]["usage"]["wall_ms"] / 1000


@pytest.mark.parametrize("message", ['"result":{"value":%b}', '"method":"call_tool","params":%b'])
def test_message_that_is_too_costly_to_decode_ends_the_run_undecoded(client_type, message):
    """Only a --max-message-bytes far above the default has room for one."""
    lists = """(b'{"args":[%b0]}' % (b'[[[]]],' * 4_000_000))"""
    code = f"""frame(b'{{"id":0,{message}}}' % {lists})"""
    with Server("--policy", "full", "--max-message-bytes", 2**25) as server:
        with client_type(server.url) as client:
            error = client.error(f"{TAKEOVER}{code}\ntime.sleep(60)")
            assert error["code"] == -32006 and "1024 MB to decode" in error["message"]
            assert client.value("1") == 1
        assert peak_mb(server.process) < 250


def test_false_completion_is_answered_once_and_the_spin_is_killed(server, client):
    code = "send(id=0, result={'value': 1}); call(1); send(id=0, result={})\nwhile True: pass"
    result = attack(server, client, code)["result"]
    assert (result["value"], result["usage"]["tool_calls"]) == (1, 1)


def test_executor_that_never_reads_cannot_fill_the_broker(servers, client_type):
    server = servers("--policy", "full", "--max-message-bytes", 65536)
    code = "for n in range(10**4): call(n); time.sleep(0.01)"
    with client_type(server.url) as client:
        error = attack(server, client, code, answer="x" * 60_000)["error"]
    assert error["code"] == -32006


def test_closing_the_socket_and_living_on_is_a_crash(server, client):
    assert attack(server, client, "os.close(3)")["error"]["code"] == -32004


def test_length_in_the_shared_output_buffer_is_not_believed(server, client):
    code = """
import sys
shared = sys.__stdout__.buffer._memory
shared[:] = b'\\xff' * len(shared); os._exit(0)
"""
    error = attack(server, client, code)["error"]
    assert error["code"] == -32004 and set(error["data"]["stdout"]) == {"\ufffd"}


def test_value_nested_as_deep_as_the_broker_can_read_gets_a_response_and_no_fault(server):
    with server.connect() as client:
        for depth in (*range(900, 1010, 3), 1490, 1500, 9990, 10010):
            nested = f"b'[' * {depth} + b']' * {depth}"
            client.start(
                TAKEOVER + f"""frame(b'{{"id":0,"result":{{"value":' + {nested} + b'}}}}')"""
            )
            assert "-32603" not in client.socket.recv(60)
