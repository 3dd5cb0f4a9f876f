"""`toolcell run --http`, and the file as people type it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.harness import TOKEN
from tests.integrations.web_api import KEY, Api
from tests.sdk.test_cli import TOOLCELL, cli  # noqa: F401 - A fixture.

CLEAN = """\
allow = ["URL"]
ssl = "ca.pem"
timeout_s = 30

[headers."URL"]
Authorization = "Bearer ${API_KEY}"
X-Version = "2022-11-28"

[params."URL"]
page = "2"
rate = "1.10"
all = "true"
"""
FILE = Path("config/http.toml")


@pytest.fixture
def api(cli, monkeypatch):  # noqa: F811
    with Api() as api:
        FILE.parent.mkdir()
        shutil.copy(api.ca_file, "config/ca.pem")
        variables = {"API_KEY": KEY, "KEY_LINE": f"{KEY}\r\n", "EMPTY": "", "API_ORIGIN": api.url}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("UNSET", raising=False)
        yield api


@pytest.fixture
def run(cli, api):  # noqa: F811
    def run(text, *args, code=None, encoding="utf-8"):
        FILE.write_bytes(text.replace("URL", api.url).encode(encoding))
        get = f"call_tool('toolcell.http', {{'method': 'GET', 'url': '{api.url}/a'}})['status']"
        done = cli(code or get, "--http", str(FILE), *args)
        assert KEY not in done.output
        return done

    return run


def test_program_calls_the_api_with_a_key_that_it_and_the_output_never_have(run, api):
    done = run(CLEAN, "--json", code=api.posts(1))
    assert done.exit_code == 0 and api.sent == ["/orders", "/refunds/1"]
    assert [call["tool"] for call in json.loads(done.stdout)["calls"]] == ["toolcell.http"] * 2


@pytest.mark.parametrize(
    ("old", "new", "encoding"),
    [
        ("", "", "utf-8"),
        ("\n", "\r\n", "utf-8-sig"),
        ("\n", "\r", "utf-8"),
        ("\n", "\r\n", "utf-16"),
        ('["URL"]', '" URL "', "utf-8"),
        ("URL", "${API_ORIGIN}/", "utf-8"),
        ("API_KEY", "KEY_LINE", "utf-8"),
        ("API_KEY", "env:API_KEY", "utf-8"),
        ('"2"', "2", "utf-8"),
        ('"2"', '"${EMPTY:-2}"', "utf-8"),
        ('"1.10"', "1.10", "utf-8"),
        ('"true"', "true", "utf-8"),
        ('"2022-11-28"', "2022-11-28", "utf-8"),
        ("30", '"${UNSET:-30}"\nneeds_approval = "False"\nmax_response_mb = 0.5', "utf-8"),
        ("30", '30\npublic = "X-Version"', "utf-8"),
    ],
)
def test_file_as_people_save_it_gives_the_same_request(run, api, old, new, encoding):
    done = run(CLEAN.replace(old, new), encoding=encoding)
    assert done.stdout == "200\n", done.output
    (seen,) = api.requests
    assert api.sent == ["/a"] and seen.query == "page=2&rate=1.10&all=true"
    assert seen.all("X-Version") == ["2022-11-28"]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (CLEAN, "", "allows nothing"),
        (CLEAN, '{"allow": ["URL"]}', "not JSON or YAML"),
        ("allow", "```toml\nallow", "Markdown fence"),
        ("allow", "alow", "Did you mean allow?"),
        ("timeout_s", "retries", "Use allow, headers"),
        ("[headers.", "[Header.", "Did you mean headers?"),
        ('["URL"]', "[1]", "allow must be a list"),
        ('["URL"]', '"URL, URL"', "one host"),
        ('["URL"]', '["URL/bot${API_KEY}/"]', "the model is shown each rule"),
        ('["URL"]', '["URL", "${API_KEY} a b"]', "'${API_KEY} a b'"),
        ('headers."URL"', "headers.api.test", 'Write [headers."api.test"]'),
        ('headers."URL"', "headers.URL", "Put the rule in quotes"),
        ('headers."URL"', "headers", "must say where each is sent"),
        ('headers."URL"', 'headers."api.test"', "matches nothing in `allow`"),
        ("[params.", '[headers."${API_ORIGIN}"]\n[params.', "same rule as an earlier"),
        ("[params.", "[headers.", "Give each name once"),
        ("page", "page.size", "has a dot"),
        ("page", "needs_approval = true\npage", "Move it above the first table"),
        ("API_KEY", "UNSET", "UNSET, which is not set"),
        ("API_KEY", "EMPTY", "EMPTY, which is empty"),
        ("${API_KEY}", "$API_KEY", "Write a variable as ${NAME}"),
        ("${API_KEY}", "%API_KEY%", "Write a variable as ${NAME}"),
        ("${API_KEY}", "${API_KEY", "not a variable"),
        ("${API_KEY}", f"{KEY}\\n{KEY}", "line break"),
        ('"Bearer ${API_KEY}"', KEY, "line 6, column 17). Put text in quotes"),
        ('"Bearer ${API_KEY}"', f"\u201c{KEY}\u201d", "straight quotes"),
        ('"Bearer ${API_KEY}"', f'["{KEY}"]', "one piece of text"),
        ("30", '"30s"', "a number with no unit"),
        (" 30", "\u00a030", "no-break or invisible space"),
        ("30", "-1", "above 0"),
        ("30", '30\nneeds_approval = "yes"', "true, false or a list of rules"),
        ("30", "30\nneeds_approval = True", "in lower case"),
        ('"ca.pem"', "false", "Certificates are always checked"),
        ('"ca.pem"', '"certs\\ca.pem"', "each backslash twice"),
        ("ca.pem", "missing.pem", "config/missing.pem"),
    ],
)
def test_mistake_is_one_line_with_the_file_the_cause_and_no_secret(run, api, old, new, said):
    done = run(CLEAN.replace(old, new, 1))
    (line,) = done.output.splitlines()
    assert done.exit_code == 2 and str(FILE) in line and said in line
    assert api.sent == []


def test_file_in_another_encoding_is_refused(run):
    assert "Save it as UTF-8" in run(f"# \xe9\n{CLEAN}", encoding="cp1252").stderr


def test_file_is_refused_where_a_program_could_read_or_rewrite_it(run, api):
    Path("data").mkdir()
    Path("data/link").symlink_to(FILE.absolute())
    for given in str(FILE), "config", "data":
        assert "could read its keys" in run(CLEAN, "--file", given).stderr
    assert "could rewrite http.toml" in run(CLEAN, "--out", "config").stderr
    moved = CLEAN.replace("ca.pem", "../data/ca.pem")
    assert "could rewrite ca.pem" in run(moved, "--out", "data").stderr
    assert api.sent == []


def test_request_that_needs_approval_is_not_sent_without_a_terminal(run, api):
    done = run(f"needs_approval = true\n{CLEAN}")
    assert done.exit_code == 1 and "there is no terminal" in done.stderr and api.sent == []


def test_request_that_needs_approval_is_asked_about_at_the_terminal(server, api):
    FILE.write_text(f'needs_approval = ["POST URL"]\n{CLEAN}'.replace("URL", api.url))
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"n\ny\n")
    command = [TOOLCELL, "run", "-c", api.posts(1, 2), "--http", FILE, "--url", server.url]
    env = os.environ | {"TOOLCELL_TOKEN": TOKEN}
    done = subprocess.run(
        command, stdin=terminal, capture_output=True, text=True, env=env, check=True
    )
    os.close(keyboard)
    os.close(terminal)
    assert api.sent == ["/orders", "/refunds/2"] and "The user denied" in done.stdout
    assert f"toolcell.http(method='POST', url='{api.url}/refunds/1', body='[1]'" in done.stderr
    assert KEY not in done.stdout + done.stderr
