"""HTTP requests from a program, beside the same code in a plain process. Both time themselves."""

import asyncio
import contextlib
from typing import Any

from bench import report, subjects
from bench.bare_web import LARGEST_MB, MB
from bench.latency import Setup
from toolcell import Http, Sandbox, Session

_DIRECT = "direct"
_PER_TURN = 25
_SMALL_BYTES = 1000
_SETUP = """\
import time, urllib.request
import httpx, requests
session, client = requests.Session(), httpx.Client(trust_env=False)
session.trust_env = False
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
NO_PROXY = {"no_proxy": "127.0.0.1"}
WAYS = {
    "requests.get": lambda size: len(requests.get(f"{url}/{size}", proxies=NO_PROXY).content),
    "requests.Session": lambda size: len(session.get(f"{url}/{size}").content),
    "httpx.Client": lambda size: len(client.get(f"{url}/{size}").content),
    "urllib.request": lambda size: len(opener.open(f"{url}/{size}").read()),
    "upload": lambda size: int(session.put(url, data=payload[:size]).text),
}
def measure(way, size, count):
    global payload
    payload, times_ms = way == "upload" and b"\\xff" * size, []
    for _ in range(count):
        started = time.perf_counter()
        assert WAYS[way](size) == size
        times_ms.append((time.perf_counter() - started) * 1000)
    return times_ms
"""


class _Subjects:
    def __init__(self, url: str, sessions: dict[str, Session]) -> None:
        self._sessions = sessions
        self._names: dict[str, Any] = {"url": url}
        exec(_SETUP, self._names)

    def sample(self, way: str, size: int, turns: int, per_turn: int) -> dict[str, list[float]]:
        samples: dict[str, list[float]] = {name: [] for name in (_DIRECT, *self._sessions)}
        for turn in range(-1, turns):  # The first turn warms up, unrecorded.
            for name, times_ms in samples.items():
                measured = self._measure(name, f"measure({way!r}, {size}, {per_turn})")
                times_ms.extend(measured if turn >= 0 else [])
        return samples

    def _measure(self, name: str, code: str) -> list[float]:
        if name == _DIRECT:
            return list(eval(code, self._names))
        subjects.printed(result := self._sessions[name].run(code))
        return list(result.value)


async def requests(setup: Setup) -> None:
    await asyncio.to_thread(_measure, setup)


def _measure(setup: Setup) -> None:
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(subjects.bare_server("bare_web.py"))
        http = Http([url], headers={url: {"Authorization": "Bearer sk-0123456789abcdef"}})
        sessions = {}
        for mode, server in setup.servers.items():
            box = stack.enter_context(Sandbox(server.url, token=subjects.TOKEN))
            session = box.session(setup=_SETUP, inputs={"url": url}, http=http)
            sessions[mode] = stack.enter_context(session)
        compared = _Subjects(url, sessions)
        _small_requests(compared, setup.count(40))
        _large_bodies(compared, setup.count(9))


def _small_requests(compared: _Subjects, turns: int) -> None:
    rows: list[list[str | float]] = []
    for way in ("requests.get", "requests.Session", "httpx.Client", "urllib.request"):
        samples = compared.sample(way, _SMALL_BYTES, turns, _PER_TURN)
        direct_ms = report.p50(samples.pop(_DIRECT))
        for mode, times_ms in samples.items():
            jailed_ms = report.p50(times_ms)
            ratio = jailed_ms / direct_ms
            rows.append([f"{way}, {mode}", direct_ms, jailed_ms, jailed_ms - direct_ms, ratio])
    header = ["", "direct, p50 ms", "from a program, p50 ms", "added, ms", "ratio"]
    report.table("An HTTP request for 1 KB, back to back", header, rows)


def _large_bodies(compared: _Subjects, turns: int) -> None:
    rows: list[list[str | float]] = []
    for title, way in ("download", "requests.Session"), ("upload", "upload"):
        sizes = LARGEST_MB // 10 * MB, LARGEST_MB * MB
        smaller, larger = (compared.sample(way, size, turns, 1) for size in sizes)
        for name in smaller:
            small_ms, large_ms = report.p50(smaller[name]), report.p50(larger[name])
            rows.append([f"{title}, {name}", small_ms, large_ms, large_ms / small_ms])
    report.table("Large HTTP bodies, with requests", ["", "5 MB, ms", "50 MB, ms", "ratio"], rows)
