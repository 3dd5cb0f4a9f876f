"""HTTP libraries across a session's steps, saved state and pauses."""

import pytest

from tests.engine.conftest import completed
from tests.http.library_routes import AT_ONCE, add_routes, allow, program
from tests.http.test_libraries import CONNECTION_ERRORS, GETS, LIBRARIES, PROGRAMS

CLIENTS = """
import http.client, httpx, httpx2, requests
connection = http.client.HTTPSConnection(URL.removeprefix("https://"))
def by_connection(_):
    connection.request("GET", "/")
    return connection.getresponse().read()
gets = [requests.Session().get, httpx.Client().get, httpx2.Client().get, by_connection]
def outcomes():
    found = []
    for get in gets:
        try:
            found.append(bool(get(URL)))
        except Exception as error:
            found.append("programs have no network" in str(error) and "no network")
            connection.close() if get is by_connection else None
    return found
"""


@pytest.fixture(autouse=True)
def routes(web, plain_web):
    add_routes(web)
    add_routes(plain_web)


@pytest.mark.parametrize("is_on_at_first", [True, False])
def test_clients_follow_the_setting_of_each_step(box, web, is_on_at_first):
    on = {"http": allow(web)}
    with box.session() as session:
        completed(session.run(CLIENTS, inputs={"URL": web.url}, **(on if is_on_at_first else {})))
        for _ in range(2):
            assert completed(session.run("outcomes()", **on)).value == [True] * 4
            assert completed(session.run("outcomes()")).value == ["no network"] * 4


def test_async_client_serves_later_steps(box, web):
    with box.session(http=allow(web)) as session:
        completed(session.run(f"import httpx\nclient = httpx.AsyncClient(base_url={web.url!r})"))
        completed(session.run("await client.get('/cookies')"))
        completed(session.run("await client.get('/')"))
    assert web.requests[-1].all("Cookie") == ["a=1; b=2"]


def test_sessions_responses_and_errors_are_kept_in_state(box, web, plain_web):
    code = """
        import httpx, requests, urllib.request
        session = requests.Session()
        first, second = session.get(f"{URL}/cookies"), httpx.get(f"{URL}/cookies")
        unread = session.get(f"{URL}/chunked", stream=True)
        errors = []
        for get in requests.get, urllib.request.urlopen:
            try:
                get(REFUSED)
            except OSError as error:
                errors.append(error)"""
    names = {"URL": web.url, "REFUSED": plain_web.url}
    saved = completed(box.run(code, inputs=names, http=allow(web), keep_state=True))
    assert list(saved.state_dropped) == []
    code = "session.get(URL)\n[first.text, second.text, unread.text, [str(it) for it in errors]]"
    *texts, errors = completed(box.run(code, state=saved.state, http=allow(web))).value
    assert texts == ["set", "set", "one\ntwo\nthree\n"]
    assert [web.url in it for it in errors] == [True, True]
    assert web.requests[-1].all("Cookie") == ["a=1; b=2"]


@pytest.mark.parametrize("library", ["requests", "urllib", "httpx", "async"])
def test_interrupt_is_not_taken_for_a_connection_error(box, web, library):
    code = f"""
        while True:
            try:
                GETS[{library!r}](URL)
            except Exception as error:
                caught.append(str(error))"""
    with box.session(http=allow(web)) as session:
        completed(session.run(f"{GETS}caught = []", inputs={"URL": web.url}))
        assert not session.run(code, tool_calls=2).ok
        after = completed(session.run("caught"))
    assert (after.value, after.restarted) == ([], False)


def _targets(web):
    """A request that the program has cancelled may or may not have been sent."""
    return sorted(it.target for it in web.requests if it.path != "/hang")


def _approve_all(runner, result, http):
    pauses = 0
    while result.status == "paused":
        pauses += 1
        result = runner.resume(
            result.checkpoint, approve=[it.id for it in result.pending], http=http
        )
    assert pauses
    return completed(result)


@pytest.mark.slow
@pytest.mark.parametrize("in_session", [False, True], ids=["run", "step"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_resume_sends_no_request_again(box, web, plain_web, library, in_session):
    """The program pauses in the middle of its threads or tasks, and after all that it does."""
    code = program(PROGRAMS[library], URL=web.url, PLAIN=plain_web.url, AT_ONCE=AT_ONCE)
    code += "import urllib.request\nurllib.request.urlopen(f'{URL}/last')\nNone"
    web.routes["/together"] = lambda it: it.reply(it.seen.query)  # A pause may part them.
    expected = completed(box.run(code, http=allow(web, plain_web))).stdout
    targets = _targets(web)
    web.requests.clear()
    http = allow(web, plain_web, needs_approval=[f"{web.url}/together", f"{web.url}/last"])
    if in_session:
        with box.session(http=http) as session:
            completed(session.run("import random, urllib.request, uuid\nuuid.uuid4()"))
            result = _approve_all(session, session.run(code), http)
    else:
        result = _approve_all(box, box.run(code, http=http), http)
    assert result.stdout == expected
    assert _targets(web) == targets


def test_step_that_uses_an_earlier_steps_session_can_pause(box, web):
    code = """
        timeout = urllib3.Timeout(total=30)  # What is left of it is in each request.
        client.post(URL, files={"f": b"x"}, timeout=timeout)
        client.put(URL, timeout=timeout).ok"""
    first = "import requests, urllib3\nclient = requests.Session()\nclient.get(f'{URL}/cookies')"
    http = allow(web, needs_approval=[f"PUT {web.url}/"])
    with box.session(http=http) as session:
        completed(session.run(first, inputs={"URL": web.url}))
        assert _approve_all(session, session.run(code), http).value is True
    assert [it.method for it in web.requests] == ["GET", "POST", "PUT"]
    assert web.requests[-1].all("Cookie") == ["a=1; b=2"]


@pytest.mark.slow
def test_each_try_of_a_vendors_client_can_wait_for_approval(box, web):
    code = """
        import asyncio, openai, uuid
        client = openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key="none")
        def ask():
            key = {"Idempotency-Key": str(uuid.uuid4())}
            return client.chat.completions.create(model="m", messages=[], extra_headers=key)
        [it.choices[0].message.content for it in await asyncio.gather(ask(), ask())]"""
    http = allow(web, needs_approval=True)
    result = _approve_all(box, box.run(program(code, URL=web.url), http=http), http)
    assert result.value == ["hello"] * 2
    keys = [it.all("Idempotency-Key")[0] for it in web.requests]
    assert [keys.count(key) for key in keys] == [2] * 4


@pytest.mark.slow
def test_denied_request_is_the_librarys_connection_error_and_is_asked_for_once(box, web):
    code = f"{GETS}{{k: [type(v).__name__, str(v)] for k, v in errors(URL).items()}}"
    http = allow(web, needs_approval=True)
    result = box.run(code, inputs={"URL": web.url}, http=http)
    for _ in CONNECTION_ERRORS:
        result = box.resume(result.checkpoint, deny={result.pending[0].id: "Not now."}, http=http)
    assert completed(result).value.keys() == CONNECTION_ERRORS.keys()
    for library, (kind, message) in result.value.items():
        assert CONNECTION_ERRORS[library].endswith(f".{kind}") and "Not now." in message
    assert web.requests == []
