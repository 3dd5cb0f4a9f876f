"""The image, started as its users start it. scripts/test-image runs this."""

import concurrent.futures
import re
import shlex

import pytest
import trustme

from tests.deploy.engine import (
    APPARMOR,
    LOCKED_DOWN,
    Container,
    engine,
    for_namespaces,
    reserved_name,
    serving,
)
from tests.harness import ROOT, TOKEN, Client, until
from tests.integrations.web_api import KEY, Api
from toolcell import Sandbox
from toolcell._endpoints.script import server_files

TYPICAL_PROGRAM = """
import asyncio, datetime, pathlib, shutil, sqlite3, zoneinfo
pathlib.Path("a").write_text(str(await asyncio.to_thread(sum, [await add(1, 2), 4])))
shutil.copy2("a", "b")
summer = datetime.datetime(2026, 7, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
open("b").read(), summer.tzname(), sqlite3.connect("db").execute("select 1").fetchone()
"""


def assert_serves_confined(client):
    tools = [{"name": "add", "input_schema": {"properties": {"a": {}, "b": {}}}}]
    assert client.value(TYPICAL_PROGRAM, {"add": lambda a, b: a + b}, tools=tools) == [
        "7",
        "CEST",
        [1],
    ]
    error = client.result("open('/opt/toolcell/server.py')")["error"]
    assert error["type"] in ("PermissionError", "FileNotFoundError")


def test_readme_command_serves_confined_and_prints_its_token():
    readme = (ROOT / "README.md").read_text()
    assert "docker build -t toolcell ." in readme
    line = re.search(r"(?m)^docker run .*", readme)[0]
    with reserved_name() as name:
        engine("run", "--detach", f"--name={name}", *shlex.split(line, comments=True)[2:])
        container = Container(name)
        container.event("listening")
        token = until(lambda: re.search(r"(?m)^TOOLCELL_TOKEN=(\w+)$", container.log()))[1]
        with Client("ws://127.0.0.1:8080", token) as client:
            assert_serves_confined(client)


def test_documented_production_command_serves_in_namespaces_mode(monkeypatch):
    manual = (ROOT / "docs/deploy.md").read_text().replace("\\\n", "")
    line = re.search(r"(?m)^docker run -d .*", manual)[0]
    monkeypatch.setenv("TOOLCELL_TOKEN", TOKEN)
    monkeypatch.chdir(ROOT)
    with reserved_name() as name:
        engine("run", f"--name={name}", *APPARMOR, *shlex.split(line)[2:])
        container = Container(name)
        assert container.event("listening")["max_runs"] > 200
        assert container.event("isolation_chosen")["isolation"] == "namespaces"
        assert container.is_healthy()
        with container.connect() as client:
            assert_serves_confined(client)


@pytest.mark.parametrize("image", ["toolcell", "toolcell:data"])
def test_program_calls_an_api_through_the_orchestrator_with_a_key_it_cannot_read(image):
    program = """
import os, sys
preloaded = {"requests", "httpx"} & set(sys.modules)
import httpx, requests
echoes = [requests.get(url + "/a").text, httpx.get(url + "/b").text]
[*preloaded], echoes, dict(os.environ)
"""
    with (
        Api() as api,
        serving(image=image) as container,  # With no option, as in the README.
        Sandbox(container.url, token=TOKEN) as box,
    ):
        result = box.run(program, inputs={"url": api.url}, http=api.http())
        offline = box.tool_definition([])["description"]
        online = box.tool_definition([], http=api.http())["description"]
        log = container.log()
    assert result.ok, result.text()
    assert api.sent == ["/a", "/b"]
    preloaded, echoes, _ = result.value
    assert not preloaded and all("Authorization" in echo for echo in echoes)
    assert KEY not in f"{result.value}{result.calls}{log}{online}"
    assert re.search(r"with requests.*httpx", online)
    assert not re.search("requests|http|urllib3|anyio|certifi|charset|idna|typing_ext", offline)


def test_landlock_mode_serves_read_only_and_with_no_capability():
    options = (*LOCKED_DOWN, "--env=TOOLCELL_ISOLATION=landlock")
    with serving(*options) as container, container.connect() as client:
        assert client.ask("info")["result"]["isolation"] == "landlock"
        assert_serves_confined(client)
        assert container.is_healthy()


def test_server_is_unprivileged_and_cannot_change_its_own_code():
    with serving() as container:
        status = container.python("print(open('/proc/1/status').read())")
        assert re.search(r"Uid:(\t10001){4}\n", status)
        assert re.search(r"CapPrm:\t0+\n", status)
        assert engine("exec", container.name, "find", "/opt", "-writable").stdout == ""


