"""Rules as pure functions, and the arguments of `Http`."""

import copy
import pickle

import pytest

from tests.http.direct import KEY
from toolcell import Http, ToolcellError
from toolcell._http import rules, urls

V1 = "https://api.test/v1/"


def matches(rule, request):
    method, _, url = request.rpartition(" ")
    try:
        return rules.parse(rule).matches(method or "GET", urls.parse(url))
    except ValueError as error:
        assert not str(error).startswith("the rule")
        return False


@pytest.mark.parametrize(
    ("rule", "inside", "outside"),
    [
        (
            "api.test",
            ["https://api.test", "POST https://API.Test.:443/a?b#c", "HTTPS://api.test/a/..%2Fb"],
            [
                *["http://api.test", "https://api.test:8443", "http://api.test:443"],
                *["https://a.api.test", "https://api.test.evil.test", "https://xapi.test"],
                *["https://api.test@evil.test", "https://evil.test@api.test", "https://api.test.."],
                *["https://evil.test\\@api.test", "https://evil.test#@api.test", "//api.test"],
                *["https://evil.test?.api.test", "https://api.test%2eevil.test", "api.test"],
                *["https://api.test:65979", "https://api.test\n", "ftp://api.test", "https://"],
            ],
        ),
        (
            "get *.api.test",
            ["https://a.api.test/x", "https://a.b.api.test"],
            [
                *["https://api.test", "https://xapi.test", "POST https://a.api.test"],
                *["https://.api.test", "https://evil.test%2f.api.test", "https://*.api.test"],
                *["https://evil.test\\.api.test", "https://evil.test;.api.test"],
            ],
        ),
        (
            V1,
            [
                *["https://api.test/v1", V1, f"{V1}a/../b", f"{V1}group%2Fproject", f"{V1}/a"],
                *["https://api.test/x/../v1/a", "https://api.test/%761/a", f"{V1}a...b?c=/../.."],
                *[f"{V1}a/%2e%2e/b", f"{V1}100%25"],
            ],
            [
                *["https://api.test/", "https://api.test/v10", "https://api.test/V1/a"],
                *["https://api.test//v1/a", "https://api.test/v1%2Fa", "https://api.test/v1;a/b"],
                *[f"{V1}{up}admin" for up in ("../", "%2e%2e/", ".%2E/", "..%2f", "..%5c", "..\\")],
                *[
                    f"{V1}{up}admin"
                    for up in ("..;/", "..;a=b/", "%252e%252e/", "..%00/", "..%20/")
                ],
                *[f"{V1}{up}admin" for up in (".%09./", "%c0%ae%c0%ae/", "\uff0e\uff0e/")],
                *[f"{V1}a%2f..%2f..%2fadmin", f"{V1}%{'25' * 9}2e./admin", f"{V1}a/./../../admin"],
            ],
        ),
        ("api.test:8443/v1", ["https://api.test:8443/v1/a"], [f"{V1}a"]),
        ("http://[0:0::1]:81", ["http://[::1]:81/"], ["http://[::1%25lo]:81/", "http://[::2]:81"]),
        ("bücher.test", ["https://xn--bcher-kva.test", "https://BÜCHER.test"], ["https://b.test"]),
        (f"{V1}@me/é", [f"{V1}%40me/%C3%A9/a"], [f"{V1}@me/e"]),
    ],
)
def test_rule_matches_what_it_says_and_nothing_else(rule, inside, outside):
    assert [request for request in inside + outside if matches(rule, request)] == inside


