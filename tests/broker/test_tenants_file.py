"""What the `--tenants` file may say, and how it is refused."""

import pytest
from websockets.datastructures import Headers

from broker import settings, tenants
from broker.front.auth import Authenticator
from tests.broker.tenants import sha256

OPERATOR = settings.parse(["--max-runs=10", "--max-sessions=10"]).operator
HASH = sha256("secret")
GOOD = f'[a]\ntoken_sha256 = "{HASH}"\n'


@pytest.fixture
def load(tmp_path):
    def load(content):
        (file := tmp_path / "tenants.toml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return tenants.load(file, OPERATOR)

    return load


@pytest.mark.parametrize(
    "content",
    [
        GOOD,
        "\ufeff" + GOOD.replace("\n", "\r\n"),
        GOOD.replace(HASH, f" {HASH.upper()} "),
        GOOD.replace(HASH, sha256("secret\n")),
        GOOD.replace(HASH, sha256("secret\r\n")),
        GOOD + "max_runs = 1000\n[b]\ntoken_sha256 = []",
    ],
)
def test_file_as_users_save_it_gives_the_same_tenant(load, content):
    authenticator = Authenticator(bytes(32), OPERATOR)
    authenticator.tenants = load(content)
    _, identity = authenticator.authenticate(Headers(Authorization="Bearer secret"))
    assert (identity.tenant, identity.ceilings, identity.max_runs) == ("a", OPERATOR.ceilings, 10)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (GOOD.encode("utf-16"), "not UTF-8"),
        (GOOD + "#" * 2**20, "larger than 1 MB"),
        ("a = " + "[" * 5000, "not valid TOML"),
        (GOOD + GOOD, "not valid TOML"),
        ("# Nobody.", "no tenant"),
        (f'token_sha256 = "{HASH}"', "Begin each with [NAME]"),
        (GOOD.replace("[a]", "[[a]]"), "Begin each with [NAME]"),
        (GOOD.replace("[a]", "[tenants.a]"), "[tenants] has no key 'a'"),
        (GOOD.replace("[a]", "[default]"), "cannot be named 'default'"),
        (GOOD.replace("[a]", '["a\\n\\u001b"]'), "cannot be named 'a\\n\\x1b'"),
        ("[a]", "[a] needs token_sha256"),
        ('[a]\ntoken_sha256 = "secret"', "[a] needs token_sha256"),
        ('[a]\ntoken = "secret"', "[a] has no key 'token'"),
        (GOOD.replace(HASH, sha256("")), "empty token"),
        (GOOD.replace(HASH, sha256("\n")), "empty token"),
        (GOOD + GOOD.replace("[a]", "[b]"), "[b] has a token of [a]"),
        (GOOD + 'policy = "full"', "policy must be strict or standard"),
        (GOOD + "policy = []", "policy must be"),
        (GOOD + "max_runs = 0", "[a] max_runs: Expected `int` >= 1"),
        (GOOD + "max_sessions = true", "[a] max_sessions: Expected `int`"),
        (GOOD + 'memory_mb = "secret"', "[a] memory_mb: Expected `int`"),
        (GOOD + "timeout_s = nan", "[a] timeout_s: Expected `float` > 0"),
        (GOOD + "timeout_s = inf", "above the server's --timeout-s 60"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_refusal_is_one_line_with_the_cause_and_no_value(load, content, cause):
    with pytest.raises(tenants.TenantsError) as refused:
        load(content)
    message = str(refused.value)
    assert cause in message and message.isprintable()
    assert "secret" not in message and HASH not in message