def test_server_packages_and_standard_library_are_byte_compiled():
    uncompiled = """
import importlib.util, os, pathlib, sysconfig
roots = "/opt", *(f"{sysconfig.get_path('stdlib')}/{name}" for name in ("asyncio", "json"))
sources = [path for root in roots for path in pathlib.Path(root).rglob("*.py")]
assert len(sources) > 100
print([str(path) for path in sources if not os.path.exists(importlib.util.cache_from_source(path))])
"""
    assert (
        engine("run", "--rm", "--entrypoint=python", "toolcell", "-c", uncompiled).stdout == "[]\n"
    )


def test_image_holds_the_listed_files_of_the_checkout_and_no_others():
    find = ("/opt/toolcell", "-type", "f", "-not", "-name", "*.pyc", "-printf", "%P\\n")
    found = engine("run", "--rm", "--entrypoint=find", "toolcell", *find).stdout.splitlines()
    assert set(found) == set(server_files())


def test_orphans_are_reaped():
    orphan = "import os\nif pid := os.fork(): print(pid)"
    with serving() as container:
        pid = int(container.python(orphan))
        gone = f"import os; print(not os.path.exists('/proc/{pid}'))"
        until(lambda: container.python(gone) == "True\n")
        with container.connect() as client:
            assert client.value("1 + 1") == 2


def test_max_runs_follows_the_pid_limit():
    with serving("--memory=4g", "--pids-limit=128") as container:
        assert container.event("listening")["max_runs"] == 26


@pytest.mark.parametrize(("memory", "runs"), [("512m", 64), ("2g", 256)])
def test_max_runs_follows_the_memory_limit(memory, runs):
    with serving(f"--memory={memory}") as container:
        assert container.event("listening")["max_runs"] == runs


def test_stop_lets_a_short_run_finish_and_answers_a_long_one_before_the_kill():
    with (
        serving() as container,
        container.connect() as short,
        container.connect() as long,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        for client in short, long:
            client.start("call_tool('wait', {})")
        call, _ = short.receive(), long.receive()
        stopped = threads.submit(engine, "stop", container.name)
        container.event("draining")
        assert not container.is_healthy()
        short.send(id=call["id"], result="in time")
        assert short.finish()["result"]["value"] == "in time"
        assert long.finish()["error"]["code"] == -32011
        stopped.result()
        assert container.inspect()["State"]["ExitCode"] == 0


def test_health_check_follows_the_port_and_tls(tmp_path):
    pem = tmp_path / "server.pem"
    trustme.CA().issue_cert("example.org").private_key_and_cert_chain_pem.write_to_path(pem)
    pem.chmod(0o644)
    settings = ("--env=TOOLCELL_PORT=9443", "--env=TOOLCELL_TLS_CERT=/server.pem")
    with serving(f"--volume={pem}:/server.pem:ro", *settings) as container:
        assert container.event("listening")["url"] == "wss://0.0.0.0:9443"
        assert container.is_healthy()


def test_wrong_flag_gives_a_one_line_error():
    done = engine("run", "--rm", "--no-healthcheck", "toolcell", "--memory-mb=lots", check=False)
    assert done.returncode == 2
    assert re.fullmatch(r"toolcell: .*--memory-mb.*\n", done.stderr)


@pytest.mark.parametrize("mode", ["namespaces", "landlock"])
def test_data_image_has_its_libraries_preloaded_and_draws(mode):
    program = """
import sys
preloaded = {"numpy", "pandas", "matplotlib.pyplot"} <= set(sys.modules)
import pandas
totals = pandas.DataFrame({"k": list("aba"), "v": [1, 2, 3]}).groupby("k")["v"].sum()
totals.plot.bar()
preloaded, totals.to_dict()
"""
    options = (*LOCKED_DOWN, *for_namespaces(), f"--env=TOOLCELL_ISOLATION={mode}")
    with (
        serving(*options, image="toolcell:data") as container,
        Sandbox(container.url, token=TOKEN) as box,
    ):
        result = box.run(program)
    assert result.value == [True, {"a": 4, "b": 2}], result.text()
    assert [image[:4] for image in result.images] == [b"\x89PNG"]


@pytest.mark.parametrize("mode", ["namespaces", "landlock"])
def test_data_image_has_dejavu_and_draws_chinese_japanese_and_korean(mode):
    program = """
import matplotlib.pyplot as plt
from PIL import ImageFont
plt.bar(["东西", "ひらがな", "한글"], [1, 2, 3])
ImageFont.truetype("DejaVuSans.ttf").getname()[0]
"""
    options = (*LOCKED_DOWN, *for_namespaces(), f"--env=TOOLCELL_ISOLATION={mode}")
    with (
        serving(*options, image="toolcell:data") as container,
        Sandbox(container.url, token=TOKEN) as box,
    ):
        result = box.run(program)
    # matplotlib warns of each character that it draws as a box.
    assert (result.value, len(result.images), result.stderr) == ("DejaVu Sans", 1, "")