def test_rule_for_approval_covers_whatever_a_server_could_take_for_it():
    rule = rules.parse("POST api.test/v1/refunds")
    covered = ["v1/refunds/1", "/v1//refunds", "V1/Refunds", "v1/%72efunds", "v1%2Frefunds"]
    covered += ["v1;a/refunds;b", "v1/refunds.json", "v1/a/..%2Frefunds", "v1\\refunds"]
    covered += ["v1;a%2Fb/refunds", "v1;a\\b/refunds", "v1/refunds%00", "v1/\uff52efunds"]
    others = ["v1", "v1/refunds2", "v1/orders/refunds"]
    found = [
        path
        for path in covered + others
        if rule.may_match("POST", urls.parse(f"https://api.test/{path}"))
    ]
    assert found == covered
    assert not rule.may_match("GET", urls.parse("https://api.test/v1/refunds"))
    assert rules.parse("GET api.test").may_match("HEAD", urls.parse("https://api.test"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"allow": "api.test"}, "allow: must be a list"),
        ({"allow": []}, "at least one rule"),
        ({"allow": [5]}, "must be text"),
        ({"allow": [""]}, "an optional method"),
        ({"allow": ["*"]}, "only as in `*.example.com`"),
        ({"allow": ["api.test/v1/*"]}, "covers all that is below it"),
        ({"allow": ["a.test, b.test"]}, "one host"),
        ({"allow": ["GTE api.test"]}, "one method such as"),
        ({"allow": ["TRACE api.test"]}, "one method such as"),
        ({"allow": ["GET"]}, "needs a host"),
        ({"allow": ["ftp://api.test"]}, "must begin with https://"),
        ({"allow": ["api.test:0"]}, "out of range"),
        ({"allow": ["api.test:x"]}, "bad host, port"),
        ({"allow": ["2130706433"]}, "standard form"),
        ({"allow": ["*.10.0.0.1"]}, "before an IP address"),
        ({"allow": ["10.0.0.0/8"]}, "range of addresses"),
        ({"allow": ["api.test/a/..%2Fb"]}, "different ways"),
        ({"allow": [f"https://me:{KEY}@api.test"]}, "'https://...@api.test' cannot have a user"),
        ({"allow": [f"api.test/a?key={KEY}"]}, "goes in `params`"),
        ({"headers": {"other.test": {"X-Key": KEY}}}, "'other.test' matches nothing in `allow`"),
        ({"headers": {"http://api.test": {"X-Key": KEY}}}, "matches nothing"),
        ({"headers": {"POST api.test": {"X-Key": KEY}}}, "matches nothing"),
        ({"params": {"api.test/v2": {"key": KEY}}}, "params: the rule"),
        ({"headers": {"Authorization": KEY}}, "must map each rule"),
        ({"headers": {"api.test": {"X-Key": None}}}, "not NoneType"),
        ({"headers": {"api.test": {"Authorization": "Bearer "}}}, "lacks its key"),
        ({"headers": {"api.test": {"X-Key": f"{KEY}\r\nA: b"}}}, "a line break"),
        ({"headers": {"api.test": {f"X-Key: {KEY}": "a"}}}, "a name that cannot be sent"),
        ({"headers": {"api.test": {"Host": "a"}}}, "Host cannot be set"),
        ({"public": [KEY]}, "public: must list names"),
        ({"private": ["other.test"]}, "no rule in `allow` is for other.test"),
        ({"private": [V1]}, "must be a host"),
        ({"needs_approval": ["DELETE api.test"]}, "matches nothing"),
        ({"needs_approval": "api.test"}, "must be a list"),
        ({"needs_approval": lambda request: True}, "takes `request`"),
        ({"timeout_s": 0}, "timeout_s: must be"),
        ({"max_response_mb": float("inf")}, "max_response_mb: must be"),
        ({"ssl": False}, "must be an ssl.SSLContext"),
        ({"ssl": __file__}, "no PEM file"),
    ],
)
def test_mistake_is_an_error_when_http_is_made_and_shows_no_key(arguments, cause):
    with pytest.raises(ToolcellError) as raised:
        Http(**{"allow": [f"GET {V1}"]} | arguments)
    assert cause in str(raised.value)
    assert KEY not in str(raised.value)


@pytest.mark.parametrize("rule", ["api.test", "*.test", f"{V1}users", "a.other.test"])
def test_credential_may_be_wider_or_narrower_than_what_is_allowed(rule):
    http = Http([f"GET {V1}", "*.other.test"], headers={rule: {"X-Key": KEY}})
    assert http._gateway.summary["credentials"] == [rule]


def test_key_leaves_by_neither_repr_nor_pickle():
    http = Http(["GET API.test", V1], headers={"api.test": {"X-Key": KEY}})
    assert repr(http) == f"Http(allow=['GET api.test', '{V1}'])"
    assert copy.deepcopy({"http": http})["http"] is http
    with pytest.raises(TypeError, match="holds credentials"):
        pickle.dumps(http)
